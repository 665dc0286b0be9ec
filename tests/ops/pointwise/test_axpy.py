import math

import pytest
import torch

from pypto_ops.testing.compare import same_bits

ops = torch.ops.pypto


def test_chained_calls_apply_twice(device):
    y, x = torch.ones(3, device=device), torch.ones(3, device=device)
    assert ops.axpy_(ops.axpy_(y, x), x) is y
    assert y.tolist() == [3, 3, 3]


def test_input_that_overlaps_y_is_read_first(device):
    y = torch.arange(4.0, device=device).view(2, 2)
    assert ops.axpy_(y, y.t()).tolist() == [[0, 3], [3, 6]]
    assert ops.axpy_(y, y).tolist() == [[0, 6], [6, 12]]
    line = torch.arange(100.0, device=device)
    assert ops.axpy_(line[1:], line[:-1]).tolist() == list(range(1, 199, 2))


def test_elements_outside_the_mask_become_zero(device):
    y = torch.tensor([math.nan, -math.inf, 1], device=device)
    mask = torch.tensor([False, False, True], device=device)
    assert ops.axpy(y, torch.ones_like(y), 2, mask).tolist() == [0, 0, 3]


@pytest.mark.parametrize(
    ("dtype", "y", "x", "alpha"),
    [
        (torch.int64, 2**53 + 1, 2**31 + 1, 2**31 + 1),
        (torch.int64, -(2**63), -1, -(2**63) + 1),
        (torch.uint64, 2**63 + 1, 2**61 + 1, 3),
        (torch.uint64, 1, 1, 2**64 - 2),
        (torch.uint64, 2**64 - 1, 2, -1),
    ],
)
def test_64_bit_integers_are_exact(device, dtype, y, x, alpha):
    ys, xs = (torch.tensor([v] * 19, dtype=dtype).to(device) for v in (y, x))
    assert ops.axpy(ys, xs, alpha).tolist() == [y + alpha * x] * 19


def test_alpha_is_not_rounded_to_a_half_dtype(device):
    y, x = torch.zeros(2, dtype=torch.float16, device=device), torch.full((2,), 2.0**-10)
    assert ops.axpy(y, x.to(y), 2.0**20).tolist() == [1024, 1024]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("alpha", [1, 1.5, 0.5, 2.0**-9, 256])
def test_every_half_value_loads_and_rounds_as_in_aten(dtype, alpha, isa):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    actual = ops.axpy(torch.full_like(x, -0.0), x, alpha)
    expected = (x.float() * alpha).to(dtype)
    assert torch.equal(actual.isnan(), x.isnan())
    assert same_bits(actual[~x.isnan()], expected[~x.isnan()])


def test_result_keeps_the_memory_order_of_y(device):
    y = torch.randn(2, 4, 3, 8, device=device).transpose(1, 2)
    assert ops.axpy(y, y.contiguous()).stride() == y.stride()
