"""The sizes of the small model that workloads are taken from."""

from torch import Tensor

from pypto_ops.core.maker import Maker

TOKENS, HIDDEN, HEADS, HEAD = 512, 1024, 16, 128
ROWS = (TOKENS, HIDDEN)


def make_heads(make: Maker, count: int, tokens: int = TOKENS) -> Tensor:
    return make(1, tokens, count, HEAD).transpose(1, 2)


def make_tables(make: Maker) -> tuple[Tensor, Tensor]:
    angles = make(TOKENS, HEAD)
    return angles.cos(), angles.sin()
