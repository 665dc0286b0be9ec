"""Attention on the NPU, by online softmax over blocks of keys.

The kernel sees queries as ``[batch, rows, heads * size]``. In prefill the rows are tokens. In
decoding, each key head is a batch entry of one head, whose rows are the queries of its group.
"""

import functools
import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    cast_to,
    check_matmul_row,
    check_size,
    excess,
    jit_options,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.attention import scale_or_default


@dataclass(frozen=True)
class Block:
    """What a loop step takes of one head.

    The keys are a multiple of the rows, so that the causal diagonal lies in the last step.
    """

    rows: int
    keys: int
    tiles_per_task: int


PREFILL_BLOCK = Block(rows=256, keys=512, tiles_per_task=4)
DECODE_BLOCK = Block(rows=8, keys=1024, tiles_per_task=1)
# fp32 elements in a vector tile.
TILE_ELEMENTS = 16384
# The most bytes of an operand that a cube core loads at once.
LOAD_BYTES = 128 << 10
COMBINE_AXIS = True

MAX_HEAD_SIZE = 1024

# A cube core's buffers for one operand and for the fp32 result.
_OPERAND_BYTES, _RESULT_BYTES = 64 << 10, 128 << 10
_FLOOR = pypto.Element(FP32, torch.finfo(torch.float32).min)

Index = pypto.SymbolicScalar | int


@dataclass(frozen=True)
class _Variant:
    """What is compiled in."""

    dtype: torch.dtype
    block: Block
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
    rows, keys = PREFILL_BLOCK.rows, PREFILL_BLOCK.keys
    return query.new_ones(rows, 2 * keys, dtype=torch.bool).tril(keys)


def _window(
    matrix: pypto.Tensor, corner: list[Index], shape: list[int], valid: list[Index]
) -> pypto.Tensor:
    return pypto.view(matrix, shape, corner, valid_shape=valid)


