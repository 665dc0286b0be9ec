"""Each token's loss on the NPU, and its gradient by the token's input.

The kernel tallies each block of words apart, and leaves the target out, as the CPU's does. ATen
merges the tallies, which are a few numbers for each token and block.
"""

import functools
import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops import Unsupported
from pypto_ops.kernels._attention import FLOOR
from pypto_ops.kernels._common import FP32, check_size, jit_options, part_of
from pypto_ops.kernels._copies import copy_rows
from pypto_ops.kernels._logits import SHORT_STEP, Kept, Sweep, checked_weight, column, matches, row
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.limits import TASK_OPERATIONS

# Terms of at most 1 are lifted by this before they are rounded to fp16, whose range is short.
FP16_LIFT = 2.0**15
TILE_OPERATIONS = 29
# Each step's sums wait for those of the step before. Short tasks spread them over more cores.
CHAINED_TILES = 2


@dataclass(frozen=True)
class _Tallies:
    """Each has a number for each block of words and each token."""

    top: pypto.Tensor
    total: pypto.Tensor
    target_logit: pypto.Tensor
    logit_sum: pypto.Tensor


class _Tokens:
    """A block of tokens, and the sums that it carries from one block of words to the next."""

    def __init__(
        self,
        sweep: Sweep,
        x: pypto.Tensor,
        target: pypto.Tensor,
        start: pypto.SymInt,
        valid: pypto.SymInt,
    ) -> None:
        self.sweep, self.x, self.target, self.start, self.valid = sweep, x, target, start, valid
        if sweep.adds_up:
            self.top, self.sums = sweep.carry(1, FLOOR), sweep.carry(sweep.width)
        if _has_even_sums(sweep):
            self.even_sums = sweep.carry(sweep.width)

    def take(
        self,
        weight: pypto.Tensor,
        table: pypto.Tensor,
        block: tuple[pypto.SymInt, ...],
        out: _Tallies,
    ) -> None:
        sweep, (step, first, count) = self.sweep, block
        words, x = sweep.words(weight, first, count), sweep.tokens(self.x, self.start, self.valid)
        bias = row(table, 1, first, count, sweep.passing) if sweep.has_bias else None
        logits, derivative = sweep.logits(x, words, bias)
        target = column(self.target, self.start, self.valid, sweep.held)
        is_target = matches(row(table, 0, first, count, sweep.passing), target, logits)
        corner = [step * self.x.shape[0] + self.start, 0]
        pypto.assemble(_sum(pypto.where(is_target, logits, 0.0)), corner, out.target_logit)
        if sweep.smooths:
            pypto.assemble(_sum(logits), corner, out.logit_sum)
        others = pypto.where(is_target, pypto.Element(FP32, -math.inf), logits)
        top = pypto.maximum(pypto.amax(others, -1, keepdim=True), FLOOR)
        terms = pypto.exp(others - top)
        pypto.assemble(top, corner, out.top)
        pypto.assemble(_sum(terms), corner, out.total)
        if sweep.adds_up:
            terms = terms if derivative is None else terms * derivative
            self._add(sweep.added_up(_lifted(sweep, terms), words), top)
        if _has_even_sums(sweep):
            more = sweep.added_up(derivative, words)
            self.even_sums[:] = more + sweep.carried(self.even_sums, self.valid)

    def _add(self, more: pypto.Tensor, its_top: pypto.Tensor) -> None:
        old_top, old = (self.sweep.carried(state, self.valid) for state in (self.top, self.sums))
        # These operations wait for the step before. If they joined the task that made `its_top`,
        # all of this step would wait. A false dependence on the second product keeps them apart.
        # `own_task` cannot: it would put that product in a vector task.
        its_top = its_top + part_of(more, 1, 0, 1) * 0.0
        top = pypto.maximum(its_top, old_top)
        sums = more * pypto.exp(its_top - top) + old * pypto.exp(old_top - top)
        self.top[:], self.sums[:] = top, sums


