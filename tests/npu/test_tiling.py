"""The fills, axpy and Sinkhorn across tile boundaries, which the ops' small samples never reach."""

import pytest
import torch
from torch.testing import assert_close

import pypto_ops
from benchmarks.modelled.harness.sweep import overridden
from pypto_ops.kernels.hyper_connections import sinkhorn
from pypto_ops.kernels.pointwise import _pointwise
from pypto_ops.kernels.pointwise.axpy import axpy
from pypto_ops.npu.launch import capture
from pypto_ops.ops.hyper_connections.sinkhorn import backward_reference, reference

ops = torch.ops.pypto


@pytest.fixture(scope="module")
def small_tiles():
    """The interpreter's time grows with the square of a tensor's size."""
    constants = {"TILE_ELEMENTS": 128, "BROADCAST_COLUMNS": 64, "MIN_TILES_TO_GROUP": 6}
    with overridden(_pointwise, constants):
        yield


@pytest.mark.slow_unless(shape=[(9, 141), (3, 5, 70)])
@pytest.mark.parametrize(
    ("shape", "other"),
    [
        ((9, 141), (9, 141)),  # Two grouped tasks, a whole tile and a ragged one.
        ((1024,), ()),
        ((5, 150), (150,)),
        ((5, 150), (5, 1)),
        ((3, 5, 70), (3, 1, 70)),
        ((3, 5, 70), (5, 1)),
        ((2, 3, 2, 70), (3, 1, 70)),  # Too many changes of broadcasting for three axes.
    ],
)
def test_pointwise_tiles_cover_the_tensor(shape, other, npu, small_tiles):
    y, x, mask = torch.randn(shape), torch.randn(other), torch.rand(other) < 0.6
    with pypto_ops.record() as calls:
        filled = ops.masked_fill(y.to(npu), mask.to(npu), -torch.inf)
        summed = ops.axpy_(y.to(npu), x.to(npu), 0.5, mask.to(npu))
        clipped = ops.masked_fill_gt_(y.to(npu), 0.1, 5)
    assert [call.fallback for call in calls] == [None] * 3
    assert torch.equal(filled.cpu(), y.masked_fill(mask, -torch.inf))
    assert torch.equal(summed.cpu(), torch.where(mask, y + 0.5 * x, 0))
    assert torch.equal(clipped.cpu(), y.masked_fill(y > 0.1, 5))


def test_a_broadcast_mask_and_a_transposed_tensor_are_not_copied(npu):
    x, mask = torch.empty(4, 80, 90, device=npu), torch.ones(80, 90, dtype=torch.bool, device=npu)
    with capture() as calls:
        ops.masked_fill_(x.mT, mask.mT, 0)
    source, kernel_mask, _, target = (tensor.data_ptr() for tensor in calls[0].tensors)
    assert (source, kernel_mask, target) == (x.data_ptr(), mask.data_ptr(), x.data_ptr())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("threshold", [0.1, 1e39, -1e39, 2**63 - 1, float("nan"), True])
def test_threshold_rounds_as_in_aten(threshold, dtype, npu):
    x = torch.tensor([0.1, 0.1001, 1, 2, torch.inf, -torch.inf], dtype=dtype)
    assert torch.equal(
        ops.masked_fill_gt_(x.to(npu), threshold, 7).cpu(), x.masked_fill(x > threshold, 7)
    )


@pytest.mark.slow_unless(shape=(400, 4, 4))
@pytest.mark.parametrize(
    "shape", [(400, 4, 4), (19, sinkhorn.MAX_SIZE, sinkhorn.MAX_SIZE), (3, 1, 1)]
)
def test_sinkhorn_blocks_cover_the_batch(shape, npu):
    x, grad = torch.randn(2, *shape)
    with pypto_ops.record() as calls:
        result = ops.sinkhorn(x.to(npu), 3)
        grad_x = ops._sinkhorn_backward(grad.to(npu), x.to(npu), 3, 1e-6)
    assert [call.fallback for call in calls] == [None] * 2
    assert_close(result.cpu(), reference(x, 3, 1e-6))
    assert_close(grad_x.cpu(), backward_reference(grad, x, 3, 1e-6))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 5, sinkhorn.MAX_SIZE - 1, sinkhorn.MAX_SIZE])
def test_sinkhorn_fits_on_chip_up_to_its_limit(size, npu, fits_a_card):
    x = torch.empty(size, size, dtype=torch.bfloat16, device=npu)
    with capture() as calls:
        ops._sinkhorn_backward(x, x, 2, 1e-6)
    fits_a_card(*calls)


@pytest.mark.parametrize(
    ("size", "num_iters", "reason"),
    [(sinkhorn.MAX_SIZE + 1, 2, "do not fit"), (2, sinkhorn.MAX_ITERS + 1, "unrolls at most")],
)
def test_sinkhorn_falls_back_beyond_its_limits(size, num_iters, reason, npu):
    x = torch.randn(size, size)
    with pypto_ops.record() as calls:
        assert_close(ops.sinkhorn(x.to(npu), num_iters).cpu(), reference(x, num_iters, 1e-6))
    assert reason in calls[0].fallback


def test_more_elements_than_pypto_indexes_are_refused_before_any_copy(npu):
    huge = torch.zeros(1, device=npu).expand(2**31)
    with pytest.raises(pypto_ops.Unsupported, match="at most 2147483647 elements"):
        axpy(huge, huge, 1, None)
