"""As `_rivals`, for sparse and latent attention at the widths of Qwen4 and DeepSeek."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen3_5.modeling_qwen3_5 import repeat_kv

from benchmarks.modelled._rivals import bf16, choice, ops
from benchmarks.modelled.harness import tensor
from benchmarks.modelled.harness.choice import Choice
from pypto_ops import policy

PLAIN, ROPE, RANK, BLOCK = 128, 64, 512, 128


def slots(queries: int, count: int) -> Tensor:
    return tensor(1, queries, count, dtype=torch.int32).zero_()


def latent_arguments(batch: int, keys: int, heads: int = 128, rope: int = ROPE) -> list[Tensor]:
    caches = (bf16(batch, 1, keys, size) for size in (RANK, rope))
    return [bf16(batch, heads, 1, PLAIN + rope), *caches, bf16(2 * heads * PLAIN, RANK)]


def paged_arguments(batch: int, keys: int, heads: int = 128, rope: int = ROPE) -> list[Tensor]:
    """The two caches are parts of one tensor, as transformers keeps them."""
    query, *_, weight = latent_arguments(batch, keys, heads, rope)
    blocks = batch * keys // BLOCK
    table = torch.arange(blocks, dtype=torch.int32, device=query.device).view(batch, -1)
    pages = bf16(blocks, BLOCK, 1, RANK + rope).split([RANK, rope], 3)
    return [query[:, :, 0], *pages, weight, table, table.new_full([batch], keys)]


# For DeepSeek, stock gives SDPA the keys as its values. With narrower values the simulated device
# would run it as many ops, which would flatter ours.
def expanded(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor) -> Tensor:
    """transformers makes every head's keys and values again for each token."""
    heads = query.shape[1]
    both = F.linear(latents[:, 0], weight).unflatten(2, (heads, -1)).transpose(1, 2)
    key = torch.cat([both[..., :PLAIN], rotary.expand(-1, heads, -1, -1)], 3)
    return F.scaled_dot_product_attention(query, key, key)


def _decoding(op: str, stock: Any, arguments: Any, batch: int, keys: int, heads: int) -> Choice:
    size, note = policy.expansion(heads, 1, keys), f"{heads} heads"
    shape = [batch, keys, RANK]
    return choice(op, shape, stock, lambda: arguments(batch, keys, heads), note=note, size=size)


def latent(batch: int, keys: int, heads: int) -> Choice:
    return _decoding("latent_attention", expanded, latent_arguments, batch, keys, heads)


def paged_latent(batch: int, keys: int, heads: int) -> Choice:
    """Stock gathers the latents of all the requests, and each query meets them all."""

    def stock(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor, *_: Any) -> Tensor:
        read = query.new_empty(batch * keys, dtype=torch.int64)
        latents, rotary = (
            each.flatten(0, 2).index_select(0, read)[None, None] for each in (latents, rotary)
        )
        return expanded(query.transpose(0, 1)[None], latents, rotary, weight)

    def ours(query: Tensor, *args: Tensor) -> Any:
        new = (query.new_empty(batch, *cache.shape[2:]) for cache in args[:2])
        ops.write_paged_cache(*args[:2], *new, torch.arange(batch, device=query.device))
        return ops.paged_latent_attention(query, *args)

    chosen = _decoding("paged_latent_attention", stock, paged_arguments, batch, keys, heads)
    return replace(chosen, function=ours, size=policy.paged_expansion(heads, 1, keys))


def sparse(queries: int, keys: int, is_expanded: bool = False) -> Choice:
    """Qwen4's heads, or those of DeepSeek-V3.2 in expanded form."""
    heads, group, size, count = (128, 1, PLAIN + ROPE, 2048) if is_expanded else (16, 8, 256, 2051)

    def stock(query: Tensor, key: Tensor, value: Tensor, indices: Tensor) -> Tensor:
        mask = query.new_zeros(1, queries, keys + 1, dtype=torch.bool)
        mask.scatter_(2, indices.long().where(indices >= 0, keys), True)
        key, value = (repeat_kv(cache, group) for cache in (key, value))
        value = key if is_expanded else value
        return F.scaled_dot_product_attention(query, key, value, mask[:, None, :, :keys])

    def arguments() -> list[Tensor]:
        widths = size, PLAIN if is_expanded else size
        caches = (bf16(1, heads // group, keys, width) for width in widths)
        return [bf16(1, queries, heads, size).transpose(1, 2), *caches, slots(queries, count)]

    note, work = "expanded" * is_expanded, policy.expansion(group, queries, keys)
    return choice("sparse_attention", [queries, keys], stock, arguments, note=note, size=work)


def indexer_arguments(queries: int, keys: int, heads: int, size: int, count: int) -> list[Any]:
    starts, ends = (tensor(1, queries, dtype=torch.int64).fill_(bound) for bound in (0, keys))
    operands = bf16(1, queries, heads, size), bf16(1, keys, size), bf16(1, queries, heads)
    return [*operands, starts, ends, count]


def scored(query: Tensor, key: Tensor, weights: Tensor, _: Any, ends: Tensor, count: int) -> Any:
    """transformers' indexer, which has the scores of every head in fp32."""
    scores = (query.float() @ key.float().mT[:, None]).relu()
    scores = (weights.float()[:, :, None] @ scores)[:, :, 0]
    is_hidden = torch.arange(key.shape[1], device=key.device) >= ends[..., None]
    return scores.masked_fill(is_hidden, -torch.inf).topk(count).indices.int()


def indexer(queries: int, keys: int, heads: int, size: int, count: int) -> Choice:
    def arguments() -> list[Any]:
        return indexer_arguments(queries, keys, heads, size, count)

    shape, note = [1, queries, heads, size], f"{count} of {keys} keys"
    return choice("top_keys", shape, scored, arguments, note=note, size=queries * heads * keys)
