"""Causal depthwise convolution with SiLU, and its form that continues from a state."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import (
    check,
    check_float,
    check_grad,
    check_shape,
    check_writable,
    overwrite,
    silu_slope,
    widen,
)
from pypto_ops.ops.shared.offsets import (
    bad_offsets,
    check_offset_values,
    check_offsets,
    offset_rows,
    sample_offsets,
    token_documents,
)
from pypto_ops.ops.shared.workloads import HIDDEN, ROWS, TOKENS

MOST_TAPS = 128


def _documents(x: Tensor, offsets: Tensor | None) -> Tensor | None:
    """Each token's document, as `[batch or 1, 1, tokens]`."""
    if offsets is None:
        return None
    return token_documents(offset_rows(offsets, x.shape[2], x.device), x.shape[2])[:, None]


def _taps(window: Tensor, weight: Tensor, documents: Tensor | None = None) -> list[Tensor]:
    """What each column of the weight multiplies. `window` starts with taps - 1 earlier tokens."""
    tokens = window.shape[2] - weight.shape[1] + 1
    taps = [window[..., tap : tap + tokens] for tap in range(weight.shape[1])]
    if documents is None:
        return taps
    sources = _taps(_after_zeros(documents, weight), weight)
    return [tap.where(source == documents, 0) for tap, source in zip(taps, sources, strict=True)]


def _convolve(
    window: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None = None
) -> Tensor:
    total = window.new_zeros(()) if bias is None else bias.to(window.dtype)[:, None]
    for tap, shifted in enumerate(_taps(window, weight, documents)):
        total = total + weight[:, tap, None].to(window.dtype) * shifted
    return total


def _after_zeros(x: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([x.new_zeros(*x.shape[:2], weight.shape[1] - 1), x], 2)


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, offsets: Tensor | None = None
) -> Tensor:
    if offsets is not None and x.shape[2] == 0:  # The batch may be too large to pad.
        check_offset_values(offsets, 0)
        return x.clone()
    total = _convolve(_after_zeros(widen(x), weight), weight, bias, _documents(x, offsets))
    return (F.silu(total) if silu else total).to(x.dtype)


def update_reference(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    wide = widen(x)
    history = state[..., state.shape[2] - weight.shape[1] + 1 :].to(wide.dtype)
    total = _convolve(torch.cat([history, wide], 2), weight, bias)
    overwrite(state, torch.cat([state, x.to(state.dtype)], 2)[..., x.shape[2] :])
    return (F.silu(total) if silu else total).to(x.dtype)


def backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    window, grad = _after_zeros(widen(x), weight), widen(grad)
    documents = _documents(x, offsets)
    if silu:
        grad = grad * silu_slope(_convolve(window, weight, bias, documents))
    backwards = None if documents is None else documents.flip(2)
    dx = _convolve(_after_zeros(grad.flip(2), weight), weight, None, backwards).flip(2)
    taps = _taps(window, weight, documents)
    dweight = torch.stack([(grad * shifted).sum((0, 2)) for shifted in taps], 1)
    return dx.to(x.dtype), dweight.to(weight.dtype), grad.sum((0, 2))


def _fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, offsets: Tensor | None = None
) -> Tensor:
    check_float(x, "x")
    check(x.dim() == 3, lambda: f"x must have shape [batch, channels, tokens], got {list(x.shape)}")
    channels, tokens = x.shape[1:]
    check_float(weight, "weight")
    check(
        weight.dim() == 2,
        lambda: f"weight must have shape [channels, taps], got {list(weight.shape)}",
    )
    taps = weight.shape[1]
    check_shape(weight, "weight", (channels, taps))
    for fits in (taps >= 1, taps <= MOST_TAPS):
        check(fits, lambda: f"weight must have 1 to {MOST_TAPS} taps, got {taps}")
    if bias is not None:
        check_float(bias, "bias")
        check_shape(bias, "bias", (channels,))
    check_offsets(offsets, x.shape[0])
    # Channels are innermost, because models transpose the result and split it into heads.
    return x.new_empty_strided(x.shape, (tokens * channels, 1, channels))


