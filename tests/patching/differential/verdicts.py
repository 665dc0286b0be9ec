"""Compares the twins of a draw, and the patched one's report with the ops that it ran."""

import math
import traceback
from typing import NamedTuple

import torch

from .calls import CALLS
from .draws import run
from .models import traits
from .scene import EDITS

# A value of these models is some hundreds of roundings from the exact one, at worst.
TOLERANCE = 2**9 * 2**-23
COARSE_TOLERANCE = 2**3 * 2**-8
# The size below which a tensor may be all rounding, as a gradient that is zero in theory is.
FLOOR = 1e-2
NUDGES = 6

# The rows of the report that account for an op, where its own name is not the only one.
ROWS = {
    "decoder_layers": {"blocks"},
    "causal_conv1d_update": {"causal_conv1d"},
    "linear": {"linear", "quantized_linear", "moe_route"},
}
# The ops that may do another's work.
COVERS = {
    "linear": {"linear_cross_entropy", "quantized_linear", "lora_linear"},
    "rms_norm": {"add_rms_norm", "qk_norm_rope", "gated_rms_norm", "mhc_pre"},
    "rope": {"qk_norm_rope"},
    "swiglu": {"moe_experts"},
    "geglu": {"moe_experts"},
    "blocks": {"decoder_layers"},
}


class Verdict(NamedTuple):
    faults: list
    # Why the draw says nothing, if so.
    void: str | None = None
    ran_ops: bool = False
    log: tuple = ()


def distance(ours, stock):
    """Return the largest difference, relative to stock's largest value."""
    if ours is None or stock is None or (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return math.inf
    if not (stock.is_floating_point() and stock.numel()):
        return 0.0 if torch.equal(ours, stock) else math.inf
    finite = stock.isfinite()
    if not torch.equal(finite, ours.isfinite()):
        return math.inf
    ours, stock = (x.double().where(finite, 0) for x in (ours, stock))
    return ((ours - stock).abs().max() / stock.abs().max().clamp(min=FLOOR)).item()


def gaps(ours, stock, tolerance=TOLERANCE):
    every = {name: distance(ours.get(name), stock.get(name)) for name in stock | ours}
    return {name: gap for name, gap in every.items() if gap > tolerance}


def _beyond_rounding(draw, ours, stock):
    """Some models magnify rounding. Moving each of stock's weights by an ulp shows by how much."""
    is_coarse = "coarse" in draw.tags()
    far = gaps(ours, stock, COARSE_TOLERANCE if is_coarse else TOLERANCE)
    if any(step.edit == "torchao_activations" for step in draw.steps):
        # The manual promises gradients through the rounding of inputs, where torchao has none.
        far = {name: gap for name, gap in far.items() if not name.startswith("gradient")}
    ulp, generator = 2**-8 if is_coarse else 2**-22, torch.Generator().manual_seed(0)

    def nudge(model):
        for weight in model.parameters():
            weight.data.mul_(1 + ulp * torch.randn(weight.shape, generator=generator).sign())

    for _ in range(NUDGES):
        if far:
            noise = gaps(run(draw, False, nudge).values, stock, 0)
            far = {name: gap for name, gap in far.items() if gap > 4 * noise.get(name, 0)}
    return far


def _out_of_reach(draw, stock):
    """Return the ops that this call gives no work. A growing cache is no op that a mode sees."""
    is_cache_stocks = not any("cache" in EDITS[step.edit].needs for step in draw.steps)
    edits = " ".join(step.edit for step in draw.steps)
    has_dropout = draw.model in ("bert", "gpt2") or "attention_dropout" in edits
    may_show_a_sum = "handwritten" in traits(draw.model) or "reloaded" in edits
    has_odd_weight = "weight_of_a_tensor_subclass" in edits or "weight_that_broadcasts" in edits
    reaches = {
        # These two leave some calls to stock code, and take the others of the same model.
        "attention": not (has_dropout and stock.is_training),
        "add_rms_norm": not (may_show_a_sum and stock.has_gradients),
        # Operands are checked at each call, and a model may have only one layer with this op.
        "qk_norm_rope": not has_odd_weight,
        "gated_rms_norm": not has_odd_weight,
        "growing_cache": False,
        "blocks": "cache" in CALLS[draw.call].tags and is_cache_stocks,
        "filter_logits": draw.call == "sampled",
        "linear_cross_entropy": draw.call in ("training", "checkpointing", "two_steps"),
    }
    return {op for op, is_reached in reaches.items() if not is_reached}


def _untrue(draw, ours, stock):
    """Yield what the report says wrongly."""
    if not draw.counts or "passing" in draw.tags() or draw.steps[-1].time == "midway":
        return
    ran = {op for op in ours.ops if not op.endswith("_backward")}
    patched = {entry.op for entry in ours.report.patched}
    for op in sorted(ran):
        if not patched & ROWS.get(op, {op}):
            yield f"{op} ran, but the report has no patched row for it"
    due = {entry.op for entry in ours.report.patched if entry.module in stock.reached}
    due -= {entry.op for entry in ours.report.skipped}
    for op in sorted(due - _out_of_reach(draw, stock)):
        if not ran & {op, *COVERS.get(op, ())}:
            yield f"the report has only patched rows for {op}, but it did not run"


def judge(draw):
    try:
        stock = run(draw, False)
    except Exception as error:
        return Verdict([], f"{type(error).__name__}: {error}")
    if any(x.isnan().any() for x in stock.values.values()):
        return Verdict([], "stock gives NaN")
    try:
        ours = run(draw, True)
    except Exception:
        return Verdict([f"only the patched twin raises:\n{traceback.format_exc()}"], log=stock.log)
    faults = list(_untrue(draw, ours, stock))
    if far := _beyond_rounding(draw, ours.values, stock.values):
        worst = ", ".join(f"{name} by {gap:.2g}" for name, gap in list(far.items())[:4])
        faults.append(f"{len(far)} of {len(stock.values)} values differ: {worst}")
    if ours.leftovers != stock.leftovers:
        faults.append(f"undoing the edits did not put back {ours.leftovers}")
    return Verdict(faults, None, bool(ours.ops), stock.log)


def account(draw, verdict):
    """Return what a person needs to understand a failing draw and to repeat it."""
    steps = ", ".join(f"{step.edit} ({step.time})" for step in draw.steps)
    return "\n  ".join(
        [
            f"DIFFERENTIAL_SEEDS={draw.seed}: {draw.model}, {draw.call}",
            f"ops={draw.ops}, fused_loss={draw.fused_loss}, patches_again={draw.patches_again}",
            f"edits: {steps}",
            f"their choices: {' '.join(verdict.log)}",
            *verdict.faults,
        ]
    )
