"""Attention on the NPU, by online softmax over blocks of keys.

The kernel sees queries as ``[batch, rows, heads * size]``. In prefill the rows are tokens. In
decoding, each key head is a batch entry of one head, whose rows are the queries of its group.
"""

import functools
import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._common import aligned, cast_to, check_size, jit_options, pto_dtype
from pypto_ops.kernels.linear import MAX_MATMUL_ROW
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.attention import scale_or_default

# Query rows and keys in a loop step. The keys are a multiple of the rows, so that the causal
# diagonal always lies in a step's last block.
PREFILL_BLOCK = (128, 512)
DECODE_BLOCK = (16, 512)
# fp32 elements in a vector tile.
TILE_ELEMENTS = 8192
# The most bytes of an operand that a cube core loads at once.
LOAD_BYTES = 128 << 10
COMBINE_AXIS = True

MAX_HEAD_SIZE = 1024

# A cube core's buffers for one operand and for the fp32 result.
_OPERAND_BYTES, _RESULT_BYTES = 64 << 10, 128 << 10
_FP32 = pypto.DT_FP32
_FLOOR = pypto.Element(_FP32, torch.finfo(torch.float32).min)

Index = pypto.SymbolicScalar | int


@dataclass(frozen=True)
class _Variant:
    """What is compiled in."""

    dtype: torch.dtype
    block: tuple[int, int]
    heads: int
    group: int
    size: int
    value_size: int
    is_causal: bool
    mask_dtype: torch.dtype | None
    mask_has_rows: bool


def _capacity(cache: torch.Tensor) -> int | None:
    """The length of the contiguous cache that this is a slice of, if it is one."""
    batch, heads, keys, size = cache.shape
    capacity = keys if batch * heads == 1 else cache.stride(1 if heads > 1 else 0) // size
    steps = (heads * capacity * size, capacity * size, size, 1)
    axes = zip(cache.shape, cache.stride(), steps, strict=True)
    end = (cache.storage_offset() + batch * steps[0]) * cache.itemsize
    fits = keys <= capacity and end <= cache.untyped_storage().nbytes()
    return capacity if fits and all(n == 1 or a == b for n, a, b in axes) else None


def _as_cache(cache: torch.Tensor) -> torch.Tensor:
    """A contiguous ``[batch * heads, at least keys, size]``, in the same memory if it can be."""
    batch, heads, _, size = cache.shape
    capacity = _capacity(cache)
    if capacity is None:
        return cache.contiguous().flatten(0, 1)
    return cache.as_strided((batch * heads, capacity, size), (capacity * size, size, 1))


def _as_blocks(mask: torch.Tensor, batch: int, keys: int, key_heads: int | None) -> torch.Tensor:
    """The mask with the kernel's four axes. ``key_heads`` is given when decoding."""
    for axis in range(3):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    mask = mask.expand(-1, -1, -1, keys)
    if key_heads is not None and mask.shape[1] > 1:
        mask = mask.expand(batch, -1, -1, -1).reshape(batch * key_heads, 1, -1, keys)
    check_size(mask)
    return mask.contiguous()


def _past(query: torch.Tensor) -> torch.Tensor:
    """A triangle of which every block's causal mask is a window.

    PyPTO's own `tril` is unknown to its cost model, so the kernel could not be tuned with it.
    """
    rows, keys = PREFILL_BLOCK
    return query.new_ones(rows, 2 * keys, dtype=torch.bool).tril(keys)


def _window(
    matrix: pypto.Tensor, corner: list[Index], shape: list[int], valid: list[Index]
) -> pypto.Tensor:
    return pypto.view(matrix, shape, corner, valid_shape=valid)


def _carried(state: pypto.Tensor, rows: Index, columns: int) -> pypto.Tensor:
    """What the last step left. A `pypto.tensor` does not remember how much of it is valid."""
    return _window(state, [0, 0], state.shape, [rows, columns])


