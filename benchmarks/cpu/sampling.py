"""Filtering the logits of Qwen's vocabulary before a token is drawn."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require


def filters(top_k: int, spread: float) -> dict[str, Run]:
    transformers = require("transformers")
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(0.7)])
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(0.95)]
    # A bf16 model's logits, so that some cuts fall between equal ones.
    steps = (spread * torch.randn(16, 1, 151_936)).bfloat16().float()
    return {
        OURS: lambda: [torch.ops.pypto.filter_logits(step, 0.7, top_k, 0.95) for step in steps],
        "transformers": lambda: [warpers(None, step) for step in steps],
    }


def cases() -> Iterator[Case]:
    name = "filter_logits, 16 tokens, vocabulary 151,936"
    yield Case(f"{name}, top-k 20, top-p 0.95", partial(filters, 20, 3), {"transformers": 1}, 7)
    yield Case(f"{name}, top-p 0.95", partial(filters, 0, 3), {"transformers": 1}, 7)
    yield Case(f"{name}, top-p 0.95, flat logits", partial(filters, 0, 0.1), {"transformers": 1}, 7)
