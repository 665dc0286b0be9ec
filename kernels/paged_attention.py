"""Attention over a paged cache on the NPU: `attention`'s two bodies, on keys found by a table.

A launch cannot raise an error, so every number that it reads is first brought into its range. A
last loop then overwrites with NaN the result of each sequence that had one outside it.
"""

import functools
import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._attention import (
    TILE_ELEMENTS,
    causal_triangle,
    check_head_limits,
    hide_future,
    window,
)
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_matmul_row,
    check_size,
    excess,
    jit_options,
    largest_divisor,
    no_combine_axis,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._decoding import (
    MOST_FOLDED_SPANS,
    MOST_ROWS,
    Decoder,
    HeadSpec,
    Split,
    scratch,
)
from pypto_ops.kernels._prefill import Heads, PrefillBlock, Rows
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._attention_reference import scale_or_default

SPLITS = (Split(512, 1), Split(1024, MOST_FOLDED_SPANS))
PREFILL_ROWS, PREFILL_KEYS = 128, 512
# A step joins at most this many pieces of blocks. Each passes through a vector core whole.
MOST_PIECES = 8
PIECE_KEYS = 256


@dataclass(frozen=True)
class Layout:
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

    @property
    def decoding_steps_in_flight(self) -> int:
        keys = self.heads.together * aligned(self.splits[-1].keys, itemsize=1)
        return steps_within_workspace(keys * (2 * self.heads.key_bytes + 8 * self.heads.rows))


def _within(number: pypto.SymbolicScalar, most: pypto.SymInt) -> pypto.SymbolicScalar:
    """From 0 to ``most``, whether `max` is signed or not.

    The result must not be a bare `min`: PyPTO 0.2.1 drops an operand of a `min` of a `min`.
    """
    return number.max(0) - excess(number, most)


def _is_outside(number: pypto.SymbolicScalar, most: pypto.SymInt) -> pypto.SymbolicScalar:
    """1 unless ``number`` is from 0 to ``most``. Only the control flow, which is signed, asks."""
    return excess(number, most).min(1) - number.min(0).max(-1)


