"""Lets transformers' dynamic caches grow in place, where they would copy themselves for each token.

The cache stays a stock object. Its keys and values become some rows of larger buffers, which their
strides describe. A buffer is written to only while the cache holds the one tensor that uses it, so
nobody else can tell that a step made no copy. Its other rows are zero, since a pickle holds
them too.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops import policy
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers import upstream

OP = "growing_cache"

# The attribute in which a buffer's storage keeps the range of its rows that are not zero. It is in
# no copy or pickle, so a buffer from anywhere else is not written to.
_WRITTEN = "pypto_rows"


def _cache_facts(update: Any) -> list[Fact]:
    return upstream.relied_on("Cache.update", update)


def _full_facts(update: Any) -> list[Fact]:
    return upstream.relied_on("DynamicLayer.update", update)


def _sliding_facts(update: Any) -> list[Fact]:
    return upstream.relied_on("DynamicSlidingWindowLayer.update", update)


def _recording_facts(update: Any) -> list[Fact]:
    """Before transformers 5.18, a sliding layer that keeps its past returns all of it."""
    return upstream.relied_on("DynamicSlidingWindowLayer.update", update, since=(5, 18))


def _is_sliding(layer: Any) -> bool:
    return "sliding_window" in layer.__dict__


def is_plain_inference() -> bool:
    """Tell whether nothing records or transforms this call."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def growable_layer(cache: Any, index: int, like: Tensor) -> Any:
    """Return the cache's layer if it can grow by tensors of this dtype and device, or None."""
    if guards.proven(_cache_facts, getattr(type(cache), "update", None)).fails(None):
        return None
    if "update" in cache.__dict__ or cache.offloading or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    prove = _full_facts
    if _is_sliding(layer):
        prove = _recording_facts if layer.__dict__.get("record_past") else _sliding_facts
    if guards.proven(prove, getattr(type(layer), "update", None)).fails(None):
        return None
    if "update" in layer.__dict__ or not layer.is_initialized:
        return None
    for past in layer.keys, layer.values:
        if type(past) is not Tensor or past.dtype is not like.dtype:
            return None
        if not (past.is_cpu if like.is_cpu else past.device == like.device):
            return None
        if past.dim() != 4 or not past.numel():
            return None
    return layer


def _with_room(past: Tensor, count: int) -> Tensor:
    """Return the detached `past`, or a copy, with `count` more rows that are free to be written."""
    batch, heads, length, size = past.shape
    storage, start = past.untyped_storage(), past.storage_offset()
    capacity = storage.nbytes() // (batch * heads * size * past.itemsize)
    strides = heads * capacity * size, capacity * size, size, 1
    first, written = start // size, getattr(storage, _WRITTEN, None)
    end = first + length + count
    if (
        written is not None
        and past.stride() == strides
        and start % size == 0
        and end <= capacity
        # One use is `past`, and the other `storage`. Memory that is fixed in size has other owners,
        # such as a file, another process or NumPy.
        and torch._C._storage_Use_Count(storage._cdata) == 2
        and storage.resizable()
        and (not past.is_inference() or torch.is_inference_mode_enabled())
    ):
        # Stock code would now drop the rows that were cropped, or have left a window.
        if written[0] < first or end < written[1]:
            buffer = past.as_strided((batch, heads, capacity, size), strides, 0)
            for stale in (slice(written[0], first), slice(end, written[1])):
                if stale.start < stale.stop:
                    buffer[:, :, stale].zero_()
        setattr(storage, _WRITTEN, (first, end))
        return past.as_strided((batch, heads, length + count, size), strides)
    # An NPU's kernels read whole tiles, so the spare rows are many and hold no NaN.
    step = 16 if past.is_cpu else 256
    buffer = past.new_empty(batch, heads, -(-(length + count) * 9 // (8 * step)) * step, size)
    buffer[:, :, :length] = past
    buffer[:, :, length:] = 0
    setattr(buffer.untyped_storage(), _WRITTEN, (0, length + count))
    return buffer[:, :, : length + count]


def extended(layer: Any, count: int) -> tuple[Tensor, Tensor]:
    """Return the layer's keys and values, with `count` rows at the end that are yet to be written.

    The caller must hold neither tensor, or they are copied.
    """
    # A new tensor takes the old one's place, so that whoever still has that, or its base, counts
    # as a user of the storage.
    layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
    return _with_room(layer.keys, count), _with_room(layer.values, count)


def commit(layer: Any, keys: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Finish the layer's `update`, once the `extended` tensors have been written."""
    layer.keys, layer.values = keys, values
    if _is_sliding(layer):
        layer.cumulative_length += count
        kept = layer.sliding_window - 1
        if layer.__dict__.get("record_past"):
            return keys[:, :, -kept - count :], values[:, :, -kept - count :]
        layer.keys, layer.values = keys[:, :, -kept:], values[:, :, -kept:]
    return keys, values


def whole_buffer(rows: Tensor) -> tuple[Tensor, int]:
    """Return the contiguous buffer behind an `extended` tensor, and the row where that starts."""
    batch, heads, _, size = rows.shape
    shape = batch, heads, rows.stride(1) // size, size
    return rows.as_strided(shape, rows.stride(), 0), rows.storage_offset() // size


def _continues(past: Tensor, new: Any, count: int) -> bool:
    batch, heads, _, size = past.shape
    alike = type(new) is Tensor and new.dtype is past.dtype and new.device == past.device
    return alike and new.shape == (batch, heads, count, size)


def _update(is_named: bool, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `cache.update(keys, values, index, ...)`."""
    if is_plain_inference() and len(args) >= 3 and type(args[0]) is Tensor and args[0].dim() == 4:
        new_keys, new_values, index = args[:3]
        is_wanted, count = policy.uses(OP, new_keys, is_named), new_keys.shape[2]
        layer = growable_layer(cache, index, new_keys) if is_wanted and count else None
        if (
            layer is not None
            and _continues(layer.keys, new_keys, count)
            and _continues(layer.values, new_values, count)
        ):
            keys, values = extended(layer, count)
            keys[:, :, -count:], values[:, :, -count:] = new_keys, new_values
            return commit(layer, keys, values, count)
    return cache.update(*args, **kwargs)


class GrowingCache(Rule):
    """Sends a cache's updates through `_update`, which looks at the cache on each call."""

    op = OP

    def edit(self, copy: Copy) -> None:
        update = functools.partial(_update, copy.choice.options.any_device)

        def edit(node: Any) -> Any:
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name("cache" | "past_key_values") as cache, "update"),
                    [_, _, _, *_],
                ):
                    copy.use([OP])
                    node.func = source.expression(copy.refer(update), node)
                    node.args.insert(0, cache)
            return node

        source.edited(copy.tree, edit)
