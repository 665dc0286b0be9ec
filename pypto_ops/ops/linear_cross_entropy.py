"""The cross-entropy of a linear layer's logits, which are never held all at once.

The kernels give a loss for each token, and ATen reduces those: tokens are independent, but a mean
over the ones that count is not a sum of parts.

A token's loss depends on no other row of the input. So the forward can already find its `slope`,
the gradient by that row, from the logits at hand, and the backward only scales it. The weight's
gradient sums over tokens whose gradients are not yet known, so it computes the logits again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.composite import define_composite
from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args, Function
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops._common import check, check_dtype, check_float, check_grad, check_shape, widen
from pypto_ops.ops._workloads import HIDDEN, TOKENS
from pypto_ops.ops.linear import flatten_tokens


def check_targets(target: Tensor, words: int, ignore_index: int) -> None:
    outside = target[((target < 0) | (target >= words)) & (target != ignore_index)]
    check(
        not len(outside),
        lambda: (
            f"target must be from 0 to {words - 1} or the ignore_index of {ignore_index}, "
            f"got {int(outside[0])}"
        ),
    )


class _Softmax:
    """All the logits at once. Those of an ignored token come from a row of zeros."""

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None,
        ignore_index: int,
        label_smoothing: float,
        softcap: float | None,
    ) -> None:
        # A transform or the ONNX exporter hides the values. There `gather` refuses a bad target.
        if type(target) is Tensor and not torch._C._are_functorch_transforms_active():
            check_targets(target, weight.shape[0], ignore_index)
        self.kept = (target != ignore_index)[..., None]
        self.input, self.weight = input.where(self.kept, 0), weight
        self.target = target[..., None].where(self.kept, 0)
        self.smoothing, self.softcap = label_smoothing, softcap
        self.logits = widen(F.linear(self.input, weight, bias))
        if softcap is not None:
            self.logits = (self.logits / softcap).tanh() * softcap

    def losses(self) -> Tensor:
        surprises = -self.logits.log_softmax(-1)
        losses = surprises.gather(-1, self.target)
        if self.smoothing:
            losses = (1 - self.smoothing) * losses + self.smoothing * surprises.mean(-1, True)
        return losses.where(self.kept, 0).squeeze(-1)

    def statistics(self) -> Tensor:
        """The largest logit, and the logarithm of the sum of exponentials once it is subtracted."""
        largest = self.logits.amax(-1, keepdim=True)
        pair = torch.cat([largest, (self.logits - largest).logsumexp(-1, keepdim=True)], -1)
        return pair.where(self.kept, 0)

    def grad_logits(self, grad: Tensor | float, statistics: Tensor) -> Tensor:
        """The gradient by the logits before their cap."""
        shares = (self.logits - statistics[..., :1] - statistics[..., 1:]).exp()
        words = self.weight.shape[0]
        is_target = torch.arange(words, device=self.target.device) == self.target
        wanted = is_target.to(self.logits.dtype) * (1 - self.smoothing) + self.smoothing / words
        grads = (shares - wanted).where(self.kept, 0) * grad
        return grads if self.softcap is None else grads * (1 - (self.logits / self.softcap) ** 2)

    def slope(self) -> Tensor:
        return self.grad_logits(1, self.statistics()) @ widen(self.weight)


def _reduce(losses: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def reference(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: str,
    ignore_index: int,
    *options: Any,
) -> Tensor:
    losses = _Softmax(input, weight, target, bias, ignore_index, *options).losses()
    return _reduce(losses, target, reduction, ignore_index)


def _body(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: str,
    ignore_index: int,
    *options: Any,
) -> Tensor:
    check(
        reduction in ("mean", "sum", "none"),
        lambda: f'reduction must be "mean", "sum" or "none", got "{reduction}"',
    )
    with_slope = input.requires_grad and torch.is_grad_enabled()
    losses = _forward(input, weight, target, bias, ignore_index, *options, with_slope)[0]
    return _reduce(losses, target, reduction, ignore_index)


def _forward_reference(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    softmax, with_slope = _Softmax(*args[:-1]), args[-1]
    slope = softmax.slope() if with_slope else softmax.logits[..., :0]
    return softmax.losses(), softmax.statistics().detach(), slope.detach()


def _backward_reference(grad: Tensor, statistics: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    softmax, frozen = _Softmax(*args[:-1]), args[-1]
    weight, bias = args[1], args[3]
    grads = softmax.grad_logits(grad[..., None].where(softmax.kept, 0), statistics)
    grads = flatten_tokens(grads).to(weight.dtype)
    return (
        weight[:0].clone() if frozen else grads.T @ flatten_tokens(softmax.input),
        weight.new_empty(0) if bias is None else grads.sum(0),
    )


def _gradients(needs: Sequence[bool], grad: Tensor, _: Tensor, __: Tensor, *saved: Any) -> Args:
    """Only the losses have a gradient. ``saved`` is the arguments, then the other two results."""
    *args, with_slope, statistics, slope = saved
    input, _, target, _, ignore_index = args[:5]
    grad_input = grad_weight = grad_bias = None
    backward: Function = _backward
    if torch.is_grad_enabled():  # The saved results have no derivatives of their own.
        softmax, backward = _Softmax(*args), _backward_reference
        statistics, slope = softmax.statistics(), softmax.slope()
    elif needs[0] and not with_slope:  # Under vmap, or exported for an input with no gradient.
        slope = _forward(*args, True)[2]
    if needs[0]:
        # The mean of no tokens sends an infinite gradient to each.
        grad_input = (slope * grad.masked_fill(target == ignore_index, 0)[..., None]).to(
            input.dtype
        )
    if needs[1] or needs[3]:
        grad_weight, grad_bias = backward(grad, statistics, *args, not needs[1])
    return grad_input, grad_weight, None, grad_bias


def _forward_fake(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    with_slope: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    check_float(input, "input")
    check_dtype(weight, "weight", input.dtype)
    check(
        weight.dim() == 2 and weight.shape[0] > 0,
        lambda: f"weight must have shape [words, hidden], with a word, got {list(weight.shape)}",
    )
    words, hidden = weight.shape
    check(
        input.dim() >= 1 and input.shape[-1] == hidden,
        lambda: f"input must have shape [..., {hidden}] to match weight, got {list(input.shape)}",
    )
    tokens = input.shape[:-1]
    check_dtype(target, "target", torch.int64)
    check_shape(target, "target", tokens)
    if bias is not None:
        check_dtype(bias, "bias", input.dtype)
        check_shape(bias, "bias", [words])
    check(
        0 <= label_smoothing <= 1,
        lambda: f"label_smoothing must be from 0 to 1, got {label_smoothing}",
    )
    if softcap is not None:
        limits = torch.finfo(torch.float32)
        check(
            limits.tiny <= softcap <= limits.max,
            lambda: f"softcap must be positive and finite, got {softcap}",
        )
    wide = torch.promote_types(input.dtype, torch.float32)
    return (
        input.new_empty(tokens, dtype=wide),
        input.new_empty((*tokens, 2), dtype=wide),
        input.new_empty((*tokens, hidden if with_slope else 0), dtype=wide),
    )


def _backward_fake(grad: Tensor, statistics: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    forward_args: Args = (*args[:-1], False)
    losses, expected, _ = _forward_fake(*forward_args)
    check_grad(grad, "grad", losses)
    check_grad(statistics, "statistics", expected)
    weight, bias, frozen = args[1], args[3], args[-1]
    words, hidden = weight.shape
    return (
        weight.new_empty(0 if frozen else words, hidden),
        weight.new_empty(0 if bias is None else words),
    )


def _product_flops(input: Tensor, weight: Tensor, *_: Any) -> int:
    """Ignored tokens count too, since a count must not depend on values."""
    return 2 * input.numel() * weight.shape[0]


def make_head(make: Maker, *tokens: int, words: int = 37, hidden: int = 48) -> Args:
    """An input, a weight and targets, of which every third is ignored."""
    target = make(*tokens, dtype=torch.int64) % words
    target.view(-1)[1::3] = -100
    return make(*tokens, hidden), make(words, hidden) * (2 / math.sqrt(hidden or 1)), target


def _samples(make: Maker) -> Iterator[Args]:
    yield *make_head(make, 2, make.size(2, 9)), None, "none"
    yield *make_head(make, make.size(3, 12)), make(37), "mean", -100, 0.1, 3.0
    x, weight, target = make_head(make, make.size(65, 80), words=make.size(3, 70))
    yield x, weight, target.where(target >= 0, 2), None, "sum", 2
    yield make_head(make)
    yield *make_head(make, 0), None, "sum"
    if make.long:
        yield *make_head(make, 450, words=300), make(300), "none", -100, 0.1, 3.0


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, weight, target = make_head(make, 3)
    yield "input", (x.int(), weight.int(), target)
    yield "input", (x[:, 1:], weight, target)
    yield "input", (make(), weight, target)
    yield "weight", (x, weight[0], target)
    yield "weight", (x, weight[:0], target)
    yield "weight", (x, weight.int(), target)
    yield "target", (x, weight, target[:2])
    yield "target", (x, weight, target.int())
    yield "bias", (x, weight, target, make(36))
    yield "bias", (x, weight, target, make(37, dtype=torch.int32))
    yield "reduction", (x, weight, target, None, "batchmean")
    for smoothing in (-0.1, 1.5, math.nan):
        yield "label_smoothing", (x, weight, target, None, "mean", -100, smoothing)
    for softcap in (0.0, -1.0, math.inf, math.nan):
        yield "softcap", (x, weight, target, None, "mean", -100, 0.0, softcap)


_OPERANDS = "Tensor input, Tensor weight, Tensor target, Tensor? bias"
_OPTIONS = "int ignore_index, float label_smoothing, float? softcap"
_AXES = "... _, _ _, ..., _"

_backward = define_op(
    f"pypto::_linear_cross_entropy_backward(Tensor grad, Tensor statistics, {_OPERANDS},"
    f" {_OPTIONS}, bool frozen) -> (Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("linear_cross_entropy_backward", "linear_cross_entropy_backward"),
    fake=_backward_fake,
    axes=f"..., ... _, {_AXES} -> _ _, _",
    flops=lambda grad, statistics, *args: (1 if args[-1] else 2) * _product_flops(*args),
)

_forward = define_op(
    f"pypto::_linear_cross_entropy({_OPERANDS}, {_OPTIONS}, bool with_slope)"
    " -> (Tensor, Tensor, Tensor)",
    reference=_forward_reference,
    npu=host_wrapper("linear_cross_entropy", "linear_cross_entropy"),
    fake=_forward_fake,
    backward=_gradients,
    save_results=(1, 2),
    axes=f"{_AXES} -> ..., ... _, ... _",
    flops=lambda *args: (2 if args[-1] else 1) * _product_flops(*args),
)

define_composite(
    f'pypto::linear_cross_entropy({_OPERANDS}=None, str reduction="mean", int ignore_index=-100,'
    " float label_smoothing=0., float? softcap=None) -> Tensor",
    body=_body,
    reference=reference,
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_AXES} -> ...",
    autocast=("input", "weight", "bias"),
    flops=_product_flops,
    workload=lambda make: make_head(make, TOKENS, words=8 * HIDDEN, hidden=HIDDEN),
)
