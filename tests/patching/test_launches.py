"""What a decoded token's layers cost on the NPU: their launches, and no wait for the device."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.core.op import tensors_in
from pypto_ops.npu.launch import intercept
from pypto_ops.npu.records import _is_launch
from pypto_ops.preflight.model import build
from pypto_ops.sim._hollow import hollow

WAITS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}


class Layers(TorchDispatchMode):
    """Lists, for each pass through the layers, our ops, all the launches, and ATen's waits.

    Waits inside our ops are the subject of tests/npu/test_graphs.py.
    """

    def __init__(self, model, calls):
        super().__init__()
        self.calls, self.passes, self.launches, self.waits = calls, [], 0, []
        model.model.rotary_emb.register_forward_hook(self.begin)
        model.model.norm.register_forward_pre_hook(self.end)

    def begin(self, *_):
        self.first, self.launches, self.waits = len(self.calls), 0, []

    def end(self, *_):
        ours = self.calls[self.first :]
        launches = self.launches + sum(call.launches for call in ours)
        self.passes.append(([call.op for call in ours], launches, self.waits[:]))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        operands, made = tensors_in(args), tensors_in(results)
        self.launches += _is_launch(func, operands, made)
        devices = {tensor.device.type for tensor in (*operands, *made)}
        if "npu" in devices and ("cpu" in devices or func.overloadpacket.__name__ in WAITS):
            self.waits.append(func)
        return results


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [1, 2], ids=["alone", "padded"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_few_layers_decode_in_one_launch(family, sequences, npu, pair, padded, close):
    stock, patched = pair(family)
    prompts = {name: value[:sequences] for name, value in padded.items()}
    inputs = {name: value.to(npu) for name, value in prompts.items()}
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    with pypto_ops.record() as calls, Layers(patched.to(npu), calls) as layers:
        ours = patched.generate(**inputs, **options)
    close(ours.logits, stock.generate(**prompts, **options).logits, check_device=False)
    assert not [call for call in calls if call.fallback]
    assert layers.passes[-1] == (["decoder_layers"], 1, [])


def test_gemma_3_decodes_26_layers_in_4_launches_of_two_variants(npu):
    """Its 22 local layers are past their window, so each also clears a key and a value."""
    sizes = {"hidden_size": 1152, "intermediate_size": 6912, "head_dim": 256, "vocab_size": 8}
    counts = {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.Gemma3TextConfig(**sizes, **counts, sliding_window=512, dtype="bfloat16")
    launched = []
    with hollow(), intercept(lambda call: launched.append(call.variant)):
        pypto_ops.patch(model := build(config))
        prompt = torch.ones(1, 600, dtype=torch.int64, device=npu)
        with pypto_ops.record() as calls, Layers(model, calls) as layers:
            model.generate(prompt, max_new_tokens=4)
    assert layers.passes[2:] == [(["decoder_layers"], 4 + 2 * 22, [])] * 2
    assert len({each for each in launched if each[0].__name__ == "decoder_layers_kernel"}) == 2


def test_qwen3_decodes_28_layers_in_7_launches_of_one_variant(npu):
    """The first decoded token also moves each cache to where it grows."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "vocab_size": 8}
    counts = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    launched = []  # A launch that is kept would count as a user of the cache.
    with hollow(), intercept(lambda call: launched.append(call.variant)):
        model = build(transformers.Qwen3Config(**sizes, **counts, dtype="bfloat16"))
        pypto_ops.patch(model)
        prompt = torch.ones(1, 512, dtype=torch.int64, device=npu)
        with pypto_ops.record() as calls, Layers(model, calls) as layers:
            model.generate(prompt, max_new_tokens=5)
    assert layers.passes[2:] == [(["decoder_layers"], 7, [])] * 3
    variants = [each for each in launched if each[0].__name__ == "decoder_layers_kernel"]
    assert variants == variants[:1] * 4 * 7
