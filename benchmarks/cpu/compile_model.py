"""`backend="pypto"` against plain Inductor, on an unpatched model."""

from collections.abc import Iterator
from functools import partial

import torch
from torch._inductor.utils import fresh_cache

from benchmarks.cpu.harness import OURS, Case, Run
from benchmarks.cpu.models import build, decoder, twin

NAME = "Qwen3-0.6B"
BACKENDS = {OURS: "pypto", "Inductor": "inductor"}


def decode() -> dict[str, Run]:
    stock = build(NAME, torch.bfloat16, None)
    return {
        label: decoder(torch.compile(twin(stock), backend=backend, dynamic=False), stock)
        for label, backend in BACKENDS.items()
    }


def compile_time() -> dict[str, Run]:
    stock = build(NAME, torch.bfloat16, 2)

    def first_call(backend: str) -> None:
        torch.compiler.reset()
        with fresh_cache():
            decoder(torch.compile(stock, backend=backend, dynamic=False), stock)()

    return {label: partial(first_call, backend) for label, backend in BACKENDS.items()}


def cases() -> Iterator[Case]:
    yield Case(f"Unpatched {NAME} bf16 decode", decode, {"Inductor": 1.3}, headline=True)
    name = "Compiling 2 layers of that step, empty cache"
    yield Case(name, compile_time, {"Inductor": 1 / 1.2}, rounds=1)
