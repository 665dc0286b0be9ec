"""Puts transformers' continuous batching on `write_paged_cache` and `paged_attention`.

Stock code updates the cache, which gathers every key of every request, and then attends to those.
Both steps are replaced together, so neither can meet the other's stock form. From transformers 5.24
on the attention layer makes the update, and before that the attention function does.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pypto_ops import policy
from pypto_ops.formulas.operands import takes
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.attention import LARGEST_HEAD
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.rewrite import Copy

ops = torch.ops.pypto


class Pages(NamedTuple):
    """Where one layer's keys and values lie."""

    keys: Tensor
    values: Tensor
    # Which of the batch's lists of slots is this layer's.
    group: int
    # The tensor that an NPU's kernel must be able to index.
    memory: Tensor
    allocator: Any = None


def _is_stock(owner: Any) -> bool:
    check = guards.proven(followed, type(owner).update)
    return "update" not in vars(owner) and not check.fails(None)


def _pages(cache: Any, layer: int) -> Pages | None:
    """A sliding layer gets None: in its ring, a new key can overwrite one that is still needed."""
    if not _is_stock(cache):
        return None
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        if type(allocator).__name__ != "FullAttentionCacheAllocator" or not _is_stock(allocator):
            return None
        keys, values = allocator.get_cache_for_block_table(layer)
        return Pages(keys, values, allocator.index, allocator.cache_tensor, allocator)
    # Up to transformers 5.17, each layer of a group has a tensor of tokens.
    if cache.sliding_windows[layer] != 1:
        return None
    group, index = cache.layer_index_to_group_indices[layer]
    tokens = cache.key_cache[index], cache.value_cache[index]
    keys, values = (each.unflatten(0, (-1, cache.block_size)) for each in tokens)
    return Pages(keys, values, group, keys)


class _Batch(NamedTuple):
    """What the layers of one forward pass share, and the last of them that has used it."""

    layer: int
    slots: Tensor
    block_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None


_BATCHES = WeakIdKeyDictionary()


def _of_full_layers(kwargs: dict[str, Any], name: str) -> Any:
    """Releases differ in a keyword's name, and in whether it has a value for each kind of layer."""
    value = kwargs[name if name in kwargs else name.replace("length", "seqlen")]
    return value["full_attention"] if isinstance(value, dict) else value


def longest(kwargs: dict[str, Any]) -> int:
    """Return the most keys that a request of this pass has."""
    return int(_of_full_layers(kwargs, "max_length_k"))


