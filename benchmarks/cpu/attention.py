"""attention, with Qwen3-0.6B's 16 query heads and 8 key heads of 128."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import pypto_ops  # noqa: F401
from benchmarks.cpu.harness import OURS, Case, Run

HEADS, KEY_HEADS, SIZE = 16, 8, 128
PEER = "SDPA"


def setup(queries: int, keys: int, dtype: torch.dtype, backward: bool = False) -> dict[str, Run]:
    query = torch.randn(1, queries, HEADS, SIZE, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, 1, KEY_HEADS, keys, SIZE, dtype=dtype)
    inputs = [tensor.detach().requires_grad_(backward) for tensor in (query, key, value)]

    def run(function: Callable[..., torch.Tensor]) -> object:
        result = function(*inputs, is_causal=queries > 1)
        return torch.autograd.grad(result, inputs, query) if backward else result

    runs: dict[str, Run] = {
        OURS: partial(run, torch.ops.pypto.attention),
        PEER: partial(run, partial(F.scaled_dot_product_attention, enable_gqa=True)),
    }
    if queries == 1:
        rows = query.view(1, KEY_HEADS, -1, SIZE)
        runs["SDPA with groups as rows"] = partial(F.scaled_dot_product_attention, rows, key, value)
    return runs


def cases() -> Iterator[Case]:
    for label, dtype in ("bf16", torch.bfloat16), ("fp32", torch.float32):
        name = f"`attention` {label}"
        for keys in 512, 5120:
            yield Case(
                f"{name}, 1 query, {keys} keys", partial(setup, 1, keys, dtype), {PEER: None}, 7
            )
        name += ", 512 tokens, causal"
        yield Case(name, partial(setup, 512, 512, dtype), {PEER: None}, 5)
        yield Case(f"{name}, with backward", partial(setup, 512, 512, dtype, True), {PEER: None}, 3)
