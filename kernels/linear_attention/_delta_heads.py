"""What all the kernels of the gated delta rule share: sizes, padding, rows and columns."""

from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.shared.common import aligned, check_size, part_of

TILE_ROWS = 128


@dataclass(frozen=True)
class DeltaHeads:
    """What a kernel is compiled for. Sizes are padded with zeros to whole cube blocks."""

    keys: int
    values: int
    key_size: int
    value_size: int
    query_scale: float
    l2norm: bool

    @classmethod
    def of(cls, k: torch.Tensor, v: torch.Tensor, l2norm: bool) -> "DeltaHeads":
        (keys, key_size), (values, value_size) = k.shape[2:], v.shape[2:]
        return cls(keys, values, aligned(key_size), aligned(value_size), key_size**-0.5, l2norm)

    @property
    def group(self) -> int:
        return self.values // self.keys


def padded(x: torch.Tensor, *last: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """``x``, contiguous and with its last axes filled out to these sizes with zeros."""
    shape = *x.shape[: x.dim() - len(last)], *last
    check_size(torch.empty(shape, device="meta"))
    if x.shape == shape:
        return x.to(dtype or x.dtype, memory_format=torch.contiguous_format).contiguous()
    result = x.new_zeros(shape, dtype=dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def states_of(
    given: torch.Tensor | None, count: int, heads: DeltaHeads, like: torch.Tensor
) -> torch.Tensor:
    """``count`` states of all the heads, as the fp32 rows of one matrix."""
    if given is None:
        given = like.new_zeros((), dtype=torch.float32).expand(
            count, heads.values, heads.key_size, heads.value_size
        )
    return padded(given, heads.key_size, heads.value_size, dtype=torch.float32).flatten(0, 2)


def as_column(row: pypto.Tensor) -> pypto.Tensor:
    """``row`` transposed. Loading it as a column can give wrong values under `combine_axis`."""
    block, tile = aligned(1, itemsize=4), pypto.get_vec_tile_shapes()
    pypto.set_vec_tile_shapes(block, TILE_ROWS)
    spread = pypto.transpose(pypto.expand_clone(row, [block, row.shape[1]]), 0, 1)
    pypto.set_vec_tile_shapes(TILE_ROWS, block)
    column = pypto.amax(spread, -1, keepdim=True)
    pypto.set_vec_tile_shapes(*tile)
    return column


def as_row(column: pypto.Tensor) -> pypto.Tensor:
    block, tile = aligned(1, itemsize=4), pypto.get_vec_tile_shapes()
    pypto.set_vec_tile_shapes(TILE_ROWS, block)
    spread = pypto.transpose(pypto.expand_clone(column, [column.shape[0], block]), 0, 1)
    pypto.set_vec_tile_shapes(*tile)
    return part_of(spread, 0, 0, 1)


def column_sums(x: pypto.Tensor) -> pypto.Tensor:
    """The sum of each column, as a row.

    A plain sum along the last axis but one would switch `combine_axis` off for all that leads to
    it, and each row's broadcast would wait on the scalar unit.

    Pass a copy of a value that is used again: PyPTO can give away a reshaped value's buffer.
    """
    (rows, columns), tile = x.shape, pypto.get_vec_tile_shapes()
    terms = pypto.reshape(x, [rows, 1, columns])
    pypto.set_vec_tile_shapes(tile[0], 1, tile[1])
    total = pypto.sum(terms, 0, keepdim=True)
    pypto.set_vec_tile_shapes(*tile)
    return pypto.reshape(total, [1, columns])
