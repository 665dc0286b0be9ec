"""Lets transformers' dynamic KV caches grow in place, instead of being copied for each token.

The cache stays a stock object, but its keys and values become strided windows into larger buffers.
A buffer is written in place only while the cache holds the sole reference to it, so no other code
can tell that no copy was made. Unused rows are kept zero, since a pickle stores them too. On an
NPU, zeroing the rows that leave a sliding window takes two small ATen ops per layer and token.
csrc/ops/decoding/growing.cpp tracks the buffers and extends the windows.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops.core.native import native
from pypto_ops.formulas.operands import is_ordinary
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers import upstream

if TYPE_CHECKING:
    from transformers import Cache
    from transformers.cache_utils import DynamicLayer

OP = "growing_cache"

# What `getrefcount` finds for an item of a list that has one other holder.
_HELD_ONCE = max(map(sys.getrefcount, [object()])) + 1
_USE_COUNT = Tensor._use_count  # type: ignore[attr-defined]
_TRACKING_VIEWS = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


def _cache_facts(update: object) -> list[Fact]:
    return upstream.relied_on("Cache.update", update)


def _full_facts(update: object) -> list[Fact]:
    return upstream.relied_on("DynamicLayer.update", update)


def _sliding_facts(update: object) -> list[Fact]:
    return upstream.relied_on("DynamicSlidingWindowLayer.update", update)


def _recording_facts(update: object) -> list[Fact]:
    """Before transformers 5.18, a sliding layer that keeps its past returns all of it."""
    return upstream.relied_on("DynamicSlidingWindowLayer.update", update, since=(5, 18))


def is_plain_inference() -> bool:
    """Tell whether this call runs without autograd, compilation, tracing or functorch."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _in_new_buffer(past: Tensor, count: int) -> Tensor:
    """Copy `past` into a buffer with spare rows, and return it `count` rows longer. The caller must
    have turned view tracking off."""
    batch, heads, length, size = past.shape
    # An NPU's kernels read whole tiles, so the spare rows are many and hold no NaN.
    step = 16 if past.is_cpu else 256
    room = -(-(length + count) * 9 // (8 * step)) * step - length
    buffer = torch.cat((past, past.new_zeros(batch, heads, room, size)), 2)[:, :, : length + count]
    # Create the storage's Python object now. It adds to the use count for good.
    buffer.untyped_storage()
    native.adopt_buffer.default(buffer)
    return buffer


def _are_private(pasts: list[Tensor]) -> bool:
    """Tell whether only the cache refers to each of these tensors, and none of them is a view."""
    is_shared = max(map(sys.getrefcount, pasts)) > _HELD_ONCE
    is_shared = is_shared or max(map(_USE_COUNT, pasts)) > 1
    return not (is_shared or any(map(Tensor._is_view, pasts)))


def _layers_of(cache: Cache) -> Sequence[DynamicLayer]:
    """Return the cache's layers if its `update` only calls theirs, and otherwise none."""
    is_known = not guards.proven(_cache_facts, getattr(type(cache), "update", None)).fails(None)
    is_plain = is_known and "update" not in cache.__dict__ and not cache.offloading
    return cache.layers if is_plain else ()


class Growth:
    """Extends some layers of a cache by `count` rows. Call `add` for each layer, then `extend`."""

    def __init__(self, cache: Cache, count: int) -> None:
        self.all, self.count = _layers_of(cache), count
        self.layers: list[DynamicLayer] = []
        # The keys and the values of each layer in turn.
        self.pasts: list[Tensor] = []
        self.longer: list[Tensor] = []
        # The indices in `layers` of those with a sliding window.
        self.sliding: list[int] = []
        # The classes that have passed each check, and the shape that the last layer had.
        self.known: set[tuple[type, object]] = set()
        self.shape: torch.Size | None = None

    def add(self, index: int) -> bool:
        """Take this layer of the cache, if it can grow."""
        if not 0 <= index < len(self.all):
            return False
        own, prove = (layer := self.all[index]).__dict__, _full_facts
        if "sliding_window" in own:
            prove = _recording_facts if own.get("record_past") else _sliding_facts
        if (kind := (type(layer), prove)) not in self.known:
            if guards.proven(prove, getattr(type(layer), "update", None)).fails(None):
                return False
            self.known.add(kind)
        if "update" in own or not layer.is_initialized:
            return False
        if not type(keys := layer.keys) is type(values := layer.values) is Tensor:
            return False
        if not keys.shape == values.shape == self.shape:
            if not (keys.dim() == values.dim() == 4 and keys.numel()):
                return False
            self.shape = keys.shape
        if prove is not _full_facts:
            self.sliding.append(len(self.layers))
        self.layers.append(layer)
        self.pasts += keys, values
        return True

    def extend(self) -> list[Tensor]:
        """Do each layer's `update` and return its results, but leave the new rows unwritten.

        The caller must hold none of the layers' tensors, or they are copied.
        """
        layers, pasts, count = self.layers, self.pasts, self.count
        if not _are_private(pasts):
            # Store new tensor objects, so that anyone who holds an old one, or its base, shows up
            # in the storage's use count.
            pasts[:] = map(Tensor.detach, pasts)
            self._store(pasts)
        # A view would have a base, which is one more user.
        with torch._C._ExcludeDispatchKeyGuard(_TRACKING_VIEWS):
            self.longer = longer = native.lengthen.default(pasts, count)
            for place in [place for place, rows in enumerate(longer) if rows is None]:
                longer[place] = rows = _in_new_buffer(pasts[place], count)
                # Free the old buffer now, so that the whole cache never exists twice.
                pasts[place] = rows[:, :, :-count]
                setattr(layers[place // 2], ("keys", "values")[place % 2], pasts[place])
            seen, kept = longer[:], longer[:]
            for place in self.sliding:
                (layer := layers[place]).cumulative_length += count
                first = 1 - layer.sliding_window
                for each in (2 * place, 2 * place + 1):
                    if layer.__dict__.get("record_past"):
                        seen[each] = longer[each][:, :, first - count :]
                    else:
                        kept[each] = longer[each][:, :, first:]
        self._store(kept)
        pasts.clear()  # Freeing them is much faster now than after the op has read the weights.
        return seen

    def undo(self) -> None:
        """Reverse `extend`."""
        for place in self.sliding:
            self.layers[place].cumulative_length -= self.count
        self._store([rows[:, :, : -self.count] for rows in self.longer])

    def _store(self, tensors: list[Tensor]) -> None:
        for layer, keys, values in zip(self.layers, tensors[::2], tensors[1::2], strict=True):
            layer.keys, layer.values = keys, values


def _continues(past: Tensor, new: object, count: int) -> bool:
    if type(new) is not Tensor or new.dtype is not past.dtype or new.device != past.device:
        return False
    batch, heads, _, size = past.shape
    return new.shape == (batch, heads, count, size)


def _update(cache: Cache, /, *args: Any, **kwargs: object) -> tuple[Tensor, Tensor]:
    """Replace `cache.update(keys, values, index, ...)`."""
    if is_plain_inference() and len(args) >= 3 and type(args[0]) is Tensor and args[0].dim() == 4:
        new_keys, new_values, index = args[:3]
        count = new_keys.shape[2]
        if (
            count
            and is_ordinary(new_keys)
            and type(index) is int
            and (growth := Growth(cache, count)).add(index)
            and _continues(growth.layers[0].keys, new_keys, count)
            and _continues(growth.layers[0].values, new_values, count)
        ):
            keys, values = growth.extend()
            keys[:, :, -count:], values[:, :, -count:] = new_keys, new_values
            return keys, values
    return cache.update(*args, **kwargs)


class GrowingCache(Rule):
    """Sends a cache's updates through `_update`, which looks at the cache on each call."""

    op = OP

    def edit(self, copy: Copy) -> None:
        def edit(node: ast.AST) -> ast.AST:
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name("cache" | "past_key_values") as cache, "update"),
                    [_, _, _, *_],
                ):
                    copy.use([OP])
                    node.func = source.expression(copy.refer(_update), node)
                    node.args.insert(0, cache)
            return node

        source.edited(copy.tree, edit)
