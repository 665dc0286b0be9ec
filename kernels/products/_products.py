"""A block of tokens times a layer's weight, plain or quantised, inside a larger kernel.

With int8 tokens the cube cores multiply integers. For any other quantised weight the vector cores
first *expand* (dequantise) a loop step's rows. The weight's shape is compiled in, so only tokens
are ragged.

A cube core loads whole blocks of rows and columns. What the vector cores pass it therefore lies in
a padded tensor, and an argument that such a load would run past goes through them too.
"""

import enum
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.products._quantized import (
    MAX_SIZE,
    ROW_UNIT,
    Format,
    Weight,
    from_int8,
    quantize_tokens,
    write_in_plane_order,
)
from pypto_ops.kernels.products.linear import DEPTH_BYTES, LOAD_BYTES, WEIGHT_BYTES
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    on_chip,
    own_task,
    part_of,
    power_of_two_within,
    pto_dtype,
    staged,
)
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._blocks import Projection

# A loop step has at most this many cube tasks, or tasks that expand the weight.
CUBE_TASKS = 24
EXPANDING_TASKS = 24
# The fewest features of a cube task.
LEAST_BLOCK = 32
# A cube core holds this much of each operand at once. A task takes at most this many such tiles.
OPERAND_BYTES = 64 << 10
MOST_DEPTHS = 64
# The most tokens and features that it multiplies at once.
CUBE_ROWS = 128
CUBE_COLUMNS = 256
# One tile of the result, in fp32.
RESULT_TILE = 16_384
# One tile of a weight that a vector core multiplies, and its greatest height.
DOT_TILE = 13_312
DOT_ROWS = 128


