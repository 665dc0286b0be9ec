"""Each token's loss on the NPU, and its gradient with respect to the token's input.

The kernel computes softmax statistics (*tallies*) for each token and each block of the vocabulary,
leaving the target out as the CPU kernel does. ATen merges the blocks' tallies.
"""

import functools
import math

import pypto
import torch

from pypto_ops.kernels.attention._attention import FLOOR
from pypto_ops.kernels.loss._logits import Block, Counted, Sweep, checked, distances, finite
from pypto_ops.kernels.shared.common import FP32, cast_to, check_size, jit_options, part_of
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.ops.loss._softmax import LEAST_LOG, Head

# Terms of at most 1 are scaled by this before they are rounded to fp16, to avoid underflow.
FP16_LIFT = 2.0**15
TILE_OPERATIONS = 29
# Each step's sums wait for those of the step before. Short tasks spread them over more cores.
CHAINED_TILES = 2
# Kept logits go back to their tokens' rows in place, through a copy of about this many.
SPREAD_LOGITS = 1 << 25

_TOKEN_NAMES = ("target",)


def _tally_names(sweep: Sweep) -> tuple[str, ...]:
    """`top`, `total` and `moment` are of the entries other than the target."""
    sums = ["logit_sum"] * (sweep.smooths or sweep.has_details)
    return "top", "total", "target_logit", *sums, *["moment", "earlier_top"] * sweep.has_details


class _Tokens:
    """A block of tokens, and the sums that it carries from one vocabulary block to the next."""

    def __init__(self, sweep: Sweep, block: Block) -> None:
        self.sweep, self.block, self.valid = sweep, block, block.valid
        if sweep.adds_up:
            self.top, self.sums = sweep.carry(1, FLOOR), sweep.carry(sweep.width)
        if _has_even_sums(sweep):
            self.even_sums = sweep.carry(sweep.width)

    def take(self, vocab: Block, tallies: pypto.Tensor, kept: pypto.Tensor | None) -> None:
        sweep, tokens, names = self.sweep, self.block, _tally_names(self.sweep)

        def tally(name: str, values: pypto.Tensor) -> None:
            row = vocab.number * len(names) + names.index(name)
            first = row * tokens.operand.matrix.shape[0] + tokens.start
            pypto.assemble(values, [first, 0], tallies)

        weight, never = sweep.rows(vocab), pypto.Element(FP32, -math.inf)
        logits, derivative = sweep.logits(sweep.rows(tokens), weight, vocab)
        past_target = distances(vocab["number"], tokens["target"], logits)
        is_target = pypto.eq(past_target, 0.0)
        tally("target_logit", _sum(pypto.where(is_target, logits, 0.0)))
        if "logit_sum" in names:
            tally("logit_sum", _sum(logits))
        if sweep.has_details:
            tally("earlier_top", _top(pypto.where(pypto.ge(past_target, 0.0), never, logits)))
        others = pypto.where(is_target, never, logits)
        top = pypto.maximum(_top(others), FLOOR)
        lags = others - top
        terms = pypto.exp(lags)
        tally("top", top)
        tally("total", _sum(terms))
        if sweep.has_details:
            tally("moment", _sum(terms * finite(lags)))
        if derivative is not None and (sweep.adds_up or kept is not None):
            terms = terms * derivative
        if kept is not None:
            corner = [tokens.start, sweep.hidden * sweep.adds_up + vocab.start]
            pypto.assemble(cast_to(terms, sweep.dtype), corner, kept)
        if sweep.adds_up:
            self._add(sweep.added_up(_lifted(sweep, terms), weight), top)
        if _has_even_sums(sweep):
            more = sweep.added_up(derivative, weight)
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


def _top(values: pypto.Tensor) -> pypto.Tensor:
    return pypto.amax(values, -1, keepdim=True)


def _lifted(sweep: Sweep, terms: pypto.Tensor) -> pypto.Tensor:
    return terms * FP16_LIFT if sweep.dtype == pypto.DT_FP16 else terms


