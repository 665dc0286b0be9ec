"""The step of mHC before a block: gates from the streams, and the streams collapsed into one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.hyper_connections import sinkhorn
from pypto_ops.ops.shared.common import (
    check,
    check_float,
    check_grad,
    check_not_negative,
    check_shape,
    widen,
)
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS

MOST_STREAMS = 32


def _project(streams: Tensor, weight: Tensor, norm_eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's reciprocal RMS, its normalised streams as one row, and their projection."""
    flat = widen(streams).flatten(-2)
    inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_eps)
    normed = flat * inverse_rms
    return inverse_rms, normed, normed @ weight.to(flat.dtype).T


def _per_logit(scale: Tensor, n: int) -> Tensor:
    return torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)])


def _logits(projected: Tensor, bias: Tensor, scale: Tensor, n: int) -> tuple[Tensor, ...]:
    """The logits of pre, post and comb."""
    logits = projected * _per_logit(scale, n).to(projected.dtype) + bias.to(projected.dtype)
    pre, post, comb = logits.split([n, n, n * n], -1)
    return pre, post, comb.unflatten(-1, (n, n))


def reference(
    streams: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    num_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    _, _, projected = _project(streams, weight, norm_eps)
    pre, post, comb = _logits(projected, bias, scale, streams.shape[-2])
    collapsed = ((pre.sigmoid() + eps).unsqueeze(-1) * streams).sum(-2)
    return 2 * post.sigmoid(), sinkhorn.reference(comb, num_iters, eps), collapsed.to(streams.dtype)


def _backward_reference(
    grad_post: Tensor,
    grad_comb: Tensor,
    grad_collapsed: Tensor,
    streams: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    num_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, ...]:
    n, hidden = streams.shape[-2:]
    inverse_rms, normed, projected = _project(streams, weight, norm_eps)
    pre, post, comb = _logits(projected, bias, scale, n)
    pre, post, grad_each = pre.sigmoid(), post.sigmoid(), widen(grad_collapsed).unsqueeze(-2)
    parts = [
        (grad_each * streams).sum(-1) * pre * (1 - pre),
        2 * grad_post * post * (1 - post),
        # The op, so that the rounds are one launch on an NPU.
        torch.ops.pypto._sinkhorn_backward(grad_comb, comb, num_iters, eps).flatten(-2),
    ]
    grad_logits = torch.cat(parts, -1)
    grad_projected = grad_logits * _per_logit(scale, n).to(normed.dtype)
    radial = (grad_projected * projected).sum(-1, keepdim=True) / (n * hidden)
    grad_flat = (grad_projected @ weight.to(normed.dtype) - radial * normed) * inverse_rms
    grad_streams = grad_flat.unflatten(-1, (n, hidden)) + (pre + eps).unsqueeze(-1) * grad_each
    rows = weight.shape[0]
    grad_weight = grad_projected.reshape(-1, rows).T @ normed.reshape(-1, n * hidden)
    scale_terms = (grad_logits * projected).split([n, n, n * n], -1)
    return (
        grad_streams.to(streams.dtype),
        grad_weight.to(weight.dtype),
        grad_logits.reshape(-1, rows).sum(0).to(bias.dtype),
        torch.stack([terms.sum() for terms in scale_terms]).to(scale.dtype),
    )


def check_streams(streams: Tensor) -> None:
    def message() -> str:
        return (
            f"streams must have shape [..., n, hidden] with 1 <= n <= {MOST_STREAMS} and "
            f"hidden >= 1, got {list(streams.shape)}"
        )

    check_float(streams, "streams")
    check(streams.dim() >= 2, message)
    n, hidden = streams.shape[-2:]
    for condition in n >= 1, n <= MOST_STREAMS, hidden >= 1:
        check(condition, message)


def _fake(
    streams: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    num_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    check_streams(streams)
    *tokens, n, hidden = streams.shape
    rows = n * (n + 2)
    parameters = (
        (weight, "weight", [rows, n * hidden]),
        (bias, "bias", [rows]),
        (scale, "scale", [3]),
    )
    for tensor, name, shape in parameters:
        check_float(tensor, name)
        check_shape(tensor, name, shape)
    sinkhorn.check_rounds(n, "streams", num_iters, eps)
    check_not_negative(norm_eps, "norm_eps")
    wide = torch.promote_types(streams.dtype, torch.float32)
    return (
        streams.new_empty([*tokens, n], dtype=wide),
        streams.new_empty([*tokens, n, n], dtype=wide),
        streams.new_empty([*tokens, hidden]),
    )


def _backward_fake(
    grad_post: Tensor, grad_comb: Tensor, grad_collapsed: Tensor, streams: Tensor, weight: Tensor,
    bias: Tensor, scale: Tensor, num_iters: int, eps: float, norm_eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    grads, inputs = (grad_post, grad_comb, grad_collapsed), (streams, weight, bias, scale)
    names = "grad_post", "grad_comb", "grad_collapsed"
    for grad, name, result in zip(
        grads, names, _fake(*inputs, num_iters, eps, norm_eps), strict=True
    ):
        check_grad(grad, name, result)
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs)


def _arguments(make: Maker, *shape: int, parameters: torch.dtype | None = None) -> Args:
    n, hidden = shape[-2:]
    rows = n * (n + 2)
    weight, bias = make(rows, n * hidden, dtype=parameters), make(rows, dtype=parameters)
    # As in a trained model, the logits are of order one. Large ones would saturate every gate.
    scale = make(3, dtype=parameters).mul_((n * hidden) ** -0.5)
    return make(*shape), weight, bias, scale


def _samples(make: Maker) -> Iterator[Args]:
    wide = torch.promote_types(make.dtype, torch.float32)
    yield *_arguments(make, make.size(2, 20), 4, 8, parameters=wide), 3
    yield *_arguments(make, 2, make.size(1, 5), 3, make.size(65, 140)), 2, 1e-3, 1e-2
    yield *_arguments(make, 1, 3), 1
    yield _arguments(make, 0, 4, 8)
    if make.long:
        yield *_arguments(make, 1100, 4, 8, parameters=wide), 3
        yield *_arguments(make, 3, 2, 4101), 1  # Three chunks of the product.


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good = streams, weight, bias, scale = _arguments(make, 3, 4, 8)
    yield "streams", (make(32), weight, bias, scale)
    yield "streams", (make(3, 4, 8, dtype=torch.int32), weight, bias, scale)
    yield "streams", (make(3, 4, 0), make(24, 0), bias, scale)
    yield "streams", _arguments(make, 1, MOST_STREAMS + 1, 1)
    yield "weight", (streams, make(32, 24), bias, scale)
    yield "weight", (streams, make(24, 32, dtype=torch.int32), bias, scale)
    yield "bias", (streams, weight, make(23), scale)
    yield "scale", (streams, weight, bias, make(1))
    yield "num_iters", (*good, 0)
    yield "num_iters", (*good, 2**40)
    yield "eps", (*good, 20, -1.0)
    yield "norm_eps", (*good, 20, 1e-6, float("nan"))


def _workload(make: Maker) -> Args:
    weight, bias, scale = (
        make(*shape, dtype=torch.float32) for shape in ((24, 4 * HIDDEN), (24,), (3,))
    )
    return make(TOKENS, 4, HIDDEN), weight / 64, bias, scale


def _flops(streams: Tensor, weight: Tensor, *rest: Any) -> int:
    return 2 * streams.numel() * weight.shape[0]


_mhc_pre_backward = define_op(
    "pypto::_mhc_pre_backward(Tensor grad_post, Tensor grad_comb, Tensor grad_collapsed,"
    " Tensor streams, Tensor weight, Tensor bias, Tensor scale, int num_iters, float eps,"
    " float norm_eps) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("hyper_connections.mhc_pre_backward", "mhc_pre_backward"),
    fake=_backward_fake,
    axes="... _, ... _ _, ... _, ... _ _, _ _, _, _ -> ... _ _, _ _, _, _",
    flops=lambda grad_post, grad_comb, grad_collapsed, *args: 2 * _flops(*args),
)

define_op(
    "pypto::mhc_pre(Tensor streams, Tensor weight, Tensor bias, Tensor scale, int num_iters=20,"
    " float eps=1e-6, float norm_eps=1e-6) -> (Tensor, Tensor, Tensor)",
    reference=reference,
    npu=host_wrapper("hyper_connections.mhc_pre", "mhc_pre"),
    fake=_fake,
    backward=lambda needs, *values: _mhc_pre_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _ _, _ _, _, _ -> ... _, ... _ _, ... _",
    flops=_flops,
    workload=_workload,
)
