"""No CPU kernel stalls on subnormal numbers, and none loses accuracy by flushing them.

Nothing here is timed. x86 raises a flag whenever it computes with a subnormal number, whether or
not that is slow on this processor. It raises none for the numbers that a kernel flushes.
"""

import ctypes
import math
import platform
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_ops.core.op import OPS, has_real_values, tensors_in, with_tensors
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import gradients
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.values import about, assert_matches_reference, effects

ops = torch.ops.pypto
libm = ctypes.CDLL("libm.so.6")
ON_X86 = platform.machine() == "x86_64"  # Other processors have no such stall.
SUBNORMAL_OPERAND, UNDERFLOW = 0x02, 0x10
# These give the very bits of ATen or transformers, so subnormal inputs must keep their values.
EXACT = ("axpy", "masked_fill", "filter_logits")
# These keep subnormal numbers too. csrc/ops/shared/flushing.h and top_keys.cpp say why.
UNFLUSHED = (*EXACT, "_block", "decoder_layers", "gated_residual", "conv1d_update", "top_keys")


def every_op_but(names):
    chosen = [op for op in library_ops() if not any(name in op.name for name in names)]
    return pytest.mark.parametrize("op", chosen, ids=lambda op: op.name)


def meets_subnormals(function, *args):
    environment = (ctypes.c_uint32 * 8)()  # glibc's fenv_t, which ends with MXCSR.
    libm.fegetenv(environment)
    environment[7] &= ~(SUBNORMAL_OPERAND | UNDERFLOW)
    libm.fesetenv(environment)
    function(*args)
    libm.fegetenv(environment)
    return bool(environment[7] & (SUBNORMAL_OPERAND | UNDERFLOW))


def has_subnormals(x):
    return bool(((x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)).any())


def has_a_tiny_result(kernel, args):
    """Such a call must keep its subnormal numbers. Its operands may magnify them by 2^60."""
    return any(out.numel() and out.abs().max() < 2**-30 for out in tensors_in(kernel(*args)))


def count_checks(function):
    """How often the function's ops read their operands again, to see if flushing did harm."""
    with torch.autograd.profiler.profile() as profile:
        function()
    return sum(event.name == "pypto_ops::check_flushing" for event in profile.function_events)


def is_compiled(overload):
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CPU")


@cache
def kernel_calls(op, dtype):
    """The (op, arguments) that the op's samples reach, backward ops included."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in OPS and is_compiled(func) and all(a.numel() for a in tensors_in(args)):
                calls.append((OPS[func], copy_to(OPS[func].with_defaults(args), "cpu")))
            return func(*args, **kwargs or {})

    for args in samples(op, dtype):
        with Recorder():
            gradients(op, op, args) if op.backward or op.is_composite else op(*args)
    return calls


def variants(op, args, change):
    """The name of each floating tensor in turn, and the arguments with that one changed."""
    tensors = tensors_in(args)
    for i, (_, name, tensor) in enumerate(op.named_tensors(args)):
        if has_real_values(tensor):
            changed = *tensors[:i], change(tensor).to(tensor.dtype), *tensors[i + 1 :]
            yield name, copy_to(with_tensors(args, changed), "cpu")


def all_but_first(x, factors):
    """One element stays ordinary, since a call whose results are all tiny is not flushed."""
    factors.view(-1)[0] = 1
    return x.double() * factors


def sharp(x):
    """Closes gates, and leaves most of a softmax's weights near zero."""
    return all_but_first(x, 100 * torch.rand(x.shape, dtype=torch.float64))


def faded(x):
    """As the gradient that a sharp softmax passes back."""
    return all_but_first(x, 2 ** (-150 * torch.rand(x.shape, dtype=torch.float64)))


if ON_X86:

    def test_the_flags_tell_of_subnormals():
        x = torch.full((64,), 1e-30)
        assert meets_subnormals(torch.mul, x, 1e-10)
        assert meets_subnormals(torch.mul, x * 1e-10, 1e10)
        assert not meets_subnormals(torch.mul, x, 1e10)

    @every_op_but(UNFLUSHED)
    def test_no_kernel_computes_with_subnormals(op, isa, with_threads):
        stalls = {
            (kernel.name, change.__name__, name, dtype)
            for dtype in {torch.float32, torch.bfloat16} & set(op.dtypes)
            for kernel, args in kernel_calls(op, dtype)
            if dict(zip(kernel.argument_names, args, strict=True)).get("eps") != 0
            for change in (sharp, faded)
            for name, changed in variants(kernel, args, change)
            if with_threads(1, lambda: meets_subnormals(kernel, *changed))  # noqa: B023
            and not has_a_tiny_result(kernel, changed)
        }
        assert not stalls

    def test_a_negative_scale_is_as_large_as_a_positive_one(with_threads):
        calls = kernel_calls(OPS[ops.attention.default], torch.float32)
        kernel, args = next(call for call in calls if call[0].name == "_attention_backward")
        named = dict(zip(kernel.argument_names, args, strict=True))
        named |= {"grad": faded(named["grad"]).float(), "scale": -0.25}
        assert not with_threads(1, lambda: meets_subnormals(kernel, *named.values()))

    @pytest.mark.parametrize("top_k", [0, 2000])
    def test_sampling_from_sharp_logits(top_k, with_threads):
        logits = torch.linspace(-120, 0, 3000)[torch.randperm(3000)]
        assert not with_threads(
            1, lambda: meets_subnormals(ops.filter_logits, logits, 0.7, top_k, 0.9)
        )

    def test_an_unused_gradient_of_the_state_does_not_cause_a_second_run(with_threads):
        """It decays to nothing through a prompt whose tokens get no gradient."""
        q, k, v, grad = torch.randn(4, 1, 256, 1, 16)
        grad[:, :192] = 0
        g, beta = torch.full((1, 256, 1), -1.0), torch.full((1, 256, 1), 0.5)
        args = grad, torch.zeros(1, 1, 16, 16), q, k, v, g, beta, None, True, None
        assert not with_threads(1, lambda: meets_subnormals(ops._gated_delta_rule_backward, *args))

    def test_every_thread_flushes_and_is_left_as_it_was(with_threads):
        gate, up = torch.linspace(-90, 1, 512).repeat(2048, 1), torch.full((2048, 512), 1e-3)
        # More threads than any other test asks for, so that some start inside the op.
        assert not has_subnormals(with_threads(23, lambda: ops.swiglu(gate, up)))
        assert (torch.full((1 << 20,), 1e-30) * 1e-10).all()

    def test_only_a_call_that_has_flushed_is_checked(isa):
        calls = [
            call
            for op in library_ops()
            for dtype in {torch.float32, torch.bfloat16} & set(op.dtypes)
            if not any(name in op.name for name in UNFLUSHED)
            for call in kernel_calls(op, dtype)
        ]
        assert count_checks(lambda: [kernel(*args) for kernel, args in calls]) == 0
        x = torch.tensor([1, 1e-30])
        assert count_checks(lambda: ops.linear(x, x.diag())) == 1

    def test_one_ordinary_element_is_found_among_tiny_ones():
        grad = torch.full((64, 1000), 1e-37)
        assert has_subnormals(ops.linear(grad, torch.eye(1000) / 100))
        grad[37, 613] = -1
        assert not has_subnormals(ops.linear(grad, torch.eye(1000) / 100))


