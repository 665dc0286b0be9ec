"""Puts transformers' continuous batching on `write_paged_cache` and `paged_attention`.

An attention layer updates its cache, which gathers every key of every request, and hands those to
an attention function. Both steps are replaced together, so neither can meet the other's stock form.
"""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.attention import LARGEST_HEAD
from pypto_ops.patching import source
from pypto_ops.patching.guards import takes

ops = torch.ops.pypto

# The usual update, as it is written or as it has been sent through `growing`. The groups are the
# names of the cache, the keys, the values and the keywords.
_UPDATE = re.compile(
    r"if (\w+) is not None:\s+\(?(\w+), (\w+)\)? = "
    r"(?:\1\.update\(|_pypto_k\d+\(\1, )\2, \3, self\.layer_idx, kwargs=(\w+)\)"
)


class _Batch(NamedTuple):
    """What the layers of one forward pass share, and the last of them that has used it."""

    layer: int
    slots: Tensor
    block_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None


_BATCHES = WeakIdKeyDictionary()


def _describe(allocator: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Without flash attention, transformers lists each key's slot and makes no block table."""
    slots, read = kwargs["write_index"][allocator.index], kwargs["read_index"][allocator.index]
    starts, ends = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"][allocator.layer_type]
    # If no request has a past, the keys to read are those just written.
    listed, size = read if read.numel() else slots, allocator.tokens_per_page
    offsets = torch.arange(
        0, kwargs["max_length_k"][allocator.layer_type], size, device=ends.device
    )
    table = listed[(ends[:-1, None] + offsets).clamp(max=len(listed) - 1)] // size
    # The tokens that pad a batch all have one slot.
    slots = slots.where(torch.arange(len(slots), device=slots.device) < starts[-1], -1)
    is_decoding = kwargs["max_length_q"] == 1 and len(slots) == len(table)
    return slots, table.int(), ends[1:] - ends[:-1], None if is_decoding else starts


def _batch(allocator: Any, layer: int, kwargs: dict[str, Any]) -> _Batch:
    """A pass may be repeated on the same tensors with new values, as a graph's capture is."""
    known = _BATCHES.get(key := kwargs["write_index"][allocator.index])
    parts = known[1:] if known and known.layer < layer else _describe(allocator, kwargs)
    _BATCHES[key] = batch = _Batch(layer, *parts)
    return batch


def _fits(module: Any, allocator: Any, kwargs: dict[str, Any], *heads: Tensor) -> bool:
    """Sliding layers keep a ring, in which a new key can overwrite one that is still needed."""
    if type(allocator).__name__ != "FullAttentionCacheAllocator" or not takes(*heads):
        return False
    is_plain = all(kwargs.get(name) is None for name in ("block_table", "position_bias", "softcap"))
    cache = allocator.cache_tensor
    return (
        is_plain
        and module.config._attn_implementation == "sdpa"
        and not kwargs.get("dropout")
        and not torch.is_autocast_enabled(cache.device.type)
        and all(x.dtype == cache.dtype and len(x) == 1 and not x.requires_grad for x in heads)
        and allocator.head_dim <= LARGEST_HEAD
        and (cache.is_cpu or cache.numel() <= MAX_ELEMENTS)
    )


def _attend(
    stock: Any, cache: Any, layer: int, module: Any, query: Tensor, key: Tensor, value: Tensor,
    *rest: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    allocator = cache.layer_to_allocator[layer]
    if len(rest) > 1 or not _fits(module, allocator, kwargs, query, key, value):
        key, value = cache.update(key, value, layer, kwargs=kwargs)
        return stock(module, query, key, value, *rest, **kwargs)
    _, slots, *sequences = _batch(allocator, layer, kwargs)
    caches = allocator.get_cache_for_block_table(layer)
    ops.write_paged_cache(*caches, key[0].transpose(0, 1), value[0].transpose(0, 1), slots)
    out = ops.paged_attention(query[0].transpose(0, 1), *caches, *sequences, kwargs.get("scaling"))
    return out[None], None


def _is_paged(cache: Any) -> bool:
    return type(cache).__name__ == "PagedAttentionCache"


def _function(stock: Any, cache: Any, layer: int) -> Any:
    # As transformers' own update, it is not compiled: the caches are views of one tensor.
    attend = torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend
    return functools.partial(attend, stock, cache, layer)


def _names(lines: list[ast.stmt]) -> list[str]:
    return [n.id for line in lines for n in ast.walk(line) if isinstance(n, ast.Name)]


def redirect_cache_update(lines: list[Any], name_of: Callable[[Any], str]) -> None:
    """Edit a forward in which the updated keys and values reach the attention function alone."""
    for index, line in enumerate(lines):
        if not (found := _UPDATE.fullmatch(ast.unparse(line))):
            continue
        (cache, key, value, named), later = found.groups(), lines[index + 1 :]
        if [_names(later).count(name) for name in found.groups()] != [0, 1, 1, 1]:
            return
        for call in (each.value for each in later if isinstance(each, ast.Assign)):
            match call:
                case ast.Call(
                    ast.Name("attention_interface" as stock),
                    [ast.Name("self"), _, ast.Name(k), ast.Name(v), *_],
                    [*_, ast.keyword(None, ast.Name(rest))],
                ) if (k, v, rest) == (key, value, named):
                    is_paged = f"{name_of(_is_paged)}({cache})"
                    ours = f"{name_of(_function)}({stock}, {cache}, self.layer_idx)"
                    line.test = source.expression(f"{cache} is not None and not {is_paged}")
                    call.func = source.expression(f"{ours} if {is_paged} else {stock}")
