"""rms_norm, add_rms_norm and gated_rms_norm."""

import math

import pytest
import torch

from pypto_ops.core.op import OPS, tensors_in
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
PLAIN, ADD, GATED = (OPS[op.default] for op in (ops.rms_norm, ops.add_rms_norm, ops.gated_rms_norm))
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def calls(x, other, weight):
    yield PLAIN, (x, weight, 1e-6, "cast_first")
    yield ADD, (x, other, weight, 1e-6, "one_plus")
    yield GATED, (x, other, weight, 1e-6)


def test_one_plus_adds_in_fp32(device):
    x = torch.tensor([1, 2, 3, 4], dtype=BF16, device=device)
    result = ops.rms_norm(x, torch.full_like(x, 0.003), style="one_plus")
    assert torch.equal(result.cpu(), torch.tensor([0.3672, 0.7344, 1.1016, 1.4688], dtype=BF16))


@pytest.mark.slow_when(device="npu")
def test_each_casting_order_is_kept(device):
    """The orders differ by an ulp in a quarter of the elements, which a tolerance would hide."""
    x, other, weight = torch.randn(8, 40).to(BF16), torch.randn(8, 40).to(BF16), torch.randn(40)
    weight = weight.to(BF16)
    styles = [(PLAIN, (x, weight, 1e-6, style)) for style in ("cast_last", "one_plus")]
    for op, args in [*calls(x, other, weight), *styles]:
        actual = op(*(arg.to(device) if torch.is_tensor(arg) else arg for arg in args))
        expected = op.reference(*args)
        if op is ADD:
            assert torch.equal(actual[1].cpu(), x + other)
            actual, expected = actual[0], expected[0]
        assert (actual.cpu() != expected).sum() <= 2


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("dtypes", [(BF16, BF16, FP32), (FP32, FP16, BF16)], ids=str)
def test_mixed_dtypes(dtypes, device):
    tensors = torch.randn(5, 24), torch.randn(5, 24), torch.randn(24)
    for op, args in calls(*map(torch.Tensor.to, tensors, dtypes)):
        check_call(op, args, device)
        check_backward(op, args, device)


def test_fp16_squares_do_not_overflow(device):
    x = torch.tensor([[6e4, -6e4] * 20, [0] * 40], dtype=FP16, device=device)
    assert ops.rms_norm(x).tolist() == [[1, -1] * 20, [0] * 40]


def test_nan_and_infinity_stay_in_their_rows(device):
    x = torch.randn(4, 40)
    x[1, 3], x[2, 39] = math.nan, math.inf
    check_call(PLAIN, (x, torch.randn(40), 1e-6, "cast_first"), device)
    assert ops.rms_norm(x.to(device)).isnan().sum(1).tolist() == [0, 40, 1, 0]


def test_a_saturated_gate_is_finite(device):
    gate = torch.tensor([-1e4, -100, 100, 1e4]).repeat(2, 10)
    args = torch.randn(2, 40), gate, torch.randn(40), 1e-6
    check_call(GATED, args, device)
    check_backward(GATED, args, device)


@pytest.mark.parametrize("shape", [(37, 128), (19, 121), (3, 2050)], ids=str)
def test_bf16_rows_in_groups_and_in_pairs_of_registers(shape, isa):
    x, other, weight = (torch.randn(size).to(BF16) for size in (shape, shape, shape[-1]))
    x *= 2.0 ** torch.randint(-9, 9, (len(x), 1))
    x[1, 3], x[2, 4] = math.inf, math.nan
    x.view(torch.int16)[2, 5] = -1  # The NaN that a rounding would most easily lose.
    for op, args in calls(x, other, weight):
        actual, expected = (tensors_in(run(*args))[0] for run in (op, op.reference))
        assert torch.equal(actual.isnan(), expected.isnan())
        assert (actual != expected)[~expected.isnan()].float().mean() < 0.01
        check_call(op, args, "cpu")


@pytest.mark.parametrize("shape", [(3, 1), (300, 130), (70, 4099), (2, 70_001)], ids=str)
def test_long_rows_and_many_rows(shape, isa):
    for op, args in calls(torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])):
        check_call(op, args, "cpu")
        check_backward(op, args, "cpu")


def test_weight_gradient_is_the_same_on_any_number_of_threads():
    grad, x, weight = torch.randn(500, 256), torch.randn(500, 256), torch.randn(256)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(ops._rms_norm_backward(grad, x, weight, 1e-6, "cast_first")[1])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)