def _tile_for(block: pypto.Tensor) -> None:
    """Whole rows, so that a row's reduction stays in one tile."""
    rows, width = block.shape
    width = aligned(width, itemsize=1)
    pypto.set_vec_tile_shapes(min(rows, 8 * max(TILE_ELEMENTS // width // 8, 1), 128), width)


def _product(
    left: pypto.Tensor, right: pypto.Tensor, dtype: pypto.DataType, transposed: bool = False
) -> pypto.Tensor:
    """In the largest tiles that a cube core holds, since each load has a fixed cost."""
    rows, depth = left.shape
    columns = right.shape[0 if transposed else 1]
    itemsize = 4 if left.dtype == _FP32 else 2
    m = min(rows, 128)
    n = min(columns, _RESULT_BYTES // (4 * m), 512)
    k = min(depth, _OPERAND_BYTES // (max(m, n) * itemsize) // 16 * 16)
    loaded = k * min(-(-depth // k), LOAD_BYTES // _OPERAND_BYTES)
    pypto.set_cube_tile_shapes([m, m], [k, loaded], [n, n])
    return pypto.matmul(left, right, dtype, b_trans=transposed)


def _masked(scores: pypto.Tensor, mask: pypto.Tensor) -> pypto.Tensor:
    if mask.dtype == pypto.DT_BOOL:
        return pypto.where(mask, scores, pypto.Element(_FP32, -math.inf))
    return scores + cast_to(mask, _FP32)


def _weights(scores: pypto.Tensor, top: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """Each key's weight relative to its row's score ``top``, and each row's total."""
    weights = pypto.exp(scores - top)
    return weights, pypto.sum(weights, -1, keepdim=True)


def _shares(parts: pypto.Tensor, total: pypto.Tensor) -> pypto.Tensor:
    # The top score weighs 1, so only a row that sees nothing has less.
    return parts / pypto.maximum(total, pypto.Element(_FP32, 1.0))


@functools.cache
def _kernel(variant: _Variant) -> Kernel:
    dtype, mask_dtype = pto_dtype(variant.dtype), variant.mask_dtype or variant.dtype
    mask_type = pypto.DT_BOOL if mask_dtype == torch.bool else pto_dtype(mask_dtype)
    heads, group, size, value_size = variant.heads, variant.group, variant.size, variant.value_size
    block_rows, block_keys = variant.block
    width, value_width = aligned(size), aligned(value_size)
    has_mask, mask_has_rows = variant.mask_dtype is not None, variant.mask_has_rows
    is_causal = variant.is_causal
    past_type = pypto.DT_BOOL if is_causal else _FP32
    dynamic = pypto.DYNAMIC

    @pypto.frontend.jit(**jit_options())
    def attention_kernel(
        q: pypto.Tensor([dynamic, heads * size], dtype),
        k: pypto.Tensor([dynamic, size], dtype),
        v: pypto.Tensor([dynamic, value_size], dtype),
        m: pypto.Tensor([dynamic, dynamic], mask_type),
        # The same memory as q and m, for their sizes alone. A reshape here would be a task.
        query: pypto.Tensor([dynamic, dynamic, heads * size], dtype),
        mask: pypto.Tensor([dynamic, dynamic, dynamic, dynamic], mask_type),
        past: pypto.Tensor([dynamic, dynamic], past_type),
        scales: pypto.Tensor([1, dynamic], _FP32),  # One for each key in use.
        out: pypto.Tensor([dynamic, heads * value_size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
        batch, all_rows, all_keys = query.shape[0], query.shape[1], scales.shape[1]
        caches = batch * (heads // group)
        for index in pypto.loop(batch * heads):
            for row in pypto.loop(0, all_rows, block_rows):
                entry, head = index // heads, index % heads
                rows = (all_rows - row).min(block_rows)
                reach = all_keys.min(row + rows) if is_causal else all_keys
                top = pypto.tensor([block_rows, 1], _FP32)
                total = pypto.tensor([block_rows, 1], _FP32)
                sums = pypto.tensor([block_rows, value_width], _FP32)
                for step in pypto.loop((reach + block_keys - 1) // block_keys):
                    start = step * block_keys
                    keys = (reach - start).min(block_keys)
                    corner = [entry * all_rows + row, head * size]
                    queries = _window(q, corner, [block_rows, width], [rows, size])
                    corner = [index // group * (k.shape[0] // caches) + start, 0]
                    key_block = _window(k, corner, [block_keys, width], [keys, size])
                    corner = [index // group * (v.shape[0] // caches) + start, 0]
                    values = _window(v, corner, [block_keys, value_width], [keys, value_size])

                    scores = _product(queries, key_block, _FP32, True)
                    _tile_for(scores)
                    scores = scores * _window(scales, [0, start], [1, block_keys], [1, keys])
                    if has_mask:
                        plane = entry * mask.shape[0] // batch * mask.shape[1]
                        first = (plane + head * mask.shape[1] // heads) * mask.shape[2]
                        if mask_has_rows:
                            seen = _window(m, [first + row, start], scores.shape, [rows, keys])
                        else:
                            seen = _window(m, [first, start], [1, block_keys], [1, keys])
                        scores = _masked(scores, seen)
                    if is_causal:  # noqa: SIM102 - The inner test is made on the device.
                        if pypto.is_loop_end(step):
                            corner = [0, (block_keys + start - row).max(0)]
                            seen = _window(past, corner, scores.shape, [rows, keys])
                            scores = _masked(scores, seen)

                    # A finite floor gives a row that sees nothing weights of 0, not NaN.
                    new_top = pypto.maximum(pypto.amax(scores, -1, keepdim=True), _FLOOR)
                    corner = [entry * all_rows + row, head * value_size]
                    if pypto.is_loop_begin(step):
                        weights, new_total = _weights(scores, new_top)
                        if pypto.is_loop_end(step):  # The only block: the cube writes the result.
                            weights = cast_to(_shares(weights, new_total), dtype)
                            pypto.assemble(_product(weights, values, dtype), corner, out)
                        else:
                            top[:] = new_top
                            total[:] = new_total
                            sums[:] = _product(cast_to(weights, dtype), values, _FP32)
                    else:
                        old_top = _carried(top, rows, 1)
                        new_top = pypto.maximum(new_top, old_top)
                        fade = pypto.exp(old_top - new_top)
                        weights, new_total = _weights(scores, new_top)
                        new_total = new_total + _carried(total, rows, 1) * fade
                        new_sums = _product(cast_to(weights, dtype), values, _FP32)
                        _tile_for(new_sums)
                        new_sums = new_sums + _carried(sums, rows, value_size) * fade
                        if pypto.is_loop_end(step):
                            result = cast_to(_shares(new_sums, new_total), dtype)
                            pypto.assemble(result, corner, out)
                        else:
                            top[:] = new_top
                            total[:] = new_total
                            sums[:] = new_sums

    return attention_kernel


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    pto_dtype(query.dtype)
    batch, heads, tokens, size = query.shape
    _, key_heads, keys, value_size = value.shape
    if keys == 0 or size == 0:
        raise Unsupported("PyPTO takes no empty tensors")
    if max(size, value_size) > MAX_HEAD_SIZE:
        raise Unsupported(f"heads of more than {MAX_HEAD_SIZE} elements do not fit a tile")
    if tokens > 1 and heads * size > MAX_MATMUL_ROW:
        raise Unsupported(f"PyPTO's matmul takes at most {MAX_MATMUL_ROW} elements a token")
    check_size(query, key, value, query[..., :1].expand(-1, -1, -1, value_size))
    keys = min(keys, tokens) if is_causal else keys
    group, decoding = heads // key_heads, tokens == 1
    if decoding:
        rows = query.reshape(batch * key_heads, group, size).contiguous()
    else:
        rows = query.transpose(1, 2).contiguous().flatten(2)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())][..., :keys]
        mask = _as_blocks(mask, batch, keys, key_heads if decoding else None)
    caches = _as_cache(key), _as_cache(value)
    check_size(*caches)
    variant = _Variant(
        dtype=query.dtype,
        block=DECODE_BLOCK if decoding else PREFILL_BLOCK,
        heads=1 if decoding else heads,
        group=1 if decoding else group,
        size=size,
        value_size=value_size,
        is_causal=is_causal and not decoding,
        mask_dtype=None if mask is None else mask.dtype,
        mask_has_rows=mask is not None and mask.shape[2] > 1,
    )
    scales = query.new_full((1, keys), scale_or_default(query, scale), dtype=torch.float32)
    out = query.new_empty(batch, tokens, heads, value_size)
    if mask is None:
        mask = rows[:1, :1, None, :1]  # Never read.
    launch(
        _kernel(variant),
        *(tensor.flatten(0, -2) for tensor in (rows, *caches, mask)),
        rows,
        mask,
        _past(query) if variant.is_causal else scales,
        scales,
        out.view(-1, variant.heads * value_size),
    )
    return out.transpose(1, 2)
