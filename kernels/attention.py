"""Attention on the NPU, for several queries. attention_decode.py has the kernel for one."""

import functools
from dataclasses import dataclass
from typing import Any

import pypto
import torch

from pypto_ops.kernels._attention import (
    Index,
    cache_rows,
    check_heads,
    first_key,
    mask_type,
    masked,
    product,
    unexpanded,
    window,
)
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    check_matmul_row,
    check_size,
    excess,
    jit_options,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._prefill import Block, Rows
from pypto_ops.kernels.attention_decode import decode
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._attention_reference import forward_reference, scale_or_default

# The keys are a multiple of the rows, so that the causal diagonal lies in the last step.
PREFILL_BLOCK = Block(rows=256, keys=512, tiles_per_task=4)
COMBINE_AXIS = True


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


def _past(query: torch.Tensor) -> torch.Tensor:
    """A triangle of which every block's causal mask is a window.

    PyPTO's own `tril` is unknown to its cost model, so the kernel could not be tuned with it.
    """
    rows, keys = PREFILL_BLOCK.rows, PREFILL_BLOCK.keys
    return query.new_ones(rows, 2 * keys, dtype=torch.bool).tril(keys)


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


class _Queries(Rows):
    def __init__(self, variant: _Variant, tensors: _Tensors, index: Index, row: Index) -> None:
        self.variant, self.tensors, self.index, self.row = variant, tensors, index, row
        self.entry, self.head = index // variant.heads, index % variant.heads
        all_rows = tensors.query.shape[0] // tensors.batch
        self.first_row = self.entry * all_rows + row
        corner = [self.first_row, self.head * variant.value_size]
        super().__init__(variant.block, all_rows - row, variant.value_size, tensors.out, corner)

    def _cached(self, cache: pypto.Tensor, start: Index, keys: Index) -> pypto.Tensor:
        variant, tensors, size = self.variant, self.tensors, cache.shape[1]
        heads = tensors.batch * (variant.heads // variant.group)
        first = first_key(cache, self.index // variant.group, heads, tensors.scales.shape[1])
        return window(cache, [first + start, 0], [variant.block.keys, aligned(size)], [keys, size])

    def values(self, start: Index, keys: Index) -> pypto.Tensor:
        return self._cached(self.tensors.value, start, keys)

    def scores(self, start: pypto.SymbolicScalar, keys: Index, is_last: bool) -> pypto.Tensor:
        variant, tensors, block = self.variant, self.tensors, self.variant.block
        corner, shape = (
            [self.first_row, self.head * variant.size],
            [block.rows, aligned(variant.size)],
        )
        queries = window(tensors.query, corner, shape, [self.rows, variant.size])
        scores = product(queries, self._cached(tensors.key, start, keys), FP32, transposed=True)
        self.tile_for(scores)
        scores = scores * window(tensors.scales, [0, start], [1, block.keys], [1, keys])
        if variant.mask_dtype is not None:
            entries, heads, rows, _ = tensors.mask_shape
            plane = (
                self.entry * entries // tensors.batch * heads + self.head * heads // variant.heads
            )
            if variant.mask_has_rows:
                corner = [plane * rows + self.row, start]
                seen = window(tensors.mask, corner, scores.shape, [self.rows, keys])
            else:
                seen = window(tensors.mask, [plane, start], [1, block.keys], [1, keys])
            scores = masked(scores, seen)
        if variant.is_causal and is_last:
            corner = [0, excess(start + block.keys, self.row)]
            scores = masked(scores, window(tensors.past, corner, scores.shape, [self.rows, keys]))
        return scores


@functools.cache
def _kernel(variant: _Variant) -> Kernel:
    dtype, mask_dtype = pto_dtype(variant.dtype), mask_type(variant.mask_dtype or variant.dtype)
    past_type = pypto.DT_BOOL if variant.is_causal else FP32
    heads, size, value_size = variant.heads, variant.size, variant.value_size
    block, dynamic = variant.block, pypto.DYNAMIC
    # A wide head's products are long enough as they are.
    merged = {-1: block.tiles_per_task if max(size, value_size) <= 256 else 1}

    @pypto.frontend.jit(**jit_options(steps_within_workspace(block.passed_bytes(value_size))))
    def attention_kernel(
        query: pypto.Tensor([dynamic, heads * size], dtype),
        key: pypto.Tensor([dynamic, size], dtype),
        value: pypto.Tensor([dynamic, value_size], dtype),
        mask: pypto.Tensor([dynamic, dynamic], mask_dtype),
        # Query and mask again, for their sizes alone. A reshape in the kernel would be a task.
        query_3d: pypto.Tensor([dynamic, dynamic, heads * size], dtype),
        mask_4d: pypto.Tensor([dynamic, dynamic, dynamic, dynamic], mask_dtype),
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
                queries = _Queries(variant, tensors, index, row)
                queries.attend(reach)

    return attention_kernel


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    if offsets is not None:
        raise Unsupported("the kernel takes no offsets")
    batch, heads, tokens, size = query.shape
    _, key_heads, keys, value_size = value.shape
    check_heads(query.dtype, keys, size, value_size)
    check_size(query, key, value, query[..., :1].expand(-1, -1, -1, value_size))
    keys = min(keys, tokens) if is_causal else keys
    scale = scale_or_default(query, scale)
    if tokens == 1:
        return decode(query, key, value, mask, keys, scale)
    check_matmul_row(heads * size)
    rows = query.transpose(1, 2).contiguous().flatten(2)
    if mask is not None:
        mask = unexpanded(mask, keys)
        check_size(mask)
        mask = mask.contiguous()
    caches = [cache_rows(cache[:, :, :keys]) for cache in (key, value)]
    check_size(*caches)
    variant = _Variant(
        dtype=query.dtype,
        block=PREFILL_BLOCK,
        heads=heads,
        group=heads // key_heads,
        size=size,
        value_size=value_size,
        is_causal=is_causal,
        mask_dtype=None if mask is None else mask.dtype,
        mask_has_rows=mask is not None and mask.shape[2] > 1,
    )
    scales = query.new_full((1, keys), scale, dtype=torch.float32)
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


def attention_forward(*args: Any) -> tuple[torch.Tensor, ...]:
    return attention(*args), *forward_reference(*args)[1:]
