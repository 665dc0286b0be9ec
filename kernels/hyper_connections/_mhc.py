"""What the mHC kernels share: tiles of the streams, and their gates."""

import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    check_size,
    combine_axis,
    part_of,
    power_of_two_within,
    shared,
    sigmoid_divisor,
)
from pypto_ops.npu.records import Unsupported

# A tile of the streams holds every stream of some tokens and channels.
TILE_ELEMENTS = 8192
MAX_TILE_CHANNELS = 4096
MAX_TILE_TOKENS = 16
COMBINE_AXIS = True

# The sum over the streams is unrolled.
MAX_STREAMS = 8


@dataclass(frozen=True)
class Constants:
    """The arguments of mhc_pre that are compiled in."""

    num_iters: int
    eps: float
    norm_eps: float


# Host side


def as_tokens(streams: torch.Tensor) -> torch.Tensor:
    """The streams as a contiguous ``[tokens, n, hidden]``."""
    n, hidden = streams.shape[-2:]
    if n > MAX_STREAMS:
        raise Unsupported(f"the kernel unrolls at most {MAX_STREAMS} streams")
    check_size(streams)
    return streams.contiguous().view(-1, n, hidden)


def post_operands(
    x: torch.Tensor, streams: torch.Tensor, post: torch.Tensor, comb: torch.Tensor
) -> list[torch.Tensor]:
    """mhc_post's arguments as its kernels take them. The gates are fp32 columns."""
    tokens = as_tokens(streams)
    _, n, hidden = tokens.shape
    return [
        x.to(streams.dtype).contiguous().view(-1, 1, hidden),
        tokens,
        post.float().contiguous().view(-1, n, 1),
        comb.float().contiguous().view(-1, n * n, 1),
    ]


def equal_part(size: int, most: int) -> int:
    """The aligned width that cuts ``size`` into the fewest equal parts of at most ``most``."""
    return aligned(math.ceil(size / math.ceil(size / most)))


def stream_tile(n: int, hidden: int) -> tuple[int, int, int]:
    """Tokens, streams and channels. Rows that are too long are cut into equal parts."""
    widest = min(MAX_TILE_CHANNELS, power_of_two_within(TILE_ELEMENTS // n))
    channels = equal_part(hidden, widest)
    return min(power_of_two_within(widest // channels), MAX_TILE_TOKENS), n, channels


# Inside a kernel


def set_stream_options(n: int, hidden: int) -> None:
    """`combine_axis` stays off for a single stream, whose gates it would get wrong."""
    combine_axis(COMBINE_AXIS and n > 1, stream_tile(n, hidden), (n, hidden))


def shared_gates(gates: pypto.Tensor, task_tokens: int) -> pypto.Tensor:
    """fp32 ``[tokens, n, 1]``, loaded once for the tiles of ``task_tokens``, which make a task."""
    pypto.set_vec_tile_shapes(task_tokens, gates.shape[1], aligned(1, itemsize=4))
    return shared(gates)


@dataclass(frozen=True)
class StreamBlock:
    """Every stream of some tokens and channels: one task of mhc_post, forward or backward."""

    corner: list[pypto.SymInt]
    shape: list[int]
    valid: list[pypto.SymInt]

    @classmethod
    def of(
        cls, streams: pypto.Tensor, start: pypto.SymInt, channel: pypto.SymInt, shape: list[int]
    ) -> "StreamBlock":
        tokens, n, hidden = streams.shape
        valid = [(tokens - start).min(shape[0]), n, (hidden - channel).min(shape[2])]
        return cls([start, 0, channel], shape, valid)

    def gates(self, table: pypto.Tensor, row: int) -> pypto.Tensor:
        """One row of each token's matrix, as ``[tokens, n, 1]``."""
        count, n, _ = self.shape
        corner, valid = [self.corner[0], row * n, 0], [self.valid[0], n, 1]
        return shared_gates(pypto.view(table, [count, n, 1], corner, valid_shape=valid), count)

    def load(self, tensor: pypto.Tensor) -> pypto.Tensor:
        """With as many streams as ``tensor`` has."""
        shape, valid = ([size[0], tensor.shape[1], size[2]] for size in (self.shape, self.valid))
        return pypto.view(tensor, shape, self.corner, valid_shape=valid)

    def spread(self, stream: pypto.Tensor) -> pypto.Tensor:
        """One stream, broadcast over the axis of streams."""
        if self.shape[1] == 1:
            return stream
        return pypto.expand_clone(stream, self.shape, valid_shape=self.valid)


def each_token(column: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
    """A parameter, repeated for the tokens on the last axis of ``like``."""
    count = column.shape[0]
    shape, valid = [count, like.shape[1]], [count, like.valid_shape[1]]
    return pypto.expand_clone(column, shape, valid_shape=valid)


def logits(
    projected: pypto.Tensor, scale: pypto.Tensor, bias: pypto.Tensor, n: int
) -> list[pypto.Tensor]:
    """The logits of pre, post and comb. All have the tokens on their last axis."""
    return [
        part_of(projected, 0, part * n, count) * part_of(scale, 0, part, 1)
        + part_of(bias, 0, part * n, count)
        for part, count in enumerate([n, n, n * n])
    ]


def times_sigmoid(numerator: float, x: pypto.Tensor) -> pypto.Tensor:
    """``numerator * sigmoid(x)``."""
    above = pypto.full(x.shape, numerator, FP32, valid_shape=x.valid_shape)
    return above / sigmoid_divisor(x)
