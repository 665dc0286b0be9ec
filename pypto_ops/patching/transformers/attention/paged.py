"""Runs transformers' continuous batching on `write_paged_cache` and `paged_attention`.

Stock code updates the cache, which gathers every key of every request, and then attends to those.
We replace both steps together, since neither works with the other's stock form. From transformers
5.24 on, the attention layer makes the update; before that, the attention function does.

A sliding-window layer keeps each request's keys in a ring buffer as long as the window. A token
that sees all of them does not depend on their order, so it attends to the ring in place. A prompt
chunk that would overwrite keys which it still needs (an "overrun") gets a copy of them, and runs on
`attention`.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pypto_ops import policy
from pypto_ops.formulas.operands import takes
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.attention.attention import LARGEST_HEAD
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention import eager

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.cache import PagedAttentionCache
    from transformers.generation.continuous_batching.cache_allocators.cache_allocator import (
        CacheAllocator,
    )

ops = torch.ops.pypto
_LATENT = "MLACacheAllocator"
_RING = "SlidingAttentionCacheAllocator"
_RING_METHODS = "get_read_indices", "get_write_indices", "_token_indices_to_physical_indices"


class Pages(NamedTuple):
    """Where one layer's keys and values are stored."""

    keys: Tensor
    values: Tensor
    # The layer's group, which is its index into the batch's lists of slots.
    group: int
    # The tensor that an NPU's kernel must be able to index.
    memory: Tensor
    allocator: CacheAllocator | None = None
    # The length of a sliding layer's ring buffer.
    window: int | None = None


def _is_stock(owner: PagedAttentionCache | CacheAllocator) -> bool:
    check = guards.proven(followed, type(owner).update)
    return "update" not in vars(owner) and not check.fails(None)


def _ring_facts(cls: type[CacheAllocator]) -> list[Fact]:
    facts = []
    for name in _RING_METHODS:
        facts += [
            guards.member(cls, name),
            *upstream.relied_on(f"{_RING}.{name}", getattr(cls, name)),
        ]
    return facts


def _blocks(allocator: CacheAllocator, layer: int) -> tuple[Tensor, ...]:
    """Return a layer's keys and values as blocks. A ring buffer can wrap around at any key, so its
    block size must divide the window."""
    if type(allocator).__name__ == _LATENT:
        shape = -1, allocator.tokens_per_page, 1
        return tuple(each.unflatten(0, shape) for each in allocator._latent_token_views[layer])
    if type(allocator).__name__ != _RING:
        return allocator.get_cache_for_block_table(layer)
    both = super(type(allocator), allocator).get_cache_for_block_table(layer)
    window, size = allocator.sliding_window, both[0].shape[1]
    if window <= size or window % size == 0:
        return both
    return tuple(each.view(-1, math.gcd(window, size), *each.shape[2:]) for each in both)


def _pages(cache: PagedAttentionCache, layer: int) -> Pages | None:
    if not _is_stock(cache):
        return None
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        cls, window = type(allocator), getattr(allocator, "sliding_window", None)
        if cls.__name__ == _RING:
            # To transformers' masks a window of 1 means none.
            if window == 1 or guards.proven(_ring_facts, cls).fails(None):
                return None
        elif cls.__name__ not in ("FullAttentionCacheAllocator", _LATENT):
            return None
        parts = allocator.index, allocator.cache_tensor, allocator, window
        keys, values = _blocks(allocator, layer)
        return Pages(keys, values, *parts) if _is_stock(allocator) else None
    # Up to transformers 5.17, each layer of a group has a tensor of tokens.
    if cache.sliding_windows[layer] != 1:
        return None
    group, index = cache.layer_index_to_group_indices[layer]
    tokens = cache.key_cache[index], cache.value_cache[index]
    keys, values = (each.unflatten(0, (-1, cache.block_size)) for each in tokens)
    return Pages(keys, values, group, keys)


class _Batch(NamedTuple):
    """The batch's layout, shared by the layers of one pass, and the last layer to use it."""

    layer: int
    slots: Tensor
    block_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None
    # For each request that overruns its ring: its tokens, and the slots of its past keys in order.
    overruns: list[tuple[slice, Tensor]]


_BATCHES = WeakIdKeyDictionary()


def _keyword(kwargs: dict[str, Any], name: str, pages: Pages | None = None) -> Any:
    """Releases differ in a keyword's name, and in whether it has a value for each kind of layer."""
    value = kwargs[name if name in kwargs else name.replace("length", "seqlen")]
    if not isinstance(value, dict):
        return value
    if pages is None:
        return max(value.values())
    return value["sliding_attention" if pages.window else "full_attention"]


def longest(kwargs: dict[str, Any]) -> int:
    """Return the most keys that a request of this pass has."""
    return int(_keyword(kwargs, "max_length_k"))


