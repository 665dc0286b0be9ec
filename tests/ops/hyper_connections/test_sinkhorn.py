import math

import pytest
import torch

from pypto_ops.core.op import OPS
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

sinkhorn = torch.ops.pypto.sinkhorn
OP = OPS[sinkhorn.default]


def of(rows, device):
    return sinkhorn(torch.tensor(rows, dtype=torch.float32, device=device)).cpu()


@pytest.mark.slow_when(device="npu")
def test_large_logits_give_the_identity(device):
    torch.testing.assert_close(of([[100, 0], [0, 100]], device), torch.eye(2), rtol=0, atol=3e-6)


def test_a_column_that_underflows_is_restored(device):
    torch.testing.assert_close(of([[0, -200], [0, -200]], device), torch.full((2, 2), 0.5))


def test_columns_are_normalised_last(device):
    c = of([[0, 0], [-30, 0]], device)
    torch.testing.assert_close(c.sum(0), torch.ones(2))
    torch.testing.assert_close(c.sum(1), torch.tensor([1.0244, 0.9756]), rtol=0, atol=5e-5)


@pytest.mark.parametrize("n", [3, 4])
def test_a_nan_matrix_leaves_its_neighbours_alone(device, n):
    x = torch.randn(5, n, n)
    x[2, 1] = -math.inf
    x[3, 0, 1] = -math.inf
    check_call(OP, (x, 20, 1e-6), device)
    nan = sinkhorn(x.to(device)).isnan().flatten(1)
    assert nan.all(1).tolist() == nan.any(1).tolist() == [False, False, True, False, False]


def test_subnormal_column_without_eps(isa):
    c = sinkhorn(torch.tensor([[0.0, -95], [0, -95]]), 20, 0.0)
    torch.testing.assert_close(c, torch.full((2, 2), 0.5))


@pytest.mark.parametrize(
    ("shape", "num_iters"),
    [((1000, 4, 4), 20), ((17, 4, 4), 500), ((33, 8, 8), 60), ((3, 16, 16), 20), ((2, 150, 150), 9)]
    + [((19, n, n), 7) for n in (1, 5, 7)],
)
def test_sizes_and_long_tapes(shape, num_iters, isa):
    args = (3 * torch.randn(shape), num_iters, 1e-6)
    check_call(OP, args, "cpu")
    check_backward(OP, args, "cpu")


def test_backward_saves_only_x(device):
    x, saved = torch.randn(3, 4, 4, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        sinkhorn(x)
    assert [t.data_ptr() for t in saved] == [x.data_ptr()]


@pytest.mark.slow_when(device="npu", eps=[1e-30, 0.25])
@pytest.mark.parametrize("eps", [0, 1e-30, 0.25])
def test_each_eps_is_used(eps, device):
    args = (torch.randn(3, 4, 4), 2, eps)
    check_call(OP, args, device)
    check_backward(OP, args, device)
