"""`quantized_linear` on the CPU with FP8 weights, and with static input scales."""

import math

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, quantize

from pypto_ops.core.op import OPS
from pypto_ops.ops.products._quantized import FP8

linear = torch.ops.pypto.quantized_linear
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 40])
def test_every_fp8_code_has_its_value(product_path, rows, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    expected, scale = codes.to(dtype).expand(rows, -1), torch.ones(1, 1)
    assert expected[0, [1, 126]].tolist() == [2**-9, 448]
    for column in 0, 17, 40, 63, 70:
        weight = torch.zeros(256, 71, dtype=FP8)
        weight[:, column] = codes
        out = linear(torch.ones(rows, 71, dtype=dtype), weight, scale)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    grad = torch.ones(rows, 1, dtype=dtype)
    back = torch.ops.pypto._quantized_linear_backward(grad, codes[None], scale, None, 8)
    torch.testing.assert_close(back, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((576, 256), (128, 128)),  # DeepSeek's latents end in a short block.
        ((192, 330), (128, 128)),  # Two equal blocks would fit these rows too.
        ((70, 200), (1, 200)),
        ((70, 200), (70, 200)),
        ((96, 120), (32, 24)),
    ],
)
def test_each_fp8_block_has_its_own_scale(product_path, shape, block, dtype):
    """Sums of these few-bit numbers are exact in fp32, in any order."""
    levels = torch.randint(-15, 16, shape).double()
    scale = 2.0 ** torch.randint(-5, 0, [-(-n // b) for n, b in zip(shape, block, strict=True)])
    dense = levels * scale.kron(torch.ones(block))[: shape[0], : shape[1]]
    for rows in 1, 3, 7, 19, 70:
        x, grad = (torch.randint(-3, 4, (rows, size)).double() for size in reversed(shape))
        leaf = x.to(dtype).requires_grad_()
        out = linear(leaf, levels.to(FP8), scale)
        out.backward(grad.to(dtype))
        assert torch.equal(out, (x @ dense.T).to(dtype))
        assert torch.equal(leaf.grad, (grad @ dense).to(dtype))
    assert torch.equal(
        OPS[linear.default].reference(x, levels.to(FP8), scale, None, None, 8, False), x @ dense.T
    )


@pytest.mark.parametrize("rows", [3, 140])
def test_a_static_scale_gives_the_levels_of_compressed_tensors(product_path, rows):
    x, step = torch.randn(rows, 250), torch.tensor([0.013])
    x[0, :4] = torch.tensor([math.inf, -math.inf, 1e30, -1e9])
    x[1] = (torch.arange(250) - 124.5) * step  # Ties, or an ulp away.
    expected = quantize(x, step, torch.zeros(1), QuantizationArgs()) * step
    x[2, 249], expected[2] = math.nan, math.nan
    args = x, torch.eye(250, dtype=torch.int8), torch.ones(250, 1), None, None, 8, True, step
    for function in linear, OPS[linear.default].reference:
        torch.testing.assert_close(function(*args), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 40])
def test_large_codes_with_a_small_scale_do_not_overflow(product_path, rows):
    x, codes = torch.full((rows, 128), 2.0**119).bfloat16(), torch.full((4, 128), 448.0).to(FP8)
    assert (linear(x, codes, torch.full((1, 1), 2.0**-20)) == 448 * 2.0**106).all()
