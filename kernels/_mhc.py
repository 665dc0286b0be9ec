"""What the two mHC kernels share: tiles of the streams, and weighted sums of them."""

import math
from collections.abc import Sequence

import pypto
import torch

from pypto_ops.kernels._common import ALIGNMENT_BYTES, aligned, check_size, combine_axis
from pypto_ops.npu.records import Unsupported

# A tile of the streams holds every stream of some tokens and channels.
TILE_ELEMENTS = 16384
MAX_TILE_CHANNELS = 4096
MAX_TILE_TOKENS = 16
COMBINE_AXIS = True

# The sums over streams are unrolled.
MAX_STREAMS = 8

_BLOCK = ALIGNMENT_BYTES // 4


# Host side


def as_tokens(streams: torch.Tensor) -> torch.Tensor:
    """The streams as a contiguous ``[tokens, n, hidden]``."""
    n, hidden = streams.shape[-2:]
    if n > MAX_STREAMS:
        raise Unsupported(f"the kernel unrolls at most {MAX_STREAMS} streams")
    check_size(streams)
    return streams.contiguous().view(-1, n, hidden)


def power_of_two(limit: int) -> int:
    """The largest that does not exceed ``limit``."""
    return 1 << (limit.bit_length() - 1)


def stream_tile(n: int, hidden: int) -> tuple[int, int, int]:
    """Tokens, streams and channels. Rows that are too long are cut into equal parts."""
    widest = min(MAX_TILE_CHANNELS, power_of_two(TILE_ELEMENTS // n))
    channels = aligned(math.ceil(hidden / math.ceil(hidden / widest)))
    return min(power_of_two(widest // channels), MAX_TILE_TOKENS), n, channels


# Inside a kernel


def set_options(n: int, hidden: int) -> None:
    """The gates of a single stream are a column."""
    combine_axis(COMBINE_AXIS and n > 1, stream_tile(n, hidden), (n, hidden))


def split_rows(block: pypto.Tensor) -> list[pypto.Tensor]:
    """``[tokens, rows, width]`` as a list of ``[tokens, 1, width]``."""
    tokens, rows, width = block.shape
    valid = [block.valid_shape[0], 1, width]
    return [
        pypto.view(block, [tokens, 1, width], [0, i, 0], valid_shape=valid) for i in range(rows)
    ]


def split_gates(gates: pypto.Tensor, tile_tokens: int, task_tokens: int) -> list[pypto.Tensor]:
    """fp32 ``[tokens, count, 1]`` as a list of ``[tokens, 1, 1]``, for one load in each task.

    `combine_axis` packs a tensor whose last axis is 1, so views of it would start inside a 32-byte
    block. Each gate is therefore spread over a block, and reduced to a tensor of its own.
    The load also connects the tiles of ``task_tokens`` tokens, and so makes one task of them.
    """
    tokens, count, _ = gates.shape
    pypto.set_vec_tile_shapes(task_tokens, count, _BLOCK)
    valid = [gates.valid_shape[0], count, _BLOCK]
    blocks = pypto.expand_clone(gates, [tokens, count, _BLOCK], valid_shape=valid)
    pypto.set_vec_tile_shapes(tile_tokens, 1, _BLOCK)
    return [pypto.amax(block, -1, keepdim=True) for block in split_rows(blocks)]


def weighted_sum(rows: Sequence[pypto.Tensor], gates: Sequence[pypto.Tensor]) -> pypto.Tensor:
    total = rows[0] * gates[0]
    for row, gate in zip(rows[1:], gates[1:], strict=True):
        total = total + row * gate
    return total
