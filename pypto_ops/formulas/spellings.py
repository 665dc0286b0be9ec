"""The ways in which models write the parts of our formulas, such as RMSNorm and RoPE.

These functions are traced on symbols to make patterns. `either` lists equivalent spellings.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.formulas.formula import either, spread


def wide(x: Tensor) -> Tensor:
    return x.float()


def narrow(y: Tensor, x: Tensor) -> Tensor:
    return either(y.to(x.dtype), y.to(x))


def scaled(y: Tensor, x: Tensor, eps: float) -> Tensor:
    """`y` divided by the root mean square of `x`."""
    return either(y * _inverse(x, eps), y / _variance(x, eps).sqrt())


def _variance(x: Tensor, eps: float) -> Tensor:
    return either(x * x, x**2).mean(-1, True) + eps


def _inverse(x: Tensor, eps: float) -> Tensor:
    return either(_variance(x, eps).rsqrt(), _variance(x, eps) ** -0.5)


def _wide_unit(x: Tensor, eps: float) -> Tensor:
    return scaled(either(wide(x), x), wide(x), eps)


def unit(x: Tensor, eps: float) -> Tensor:
    """An RMSNorm without a weight."""
    rounded_scale = x * narrow(_inverse(wide(x), eps), x)
    return either(narrow(_wide_unit(x, eps), x), rounded_scale, scaled(x, x, eps))


def cast_first(x: Tensor, w: Tensor, eps: float) -> Tensor:
    return either(w * unit(x, eps), scaled(w * x, x, eps))


def cast_last(x: Tensor, w: Tensor, eps: float) -> Tensor:
    return narrow(_wide_unit(x, eps) * either(wide(w), w), x)


def one_plus(x: Tensor, w: Tensor, eps: float) -> Tensor:
    return narrow(_wide_unit(x, eps) * (1 + wide(w)), x)


def grouped_one_plus(x: Tensor, w: Tensor, eps: float, size: int) -> Tensor:
    """Normalises each group of `size` features separately."""
    y = wide(x)
    groups = either(y.reshape(*spread(y.shape[:-1]), -1, size), y.unflatten(-1, (-1, size)))
    return narrow(scaled(groups, groups, eps).flatten(-2) * (1 + wide(w)), x)


# The norms by their `style`. `one_plus` comes first, or `cast_last` would match it with `1 + w` as
# the weight.
NORMS = {"one_plus": one_plus, "cast_last": cast_last, "cast_first": cast_first}


def silu(x: Tensor) -> Tensor:
    return either(F.silu(x), x * x.sigmoid())


def tanh_gelu(x: Tensor) -> Tensor:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return either(F.gelu(x, approximate="tanh"), 0.5 * x * (1 + inner.tanh()))


def gated_norm(x: Tensor, gate: Tensor, w: Tensor, eps: float) -> Tensor:
    return narrow(w * unit(x, eps) * silu(wide(gate)), x)


def sigmoid_gated_norm(x: Tensor, gate: Tensor, w: Tensor, eps: float) -> Tensor:
    return narrow(w * unit(x, eps) * wide(gate).sigmoid(), x)


def injected(streams: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    return streams + (x.unsqueeze(-2) * weights.unsqueeze(-1)).flatten(-2)


def halves(x: Tensor) -> Tensor:
    middle = x.shape[-1] // 2
    # Slicing and `chunk` split an odd width differently, but `rope` takes only even widths.
    first, second = x.chunk(2, -1)
    return either(
        torch.cat((-x[..., middle:], x[..., :middle]), -1), torch.cat((-second, first), -1)
    )


def pairs(x: Tensor) -> Tensor:
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + halves(x) * sin


def part_turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the leading channels only, as many as `cos` has."""
    count = cos.shape[-1]
    return torch.cat((turned(x[..., :count], cos, sin), x[..., count:]), -1)


def wide_turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return wide(x) * cos + wide(pairs(x)) * sin
