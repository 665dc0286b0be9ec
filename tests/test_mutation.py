"""What autograd needs from an op that writes in place."""

import pytest
import torch
from torch.autograd import forward_ad

ops = torch.ops.pypto

WRITES = {
    "masked_fill_": lambda x: ops.masked_fill_(x, torch.tensor(True, device=x.device), 5),
    "masked_fill_gt_": lambda x: ops.masked_fill_gt_(x, 0, 5),
    "axpy_": lambda x: ops.axpy_(x, torch.ones_like(x), 4),
}


@pytest.fixture(params=WRITES)
def write(request):
    """Turns ones into fives."""
    return WRITES[request.param]


def view_made_without_grad(leaf):
    base = leaf.clone()
    with torch.no_grad():
        return base[:2]


@pytest.mark.parametrize(
    "target",
    [lambda x: x, lambda x: x[:2], lambda x: x.clone().split(2)[0], view_made_without_grad],
    ids=["leaf", "view of a leaf", "one of several views", "no-grad view"],
)
def test_refused_by_autograd_before_writing(device, write, target):
    x = target(torch.ones(4, device=device, requires_grad=True))
    with pytest.raises(RuntimeError, match="in-place"):
        write(x)
    assert x.tolist() == [1] * len(x)


def test_leaf_may_be_written_without_grad(device, write):
    x = torch.ones(2, device=device, requires_grad=True)
    with torch.no_grad():
        assert write(x).tolist() == [5, 5]
    assert x.is_leaf


def test_backward_notices_that_a_saved_tensor_changed(device, write):
    x = torch.ones(2, device=device)
    loss = (torch.ones(2, device=device, requires_grad=True) * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensor(device, write):
    with torch.inference_mode():
        x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        write(x)
    assert x.tolist() == [1, 1]
    with torch.inference_mode():
        assert write(x).tolist() == [5, 5]


def test_gradient_through_a_view_reaches_its_base(device):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    base = x * 1
    ops.axpy_(base[0], base[1], 2)
    ops.masked_fill_(base.t(), torch.tensor([[True], [False], [False]], device=device), 0)
    base.sum().backward()
    assert x.grad.tolist() == [[0, 1, 1], [0, 3, 3]]


def test_constant_gains_a_gradient_and_a_tangent(device):
    x = torch.ones(2, device=device, requires_grad=True)
    ops.axpy_(torch.zeros_like(x), x, 3).sum().backward()
    assert x.grad.tolist() == [3, 3]
    with forward_ad.dual_level():
        y = ops.axpy_(torch.zeros_like(x), forward_ad.make_dual(x.detach(), x.grad), 2)
        assert forward_ad.unpack_dual(y).tangent.tolist() == [6, 6]


def test_transform_refuses_a_write_to_a_captured_tensor():
    y = torch.zeros(2)
    with pytest.raises(RuntimeError, match="captured"):
        torch.func.grad(lambda x: ops.axpy_(y, x).sum())(torch.ones(2))
    assert y.tolist() == [0, 0]


def test_tensor_on_another_device_is_named(npu):
    y = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"x is on npu.*y is on cpu"):
        ops.axpy_(y, torch.ones(2, device=npu))
    with pytest.raises(RuntimeError, match=r"x is on npu.*y is on cpu"):
        ops.axpy_(y[0], torch.ones((), device=npu))
    assert y.tolist() == [1, 1]
