"""A mixture of experts' routing: each token's best experts, and their weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_float,
    check_grad,
    check_shape,
    widen,
)
from pypto_ops.ops.shared.workloads import TOKENS

# Added to the sum that renormalises, as in DeepSeek-V3: every chosen sigmoid may be 0.
TINY = 1e-20


def _scores(logits: Tensor, scoring: str) -> Tensor:
    return widen(logits).softmax(-1) if scoring == "softmax" else widen(logits).sigmoid()


def _ranked(keys: Tensor) -> Tensor:
    """The places along the last axis, best first."""
    keys = keys.nan_to_num(torch.finfo(keys.dtype).max)
    return keys.argsort(dim=-1, descending=True, stable=True)


def _is_allowed(biased: Tensor, groups: int, top_groups: int, group_top: int) -> Tensor:
    """Whether each expert is in one of the best groups."""
    grouped = biased.unflatten(-1, (groups, biased.shape[-1] // groups))
    totals = grouped.gather(-1, _ranked(grouped)[..., :group_top]).sum(-1)
    is_best = _ranked(totals).argsort(-1) < top_groups
    return is_best[..., None].expand(grouped.shape).flatten(-2)


def reference(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None,
    groups: int = 1, top_groups: int = 1, group_top: int = 2,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scores = _scores(logits, scoring)
    biased = (scores if bias is None else scores + bias.to(scores.dtype)).detach()
    # Without a bias the logits are ranked: they have the scores' order, but rounding ties fewer.
    keys = widen(logits).detach() if bias is None else biased
    keys = keys.nan_to_num(torch.finfo(keys.dtype).max)
    if top_groups < groups:
        keys = keys.where(_is_allowed(biased, groups, top_groups, group_top), -torch.inf)
    experts = keys.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, experts)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + TINY)
    return weights.to(logits.dtype), experts


def backward_reference(
    grad: Tensor, logits: Tensor, experts: Tensor, scoring: str, renormalize: bool
) -> Tensor:
    scores, grad = _scores(logits, scoring), widen(grad)
    chosen = scores.gather(-1, experts)
    if renormalize:
        total = chosen.sum(-1, keepdim=True) + TINY
        grad = (grad - (grad * chosen).sum(-1, keepdim=True) / total) / total
    spread = torch.zeros_like(scores).scatter_add(-1, experts, grad)
    if scoring == "sigmoid":
        return (spread * scores * (1 - scores)).to(logits.dtype)
    return (scores * (spread - (grad * chosen).sum(-1, keepdim=True))).to(logits.dtype)


def _check(logits: Tensor, top_k: int, scoring: str) -> None:
    check_float(logits, "logits")
    check(logits.dim() >= 1, lambda: "logits must have shape [..., experts], got []")
    count = logits.shape[-1]
    for holds in (top_k >= 1, top_k <= count):
        check(holds, lambda: f"top_k must be between 1 and the {count} experts, got {top_k}")
    check(
        scoring in ("softmax", "sigmoid"),
        lambda: f'scoring must be "softmax" or "sigmoid", got "{scoring}"',
    )


def _check_groups(count: int, top_k: int, groups: int, top_groups: int, group_top: int) -> None:
    check(
        groups >= 1 and count % groups == 0,
        lambda: f"groups must divide the {count} experts, got {groups}",
    )
    size = count // groups
    check(
        top_groups <= groups and top_groups * size >= top_k,
        lambda: f"top_groups must be at most {groups} and hold {top_k} experts, got {top_groups}",
    )
    check(group_top in (1, 2), lambda: f"group_top must be 1 or 2, got {group_top}")
    check(
        top_groups == groups or group_top <= size,
        lambda: f"group_top must be 1 for groups of one expert, got {group_top}",
    )


def _fake(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None, groups: int,
    top_groups: int, group_top: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _check(logits, top_k, scoring)
    _check_groups(logits.shape[-1], top_k, groups, top_groups, group_top)
    if bias is not None:
        check_float(bias, "bias")
        check_shape(bias, "bias", logits.shape[-1:])
    shape = *logits.shape[:-1], top_k
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


def _backward_fake(
    grad: Tensor, logits: Tensor, experts: Tensor, scoring: str, renormalize: bool
) -> Tensor:
    check(experts.dim() >= 1, lambda: "experts must have shape [..., top_k], got []")
    weights, _ = _fake(logits, experts.shape[-1], scoring, renormalize, None, 1, 1, 1)
    check_dtype(experts, "experts", torch.int64)
    check_shape(experts, "experts", weights.shape)
    check_grad(grad, "grad", weights)
    return logits.new_empty(logits.shape)


def _backward(
    needs: object,
    grad: Tensor,
    grad_experts: Tensor,
    logits: Tensor,
    scoring: str,
    renormalize: bool,
    experts: Tensor,
) -> Tensor:
    return _moe_route_backward(grad, logits, experts, scoring, renormalize)


def _samples(make: Maker) -> Iterator[Args]:
    yield make(make.size(1, 70), 60), 4
    yield make(2, make.size(1, 9), 10), 3, "sigmoid", False, make(10, dtype=torch.float32)
    if make.dtype != torch.float64:  # A tie has no derivative.
        yield make(make.size(1, 9), 60).round(), 4
    bias = make(24, dtype=torch.float32) / 4
    yield make(make.size(1, 20), 24), 5, "sigmoid", True, bias, 4, 2
    yield make(make.size(1, 9), 60), 4, "softmax", False, None, 3, 2, 1
    yield make(60), 4
    yield make(0, 60), 4
    if make.long:
        yield make(37, 60), 4


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "logits", (make(2, 4, dtype=torch.int32), 2)
    yield "logits", (make(), 1)
    yield "top_k", (make(2, 4), 0)
    yield "top_k", (make(2, 4), 5)
    yield "scoring", (make(2, 4), 2, "tanh")
    yield "bias", (make(2, 4), 2, "sigmoid", True, make(3))
    yield "bias", (make(2, 4), 2, "sigmoid", True, make(4, dtype=torch.int32))
    for name, *groups in (
        *(("groups", count, 1) for count in (0, 3)),
        *(("top_groups", 4, count) for count in (1, 5)),
        *(("group_top", 4, 2, count) for count in (0, 2)),
    ):
        yield name, (make(2, 4), 2, "sigmoid", True, None, *groups)  # type: ignore[misc]


_moe_route_backward = define_op(
    "pypto::_moe_route_backward(Tensor grad, Tensor logits, Tensor experts, str scoring,"
    " bool renormalize) -> Tensor",
    reference=backward_reference,
    npu=host_wrapper("experts.moe_route", "moe_route_backward"),
    fake=_backward_fake,
    axes="... _, ... _, ... _ -> ... _",
)

define_op(
    'pypto::moe_route(Tensor logits, int top_k, str scoring="softmax", bool renormalize=True,'
    " Tensor? bias=None, int groups=1, int top_groups=1, int group_top=2) -> (Tensor, Tensor)",
    reference=reference,
    npu=host_wrapper("experts.moe_route", "moe_route"),
    fake=_fake,
    save=lambda logits, top_k, scoring, renormalize, *_: (logits, scoring, renormalize),
    save_results=[1],
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, _ -> ... _, ... _",
    workload=lambda make: (make(TOKENS, 128), 8),
)
