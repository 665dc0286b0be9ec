"""`Rows` for the heads of one token that share their keys. Each token may have its own keys."""

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    TILE_ELEMENTS,
    cache_rows,
    capacity_of,
    operand,
    window,
)
from pypto_ops.kernels.attention._prefill import Heads, PrefillBlock, Rows
from pypto_ops.kernels.shared.common import (
    aligned,
    check_size,
    largest_divisor,
    power_of_two_within,
)

MOST_HEADS = 128
TILES_PER_TASK = 2


def heads_at_once(group: int) -> int:
    return largest_divisor(group, MOST_HEADS)


def merge_tiles() -> None:
    """Call it before the loops. One tile to a task would leave the cores waiting for tasks."""
    merged = {-1: TILES_PER_TASK}
    pypto.set_pass_options(vec_nbuffer_setting=merged, cube_l1_reuse_setting=merged)


def alike_rows(*caches: torch.Tensor) -> list[torch.Tensor]:
    """`cache_rows` of each, with every key in the same row of all."""
    if len({capacity_of(cache) or cache.shape[2] for cache in caches}) > 1:
        caches = tuple(cache.contiguous() for cache in caches)
    rows = [cache_rows(cache) for cache in caches]
    check_size(*rows)
    return rows


def sizes_of(rows: torch.Tensor, batch: int, keys: int) -> torch.Tensor:
    """A view of `cache_rows` that is never read. Its shape passes these two sizes to a kernel."""
    return rows.as_strided((batch, keys), (keys, 1))


def tile_rows(width: int) -> None:
    """Whole rows, so that a row's reduction stays in one tile."""
    rows = min(power_of_two_within(TILE_ELEMENTS // width), MOST_HEADS)
    pypto.set_vec_tile_shapes(rows, aligned(width, itemsize=1))


class TokenHeads(Rows):
    """The queries and the results have a row for each head of each token."""

    def __init__(self, count: int, keys: int, query: Heads, out: Heads) -> None:
        block = PrefillBlock(aligned(count), keys, TILES_PER_TASK)
        super().__init__(block, pypto.SymbolicScalar(count), query, out)
        self.count = count

    def queries_in(self, heads: Heads) -> pypto.Tensor:
        matrix, corner, size = heads
        queries = window(matrix, corner, [self.block.rows, size], [self.count, size])
        return operand(queries, size, rows_exist=self.count == self.block.rows)

    def _read_queries(self, is_first: bool, in_place: bool) -> pypto.Tensor:
        return self.queries_in(self.query)

    def attend_once(self) -> None:
        """Takes in one whole block of keys, in the caller's loop step."""
        self._step(0, self.block.keys, is_first=True, is_last=True)
