"""The inner ops of `linear_cross_entropy` and `linear_log_probs`: a loss for each token.

A token's loss depends on no other row of the input. So the forward already computes `slope`, the
loss's gradient with respect to that row, and the backward only scales it. The weight's gradient is
a sum over tokens whose upstream gradients the forward does not know, so the backward computes the
logits again. If memory allows (`keeps_logits`), the forward instead appends each loss's gradient
with respect to its logits to its row of `slope`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.op import Args, Function
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.loss._softmax import ENTROPY, IS_ARGMAX, Head, Softmax
from pypto_ops.ops.products.linear import flatten_tokens
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_factor,
    check_float,
    check_grad,
    check_shape,
)

OPERANDS = "Tensor input, Tensor weight, Tensor target, Tensor? bias"
AXES = "... _, _ _, ..., _"
# The most logits whose gradients a call keeps. They are bf16, so this is 1 GiB.
MOST_KEPT_LOGITS = 1 << 29

_HEAD = f"{OPERANDS}, int ignore_index, float label_smoothing, float? softcap"
_FIELDS = len(Head._fields)


def token_losses(head: Head, scale: float = 1.0, with_details: bool = False) -> tuple[Tensor, ...]:
    """Returns the losses and the statistics, and keeps what the wanted gradients need."""
    records = torch.is_grad_enabled()
    keeps_logits = records and head.weight.requires_grad and _has_room_for_logits(head)
    with_slope = records and head.input.requires_grad
    results: tuple[Tensor, ...] = _forward(*head, with_slope, scale, with_details, keeps_logits)
    return results[:2]


def _has_room_for_logits(head: Head) -> bool:
    """fp32 would take over a fifth of stock's memory, and small gradients underflow in fp16."""
    if head.input.dtype != torch.bfloat16 or head.label_smoothing:
        return False
    fits = head.target.numel() * head.weight.shape[:1].numel() <= MOST_KEPT_LOGITS
    if isinstance(fits, bool):
        return fits
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(fits)


