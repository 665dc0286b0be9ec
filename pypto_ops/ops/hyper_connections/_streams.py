"""What the ops on concatenated residual streams share. Mirrors the C++ streams.h."""

from torch import Tensor

from pypto_ops.ops.norms._rows import check_rows
from pypto_ops.ops.shared.common import check, widen

# Tokens, streams and channels for the long samples. The NPU's loops take the first in three steps
# over the tokens, and the second in three over the channels.
LONG_SHAPES = (150, 4, 8), (3, 4, 4100)


def apart(streams: Tensor, count: int) -> Tensor:
    """`[..., count, hidden]`, widened."""
    return widen(streams).unflatten(-1, (count, streams.shape[-1] // count))


def checked_width(streams: Tensor, name: str, count: int) -> int:
    """Checks that the last axis holds `count` streams, and returns their width."""

    def message() -> str:
        shape = list(streams.shape)
        return f"{name} must have shape [..., {count} * hidden], with hidden >= 1, got {shape}"

    check_rows(streams, name)
    check(count >= 1, lambda: f"count must be at least 1, got {count}")
    check(streams.shape[-1] > 0, message)
    check(streams.shape[-1] % count == 0, message)
    return streams.shape[-1] // count
