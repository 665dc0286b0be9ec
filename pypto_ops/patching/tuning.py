"""`tune`: keeps the ops that make a model faster on the user's own device and inputs."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from torch import nn

from pypto_ops.patching import state
from pypto_ops.patching.engine import check_model, options_of, patch
from pypto_ops.patching.quantized.stacks import is_quantised
from pypto_ops.patching.report import Report
from pypto_ops.patching.rules import OPS
from pypto_ops.patching.transformers.loss import loss

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ROUNDS = 5


def _run(model: PreTrainedModel, inputs: dict[str, object]) -> None:
    if "max_new_tokens" in inputs:
        model.generate(**inputs)
    elif model.training and "labels" in inputs:
        # Unlike backward(), this leaves the parameters' .grad alone.
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with torch.enable_grad():
            torch.autograd.grad(model(**inputs)["loss"], weights, allow_unused=True)
    else:
        with torch.no_grad():
            model(**inputs)


def _timer(
    model: nn.Module, inputs: dict[str, object], fused_loss: bool
) -> Callable[[list[str]], float]:
    """Return a function that patches `model` with some ops and times one run."""
    device = next(model.parameters()).device
    backend = torch.get_device_module(device)
    generators = [] if device.type == "cpu" else [device]

    def seconds(ops: list[str]) -> float:
        patch(model, ops, fused_loss=fused_loss)
        # Every run starts from the same cache and random state, and the caller keeps both.
        fresh = {k: v if torch.is_tensor(v) else copy.deepcopy(v) for k, v in inputs.items()}
        with torch.random.fork_rng(generators, device_type=device.type):
            backend.synchronize(device)
            start = perf_counter()
            _run(model, fresh)
            backend.synchronize(device)
            return perf_counter() - start

    return seconds


def _speed_up(seconds: Callable[[list[str]], float], before: list[str], after: list[str]) -> float:
    # The first run compiles kernels. Alternating the rest cancels a drift in the machine's speed.
    seconds(after)
    return statistics.median(seconds(before) / seconds(after) for _ in range(_ROUNDS))


def _worth_trying(model: nn.Module, candidates: Report, inputs: dict[str, object]) -> set[str]:
    """Return the ops that a run on `inputs` would use."""
    usable = {entry.op for entry in candidates.patched}
    if not inputs.keys() & {"max_new_tokens", "cache", "past_key_values"}:
        usable -= {"growing_cache", "blocks", "latent_attention"}  # They need a filled KV cache.
    samples = getattr(getattr(model, "generation_config", None), "do_sample", False)
    if not ("max_new_tokens" in inputs and inputs.get("do_sample", samples)):
        usable -= {"filter_logits"}
    return usable


def tune(model: nn.Module, /, **inputs: object) -> Report:
    """Patch `model` with only those ops that make it faster on `inputs`, and report on each.

    It times `model(**inputs)`; with a backward pass if the model is training and `inputs` has
    `labels`; or `model.generate(**inputs)` if `inputs` has `max_new_tokens`. A fused loss stays.
    """
    check_model(model)
    if not inputs:
        raise ValueError("tune needs the inputs to time, such as tune(model, input_ids=tokens)")
    earlier, options = state.snapshot(model), options_of(model)
    fused_loss = options is not None and loss.OP in options.ops
    reasons = {}
    try:
        candidates = patch(model, "all")
        if not candidates.patched:
            return patch(model, "all", fused_loss=fused_loss)
        seconds = _timer(model, inputs, fused_loss)
        usable = _worth_trying(model, candidates, inputs)
        # A run without these would dequantise the weights, permanently for compressed-tensors.
        kept = ["quantized_linear", *["moe_experts"] * any(map(is_quantised, model.modules()))]
        kept = [op for op in kept if op in usable]
        for op in (op for op in OPS if op in usable and op not in kept):
            ratio = _speed_up(seconds, kept, [*kept, op])
            if ratio > 1:
                kept.append(op)
            else:
                reasons[op] = f"it did not make the model faster (speed-up {ratio:.2f}x)"
    except BaseException:
        state.put_back(model, earlier)
        raise
    dropped = [e._replace(reason=reasons[e.op]) for e in candidates.patched if e.op in reasons]
    result = patch(model, kept, fused_loss=fused_loss)
    dropped += [entry for entry in result.skipped if entry.op == loss.OP]
    return Report(result.patched, (*candidates.skipped, *dropped))