def describe(pages: Pages, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Without flash attention, transformers lists each key's slot and makes no block table."""
    slots, read = kwargs["write_index"][pages.group], kwargs["read_index"][pages.group]
    starts, ends = kwargs["cu_seq_lens_q"], _of_full_layers(kwargs, "cu_seq_lens_k")
    # If no request has a past, the keys to read are those just written.
    listed, size, tokens = read if read.numel() else slots, pages.keys.shape[1], slots.shape[0]
    offsets = torch.arange(0, longest(kwargs), size, device=ends.device)
    table = listed[(ends[:-1, None] + offsets).clamp_(max=listed.shape[0] - 1)] // size
    # The tokens that pad a batch all have one slot.
    if not (starts.is_cpu and starts.tolist()[-1] == tokens):
        slots = slots.where(torch.arange(tokens, device=slots.device) < starts[-1], -1)
    is_decoding = _of_full_layers(kwargs, "max_length_q") == 1 and tokens == table.shape[0]
    return slots, table.int(), ends.diff(), None if is_decoding else starts


def _batch(pages: Pages, layer: int, kwargs: dict[str, Any]) -> _Batch:
    """A pass may be repeated on the same tensors with new values, as a graph's capture is."""
    known = _BATCHES.get(key := kwargs["write_index"][pages.group])
    parts = known[1:] if known and known.layer < layer else describe(pages, kwargs)
    _BATCHES[key] = batch = _Batch(layer, *parts)
    return batch


def is_plain(kwargs: dict[str, Any]) -> bool:
    """Tell whether a pass has continuous batching's usual keywords, and no others that count."""
    is_idle = all(
        [kwargs.get(name) is None for name in ("block_table", "position_bias", "softcap")]
    )
    return is_idle and "write_index" in kwargs and not kwargs.get("dropout")


def pages_for(cache: Any, layer: int, *inputs: Tensor) -> Pages | None:
    """Return the layer's pages, if the paged ops take them together with these tensors."""
    pages = _pages(cache, layer)
    if pages is None or pages.keys.shape[-1] > LARGEST_HEAD:
        return None
    if not (pages.memory.is_cpu or pages.memory.numel() <= MAX_ELEMENTS):
        return None
    alike = (x.dtype == pages.keys.dtype and len(x) == 1 and not x.requires_grad for x in inputs)
    return pages if all(alike) else None


def beside(cache: Any, layer: int, first: Pages, x: Tensor) -> Any:
    """Return a layer's keys and values if one batch describes both it and `first`, or else None."""
    if first.allocator is not None and cache.layer_to_allocator[layer] is first.allocator:
        return first.allocator.get_cache_for_block_table(layer)
    pages = pages_for(cache, layer, x)
    return pages[:2] if pages and pages.group == first.group else None


def _attend(
    check: Check, is_named: bool, cache: Any, layer: int, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Return what the update and the attention function would for `args`, or else None.

    `check` passes while that function is SDPA and no more.
    """
    if check.fails(None) or len(args) not in (4, 5):
        return None
    query, key, value = heads = args[1:4]
    if not (is_plain(kwargs) and takes(*heads)) or torch.is_autocast_enabled(query.device.type):
        return None
    is_wanted = policy.uses("paged_attention", query, is_named)
    if not is_wanted or (pages := pages_for(cache, layer, *heads)) is None:
        return None
    (_, slots, *sequences), caches = _batch(pages, layer, kwargs), pages[:2]
    ops.write_paged_cache(*caches, key[0].transpose(0, 1), value[0].transpose(0, 1), slots)
    out = ops.paged_attention(query[0].transpose(0, 1), *caches, *sequences, kwargs.get("scaling"))
    return out[None], None


def is_paged(cache: Any) -> bool:
    return type(cache).__name__ == "PagedAttentionCache"


def _uncompiled(function: Any) -> Any:
    """As transformers' own update, ours is not compiled: the caches are views of one tensor."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def entry(function: Any, check: Check, is_named: bool) -> Callable[..., Any]:
    """Return an attention function that calls `function`, unless it is given a paged cache."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        result = None
        if is_paged(cache := kwargs.get("cache")):
            result = _uncompiled(_attend)(check, is_named, cache, args[0].layer_idx, args, kwargs)
        return result or function(*args, **kwargs)

    vars(attend)["pypto_paged"] = functools.partial(_attend, check, is_named)
    return attend


def _update_and_attend(function: Any, cache: Any, layer: int, *args: Any, **kwargs: Any) -> Any:
    ours = getattr(function, "pypto_paged", None)
    if ours and (result := ours(cache, layer, args, kwargs)):
        return result
    module, query, key, value, *rest = args
    key, value = cache.update(key, value, layer, kwargs=kwargs)
    return function(module, query, key, value, *rest, **kwargs)


def _with_update(function: Any, cache: Any, layer: int) -> Any:
    return functools.partial(_uncompiled(_update_and_attend), function, cache, layer)


def _update_in(line: ast.stmt) -> tuple[str, str, str, str] | None:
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


def redirect_cache_update(copy: Copy) -> None:
    """Edit a forward in which the updated keys and values reach the attention function alone."""
    lines: list[Any] = copy.tree.body
    for index, line in enumerate(lines):
        if (found := _update_in(line)) is None:
            continue
        (cache, key, value, named), later = found, lines[index + 1 :]
        names = [n.id for each in later for n in ast.walk(each) if isinstance(n, ast.Name)]
        if [names.count(name) for name in found] != [0, 1, 1, 1]:
            return
        for call in (each.value for each in later if isinstance(each, ast.Assign)):
            match call:
                case ast.Call(
                    ast.Name(stock),
                    [ast.Name("self"), _, ast.Name(k), ast.Name(v), *_],
                    [*_, ast.keyword(None, ast.Name(rest))],
                ) if (k, v, rest) == (key, value, named):
                    test = f"{copy.refer(is_paged)}({cache})"
                    ours = f"{copy.refer(_with_update)}({stock}, {cache}, self.layer_idx)"
                    line.test = source.expression(f"{cache} is not None and not {test}", line)
                    call.func = source.expression(f"{ours} if {test} else {stock}", call)
