"""Qwen3.5's delta-rule layer up to its output product: the norm, four products, the convolution,
the recurrence and the gated norm. It advances both states in place."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.linear_attention import causal_conv1d, gated_delta_rule
from pypto_ops.ops.linear_attention.causal_conv1d import MOST_TAPS
from pypto_ops.ops.linear_attention.gated_delta_rule import LARGEST_HEAD
from pypto_ops.ops.norms import gated_rms_norm, rms_norm
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_float,
    check_shape,
    check_writable,
    widen,
)
from pypto_ops.ops.shared.workloads import HEAD, HEADS, HIDDEN

PREFIXES = "qkv_", "z_", "b_", "a_"


def after_norm(
    normed: Tensor, projections: Sequence[blocks.Projection], conv_weight: Tensor, a_log: Tensor,
    dt_bias: Tensor, head_norm_weight: Tensor, conv_state: Tensor, state: Tensor, eps: float,
    quantize_input: bool, activation: str = "silu",
) -> Tensor:  # fmt: skip
    """`activation` is that of the head norm's gate."""
    _, heads, key_size, value_size = state.shape
    qkv, z, b, a = (projection.reference(normed, quantize_input) for projection in projections)
    qkv = causal_conv1d.update_reference(qkv.mT, conv_state, conv_weight, None, True).mT
    keys = (qkv.shape[2] - heads * value_size) // 2
    q, k, v = qkv.split([keys, keys, heads * value_size], 2)
    q, k = (part.unflatten(2, (keys // key_size, key_size)) for part in (q, k))
    v, z = (part.unflatten(2, (heads, value_size)) for part in (v, z))
    g = -widen(a_log).exp() * F.softplus(widen(a) + dt_bias)
    out, last = gated_delta_rule.reference(q, k, v, g, b.sigmoid(), state, True)
    state.copy_(last)
    return gated_rms_norm.reference(out, z, head_norm_weight, eps, activation).flatten(2)


def reference(
    x: Tensor, norm_weight: Tensor, qkv_weight: Tensor, qkv_scale: Tensor | None,
    qkv_zero_point: Tensor | None, qkv_bias: Tensor | None, z_weight: Tensor,
    z_scale: Tensor | None, z_zero_point: Tensor | None, z_bias: Tensor | None, b_weight: Tensor,
    b_scale: Tensor | None, b_zero_point: Tensor | None, b_bias: Tensor | None, a_weight: Tensor,
    a_scale: Tensor | None, a_zero_point: Tensor | None, a_bias: Tensor | None, conv_weight: Tensor,
    a_log: Tensor, dt_bias: Tensor, head_norm_weight: Tensor, conv_state: Tensor, state: Tensor,
    eps: float, style: str, quantize_input: bool,
) -> Tensor:  # fmt: skip
    projections = [
        blocks.Projection(qkv_weight, qkv_scale, qkv_zero_point, qkv_bias),
        blocks.Projection(z_weight, z_scale, z_zero_point, z_bias),
        blocks.Projection(b_weight, b_scale, b_zero_point, b_bias),
        blocks.Projection(a_weight, a_scale, a_zero_point, a_bias),
    ]
    normed = rms_norm.reference(x, norm_weight, eps, style)
    return after_norm(
        normed, projections, conv_weight, a_log, dt_bias, head_norm_weight, conv_state, state, eps,
        quantize_input,
    )  # fmt: skip


def _check_state(x: Tensor, state: Tensor) -> None:
    def message() -> str:
        return (
            f"state must have shape [{x.shape[0]}, heads, key_size, value_size], with at least "
            f"one head and sizes of 1 to {LARGEST_HEAD}, got {list(state.shape)}"
        )

    check_dtype(state, "state", torch.promote_types(x.dtype, torch.float32))
    check(state.dim() == 4, message)
    check(state.shape[0] == x.shape[0], message)
    for fits in (*(n > 0 for n in state.shape[1:]), *(n <= LARGEST_HEAD for n in state.shape[2:])):
        check(fits, message)
    check_writable(state, "state")


def _check_convolution(x: Tensor, channels: int, weight: Tensor, state: Tensor) -> None:
    def message() -> str:
        return (
            f"conv_weight must have shape [{channels}, taps], with 1 to {MOST_TAPS} taps, "
            f"got {list(weight.shape)}"
        )

    check_dtype(weight, "conv_weight", x.dtype)
    check(weight.dim() == 2, message)
    rows, taps = weight.shape
    for fits in (rows == channels, taps > 0, taps <= MOST_TAPS):
        check(fits, message)
    kept = max(state.shape[-1], taps) if state.dim() else taps
    blocks.check_like(state, "conv_state", x.dtype, [x.shape[0], channels, kept])
    check_writable(state, "conv_state")


def checked_result(
    x: Tensor, norm_weight: Tensor, projections: Sequence[blocks.Projection], conv_weight: Tensor,
    a_log: Tensor, dt_bias: Tensor, head_norm_weight: Tensor, conv_state: Tensor, state: Tensor,
    eps: float, style: str, quantize_input: bool,
) -> Tensor:  # fmt: skip
    """The op's checks and fake result. `decoder_layers` passes its own projections."""
    blocks.check_input(x, by_sequence=True)
    blocks.check_input_norm(x, norm_weight, eps, style)
    _check_state(x, state)
    _, heads, key_size, value_size = state.shape
    values = heads * value_size
    channels, *others = (
        projection.check(prefix, x.dtype, x.shape[2], quantize_input)
        for prefix, projection in zip(PREFIXES, projections, strict=True)
    )

    def message() -> str:
        return (
            f"qkv_weight must have 2 * key_heads * {key_size} + {values} rows, where key_heads "
            f"divides {heads}, got {channels}"
        )

    check(channels > values, message)
    check((channels - values) % (2 * key_size) == 0, message)
    check(heads % ((channels - values) // (2 * key_size)) == 0, message)
    for prefix, rows, wanted in zip(PREFIXES[1:], others, (values, heads, heads), strict=True):
        blocks.check_features(prefix, rows, wanted)
    _check_convolution(x, channels, conv_weight, conv_state)
    for name, each in (("a_log", a_log), ("dt_bias", dt_bias)):
        check_float(each, name)
        check_shape(each, name, [heads])
    blocks.check_like(head_norm_weight, "head_norm_weight", x.dtype, [value_size])
    return x.new_empty(*x.shape[:2], values)


def _fake(
    x: Tensor, norm_weight: Tensor, qkv_weight: Tensor, qkv_scale: Tensor | None,
    qkv_zero_point: Tensor | None, qkv_bias: Tensor | None, z_weight: Tensor,
    z_scale: Tensor | None, z_zero_point: Tensor | None, z_bias: Tensor | None, b_weight: Tensor,
    b_scale: Tensor | None, b_zero_point: Tensor | None, b_bias: Tensor | None, a_weight: Tensor,
    a_scale: Tensor | None, a_zero_point: Tensor | None, a_bias: Tensor | None, conv_weight: Tensor,
    a_log: Tensor, dt_bias: Tensor, head_norm_weight: Tensor, conv_state: Tensor, state: Tensor,
    eps: float, style: str, quantize_input: bool,
) -> Tensor:  # fmt: skip
    projections = [
        blocks.Projection(qkv_weight, qkv_scale, qkv_zero_point, qkv_bias),
        blocks.Projection(z_weight, z_scale, z_zero_point, z_bias),
        blocks.Projection(b_weight, b_scale, b_zero_point, b_bias),
        blocks.Projection(a_weight, a_scale, a_zero_point, a_bias),
    ]
    return checked_result(
        x, norm_weight, projections, conv_weight, a_log, dt_bias, head_norm_weight, conv_state,
        state, eps, style, quantize_input,
    )  # fmt: skip


def make_arguments(
    make: Maker,
    x: Tensor,
    heads: tuple[int, int],
    sizes: tuple[int, int],
    wide: Callable[[Maker, int, int], blocks.Projection] = blocks.make_plain,
) -> dict[str, Any]:
    """`wide` makes the two large projections. Checkpoints often leave the others plain."""
    batch, _, hidden = x.shape
    values = heads[1] * sizes[1]
    channels = 2 * heads[0] * sizes[0] + values
    args = {"x": x, "norm_weight": make(hidden)}
    args |= blocks.named("qkv_", wide(make, channels, hidden))
    args |= blocks.named("z_", wide(make, values, hidden))
    for prefix in PREFIXES[2:]:
        args |= blocks.named(prefix, blocks.make_plain(make, heads[1], hidden))
    args |= {"conv_weight": make(channels, 4), "a_log": make(heads[1]), "dt_bias": make(heads[1])}
    state = make(batch, heads[1], *sizes, dtype=torch.promote_types(make.dtype, torch.float32))
    conv_state = make(batch, channels, 4)
    return args | {"head_norm_weight": make(sizes[1]), "conv_state": conv_state, "state": state}


def _samples(make: Maker) -> Iterator[Args]:
    yield *make_arguments(make, make(2, 1, 40), (1, 2), (16, 16)).values(), 1e-6, "one_plus"
    x = make(1, make.size(2, 5), 64)
    yield make.falls_back(
        *make_arguments(make, x, (2, 2), (16, 24), blocks.make_int4).values(), 1e-2
    )
    yield tuple(make_arguments(make, make(0, 1, 40), (1, 2), (16, 16)).values())


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good = make_arguments(make, make(2, 1, 8), (1, 3), (2, 4))
    return blocks.spoilt(
        good | {"eps": 1e-6, "style": "cast_first"},
        *({"qkv_weight": make(rows, 8)} for rows in (12, 15, 20)),
        *({f"{prefix}weight": make(5, 8)} for prefix in PREFIXES[1:]),
        {"conv_weight": make(15, 4)},
        {"conv_weight": make(16, 0)},
        {"conv_state": make(2, 16, 3)},
        {"conv_state": make(4).expand(2, 16, 4)},
        {"state": good["state"][:1]},
        {"state": good["state"][:, :0]},
        {"state": good["state"][:1].expand(2, 3, 2, 4)},
        {"eps": -1.0},
        {"style": "llama"},
    )


def _flops(x: Tensor, norm_weight: Tensor, *operands: Any) -> int:
    *_, conv_weight, _a_log, _dt_bias, _norm, _conv_state, state, _eps, _style, _int8 = operands
    products = x.numel() * blocks.output_features(operands, 4)
    return 2 * products + x.shape[1] * (2 * x.shape[0] * conv_weight.numel() + 6 * state.numel())


def _workload(make: Maker) -> Args:
    return tuple(make_arguments(make, make(1, 1, HIDDEN), (HEADS, HEADS), (HEAD, HEAD)).values())


define_op(
    f"pypto::delta_block(Tensor x, Tensor norm_weight, {blocks.projection_schema(*PREFIXES)},"
    " Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor head_norm_weight,"
    ' Tensor(a!) conv_state, Tensor(b!) state, float eps=1e-6, str style="cast_first",'
    " bool quantize_input=False) -> Tensor",
    reference=reference,
    fake=_fake,
    npu=host_wrapper("decoding.delta_block", "delta_block"),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"b _ _, _, {', '.join([blocks.PROJECTION_AXES] * 4)}, _ _, _, _, _, b _ _, b _ _ _"
    " -> b _ _",
    flops=_flops,
    workload=_workload,
)
