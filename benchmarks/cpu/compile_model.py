"""`backend="pypto"` against plain Inductor, on an unpatched model."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch._inductor.utils import fresh_cache

from benchmarks.cpu.harness import OURS, Case, Run
from benchmarks.cpu.models import build, decoder, prompt, twin

NAME = "Qwen3-0.6B"
BACKENDS = {OURS: "pypto", "Inductor": "inductor"}


def decode() -> dict[str, Run]:
    stock = build(NAME, torch.bfloat16, None)
    return {
        label: decoder(torch.compile(twin(stock), backend=backend, dynamic=False), stock)
        for label, backend in BACKENDS.items()
    }


def on_a_prompt(train: bool) -> dict[str, Run]:
    stock, tokens = build(NAME, torch.bfloat16, 2).train(train), prompt()

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        if train:
            return stock(tokens, labels=tokens, use_cache=False).loss
        return stock(tokens, use_cache=False, logits_to_keep=1).logits

    def step(compiled: Callable[..., torch.Tensor]) -> None:
        with torch.set_grad_enabled(train):
            result = compiled(tokens)
        if train:
            result.backward()
            stock.zero_grad()

    return {
        label: partial(step, torch.compile(forward, backend=backend, dynamic=False))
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
    yield Case(f"Unpatched {NAME} bf16 decode", decode, {"Inductor": 1.3})
    for work, train in (("prefill", False), ("training step", True)):
        name = f"Unpatched {NAME} bf16 {work}, 2 layers"
        yield Case(name, partial(on_a_prompt, train), {"Inductor": 1}, 7)
    name = "Compiling 2 layers of that step, empty cache"
    yield Case(name, compile_time, {"Inductor": 1 / 1.2}, rounds=1)