def _described(pages: Pages, layer: int, kwargs: dict[str, Any]) -> _Batch:
    """Without flash attention, transformers lists each key's slot and makes no block table."""
    slots, read = kwargs["write_index"][pages.group], kwargs["read_index"][pages.group]
    starts, ends = kwargs["cu_seq_lens_q"], _keyword(kwargs, "cu_seq_lens_k", pages)
    # If no request has a past, the keys to read are those just written.
    listed, size, tokens = read if read.numel() else slots, pages.keys.shape[1], slots.shape[0]
    most, lengths, overruns = int(_keyword(kwargs, "max_length_k", pages)), ends.diff(), []
    is_decoding = _keyword(kwargs, "max_length_q") == 1
    if (window := pages.window) and pages.allocator:
        listed = listed.masked_scatter(listed == pages.allocator.sentinel_index, slots)
        if most > window and not is_decoding:
            bounds = pairwise(zip(starts.tolist(), ends.tolist(), strict=True))
            for (first, first_key), (end, end_key) in bounds:
                if end_key - first_key > window:
                    overruns.append((slice(first, end), listed[first_key : end_key - end + first]))
            lengths = lengths.where(lengths <= window, 0)
            slots = slots.where(slots != pages.allocator.write_trash_index, -1)
    offsets = torch.arange(0, min(most, window or most), size, device=ends.device)
    table = listed[(ends[:-1, None] + offsets).clamp_(max=listed.shape[0] - 1)] // size
    # The tokens that pad a batch all have one slot.
    if not (starts.is_cpu and starts.tolist()[-1] == tokens):
        slots = slots.where(torch.arange(tokens, device=slots.device) < starts[-1], -1)
    starts = None if is_decoding and tokens == table.shape[0] else starts
    return _Batch(layer, slots, table.int(), lengths, starts, overruns)


def describe(pages: Pages, kwargs: dict[str, Any]) -> tuple[Tensor | None, ...] | None:
    """Return the slots, block table, lengths and query starts, for a layer that writes all its keys
    and then attends without a window. Return None if a request overruns its ring buffer."""
    batch = _described(pages, 0, kwargs)
    return None if batch.overruns else batch[1:5]


def batch_of(pages: Pages, layer: int, kwargs: dict[str, Any]) -> _Batch:
    """Return the batch's layout, computed once per pass. A layer index that does not increase
    starts a new pass, since graph capture reuses the same tensors with new values."""
    known = _BATCHES.get(key := kwargs["write_index"][pages.group])
    is_known = known and known.layer < layer
    batch = known._replace(layer=layer) if is_known else _described(pages, layer, kwargs)
    _BATCHES[key] = batch
    return batch


def is_plain(kwargs: dict[str, Any]) -> bool:
    """Tell whether a pass has continuous batching's usual keywords, and none that the ops lack."""
    is_idle = all(
        [kwargs.get(name) is None for name in ("block_table", "position_bias", "softcap")]
    )
    return is_idle and "write_index" in kwargs and not kwargs.get("dropout")


def pages_for(cache: PagedAttentionCache, layer: int, *inputs: Tensor) -> Pages | None:
    """Return the layer's pages, if the paged ops take them together with these tensors."""
    pages = _pages(cache, layer)
    if pages is None or pages.keys.shape[-1] > LARGEST_HEAD:
        return None
    if not (pages.memory.is_cpu or pages.memory.numel() <= MAX_ELEMENTS):
        return None
    alike = (x.dtype == pages.keys.dtype and len(x) == 1 and not x.requires_grad for x in inputs)
    return pages if all(alike) else None


def among(
    groups: dict[int, Pages], cache: PagedAttentionCache, layer: int, x: Tensor
) -> tuple[int, Sequence[Tensor]] | None:
    """As `pages_for`, but return the layer's group, and its keys and values.

    `groups` caches the pages of one layer in each group, so that later layers skip the checks.
    """
    for known in groups.values():
        if known.allocator is not None and cache.layer_to_allocator[layer] is known.allocator:
            return known.group, _blocks(known.allocator, layer)
    if (pages := pages_for(cache, layer, x)) is None:
        return None
    groups.setdefault(pages.group, pages)
    return pages.group, pages[:2]


def _after_past(cache: Tensor, past: Tensor, new: Tensor) -> Tensor:
    """Return a request's past keys or values and its `new` ones, as `attention` takes them."""
    return torch.cat([cache.flatten(0, 1).index_select(0, past), new]).transpose(0, 1)[None]


def _attend(
    check: Check, is_named: bool, is_eager: bool, cache: PagedAttentionCache, layer: int,
    args: Sequence[Any], kwargs: dict[str, Any],
) -> tuple[Tensor, None] | None:  # fmt: skip
    """Update the cache and attend, with the attention function's `args`. Return None to decline.

    `check` passes while that function is plain SDPA or, with `is_eager`, the paged eager function.
    The latter uses its module's sinks, and ignores a soft cap.
    """
    if check.fails(None) or len(args) not in (4, 5):
        return None
    module, heads, settings = args[0], args[1:4], {"scale": kwargs.get("scaling")}
    is_usual = is_plain(kwargs | {"softcap": None} if is_eager else kwargs) and takes(*heads)
    if not is_usual or torch.is_autocast_enabled(heads[0].device.type):
        return None
    if is_eager:
        settings["sinks"] = sinks = getattr(module, "sinks", None)
        is_seen = kwargs.get("output_attentions") or eager.why_seen(module)
        if is_seen or not eager.takes_heads(module, heads[0], heads[1], sinks):
            return None
    is_wanted = policy.uses("paged_attention", heads[0], is_named)
    if not is_wanted or (pages := pages_for(cache, layer, *heads)) is None:
        return None
    batch, caches = batch_of(pages, layer, kwargs), pages[:2]
    query, *new = (each[0].transpose(0, 1) for each in heads)
    parts = []
    for rows, past in batch.overruns:
        both = (_after_past(old, past, each[rows]) for old, each in zip(caches, new, strict=True))
        parts.append(ops.attention(heads[0][:, :, rows], *both, window=pages.window, **settings))
    ops.write_paged_cache(*caches, *new, batch.slots)
    out = ops.paged_attention(query, *caches, *batch[2:5], **settings)
    for (rows, _), part in zip(batch.overruns, parts, strict=True):
        out[rows] = part[0].transpose(0, 1)
    return out[None], None


