"""The cross-entropy of a linear layer's logits, which are never held all at once in fp32.

The kernels give a loss for each token, and ATen reduces those: tokens are independent, but a mean
over those that are not ignored cannot be summed across shards.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.ops.loss._softmax import Head, Softmax
from pypto_ops.ops.loss._token_losses import AXES, OPERANDS, product_flops, token_losses
from pypto_ops.ops.shared.common import check
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS


def _reduced(
    losses_of: Callable[[Head], Tensor],
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
) -> Tensor:
    check(
        reduction in ("mean", "sum", "none"),
        lambda: f'reduction must be "mean", "sum" or "none", got "{reduction}"',
    )
    losses = losses_of(Head(input, weight, target, bias, ignore_index, label_smoothing, softcap))
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def make_head(make: Maker, *tokens: int, vocab: int = 37, hidden: int = 48) -> Args:
    """An input, a weight and targets, of which every third is ignored."""
    target = make(*tokens, dtype=torch.int64) % vocab
    target.view(-1)[1::3] = -100
    return make(*tokens, hidden), make(vocab, hidden) * (2 / math.sqrt(hidden or 1)), target


def _samples(make: Maker) -> Iterator[Args]:
    yield *make_head(make, 2, make.size(2, 9)), None, "none"
    yield *make_head(make, make.size(3, 12)), make(37), "mean", -100, 0.1, 3.0
    x, weight, target = make_head(make, make.size(65, 80), vocab=make.size(3, 70))
    yield x, weight, target.where(target >= 0, 2), None, "sum", 2
    yield make_head(make)
    yield *make_head(make, 0), None, "sum"
    if make.long:
        yield *make_head(make, 450, vocab=300), make(300), "none", -100, 0.1, 3.0


def bad_heads(make: Maker) -> Iterator[tuple[str, Args]]:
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


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield from bad_heads(make)
    x, weight, target = make_head(make, 3)
    yield "reduction", (x, weight, target, None, "batchmean")
    for smoothing in (-0.1, 1.5, math.nan):
        yield "label_smoothing", (x, weight, target, None, "mean", -100, smoothing)
    for softcap in (0.0, -1.0, math.inf, math.nan):
        yield "softcap", (x, weight, target, None, "mean", -100, 0.0, softcap)


define_op(
    f'pypto::linear_cross_entropy({OPERANDS}=None, str reduction="mean", int ignore_index=-100,'
    " float label_smoothing=0., float? softcap=None) -> Tensor",
    decomposition=partial(_reduced, lambda head: token_losses(head)[0]),
    reference=partial(_reduced, lambda head: Softmax(head).losses()),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{AXES} -> ...",
    autocast=("input", "weight", "bias"),
    flops=product_flops,
    workload=lambda make: make_head(make, TOKENS, vocab=8 * HIDDEN, hidden=HIDDEN),
)