def _has_even_sums(sweep: Sweep) -> bool:
    """Smoothing adds up all of the weight's rows, and under a cap differently for each token."""
    return sweep.adds_up and sweep.smooths and sweep.softcap is not None


@functools.cache
def _kernel(sweep: Sweep, keeps_logits: bool) -> Kernel:
    dtype, hidden, dynamic = sweep.dtype, sweep.hidden, pypto.DYNAMIC
    carried = sweep.adds_up + _has_even_sums(sweep)
    written = len(_tally_names(sweep)) + keeps_logits + carried

    @pypto.frontend.jit(**jit_options(sweep.steps_in_flight(carried, written)))
    def linear_cross_entropy_kernel(
        x: pypto.Tensor([dynamic, hidden], dtype),
        by_token: pypto.Tensor([dynamic, 1], FP32),
        count: pypto.Tensor([1], pypto.DT_INT32),
        weight: pypto.Tensor([dynamic, hidden], dtype),
        by_vocab: pypto.Tensor([len(sweep.vocab_names), dynamic], FP32),
        # For each vocabulary block, each of `_tally_names`, and each token.
        tallies: pypto.Tensor([dynamic, 1], FP32),
        sums: pypto.Tensor([dynamic, hidden], FP32),
        even_sums: pypto.Tensor([dynamic, hidden], FP32),
        kept: pypto.Tensor([dynamic, dynamic], dtype),
    ):
        most_tiles = CHAINED_TILES if sweep.adds_up else TASK_OPERATIONS
        sweep.begin(TILE_OPERATIONS + 2 * keeps_logits, most_tiles)
        held, passing = sweep.held_and_passing(_TOKEN_NAMES, x, by_token, count, weight, by_vocab)
        for block in sweep.blocks(held, True):
            tokens = _Tokens(sweep, block)
            for vocab in sweep.blocks(passing, False):
                tokens.take(vocab, tallies, kept if keeps_logits else None)
            if sweep.adds_up:
                sweep.write(tokens.sums, block, sums)
            if _has_even_sums(sweep):
                sweep.write(tokens.even_sums, block, even_sums)

    return linear_cross_entropy_kernel


