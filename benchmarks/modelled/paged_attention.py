"""Decoding from blocks of 128 tokens with Qwen3-0.6B's heads, and the write into those blocks."""

from typing import Any

import torch

from benchmarks.modelled.attention import SIZE, VENDOR
from benchmarks.modelled.harness import Case, OpByOp, tensor
from pypto_ops.kernels.paged_attention import paged_attention
from pypto_ops.kernels.write_paged_cache import write_paged_cache

BLOCK = 128


def heads_of(*shape: int) -> torch.Tensor:
    return tensor(*shape, SIZE, dtype=torch.bfloat16)


def plain(query: torch.Tensor, *args: Any) -> torch.Tensor:
    """One sequence, which fills its blocks: two gathers, then attention op by op."""
    *caches, table = args[:3]
    key, value = (cache.index_select(0, table[0]).flatten(0, 1).transpose(0, 1) for cache in caches)
    return (query.view(len(key), -1, SIZE) @ key.mT * SIZE**-0.5).softmax(-1) @ value


def case(keys: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        query, blocks = heads_of(1, 16), keys // BLOCK
        table = torch.arange(blocks, dtype=torch.int32, device=query.device)[None]
        caches = (heads_of(blocks, BLOCK, 8) for _ in range(2))
        return query, *caches, table, table.new_full([1], keys), None, None

    name = f"paged_attention bf16, 16 heads, 1 query, {keys} keys"
    against = OpByOp(plain, at_most=1), VENDOR[keys]
    return Case(name, paged_attention, arguments, against, tested=keys == 512)


def write_arguments() -> tuple[torch.Tensor, ...]:
    caches, new = heads_of(2, 4, BLOCK, 8), heads_of(2, 8, 8)
    return *caches, *new, torch.arange(8, device=new.device) * 50


CASES = [
    case(512),
    case(8192),
    Case("write_paged_cache bf16, 8 heads, 8 tokens", write_paged_cache, write_arguments),
]
