"""Inner and backward ops can be called directly, so they trust their arguments no more than
public ones do."""

import re
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_ops.core.op import OPS, is_tensor_list, tensors_in, with_tensors
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import gradients
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.values import describe

DECLARED = {
    op.inner: op for op in OPS.values() if op.overload.namespace == "pypto" and not op.is_composite
}
every_op = pytest.mark.parametrize("op", DECLARED.values(), ids=lambda op: op.name)
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError)
# An element of a tensor, which no fake can see.
BAD_NUMBER = re.compile(
    r"^(lengths|block_table|slots|indices)\[|^indices has|^query_starts must rise"
    r"|^offsets must (start|not|end)|^target must be from"
)


@cache
def good_calls():
    """Arguments that each op really receives while the samples run forwards and backwards."""
    calls = {op: [] for op in DECLARED.values()}

    class Capture(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if op := DECLARED.get(function):
                calls[op].append(copy_to(op.with_defaults(args), "cpu"))
            return function(*args, **kwargs or {})

    for op in library_ops():
        for args in samples(op, torch.float32):
            with Capture():
                if op.backward is None or op.training_op:  # Its gradients do not reach it.
                    op(*copy_to(args, "cpu"))
                gradients(op, op, args)
    return {op: found[:3] for op, found in calls.items()}


def distortions(value):
    if isinstance(value, torch.Tensor):
        yield from map(value.to, (torch.int32, torch.float16, torch.float64, torch.complex64))
        yield from (value[None], value.new_zeros(()), value.flatten())
        for axis, size in enumerate(value.shape):
            for wrong in {0, 1, size + 1, 2 * size} - {size}:
                yield value.new_zeros(*value.shape[:axis], wrong, *value.shape[axis + 1 :])
    elif is_tensor_list(value):
        yield from ([], value[1:], [*value, value[-1]])
        for i, tensor in enumerate(value):
            yield from ([*value[:i], wrong, *value[i + 1 :]] for wrong in distortions(tensor))
    elif isinstance(value, str):
        yield "nonsense"
    elif type(value) is int:
        yield from (-1, 2**40, 2**63 - 1)


def outcome(op, args):
    try:
        return [(result.shape, result.dtype) for result in tensors_in(op.inner(*args))]
    except REFUSALS as error:
        return "a bad number" if BAD_NUMBER.search(str(error)) else "refused"


@every_op
def test_kernel_refuses_exactly_what_the_fake_does(op):
    assert good_calls()[op], "no sample reaches this op"
    refused = 0
    for args in good_calls()[op]:
        for i, value in enumerate(args):
            for wrong in distortions(value):
                call = (*args[:i], wrong, *args[i + 1 :])
                real = outcome(op, copy_to(call, "cpu"))
                fake = outcome(op, copy_to(call, "meta"))
                assert real == fake or (real == "a bad number" and fake != "refused"), describe(
                    call
                )
                refused += real == "refused"
    assert refused


@every_op
def test_mixed_devices_are_refused(op, npu):
    for args in good_calls()[op]:
        tensors = tensors_in(args)
        sized = [i for i, tensor in enumerate(tensors) if tensor.dim()]
        for i in sized if len(sized) > 1 else ():
            for elsewhere in (npu, "meta"):
                mixed = *tensors[:i], tensors[i].to(elsewhere), *tensors[i + 1 :]
                with pytest.raises(RuntimeError, match="same device"):
                    op.inner(*with_tensors(args, mixed))


@pytest.mark.parametrize(
    "name", ["write_paged_cache", "qkv_block", "delta_block", "decoder_layers"]
)
def test_two_written_tensors_must_not_share_memory(name, device):
    op = OPS[getattr(torch.ops.pypto, name).default]
    args = copy_to(samples(op, torch.float32)[0], device)
    written, memory = op.written(args), torch.zeros(1 << 16, device=device)
    views = {id(t): memory[: t.numel()].view_as(t) for t in written}
    with pytest.raises(RuntimeError, match="shares memory with"):
        op(*with_tensors(args, [views.get(id(t), t) for t in tensors_in(args)]))
    assert not memory.cpu().any()


def test_a_copy_on_write_clone_counts_as_another_tensor():
    keys, new = torch.zeros(2, 4, 1, 16), torch.ones(1, 1, 16)
    values = torch._lazy_clone(keys)
    torch.ops.pypto.write_paged_cache(keys, values, new, 3 * new, torch.tensor([1]))
    assert (keys.sum(), values.sum()) == (16, 48)
