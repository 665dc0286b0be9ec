"""Sub-kernels for quantised weights: expanding their rows, and making tokens ready to meet them.

A packed weight is read as int16, the one dtype that PyPTO can shift. Field `p` of every word makes
up plane `p`, and the planes of a row are left side by side: interleaving them would cost more than
all the rest. Tokens, which are few, are put in the same order instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    cast_to,
    check_size,
    combine_axis,
    on_chip,
    own_task,
    part_of,
    power_of_two_within,
    pto_dtype,
    shared,
)
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._quantized import HALF_SPAN, fields_per_element

# One tile of a stored weight.
TILE_BYTES = 16 << 10
# One tile of tokens, in fp32, and how many of them one task rounds.
TOKEN_TILE = 12_288
TOKEN_TILES_PER_TASK = 2
# The elements of a weight that one task expands.
TASK_ELEMENTS = 128 << 10
# A row of fp32 can be cut on chip only at multiples of this.
COLUMN_UNIT = 8
# A longer row would give a task too many operations.
MAX_SIZE = 32_768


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
    """All that a kernel is compiled for, of one weight."""

    features: int
    size: int
    groups: int
    bits: int
    packed: bool
    scale_dtype: pypto.DataType
    has_zero_point: bool

    @classmethod
    def of(
        cls, weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None, bits: int
    ) -> "Format":
        size = weight.shape[1] * fields_per_element(weight, bits)
        if not 0 < size <= MAX_SIZE:
            raise Unsupported(f"the kernel takes 1 to {MAX_SIZE} input features, not {size}")
        check_size(weight.new_empty(len(weight), size, device="meta"))
        packed, scale_dtype = weight.dtype == torch.int32, pto_dtype(scale.dtype)
        features, groups = scale.shape
        return cls(features, size, groups, bits, packed, scale_dtype, zero_point is not None)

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
    def task_rows(self) -> int:
        return power_of_two_within(TASK_ELEMENTS // (self.size * self.padding))

    @property
    def group(self) -> int:
        """The columns that one group has in one plane."""
        return self.width // self.groups

    @property
    def padding(self) -> int:
        """How many times its size a group may take on chip, where it is an aligned row."""
        return -(-aligned(self.group, 4) // self.group) if self.groups > 1 else 1

    @property
    def tile(self) -> tuple[int, int]:
        """The tile of a plane: whole rows, some whole groups of one row, or part of one group."""
        elements = TILE_BYTES // (2 if self.packed else 1) // self.padding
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
    ) -> None:
        """Writes the values of ``count`` rows to ``out``, in the order of planes.

        ``first`` is a multiple of 8, so that it begins a word of zero points. ``combine`` tells
        whether the rest of the loop step is right under `combine_axis`.
        """
        form, rows = self.format, self.format.task_rows
        tasks = [list(form.parts(row, min(rows, count - row))) for row in range(0, count, rows)]
        shapes = {(part.scales, form.group) for parts in tasks for part in parts}
        # The option holds for the whole loop step, where an odd count may leave a lone column.
        combine_axis(combine and count % 2 == 0, form.grouped_tile, *shapes)
        for parts in tasks:
            with own_task():
                # Every part multiplies its scales by these ones, which makes the parts one task.
                pypto.set_vec_tile_shapes(1, aligned(parts[0].scales))
                ones = pypto.full([1, parts[0].scales], 1.0, FP32)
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
        words = pypto.view(
            self.zero_point, [rows, 2 * part.groups], [row // fields, 2 * part.group]
        )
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
            levels = _field(words, index, form.bits) if form.packed else from_int8(words)
            if zeros is None and form.packed:
                levels = levels - 2.0 ** (form.bits - 1)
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


def quantize_tokens(tokens: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """Each row's int8 levels, and a column of what one level is worth: NaN if it is not finite."""
    rows, columns = token_tile(tokens)
    with own_task():
        # Division by a scalar may go through its reciprocal, which would move ties. This divisor
        # also connects the tiles of a task.
        pypto.set_vec_tile_shapes(rows * TOKEN_TILES_PER_TASK, columns)
        valid = [tokens.valid_shape[0], 1]
        half_span = pypto.full([tokens.shape[0], 1], HALF_SPAN, FP32, valid_shape=valid)
        pypto.set_vec_tile_shapes(rows, columns)
        wide = cast_to(tokens, FP32)
        peak = pypto.amax(pypto.abs(wide), -1, keepdim=True)
        # `peak * 0.0` is NaN if the peak is infinite or NaN.
        worth = pypto.maximum(peak / half_span, torch.finfo(torch.float32).tiny) + peak * 0.0
        quotients = pypto.minimum(wide / worth, 127.0)
        nearest = pypto.cast(quotients, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
        return pypto.cast(pypto.cast(nearest, pypto.DT_FP16), pypto.DT_INT8), worth