@every_op_but(EXACT)
@pytest.mark.parametrize(
    "change",
    [faded, lambda x: x * 2.0**-85, lambda x: x * 2.0**-124],
    ids=["faded", "small", "nearly subnormal"],
)
def test_results_stay_within_the_bound(op, change):
    for kernel, args in dict(reversed(kernel_calls(op, torch.float32))).items():
        if "attention" in kernel.name and "top" in kernel.argument_names:
            out = kernel.argument_names.index("out")  # What the forward left fits no other inputs.
            args = (*args[:out], None, None, None, *args[out + 3 :])
        for name, changed in variants(kernel, args, change):
            with about(kernel, (name, *changed)):
                actual = effects(kernel, kernel, copy_to(changed, "cpu"))
                assert_matches_reference(kernel, changed, actual)


def products_with_one_subnormal(tiny, large):
    """Calls that multiply the last element of `tiny`, and otherwise only zeros, by `large`."""
    size, ones, one = len(tiny), torch.ones_like(tiny), torch.ones(1, 1)
    picks = torch.zeros_like(tiny).index_fill(0, torch.tensor(size - 1), large)
    for rows in 1, 40:
        yield ops.linear, tiny.repeat(rows, 1), picks[None]
        yield ops.linear, picks.repeat(rows, 1), tiny[None]
    yield ops.quantized_linear, tiny, picks[None].sign().to(torch.int8), large * one
    yield ops.lora_linear, tiny, 0 * ones[None], picks[None].sign(), large * one
    yield ops.output_block, tiny, torch.zeros(1), picks[None]
    yield ops.swiglu, tiny, picks
    yield ops.rms_norm, tiny, picks
    yield ops.rope, tiny, picks, 0 * ones
    yield ops.inject_streams, tiny[1:] * picks[1:].sign(), 0 * ones[1:], large * one[0]
    yield ops.causal_conv1d, tiny.view(1, size, 1), picks[:, None]
    gate_up, down = torch.stack([picks.sign(), ones])[None], large * ones.view(1, size, 1)
    yield ops.moe_experts, tiny[None], 0 * one.long(), one, gate_up, down


@pytest.mark.parametrize("size", [2, 100], ids=["sampled", "past the sample"])
@pytest.mark.parametrize("large", [1e4, 1e30])
def test_a_subnormal_operand_counts_if_a_large_one_magnifies_it(size, large):
    tiny = torch.tensor([1.0] * (size - 1) + [1e-39])
    for packet, *given in products_with_one_subnormal(tiny, large):
        op = OPS[packet.default]
        args = op.with_defaults(tuple(given))
        with about(op, args):
            actual = effects(op, op, args)
            assert actual[0].any()
            assert_matches_reference(op, args, actual)


def test_an_ordinary_result_does_not_hide_the_loss():
    out = ops.linear(torch.tensor([1, 2.0**-130]), torch.tensor([[1, 2.0**127]]))
    assert out.item() == 1.125


def test_a_subnormal_weight_of_attention_counts_if_its_value_is_huge():
    query, key = torch.ones(1, 1, 1, 1), torch.tensor([0.0, -88]).view(1, 1, 2, 1)
    value, blocks = torch.tensor([0, 1e38]).view(1, 1, 2, 1), torch.tensor([[0, 1]]).int()
    caches = key.view(2, 1, 1, 1), value.view(2, 1, 1, 1)
    for out in (
        ops.attention(query, key, value),
        ops.sparse_attention(query, key, value, blocks[None]),
        ops.paged_attention(query[0], *caches, blocks, torch.tensor([2]).int()),
    ):
        assert out.item() == pytest.approx(math.exp(-88) * 1e38, rel=1e-5)


@pytest.mark.parametrize("gate", [-30, -60, -80, -87.5])
def test_gates_that_are_all_closed_keep_their_results(gate):
    op, args = OPS[ops.swiglu.default], (gate + torch.rand(100) / 2, 100 * torch.randn(100), None)
    assert_matches_reference(op, args, effects(op, op, args))
