"""What the kernels that work along the last axis share: operands, tiles and the norm itself.

An operand is ``[rows, ..., width]``. Only the first axis is dynamic, and a loop walks it.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    cast_to,
    combine_axis,
    fuse_into_one_task,
    load_rows,
    no_combine_axis,
    on_chip,
    part_of,
    widened,
)
from pypto_ops.npu.records import Unsupported

COMBINE_AXIS = True  # The modelled benchmarks also try it off.
# With fewer groups of tiles than this, too many cores would stand idle.
MIN_GROUPS = 24
# Groups multiply compile time, so rows narrower than any real model's are not grouped.
MIN_GROUPED_WIDTH = 128

# A reduction's tile has at most 255 rows.
MAX_TILE_ROWS = 248
# Compile time grows with the number of tiles that one row is cut into.
MAX_WIDTH = 65_536
# A row of more tiles is too much for one task, and PyPTO is left to share it out.
MAX_FUSED_TILES = 3

# Runs of a block's columns, by their first column. They are stored one by one, because PyPTO's
# `concat` goes wrong on ragged pieces and in a task that spills.
Pieces = dict[int, pypto.Tensor]


@dataclass(frozen=True)
class RowBlock:
    """The entries of the first axis that one task computes."""

    index: pypto.SymbolicScalar
    start: pypto.SymbolicScalar
    count: int

    def load(self, tensor: pypto.Tensor) -> pypto.Tensor:
        """The block's entries of ``tensor``, in fp32."""
        return cast_to(load_rows(tensor, self.start, self.count), FP32)

    def load_table(self, table: pypto.Tensor) -> pypto.Tensor:
        """As `load`, for a rotary table of ``[tokens, 1, channels]``.

        Its tile is taller than the others, so that one load serves several of them, which also
        connects them into one task.
        """
        tokens, heads, width = pypto.get_vec_tile_shapes()
        pypto.set_vec_tile_shapes(tokens * max(heads // 2, 1), 1, width)
        wide = widened(load_rows(table, self.start, self.count))
        pypto.set_vec_tile_shapes(tokens, heads, width)
        return wide

    def store(self, value: pypto.Tensor, out: pypto.Tensor) -> None:
        self.store_pieces({0: value}, out)

    def store_pieces(self, pieces: Pieces, out: pypto.Tensor) -> None:
        for first, piece in pieces.items():
            corner = [self.start, *[0] * (piece.dim - 2), first]
            pypto.assemble(cast_to(piece, out.dtype), corner, out)


@dataclass(frozen=True)
class Tiling:
    """Many rows are shared out in groups of tiles, which saves tasks and reloads of the weight.

    Fewer rows, and those left over, go in pairs of tiles or singly, to spread over the cores.
    """

    tile: tuple[int, ...]
    groups: tuple[int, ...]  # Entries of the first axis in each size of group, largest first.
    fused: bool  # Whether a block is one task.
    shapes: tuple[tuple[int, ...], ...]  # Of the values that are cut into these tiles.

    @classmethod
    def of(cls, shape: Sequence[int], elements: int, tiles_per_task: int) -> "Tiling":
        """Fills a tile of at most ``elements`` from the last axis, for rows of this ``shape``."""
        if math.prod(shape) > MAX_WIDTH:
            raise Unsupported(f"a row or a token has more than {MAX_WIDTH} elements")
        tile = [aligned(_even_share(shape[-1], elements))]
        for size in reversed(shape[:-1]):
            room = min(max(elements // math.prod(tile), 1), MAX_TILE_ROWS)
            tile.insert(0, _even_share(size, room))
        rows = min(max(elements // math.prod(tile), 1), MAX_TILE_ROWS)
        tiles_per_row = -(-math.prod(shape) // math.prod(tile))
        groups = {rows * (tiles // tiles_per_row) for tiles in (2, tiles_per_task)} - {0, rows}
        if math.prod(shape) < MIN_GROUPED_WIDTH:
            groups = set()
        largest_first = tuple(sorted(groups, reverse=True))
        fused = tiles_per_row <= MAX_FUSED_TILES
        return cls((rows, *tile), largest_first, fused, ((rows, *shape),))

    def in_pieces(self, *widths: int) -> "Tiling":
        """The same tiles, for a kernel that also works on pieces of these widths."""
        pieces = ((*self.shapes[0][:-1], width) for width in widths)
        return replace(self, shapes=(*self.shapes, *pieces))

    def _runs(self, rows: Any, least: Callable[[Any, int], Any]) -> Iterator[tuple[Any, int]]:
        """The count and size of each run of blocks, for integers and a kernel's symbols alike."""
        for size in self.groups:
            count = rows // size * least(rows // (size * MIN_GROUPS), 1)
            yield count, size
            rows = rows - count * size
        yield (rows + self.tile[0] - 1) // self.tile[0], self.tile[0]

    def block_count(self, rows: int) -> int:
        return sum(count for count, _ in self._runs(rows, min))

    def blocks(self, rows: pypto.SymbolicScalar) -> Iterator[RowBlock]:
        """Opens the kernel's loops, one for each size of block, and yields each step's block."""
        first, start = 0, 0
        for count, size in self._runs(rows, pypto.SymbolicScalar.min):
            for index in pypto.loop(count):
                self._begin_task()
                yield RowBlock(index + first, index * size + start, size)
            first, start = count + first, count * size + start

    def _begin_task(self) -> None:
        if self.fused:
            fuse_into_one_task()
        combine_axis(COMBINE_AXIS, self.tile, *self.shapes)
        pypto.set_vec_tile_shapes(*self.tile)


def _even_share(size: int, most: int) -> int:
    """The size of each of the fewest equal parts that are no larger than ``most``."""
    return -(-size // -(-size // most))


# Host side


def empty_partial_sums(x: torch.Tensor, row_shape: Sequence[int], tiling: Tiling) -> torch.Tensor:
    """A buffer for each block's share of a weight's gradient, so that none waits for another."""
    blocks = tiling.block_count(x.numel() // math.prod(row_shape))
    return x.new_empty(blocks, *row_shape, dtype=torch.float32)


# Inside a kernel


def rounded(wide: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """The fp32 value that storing as ``dtype`` and loading again would give."""
    return cast_to(cast_to(wide, dtype), FP32)


def _over_heads(constant: pypto.Tensor, x: pypto.Tensor) -> pypto.Tensor:
    """Hardware broadcasts along one axis at a time, so a middle axis is filled in beforehand."""
    shape = [1, *x.shape[1:-1], constant.shape[-1]]
    return constant if shape == constant.shape else pypto.expand_clone(constant, shape)


def _own_part(value: pypto.Tensor, axis: int, first: int, count: int) -> pypto.Tensor:
    """As `part_of`, but a copy, which can take part in a broadcast.

    A card cannot spread a view of some columns over an outer axis, and `combine_axis` skips it.
    """
    part = part_of(value, axis, first, count)
    return part if part is value else on_chip(part)


class Normed:
    """A block of an fp32 ``x`` under RMSNorm. ``dtype`` is the one that x was stored in.

    ``weight`` has x's rank, and with no ``style`` is not read. ``eps`` is compiled in: a model has
    one value, and a tensor would cost every call a launch to fill it and every task a load.
    """

    def __init__(
        self,
        x: pypto.Tensor,
        dtype: pypto.DataType,
        weight: pypto.Tensor,
        eps: float,
        style: str | None,
    ) -> None:
        self.dtype, self.weight_dtype, self.style = dtype, weight.dtype, style
        self.rms = pypto.sqrt(pypto.sum(x * x, -1, keepdim=True) * (1 / x.shape[-1]) + eps)
        self.unit = x / self.rms
        if style:
            # Adding -0 changes no value, but has the weight loaded once for all of the tiles.
            shift = 1.0 if style == "one_plus" else -0.0
            self.scale = _over_heads(cast_to(weight, FP32) + shift, x)
            self.weighted = rounded(self.unit, dtype) if style == "cast_first" else self.unit

    def result(self) -> pypto.Tensor:
        """The norm in fp32, not yet rounded to the result's dtype."""
        return self.weighted * self.scale if self.style else self.unit

    def backward(self, grad: Pieces, block: RowBlock, sums: pypto.Tensor) -> Pieces:
        """The gradient of x. The block's share of the weight's goes to ``sums``."""
        if self.style and self.unit.dim == 2 and self.weighted is self.unit:
            # With no cast in between, the sum down the rows makes PyPTO withdraw `combine_axis`
            # from only some of the columns, and it then reads one of them in the wrong layout.
            no_combine_axis()
        scaled, units, dots = {}, {}, []
        for first, piece in grad.items():
            columns = -1, first, piece.shape[-1]
            if self.style:
                share = pypto.sum(piece * part_of(self.weighted, *columns), 0, keepdim=True)
                pypto.assemble(share, [block.index, *[0] * (share.dim - 2), first], sums)
            scaled[first] = piece * _own_part(self.scale, *columns) if self.style else piece
            units[first] = _own_part(self.unit, *columns)
            dots.append(pypto.sum(scaled[first] * units[first], -1, keepdim=True))
        mean = functools.reduce(operator.add, dots) * (1 / self.unit.shape[-1])
        return {first: (scaled[first] - units[first] * mean) / self.rms for first in grad}
