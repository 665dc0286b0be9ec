"""The contract is worth only what it rejects."""

import itertools
import math

import pytest
import torch

from pypto_ops import define_op
from pypto_ops.testing import check_op
from pypto_ops.testing.compare import assert_accurate

numbers = itertools.count()


def doubling(kernel=None, **overrides):
    name = f"faulty::double{next(numbers)}"
    fields = {"reference": lambda x: 2 * x, "samples": lambda make: [(make(3, 5),)]}
    op = define_op(f"{name}(Tensor x) -> Tensor", **fields | overrides)
    if kernel:
        torch.library.impl(name, "cpu", kernel)
    return op


def test_a_right_op_passes():
    check_op(doubling(lambda x: (x + x).contiguous()))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"kernel": lambda x: 2.00001 * x}, "elements are wrong"),
        ({"kernel": lambda x: 2 * x}, "has the fake"),
        ({"kernel": lambda x: x.mul_(2).contiguous()}, "wrote to memory of x"),
        ({"backward": lambda needs, grad, x: grad}, "gradient of x"),
        ({"backward": lambda needs, grad, x: grad.mul_(2)}, "backward wrote"),
        ({"bad_samples": lambda make: [("x", (make(1),))]}, "bad x was accepted"),
    ],
)
def test_a_faulty_op_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_op(doubling(**fault))


@pytest.mark.parametrize(
    ("actual", "right"), [(math.nan, 1), (1, math.nan), (math.inf, 1), (-math.inf, math.inf)]
)
def test_special_values_must_agree(actual, right):
    expected = torch.tensor([right, 1.0])
    with pytest.raises(AssertionError, match=r"result\[0\]"):
        assert_accurate(torch.tensor([actual, 1.0]), expected, expected.double())