def _update_fake(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    out = _fake(x, weight, bias, silu)
    check_float(state, "state")
    check(
        state.dim() == 3,
        lambda: f"state must have shape [batch, channels, tokens], got {list(state.shape)}",
    )
    check_shape(state, "state", (*x.shape[:2], state.shape[2]))
    check(
        state.shape[2] >= weight.shape[1] - 1,
        lambda: f"state must hold at least {weight.shape[1] - 1} tokens, got {state.shape[2]}",
    )
    check_writable(state, "state")
    return out


def _backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dx = _fake(x, weight, bias, silu, offsets)
    check_grad(grad, "grad", x)
    dbias = x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    return dx, weight.new_empty(weight.shape), dbias


def _samples(make: Maker) -> Iterator[Args]:
    channels = make.size(2, 70)
    yield make(2, make.size(2, 12), channels).mT, make(channels, 4), make(channels)
    tokens = make.size(5, 20)
    x, offsets = make(2, tokens, channels).mT, sample_offsets(make, tokens, 2)
    yield x, make(channels, 4), make(channels), True, offsets
    yield x, make(channels, 4), make(channels), True, sample_offsets(make, tokens)
    yield make(1, channels, make.size(1, 40)), make(channels, make.size(1, 6)), None, False
    yield make(2, channels, 2), make(channels, 4, dtype=torch.float32)
    yield make(2, 3, 0), make(3, 4)
    yield make(2, 0, 3), make(0, 4)
    if make.long:
        yield make(3, 1100, channels).mT, make(channels, 4), make(channels)
        yield make(2, 70, 300).mT, make(300, 4)
        x, offsets = make(2, 400, channels).mT, sample_offsets(make, 400, 2)
        yield x, make(channels, 4), make(channels), True, offsets


def _update_samples(make: Maker) -> Iterator[Args]:
    channels = make.size(2, 70)
    yield make(2, 1, channels).mT, make(2, channels, 4), make(channels, 4), make(channels)
    yield make(1, channels, make.size(2, 9)), make(1, channels, 2), make(channels, 3), None, False
    yield make(2, channels, 2), make(2, channels, 5), make(channels, 2, dtype=torch.float32)
    yield make(2, 3, 1), make(2, 3, 0), make(3, 1)
    yield make(2, 3, 0), make(2, 3, 4), make(3, 4)
    if make.long:
        for channels in 131, 16 * 131:  # One channel to a row of the kernel, and sixteen.
            yield make(3, 1, channels).mT, make(3, channels, 4), make(channels, 4), make(channels)
        yield make(2, 32, 1), make(2, 32, 5), make(32, 3), None, False


def _bad_operands(make: Maker) -> Iterator[tuple[str, Args]]:
    x, weight = make(2, 3, 5), make(3, 4)
    yield "x", (x[0], weight)
    yield "x", (x.int(), weight)
    yield "weight", (x, weight[:, None])
    yield "weight", (x, weight[:2])
    yield "weight", (x, weight[:, :0])
    yield "weight", (x, weight.int())
    yield "weight", (x, make(3, MOST_TAPS + 1))
    yield "bias", (x, weight, make(1))
    yield "bias", (x, weight, make(3).int())


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield from _bad_operands(make)
    for wrong in bad_offsets(2, 5):
        yield "offsets", (make(2, 3, 5), make(3, 4), None, True, wrong)


def _bad_update_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    state = make(2, 3, 4)
    for name, (x, *rest) in _bad_operands(make):
        yield name, (x, state, *rest)
    for wrong in (state[0], state[:1], state[..., :2], state.int(), make(3, 4).expand(2, 3, 4)):
        yield "state", (make(2, 3, 1), wrong, make(3, 4))


def _workload(make: Maker) -> Args:
    def stock(x: Tensor, weight: Tensor, *options: object) -> Tensor:
        return F.silu(F.conv1d(x, weight[:, None], padding=3, groups=HIDDEN)[..., :TOKENS])

    return make.against(stock, make(1, *ROWS).mT, make(HIDDEN, 4))


def _flops(x: Tensor, weight: Tensor, *options: object) -> int:
    return 2 * x.numel() * weight.shape[1]


_causal_conv1d_backward = define_op(
    "pypto::_causal_conv1d_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, bool silu, "
    "Tensor? offsets=None) -> (Tensor, Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("linear_attention.causal_conv1d_backward", "causal_conv1d_backward"),
    fake=_backward_fake,
    axes="b c _, b c _, c _, c, ~b _ -> b c _, c _, c",
    read_on_host=("offsets",),
    flops=lambda grad, *args: 2 * _flops(*args),
)

define_op(
    "pypto::causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, bool silu=True, "
    "Tensor? offsets=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("linear_attention.causal_conv1d", "causal_conv1d"),
    fake=_fake,
    backward=lambda needs, *values: _causal_conv1d_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="b c _, c _, c, ~b _ -> b c _",
    read_on_host=("offsets",),
    flops=_flops,
    workload=_workload,
)

define_op(
    "pypto::causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, "
    "bool silu=True) -> Tensor",
    reference=update_reference,
    npu=host_wrapper("linear_attention.causal_conv1d", "causal_conv1d_update"),
    fake=_update_fake,
    samples=_update_samples,
    bad_samples=_bad_update_samples,
    axes="b c _, b c _, c _, c -> b c _",
    flops=lambda x, state, *rest: _flops(x, *rest),
    workload=lambda make: (make(1, HIDDEN, 1), make(1, HIDDEN, 4), make(HIDDEN, 4)),
)
