"""The formula of each op. They are tried in order, so a fused formula precedes its parts."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.formulas import spellings as s
from pypto_ops.formulas.formula import Formula, Function, either
from pypto_ops.formulas.operands import (
    alike,
    gates,
    is_size,
    multiplies,
    norms,
    rotates,
    takes,
    turns,
)

ops = torch.ops.pypto
Pair = tuple[Tensor, Tensor]


def _has_eps(eps: object) -> bool:
    return is_size(eps)


def _are_norms_alike(q_w: Tensor, k_w: Tensor, q_eps: object, k_eps: object) -> bool:
    return is_size(q_eps) and is_size(k_eps) and q_eps == k_eps and q_w.shape == k_w.shape


def _qk_norm_rope(style: str, turn: Function, moves_heads: bool, adds_axis: bool) -> Formula:
    """transformers transposes heads and tokens after the norm (`moves_heads`), and unsqueezes a
    head axis into `cos` and `sin` (`adds_axis`). Other code may have done either earlier."""

    def moved(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if moves_heads else x

    def as_written(table: Tensor) -> Tensor:
        return table.unsqueeze(1) if adds_axis else table

    def for_op(table: Tensor) -> Tensor:
        return table.unsqueeze(2 if moves_heads else 1) if adds_axis else table

    def maths(
        q: Tensor, k: Tensor, q_w: Tensor, k_w: Tensor, cos: Tensor, sin: Tensor,
        q_eps: float, k_eps: float,
    ) -> Pair:  # fmt: skip
        q, k = moved(s.NORMS[style](q, q_w, q_eps)), moved(s.NORMS[style](k, k_w, k_eps))
        cos, sin = as_written(cos), as_written(sin)
        return turn(q, cos, sin), turn(k, cos, sin)

    def use(
        q: Tensor,
        k: Tensor,
        q_w: Tensor,
        k_w: Tensor,
        cos: Tensor,
        sin: Tensor,
        eps: float,
        _: float,
    ) -> Pair:
        if not adds_axis:  # `cos` and `sin` already broadcast against the transposed heads.
            both = ops.qk_norm_rope.default(moved(q), moved(k), q_w, k_w, cos, sin, eps, style)
            return both[0], both[1]
        both = ops.qk_norm_rope.default(q, k, q_w, k_w, for_op(cos), for_op(sin), eps, style)
        return moved(both[0]), moved(both[1])

    def when(
        q: Tensor, k: Tensor, q_w: Tensor, k_w: Tensor, cos: Tensor, sin: Tensor,
        q_eps: float, k_eps: float,
    ) -> bool:  # fmt: skip
        if not (takes(q, k, q_w, k_w, cos, sin) and is_size(q_eps) and q_eps == k_eps):
            return False
        table = tuple(cos.shape)
        if q.dim() != 4 or k.dim() != 4 or sin.shape != table or (adds_axis and len(table) != 3):
            return False
        table = (table[0], 1, *table[1:]) if adds_axis else table
        for x, w in ((q, q_w), (k, k_w)):
            batch, first, second, width = x.shape
            sizes = (batch, second, first, width) if moves_heads else (batch, first, second, width)
            count = None if turn is s.turned or not table else table[-1]
            if not (w.shape == (width,) == (q.shape[3],) and rotates(sizes, table, count)):
                return False
        return True

    return Formula("qk_norm_rope", maths, use, when, _are_norms_alike)


def _add_rms_norm(style: str) -> Formula:
    def maths(x: Tensor, y: Tensor, w: Tensor, eps: float) -> Pair:
        total = x + y
        return s.NORMS[style](total, w, eps), total

    def use(x: Tensor, y: Tensor, w: Tensor, eps: float) -> Pair:
        both = ops.add_rms_norm.default(x, y, w, eps, style)
        return both[0], both[1]

    return Formula(
        "add_rms_norm", maths, use, lambda x, y, w, eps: alike(x, y) and norms(x, w, eps), _has_eps
    )


def _rms_norm(style: str) -> Formula:
    return Formula(
        "rms_norm",
        s.NORMS[style],
        lambda x, w, eps: ops.rms_norm.default(x, w, eps, style),
        norms,
        _has_eps,
    )


def _gated_in_one_dtype(x: Tensor, gate: Tensor, w: Tensor, eps: float) -> Tensor:
    gated = w * s.unit(x, eps) * s.silu(gate)
    return either(s.narrow(gated, x), gated)


def _is_built_in(x: Tensor, shape: object, w: Tensor | None, eps: float | None) -> bool:
    if not (takes(x) and x.dim() > 0 and isinstance(shape, (tuple, list))):
        return False
    has_eps = x.dtype != torch.float64 if eps is None else is_size(eps)
    has_weight = w is None or (norms(x, w, 0) and w.dtype == x.dtype)
    return has_eps and has_weight and tuple(shape) == x.shape[-1:]


BUILT_IN_RMS_NORM = Formula(
    "rms_norm",
    lambda x, shape, w, eps: F.rms_norm(x, shape, w, eps),
    lambda x, shape, w, eps: ops.rms_norm.default(
        x, w, 2**-23 if eps is None else eps, "cast_last"
    ),
    _is_built_in,
    is_short=True,
)


def _ropes(turn: Function, is_interleaved: bool) -> Iterator[Formula]:
    def whole(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + turn(x) * sin

    yield Formula(
        "rope",
        lambda x, cos, sin, n: torch.cat((whole(x[..., :n], cos, sin), x[..., n:]), -1),
        lambda x, cos, sin, n: ops.rope.default(x, cos, sin, is_interleaved),
        lambda x, cos, sin, n: isinstance(n, int) and turns(x, cos, sin, n),
    )
    yield Formula(
        "rope", whole, lambda x, cos, sin: ops.rope.default(x, cos, sin, is_interleaved), turns
    )


def _last_turned(x: Tensor, cos: Tensor, sin: Tensor, n: int) -> Tensor:
    """DeepSeek-V4 rotates the last `n` channels, in fp32."""
    parts = x.split((x.shape[-1] - n, n), -1)
    rest, last = either(x[..., :-n], parts[0]), either(x[..., -n:], parts[1])
    return torch.cat((rest, s.narrow(s.wide_turned(last, cos, sin), x)), -1)


def _mhc_post_as_it_is(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return post.unsqueeze(-1) * x.unsqueeze(-2) + comb.mT @ streams


def _mhc_post(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, dtype: torch.dtype) -> Tensor:
    return _mhc_post_as_it_is(x, streams, post.to(dtype), comb.to(dtype))


def _mixes(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, dtype: torch.dtype) -> bool:
    if not (takes(x, streams, post, comb) and x.dtype == streams.dtype == dtype):
        return False
    is_square = comb.shape == (*post.shape, *post.shape[-1:])
    are_tokens_alike = x.shape[:-1] == post.shape[:-1] and streams.shape[:-1] == post.shape
    return is_square and are_tokens_alike and x.shape[-1:] == streams.shape[-1:]


def _has_groups(x: Tensor, w: Tensor, eps: float, size: int) -> bool:
    return norms(x, w, eps) and isinstance(size, int) and size > 0 and x.shape[-1] % size == 0


def _keeps_dtype(streams: Tensor, *others: Tensor) -> bool:
    """These ops return the dtype of `streams`, so stock code must not promote it."""
    return all([x.dtype == streams.dtype or x.itemsize < streams.itemsize for x in others])


def _mixed_streams(streams: Tensor, logits: Tensor, count: int, hidden: int) -> Tensor:
    gates = logits.sigmoid().unflatten(-1, (count, hidden))
    return (gates * streams.unflatten(-1, (count, hidden))).mean(-2)


def _are_streams(streams: Tensor, logits: Tensor, count: int, hidden: int) -> bool:
    if not (alike(streams, logits) and isinstance(count, int) and isinstance(hidden, int)):
        return False
    is_cut = min(count, hidden) > 0 and streams.shape[-1:] == (count * hidden,)
    return is_cut and _keeps_dtype(streams, logits)


def _injects(streams: Tensor, x: Tensor, weights: Tensor) -> bool:
    if not (takes(streams, x, weights) and streams.dim() == x.dim() == weights.dim() > 0):
        return False
    are_tokens_alike = streams.shape[:-1] == x.shape[:-1] == weights.shape[:-1]
    is_cut = streams.shape[-1] == x.shape[-1] * weights.shape[-1] > 0
    return are_tokens_alike and is_cut and _keeps_dtype(streams, x, weights)


def _convolved(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    n: int,
) -> Tensor:
    # F.conv1d rejects symbols for its settings. A method call on a symbol gives the same term.
    any_x: Any = x
    return s.silu(any_x.conv1d(w, bias, stride, padding, dilation, groups)[:, :, :n])


def _is_causal(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    n: int,
) -> bool:
    if not (takes(x, w) and x.dim() == w.dim() == 3 and (bias is None or takes(bias))):
        return False
    is_depthwise = w.shape[:2] == (groups, 1) and x.shape[1:] == (groups, n)
    is_alike = x.dtype == w.dtype and not torch.is_autocast_enabled(x.device.type)
    settings = stride, padding, dilation
    return is_depthwise and is_alike and settings == ((1,), (w.shape[2] - 1,), (1,))


LINEAR = Formula(
    "linear",
    lambda x, w, bias: F.linear(x, w, bias),
    lambda x, w, bias: ops.linear.default(x, w, bias),
    multiplies,
)

FORMULAS = [
    *(
        _qk_norm_rope(style, turn, moves_heads, adds_axis)
        for adds_axis, moves_heads in product((True, False), repeat=2)
        for style, turn in product(s.NORMS, (s.turned, s.part_turned))
    ),
    Formula(
        "gated_rms_norm",
        s.gated_norm,
        lambda x, gate, w, eps: ops.gated_rms_norm.default(x, gate, w, eps),
        lambda x, gate, w, eps: alike(x, gate) and norms(x, w, eps),
        _has_eps,
    ),
    Formula(
        "gated_rms_norm",
        s.sigmoid_gated_norm,
        lambda x, gate, w, eps: ops.gated_rms_norm.default(x, gate, w, eps, "sigmoid"),
        lambda x, gate, w, eps: alike(x, gate) and norms(x, w, eps),
        _has_eps,
    ),
    Formula(
        "gated_rms_norm",
        _gated_in_one_dtype,
        lambda x, gate, w, eps: ops.gated_rms_norm.default(x, gate, w, eps),
        lambda x, gate, w, eps: (
            alike(x, gate) and norms(x, w, eps) and w.dtype == gate.dtype == x.dtype
        ),
    ),
    *map(_add_rms_norm, s.NORMS),
    *map(_rms_norm, s.NORMS),
    Formula(
        "rms_norm",
        s.grouped_one_plus,
        lambda x, w, eps, size: ops.rms_norm.default(x, w, eps, "one_plus", size),
        _has_groups,
        _has_eps,
    ),
    Formula(
        "rms_norm",
        s.unit,
        lambda x, eps: ops.rms_norm.default(x, None, eps, "cast_first"),
        lambda x, eps: takes(x) and x.dim() > 0 and is_size(eps),
        is_short=True,
    ),
    Formula(
        "rms_norm",
        lambda x, eps: s.scaled(x, s.wide(x), eps),
        lambda x, eps: ops.rms_norm.default(x, None, eps, "cast_first"),
        lambda x, eps: takes(x) and x.dtype == torch.float32 and x.dim() > 0 and is_size(eps),
        is_short=True,
    ),
    BUILT_IN_RMS_NORM,
    *_ropes(s.halves, False),
    *_ropes(s.pairs, True),
    Formula(
        "rope",
        _last_turned,
        lambda x, cos, sin, n: ops.rope.default(x, cos, sin, True, x.shape[-1] - n).to(x.dtype),
        lambda x, cos, sin, n: isinstance(n, int) and turns(x, cos, sin, n),
    ),
    Formula(
        "rope",
        s.wide_turned,
        lambda x, cos, sin: ops.rope.default(x, cos, sin, True),
        lambda x, cos, sin: (
            turns(x, cos, sin) and cos.dtype == torch.float32 and x.dtype != torch.float64
        ),
    ),
    Formula(
        "rope",
        lambda a, b, cos, sin: torch.cat((a * cos - b * sin, b * cos + a * sin), -1),
        lambda a, b, cos, sin: ops.rope.default(
            torch.cat((a, b), -1), torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
        ),
        lambda a, b, cos, sin: alike(a, b) and turns(a, cos, sin),
    ),
    Formula(
        "swiglu",
        lambda gate, up, limit: s.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit),
        lambda gate, up, limit: ops.swiglu.default(gate, up, limit),
        lambda gate, up, limit: gates(gate, up) and is_size(limit),
    ),
    Formula(
        "swiglu",
        lambda gate, up: s.silu(gate) * up,
        lambda gate, up: ops.swiglu.default(gate, up, None),
        gates,
    ),
    Formula(
        "geglu",
        lambda gate, up: F.gelu(gate) * up,
        lambda gate, up: ops.geglu.default(gate, up, "none"),
        gates,
    ),
    Formula(
        "geglu",
        lambda gate, up: s.tanh_gelu(gate) * up,
        lambda gate, up: ops.geglu.default(gate, up, "tanh"),
        gates,
    ),
    Formula(
        "mhc_post",
        _mhc_post,
        lambda x, streams, post, comb, _: ops.mhc_post.default(x, streams, post, comb),
        _mixes,
    ),
    Formula(
        "mhc_post",
        _mhc_post_as_it_is,
        lambda x, streams, post, comb: ops.mhc_post.default(x, streams, post, comb),
        lambda x, streams, post, comb: (
            takes(post, comb)
            and _mixes(x, streams, post, comb, post.dtype)
            and comb.dtype == x.dtype
        ),
    ),
    Formula(
        "mix_streams",
        _mixed_streams,
        lambda streams, logits, count, _: ops.mix_streams.default(streams, logits, count),
        _are_streams,
    ),
    Formula(
        "inject_streams",
        s.injected,
        lambda streams, x, weights: ops.inject_streams.default(x, streams, weights),
        _injects,
    ),
    Formula(
        "causal_conv1d",
        _convolved,
        lambda x, w, bias, *_: ops.causal_conv1d.default(x, w.squeeze(1), bias, True).contiguous(),
        _is_causal,
    ),
    LINEAR,
]
