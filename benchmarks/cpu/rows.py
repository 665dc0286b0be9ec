"""The norms, RoPE and SwiGLU at Qwen3-0.6B's shapes, against the formulas in transformers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

import pypto_ops  # noqa: F401
from benchmarks.cpu.harness import OURS, Case, Run, inductor

ops = torch.ops.pypto
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (rms_norm(x, weight) * silu(gate.float())).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    return rope(rms_norm(q, q_weight), cos, sin), rope(rms_norm(k, k_weight), cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return gelu(gate) * up


def shapes(tokens: int) -> dict[Callable[..., Any], list[tuple[int, ...]]]:
    hidden, inner, values = (tokens, 1024), (tokens, 3072), (tokens, 16, 128)
    keys, table = (tokens, 8, 128), (tokens, 1, 128)
    return {
        rms_norm: [hidden, (1024,)],
        add_rms_norm: [hidden, hidden, (1024,)],
        gated_rms_norm: [values, values, (128,)],
        rope: [values, table, table],
        qk_norm_rope: [values, keys, (128,), (128,), table, table],
        swiglu: [inner, inner],
        geglu: [inner, inner],
    }


def setup(formula: Callable[..., Any], tokens: int, dtype: torch.dtype) -> dict[str, Run]:
    args = [torch.randn(shape, dtype=dtype) for shape in shapes(tokens)[formula]]
    return {
        OURS: partial(getattr(ops, formula.__name__), *args),
        "eager": partial(formula, *args),
        "Inductor": inductor(formula, *args),
    }


def cases() -> Iterator[Case]:
    for formula, (first, *_) in shapes(1).items():
        for label, dtype in DTYPES.items():
            for tokens in (1, 512):
                yield Case(
                    f"`{formula.__name__}` {label} {[tokens, *first[1:]]}",
                    partial(setup, formula, tokens, dtype),
                    {"eager": 2, "Inductor": 1},
                )
