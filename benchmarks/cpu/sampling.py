"""Choosing a token from Qwen's vocabulary, alone and as part of `generate`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu import models
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require

SETTINGS: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
TOKENS = 32


def filters(top_k: int) -> dict[str, Run]:
    transformers = require("transformers")
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(0.7)])
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(0.95)]
    # A bf16 model's logits, so that some cuts fall between equal ones.
    steps = (3 * torch.randn(16, 1, 151_936)).bfloat16().float()
    return {
        OURS: lambda: [torch.ops.pypto.filter_logits(step, 0.7, top_k, 0.95) for step in steps],
        "transformers": lambda: [warpers(None, step) for step in steps],
    }


def generation() -> dict[str, Run]:
    model = models.build("Qwen3-0.6B", torch.bfloat16, None)
    pypto_ops.patch(model)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    generate = partial(model.generate, models.prompt()[:, :4], **lengths)
    return {OURS: partial(generate, do_sample=True, **SETTINGS), "greedy": generate}


def cases() -> Iterator[Case]:
    name = "filter_logits, 16 tokens of 151,936 words"
    yield Case(f"{name}, top-k 20, top-p 0.95", partial(filters, 20), {"transformers": None}, 7)
    yield Case(f"{name}, top-p 0.95", partial(filters, 0), {"transformers": None}, 7)
    yield Case("Qwen3-0.6B bf16 sampled, top-k 20, top-p 0.95", generation, {"greedy": 1 / 1.04}, 7)
