"""Attention over a paged cache on the NPU: `attention`'s two bodies, on keys found by a table.

A launch cannot raise an error, so every number that it reads is first brought into its range.
"""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._attention import (
    causal_triangle,
    check_head_limits,
    hide_future,
    product,
    window,
)
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    check_matmul_row,
    check_size,
    excess,
    jit_options,
    largest_divisor,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._decoding import MOST_SPANS, Decoder, HeadSpec, Split, scratch
from pypto_ops.kernels._prefill import PrefillBlock, Rows
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops._attention_reference import scale_or_default

SPLITS = (Split(512, 1), Split(1024, MOST_SPANS))
PREFILL_ROWS, PREFILL_KEYS = 128, 512
# A step joins at most this many pieces of blocks. Each passes through a vector core whole.
MOST_PIECES = 8
PIECE_KEYS = 256


@dataclass(frozen=True)
class _Layout:
    heads: HeadSpec
    key_heads: int
    block_size: int

    @property
    def piece(self) -> int:
        return largest_divisor(self.block_size, self.heads.fitted(PIECE_KEYS))

    def span(self, keys: int) -> int:
        """Whole pieces, with about so many keys."""
        return self.piece * min(self.heads.fitted(keys) // self.piece, MOST_PIECES)

    @property
    def splits(self) -> list[Split]:
        return [Split(self.span(split.keys), split.spans) for split in SPLITS]


def _within(number: pypto.SymbolicScalar, most: pypto.SymInt) -> pypto.SymbolicScalar:
    """From 0 to ``most``, whether `max` is signed or not."""
    return number.max(0).min(most)


@dataclass
class _Cache:
    layout: _Layout
    key: pypto.Tensor
    value: pypto.Tensor
    table: pypto.Tensor
    lengths: pypto.Tensor

    def length(self, sequence: pypto.SymInt) -> pypto.SymbolicScalar:
        return _within(self.lengths[sequence], self.table.shape[1] * self.layout.block_size)

    def read(
        self,
        cache: pypto.Tensor,
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        start: pypto.SymInt,
        keys: pypto.SymInt,
        span: int,
    ) -> pypto.Tensor:
        """A key head's rows of either cache, side by side as a product needs them."""
        piece, block_size = self.layout.piece, self.layout.block_size
        size = cache.shape[1] // self.layout.key_heads
        joined = pypto.tensor([aligned(span, itemsize=1), aligned(size)], cache.dtype)
        pypto.set_vec_tile_shapes(piece, aligned(size))
        for offset in range(0, span, piece):
            entry = ((start + offset) // block_size).min(self.table.shape[1] - 1)
            block = _within(self.table[sequence, entry], cache.shape[0] // block_size - 1)
            corner = [block * block_size + (start + offset) % block_size, head * size]
            valid = [excess(keys, offset).min(piece), size]
            pypto.assemble(
                window(cache, corner, [piece, aligned(size)], valid), [offset, 0], joined
            )
        return window(joined, [0, 0], joined.shape, [keys, size])


@dataclass
class _Pages(Decoder):
    cache: _Cache

    def _sequence(self, row: pypto.SymInt) -> pypto.SymInt:
        return row // (self.heads.group * self.cache.layout.key_heads)

    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        return self.cache.length(self._sequence(row))

    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        cache = self.cache
        place = self._sequence(row), row // self.heads.group % cache.layout.key_heads
        return [cache.read(rows, *place, start, keys, span) for rows in (cache.key, cache.value)]


@functools.cache
def _decode_kernel(layout: _Layout) -> Kernel:
    heads, key_heads, splits = layout.heads, layout.key_heads, layout.splits
    dtype, dynamic = pto_dtype(heads.dtype), pypto.DYNAMIC
    step_bytes = aligned(splits[-1].keys, itemsize=1) * (2 * heads.key_bytes + 8 * heads.rows)

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def paged_decode_kernel(
        query: pypto.Tensor([dynamic, heads.size], dtype),
        key: pypto.Tensor([dynamic, key_heads * heads.size], dtype),
        value: pypto.Tensor([dynamic, key_heads * heads.value_size], dtype),
        table: pypto.Tensor([dynamic, dynamic], pypto.DT_INT32),
        lengths: pypto.Tensor([dynamic], pypto.DT_INT32),
        by_query: pypto.Tensor([dynamic, dynamic], FP32),
        by_span: pypto.Tensor([dynamic, heads.partial_width], FP32),
        out: pypto.Tensor([dynamic, heads.value_size], dtype),
    ):
        cache = _Cache(layout, key, value, table, lengths)
        _Pages(heads, splits, query, by_query, by_span, out, cache).run(may_be_empty=True)

    return paged_decode_kernel


class _Queries(Rows):
    """``rows_left`` of a sequence's queries remain from ``token`` on."""

    def __init__(
        self,
        block: PrefillBlock,
        cache: _Cache,
        tensors: list[pypto.Tensor],
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        token: pypto.SymInt,
        rows_left: pypto.SymbolicScalar,
    ) -> None:
        (self.query, self.triangle, out), self.heads = tensors, cache.layout.heads
        value_size = self.heads.value_size
        super().__init__(block, rows_left, value_size, out, [token, head * value_size])
        self.cache, self.place = cache, (sequence, head // self.heads.group)
        self.query_corner = [token, head * self.heads.size]
        self.length, self.rows_left = cache.length(sequence), rows_left
        self.reach = excess(self.length + self.rows, rows_left)

    def values(self, start: pypto.SymInt, keys: pypto.SymInt) -> pypto.Tensor:
        return self.cache.read(self.cache.value, *self.place, start, keys, self.block.keys)

    def scores(self, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool) -> pypto.Tensor:
        size, key = self.heads.size, self.cache.key
        shape = [self.block.rows, aligned(size)]
        queries = window(self.query, self.query_corner, shape, [self.rows, size])
        joined = self.cache.read(key, *self.place, start, keys, self.block.keys)
        scores = product(queries, joined, FP32, transposed=True)
        self.tile_for(scores)
        # The first query is at length - rows_left, which may be negative, so both are moved up.
        positions = self.length, start + self.rows_left
        return hide_future(scores * self.heads.scale, self.triangle, *positions, [self.rows, keys])


@functools.cache
def _prefill_kernel(layout: _Layout) -> Kernel:
    heads, key_heads = layout.heads, layout.key_heads
    dtype, dynamic, count = pto_dtype(heads.dtype), pypto.DYNAMIC, heads.group * key_heads
    block = PrefillBlock(PREFILL_ROWS, layout.span(PREFILL_KEYS), tiles_per_task=1)
    step_bytes = block.passed_bytes(heads.value_size) + 2 * block.keys * heads.key_bytes

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def paged_prefill_kernel(
        query: pypto.Tensor([dynamic, count * heads.size], dtype),
        key: pypto.Tensor([dynamic, key_heads * heads.size], dtype),
        value: pypto.Tensor([dynamic, key_heads * heads.value_size], dtype),
        table: pypto.Tensor([dynamic, dynamic], pypto.DT_INT32),
        lengths: pypto.Tensor([dynamic], pypto.DT_INT32),
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        triangle: pypto.Tensor([dynamic, dynamic], pypto.DT_BOOL),
        out: pypto.Tensor([dynamic, count * heads.value_size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        cache, tensors = _Cache(layout, key, value, table, lengths), [query, triangle, out]
        for index in pypto.loop(lengths.shape[0] * count):
            sequence, head = index // count, index % count
            first = _within(starts[sequence], query.shape[0])
            tokens = excess(_within(starts[sequence + 1], query.shape[0]), first)
            for row in pypto.loop(0, tokens, block.rows):
                rows = _Queries(block, cache, tensors, sequence, head, first + row, tokens - row)
                rows.attend(rows.reach)

    return paged_prefill_kernel


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    query_starts: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    tokens, count, size = query.shape
    _, block_size, key_heads, value_size = value_cache.shape
    check_head_limits(query.dtype, block_table.numel(), size, value_size)
    check_size(
        query, key_cache, value_cache, block_table, query[..., :1].expand(-1, -1, value_size)
    )
    scale = scale_or_default(query[None], scale)
    heads = HeadSpec(query.dtype, count // key_heads, size, value_size, scale)
    layout = _Layout(heads, key_heads, block_size)
    caches = (as_rows(cache.flatten(2)) for cache in (key_cache, value_cache))
    shared = *caches, block_table.contiguous(), lengths.contiguous()
    if query_starts is None:
        rows, out = as_rows(query), query.new_empty(tokens * count, value_size)
        partials = scratch(rows, heads, layout.splits, block_table.shape[1] * block_size)
        launch(_decode_kernel(layout), rows, *shared, *partials, out)
    else:
        check_matmul_row(count * size)
        # No step writes the tokens that belong to no sequence, or that see no key.
        rows, out = as_rows(query.flatten(1)), query.new_zeros(tokens, count * value_size)
        tables = query_starts.contiguous(), causal_triangle(query.device)
        launch(_prefill_kernel(layout), rows, *shared, *tables, out)
    return out.view(tokens, count, value_size)