def _tile_for(block: pypto.Tensor, variant: _Variant) -> None:
    """Whole rows, so that a row's reduction stays in one tile.

    Scores and sums get the same height. Under `combine_axis`, PyPTO misplaces part of a column.
    """
    widest = aligned(max(variant.block.keys, variant.value_size), itemsize=1)
    rows = min(variant.block.rows, 8 * (TILE_ELEMENTS // widest // 8))
    pypto.set_vec_tile_shapes(rows, aligned(block.shape[1], itemsize=1))


def _product(
    left: pypto.Tensor, right: pypto.Tensor, dtype: pypto.DataType, transposed: bool = False
) -> pypto.Tensor:
    """In the largest tiles that a cube core holds, since each load has a fixed cost."""
    rows, depth = left.shape
    columns = right.shape[0 if transposed else 1]
    itemsize = 4 if left.dtype == FP32 else 2
    m = min(rows, 128)
    n = min(columns, _RESULT_BYTES // (4 * m), 512)
    k = min(depth, _OPERAND_BYTES // (max(m, n) * itemsize) // 16 * 16)
    loaded = k * min(-(-depth // k), LOAD_BYTES // _OPERAND_BYTES)
    pypto.set_cube_tile_shapes([m, m], [k, loaded], [n, n])
    return pypto.matmul(left, right, dtype, b_trans=transposed)


def _masked(scores: pypto.Tensor, mask: pypto.Tensor) -> pypto.Tensor:
    if mask.dtype == pypto.DT_BOOL:
        return pypto.where(mask, scores, pypto.Element(FP32, -math.inf))
    return scores + cast_to(mask, FP32)


def _shares(parts: pypto.Tensor, total: pypto.Tensor) -> pypto.Tensor:
    # The top score weighs 1, so only a row that sees nothing has less.
    return parts / pypto.maximum(total, pypto.Element(FP32, 1.0))


@dataclass(frozen=True)
class _Tensors:
    query: pypto.Tensor
    key: pypto.Tensor
    value: pypto.Tensor
    mask: pypto.Tensor
    past: pypto.Tensor
    scales: pypto.Tensor
    out: pypto.Tensor
    batch: Index
    mask_shape: list[Index]


class _Rows:
    """A block of one head's queries, and what it carries from one block of keys to the next."""

    def __init__(self, variant: _Variant, tensors: _Tensors, index: Index, row: Index) -> None:
        self.variant, self.tensors, self.index, self.row = variant, tensors, index, row
        self.entry, self.head = index // variant.heads, index % variant.heads
        all_rows, block_rows = tensors.query.shape[0] // tensors.batch, variant.block.rows
        self.first_row = self.entry * all_rows + row
        self.rows = (all_rows - row).min(block_rows)
        self.top = pypto.tensor([block_rows, 1], FP32)
        self.total = pypto.tensor([block_rows, 1], FP32)
        self.sums = pypto.tensor([block_rows, aligned(variant.value_size)], FP32)

    def _cached(self, cache: pypto.Tensor, start: Index, keys: Index) -> pypto.Tensor:
        variant, size = self.variant, cache.shape[1]
        capacity = cache.shape[0] // (self.tensors.batch * (variant.heads // variant.group))
        corner = [self.index // variant.group * capacity + start, 0]
        return _window(cache, corner, [variant.block.keys, aligned(size)], [keys, size])

    def _scores(self, start: pypto.SymbolicScalar, keys: Index, is_last: bool) -> pypto.Tensor:
        variant, tensors, block = self.variant, self.tensors, self.variant.block
        corner, shape = (
            [self.first_row, self.head * variant.size],
            [block.rows, aligned(variant.size)],
        )
        queries = _window(tensors.query, corner, shape, [self.rows, variant.size])
        scores = _product(queries, self._cached(tensors.key, start, keys), FP32, transposed=True)
        _tile_for(scores, variant)
        scores = scores * _window(tensors.scales, [0, start], [1, block.keys], [1, keys])
        if variant.mask_dtype is not None:
            entries, heads, rows, _ = tensors.mask_shape
            plane = (
                self.entry * entries // tensors.batch * heads + self.head * heads // variant.heads
            )
            if variant.mask_has_rows:
                corner = [plane * rows + self.row, start]
                seen = _window(tensors.mask, corner, scores.shape, [self.rows, keys])
            else:
                seen = _window(tensors.mask, [plane, start], [1, block.keys], [1, keys])
            scores = _masked(scores, seen)
        if variant.is_causal and is_last:
            corner = [0, excess(start + block.keys, self.row)]
            scores = _masked(scores, _window(tensors.past, corner, scores.shape, [self.rows, keys]))
        return scores

    def _carried(self, state: pypto.Tensor, columns: int = 1) -> pypto.Tensor:
        """What the last step left. A `pypto.tensor` does not remember how much of it is valid."""
        return _window(state, [0, 0], state.shape, [self.rows, columns])

    def _write(self, result: pypto.Tensor) -> None:
        corner = [self.first_row, self.head * self.variant.value_size]
        pypto.assemble(result, corner, self.tensors.out)

    def attend(self, start: Index, keys: Index, is_first: bool, is_last: bool) -> None:
        scores = self._scores(start, keys, is_last)
        values = self._cached(self.tensors.value, start, keys)
        # A finite floor gives a row that sees nothing weights of 0, not NaN.
        old_top = _FLOOR if is_first else self._carried(self.top)
        top = pypto.maximum(pypto.amax(scores, -1, keepdim=True), old_top)
        weights = pypto.exp(scores - top)
        total = pypto.sum(weights, -1, keepdim=True)
        if is_first and is_last:  # Dividing early lets the cube write the result.
            shares = cast_to(_shares(weights, total), values.dtype)
            self._write(_product(shares, values, values.dtype))
            return
        sums = _product(cast_to(weights, values.dtype), values, FP32)
        if not is_first:
            fade = pypto.exp(old_top - top)
            total = total + self._carried(self.total) * fade
            _tile_for(sums, self.variant)
            sums = sums + self._carried(self.sums, self.variant.value_size) * fade
        if is_last:
            self._write(cast_to(_shares(sums, total), values.dtype))
        else:
            self.top[:], self.total[:], self.sums[:] = top, total, sums


@functools.cache
def _kernel(variant: _Variant) -> Kernel:
    dtype, mask_dtype = pto_dtype(variant.dtype), variant.mask_dtype or variant.dtype
    mask_type = pypto.DT_BOOL if mask_dtype == torch.bool else pto_dtype(mask_dtype)
    past_type = pypto.DT_BOOL if variant.is_causal else FP32
    heads, size, value_size = variant.heads, variant.size, variant.value_size
    block, dynamic = variant.block, pypto.DYNAMIC
    # A wide head's products are long enough as they are.
    merged = {-1: block.tiles_per_task if max(size, value_size) <= 256 else 1}
    # The scores and their weights, and the sums at each stage.
    passed_bytes = 4 * block.rows * (2 * block.keys + 5 * aligned(value_size))

    @pypto.frontend.jit(**jit_options(steps_within_workspace(passed_bytes)))
    def attention_kernel(
        query: pypto.Tensor([dynamic, heads * size], dtype),
        key: pypto.Tensor([dynamic, size], dtype),
        value: pypto.Tensor([dynamic, value_size], dtype),
        mask: pypto.Tensor([dynamic, dynamic], mask_type),
        # Query and mask again, for their sizes alone. A reshape in the kernel would be a task.
        query_3d: pypto.Tensor([dynamic, dynamic, heads * size], dtype),
        mask_4d: pypto.Tensor([dynamic, dynamic, dynamic, dynamic], mask_type),
        past: pypto.Tensor([dynamic, dynamic], past_type),
        scales: pypto.Tensor([1, dynamic], FP32),  # One for each key in use.
        out: pypto.Tensor([dynamic, heads * value_size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
        pypto.set_pass_options(vec_nbuffer_setting=merged, cube_l1_reuse_setting=merged)
        batch, all_rows, all_keys = query_3d.shape[0], query_3d.shape[1], scales.shape[1]
        tensors = _Tensors(query, key, value, mask, past, scales, out, batch, mask_4d.shape)
        for index in pypto.loop(batch * heads):
            for row in pypto.loop(0, all_rows, block.rows):
                reach = all_keys.min(row + block.rows) if variant.is_causal else all_keys
                queries = _Rows(variant, tensors, index, row)
                for step in pypto.loop((reach + block.keys - 1) // block.keys):
                    start = step * block.keys
                    keys = (reach - start).min(block.keys)
                    if pypto.is_loop_begin(step):
                        if pypto.is_loop_end(step):
                            queries.attend(start, keys, is_first=True, is_last=True)
                        else:
                            queries.attend(start, keys, is_first=True, is_last=False)
                    elif pypto.is_loop_end(step):
                        queries.attend(start, keys, is_first=False, is_last=True)
                    else:
                        queries.attend(start, keys, is_first=False, is_last=False)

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
    if tokens > 1:
        check_matmul_row(heads * size)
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
