"""The runs that preflight traces. No length is a multiple of a tile, so partial tiles occur."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from pypto_ops._extras import require
from pypto_ops.preflight.model import BadModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROMPT = [301]
BATCH = list(range(7, 39, 2))
DOCUMENTS = [157, 1, 43, 100]
# Host wrappers choose a variant by the number of tokens, sequences or keys, so try more sizes.
OTHER_BATCHES = [[5], [3, 13], [21] * 33, [701], [1501], [3301], [8301]]
OTHER_DOCUMENTS = [[801, 77, 211]]
# The phases under which those sizes are reported.
OTHER_DECODING, OTHER_SIZES = "other sizes, decoding", "other sizes, many tokens"

# Called with the name of the phase that has just ended.
EndPhase = Callable[[str], None]


class Workload(NamedTuple):
    name: str
    run: Callable[[PreTrainedModel, EndPhase], None]
    # If so, it is skipped for a model that cannot run it even unpatched.
    is_optional: bool = False
    # The phases whose time is modelled, patched and stock.
    compared: Sequence[str] = ()


def workloads(sampling: dict[str, float], train: bool) -> list[Workload]:
    def generating(lengths: list[int], *phases: str) -> Workload:
        return Workload(
            f"generate, {_tokens(lengths)}", partial(_generate, lengths, sampling, phases)
        )

    def serving(lengths: list[int], sequences: str) -> Workload:
        """The first decoded token is not timed, since it also moves the KV cache to its buffer."""
        phases = f"prefill, {sequences}", OTHER_DECODING, f"decoding, {sequences}"
        return generating(lengths, *phases)._replace(compared=phases[::2])

    def training(
        lengths: list[int], phase: str, is_frozen: bool = False, has_logits: bool = False
    ) -> Workload:
        step = partial(_train, lengths, phase, is_frozen=is_frozen, has_logits=has_logits)
        return Workload(f"training, {_tokens(lengths)}", step)

    chosen = [
        serving(PROMPT, "1 sequence"),
        serving(BATCH, f"{len(BATCH)} sequences"),
        Workload("continuous batching", _generate_batch, is_optional=True),
    ]
    others = [generating(lengths, OTHER_SIZES, OTHER_DECODING) for lengths in OTHER_BATCHES]
    if train:
        for phase, has_logits in ("training", False), ("training, no fused loss", True):
            step = training(DOCUMENTS, phase, has_logits=has_logits)
            chosen.append(step._replace(compared=[phase]))
        others += [training(lengths, OTHER_SIZES) for lengths in OTHER_DOCUMENTS]
        others.append(training(DOCUMENTS, OTHER_SIZES, is_frozen=True))
    return chosen + [workload._replace(is_optional=True) for workload in others]


def _tokens(lengths: list[int]) -> str:
    return f"{sum(lengths)} tokens"


def _generate(
    lengths: list[int],
    sampling: dict[str, float],
    phases: Sequence[str],
    model: PreTrainedModel,
    end_phase: EndPhase,
) -> None:
    """Samples a token for each phase, from prompts that are padded on the left."""
    lengths = _within_reach(model, lengths, spare=len(phases))
    longest, names = max(lengths), iter(phases)
    mask = (torch.arange(longest, 0, -1) <= torch.tensor(lengths)[:, None]).long().to(model.device)

    def after_token(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        end_phase(next(names))
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    model.eval().generate(
        input_ids=mask.clone(),
        attention_mask=mask,
        max_new_tokens=len(phases),
        do_sample=True,
        use_cache=True,
        eos_token_id=None,
        pad_token_id=0,
        stopping_criteria=[after_token],
        **sampling,
    )


def _within_reach(model: PreTrainedModel, lengths: list[int], spare: int = 0) -> list[int]:
    most = getattr(model.config, "max_position_embeddings", None)
    return [min(length, most - spare) for length in lengths] if most else lengths


def _generate_batch(model: PreTrainedModel, end_phase: EndPhase) -> None:
    """A prefill and a decoded token for a batch, and then for one request with many pages."""
    transformers = require("transformers")
    settings = transformers.ContinuousBatchingConfig(
        num_blocks=32, max_batch_tokens=2048, auto_switch_to_flash=False
    )
    attention = model.config._attn_implementation
    for lengths, phase in (BATCH, "continuous batching"), ([1301], OTHER_SIZES):
        # Prompts with a common prefix would share pages.
        prompts = [[i] * n for i, n in enumerate(_within_reach(model, lengths, spare=2))]
        greedy = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
        try:
            results = model.eval().generate_batch(prompts, greedy, settings, progress_bar=False)
        finally:  # If transformers rejects the model, it leaves it set to paged attention.
            model.set_attn_implementation(attention)
        errors = [result.error for result in results.values() if result.error]
        if errors or len(results) < len(prompts):
            raise BadModel(errors[0] if errors else "generate_batch gave no result")
        end_phase(phase)


def _train(
    lengths: list[int], phase: str, model: PreTrainedModel, end: EndPhase, *,
    is_frozen: bool, has_logits: bool,
) -> None:  # fmt: skip
    """One step on a packed row. `is_frozen` computes no weight gradients, as under LoRA."""
    positions = torch.cat([torch.arange(n) for n in _within_reach(model, lengths)])[None]
    positions = positions.to(model.device)
    tokens = torch.ones_like(positions)
    frozen = [weight for weight in model.parameters() if is_frozen and weight.requires_grad]
    for weight in frozen:
        weight.requires_grad_(False)
    model.enable_input_require_grads()
    forward = partial(model.train(), input_ids=tokens, position_ids=positions, use_cache=False)
    labels = tokens.masked_fill(positions == 0, -100)
    if has_logits:
        torch.nn.functional.cross_entropy(forward().logits[0].float(), labels[0]).backward()
    else:
        forward(labels=labels).loss.backward()
    model.disable_input_require_grads()
    for weight in frozen:
        weight.requires_grad_(True)
    model.zero_grad()
    end(phase)
