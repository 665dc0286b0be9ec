"""masked_fill and axpy."""

from collections.abc import Iterator
from functools import partial

import torch

import pypto_ops  # noqa: F401
from benchmarks.cpu.harness import OURS, Case, Run, inductor

ops = torch.ops.pypto
PEER = "eager|Inductor"


def fill(mask_kind: str, dtype: torch.dtype = torch.float32, batch: int = 16) -> dict[str, Run]:
    x = torch.randn(1024, 1024).to(dtype).repeat(batch, 1, 1)
    mask = {
        "random": lambda: torch.randint(2, x.shape, dtype=torch.bool),
        "causal": lambda: torch.ones(1024, 1024, dtype=torch.bool).triu(1),
        "columns": lambda: torch.rand(batch, 1, 1024) < 0.5,
        "rows": lambda: torch.rand(batch, 1024, 1) < 0.5,
    }[mask_kind]()
    return {
        OURS: lambda: ops.masked_fill_(x, mask, -1.0),
        "eager": lambda: x.masked_fill_(mask, -1.0),
        "Inductor": inductor(lambda x, mask: x.masked_fill_(mask, -1.0), x, mask),
        "`mul_(1)`": lambda: x.mul_(1),
    }


def fill_gt() -> dict[str, Run]:
    x = torch.randn(16, 1024, 1024)

    def plain(x: torch.Tensor) -> torch.Tensor:
        return x.masked_fill_(x > 0, 1.0)  # The same half stays above the threshold.

    return {
        OURS: lambda: ops.masked_fill_gt_(x, 0, 1.0),
        "eager": partial(plain, x),
        "Inductor": inductor(plain, x),
    }


def axpy(dtype: torch.dtype, mebi: int = 16) -> dict[str, Run]:
    y, x = (torch.randn(2**20).to(dtype).repeat(mebi) for _ in range(2))
    return {
        OURS: lambda: ops.axpy_(y, x, 0.5),
        "eager": lambda: y.add_(x, alpha=0.5),
        "Inductor": inductor(lambda y, x: y.add_(x, alpha=0.5), y, x),
    }


def small_call() -> dict[str, Run]:
    x, mask = torch.randn(4, 4), torch.rand(4, 4) < 0.5
    return {
        OURS: lambda: torch.ops.pypto.masked_fill_(x, mask, 1.0),
        "`torch.ops.aten`": lambda: torch.ops.aten.masked_fill_(x, mask, 1.0),
    }


def cases() -> Iterator[Case]:
    name, bf16 = "`masked_fill_` fp32 [16, 1024, 1024]", torch.bfloat16
    yield Case(f"{name}, random mask", partial(fill, "random"), {PEER: 8})
    yield Case(f"{name}, causal mask", partial(fill, "causal"), {PEER: 2, "`mul_(1)`": 1 / 1.3})
    yield Case(f"{name}, mask [16, 1, 1024]", partial(fill, "columns"), {PEER: None})
    yield Case(f"{name}, mask [16, 1024, 1]", partial(fill, "rows"), {PEER: None})
    for kind in ("random", "causal"):
        yield Case(
            f"{name.replace('fp32', 'bf16')}, {kind} mask", partial(fill, kind, bf16), {PEER: None}
        )
        yield Case(
            f"{name.replace('16,', '160,')}, {kind} mask",
            partial(fill, kind, batch=160),
            {PEER: None},
            rounds=4,
        )
    yield Case("`masked_fill_gt_` fp32 [16, 1024, 1024]", fill_gt, {PEER: None})
    yield Case("`axpy_` fp32, 16M elements", partial(axpy, torch.float32), {"eager": 1})
    yield Case("`axpy_` bf16, 16M elements", partial(axpy, bf16), {"eager": 1})
    yield Case("`axpy_` fp32, 160M elements", partial(axpy, torch.float32, 160), rounds=5)
    yield Case("`masked_fill_` [4, 4], no grad", small_call, {"`torch.ops.aten`": 1 / 1.6})
