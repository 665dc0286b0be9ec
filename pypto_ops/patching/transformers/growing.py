"""Lets transformers' dynamic caches grow in place, where they would copy themselves for each token.

The cache stays a stock object. Its keys and values become some rows of larger buffers, which their
strides describe. A buffer is written to only while the cache holds the one tensor that uses it, so
nobody else can tell that a step made no copy. Its other rows are zero, since a pickle holds
them too. csrc/ops/growing.cpp knows the buffers, and lengthens their rows.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops import policy
from pypto_ops.core.native import native
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers import upstream

OP = "growing_cache"


def _cache_facts(update: Any) -> list[Fact]:
    return upstream.relied_on("Cache.update", update)


def _full_facts(update: Any) -> list[Fact]:
    return upstream.relied_on("DynamicLayer.update", update)


def _sliding_facts(update: Any) -> list[Fact]:
    return upstream.relied_on("DynamicSlidingWindowLayer.update", update)


def _recording_facts(update: Any) -> list[Fact]:
    """Before transformers 5.18, a sliding layer that keeps its past returns all of it."""
    return upstream.relied_on("DynamicSlidingWindowLayer.update", update, since=(5, 18))


def _records_window(layer: Any) -> bool:
    return "sliding_window" in layer.__dict__ and bool(layer.__dict__.get("record_past"))


def is_plain_inference() -> bool:
    """Tell whether nothing records or transforms this call."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


class Growth:
    """Finds the layers of a cache that can grow now, by tensors of the dtype and device of `like`."""

    def __init__(self, cache: Any, like: Tensor) -> None:
        update = getattr(type(cache), "update", None)
        is_known = not guards.proven(_cache_facts, update).fails(None)
        is_plain = is_known and "update" not in cache.__dict__ and not cache.offloading
        self.layers = cache.layers if is_plain else ()
        self.dtype, self.device = like.dtype, None if like.is_cpu else like.device
        self.known: tuple[Any, ...] = ()

    def layer(self, index: int) -> Any:
        if index >= len(self.layers):
            return None
        own, prove = (layer := self.layers[index]).__dict__, _full_facts
        if "sliding_window" in own:
            prove = _recording_facts if own.get("record_past") else _sliding_facts
        if (kind := (type(layer), prove)) != self.known:
            if guards.proven(prove, getattr(type(layer), "update", None)).fails(None):
                return None
            self.known = kind
        if "update" in own or not layer.is_initialized:
            return None
        for past in layer.keys, layer.values:
            if type(past) is not Tensor or past.dtype is not self.dtype:
                return None
            if not (past.is_cpu if self.device is None else past.device == self.device):
                return None
            if past.dim() != 4 or not past.numel():
                return None
        return layer


def _in_new_buffer(past: Tensor, count: int) -> Tensor:
    batch, heads, length, size = past.shape
    # An NPU's kernels read whole tiles, so the spare rows are many and hold no NaN.
    step = 16 if past.is_cpu else 256
    buffer = past.new_empty(batch, heads, -(-(length + count) * 9 // (8 * step)) * step, size)
    buffer[:, :, :length] = past
    buffer[:, :, length:] = 0
    buffer = buffer[:, :, : length + count].detach()
    buffer.untyped_storage()  # Once Python has an object for a storage, that stays one of its uses.
    native.adopt_buffer(buffer)
    return buffer


def extended(layers: list[Any], count: int) -> list[Tensor]:
    """Return each layer's keys and values, with `count` rows at the end that are yet to be written.

    The caller must hold none of those tensors, or they are copied.
    """
    # A new tensor takes the old one's place, so that whoever still has that, or its base, counts
    # as a user of the storage.
    pasts: list[Tensor] = []
    for layer in layers:
        layer.keys, layer.values = both = layer.keys.detach(), layer.values.detach()
        pasts += both
    longer: list[Any] = native.lengthen.default(pasts, count) if pasts else []
    for place, rows in enumerate(longer):
        if rows is None:
            longer[place] = rows = _in_new_buffer(pasts[place], count)
            # The old buffer goes at once, so the cache is never held twice.
            pasts[place] = rows[:, :, :-count]
            setattr(layers[place // 2], ("keys", "values")[place % 2], pasts[place])
    return longer


def seen_rows(layer: Any) -> int:
    """Return how many of a layer's rows its next tokens attend to."""
    length: int = layer.keys.shape[2]
    return min(length, layer.sliding_window - 1) if _records_window(layer) else length


def seen(layers: list[Any], longer: list[Tensor], count: int) -> list[Tensor]:
    """Return what the layers' `update` would, given their `extended` tensors."""
    result = list(longer)
    for place, layer in enumerate(layers):
        if _records_window(layer):
            for each in (2 * place, 2 * place + 1):
                result[each] = longer[each][:, :, -seen_rows(layer) - count :]
    return result


def commit(layers: list[Any], longer: list[Tensor], count: int) -> None:
    """Finish the layers' `update`, once the `extended` tensors have been written."""
    for layer, keys, values in zip(layers, longer[::2], longer[1::2], strict=True):
        if "sliding_window" in layer.__dict__:
            layer.cumulative_length += count
            if not _records_window(layer):
                kept = layer.sliding_window - 1
                keys, values = keys[:, :, -kept:], values[:, :, -kept:]
        layer.keys, layer.values = keys, values


def _continues(past: Tensor, new: Any, count: int) -> bool:
    batch, heads, _, size = past.shape
    alike = type(new) is Tensor and new.dtype is past.dtype and new.device == past.device
    return alike and new.shape == (batch, heads, count, size)


def _update(is_named: bool, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `cache.update(keys, values, index, ...)`."""
    if is_plain_inference() and len(args) >= 3 and type(args[0]) is Tensor and args[0].dim() == 4:
        new_keys, new_values, index = args[:3]
        is_wanted, count = policy.uses(OP, new_keys, is_named), new_keys.shape[2]
        layer = Growth(cache, new_keys).layer(index) if is_wanted and count else None
        if (
            layer is not None
            and _continues(layer.keys, new_keys, count)
            and _continues(layer.values, new_values, count)
        ):
            keys, values = longer = extended([layer], count)
            keys[:, :, -count:], values[:, :, -count:] = new_keys, new_values
            result = seen([layer], longer, count)
            commit([layer], longer, count)
            return tuple(result)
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
