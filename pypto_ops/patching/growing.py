"""Lets transformers' dynamic caches grow in place, where they would copy themselves for each token.

The cache stays a stock object, and nothing is kept beside it. Its keys and values become the first
rows of larger buffers, which their strides describe. A buffer is written to only while the cache
holds the one tensor that uses it, so nobody else can tell that a step made no copy.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops.patching import source

OP = "growing_cache"

# The digests of `update` in Cache, DynamicLayer and DynamicSlidingWindowLayer.
_CACHE, _FULL, _SLIDING = "c420d988a011b2a9", "2dd52dd14e709993", "0885d7f79b341528"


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
    if source.stock_digest(getattr(type(cache), "update", None)) != _CACHE:
        return None
    if "update" in cache.__dict__ or cache.offloading or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    if source.stock_digest(getattr(type(layer), "update", None)) not in (_FULL, _SLIDING):
        return None
    if "update" in layer.__dict__ or not layer.is_initialized:
        return None
    for past in layer.keys, layer.values:
        if type(past) is not Tensor or past.dtype != like.dtype or past.device != like.device:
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
    if (
        past.stride() == strides
        and start + (length + count) * size <= capacity * size
        # One use is `past`, and the other `storage`. Memory that is fixed in size has other owners,
        # such as a file, another process or NumPy.
        and torch._C._storage_Use_Count(storage._cdata) == 2
        and storage.resizable()
        and (not past.is_inference() or torch.is_inference_mode_enabled())
    ):
        return past.as_strided((batch, heads, length + count, size), strides)
    # An NPU's kernels read whole tiles, so the spare rows are many and hold no NaN.
    step = 16 if past.is_cpu else 256
    buffer = past.new_empty(batch, heads, -(-(length + count) * 9 // (8 * step)) * step, size)
    buffer[:, :, :length] = past
    buffer[:, :, length:] = 0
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
    if source.stock_digest(type(layer).update) == _SLIDING:
        layer.cumulative_length += count
        kept = layer.sliding_window - 1
        if layer.record_past:
            return keys[:, :, -kept - count :], values[:, :, -kept - count :]
        layer.keys, layer.values = keys[:, :, -kept:], values[:, :, -kept:]
    return keys, values


def whole_buffer(rows: Tensor) -> tuple[Tensor, int]:
    """Return the contiguous buffer behind an `extended` tensor, and the row where that starts."""
    batch, heads, _, size = rows.shape
    shape = batch, heads, rows.stride(1) // size, size
    return rows.as_strided(shape, rows.stride(), 0), rows.storage_offset() // size


def _continues(past: Tensor, new: Any, count: int) -> bool:
    alike = type(new) is Tensor and new.dtype == past.dtype and new.device == past.device
    return alike and new.shape == (*past.shape[:2], count, past.shape[3])


def update(any_device: bool, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `cache.update(keys, values, index, ...)`."""
    if is_plain_inference() and len(args) >= 3 and type(args[0]) is Tensor and args[0].dim() == 4:
        new_keys, new_values, index = args[:3]
        is_wanted, count = any_device or new_keys.is_cpu, new_keys.shape[2]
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
