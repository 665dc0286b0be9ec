import math
import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from pypto_ops.testing.compare import same_bits

ops = torch.ops.pypto
T, F = True, False


def test_writes_through_a_transposed_view(device):
    base = torch.arange(6.0, device=device).view(2, 3)
    ops.masked_fill_(base.t(), torch.tensor([T, F], device=device), -1)
    assert base.tolist() == [[-1, -1, -1], [3, 4, 5]]


def test_leaves_the_columns_between_a_slice(device):
    base = torch.arange(6.0, device=device).view(2, 3)
    ops.masked_fill_(base[:, ::2], torch.tensor(T, device=device), -1)
    assert base.tolist() == [[-1, 1, -1], [-1, 4, -1]]


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded")
def test_expanded_self(device):
    x = torch.tensor([[0.0], [1.0]], device=device).expand(2, 3)
    mask = torch.tensor([[F, T, F], [F, F, F]], device=device)
    assert ops.masked_fill(x, mask, 7).tolist() == [[0, 7, 0], [1, 1, 1]]
    assert ops.masked_fill_(x, mask, 7).tolist() == [[7, 7, 7], [1, 1, 1]]
    assert ops.masked_fill_gt_(x, 2, 5).tolist() == [[5, 5, 5], [1, 1, 1]]


def test_overlapping_windows(device):
    base, mask = torch.zeros(200), torch.rand(101, 100) < 0.01
    ours = base.to(device, copy=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ops.masked_fill_(ours.unfold(0, 100, 1), mask.to(device), 1)
        base.unfold(0, 100, 1).masked_fill_(mask, 1)
    assert torch.equal(ours.cpu(), base)


def test_mask_that_is_a_view_of_self(device):
    x = torch.rand(70, 70) < 0.5
    ours = x.to(device, copy=True)
    assert torch.equal(ops.masked_fill_(ours, ours.t(), False).cpu(), x & ~x.t())


def test_larger_mask_grows_the_result(device):
    x, mask = torch.zeros(2, 2, device=device), torch.ones(1, 2, 2, dtype=bool, device=device)
    assert ops.masked_fill(x, mask, 1).shape == (1, 2, 2)


@pytest.mark.parametrize("value_device", ["cpu", None])
def test_tensor_value_that_overflows(device, value_device):
    x = torch.zeros(3, dtype=torch.float16, device=device)
    none = torch.zeros(3, dtype=bool, device=device)
    for op in (ops.masked_fill, ops.masked_fill_):
        with pytest.raises(RuntimeError, match="value cannot be converted"):
            op(x, none, torch.tensor(-1e9, device=value_device or device))
        with pytest.raises(RuntimeError, match="value cannot be converted"):
            op(x, none, -1e9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [-65504, -math.inf, math.nan, -0.0])
def test_special_values(device, dtype, value):
    x = torch.tensor([math.nan, math.nan, math.inf, -0.0], dtype=dtype)
    mask = torch.tensor([T, F, F, F])
    actual = ops.masked_fill(x.to(device), mask.to(device), value).cpu()
    expected = x.masked_fill(mask, value)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[2:].signbit(), expected[2:].signbit())


@pytest.mark.parametrize("value", [2**63 - 1, 2**53 + 1, -(2**63)])
def test_int64_is_exact(device, value):
    x, mask = torch.zeros(2, dtype=torch.int64, device=device), torch.tensor([T, F], device=device)
    assert ops.masked_fill(x, mask, value).tolist() == [value, 0]
    assert ops.masked_fill_(x, mask, torch.tensor(value, device=device)).tolist() == [value, 0]


SCALARS = [
    True,
    -1,
    127,
    128,
    -129,
    255,
    256,
    -255,
    -256,
    2**31,
    2**63 - 1,
    0.5,
    -0.5,
    255.5,
    65505,
]
SCALARS += [7e4, 3.4e38, 1e39, 2.0**63, math.inf, math.nan, 2 + 0j, 1j, complex(1, 1e39)]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex32]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_convert_or_fail_as_in_aten(dtype):
    x, mask = torch.zeros(2, dtype=dtype), torch.tensor([T, F])
    for value in SCALARS:
        try:
            expected = x.masked_fill(mask, value)
        except RuntimeError:
            for where in ("cpu", "meta"):
                with pytest.raises(RuntimeError, match="value"):
                    ops.masked_fill(x.to(where), mask.to(where), value)
        else:
            assert same_bits(ops.masked_fill(x, mask, value), expected), value
            assert ops.masked_fill(x.to("meta"), mask.to("meta"), value).dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES[:-2], ids=str)
def test_threshold_compares_as_in_aten(dtype, isa):
    if dtype.is_floating_point:
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).to(dtype)
    else:
        near = torch.tensor([0, 2**24, 2**31, 2**53, 2**63 - 1])
        x = (near[:, None] + torch.arange(-300, 300)).to(dtype)
    for threshold in [*SCALARS[:-3], 0.1, -0.0, -math.inf, 2.0**24, 2**53 + 1, 1e-8]:
        expected = x.masked_fill(x > threshold, 1)
        assert same_bits(ops.masked_fill_gt_(x.clone(), threshold, 1), expected), threshold


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag])
def test_lazily_conjugated_or_negated_self(view):
    ours, mask = torch.randn(5, dtype=torch.complex64), torch.tensor([T, F, T, F, F])
    expected, value = ours.clone(), 2j if view is torch.conj else 2
    ops.masked_fill_(view(ours), mask, value)
    view(expected).masked_fill_(mask, value)
    assert torch.equal(ours, expected)
    with torch.inference_mode():
        assert torch.equal(ops.masked_fill_(view(ours.clone()), mask, value), view(expected))


@pytest.mark.parametrize("dtypes", [(torch.complex128, torch.float64), (torch.complex128,) * 2])
def test_complex_gradients(dtypes):
    x = torch.randn(4, dtype=dtypes[0], requires_grad=True)
    value = torch.randn((), dtype=dtypes[1], requires_grad=True)
    assert torch.autograd.gradcheck(ops.masked_fill, (x, torch.tensor([T, F, T, F]), value))


@pytest.mark.parametrize("mask_shape", [(3, 1, 2500), (70, 1), (70, 2500), (3, 1, 1)])
@pytest.mark.parametrize("columns", [slice(None), slice(3), slice(None, None, 2), slice(300)])
def test_threads_and_buffers_at_size(mask_shape, columns, isa):
    x, mask = torch.randn(3, 70, 2500)[..., columns], (torch.rand(mask_shape) < 0.5)[..., columns]
    expected = x.masked_fill(mask, 3)
    assert torch.equal(ops.masked_fill(x, mask, 3), expected)
    assert torch.equal(ops.masked_fill_(x, mask, 3), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_in_place_ops_allocate_nothing_large(requires_grad):
    x = torch.randn(64, 64, 64, requires_grad=requires_grad).clone().transpose(0, 1)
    row, mask = torch.randn(64), torch.rand(64, 1) < 0.5
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        ops.masked_fill_(x, mask, 1)
        ops.axpy_(x, row, 2, mask)
        ops.masked_fill_gt_(x.detach(), 0, 1)
    assert max(event.cpu_memory_usage for event in profiler.events()) < 1024
