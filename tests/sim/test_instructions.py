"""The code engine's instructions, reached through PyPTO's operations and compared with torch."""

import pytest
import torch

from pypto_ops import sim
from pypto_ops._extras import require

pypto = require("pypto")
FP32, FP16, BF16 = pypto.DT_FP32, pypto.DT_FP16, pypto.DT_BF16
MODES = pypto.CastMode


def compute(formula, inputs, like, tile=(8, 64)):
    """One kernel of up to three inputs, whose results are stacked along the first axis."""

    def write(a, b, c, out):
        pypto.set_vec_tile_shapes(*tile)
        pypto.set_cube_tile_shapes([32, 32], [64, 64], [32, 32])
        for i, result in enumerate(formula(*(a, b, c)[:count])):
            pypto.assemble(result, [i * result.shape[0], 0], out)

    @pypto.frontend.jit
    def kernel(a: pypto.Tensor(), b: pypto.Tensor(), c: pypto.Tensor(), out: pypto.Tensor()):
        write(a, b, c, out)

    count = len(inputs)
    out = torch.empty_like(like, memory_format=torch.contiguous_format)
    # The cube loads whole tiles, which may end past a ragged operand.
    inputs = [torch.cat([t, *[t] * (32 // len(t) + 1)])[: len(t)] for t in inputs]
    sim.run(kernel, *inputs, *[inputs[0]] * (3 - count), out, engine="code")
    return out


def check(formula, inputs, expected, exact=True, **options):
    expected = torch.cat(expected)
    actual = compute(formula, inputs, expected, **options)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


@pytest.fixture
def x():
    return torch.randn(11, 70) * 4


def test_arithmetic_is_rounded_as_ieee_754_says(x):
    names = ["add", "sub", "mul", "div", "maximum", "minimum", "fmod"]
    unary = ["abs", "neg", "ceil", "floor", "trunc", "relu", "sign"]

    def formula(library, a, b):
        yield from (getattr(library, name)(a, b) for name in names)
        yield from (getattr(library, name)(a) for name in unary)
        yield library.where(library.gt(a, b), a * 0.3, b + 1.5)

    y = torch.randn_like(x)
    check(lambda a, b: formula(pypto, a, b), [x, y], list(formula(torch, x, y)))


def test_functions_and_broadcasts(x):
    def formula(library, a, column, row):
        yield from (getattr(library, name)(a) for name in ["exp", "log", "sqrt", "rsqrt"])
        yield from (library.reciprocal(a), library.pow(a, 1.5), a / column, a - row)
        yield from (a - library.amax(a, -1, True), a - library.amin(a, 0, True))
        yield from (a / library.sum(a, -1, True), a / library.sum(a, 0, True))
        yield from (library.cumsum(a, 0), library.tril(a, 1))

    inputs = [x.abs() + 0.1, torch.randn(11, 1), torch.randn(1, 70)]
    check(lambda *a: formula(pypto, *a), inputs, list(formula(torch, *inputs)), exact=False)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, FP16), (torch.bfloat16, BF16)])
def test_casts_of_every_16_bit_value_and_of_the_ties_between_them(dtype, name):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 1024)
    check(lambda a: [pypto.cast(a, FP32)], [values], [values.float()], tile=(8, 1024))
    ties = ((values.double() + values.roll(1).double()) / 2).float()
    wide = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2), ties * 2.0**-9])
    check(lambda a: [pypto.cast(a, name)], [wide], [wide.to(dtype)], tile=(8, 1024))


def test_roundings():
    x = torch.tensor([[-2.5, -1.5, -0.7, 0.5, 1.5, 2.5, 2.7, 3e9]])
    top = 2**31 - 1
    expected = {
        MODES.CAST_RINT: [-2, -2, -1, 0, 2, 2, 3, top],
        MODES.CAST_ROUND: [-3, -2, -1, 1, 2, 3, 3, top],
        MODES.CAST_FLOOR: [-3, -2, -1, 0, 1, 2, 2, top],
        MODES.CAST_CEIL: [-2, -1, 0, 1, 2, 3, 3, top],
        MODES.CAST_TRUNC: [-2, -1, 0, 0, 1, 2, 2, top],
    }
    modes = list(expected)
    whole = torch.tensor(list(expected.values()), dtype=torch.int32)
    check(lambda a: [pypto.cast(a, pypto.DT_INT32, mode) for mode in modes], [x], [whole])
    # Between 2048 and 4096, fp16 holds the even numbers.
    shift = 3000 * x.sign()[:, :7]
    halves = (2 * whole[:, :7] + shift).half()
    check(lambda a: [pypto.cast(a, FP16, m) for m in modes], [2 * x[:, :7] + shift], [halves])


def test_a_cast_to_int8_wraps_or_saturates():
    x = torch.tensor([[-300, -128, -1.5, 127, 130]]).half()

    def formula(a):
        modes = pypto.SaturationMode.ON, pypto.SaturationMode.OFF
        return [pypto.cast(a, pypto.DT_INT8, MODES.CAST_TRUNC, mode) for mode in modes]

    expected = [[-128, -128, -1, 127, 127], [-44, -128, -1, 127, -126]]
    check(formula, [x], [torch.tensor(expected, dtype=torch.int8)])


