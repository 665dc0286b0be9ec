"""What the rotary kernels share: tensors as ``[tokens, heads, width]``, and the rotation."""

import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.norms._rows import Pieces
from pypto_ops.kernels.shared.common import aligned, check_size, no_combine_axis, on_chip, part_of
from pypto_ops.npu.graphs import once_per_device

# The largest tile that is transposed, which needs as much again for working space.
TRANSPOSE_ELEMENTS = 8192
TRANSPOSE_COLUMNS = 256

# Host side


@dataclass(frozen=True)
class HeadAxis:
    """The axis along which the tables repeat, counted from the end, if a tensor has one."""

    axis: int | None

    @classmethod
    def of(cls, cos: torch.Tensor, *tensors: torch.Tensor) -> "HeadAxis":
        """The longest such axis, but never the batch's: the number of heads is compiled in."""
        rank = min(x.dim() for x in tensors)
        repeated = [
            axis
            for axis in range(-2, -rank, -1)
            if (cos.shape[axis] == 1 if axis >= -cos.dim() else rank > 3)
        ]
        return cls(max(repeated, key=lambda axis: tensors[0].shape[axis], default=None))

    def _heads_last(self, x: torch.Tensor) -> torch.Tensor:
        return x.unsqueeze(-2) if self.axis is None else x.movedim(self.axis, -2)

    def token_shape(self, x: torch.Tensor) -> torch.Size:
        return self._heads_last(x).shape[:-2]

    def fold(self, x: torch.Tensor) -> torch.Tensor:
        """``[tokens, heads, width]``. A view, of a ``[B, T, H, D]`` or its ``transpose(1, 2)``."""
        check_size(x)
        moved = self._heads_last(x).contiguous()
        return moved.view(math.prod(moved.shape[:-2]), *moved.shape[-2:])

    def fold_table(self, table: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """``[tokens, 1, channels]``, for x's tokens."""
        shape = [*x.shape[:-1], table.shape[-1]]
        if self.axis is not None:
            shape[self.axis] = 1
        return self.fold(table.expand(shape))

    def unfold(self, folded: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        moved = folded.view(self._heads_last(x).shape)
        return moved.squeeze(-2) if self.axis is None else moved.movedim(-2, self.axis)


@once_per_device
def pair_mask(device: torch.device) -> torch.Tensor:
    """Tells the first channel of a pair from the second."""
    return torch.arange(2, dtype=torch.int32, device=device).view(1, 2, 1) == 0


# Inside a kernel


def _rotate_halves(
    part: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor, transposed: bool
) -> tuple[pypto.Tensor, pypto.Tensor]:
    half = part.shape[-1] // 2
    (a, b), (cos_a, cos_b), (sin_a, sin_b) = (
        (part_of(whole, -1, 0, half), part_of(whole, -1, half, half)) for whole in (part, cos, sin)
    )
    if transposed:
        return a * cos_a + b * sin_b, b * cos_b - a * sin_a
    return a * cos_a - b * sin_a, b * cos_b + a * sin_b


def _rotate_neighbours(block: pypto.Tensor, is_first: pypto.Tensor) -> pypto.Tensor:
    """Takes neighbouring channels (a, b) to (-b, a).

    The vector unit cannot move single lanes, and `gather` is a scalar loop. Transposed, each
    channel is a whole row.
    """
    # A transposed tile can be one lane wide, and `combine_axis` would lay it out as a row.
    no_combine_axis()
    tile = pypto.get_vec_tile_shapes()
    tokens, heads, channels = block.shape
    rows, valid = tokens * heads, block.valid_shape[0] * heads
    pairs, columns = channels // 2, min(aligned(channels), TRANSPOSE_COLUMNS)
    # Aligned for the mask, whose elements are single bytes.
    lanes = aligned(min(rows, TRANSPOSE_ELEMENTS // columns), itemsize=1)
    flat = pypto.reshape(block, [rows, channels], valid_shape=[valid, channels])
    pypto.set_vec_tile_shapes(lanes, columns)
    paired = pypto.reshape(
        pypto.transpose(flat, 0, 1), [pairs, 2, rows], valid_shape=[pairs, 2, valid]
    )
    pypto.set_vec_tile_shapes(columns // 2, 2, lanes)
    a, b = (part_of(paired, 1, side, 1) for side in (0, 1))
    firsts = pypto.expand_clone(is_first, [1, 2, rows], valid_shape=[1, 2, valid])
    choices = (
        pypto.expand_clone(side, paired.shape, valid_shape=[pairs, 2, valid])
        for side in (firsts, b * -1.0, a)
    )
    rotated = pypto.reshape(pypto.where(*choices), [channels, rows], valid_shape=[channels, valid])
    pypto.set_vec_tile_shapes(columns, lanes)
    flat = pypto.transpose(rotated, 0, 1)
    pypto.set_vec_tile_shapes(*tile)
    return pypto.reshape(flat, block.shape, valid_shape=block.valid_shape)


def rotate(
    x: pypto.Tensor,
    cos: pypto.Tensor,
    sin: pypto.Tensor,
    offset: int = 0,
    pairs: pypto.Tensor | None = None,
    transposed: bool = False,
) -> Pieces:
    """The rotary embedding of an fp32 block, or the transposed map, which takes gradients back.

    Given a `pair_mask`, it pairs neighbouring channels, and otherwise the two halves.
    """
    channels, width = cos.shape[-1], x.shape[-1]
    part, end = part_of(x, -1, offset, channels), offset + channels
    if pairs is None:
        a, b = _rotate_halves(part, cos, sin, transposed)
        pieces = {offset: a, offset + channels // 2: b}
    elif transposed:
        pieces = {offset: part * cos - _rotate_neighbours(part * sin, pairs)}
    else:
        # The reshape gets a copy. PyPTO can give away the buffer of a reshaped value that is used
        # again, and writes code that does not compile for a reshape of a view of some columns.
        pieces = {offset: part * cos + _rotate_neighbours(on_chip(part), pairs) * sin}
    for first, count in (0, offset), (end, width - end):
        if count:
            # PyPTO would store a mere view in one piece, however large. It cuts a copy into tiles.
            pieces[first] = on_chip(part_of(x, -1, first, count))
    return pieces
