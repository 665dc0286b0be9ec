"""linear, on as many different weights as overflow the cache."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import pypto_ops  # noqa: F401
from benchmarks.cpu.harness import OURS, Case, Run

SHAPE = 3072, 1024
TOTAL_BYTES = 384 << 20
READ = "reading the weights"


def setup(rows: int, dtype: torch.dtype) -> dict[str, Run]:
    one = torch.randn(SHAPE, dtype=dtype)
    weights = one.repeat(TOTAL_BYTES // one.nbytes if rows < 512 else 2, 1, 1)
    x, layers = torch.randn(rows, SHAPE[1], dtype=dtype), weights.unbind()

    def run(function: Callable[..., torch.Tensor]) -> None:
        for weight in layers:
            function(x, weight)

    runs: dict[str, Run] = {
        OURS: partial(run, torch.ops.pypto.linear),
        "eager": partial(run, F.linear),
    }
    if rows == 1:  # One long fp32 sum is the fastest reader that torch has.
        runs[READ] = weights.view(torch.float32).sum
    return runs


def cases() -> Iterator[Case]:
    for label, dtype in ("bf16", torch.bfloat16), ("fp32", torch.float32):
        name = f"`linear` {label} {list(SHAPE)}"
        yield Case(f"{name}, 1 row", partial(setup, 1, dtype), {"eager": None, READ: 0.85}, 7)
        for rows in 8, 512:
            yield Case(f"{name}, {rows} rows", partial(setup, rows, dtype), {"eager": None}, 3)
