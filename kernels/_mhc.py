"""What the two mHC kernels share: tiles of the streams, and their gates."""

import math

import pypto
import torch

from pypto_ops.kernels._common import aligned, check_size, combine_axis, shared
from pypto_ops.npu.records import Unsupported

# A tile of the streams holds every stream of some tokens and channels.
TILE_ELEMENTS = 8192
MAX_TILE_CHANNELS = 4096
MAX_TILE_TOKENS = 16
COMBINE_AXIS = True

# The sum over the streams is unrolled.
MAX_STREAMS = 8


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


def shared_gates(gates: pypto.Tensor, task_tokens: int) -> pypto.Tensor:
    """fp32 ``[tokens, n, 1]``, loaded once for the tiles of ``task_tokens``, which make a task."""
    pypto.set_vec_tile_shapes(task_tokens, gates.shape[1], aligned(1, itemsize=4))
    return shared(gates)