class _Merged:
    """Each token's softmax, from its tallies. It is all NaN for a target out of range."""

    def __init__(self, sweep: Sweep, head: Head, counted: Counted, tallies: torch.Tensor) -> None:
        self.sweep, self.head, self.vocab = sweep, head, len(head.weight)
        tallies = tallies.index_select(2, counted.places)
        # By name: the blocks' own tallies, their sum and their greatest.
        self.own, self.sums, self.tops = (
            dict(zip(_tally_names(sweep), each.unbind(-2), strict=True))
            for each in (tallies, tallies.sum(0), tallies.amax(0))
        )
        self.index = counted.target.clamp(0, self.vocab - 1)
        self.logit = self.sums["target_logit"].masked_fill_(self.index != counted.target, math.nan)
        self.top = self.tops["top"].maximum(self.logit)
        self.lags, self.lag = self.own["top"] - self.top, self.logit - self.top
        self.terms = self.lags.exp()
        self.others = (self.own["total"] * self.terms).sum(0)
        self.log_total = (self.others + self.lag.expm1()).log1p()

    @functools.cached_property
    def total(self) -> torch.Tensor:
        return self.log_total.exp()

    def losses(self) -> torch.Tensor:
        losses, smoothing = self.log_total - self.lag, self.head.label_smoothing
        if not smoothing:
            return losses
        even = self.top.sub(self.sums["logit_sum"], alpha=1 / self.vocab) + self.log_total
        return losses.mul_(1 - smoothing).add_(even, alpha=smoothing)

    def statistics(self) -> torch.Tensor:
        columns = [self.top, self.log_total]
        if self.sweep.has_details:
            lags, lag = self.lags.clamp(min=LEAST_LOG), self.lag.clamp(min=LEAST_LOG)
            moments = self.own["moment"].addcmul(self.own["total"], lags)
            moment = moments.mul_(self.terms).sum(0).addcmul_(lag, lag.exp())
            is_argmax = (self.lag == 0) & (self.logit > self.tops["earlier_top"])
            entropy = self.log_total.addcdiv(moment, self.total, value=-1)
            columns += [entropy, self.sums["logit_sum"] / self.vocab, is_argmax.float()]
        return torch.stack(columns, 1)

    def factors(self, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss's gradient with respect to a logit equal to `top`, and to the target's logit."""
        unit = self.total.reciprocal() if scale == 1 else scale / self.total
        excess = torch.rsub(self.others * unit, scale * self.head.label_smoothing)
        if self.head.softcap is not None:
            excess *= 1 - (self.logit / self.head.softcap) ** 2
        return unit, excess


def _spread_logits(
    kept: torch.Tensor, places: torch.Tensor, factors: torch.Tensor, step: int
) -> None:
    """Gives each token its own row of terms, times its factor for each vocabulary block."""
    kept[-1].zero_()
    (tokens, blocks), at_once = factors.shape, max(SPREAD_LOGITS // (len(kept) * step), 1)
    short = kept.shape[1] - (blocks - 1) * step
    parts = [(kept[:, None, :short], factors[:, :1])]
    if blocks > 1:
        whole = kept[:, short:].unflatten(1, (blocks - 1, step))
        parts += zip(whole.split(at_once, 1), factors[:, 1:].split(at_once, 1), strict=True)
    for terms, own in parts:
        torch.mul(terms.index_select(0, places), own[..., None], out=terms[:tokens])


def linear_cross_entropy(
    input: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, bias: torch.Tensor | None,
    ignore_index: int, label_smoothing: float, softcap: float | None, with_slope: bool,
    scale: float, with_details: bool, keeps_logits: bool,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    head, x = checked(head), head.input
    sweep = Sweep.of(head, scale, holds_vocab=False, adds_up=with_slope, has_details=with_details)
    (vocab, hidden), counted = head.weight.shape, Counted(head)
    empty = functools.partial(x.new_empty, dtype=torch.float32)
    tallies = empty(-(-vocab // sweep.passing), len(_tally_names(sweep)), counted.room)
    # PyPTO takes no empty tensor, so a result that is not wanted has one row.
    sums, even_sums = (
        empty(counted.room if on else 1, hidden) for on in (with_slope, _has_even_sums(sweep))
    )
    width = hidden * with_slope
    kept = x.new_empty((counted.room, width + vocab) if keeps_logits else (1, 1))
    check_size(tallies, kept)
    operands = sweep.operands(head, scale, counted, {"target": counted.target.float()})
    launch(_kernel(sweep, keeps_logits), *operands, tallies.view(-1, 1), sums, even_sums, kept)

    merged = _Merged(sweep, head, counted, tallies)
    results = counted.result(merged.losses()), counted.result(merged.statistics())
    slope = empty(*counted.shape, 0)
    if with_slope or keeps_logits:
        unit, excess = merged.factors(scale)
    if with_slope:
        factor = (merged.tops["top"] - merged.top).exp_().mul_(unit)
        if x.dtype == torch.float16:
            factor /= FP16_LIFT
        slope = sums.index_select(0, counted.places).mul_(factor[:, None])
        slope.addcmul_(head.weight.index_select(0, merged.index), excess[:, None])
        even = scale * head.label_smoothing
        if _has_even_sums(sweep):
            slope.sub_(even_sums.index_select(0, counted.places), alpha=even / vocab)
        elif even:
            # In the weight's dtype: asked for fp32, ATen may first convert all of the weight.
            slope.sub_(head.weight.mean(0), alpha=even)
        slope = counted.result(slope)
    if not keeps_logits:
        return *results, slope

    factors = (merged.terms * unit).masked_fill_(counted.ignored, 0).T
    _spread_logits(kept[:, width:], counted.places, factors, sweep.passing)
    excess = excess.masked_fill_(counted.ignored, 0).to(x.dtype)
    kept[:-1, width:].scatter_(1, merged.index[:, None], excess[:, None])
    if with_slope:
        kept[:-1, :width] = counted.flat(slope)
    return *results, kept[:-1].view(*counted.shape, width + vocab)
