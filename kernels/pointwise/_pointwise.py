"""Walking broadcast operands tile by tile, for kernels that treat each element alike.

Every operand is seen as ``[batches, rows, columns]``, with size 1 where it is broadcast. All three
sizes are dynamic, so a kernel is compiled once per dtype and pattern of broadcasting.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import pypto
import torch

from pypto_ops.kernels.shared.common import check_size, fuse_into_one_task

TILE_ELEMENTS = 11264
TILES_PER_TASK = 4
# With fewer tiles than this, each is a task of its own, so that they spread over the cores.
MIN_TILES_TO_GROUP = 96
# The width of a tile where an operand is broadcast. Without broadcasting a tile is one long row.
BROADCAST_COLUMNS = 512
# Narrower rows would leave most of a tile idle, so their broadcast operands are expanded instead.
MIN_COLUMNS = 64
COMBINE_AXIS = False  # The modelled benchmarks also try it on.


# These are not named tuples because PyPTO's parser would hand a kernel plain tuples for those.
@dataclass(frozen=True)
class Broadcast:
    """The axes of a tile along which an operand has one entry."""

    rows: bool = False
    columns: bool = False


FULL = Broadcast()


@dataclass(frozen=True)
class Layout:
    """All that a kernel is compiled for, apart from dtypes."""

    tile: tuple[int, int, int]
    operands: tuple[Broadcast, ...]


@dataclass(frozen=True)
class Folded:
    """The tensors of a launch, each contiguous and with three axes."""

    layout: Layout
    operands: list[torch.Tensor]
    out: torch.Tensor
    result: torch.Tensor  # `out`, in the operands' own shape.


# Host side


def _merged_axes(operands: Sequence[torch.Tensor]) -> list[tuple[int, tuple[bool, ...]]]:
    """Merge neighbouring axes that broadcast alike, into (size, whether each operand repeats)."""
    kept = [
        (size, tuple(operand.stride(axis) == 0 for operand in operands))
        for axis, size in enumerate(operands[0].shape)
        if size > 1
    ]
    return [
        (math.prod(size for size, _ in group), repeats)
        for repeats, group in itertools.groupby(kept, key=lambda axis: axis[1])
    ]


def _layout(flat: bool, operands: Sequence[Broadcast]) -> Layout:
    columns = TILE_ELEMENTS if flat else BROADCAST_COLUMNS
    return Layout((1, TILE_ELEMENTS // columns, columns), tuple(operands))


def _fold(operands: Sequence[torch.Tensor]) -> tuple[Layout, list[torch.Tensor]]:
    """Make the output, then its operands, contiguous and 3-D; expand none if it can be helped."""
    merged = _merged_axes(operands)
    if not 0 < len(merged) <= 3 or (len(merged) > 1 and merged[-1][0] < MIN_COLUMNS):
        flat = [operand.contiguous().view(1, 1, -1) for operand in operands]
        return _layout(True, [FULL] * len(operands[1:])), flat

    padded = [(1, (False,) * len(operands))] * (3 - len(merged)) + merged
    compact, broadcasts = [], []
    for position, operand in enumerate(operands):
        distinct = operand[tuple(slice(None if stride else 1) for stride in operand.stride())]
        shape = [1 if repeats[position] else size for size, repeats in padded]
        compact.append(distinct.contiguous().view(shape))
        broadcasts.append(Broadcast(*(repeats[position] for _, repeats in padded[1:])))
    return _layout(len(merged) == 1, broadcasts[1:]), compact


@contextlib.contextmanager
def folded(*operands: torch.Tensor, in_place: bool) -> Iterator[Folded]:
    """Lay operands out for a launch inside the ``with`` block.

    The result has the first operand's dtype, and is written to that operand if ``in_place``.
    """
    expanded = torch.broadcast_tensors(*operands)
    target = expanded[0]
    check_size(target)

    # In the first operand's memory order, a transposed tensor needs no copy.
    order = sorted(range(target.dim()), key=lambda axis: -target.stride(axis))
    if 0 in target.stride():
        order.sort()
    expanded = [operand.permute(order) for operand in expanded]
    first = expanded[0]
    if in_place:
        expanded[0] = out = first.contiguous()
    else:
        out = first.new_empty(first.shape)
    layout, (flat_out, *flat_operands) = _fold([out, *expanded])
    result = out.permute([order.index(axis) for axis in range(len(order))])
    yield Folded(layout, flat_operands, flat_out, result)
    if in_place and out is not first:
        first.copy_(out)


# Inside a kernel


def axes(broadcast: Broadcast) -> list[int | pypto.StatusType]:
    """The shape with which to annotate an operand."""
    return [pypto.DYNAMIC, *(1 if repeats else pypto.DYNAMIC for repeats in astuple(broadcast))]


@dataclass(frozen=True)
class Tile:
    """One tile of the output."""

    shape: tuple[int, int, int]
    offsets: Sequence[pypto.SymbolicScalar]
    valid: Sequence[pypto.SymbolicScalar]

    def load(self, tensor: pypto.Tensor, broadcast: Broadcast) -> pypto.Tensor:
        """This tile's part of an operand, repeated to the tile's shape."""
        shape, valid, offsets = list(self.shape), list(self.valid), list(self.offsets)
        offsets[0] = offsets[0].min(tensor.shape[0] - 1)
        for axis, repeats in enumerate(astuple(broadcast), start=1):
            if repeats:
                shape[axis], valid[axis], offsets[axis] = 1, 1, 0
        return self.repeat(pypto.view(tensor, shape, offsets, valid_shape=valid))

    def repeat(self, part: pypto.Tensor) -> pypto.Tensor:
        """Broadcast to the tile's shape, one axis at a time as hardware must."""
        for axis in (2, 1):
            shape, valid = part.shape, part.valid_shape
            if shape[axis] != self.shape[axis]:
                shape[axis], valid[axis] = self.shape[axis], self.valid[axis]
                part = pypto.expand_clone(part, shape, valid_shape=valid)
        return part


def tasks(layout: Layout, out: pypto.Tensor) -> Iterator[list[Tile]]:
    """Loop over ``out``, yielding the tiles of one step.

    They become one task only if they all use one `shared` scalar.
    """
    batches, rows, columns = out.shape
    _, tile_rows, tile_columns = layout.tile
    down, across = pypto.ceildiv(rows, tile_rows), pypto.ceildiv(columns, tile_columns)

    def tile(index: pypto.SymbolicScalar) -> Tile:
        row, column = index // across % down * tile_rows, index % across * tile_columns
        valid = [1, (rows - row).min(tile_rows), (columns - column).min(tile_columns)]
        return Tile(layout.tile, [index // (across * down), row, column], valid)

    count = batches * down * across
    grouped = (count - count % TILES_PER_TASK) * (count // MIN_TILES_TO_GROUP).min(1)
    for start, stop, size in ((0, grouped, TILES_PER_TASK), (grouped, count, 1)):
        for first in pypto.loop(start, stop, size):
            fuse_into_one_task()
            pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
            pypto.set_vec_tile_shapes(*layout.tile)
            yield [tile(first + offset) for offset in range(size)]