def fill(out: pypto.Tensor, first: pypto.SymInt, rows: pypto.SymInt, value: float) -> None:
    """Sets ``rows`` rows from ``first`` on, which must fit a tile."""
    shape = [MOST_ROWS, out.shape[1]]
    pypto.set_vec_tile_shapes(MOST_ROWS, min(aligned(shape[1]), TILE_ELEMENTS // MOST_ROWS))
    filled = pypto.full(shape, value, FP32, valid_shape=[rows, shape[1]])
    pypto.assemble(cast_to(filled, out.dtype), [first, 0], out)


@dataclass
class Cache:
    layout: Layout
    key: pypto.Tensor
    value: pypto.Tensor
    table: pypto.Tensor
    lengths: pypto.Tensor

    def length(self, sequence: pypto.SymInt) -> pypto.SymbolicScalar:
        return _within(self.lengths[sequence], self.table.shape[1] * self.layout.block_size)

    def _is_bad(self, sequence: pypto.SymInt, entry: pypto.SymInt) -> pypto.SymbolicScalar:
        blocks = self.key.shape[0] // self.layout.block_size
        return _is_outside(self.table[sequence, entry], blocks - 1)

    def mark_if_bad(
        self, sequence: pypto.SymInt, out: pypto.Tensor, first: pypto.SymInt, rows: pypto.SymInt
    ) -> None:
        """Sets a sequence's rows of the result to NaN, if its length or a used entry is bad.

        Only the control flow works for a good sequence. It carries no value from step to step, so
        it writes once for each run of bad entries, each time after all earlier tasks.
        """
        block_size = self.layout.block_size
        used = (self.length(sequence) + block_size - 1) // block_size
        bad_length = _is_outside(self.lengths[sequence], self.table.shape[1] * block_size)
        for entry in pypto.loop((used * (1 - bad_length)).max(bad_length)):
            continues = entry.min(1) * self._is_bad(sequence, excess(entry, 1))
            for _ in pypto.loop((self._is_bad(sequence, entry) * (1 - continues)).max(bad_length)):
                for row in pypto.loop(0, rows, MOST_ROWS, submit_before_loop=True):
                    fill(out, first + row, (rows - row).min(MOST_ROWS), math.nan)

    def read(
        self,
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        start: pypto.SymInt,
        keys: pypto.SymInt,
        span: int,
    ) -> list[pypto.Tensor]:
        """A key head's keys and values, side by side as a product needs them."""
        place = sequence, head, start, keys, span
        return [self._joined(cache, *place) for cache in (self.key, self.value)]

    def _joined(
        self,
        cache: pypto.Tensor,
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        start: pypto.SymInt,
        keys: pypto.SymInt,
        span: int,
    ) -> pypto.Tensor:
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
class Pages(Decoder):
    cache: Cache

    @property
    def count(self) -> int:
        """The queries of a token."""
        return self.heads.group * self.cache.layout.key_heads

    def _sequence(self, row: pypto.SymInt) -> pypto.SymInt:
        return row // self.count

    def _tokens(self, sequence: pypto.SymInt) -> tuple[pypto.SymInt, pypto.SymInt]:
        """A sequence's first token, and how many it has."""
        return sequence, 1

    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        return self.cache.length(self._sequence(row))

    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        head = row // self.heads.group % self.cache.layout.key_heads
        return self.cache.read(self._sequence(row), head, start, keys, span)

    def attend_all(self, row: pypto.SymInt) -> None:
        super().attend_all(row)
        for _ in pypto.loop(1 - self.length(row).min(1)):
            for offset in self.heads.step_rows:
                fill(self.out, row + offset, self.heads.rows, 0.0)

    def run(self) -> None:
        super().run()
        for sequence in pypto.loop(self.cache.lengths.shape[0]):
            first, tokens = self._tokens(sequence)
            self.cache.mark_if_bad(sequence, self.out, first * self.count, tokens * self.count)


@functools.cache
def _decode_kernel(layout: Layout) -> Kernel:
    heads, key_heads, splits = layout.heads, layout.key_heads, layout.splits
    dtype, dynamic = pto_dtype(heads.dtype), pypto.DYNAMIC

    @pypto.frontend.jit(**jit_options(layout.decoding_steps_in_flight))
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
        no_combine_axis()
        cache = Cache(layout, key, value, table, lengths)
        Pages(heads, splits, query, by_query, by_span, out, cache).run()

    return paged_decode_kernel


class _Queries(Rows):
    """``rows_left`` of a sequence's queries remain from ``token`` on."""

    def __init__(
        self,
        block: PrefillBlock,
        cache: Cache,
        tensors: list[pypto.Tensor],
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        token: pypto.SymInt,
        rows_left: pypto.SymbolicScalar,
    ) -> None:
        (query, self.triangle, out), self.heads = tensors, cache.layout.heads
        sizes = (query, self.heads.size), (out, self.heads.value_size)
        places = (Heads(matrix, [token, head * size], size) for matrix, size in sizes)
        super().__init__(block, rows_left, *places)
        self.cache, self.place = cache, (sequence, head // self.heads.group)
        self.length, self.rows_left = cache.length(sequence), rows_left
        self.reach = excess(self.length + self.rows, rows_left)

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        return self.cache.read(*self.place, start, keys, self.block.keys)

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        # The first query is at length - rows_left, which may be negative, so both are moved up.
        positions = self.length, start + self.rows_left
        return hide_future(scores * self.heads.scale, self.triangle, *positions, [self.rows, keys])


def tokens_of(
    starts: pypto.Tensor, sequence: pypto.SymInt, tokens: pypto.SymInt
) -> tuple[pypto.SymbolicScalar, pypto.SymbolicScalar]:
    """A sequence's first token, and how many it has."""
    first = _within(starts[sequence], tokens)
    return first, excess(_within(starts[sequence + 1], tokens), first)


@functools.cache
def _prefill_kernel(layout: Layout) -> Kernel:
    heads, key_heads = layout.heads, layout.key_heads
    dtype, dynamic, count = pto_dtype(heads.dtype), pypto.DYNAMIC, heads.group * key_heads
    block = PrefillBlock(PREFILL_ROWS, layout.span(PREFILL_KEYS), tiles_per_task=1)
    step_bytes = block.passed_bytes(heads.size, heads.value_size, heads.dtype.itemsize)
    # For each of the four bodies' joined keys and values, PyPTO keeps room for the largest value
    # that a step carries.
    step_bytes += 8 * block.rows * max(heads.key_bytes, 4 * aligned(heads.value_size))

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
        cache, tensors = Cache(layout, key, value, table, lengths), [query, triangle, out]
        for index in pypto.loop(lengths.shape[0] * count):
            sequence, head = index // count, index % count
            first, tokens = tokens_of(starts, sequence, query.shape[0])
            for row in pypto.loop(0, tokens, block.rows):
                rows = _Queries(block, cache, tensors, sequence, head, first + row, tokens - row)
                rows.attend(rows.reach)
        for sequence in pypto.loop(lengths.shape[0]):
            cache.mark_if_bad(sequence, out, *tokens_of(starts, sequence, query.shape[0]))

    return paged_prefill_kernel


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    query_starts: torch.Tensor | None,
    scale: float | None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    if window is not None or sinks is not None or softcap is not None:
        raise Unsupported("the kernel has no window, sinks or soft cap")
    tokens, count, size = query.shape
    _, block_size, key_heads, value_size = value_cache.shape
    check_head_limits(query.dtype, block_table.numel(), size, value_size)
    check_size(
        query, key_cache, value_cache, block_table, query[..., :1].expand(-1, -1, value_size)
    )
    scale = scale_or_default(query[None], scale)
    heads = HeadSpec.of(query, key_heads, value_size, scale)
    layout = Layout(heads, key_heads, block_size)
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
