"""No CPU kernel stalls on subnormal numbers, and none loses accuracy by flushing them.

Nothing here is timed. x86 raises a flag whenever it computes with a subnormal number, whether or
not that is slow on this processor, and a kernel that flushes leaves the flags as it found them.
"""

import ctypes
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
UNFLUSHED = ("axpy", "masked_fill", "filter_logits")
CHECKED = [op for op in library_ops() if not any(name in op.name for name in UNFLUSHED)]
every_op = pytest.mark.parametrize("op", CHECKED, ids=lambda op: op.name)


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
    """One element stays ordinary, since a tensor that is tiny throughout is not flushed."""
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

    @every_op
    def test_no_kernel_computes_with_subnormals(op, isa, with_threads):
        stalls = {
            (kernel.name, change.__name__, name, dtype)
            for dtype in {torch.float32, torch.bfloat16} & set(op.dtypes)
            for kernel, args in kernel_calls(op, dtype)
            if dict(zip(kernel.argument_names, args, strict=True)).get("eps") != 0
            for change in (sharp, faded)
            for name, changed in variants(kernel, args, change)
            if with_threads(1, lambda: meets_subnormals(kernel, *changed))  # noqa: B023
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

    def test_every_thread_flushes_and_is_left_as_it_was(with_threads):
        gate, up = torch.linspace(-90, 1, 512).repeat(2048, 1), torch.full((2048, 512), 1e-3)
        # More threads than any other test asks for, so that some start inside the op.
        assert not has_subnormals(with_threads(23, lambda: ops.swiglu(gate, up)))
        assert (torch.full((1 << 20,), 1e-30) * 1e-10).all()

    def test_one_ordinary_element_is_found_among_tiny_ones():
        grad = torch.full((64, 1000), 1e-37)
        assert has_subnormals(ops.linear(grad, torch.eye(1000) / 100))
        grad[37, 613] = -1
        assert not has_subnormals(ops.linear(grad, torch.eye(1000) / 100))


@every_op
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


@pytest.mark.parametrize("gate", [-30, -60, -80, -87.5])
def test_gates_that_are_all_closed_keep_their_results(gate):
    op, args = OPS[ops.swiglu.default], (gate + torch.rand(100) / 2, 100 * torch.randn(100), None)
    assert_matches_reference(op, args, effects(op, op, args))