def test_bits():
    a, b = torch.randint(-(2**15), 2**15, (2, 5, 40), dtype=torch.int16)

    def formula(library, a, b):
        yield from (getattr(library, f"bitwise_{name}")(a, b) for name in ["and", "or", "xor"])
        yield from (library.bitwise_not(a), library.bitwise_and(a, 15), a + b)
        yield from (library.bitwise_left_shift(a, 3), library.bitwise_right_shift(a, 4))

    check(lambda a, b: formula(pypto, a, b), [a, b], list(formula(torch, a, b)))


def test_int8_products_are_exact():
    a, b = (torch.randint(-128, 128, (n, 1100), dtype=torch.int8) for n in (37, 50))
    a[0], b[0] = -127, -127  # This sum needs more than a float's 24 bits.
    bias = torch.randint(-99, 99, (1, 50), dtype=torch.int32)

    def formula(a, b, bias):
        for extra in None, {"bias_tensor": bias}:
            yield pypto.matmul(a, b, pypto.DT_INT32, b_trans=True, extend_params=extra)

    product = a.int() @ b.int().T
    check(formula, [a, b, bias], [product, product + bias])


def test_a_product_is_scaled_on_its_way_out():
    a, b = torch.randint(-9, 9, (2, 32, 32), dtype=torch.int8)
    scales = torch.randint(1, 8, (1, 32)) / 8

    def formula(a, b, scales):
        relu = {"relu_type": pypto.ReLuType.RELU}
        for extra in {"scale": 0.25, **relu}, {"scale_tensor": scales}:
            yield pypto.matmul(a, b, FP16, extend_params=extra)

    product, bits = a.float() @ b.float(), scales.view(torch.int32).to(torch.uint64)
    check(formula, [a, b, bits], [(product.relu() / 4).half(), (product * scales).half()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_transposed_operands(dtype):
    a, b = torch.randint(-9, 9, (2, 70, 70)).to(dtype)

    def formula(a, b):
        return [pypto.matmul(a, b, FP32, a_trans=i > 1, b_trans=i % 2 > 0) for i in range(4)]

    check(formula, [a, b], [p.float() @ q.float() for p in (a, a.T) for q in (b, b.T)])


@pytest.mark.parametrize(("width", "tile"), [(20, 32), (700, 704), (700, 128)])
def test_topk(width, tile):
    x = torch.randint(-50, 50, (3, width)) + 0.5  # Ties go to the smaller index.

    def formula(a):
        for largest in True, False:
            values, indices = pypto.topk(a, 8, -1, largest)
            yield from (values, pypto.cast(indices, FP32))

    sorts = (x.sort(stable=True, descending=largest) for largest in (True, False))
    check(formula, [x], [part[:, :8].float() for pair in sorts for part in pair], tile=(2, tile))


def test_gather_and_scatter(x):
    index = torch.rand_like(x).argsort().int()
    rows = torch.randint(11, (11,), dtype=torch.int32)

    def formula(a, index, rows):
        yield from (pypto.gather(a, 1, index), pypto.index_select(a, 0, rows))
        yield pypto.scatter(a * 0.0, 1, index, a)

    expected = [x.gather(1, index.long()), x[rows], torch.zeros_like(x).scatter(1, index.long(), x)]
    check(formula, [x, index, rows], expected, tile=(16, 128))


def test_rearranging():
    x = torch.randn(24, 48)

    def formula(a):
        left = pypto.view(a, [24, 24], [0, 0])
        yield from (pypto.gathermask(a, 1), pypto.gathermask(a, 2), pypto.transpose(left, 0, 1))

    check(formula, [x], [x[:, 0::2], x[:, 1::2], x[:, :24].T])


def test_scatter_update_writes_only_its_rows():
    @pypto.frontend.jit
    def update(rows: pypto.Tensor(), index: pypto.Tensor(), cache: pypto.Tensor()):
        pypto.set_vec_tile_shapes(4, 64)
        cache.move(pypto.scatter_update(cache, -2, index, rows))

    rows, cache, index = torch.randn(3, 64), torch.randn(10, 64), torch.tensor([[7], [0], [4]])
    expected = cache.index_copy(0, index.flatten(), rows)
    sim.run(update, rows, index, cache, engine="code")
    assert torch.equal(cache, expected)


def test_padding_stops_at_the_valid_rows_of_its_result():
    """The result is the head of `concat`'s buffer, whose other rows are written first."""

    @pypto.frontend.jit
    def kernel(
        a: pypto.Tensor([pypto.DYNAMIC, 64], FP32),
        b: pypto.Tensor([4, 64], FP32),
        out: pypto.Tensor([8, 64], FP32),
    ):
        pypto.set_vec_tile_shapes(16, 64)
        for _ in pypto.loop(1):
            pypto.set_pass_options(sg_set_scope=1)
            rest = b + 0.0
            head = pypto.view(a, [4, 64], [0, 0], valid_shape=[a.shape[0].min(4), 64])
            padded = pypto.fillpad(head * pypto.amax(rest, 0, keepdim=True))
            pypto.assemble(pypto.concat([padded, rest], 0) * 2.0, [0, 0], out)

    a, b, out = torch.randn(2, 64), torch.randn(4, 64), torch.empty(8, 64)
    sim.run(kernel, a, b, out, engine="code")
    assert torch.equal(out, 2 * torch.cat([a * b.amax(0), torch.zeros(2, 64), b]))