def _forward_reference(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignore_index: int,
    label_smoothing: float, softcap: float | None, with_slope: bool, scale: float,
    with_details: bool, keeps_logits: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    softmax = Softmax(head, scale)
    statistics, slope = softmax.statistics(with_details), softmax.logits[..., :0]
    if with_slope or keeps_logits:
        by_logits = softmax.grad_logits(1, statistics)
        slope = softmax.grad_input(by_logits) if with_slope else slope
        if keeps_logits:
            slope = torch.cat([slope, by_logits], -1).to(input.dtype)
    return softmax.losses(), statistics if with_details else statistics.detach(), slope.detach()


def _backward_reference(
    grad: Tensor, statistics: Tensor, input: Tensor, weight: Tensor, target: Tensor,
    bias: Tensor | None, ignore_index: int, label_smoothing: float, softcap: float | None,
    frozen: bool, scale: float, grad_details: Tensor | None, logit_slope: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    softmax = Softmax(head, scale)
    grads = softmax.grad_logits(grad[..., None].where(softmax.kept, 0), statistics, grad_details)
    grads = flatten_tokens(grads).to(weight.dtype)
    return (
        weight[:0].clone() if frozen else grads.T @ flatten_tokens(softmax.input),
        weight.new_empty(0) if bias is None else grads.sum(0),
    )


def _details_reference(
    grad_details: Tensor, statistics: Tensor, input: Tensor, weight: Tensor, target: Tensor,
    bias: Tensor | None, ignore_index: int, label_smoothing: float, softcap: float | None,
    scale: float,
) -> Tensor:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    softmax = Softmax(head, scale)
    return softmax.grad_input(softmax.grad_logits(0, statistics, grad_details))


def _gradients(
    needs: Sequence[bool], grad: Tensor | None, grad_statistics: Tensor | None, _grad_slope: None,
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignore_index: int,
    label_smoothing: float, softcap: float | None, with_slope: bool, scale: float,
    with_details: bool, keeps_logits: bool, statistics: Tensor, slope: Tensor,
) -> Args:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    grad_details = None
    if with_details and grad_statistics is not None:
        grad_details = grad_statistics[..., ENTROPY:IS_ARGMAX]
    if grad is None:
        grad = statistics.new_zeros(head.target.shape)
    logit_slope = None
    if keeps_logits:
        hidden = head.input.shape[-1] if with_slope else 0
        slope, logit_slope = slope[..., :hidden], slope[..., hidden:]
    backward: Function = _backward
    details_backward: Function = _details_backward
    if torch.is_grad_enabled():  # The saved results have no derivatives of their own.
        softmax = Softmax(head, scale)
        backward, details_backward = _backward_reference, _details_reference
        statistics = softmax.statistics(with_details)
        slope = softmax.grad_input(softmax.grad_logits(1, statistics))
    elif needs[0] and not with_slope:  # Under vmap, or exported for an input with no gradient.
        slope = _forward(*head, True, scale)[2]

    grad_input = grad_weight = grad_bias = None
    if needs[0]:
        # The mean of no tokens sends an infinite gradient to each.
        grad_input = slope * grad.masked_fill(head.target == head.ignore_index, 0)[..., None]
        if grad_details is not None:
            grad_input = grad_input + details_backward(grad_details, statistics, *head, scale)
        grad_input = grad_input.to(head.input.dtype)
    if needs[1] or needs[3]:
        rest = not needs[1], scale, grad_details, logit_slope if grad_details is None else None
        grad_weight, grad_bias = backward(grad, statistics, *head, *rest)
    return grad_input, grad_weight, None, grad_bias


def _per_token(head: Head, *sizes: int) -> Tensor:
    wide = torch.promote_types(head.input.dtype, torch.float32)
    return head.input.new_empty((*head.input.shape[:-1], *sizes), dtype=wide)


def _check(head: Head, scale: float) -> None:
    input, weight, target, bias, _, label_smoothing, softcap = head
    check_float(input, "input")
    check_dtype(weight, "weight", input.dtype)
    check(
        weight.dim() == 2 and weight.shape[0] > 0,
        lambda: (
            "weight must have shape [vocabulary, hidden], with at least one row, "
            f"got {list(weight.shape)}"
        ),
    )
    vocab, hidden = weight.shape
    check(
        input.dim() >= 1 and input.shape[-1] == hidden,
        lambda: f"input must have shape [..., {hidden}] to match weight, got {list(input.shape)}",
    )
    tokens = input.shape[:-1]
    check_dtype(target, "target", torch.int64)
    check_shape(target, "target", tokens)
    if bias is not None:
        check_dtype(bias, "bias", input.dtype)
        check_shape(bias, "bias", [vocab])
    check(
        0 <= label_smoothing <= 1,
        lambda: f"label_smoothing must be from 0 to 1, got {label_smoothing}",
    )
    if softcap is not None:
        check_factor(softcap, "softcap")
    check_factor(scale, "scale")


def _forward_fake(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignore_index: int,
    label_smoothing: float, softcap: float | None, with_slope: bool, scale: float,
    with_details: bool, keeps_logits: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    _check(head, scale)
    vocab, hidden = weight.shape
    slope = _per_token(head, hidden if with_slope else 0)
    if keeps_logits:
        check(
            input.dtype == torch.bfloat16 and not label_smoothing,
            lambda: "keeps_logits needs bf16 and no label_smoothing",
        )
        slope = input.new_empty(*slope.shape[:-1], slope.shape[-1] + vocab)
    return _per_token(head), _per_token(head, IS_ARGMAX + 1 if with_details else ENTROPY), slope


def _check_statistics(head: Head, statistics: Tensor, grad_details: Tensor | None) -> None:
    has_details = grad_details is not None or statistics.shape[-1:] == (IS_ARGMAX + 1,)
    check_grad(
        statistics, "statistics", _per_token(head, IS_ARGMAX + 1 if has_details else ENTROPY)
    )
    if grad_details is not None:
        check_grad(grad_details, "grad_details", _per_token(head, 2))


def _backward_fake(
    grad: Tensor, statistics: Tensor, input: Tensor, weight: Tensor, target: Tensor,
    bias: Tensor | None, ignore_index: int, label_smoothing: float, softcap: float | None,
    frozen: bool, scale: float, grad_details: Tensor | None, logit_slope: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    _check(head, scale)
    check_grad(grad, "grad", _per_token(head))
    _check_statistics(head, statistics, grad_details)
    vocab, hidden = weight.shape
    if logit_slope is not None:
        check(
            input.dtype == torch.bfloat16 and grad_details is None,
            lambda: "logit_slope needs bf16 and no grad_details",
        )
        check_grad(logit_slope, "logit_slope", input.new_empty(*grad.shape, vocab))
    return (
        weight.new_empty(0 if frozen else vocab, hidden),
        weight.new_empty(0 if bias is None else vocab),
    )


def _details_fake(
    grad_details: Tensor, statistics: Tensor, input: Tensor, weight: Tensor, target: Tensor,
    bias: Tensor | None, ignore_index: int, label_smoothing: float, softcap: float | None,
    scale: float,
) -> Tensor:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    _check(head, scale)
    _check_statistics(head, statistics, grad_details)
    return _per_token(head, weight.shape[1])


def product_flops(input: Tensor, weight: Tensor, *_: Any) -> int:
    """Ignored tokens count too, since a count must not depend on values."""
    return 2 * input.numel() * weight.shape[0]


def _backward_flops(
    grad: Tensor, statistics: Tensor, input: Tensor, weight: Tensor, *rest: Any
) -> int:
    *_, frozen, _scale, _grad_details, logit_slope = rest
    return ((not frozen) + (logit_slope is None)) * product_flops(input, weight)


_backward = define_op(
    f"pypto::_linear_cross_entropy_backward(Tensor grad, Tensor statistics, {_HEAD}, bool frozen,"
    " float scale=1., Tensor? grad_details=None, Tensor? logit_slope=None) -> (Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("loss.linear_cross_entropy_backward", "linear_cross_entropy_backward"),
    fake=_backward_fake,
    axes=f"..., ... _, {AXES}, ... _, ... _ -> _ _, _",
    flops=_backward_flops,
)

# The input's gradient through the entropy and the mean logit, for which there is no slope.
_details_backward = define_op(
    f"pypto::_linear_log_probs_backward(Tensor grad_details, Tensor statistics, {_HEAD},"
    " float scale) -> Tensor",
    reference=_details_reference,
    npu=host_wrapper("loss.linear_cross_entropy_backward", "linear_log_probs_backward"),
    fake=_details_fake,
    axes=f"... _, ... _, {AXES} -> ... _",
    flops=lambda grad_details, statistics, *args: 2 * product_flops(*args),
)

_forward = define_op(
    f"pypto::_linear_cross_entropy({_HEAD}, bool with_slope, float scale=1.,"
    " bool with_details=False, bool keeps_logits=False) -> (Tensor, Tensor, Tensor)",
    reference=_forward_reference,
    npu=host_wrapper("loss.linear_cross_entropy", "linear_cross_entropy"),
    fake=_forward_fake,
    backward=_gradients,
    save_results=(1, 2),
    materialize_grads=False,
    axes=f"{AXES} -> ..., ... _, ... _",
    flops=lambda *args: (2 if args[_FIELDS] else 1) * product_flops(*args),
)
