"""What the rotary kernels share: tensors as ``[tokens, heads, width]``, and the turn itself."""

import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._common import aligned, check_size

# The largest tile that is transposed, which needs as much again for working space.
TRANSPOSE_ELEMENTS = 8192
TRANSPOSE_COLUMNS = 512

# Host side


@dataclass(frozen=True)
class HeadAxis:
    """The axis along which the tables repeat, counted from the end, if a tensor has one."""

    axis: int | None

    @classmethod
    def of(cls, cos: torch.Tensor, *tensors: torch.Tensor) -> "HeadAxis":
        """The number of heads is compiled in, so the batch's axis is never taken for theirs."""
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
        """A view, where x is a projection's ``[B, T, H, D]`` or its ``transpose(1, 2)``."""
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


# Inside a kernel


def _columns(block: pypto.Tensor, first: int, end: int) -> pypto.Tensor:
    tokens, heads, width = block.shape
    if end - first == width:
        return block
    valid = [block.valid_shape[0], heads, end - first]
    return pypto.view(block, [tokens, heads, end - first], [0, 0, first], valid_shape=valid)


def _joined(pieces: list[pypto.Tensor]) -> pypto.Tensor:
    """`concat` forgets how many tokens are valid."""
    if len(pieces) == 1:
        return pieces[0]
    whole = pypto.concat(pieces, -1)
    valid = [pieces[0].valid_shape[0], *whole.shape[1:]]
    return pypto.view(whole, whole.shape, [0, 0, 0], valid_shape=valid)


def _turn_halves(block: pypto.Tensor) -> pypto.Tensor:
    """Takes the halves (a, b) to (-b, a)."""
    channels = block.shape[-1]
    half = channels // 2
    return _joined([_columns(block, half, channels) * -1.0, _columns(block, 0, half) * 1.0])


def _turn_neighbours(block: pypto.Tensor) -> pypto.Tensor:
    """Takes neighbouring channels (a, b) to (-b, a).

    The vector unit cannot move single lanes, and `gather` is a scalar loop. Transposed, each
    channel is a whole row.
    """
    tile = pypto.get_vec_tile_shapes()
    tokens, heads, channels = block.shape
    rows, valid = tokens * heads, block.valid_shape[0] * heads
    pairs, columns = channels // 2, min(aligned(channels), TRANSPOSE_COLUMNS)
    lanes = aligned(min(rows, TRANSPOSE_ELEMENTS // columns), itemsize=4)
    flat = pypto.reshape(block, [rows, channels], valid_shape=[valid, channels])
    pypto.set_vec_tile_shapes(lanes, columns)
    paired = pypto.reshape(
        pypto.transpose(flat, 0, 1), [pairs, 2, rows], valid_shape=[pairs, 2, valid]
    )
    pypto.set_vec_tile_shapes(columns // 2, 2, lanes)
    a, b = (
        pypto.view(paired, [pairs, 1, rows], [0, side, 0], valid_shape=[pairs, 1, valid])
        for side in (0, 1)
    )
    turned = pypto.reshape(
        pypto.concat([b * -1.0, a * 1.0], 1), [channels, rows], valid_shape=[channels, valid]
    )
    pypto.set_vec_tile_shapes(columns, lanes)
    flat = pypto.transpose(turned, 0, 1)
    pypto.set_vec_tile_shapes(*tile)
    return pypto.reshape(flat, block.shape, valid_shape=block.valid_shape)


def turn(
    x: pypto.Tensor,
    cos: pypto.Tensor,
    sin: pypto.Tensor,
    offset: int = 0,
    interleaved: bool = False,
    transposed: bool = False,
) -> pypto.Tensor:
    """The rotary embedding of an fp32 block, or the transposed map, which takes gradients back."""
    end, width = offset + cos.shape[-1], x.shape[-1]
    quarter_turn = _turn_neighbours if interleaved else _turn_halves
    part = _columns(x, offset, end)
    if transposed:
        part = part * cos - quarter_turn(part * sin)
    else:
        part = part * cos + quarter_turn(part) * sin
    before = [_columns(x, 0, offset) * 1.0] if offset else []
    after = [_columns(x, end, width) * 1.0] if end < width else []
    # PyPTO would store a mere view in one piece, however large. A product is cut into tiles.
    return _joined([*before, part, *after]) * 1.0 if before or after else part
