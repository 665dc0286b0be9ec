"""The CPU's matrix products, through the ops that use them, on every path of this processor."""

import itertools
import math

import pytest
import torch

from pypto_ops.ops.products._quantized import dequantize, input_steps
from pypto_ops.testing.compare import same_bits

linear = torch.ops.pypto.linear
quantized_linear = torch.ops.pypto.quantized_linear
input_gradient = torch.ops.pypto._quantized_linear_backward

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Every tile of the few-row routines, and every width of a panel of the many-row one.
ROWS = [*range(1, 8), 11, 13, 33, 49, 70, 90]
# A weight's dtype and bits.
FORMATS = {"int8": (torch.int8, 8), "packed8": (torch.int32, 8), "packed4": (torch.int32, 4)}


def whole_numbers(*shape, dtype=torch.float32):
    """Their products are exact in any order of summation."""
    return torch.randint(-3, 4, shape).to(dtype)


def any_bits(*shape, dtype):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def quantized(name, features, groups, group_size, zero_points=True, scale_dtype=torch.bfloat16):
    """Weight, scale, zero point and bits. Scales are powers of two, so bf16 holds every weight."""
    dtype, bits = FORMATS[name]
    fields = dtype.itemsize * 8 // bits
    return (
        any_bits(features, groups * group_size // fields, dtype=dtype),
        (2.0 ** torch.randint(-4, -1, (features, groups))).to(scale_dtype),
        any_bits(-(-features // fields), groups, dtype=dtype) if zero_points else None,
        bits,
    )


def exact(x, weight, bias=0):
    return (x.double() @ weight.double().t() + bias).to(x.dtype)


def by_columns(matrix):
    return matrix.t().contiguous().t()


def amid_nan(matrix):
    """The same numbers, in rows whose neighbours in memory would spoil any sum."""
    padded = matrix.new_full((matrix.shape[0] + 2, matrix.shape[1] + 5), math.nan)
    return padded[1:-1, 3:-2].copy_(matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_plain_weights_in_every_layout_tile_and_ragged_edge(product_path, dtype):
    ragged = itertools.product(ROWS, [(1, 1), (15, 2), (33, 5), (64, 67), (131, 139)])
    blocks = [(3, (1100, 530)), (530, (1100, 20)), (60, (70, 300)), (9, (40, 2100)), (7, (9, 8300))]
    for rows, (depth, features) in [*ragged, *blocks]:
        x, weight = (whole_numbers(size, depth, dtype=dtype) for size in (rows, features))
        bias = whole_numbers(features, dtype=dtype)
        expected, transposed = exact(x, weight, bias), amid_nan(weight.t()).t()
        for args in (
            (x, weight),
            (amid_nan(x), amid_nan(weight)),
            (amid_nan(x), transposed),
            (amid_nan(x.t()).t(), transposed),
        ):
            assert torch.equal(linear(*args, bias), expected), (rows, depth, features)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights_in_groups_of_every_kind(product_path, name, zero_points):
    layouts = [(1, 8), (5, 24), (19, 8), (3, 32), (9, 128), (1, 600), (2, 264)]
    if name == "int8":
        layouts += [(1, 75), (7, 1), (3, 35)]
    scale_dtypes = itertools.cycle(DTYPES[:3] + DTYPES[1:2] + DTYPES[3:])
    for (groups, group_size), dtype in itertools.product(layouts, DTYPES):
        features = 139 if groups == 3 else 11
        *stored, bits = quantized(
            name, features, groups, group_size, zero_points, next(scale_dtypes)
        )
        dense = dequantize(*stored, bits, torch.float64)
        for rows in 1, 7, 50:
            case = groups, group_size, dtype, rows
            x, grad = (whole_numbers(rows, size, dtype=dtype) for size in dense.shape[::-1])
            bias = whole_numbers(features, dtype=dtype)
            out = quantized_linear(amid_nan(x), *stored, bias, bits)
            assert torch.equal(out, exact(x, dense, bias)), case
            assert torch.equal(input_gradient(grad, *stored, bits), exact(grad, dense.t())), case


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("quantize_input", [False, True])
def test_scales_that_repeat_or_lie_apart(product_path, rows, quantize_input):
    weight, scale, _, _ = quantized("int8", 70, 1, 40)
    x = torch.randn(rows, 40)
    for view in scale[:1].expand(70, 1), amid_nan(scale):
        outs = [
            quantized_linear(x, weight, each, None, None, 8, quantize_input)
            for each in (view, view.clone(memory_format=torch.contiguous_format))
        ]
        assert torch.equal(*outs)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", FORMATS)
def test_an_infinite_input_meets_the_weights_less_their_zero_points(product_path, name, rows):
    *stored, bits = quantized(name, 64, 2, 32)
    x = whole_numbers(rows, 64, dtype=torch.bfloat16)
    x[0, 37] = math.inf
    expected = exact(x, dequantize(*stored, bits, torch.float64))
    out = quantized_linear(x, *stored, None, bits)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("spread", [0, 6, 13, 14, 40])
def test_no_input_is_rounded_beside_larger_ones(product_path, zero_points, spread):
    """The weights are the identity. Each row's elements differ by up to `spread` powers of two."""
    size = 256
    zeros = torch.randint(15, (size, 2)) if zero_points else torch.full((size, 2), 8)
    codes = zeros.repeat_interleave(size // 2, 1) + torch.eye(size, dtype=torch.int64)
    weight, zero_point = (
        (each.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()
        for each in (codes, zeros.t())
    )
    stored = weight, torch.ones(size, 2).bfloat16(), zero_point.t() if zero_points else None
    digits = torch.randint(128, 256, (7, size)) * torch.randint(-1, 2, (7, size))
    largest = torch.tensor([-90, -70, -7, 0, 0, 60, 120])[:, None]
    powers = (largest - torch.randint(spread + 1, (7, size))).clamp(min=-126)
    x = torch.ldexp(digits.double(), powers).bfloat16()
    for rows in x, *x.split(1):
        assert torch.equal(quantized_linear(rows, *stored, None, 4), rows)


def with_int8_input(x, weight, scale):
    steps = input_steps(x)
    levels = (x.float() / steps).round().clamp(-128, 127)
    return ((levels.double() @ weight.double().t()).float() * steps * scale.float().t()).to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_inputs_give_exact_sums(product_path, dtype):
    ragged = itertools.product(ROWS, [(1, 1), (67, 5), (130, 139)])
    for rows, (depth, features) in [*ragged, (2, (2100, 530)), (270, (2100, 20))]:
        weight, scale, _, _ = quantized("int8", features, 1, depth)
        x = torch.randn(rows, depth, dtype=dtype)
        out = quantized_linear(amid_nan(x), weight, scale, None, None, 8, True)
        assert torch.equal(out, with_int8_input(x, weight, scale)), (rows, depth, features)


@pytest.mark.parametrize("rows", [5, 33])
def test_int8_inputs_at_the_extremes(product_path, rows):
    depth = 1 << 16
    weight = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, depth)
    x = torch.ones(rows, depth)
    x[1], x[2], x[3, -1], x[4, 7] = -1, 0, math.inf, math.nan
    out = quantized_linear(x, weight, torch.ones(2, 1), None, None, 8, True)
    assert torch.equal(out[:3], with_int8_input(x[:3], weight, torch.ones(2, 1)))
    assert out[3:5].isnan().all()
    assert out[5:].isfinite().all()


@pytest.mark.parametrize("depth", [64, 1024 + 96, 2048 + 128])
def test_blocks_for_matrix_units_and_their_remainders(matrix_units, depth):
    """Wherever there is AVX-512, the route of AMX runs oneDNN's kernels for that."""
    x, grad = (whole_numbers(83, size, dtype=torch.bfloat16) for size in (depth, 288))
    *int4, bits = quantized("packed4", 288, depth // 32, 32)
    int8, scale, _, _ = quantized("int8", 101, 1, depth)
    dense = dequantize(*int4, bits, torch.float64)
    for enabled in True, False:
        with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
            assert torch.equal(quantized_linear(x, *int4, None, bits), exact(x, dense))
            assert torch.equal(input_gradient(grad, *int4, bits), exact(grad, dense.t()))
            out = quantized_linear(x, int8, scale, None, None, 8, True)
            assert torch.equal(out, with_int8_input(x, int8, scale))


@pytest.mark.parametrize("rows", [1, 10, 150, 270])
def test_no_bit_depends_on_the_threads(product_path, with_threads, rows):
    x, weight = torch.randn(rows, 1056).bfloat16(), torch.randn(200, 1056).bfloat16()
    int8, int4 = quantized("int8", 200, 1, 1056, False), quantized("packed4", 200, 33, 32)

    def products():
        return [
            linear(x, weight),
            linear(x.float(), weight.float()),
            linear(x.float(), by_columns(weight.float())),
            linear(by_columns(x), by_columns(weight)),
            quantized_linear(x, *int8[:3], None, 8, True),
            quantized_linear(x.float(), *int4[:3], None, 4),
            input_gradient(x[:, :200], *int4),
        ]

    alone = with_threads(1, products)
    for threads in 2, 3, 8:
        assert all(map(same_bits, alone, with_threads(threads, products))), threads
