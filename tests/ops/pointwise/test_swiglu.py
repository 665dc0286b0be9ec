import math

import pytest
import torch
from torch.testing import assert_close

from pypto_ops.core.op import OPS
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

swiglu = torch.ops.pypto.swiglu
OP = OPS[swiglu.default]


def test_one_tensor_as_both_inputs_and_backward_twice(device):
    x = torch.randn(3, 8, requires_grad=True)
    grad = torch.randn(3, 8)
    (expected,) = torch.autograd.grad(OP.reference(x.exp(), x.exp(), None), x, grad)
    e, moved = x.to(device).exp(), grad.to(device, copy=True)
    result = swiglu(e, e)
    first, second = (torch.autograd.grad(result, x, moved, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert_close(first, expected)
    assert torch.equal(moved.cpu(), grad)


@pytest.mark.parametrize("limit", [None, 0.0, 2.0])
def test_values_at_and_far_beyond_the_limit(limit, device):
    values = torch.tensor([-1e4, -100, -2.5, -2, 0, 2, 2.5, 100])
    args = (*torch.cartesian_prod(values, values[2:]).t().contiguous(), limit)
    check_call(OP, args, device)
    check_backward(OP, args, device)


@pytest.mark.parametrize("limit", [None, 2.0])
def test_nan_and_infinity(limit, device):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0, 1])
    gate, up = torch.cartesian_prod(values, values).t()
    result = swiglu(gate.to(device), up.to(device), limit)
    assert_close(result.cpu(), OP.reference(gate, up, limit), equal_nan=True)


@pytest.mark.slow_when(device="npu")
def test_mixed_dtypes(device):
    args = torch.randn(5, 24).bfloat16(), torch.randn(5, 24).half(), None
    check_call(OP, args, device)
    check_backward(OP, args, device)


def test_halves_in_either_order(device):
    first, second = torch.randn(3, 2, 48).chunk(2, -1)
    whole = torch.cat([first, second], -1).to(device).chunk(2, -1)
    assert_close(swiglu(*whole).cpu(), OP.reference(first, second, None))
    assert_close(swiglu(*whole[::-1]).cpu(), OP.reference(second, first, None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_relative_accuracy_over_the_whole_range(dtype, isa):
    gate = torch.linspace(-80, 80, 100_003).to(dtype)
    exact = torch.nn.functional.silu(gate.double())
    result = swiglu(gate, torch.ones_like(gate))
    assert_close(result.double(), exact, rtol=max(torch.finfo(dtype).eps / 2, 3e-7), atol=0)
