"""Sub-kernels for quantised weights: expanding (dequantising) their rows, and preparing tokens.

A packed weight is read as int16, the one dtype that PyPTO can shift. Field `p` of every word makes
up plane `p`, and the planes of a row are left side by side: interleaving them would cost more than
all the rest. Tokens are put in the same order instead. An FP8 weight is read as int8, since an A2
has no FP8 arithmetic.

Scales reach a tile in one of two ways. As a rule each group becomes a row of the tile, over which
its scale is broadcast. If rows share their scales, or groups do not make aligned rows, the scales
are *spread* instead: repeated until there is one for each element of a tile.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    cast_to,
    check_size,
    combine_axis,
    no_combine_axis,
    on_chip,
    own_task,
    part_of,
    power_of_two_within,
    pto_dtype,
    shared,
)
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.products._quantized import FP8, HALF_SPAN, block_length, fields_per_element

# One tile of a stored weight. FP8 takes more operations, so its tiles and tasks are half as large.
TILE_BYTES = 16 << 10
# One tile of tokens, in fp32, and how many of them one task rounds.
TOKEN_TILE = 12_288
TOKEN_TILES_PER_TASK = 2
# The elements of a weight that one task expands.
TASK_ELEMENTS = 128 << 10
# A tile of FP8 whose scales are spread, and the tiles in one task. Integers, which may have planes
# and zero points, get half of each. A tile whose scales are gathered is halved too.
SPREAD_TILE = 8192
SPREAD_TILES_PER_TASK = 8
# The fewest elements in a group whose scale is broadcast.
LEAST_GROUP = 32
# The rows that are expanded begin at a multiple of this, as a word of zero points does.
ROW_UNIT = 8
# A row of fp32 can be cut on chip only at multiples of this.
COLUMN_UNIT = 8
# A longer row would give a task too many operations.
MAX_SIZE = 32_768
# fp16's exponent has a bias of 15, and e4m3's one of 7.
_FP8_FACTOR = 2.0**8
_TINY = torch.finfo(torch.float32).tiny


class Part(NamedTuple):
    """Whole rows of a weight, or some groups of one row, so that its scales are adjacent."""

    row: int
    rows: int
    group: int
    groups: int

    @property
    def scales(self) -> int:
        return self.rows * self.groups


@dataclass(frozen=True)
class Format:
    """The compile-time parameters of one weight."""

    features: int
    size: int
    # One scale is for this many rows and elements of a row. The last block of each may be short.
    block_rows: int
    group_size: int
    bits: int
    packed: bool
    is_fp8: bool
    scale_dtype: pypto.DataType
    has_zero_point: bool

    @classmethod
    def of(
        cls, weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None, bits: int
    ) -> "Format":
        features, size = len(weight), weight.shape[1] * fields_per_element(weight, bits)
        if not 0 < size <= MAX_SIZE:
            raise Unsupported(f"the kernel takes 1 to {MAX_SIZE} input features, not {size}")
        if not features:
            raise Unsupported("the weight has no rows")
        check_size(weight.new_empty(features, size, device="meta"))
        packed, is_fp8 = weight.dtype == torch.int32, weight.dtype == FP8
        block_rows, group_size = 1, size // scale.shape[1]
        if is_fp8:
            block_rows = block_length(features, len(scale))
            group_size = min(block_length(size, scale.shape[1]), size)
        kind = bits, packed, is_fp8, pto_dtype(scale.dtype), zero_point is not None
        return cls(features, size, block_rows, group_size, *kind)

    @property
    def groups(self) -> int:
        return -(-self.size // self.group_size)

    @property
    def scales(self) -> int:
        return -(-self.features // self.block_rows) * self.groups

    @property
    def planes(self) -> int:
        return 16 // self.bits if self.packed else 1

    @property
    def width(self) -> int:
        """The columns of one plane."""
        return self.size // self.planes

    @property
    def dtype(self) -> pypto.DataType:
        return pypto.DT_INT16 if self.packed else pypto.DT_INT8

    @property
    def group(self) -> int:
        """The columns that one group has in one plane."""
        return self.group_size // self.planes

    @property
    def has_aligned_groups(self) -> bool:
        return self.groups == 1 or (
            self.group % COLUMN_UNIT == 0 and self.group_size >= LEAST_GROUP
        )

    @property
    def is_spread(self) -> bool:
        return self.block_rows > 1 or self.size % self.group_size > 0 or not self.has_aligned_groups

    @property
    def task_rows(self) -> int:
        """About how many rows one task expands."""
        if self.is_spread:
            return power_of_two_within(self.spread_tiles * self.spread_rows // len(self.spans))
        return power_of_two_within(TASK_ELEMENTS // (2 if self.is_fp8 else 1) // self.size)

    @property
    def spread_tiles(self) -> int:
        return SPREAD_TILES_PER_TASK // (1 if self.is_fp8 else 2)

    @property
    def spread_rows(self) -> int:
        """The height of a tile whose scales are spread. All its rows have the same scales."""
        return math.gcd(power_of_two_within(SPREAD_TILE // self.size), self.shared_rows(ROW_UNIT))

    @property
    def spans(self) -> list[range]:
        """The columns of each such tile in a plane: some whole groups, or part of one."""
        most = SPREAD_TILE // (1 if self.is_fp8 and self.has_aligned_groups else 2)
        whole = max(most // self.group, 1) * self.group
        runs = (range(self.width)[start : start + whole] for start in range(0, self.width, whole))
        return [run[start : start + most] for run in runs for start in range(0, len(run), most)]

    def shared_rows(self, unit: int) -> int:
        """How many rows at a time have the same scales, counted from a multiple of ``unit``."""
        return unit if self.block_rows >= self.features else math.gcd(unit, self.block_rows)

    @property
    def tile(self) -> tuple[int, int]:
        """The tile of a plane: whole rows, some whole groups of one row, or part of one group."""
        elements = TILE_BYTES // (2 if self.packed or self.is_fp8 else 1)
        if self.groups == 1:
            rows = max(power_of_two_within(elements // self.width), COLUMN_UNIT)
            rows = min(rows, self.task_rows)
            return rows, min(self.width, elements // rows)
        rows = min(power_of_two_within(elements // self.width), self.task_rows)
        return rows, min(self.width, elements // self.group * self.group or elements)

    @property
    def grouped_tile(self) -> tuple[int, int]:
        """The same tile with each group as a row, over which its scale is broadcast."""
        rows, columns = self.tile
        return rows * max(columns // self.group, 1), aligned(min(self.group, columns), 1)

    def parts(self, first: int, count: int) -> Iterator["Part"]:
        """Cuts a task's rows where its tiles could not share one load of scales."""
        rows, columns = self.tile
        groups = max(columns // self.group, 1)
        if groups == self.groups and rows * groups % COLUMN_UNIT == 0:
            rows = count
        for row in range(0, count, rows):
            for group in range(0, self.groups, groups):
                yield Part(
                    first + row, min(rows, count - row), group, min(groups, self.groups - group)
                )

    def tasks(self, count: int) -> Iterator[list["Part"]]:
        """The parts of ``count`` rows. Where they are many, a task gets fewer than `task_rows`."""
        for row in range(0, count, self.task_rows):
            parts = list(self.parts(row, min(self.task_rows, count - row)))
            most = max(TASK_OPERATIONS // self._operations(parts[0]), 1)
            yield from (parts[start : start + most] for start in range(0, len(parts), most))

    @property
    def lone_task_rows(self) -> int:
        """The most rows that are exactly one task and can be expanded by themselves, or 0."""
        rows = self.task_rows
        while not self.is_spread and rows >= ROW_UNIT and len(list(self.tasks(rows))) > 1:
            rows //= 2
        return rows if rows >= ROW_UNIT else 0

    def _operations(self, part: "Part") -> int:
        """An upper bound on the operations that expand a part whose scales are broadcast."""
        rows, columns = self.tile
        tiles = -(-part.rows // rows) * -(-part.groups * self.group // columns)
        zero_points = 7 + 4 * min(part.rows, ROW_UNIT) if self.has_zero_point else 0
        return 5 + zero_points + tiles * (1 + self.planes * (15 if self.is_fp8 else 9))

    @property
    def zero_point_shape(self) -> list[int]:
        if self.packed and self.has_zero_point:
            return [-(-self.features // (2 * self.planes)), 2 * self.groups]
        return [1, self.features * self.groups] if self.has_zero_point else [1, 1]

    def operands(
        self, weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The three tensors as `Weight` takes them; views, where they are contiguous."""
        dtype = torch.int16 if self.packed else torch.int8
        words = weight.contiguous().view(-1).view(dtype)
        zeros = words[:1] if zero_point is None else zero_point.contiguous().view(-1).view(dtype)
        return (
            words.view(self.features, self.width),
            scale.contiguous().view(1, -1),
            zeros.view(self.zero_point_shape),
        )


def _field(words: pypto.Tensor, index: int, bits: int) -> pypto.Tensor:
    """Field ``index`` of each word, unsigned, in fp32."""
    shifted = pypto.bitwise_right_shift(words, index * bits) if index else words
    return pypto.cast(pypto.bitwise_and(shifted, 2**bits - 1), FP32)


def from_int8(values: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(pypto.cast(values, pypto.DT_FP16), FP32)


def _from_fp8(codes: pypto.Tensor) -> pypto.Tensor:
    """The values of e4m3 codes in fp32, divided by `_FP8_FACTOR`.

    A code's exponent and mantissa move to their places in fp16, where subnormals stay subnormal.
    """
    words = pypto.cast(pypto.cast(codes, pypto.DT_FP16), pypto.DT_INT16)
    # Bit 7 of the sum will be the exponent's top bit. It is set only in a NaN, where the 1 carries.
    bits = words + pypto.bitwise_and(words + 1, ~0x7F)
    # PyPTO cannot read integers as floats. But this sum's lower half is `bits << 7`.
    halves = pypto.view(pypto.cast(bits, FP32) + 1.5 * 2**16, dtype=pypto.DT_FP16)
    rows, columns = pypto.get_vec_tile_shapes()
    pypto.set_vec_tile_shapes(rows, 2 * columns)
    values = pypto.gathermask(halves, 1)
    pypto.set_vec_tile_shapes(rows, columns)
    return pypto.cast(values, FP32)


def _repeated(values: pypto.Tensor, form: Format, columns: int) -> pypto.Tensor:
    """A row with a value for each group, as one with a value for each of ``columns``."""
    groups, tile = values.shape[1], aligned(columns, 1)
    if not form.has_aligned_groups:
        # A gather is slow: the scalar unit visits each column.
        pypto.set_vec_tile_shapes(tile)
        middles = pypto.reshape(pypto.arange(0.5, float(columns), 1.0), [1, columns])
        pypto.set_vec_tile_shapes(1, tile)
        return pypto.gather(values, 1, pypto.cast(middles * (1 / form.group), pypto.DT_INT32))
    if groups == 1:
        pypto.set_vec_tile_shapes(1, tile)
        return pypto.expand_clone(values, [1, columns]) if columns > 1 else values
    column = pypto.reshape(values, [groups, 1])
    pypto.set_vec_tile_shapes(groups, form.group)
    row = pypto.reshape(pypto.expand_clone(column, [groups, form.group]), [1, groups * form.group])
    pypto.set_vec_tile_shapes(1, aligned(groups * form.group, 1))
    return on_chip(part_of(row, 1, 0, columns))


@dataclass(frozen=True)
class Weight:
    """A quantised weight inside a kernel."""

    format: Format
    words: pypto.Tensor
    scale: pypto.Tensor
    zero_point: pypto.Tensor

    def scales(self, first: pypto.SymInt, count: int) -> pypto.Tensor:
        """``count`` scales from ``first``, in row-major order, as one row of fp32."""
        return cast_to(pypto.view(self.scale, [1, count], [0, first]), FP32)

    def expand(
        self,
        first: pypto.SymInt,
        count: int,
        out: pypto.Tensor,
        out_row: pypto.SymInt = 0,
        combine: bool = True,
        unit: int = ROW_UNIT,
    ) -> None:
        """Writes the values of ``count`` rows to ``out``, in the order of planes.

        ``first`` is a multiple of ``unit``, and that of `ROW_UNIT`. ``combine`` tells whether the
        rest of the loop step is right under `combine_axis`.
        """
        if self.format.is_spread:
            no_combine_axis()
            self._expand_spread(first, count, out, out_row, self.format.shared_rows(unit))
        else:
            self._expand_broadcast(first, count, out, out_row, combine)

    def _levels(self, words: pypto.Tensor, plane: int) -> pypto.Tensor:
        """One plane in fp32. Packed levels stay unsigned if they have zero points."""
        form = self.format
        if not form.packed:
            return _from_fp8(words) if form.is_fp8 else from_int8(words)
        levels = _field(words, plane, form.bits)
        return levels if form.has_zero_point else levels - 2.0 ** (form.bits - 1)

    def _ones(self, count: int) -> pypto.Tensor:
        """A row of the factor that `_levels` needs besides its scale: 1, except for FP8.

        All of a task's scales are multiplied by this row, which connects their tiles.
        """
        pypto.set_vec_tile_shapes(1, aligned(count))
        return pypto.full([1, count], _FP8_FACTOR if self.format.is_fp8 else 1.0, FP32)

    def _expand_spread(
        self, first: pypto.SymInt, count: int, out: pypto.Tensor, out_row: pypto.SymInt, run: int
    ) -> None:
        """Each ``run`` of rows has the same scales, so its tiles follow one another."""
        form, height = self.format, self.format.spread_rows
        tiles = [
            (top, span, row)
            for top in range(0, count, run)
            for span in form.spans
            for row in range(top, min(top + run, count), height)
        ]
        for start in range(0, len(tiles), form.spread_tiles):
            with own_task():
                ones = self._ones(-(-len(form.spans[0]) // form.group))
                factors = functools.cache(functools.partial(self._factors, first, ones))
                for top, span, row in tiles[start : start + form.spread_tiles]:
                    (scales, zeros), rows = factors(top, span), min(height, count - row)
                    pypto.set_vec_tile_shapes(height, aligned(len(span), 1))
                    words = pypto.view(self.words, [rows, len(span)], [first + row, span.start])
                    for plane in range(form.planes):
                        levels = self._levels(words, plane)
                        levels = levels if zeros is None else levels - zeros
                        values = cast_to(levels * part_of(scales, 0, 0, rows), out.dtype)
                        place = [out_row + row, plane * form.width + span.start]
                        pypto.assemble(values, place, out)

    def _factors(
        self, first: pypto.SymInt, ones: pypto.Tensor, row: int, span: range
    ) -> tuple[pypto.Tensor, pypto.Tensor | None]:
        """A row's scales and zero points, spread over a tile."""
        form = self.format
        part = Part(row, 1, span.start // form.group, -(-len(span) // form.group))

        def spread(values: pypto.Tensor) -> pypto.Tensor:
            pypto.set_vec_tile_shapes(1, aligned(part.groups))
            wide = _repeated(values * part_of(ones, 1, 0, part.groups), form, len(span))
            if form.spread_rows == 1:
                return wide
            pypto.set_vec_tile_shapes(form.spread_rows, aligned(len(span), 1))
            return pypto.expand_clone(wide, [form.spread_rows, len(span)])

        pypto.set_vec_tile_shapes(1, aligned(part.groups))
        block = (first + row) // form.block_rows
        scales = spread(self.scales(block * form.groups + part.group, part.groups))
        return scales, spread(self._zero_points(first, part)) if form.has_zero_point else None

    def _expand_broadcast(
        self, first: pypto.SymInt, count: int, out: pypto.Tensor, out_row: pypto.SymInt,
        combine: bool,
    ) -> None:  # fmt: skip
        form, tasks = self.format, list(self.format.tasks(count))
        shapes = {(part.scales, form.group) for parts in tasks for part in parts}
        # The option holds for the whole loop step, where an odd count may leave a lone column.
        combine_axis(combine and count % 2 == 0, form.grouped_tile, *shapes)
        for parts in tasks:
            with own_task():
                ones = self._ones(max(part.scales for part in parts))
                tiles = (tile for part in parts for tile in self._tiles(first, part, ones))
                for part, scales, zeros in tiles:
                    for index, plane in enumerate(self._planes(first, part, scales, zeros)):
                        place = [out_row + part.row, index * form.width + part.group * form.group]
                        # A reshape that is assembled with nothing between gets wrong offsets.
                        values = on_chip(plane) if out.dtype == FP32 else cast_to(plane, out.dtype)
                        pypto.assemble(values, place, out)

    def _zero_points(self, first: pypto.SymInt, part: Part) -> pypto.Tensor:
        """The part's zero points, at the start of a row. Packed ones stay unsigned."""
        form, row = self.format, first + part.row
        if not form.packed:
            pypto.set_vec_tile_shapes(1, aligned(part.scales, 1))
            place = [0, row * form.groups + part.group]
            stored = pypto.view(self.zero_point, [1, part.scales], place)
            return from_int8(stored)
        # A part takes whole words, or else some fields of one.
        fields, planes = 2 * form.planes, form.planes
        rows, skipped = -(-part.rows // fields), part.row % fields
        wanted = range(skipped, min(skipped + part.rows, fields))
        pypto.set_vec_tile_shapes(rows, aligned(fields * part.groups))
        place = [row // fields, 2 * part.group]
        shape = [rows, 2 * part.groups]
        words = pypto.view(self.zero_point, shape, place, valid_shape=shape)
        halves = {half: pypto.gathermask(words, half + 1) for half in {j // planes for j in wanted}}
        pieces = [_field(halves[j // planes], j % planes, form.bits) for j in wanted]
        table = pypto.concat(pieces, 1) if len(pieces) > 1 else pieces[0]
        return pypto.reshape(table, [1, rows * len(pieces) * part.groups]) if rows > 1 else table

    def _tiles(
        self, first: pypto.SymInt, part: Part, ones: pypto.Tensor
    ) -> Iterator[tuple[Part, pypto.Tensor, pypto.Tensor | None]]:
        """The part's tiles, each with its scales and zero points as columns.

        These are loaded once, and copied for each tile: a broadcast needs a whole column.
        """
        form, height = self.format, self.format.tile[0]
        pypto.set_vec_tile_shapes(1, aligned(part.scales))
        # Loaded as a column, a 16-bit scale would be cast wrongly under `combine_axis`.
        scales = self.scales((first + part.row) * form.groups + part.group, part.scales)
        zeros = self._zero_points(first, part) if form.has_zero_point else None

        def column(values: pypto.Tensor, row: int, count: int) -> pypto.Tensor:
            pypto.set_vec_tile_shapes(1, aligned(part.scales))
            own = part_of(values, 1, row * part.groups, count) * part_of(ones, 1, 0, count)
            return pypto.reshape(own, [count, 1])

        for row in range(0, part.rows, height):
            tile = part._replace(row=part.row + row, rows=min(height, part.rows - row))
            own_zeros = None if zeros is None else column(zeros, row, tile.scales)
            yield tile, column(scales, row, tile.scales), own_zeros

    def _planes(
        self, first: pypto.SymInt, part: Part, scales: pypto.Tensor, zeros: pypto.Tensor | None
    ) -> Iterator[pypto.Tensor]:
        form, row = self.format, first + part.row
        shape = [part.rows, part.groups * form.group]
        words = pypto.view(self.words, shape, [row, part.group * form.group])
        tile = form.tile[0], aligned(form.tile[1], 1)
        for index in range(form.planes):
            pypto.set_vec_tile_shapes(*tile)
            levels = self._levels(words, index)
            if part.groups > 1:
                levels = pypto.reshape(levels, [part.scales, form.group])
            pypto.set_vec_tile_shapes(*form.grouped_tile)
            values = (levels if zeros is None else levels - zeros) * scales
            pypto.set_vec_tile_shapes(*tile)
            yield pypto.reshape(values, shape) if part.groups > 1 else values


def token_tile(tokens: pypto.Tensor) -> tuple[int, int]:
    count, size = tokens.shape
    parts = -(-size // TOKEN_TILE)
    columns = aligned(-(-size // parts), 1)
    return min(power_of_two_within(TOKEN_TILE // columns), count), columns


def write_in_plane_order(tokens: pypto.Tensor, planes: int, out: pypto.Tensor) -> None:
    """Writes every row's columns in the order that `Weight.expand` gives those of a packed one."""
    size = tokens.shape[1]
    # `gathermask`'s patterns 1 and 2 take every second column, and 3 to 6 every fourth.
    first_pattern = {2: 1, 4: 3}[planes]
    pypto.set_vec_tile_shapes(*token_tile(tokens))
    with own_task():
        # One load serves, and connects, all of the planes.
        wide = shared(tokens) if tokens.dtype == FP32 else pypto.cast(tokens, FP32)
        for index in range(planes):
            plane = cast_to(pypto.gathermask(wide, first_pattern + index), tokens.dtype)
            pypto.assemble(plane, [0, index * (size // planes)], out)


def quantize_tokens(
    tokens: pypto.Tensor, step: pypto.Tensor | None = None, apart: bool = True
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """Each row quantised to int8, and a column of the rows' scales.

    A scale is the one element of ``step``, if given, and otherwise follows from the row's peak. It
    is NaN for a row with a NaN, and without ``step`` also for one with an infinity. Without
    ``apart``, PyPTO cuts the work into tasks, and may join it to what computed the tokens.
    """
    rows, columns = token_tile(tokens)
    if step is not None and step.dtype != FP32 and tokens.shape[0] > rows * TOKEN_TILES_PER_TASK:
        pypto.set_vec_tile_shapes(1, aligned(1))
        with own_task(2):  # Inside the tasks below, this cast would connect them all into one.
            step = pypto.cast(step, FP32)
    with own_task() if apart else nullcontext():
        # Division by a scalar may go through its reciprocal, which would move ties. This divisor
        # also connects the tiles of a task.
        pypto.set_vec_tile_shapes(rows * TOKEN_TILES_PER_TASK, columns)
        shape, valid = [tokens.shape[0], 1], [tokens.valid_shape[0], 1]
        divisor = pypto.full(shape, HALF_SPAN if step is None else 1.0, FP32, valid_shape=valid)
        divisor = divisor if step is None else pypto.maximum(divisor * cast_to(step, FP32), _TINY)
        pypto.set_vec_tile_shapes(rows, columns)
        wide = cast_to(tokens, FP32)
        if step is None:
            peak = pypto.amax(pypto.abs(wide), -1, keepdim=True)
            # `peak * 0.0` is NaN if the peak is infinite or NaN.
            worth = pypto.maximum(peak / divisor, _TINY) + peak * 0.0
            quotients = pypto.minimum(wide / worth, 127.0)
        else:
            quotients = pypto.maximum(pypto.minimum(wide / divisor, 127.0), -128.0)
            worth = divisor + pypto.amax(quotients, -1, keepdim=True) * 0.0
        nearest = pypto.cast(quotients, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
        return pypto.cast(pypto.cast(nearest, pypto.DT_FP16), pypto.DT_INT8), worth
