"""Each token's log-probability under a linear layer's logits, as preference and RL losses want."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.ops.loss._softmax import ENTROPY, IS_ARGMAX, MEAN_LOGIT, Head, Softmax
from pypto_ops.ops.loss._token_losses import AXES, OPERANDS, product_flops, token_losses
from pypto_ops.ops.loss.linear_cross_entropy import bad_heads, make_head
from pypto_ops.ops.shared.common import check_factor
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS


def _plain_losses(head: Head, scale: float, with_details: bool) -> tuple[Tensor, ...]:
    softmax = Softmax(head, scale)
    return softmax.losses(), softmax.statistics(with_details)


def _results(
    losses_of: Callable[[Head, float, bool], tuple[Tensor, ...]],
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    temperature: float,
    scale: float,
    softcap: float | None,
    details: bool,
) -> tuple[Tensor, ...]:
    check_factor(temperature, "temperature")
    check_factor(scale, "scale")
    check_factor(scale / temperature, "scale / temperature")
    if softcap is not None:
        check_factor(softcap, "softcap")
        # To divide capped logits is to cap divided ones, at a limit that is divided too.
        check_factor(softcap := softcap / temperature, "softcap / temperature")
    head = Head(input, weight, target, bias, ignore_index, 0.0, softcap)
    losses, statistics = losses_of(head, scale / temperature, details)
    if details:
        entropy, mean_logit = (statistics[..., i].clone() for i in (ENTROPY, MEAN_LOGIT))
        return 0 - losses, entropy, statistics[..., IS_ARGMAX] != 0, mean_logit
    entropy, is_argmax, mean_logit = (losses.new_zeros((*losses.shape, 0)) for _ in range(3))
    return 0 - losses, entropy, is_argmax.bool(), mean_logit


def _samples(make: Maker) -> Iterator[Args]:
    yield *make_head(make, 2, make.size(2, 9)), None, -100, 0.7, 1.0, None, True
    yield *make_head(make, make.size(3, 12)), make(37), -100, 1.3, 2.0, 3.0, True
    yield make_head(make, make.size(65, 80), vocab=make.size(3, 70))
    yield *make_head(make), None, -100, 0.7, 1.0, None, True
    yield *make_head(make, 0), None, -100, 0.7, 1.0, None, True


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield from bad_heads(make)
    head = *make_head(make, 3), None, -100
    for bad in (0.0, -1.0, math.inf, math.nan):
        yield "temperature", (*head, bad)
        yield "scale", (*head, 1.0, bad)
        yield "softcap", (*head, 1.0, 1.0, bad)
    yield "temperature", (*head, 1e-30, 1e30)


def _workload(make: Maker) -> Args:
    head = make_head(make, TOKENS, vocab=8 * HIDDEN, hidden=HIDDEN)
    return *head, None, -100, 0.7, 1.0, None, True


define_op(
    f"pypto::linear_log_probs({OPERANDS}=None, int ignore_index=-100, float temperature=1.,"
    " float scale=1., float? softcap=None, bool details=False)"
    " -> (Tensor log_probs, Tensor entropy, Tensor is_argmax, Tensor mean_logit)",
    decomposition=partial(_results, token_losses),
    reference=partial(_results, _plain_losses),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{AXES} -> ..., ..., ..., ...",
    autocast=("input", "weight", "bias"),
    flops=product_flops,
    workload=_workload,
)