def even_step(total: int, most: int, unit: int) -> int:
    """A multiple of ``unit`` near ``most``, after which the last step is not much shorter."""
    count = -(-total // most)
    return -(-total // (count * unit)) * unit


class Step(NamedTuple):
    """The features of one loop step."""

    first: pypto.SymbolicScalar
    length: int
    latest: int  # The greatest ``first`` in the loop. The others lie whole steps before it.

    @property
    def unit(self) -> int:
        """What divides every ``first`` in a loop that expands a weight."""
        return math.lcm(math.gcd(self.latest, self.length), ROW_UNIT)


def steps(total: int, step: int, tail: int = 0) -> Iterator[Step]:
    """Loops over a static axis. Its last ``tail`` entries are a step of their own."""
    rest = total - tail
    whole = rest - rest % step
    for start, stop, count in ((0, whole, step), (whole, rest, rest - whole), (rest, total, tail)):
        if start < stop:
            for first in pypto.loop(start, stop, count):
                yield Step(first, count, stop - count)


def _corner(
    room: pypto.Tensor, shape: list[int], valid: Sequence[pypto.SymInt], step: Step
) -> pypto.Tensor:
    """The part of a padded tensor that holds values.

    PyPTO shrinks a tensor to what is used of it, unless it learns the offset only at run time.
    """
    zero = 0 if shape == room.shape else step.first.min(0)
    return pypto.view(room, shape, [zero, 0], valid_shape=list(valid))


@dataclass(frozen=True)
class Product:
    """What is compiled in to multiply blocks of ``rows`` tokens by one weight.

    The weight is ``[features, size]``. A plain one has no ``form``.
    """

    features: int
    size: int
    form: Format | None
    quantize_input: bool
    has_bias: bool
    dtype: pypto.DataType
    rows: int
    input_scale_dtype: pypto.DataType | None = None  # None unless the input scale is static.
    block: int = 0  # The features of one cube task.
    # A single token can instead be multiplied on a vector core, in the task that prepared it.
    on_vector_core: bool = False

    @classmethod
    def of(
        cls, layer: Projection, bits: int, quantize_input: bool, dtype: torch.dtype, rows: int
    ) -> "Product":
        weight, scale, zero_point, bias = layer
        form = None if scale is None else Format.of(weight, scale, zero_point, bits)
        features, size = weight.shape if form is None else (form.features, form.size)
        if size > MAX_SIZE:
            raise Unsupported(f"the kernel takes 1 to {MAX_SIZE} input features, not {size}")
        check_size(weight)
        int8 = quantize_input and form is not None
        static = None if layer.input_scale is None else pto_dtype(layer.input_scale.dtype)
        product = cls(features, size, form, int8, bias is not None, pto_dtype(dtype), rows, static)
        return replace(product, block=min(product.features_within(WEIGHT_BYTES), 512))

    def given(self, layer: Projection) -> tuple[torch.Tensor | None, ...]:
        """The tensors of a `Layer`, with None for one that it lacks."""
        weight, scale, zero_point, bias = layer
        shift = None if bias is None else as_rows(bias)
        if self.form is None or scale is None:
            return as_rows(weight), None, None, shift
        words, scale, zeros = self.form.operands(weight, scale, zero_point)
        return words, scale, None if zero_point is None else zeros, shift

    def operands(self, layer: Projection) -> tuple[torch.Tensor, ...]:
        """As `given`, with a single element that is never read in the place of None."""
        unused = layer.weight.new_empty(1, 1, dtype=torch.int8)
        return tuple(unused if tensor is None else tensor for tensor in self.given(layer))

    def operand(self, index: int) -> pypto.Tensor:
        """The annotation of one of the `operands`."""
        form, unused = self.form, ([1, 1], pypto.DT_INT8)
        bias = ([1, self.features], self.dtype) if self.has_bias else unused
        if form is None:
            weight = [self.features, self.size], self.dtype
            return pypto.Tensor(*(weight, unused, unused, bias)[index])
        words = [form.features, form.width], form.dtype
        scale = [1, form.scales], form.scale_dtype
        zeros = (form.zero_point_shape, form.dtype) if form.has_zero_point else unused
        return pypto.Tensor(*(words, scale, zeros, bias)[index])

    @property
    def expanded(self) -> Format | None:
        """The weight's format, if the vector cores have to expand it."""
        return None if self.quantize_input else self.form

    @property
    def itemsize(self) -> int:
        """The bytes of one element, as the cube cores multiply it."""
        return 1 if self.quantize_input else pypto.bytes_of(self.dtype)

    @property
    def unit(self) -> int:
        """A cube core loads a multiple of this many rows, and of as many columns, even in fp32."""
        return aligned(1, min(self.itemsize, 2))

    def loaded_shape(self, rows: int) -> list[int]:
        """The shape that a cube core reads of an operand with ``rows`` rows."""
        return [-(-length // self.unit) * self.unit for length in (rows, self.size)]

    def overruns(self, first: int, count: int) -> bool:
        """Whether a cube core would read past the weight, to multiply these of its rows."""
        if self.expanded or self.on_vector_core:
            return False
        rows, columns = self.loaded_shape(count)
        return (first + rows - 1) * self.size + columns > self.features * self.size

    def tail(self, step: int, unit: int) -> int:
        """The last features, which take a step of their own so that little else is `staged`."""
        last = (self.features - 1) % step + 1
        if not self.overruns(self.features - last, last):
            return 0
        return (last - 1) % math.lcm(self.block, unit) + 1

    def padded(self, operand: pypto.Tensor, step: Step) -> pypto.Tensor:
        """A computed operand, in a tensor that holds all that a cube core reads of it."""
        shape = self.loaded_shape(operand.shape[0])
        if shape == operand.shape:
            return operand
        room = pypto.tensor(shape, operand.dtype)
        pypto.assemble(operand, [0, 0], room)
        return _corner(room, operand.shape, operand.valid_shape, step)

    def features_within(self, weight_bytes: int) -> int:
        return max(power_of_two_within(weight_bytes // (self.size * self.itemsize)), LEAST_BLOCK)

    @property
    def longest_step(self) -> int:
        """The most features in a loop step.

        Each step prepares the tokens again, which costs less than waiting for another step to do
        it: the scheduler pays for every pair of dependent tasks.
        """
        if self.expanded:
            return EXPANDING_TASKS * self.expanded.task_rows
        return CUBE_TASKS * self.block

    def step_bytes(self, step: int, tail: int, source: "Source | None" = None) -> int:
        """Twice what the tasks of one step pass to each other: PyPTO reserves up to that."""
        step = min(step, self.features)
        values = math.prod(self.loaded_shape(step if self.expanded else tail)) * self.itemsize
        tokens = 0 if source is Source.IN_PLANE_ORDER else self.slack * self.itemsize
        return 2 * (values + tokens + self.rows * step * 4 * -(-self.size // self.depth))

    @property
    def depth(self) -> int:
        """The input features of one cube task.

        Many tokens need wide tiles, which cannot be deep, so a long row is cut into several tasks.
        """
        if not self.expanded or self.rows < CUBE_ROWS:
            return self.size
        tile = OPERAND_BYTES // CUBE_COLUMNS // self.itemsize
        return min(even_step(self.size, (MOST_DEPTHS - 4) * tile, tile), self.size)

    @property
    def slack(self) -> int:
        """The elements that must follow tokens which are `Source.WITH_SLACK`."""
        return math.prod(self.loaded_shape(self.rows))

    @property
    def dot_rows(self) -> int:
        """The rows of the weight that a vector core multiplies at once. 0 if none fits."""
        return min(DOT_TILE // aligned(self.size, 1), DOT_ROWS)

    def set_tiles(self, count: int) -> None:
        """Sets the cube tiles for ``count`` features, and the vector tile for their sums."""
        at_once = min(self.block, CUBE_COLUMNS)
        # A long row is cut into deeper tiles, to keep a task's operations few.
        least = 2 * power_of_two_within((self.depth * self.itemsize - 1) // MOST_DEPTHS)
        depth_bytes = max(min(DEPTH_BYTES, power_of_two_within(OPERAND_BYTES // at_once)), least)
        depth = depth_bytes // self.itemsize
        height = min(self.rows, CUBE_ROWS)
        loaded = depth * (LOAD_BYTES // ((aligned(height, 1) + self.block) * depth_bytes))
        pypto.set_cube_tile_shapes([height] * 2, [depth, loaded], [at_once, self.block])
        blocks = min(max(RESULT_TILE // self.rows // self.block, 1), -(-count // self.block))
        rows = min(power_of_two_within(RESULT_TILE // (blocks * self.block)), self.rows)
        pypto.set_vec_tile_shapes(rows, blocks * self.block)


class Source(enum.Enum):
    """Where a block of tokens comes from."""

    COMPUTED = enum.auto()
    FROM_SUMS = enum.auto()  # Computed from a product, in a task that their rounding may join.
    ARGUMENT = enum.auto()
    WITH_SLACK = enum.auto()  # An argument from `empty_with_slack`.
    IN_PLANE_ORDER = enum.auto()  # The same, with its columns in the order of the weight's planes.


class Tokens:
    """A block of tokens. Each form of them is made once, for all the weights that multiply it."""

    def __init__(self, values: pypto.Tensor, source: Source = Source.COMPUTED) -> None:
        self.values, self._source = values, source
        # Each entry holds its input scale, so that no other can take that one's id.
        self._rounded: dict[int, tuple[pypto.Tensor | None, tuple[pypto.Tensor, pypto.Tensor]]] = {}
        self._copies: dict[int, pypto.Tensor] = {}
        self._operands: dict[tuple[int, int], pypto.Tensor] = {}

    def rounded(self, input_scale: pypto.Tensor | None) -> tuple[pypto.Tensor, pypto.Tensor]:
        """As `quantize_tokens`."""
        if id(input_scale) not in self._rounded:
            rounded = quantize_tokens(
                self.values, input_scale, self._source is not Source.FROM_SUMS
            )
            self._rounded[id(input_scale)] = input_scale, rounded
        return self._rounded[id(input_scale)][1]

    def operand(self, layer: "Layer", step: Step) -> pypto.Tensor:
        """The form that the layer multiplies, where its core may load it."""
        product = layer.product
        values = self.rounded(layer.input_scale)[0] if product.quantize_input else self.values
        key = id(values), product.expanded.planes if product.expanded else 1
        if key not in self._operands:
            self._operands[key] = self._operand(values, product, step, planes=key[1])
        return self._operands[key]

    def _operand(
        self, values: pypto.Tensor, product: Product, step: Step, planes: int
    ) -> pypto.Tensor:
        if product.on_vector_core or self._source is Source.IN_PLANE_ORDER:
            return values
        if product.quantize_input:
            return product.padded(values, step)
        if planes > 1:
            room = pypto.tensor(product.loaded_shape(product.rows), values.dtype)
            write_in_plane_order(values, planes, room)
            return _corner(room, values.shape, values.valid_shape, step)
        if self._source is Source.WITH_SLACK:
            return values
        return product.padded(staged(values) if self._source is Source.ARGUMENT else values, step)

    def copies(self, token: pypto.Tensor, count: int) -> pypto.Tensor:
        """A single token repeated ``count`` times. A broadcast would repeat it for every tile."""
        if id(token) not in self._copies:
            size = token.shape[1]
            pypto.set_vec_tile_shapes(count, aligned(size, 1))
            row = _wide(token)
            self._copies[id(token)] = pypto.expand_clone(row, [count, size]) if count > 1 else row
        return self._copies[id(token)]


class Sums(NamedTuple):
    """A product, and what has yet to be applied to it."""

    raw: pypto.Tensor
    factors: list[pypto.Tensor]
    bias: pypto.Tensor | None
    dtype: pypto.DataType

    def result(self) -> pypto.Tensor:
        value = self.raw
        for factor in self.factors:
            value = cast_to(value, FP32) * cast_to(factor, FP32)
        if self.bias is not None:
            value = value + cast_to(self.bias, FP32)
        return cast_to(value, self.dtype)


def _wide(values: pypto.Tensor) -> pypto.Tensor:
    return from_int8(values) if values.dtype == pypto.DT_INT8 else cast_to(values, FP32)


def _dots(copies: pypto.Tensor, rows: pypto.Tensor) -> pypto.Tensor:
    """``token @ rows.T`` in fp32, given a tile that is filled with copies of the token."""
    (height, size), count = copies.shape, rows.shape[0]
    column = pypto.tensor([count, 1], FP32)
    pypto.set_vec_tile_shapes(height, aligned(size, 1))
    for first in range(0, count, height):
        part = part_of(rows, 0, first, min(height, count - first))
        terms = _wide(part) * part_of(copies, 0, 0, part.shape[0])
        pypto.assemble(pypto.sum(terms, -1, keepdim=True), [first, 0], column)
    pypto.set_vec_tile_shapes(1, aligned(count, 1))
    return pypto.reshape(column, [1, count])


def _by_depths(
    left: pypto.Tensor, right: pypto.Tensor, depth: int, dtype: pypto.DataType
) -> pypto.Tensor:
    """``left @ right.T``, ``depth`` columns to a task. A sum of several parts stays in fp32."""
    size, terms = left.shape[1], []
    for first in range(0, size, depth):
        parts = (part_of(side, 1, first, min(depth, size - first)) for side in (left, right))
        terms.append(pypto.matmul(*parts, dtype if depth == size else FP32, b_trans=True))
    return functools.reduce(operator.add, terms)


@dataclass(frozen=True)
class Layer:
    """A linear layer inside a kernel."""

    product: Product
    words: pypto.Tensor
    scale: pypto.Tensor
    zero_point: pypto.Tensor
    bias: pypto.Tensor
    input_scale: pypto.Tensor | None = None

    def sums(self, tokens: Tokens, step: Step, combine: bool = True) -> Sums:
        """The step's features. Its ``first``, and ``combine``, are as for `Weight.expand`."""
        product, (first, count, latest) = self.product, step
        dtype, factors = FP32 if product.has_bias else product.dtype, []
        left = tokens.operand(self, step)
        shape, loaded = [count, product.size], product.loaded_shape(count)
        if form := product.expanded:
            room = pypto.tensor(loaded, product.dtype)
            weight = Weight(form, self.words, self.scale, self.zero_point)
            weight.expand(first, count, room, combine=combine, unit=step.unit)
            right = _corner(room, shape, shape, step)
        elif product.overruns(latest, count):
            room = staged(pypto.view(self.words, loaded, [first, 0], valid_shape=shape))
            right = _corner(room, shape, shape, step)
        else:
            # Left to derive the valid shape, PyPTO would compile each cube task by itself.
            right = pypto.view(self.words, shape, [first, 0], valid_shape=shape)
        if product.quantize_input:
            dtype = pypto.DT_INT32
            worth = tokens.rounded(self.input_scale)[1]
            factors = [worth, pypto.view(self.scale, [1, count], [0, first])]
        if product.on_vector_core:
            with own_task():
                raw = _dots(tokens.copies(left, even_step(count, product.dot_rows, 1)), right)
                # A reshape that is assembled with no cast or other step between gets wrong offsets.
                raw = on_chip(raw) if product.dtype == FP32 else raw
        else:
            product.set_tiles(count)
            raw = _by_depths(left, right, product.depth, dtype)
        bias = pypto.view(self.bias, [1, count], [0, first]) if product.has_bias else None
        return Sums(raw, factors, bias, product.dtype)
