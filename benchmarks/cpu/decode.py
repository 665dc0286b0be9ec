"""The tokens after a 512-token prompt, through greedy `generate`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu import models
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops.patching.rules import OPS

NEW_TOKENS = 16
READ, PARTS, PATCHED = "reading the weights", "the single ops", "patched"


def continuation(model: Any, prompt: torch.Tensor, prefiller: Any = None) -> Run:
    """Decodes from the prompt's cache, which `prefiller` may make in the model's stead."""
    start = (prefiller or model).generate(prompt, max_new_tokens=1, return_dict_in_generate=True)
    cache = start.past_key_values

    def run() -> None:
        model.generate(start.sequences, past_key_values=cache, max_new_tokens=NEW_TOKENS)
        cache.crop(-NEW_TOKENS)

    return run


def patched(stock: Any, ops: list[str] | None = None) -> Any:
    model = models.twin(stock)
    pypto_ops.patch(model, ops, strict=True)
    return model


def whole() -> dict[str, Run]:
    stock, prompt = models.build("Qwen3-0.6B", torch.bfloat16, None), models.prompt()
    parts = [op for op in OPS if op not in ("growing_cache", "blocks")]
    # One long fp32 sum is the fastest reader that torch has.
    weights = torch.cat([w.detach().flatten() for w in stock.parameters()]).view(torch.float32)
    return {
        OURS: continuation(patched(stock), prompt),
        READ: lambda: [weights.sum() for _ in range(NEW_TOKENS)],
        PARTS: continuation(patched(stock, parts), prompt),
    }


def compiled(layers: int) -> dict[str, Run]:
    stock, prompt = models.build("Qwen3-0.6B", torch.bfloat16, layers), models.prompt()
    model, peer = models.twin(stock), patched(stock)
    model.forward = torch.compile(model.forward, backend="pypto")
    return {OURS: continuation(model, prompt, peer), PATCHED: continuation(peer, prompt)}


def cases() -> Iterator[Case]:
    title = f"Qwen3-0.6B bf16, {NEW_TOKENS} tokens"
    yield Case(f"Patched {title}", whole, {READ: 0.9, PARTS: None}, 5)
    yield Case(f'`backend="pypto"`, 4 layers of {title}', partial(compiled, 4), {PATCHED: 1}, 9)
