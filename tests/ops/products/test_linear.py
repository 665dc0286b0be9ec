import pytest
import torch
import torch.nn.functional as F

import pypto_ops
from pypto_ops.npu.launch import capture
from pypto_ops.testing.compare import assert_accurate

linear = torch.ops.pypto.linear
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def whole_numbers(*shape, dtype=torch.float32):
    """Their products are exact in any order of summation."""
    return torch.randint(-3, 4, shape).to(dtype)


def exact(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double()).to(
        x.dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "size", "features"),
    [(5, 40, 9), (9, 30000, 3), (1030, 8, 1027), (1025, 1025, 3), (130, 1025, 1025)],
)
def test_many_rows_and_several_blocks(matrix_units, dtype, rows, size, features):
    x, weight = whole_numbers(rows, size, dtype=dtype), whole_numbers(features, size, dtype=dtype)
    bias = whole_numbers(features, dtype=dtype)
    truth = F.linear(x.double(), weight.double(), bias.double())
    assert_accurate(linear(x, weight, bias), truth.to(dtype), truth)
    assert_accurate(linear(x, weight.t().contiguous().t(), bias), truth.to(dtype), truth)


def test_a_row_does_not_depend_on_its_batch():
    x, weight = torch.randn(4, 300), torch.randn(70, 300)
    assert torch.equal(linear(x, weight), torch.stack([linear(row, weight) for row in x]))


@pytest.mark.parametrize(("rows", "most"), [(1, 0.01), (200, 0.7)])
def test_the_weight_is_never_copied_whole(largest_allocation, rows, most):
    weight = torch.ones(6144, 1024, dtype=torch.bfloat16)
    x = torch.ones(rows, 1024, dtype=torch.bfloat16)
    assert largest_allocation(lambda: linear(x, weight)) < most * weight.nbytes


def test_a_frozen_weight_keeps_no_activation():
    x, weight, saved = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        out = linear(x, weight)
    assert saved == [weight.shape]
    out.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * weight.sum(0).expand(3, 4))


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_autocast_is_that_of_f_linear(device, low, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    args = (
        whole_numbers(3, 16, dtype=dtype),
        whole_numbers(5, 16, dtype=wide),
        whole_numbers(5, dtype=wide),
    )
    args = [arg.to(device).requires_grad_() for arg in args]
    with torch.autocast(device, low):
        ours, theirs = linear(*args), F.linear(*args)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    grads = [torch.autograd.grad(out.sum(), args) for out in (ours, theirs)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_autocast_when_compiled():
    x, weight = whole_numbers(3, 16), whole_numbers(5, 16).requires_grad_()
    with torch.autocast("cpu"):
        out = torch.compile(lambda a, b: linear(a, b), backend="aot_eager", fullgraph=True)(
            x, weight
        )
        torch.testing.assert_close(out, F.linear(x, weight), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "features"), [(70, 300), (1, 5), (32, 128), (1, 129), (9, 257)])
@pytest.mark.parametrize("size", [600, 48])  # Only the second fills the cube's blocks.
def test_npu_crosses_its_tiles(npu, rows, size, features):
    shapes = (rows, size), (features, size), (features,)
    args = [whole_numbers(*shape, dtype=torch.bfloat16) for shape in shapes]
    with pypto_ops.record() as calls:
        out = linear(*(arg.to(npu) for arg in args))
    assert [call.fallback for call in calls] == [None]
    assert torch.equal(out.cpu(), exact(*args))


def test_npu_reads_nothing_past_a_ragged_vocabulary(npu, fits_a_card):
    x, weight = (torch.empty(n, 48, dtype=torch.bfloat16, device=npu) for n in (1, 50_257))
    with capture() as calls:
        linear(x, weight, x.new_empty(len(weight)))
    fits_a_card(*calls)


@pytest.mark.parametrize(("rows", "size", "reason"), [(257, 4, "256 rows"), (1, 65521, "65520")])
def test_npu_leaves_large_products_to_aten(npu, rows, size, reason):
    x, weight = whole_numbers(rows, size), whole_numbers(2, size)
    with pypto_ops.record() as calls:
        out = linear(x.to(npu), weight.to(npu))
    assert reason in calls[0].fallback
    assert torch.equal(out.cpu(), exact(x, weight))


def test_npu_compiles_once_for_all_rows_and_out_features(npu):
    with capture() as calls:
        for rows, features in (1, 3), (200, 500):
            linear(torch.zeros(rows, 64, device=npu), torch.zeros(features, 64, device=npu))
    assert len(calls) == 2
    assert calls[0].variant == calls[1].variant