def _sum(values: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(values, -1, keepdim=True)


def _lifted(sweep: Sweep, terms: pypto.Tensor) -> pypto.Tensor:
    return terms * FP16_LIFT if sweep.dtype == pypto.DT_FP16 else terms


def _has_even_sums(sweep: Sweep) -> bool:
    """Smoothing adds up all of the weight's rows, and under a cap differently for each token."""
    return sweep.adds_up and sweep.smooths and sweep.softcap is not None


@functools.cache
def _kernel(sweep: Sweep) -> Kernel:
    dtype, hidden, dynamic = sweep.dtype, sweep.hidden, pypto.DYNAMIC
    carried = sweep.adds_up + _has_even_sums(sweep)
    written = 4 + sweep.smooths + carried  # The tokens' copy, the tallies and the sums.

    @pypto.frontend.jit(**jit_options(sweep.steps_in_flight(carried, written)))
    def linear_cross_entropy_kernel(
        x: pypto.Tensor([dynamic, hidden], dtype),
        x_copy: pypto.Tensor([dynamic, hidden], dtype),
        weight: pypto.Tensor([dynamic, hidden], dtype),
        target: pypto.Tensor([dynamic, 1], FP32),
        # The words' numbers, and their bias.
        table: pypto.Tensor([1 + sweep.has_bias, dynamic], FP32),
        top: pypto.Tensor([dynamic, 1], FP32),
        total: pypto.Tensor([dynamic, 1], FP32),
        target_logit: pypto.Tensor([dynamic, 1], FP32),
        logit_sum: pypto.Tensor([dynamic, 1], FP32),
        sums: pypto.Tensor([dynamic, hidden], FP32),
        even_sums: pypto.Tensor([dynamic, hidden], FP32),
    ):
        sweep.begin(TILE_OPERATIONS, CHAINED_TILES if sweep.adds_up else TASK_OPERATIONS)
        tallies = _Tallies(top, total, target_logit, logit_sum)
        copy_rows(x, x_copy, SHORT_STEP)
        for _, start, valid in sweep.blocks(x.shape[0], sweep.held, wait=True):
            tokens = _Tokens(sweep, x_copy, target, start, valid)
            for block in sweep.blocks(weight.shape[0], sweep.passing):
                tokens.take(weight, table, block, tallies)
            if sweep.adds_up:
                sweep.write(tokens.sums, start, valid, sums)
            if _has_even_sums(sweep):
                sweep.write(tokens.even_sums, start, valid, even_sums)

    return linear_cross_entropy_kernel


def _results(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None,
    smoothing: float,
    softcap: float | None,
    with_slope: bool,
) -> tuple[torch.Tensor, ...]:
    """For rows of tokens that all count."""
    options = bias is not None, smoothing > 0, softcap, with_slope
    sweep = Sweep.of(x, weight, *options, holds_words=False)
    (tokens, hidden), words = x.shape, len(weight)
    empty = functools.partial(x.new_empty, dtype=torch.float32)
    numbers = torch.arange(words, dtype=torch.float32, device=x.device)
    table = numbers[None] if bias is None else torch.stack([numbers, bias.float()])
    tallies = [empty(-(-words // sweep.passing), tokens) for _ in range(4)]
    check_size(*tallies)
    # PyPTO takes no empty tensor, so sums that are not wanted have one row.
    sums, even_sums = (
        empty(tokens if on else 1, hidden) for on in (with_slope, _has_even_sums(sweep))
    )
    columns = (tally.view(-1, 1) for tally in tallies)
    operands = x, sweep.room_for_tokens(x), weight, target.float()[:, None], table
    launch(_kernel(sweep), *operands, *columns, sums, even_sums)

    tops, totals, target_logits, logit_sums = tallies
    target_logit, others_top = target_logits.sum(0), tops.amax(0)
    top = others_top.maximum(target_logit)
    others, lag = (totals * (tops - top).exp()).sum(0), target_logit - top
    log_total = (others + lag.expm1()).log1p()
    losses = log_total - lag
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * (
            top - logit_sums.sum(0) / words + log_total
        )
    statistics = torch.stack([top, log_total], 1)
    if not with_slope:
        return losses, statistics, empty(tokens, 0)

    total = others + lag.exp()
    excess = smoothing - others / total
    if softcap is not None:
        excess *= 1 - (target_logit / softcap) ** 2
    lift = FP16_LIFT if x.dtype == torch.float16 else 1
    slope = sums.mul_(((others_top - top).exp() / (total * lift))[:, None])
    slope.addcmul_(weight.index_select(0, target).float(), excess[:, None])
    if _has_even_sums(sweep):
        slope.sub_(even_sums, alpha=smoothing / words)
    elif smoothing:
        # In the weight's dtype: asked for fp32, ATen may first convert all of the weight.
        slope.sub_(weight.mean(0), alpha=smoothing)
    return losses, statistics, slope


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    with_slope: bool,
    scale: float = 1.0,
    with_details: bool = False,
    keeps_logits: bool = False,
) -> tuple[torch.Tensor, ...]:
    if scale != 1 or with_details or keeps_logits:
        raise Unsupported("the kernel takes no scale, and gives no details")
    weight, kept = checked_weight(x, weight), Kept(target, len(weight), ignore_index)
    if not kept.count:
        rests = (), (2,), (x.shape[-1] if with_slope else 0,)
        return tuple(x.new_zeros((*target.shape, *rest), dtype=torch.float32) for rest in rests)
    results = _results(kept.select(x), weight, kept.target, bias, smoothing, softcap, with_slope)
    return tuple(map(kept.spread, results))
