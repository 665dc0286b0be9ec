"""`backend="pypto"` against plain Inductor, on plain PyTorch.

"forced" applies the row's rewrite where pypto_ops/compile/policy.py has it off, so a ratio
below 1 there is time that the policy gives away.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cpu.harness import OURS, Case, Run, inductor
from pypto_ops.ops import sinkhorn

NO_SLOWER = {"Inductor": 1 / 1.05}
BF16 = torch.bfloat16


def contenders(
    function: Callable[..., object], *args: Tensor, forced: list[str] | None = None
) -> dict[str, Run]:
    def backend(rewrites: list[str] | None) -> Run:
        options: dict[str, Any] = {"rewrites": rewrites}
        compiled = torch.compile(
            function, backend="pypto", dynamic=False, fullgraph=True, options=options
        )
        return lambda: compiled(*args)

    runs = {OURS: backend(None), "Inductor": inductor(function, *args)}
    return runs | {"forced": backend(forced)} if forced else runs


def sinkhorn_loop(count: int, n: int, rounds: int, forced: bool = False) -> dict[str, Run]:
    return contenders(
        lambda x: sinkhorn.reference(x, rounds, 1e-6),
        torch.randn(count, n, n),
        forced=["sinkhorn"] if forced else None,
    )


def linear(rows: int, size: int, dtype: torch.dtype, forced: bool = False) -> dict[str, Run]:
    x, weight = torch.randn(rows, size, dtype=dtype), torch.randn(3 * size, size, dtype=dtype)
    return contenders(lambda x, w: F.linear(x, w), x, weight, forced=["linear"] if forced else None)


def attention(queries: int, dtype: torch.dtype, forced: bool = False) -> dict[str, Run]:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    query = torch.randn(1, 16, queries, 128, dtype=dtype)
    key, value = (torch.randn(1, 8, 512, 128, dtype=dtype) for _ in range(2))
    return contenders(attend, query, key, value, forced=["attention"] if forced else None)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat((-x[..., 64:], x[..., :64]), -1) * sin


def rowwise(
    function: Callable[..., object], tokens: int, forced: list[str] | None = None
) -> dict[str, Run]:
    x, y = (torch.randn(tokens, 16, 128, dtype=BF16) for _ in range(2))
    cos, sin = (torch.randn(tokens, 1, 128, dtype=BF16) for _ in range(2))
    return contenders(function, x, y, torch.randn(128, dtype=BF16), cos, sin, forced=forced)


def pointwise(
    function: Callable[..., object], size: int = 1024, forced: str | None = None
) -> dict[str, Run]:
    y, x = (torch.randn(size, size) for _ in range(2))
    return contenders(function, y, x, x > 0, forced=[forced] if forced else None)


def causal_fill(batch: int) -> dict[str, Run]:
    y, mask = torch.randn(batch, 1024, 1024), torch.ones(1024, 1024, dtype=torch.bool).triu(1)
    return contenders(lambda y, mask: (y * 2).masked_fill(mask, 1).relu(), y, mask)


def lowering() -> dict[str, Run]:
    """Our op between two pointwise neighbours: fused with them, or called between their loops."""
    y, x = (torch.randn(1024, 1024) for _ in range(2))
    return {
        OURS: inductor(lambda y, x: torch.ops.pypto.axpy(y * 2, x, 2).relu(), y, x),
        "a call": lambda: torch.ops.pypto.axpy(y * 2, x, 2).relu_(),
    }


def cases() -> Iterator[Case]:
    fp32 = torch.float32
    name = "Sinkhorn loop, fp32 [8192, 4, 4]"
    yield Case(name, partial(sinkhorn_loop, 8192, 4, 20), {"Inductor": 6}, headline=True)
    rows: dict[str, Callable[[], dict[str, Run]]] = {
        "Sinkhorn loop, fp32 [1024, 8, 8], 5 rounds": partial(sinkhorn_loop, 1024, 8, 5),
        "Sinkhorn loop, fp32 [512, 16, 16], 3 rounds": partial(sinkhorn_loop, 512, 16, 3, True),
        "`F.linear` bf16, 1 row of 1024": partial(linear, 1, 1024, BF16),
        "`F.linear` bf16, 128 rows of 1024": partial(linear, 128, 1024, BF16),
        "`F.linear` fp32, 1 row of 1024": partial(linear, 1, 1024, fp32),
        "`F.linear` fp32, 64 rows of 1024": partial(linear, 64, 1024, fp32),
        "`F.linear` fp32, 128 rows of 1024": partial(linear, 128, 1024, fp32, True),
        "`F.linear` fp32, 1 row of 160": partial(linear, 1, 160, fp32),
        "`F.linear` fp32, 1 row of 32": partial(linear, 1, 32, fp32, True),
        "attention bf16, 1 query, 512 keys": partial(attention, 1, BF16),
        "attention fp32, 1 query, 512 keys": partial(attention, 1, fp32),
        "attention fp32, 16 queries, 512 keys": partial(attention, 16, fp32),
        "attention fp32, 512 queries, 512 keys": partial(attention, 512, fp32, True),
        "RMSNorm bf16 [512, 16, 128]": partial(rowwise, lambda x, y, w, *_: norm(x, w), 512),
        "RoPE bf16 [512, 16, 128]": partial(rowwise, lambda x, y, w, *t: rotate(x, *t), 512),
        "SwiGLU bf16 [512, 16, 128]": partial(rowwise, lambda x, y, *_: F.silu(x) * y, 512),
        **{
            f"add, RMSNorm and RoPE, bf16 [{tokens}, 16, 128]": partial(
                rowwise,
                lambda x, y, w, *tables: rotate(norm(x + y, w), *tables),
                tokens,
                ["rms_norm", "add_rms_norm", "rope"],
            )
            for tokens in (1, 512)
        },
        "`y.masked_fill_(mask, 1)` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y.masked_fill_(mask, 1)
        ),
        "`y.masked_fill(mask, 1)` fp32 [128, 128]": partial(
            pointwise, lambda y, x, mask: y.masked_fill(mask, 1), 128
        ),
        "`(y * 2).masked_fill(mask, 1).relu()` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: (y * 2).masked_fill(mask, 1).relu()
        ),
        "the same, [16, 1024, 1024] with a causal mask": partial(causal_fill, 16),
        "`y.masked_fill(mask, -9).softmax(-1)` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y.masked_fill(mask, -9).softmax(-1)
        ),
        "`y.masked_fill(y > 0, 1)` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y.masked_fill(y > 0, 1), forced="masked_fill_gt"
        ),
        "`y + 2 * x` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y + 2 * x, forced="axpy"
        ),
    }
    for name, setup in rows.items():
        yield Case(name, setup, NO_SLOWER)
    yield Case(
        "`axpy` lowered between `mul` and `relu`, fp32 [1024, 1024]", lowering, {"a call": 1}
    )
