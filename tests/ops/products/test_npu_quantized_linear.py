"""`quantized_linear` on the NPU: FP8, static scales, odd groups, and what it asks of a card."""

import math

import pytest
import torch

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.npu.launch import capture
from pypto_ops.ops.products._quantized import FP8, dequantize
from pypto_ops.ops.products.quantized_linear import make_weight
from pypto_ops.sim._hollow import hollow
from pypto_ops.testing.maker import copy_to

linear, backward = torch.ops.pypto.quantized_linear, torch.ops.pypto._quantized_linear_backward
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def on_our_kernel(op, args, npu):
    with pypto_ops.record() as calls:
        out = op(*copy_to(args, npu))
    assert [call.fallback for call in calls] == [None]
    return out.cpu()


def test_every_fp8_code_has_its_value(npu):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)[:, None]
    out = on_our_kernel(linear, (torch.ones(1), codes, torch.ones(256, 1)), npu)
    torch.testing.assert_close(out, codes[:, 0].float(), rtol=0, atol=0, equal_nan=True)


def fp8(shape, blocks):
    return torch.randint(-8, 9, shape).to(FP8), 2.0 ** torch.randint(-4, 0, blocks), None, 8


def integers(features, groups, size, bits, packed):
    weight, scale, zero_point = make_weight(Maker(BF16), features, groups, size, bits, packed)
    return weight, (2.0 ** torch.randint(-3, 0, scale.shape)).to(BF16), zero_point, bits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "dtype", "build", "sizes"),
    [
        pytest.param(260, FP16, fp8, [(300, 200), (3, 2)], id="short blocks"),
        pytest.param(20, BF16, integers, [12, 133, 8, 4, True], id="int4 groups of 8"),
        pytest.param(20, BF16, fp8, [(24, 9000), (1, 1)], id="one scale, long rows"),
        pytest.param(2, FP32, fp8, [(12, 60), (4, 3)], id="blocks of 3 by 20"),
        pytest.param(2, BF16, fp8, [(20, 300), (20, 3)], id="a short group"),
        pytest.param(1, FP32, integers, [9, 900, 5, 8, False], id="int8 groups of 5"),
    ],
)
def test_each_block_has_its_own_scale(npu, monkeypatch, tokens, dtype, build, sizes):
    """Sums of these few-bit numbers are exact in fp32, in any order."""
    monkeypatch.setattr("pypto_ops.kernels.products.quantized_linear.PANEL_ROWS", 128)
    monkeypatch.setattr("pypto_ops.kernels.products.quantized_linear.COMPILED_TASKS", 4)
    *stored, bits = build(*sizes)
    dense = dequantize(*stored, bits, torch.float64)
    grad, x = (torch.randint(-3, 4, (tokens, size)).double() for size in dense.shape)
    bias = torch.randint(-3, 4, [len(dense)]).to(dtype)
    out = on_our_kernel(linear, (x.to(dtype), *stored, bias, bits), npu)
    assert torch.equal(out, (x @ dense.T + bias).to(dtype))
    grad_x = on_our_kernel(backward, (grad.to(dtype), *stored, bits), npu)
    assert torch.equal(grad_x, (grad @ dense).to(dtype))


def test_a_static_scale_clamps_infinities_and_keeps_a_nan_in_its_row(npu):
    x, step = torch.randn(5, 75), torch.tensor(2.0**-6, dtype=BF16)
    x[0, :4] = torch.tensor([math.inf, -math.inf, 1e30, -1e9])
    x[1] = (torch.arange(75) - 37.5) * step  # Ties, which a power of two divides exactly.
    expected = (x / step).round().clamp(-128, 127) * step
    x[2, 74], expected[2] = math.nan, math.nan
    args = x, torch.eye(75, dtype=torch.int8), torch.ones(75, 1), None, None, 8, True, step
    out = on_our_kernel(linear, args, npu)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def unfilled(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="npu")


def unfilled_fp8(features, size):
    blocks = -(-features // 128), -(-size // 128)
    return unfilled(features, size, dtype=FP8), unfilled(*blocks, dtype=FP32), None, 8


def unfilled_int4(features, size):
    words, zeros = (features, size // 8), (features // 8, size // 128)
    words, zeros = (unfilled(*shape, dtype=torch.int32) for shape in (words, zeros))
    return words, unfilled(features, size // 128), zeros, 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "features", "size"),
    [
        (unfilled_fp8, 7168, 18_432),
        (unfilled_fp8, 576, 7168),
        (unfilled_int4, 18_432, 7168),
    ],
)
def test_a_large_weight_fits_a_card_and_is_read_where_it_lies(
    npu, fits_a_card, build, features, size
):
    with hollow(), capture() as launches:
        *stored, bits = build(features, size)
        linear(unfilled(200, size), *stored, None, bits)
        backward(unfilled(200, features), *stored, bits)
    assert len(launches) == 2
    for launch in launches:
        others = [each for each in launch.tensors if each.data_ptr() != stored[0].data_ptr()]
        assert len(others) < len(launch.tensors)
        assert max(each.nbytes for each in others) <= 64 << 20
    fits_a_card(*launches)
