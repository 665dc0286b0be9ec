"""The write into a paged cache on the NPU, a token to a loop step."""

import functools

import pypto
import torch

from pypto_ops.core.overlap import check_apart
from pypto_ops.kernels.shared.common import (
    MOST_STEPS_IN_FLIGHT,
    aligned,
    as_rows,
    check_size,
    jit_options,
    no_combine_axis,
    pto_dtype,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# A token's heads pass through a core whole.
MAX_TOKEN_BYTES = 64 << 10


def _is_inside(
    words: pypto.Tensor, token: pypto.SymbolicScalar, slots: pypto.SymInt
) -> pypto.SymInt:
    """1 if a token's slot exists, and otherwise 0.

    Only the scheduler evaluates it. Each word is clamped first, or the sums could overflow.
    """
    slot = words[token, 0].max(-1).min(slots)
    inside = (slot + 1).min(1) * (slots - slot).min(1)
    if words.shape[1] == 1:
        return inside
    high = words[token, 1].max(-1).min(1)
    return inside * (1 - high * high)


def _copy(
    rows: pypto.Tensor, token: pypto.SymInt, cache: pypto.Tensor, slot: pypto.SymInt, is_value: bool
) -> None:
    """A cache that is wider than the rows holds the keys and then the values."""
    width = rows.shape[1]
    corner = [slot, is_value * (cache.shape[1] - width)]
    pypto.set_vec_tile_shapes(1, aligned(width))
    pypto.assemble(pypto.view(rows, [1, width], [token, 0]), corner, cache)


def write_tokens(rows: list[pypto.Tensor], slots: pypto.Tensor, caches: list[pypto.Tensor]) -> None:
    """``rows`` are the new keys and values, and ``slots`` is from `slot_words`."""
    for token in pypto.loop(rows[0].shape[0]):
        for _ in pypto.loop(_is_inside(slots, token, caches[0].shape[0])):
            for index, (new, cache) in enumerate(zip(rows, caches, strict=True)):
                _copy(new, token, cache, slots[token, 0], is_value=index == 1)


def slot_words(slots: torch.Tensor) -> torch.Tensor:
    """Each slot as a row of int32 words, the low one first: an offset can be read only from
    int32."""
    return slots.contiguous().as_strided((len(slots), 1), (1, 1)).view(torch.int32)


def joint_rows(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    """Two caches of one head as one matrix, if they are the two parts of its rows."""
    blocks, block_size, heads, width = first.shape
    pitch = width + second.shape[3]
    steps = block_size * pitch, pitch, 1
    is_joint = (
        heads == 1
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() == first.storage_offset() + width
        and all(cache[:, :, 0].stride() == steps for cache in (first, second))
    )
    if not is_joint:
        return None
    check_size(rows := first.as_strided((blocks * block_size, pitch), (pitch, 1)))
    return rows


def token_widths(*caches: torch.Tensor) -> list[int]:
    widths = [cache.shape[2] * cache.shape[3] for cache in caches]
    if not all(0 < width * caches[0].itemsize <= MAX_TOKEN_BYTES for width in widths):
        raise Unsupported(f"a token's keys or values must take 1 to {MAX_TOKEN_BYTES} bytes")
    return widths


@functools.cache
def _kernel(
    torch_dtype: torch.dtype, width: int, value_width: int, words: int, is_joint: bool
) -> Kernel:
    dtype, dynamic = pto_dtype(torch_dtype), pypto.DYNAMIC
    pitches = [width + value_width] * 2 if is_joint else [width, value_width]

    @pypto.frontend.jit(**jit_options(MOST_STEPS_IN_FLIGHT))
    def write_paged_cache_kernel(
        key: pypto.Tensor([dynamic, width], dtype),
        value: pypto.Tensor([dynamic, value_width], dtype),
        slots: pypto.Tensor([dynamic, words], pypto.DT_INT32),
        key_cache: pypto.Tensor([dynamic, pitches[0]], dtype),
        value_cache: pypto.Tensor([dynamic, pitches[1]], dtype),
    ):
        no_combine_axis()
        write_tokens([key, value], slots, [key_cache, value_cache])

    return write_paged_cache_kernel


def write_paged_cache(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    check_apart([("key_cache", key_cache), ("value_cache", value_cache)])
    pto_dtype(key.dtype)
    widths = token_widths(key_cache, value_cache)
    check_size(key_cache, value_cache, key, value)
    if len(slots) == 0:
        return
    rows = (as_rows(new.flatten(1)) for new in (key, value))
    words = slot_words(slots)
    if (joint := joint_rows(key_cache, value_cache)) is not None:
        launch(_kernel(key.dtype, *widths, words.shape[1], True), *rows, words, joint, joint)
        return
    dense = key_cache.contiguous(), value_cache.contiguous()
    targets = (cache.view(-1, width) for cache, width in zip(dense, widths, strict=True))
    launch(_kernel(key.dtype, *widths, words.shape[1], False), *rows, words, *targets)
    for cache, written in zip((key_cache, value_cache), dense, strict=True):
        if written is not cache:
            cache.copy_(written)