def is_paged(cache: object) -> bool:
    return type(cache).__name__ == "PagedAttentionCache"


P = ParamSpec("P")
R = TypeVar("R")


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Keep `function` out of compiled graphs, like transformers' own update, because all layers'
    caches are views of one tensor."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def entry(
    function: Callable[..., object], check: Check, is_named: bool, is_eager: bool = False
) -> Callable[..., object]:
    """Return an attention function that calls `function`, unless it is given a paged cache."""

    def attend(*args: Any, **kwargs: Any) -> object:
        result = None
        if is_paged(cache := kwargs.get("cache")):
            how = check, is_named, is_eager
            result = uncompiled(_attend)(*how, cache, args[0].layer_idx, args, kwargs)
        return result or function(*args, **kwargs)

    vars(attend)["pypto_paged"] = functools.partial(_attend, check, is_named, is_eager)
    return attend


def _update_and_attend(
    function: Callable[..., object],
    cache: PagedAttentionCache,
    layer: int,
    *args: object,
    **kwargs: object,
) -> object:
    ours = getattr(function, "pypto_paged", None)
    if ours and (result := ours(cache, layer, args, kwargs)):
        return result
    module, query, key, value, *rest = args
    key, value = cache.update(key, value, layer, kwargs=kwargs)
    return function(module, query, key, value, *rest, **kwargs)


def _with_update(
    function: Callable[..., object], cache: PagedAttentionCache, layer: int
) -> Callable[..., object]:
    return functools.partial(uncompiled(_update_and_attend), function, cache, layer)


def update_in(line: ast.stmt) -> tuple[str, str, str, str] | None:
    """Return the names of the cache, the keys, the values and the keywords in the usual update."""
    match line:
        case ast.If(
            ast.Compare(ast.Name(cache), [ast.IsNot()], [ast.Constant(None)]),
            [ast.Assign([ast.Tuple([ast.Name(key), ast.Name(value)])], ast.Call() as call)],
            [],
        ) if [each.arg for each in call.keywords] == ["kwargs"]:
            named = ast.unparse(call.keywords[0].value)
            usual = f"{cache}.update({key}, {value}, self.layer_idx, kwargs={named})"
            return (cache, key, value, named) if ast.unparse(call) == usual else None
    return None


def _flag_of(line: ast.stmt) -> str | None:
    """Return the test of a branch on one of the module's attributes."""
    match line:
        case ast.If(ast.Attribute(ast.Name("self"))):
            return ast.unparse(line.test)
    return None


def redirect_cache_update(copy: Copy) -> None:
    """Move the cache update into the attention call, if only that call uses the updated keys and
    values.

    Some of Gemma's layers share theirs with later layers. Flags tell which, and those stay stock.
    """
    lines = copy.tree.body
    for index, outer in enumerate(lines):
        orelse = outer.orelse if isinstance(outer, ast.If) and _flag_of(outer) else []
        line, flags = (orelse[-1], [outer]) if orelse else (outer, [])
        if not isinstance(line, ast.If) or (found := update_in(line)) is None:
            continue
        (cache, key, value, named), later = found, lines[index + 1 :]
        for each in [each for each in later if isinstance(each, ast.If) and not each.orelse]:
            if _flag_of(each) and {key, value} & {*source.names_in([each])}:
                flags.append(each)
                later.remove(each)
        if [source.names_in(later).count(name) for name in found] != [0, 1, 1, 1]:
            return
        for call in (each.value for each in later if isinstance(each, ast.Assign)):
            match call:
                case ast.Call(
                    ast.Name(stock),
                    [ast.Name("self"), _, ast.Name(k), ast.Name(v), *_],
                    [*_, ast.keyword(None, ast.Name(rest))],
                ) if (k, v, rest) == (key, value, named):
                    tests = (f"not {_flag_of(each)}" for each in flags)
                    test = f"({' and '.join([f'{copy.refer(is_paged)}({cache})', *tests])})"
                    ours = f"{copy.refer(_with_update)}({stock}, {cache}, self.layer_idx)"
                    line.test = source.expression(f"{cache} is not None and not {test}", line)
                    call.func = source.expression(f"{ours} if {test} else {stock}", call)
