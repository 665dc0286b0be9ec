"""Decoding from blocks of 128 tokens with Qwen3-0.6B's heads, and the write into those blocks."""

from typing import Any

import torch

from benchmarks.modelled.attention import SIZE, VENDOR
from benchmarks.modelled.harness import Case, OpByOp, Published, tensor
from pypto_ops.kernels.attention.paged_attention import paged_attention
from pypto_ops.kernels.attention.write_paged_cache import write_paged_cache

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


def windowed(sequences: int, tokens: int, vendor: int) -> Case:
    """DeepSeek-V4's window attention. ./README.md says how the vendor's was counted."""

    def arguments() -> tuple[Any, ...]:
        query = tensor(sequences * tokens, 64, 512, dtype=torch.bfloat16)
        table = torch.arange(sequences * 64, dtype=torch.int32).view(sequences, -1)
        starts = tokens * torch.arange(sequences + 1, dtype=torch.int32)
        paging = (t.to(query.device) for t in (table, table.new_full([sequences], 8192), starts))
        cache = query.new_empty(table.numel(), BLOCK, 1, 512)
        return query, cache, cache, *paging, None, 128, tensor(64)

    name = f"paged_attention bf16, 64 heads of 512, window 128, {sequences} × {tokens} queries"
    against = [Published("the vendor's window kernel", vendor, at_most=1)]
    return Case(name, paged_attention, arguments, against)


def write_arguments() -> tuple[torch.Tensor, ...]:
    caches, new = heads_of(2, 4, BLOCK, 8), heads_of(2, 8, 8)
    return *caches, *new, torch.arange(8, device=new.device) * 50


CASES = [
    case(512),
    case(8192),
    windowed(64, 2, vendor=228_751),
    windowed(16, 1, vendor=87_448),
    windowed(1, 256, vendor=228_751),
    Case("write_paged_cache bf16, 8 heads, 8 tokens", write_paged_cache, write_arguments),
]
