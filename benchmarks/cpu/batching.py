"""Requests of mixed lengths through transformers' `generate_batch`, from prompts to last tokens."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.cpu import llama, models
from benchmarks.cpu.harness import Case, Run
from pypto_ops._extras import require

MODEL = "Qwen3-0.6B"
LENGTHS = (16, 32, 48, 64, 96, 128, 256, 384)
NEW_TOKENS = 24


def generate(model: Any, prompts: list[list[int]]) -> None:
    transformers = require("transformers")
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    # By default the cache takes most of the machine's memory, and zeroing it would be timed. The
    # scheduler keeps some blocks free, and with fewer than these a request would wait for the rest.
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=512)
    results = model.generate_batch(prompts, greedy, batching, progress_bar=False)
    # It logs a failure, and returns early.
    assert [len(each.generated_tokens) for each in results.values()] == [NEW_TOKENS] * len(prompts)


def requests() -> dict[str, Run]:
    prompts = [torch.randint(1000, (length,)).tolist() for length in LENGTHS]
    contenders = models.contenders(MODEL, torch.bfloat16, None)
    runs: dict[str, Run] = {
        name: partial(generate, model, prompts) for name, model in contenders.items()
    }
    if importlib.util.find_spec("llama_cpp"):
        for name, session in llama.sessions(MODEL, "F16", len(prompts)).items():
            runs[f"llama.cpp {name}"] = partial(session.generate_batch, prompts, NEW_TOKENS)
    return runs


def cases() -> Iterator[Case]:
    name = f"{MODEL} bf16, {len(LENGTHS)} requests, {NEW_TOKENS} new tokens each"
    targets = {"stock": 3.0}
    if importlib.util.find_spec("llama_cpp"):
        targets = {
            "|".join(f"llama.cpp {peer}" for peer in llama.peer_names("F16")): 1.75
        } | targets
    yield Case(name, requests, targets, rounds=3)
