"""What a decoded token costs a layer on the NPU: its launches, and no wait for the device."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.core.op import tensors_in
from pypto_ops.npu.records import _is_launch

ATTENTION = ["qkv_block", "attention", "output_block", "mlp_block"]
DELTA = ["delta_block", "output_block", "mlp_block"]
WAITS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}


class Layers(TorchDispatchMode):
    """Keeps, for each layer's last call, our ops and the launches and waits of ATen's beside them.

    Waits inside our ops are the subject of tests/npu/test_graphs.py.
    """

    def __init__(self, model, calls):
        super().__init__()
        self.calls, self.seen, self.launches, self.waits = calls, {}, 0, []
        for layer in model.model.layers:
            layer.register_forward_pre_hook(self.begin)
            layer.register_forward_hook(self.end)

    def begin(self, *_):
        self.first, self.launches, self.waits = len(self.calls), 0, []

    def end(self, layer, *_):
        ours = self.calls[self.first :]
        launches = self.launches + sum(call.launches for call in ours)
        self.seen[layer] = [call.op for call in ours], launches, self.waits[:]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        operands, made = tensors_in(args), tensors_in(results)
        self.launches += _is_launch(func, operands, made)
        devices = {tensor.device.type for tensor in (*operands, *made)}
        if "npu" in devices and ("cpu" in devices or func.overloadpacket.__name__ in WAITS):
            self.waits.append(func)
        return results


@pytest.mark.parametrize("sequences", [1, 2], ids=["alone", "padded"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_layer_decodes_in_few_launches(family, sequences, npu, pair, padded, close):
    stock, patched = pair(family, ops="all")
    prompts = {name: value[:sequences] for name, value in padded.items()}
    inputs = {name: value.to(npu) for name, value in prompts.items()}
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    with pypto_ops.record() as calls, Layers(patched.to(npu), calls) as layers:
        ours = patched.generate(**inputs, **options)
    close(ours.logits, stock.generate(**prompts, **options).logits, check_device=False)
    assert not [call for call in calls if call.fallback]
    first = (DELTA, 6, []) if family == "qwen3_5" else (ATTENTION, 4, [])
    assert list(layers.seen.values()) == [first, (ATTENTION, 4, [])]
