"""The tokens after a prompt, through greedy `generate`."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu import models
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require
from pypto_ops.patching.rules import OPS

NEW_TOKENS, SHORT_PROMPT = 16, 16
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
READ, PARTS, PATCHED = "reading the weights", "the single ops", "patched"


class Continuation:
    """Each call decodes the next tokens of one text. `prefiller` may take the prompt instead."""

    def __init__(self, model: Any, prompt: torch.Tensor, prefiller: Any = None) -> None:
        self.model = model
        # The text never ends, but `generate` looks for its end as usual.
        never = model.config.vocab_size
        self.options = {"eos_token_id": never, "pad_token_id": 0, "return_dict_in_generate": True}
        self.last = (prefiller or model).generate(prompt, max_new_tokens=1, **self.options)

    def __call__(self, count: int = NEW_TOKENS) -> None:
        text, cache = self.last.sequences, self.last.past_key_values
        self.last = self.model.generate(
            text,
            attention_mask=torch.ones_like(text),
            cache=cache,
            max_new_tokens=count,
            **self.options,
        )


def reader(tensors: Iterable[torch.Tensor], count: int = NEW_TOKENS) -> Run:
    """Reads as many bytes `count` times. One long fp32 sum is the fastest reader that torch has."""
    memory = torch.ones(sum(tensor.nbytes for tensor in tensors) // 4)
    return lambda: [memory.sum() for _ in range(count)]


def smol(size: str) -> Any:
    """SmolLM2 with its real weights."""
    return require("transformers").AutoModelForCausalLM.from_pretrained(
        SMOL.format(size), dtype=torch.bfloat16
    )


def patched(stock: Any, ops: list[str] | None = None) -> Any:
    model = models.twin(stock)
    pypto_ops.patch(model, ops, strict=True)
    return model


def whole(name: str) -> dict[str, Run]:
    stock, prompt = models.build(name, torch.bfloat16, None), models.prompt()
    parts = [op for op in OPS if op not in ("growing_cache", "blocks")]
    return {
        OURS: Continuation(patched(stock), prompt),
        READ: reader(stock.parameters()),
        PARTS: Continuation(patched(stock, parts), prompt),
    }


def small(size: str) -> dict[str, Run]:
    stock, prompt = smol(size), models.prompt()[:, :SHORT_PROMPT]
    return {OURS: Continuation(patched(stock), prompt), READ: reader(stock.parameters())}


def compiled(layers: int) -> dict[str, Run]:
    stock, prompt = models.build("Qwen3-0.6B", torch.bfloat16, layers), models.prompt()
    model, peer = models.twin(stock), patched(stock)
    model.forward = torch.compile(model.forward, backend="pypto")
    return {OURS: Continuation(model, prompt, peer), PATCHED: Continuation(peer, prompt)}


def cases() -> Iterator[Case]:
    title = f"Qwen3-0.6B bf16, {NEW_TOKENS} tokens"
    for name in ("Qwen3-0.6B", models.GEMMA):
        targets = {READ: 0.8, PARTS: None}
        yield Case(f"Patched {name} bf16, {NEW_TOKENS} tokens", partial(whole, name), targets, 9)
    for size in ("135M", "360M"):
        name = f"Patched SmolLM2-{size} bf16, {NEW_TOKENS} tokens after {SHORT_PROMPT}"
        yield Case(name, partial(small, size), {READ: 0.75}, 9)
    yield Case(f'`backend="pypto"`, 4 layers of {title}', partial(compiled, 4), {PATCHED: 1}, 9)
