"""The yardstick for streaming kernels: a copy with one tile to a task."""

import functools

import torch

from pypto_ops import sim
from pypto_ops.cli.copy_kernel import row_copier
from pypto_ops.kernels.shared.common import aligned

# The largest tile that PyPTO's manual recommends. Few large tiles win on the model.
TILE_BYTES = 64 * 1024
VECTOR_CORES = 48
# Any copy up to this size takes the model's least time, so one run serves them all.
SMALLEST_BYTES = 32 * 1024


@functools.cache
def _cycles(tiles: int, width: int) -> int:
    data = torch.empty(tiles, width)
    return sim.profile(row_copier(width), data, data).cycles


def copy_cycles(traffic: int) -> int:
    """The cycles of a copy whose reads and writes add up to ``traffic`` bytes."""
    size = max(traffic // 2, SMALLEST_BYTES)
    tiles = -(-size // TILE_BYTES)
    # While cores stand idle, tiles of half the size can finish sooner.
    counts = {tiles, -(-2 * size // TILE_BYTES)} if 2 * tiles <= VECTOR_CORES else {tiles}
    return min(_cycles(count, aligned(-(-size // (4 * count)), itemsize=4)) for count in counts)
