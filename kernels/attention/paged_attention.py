"""Attention over a paged cache on the NPU: `attention`'s prefill and decoding, with a block table.

A launch cannot raise an error, so every number that it reads is first brought into its range. A
last loop then overwrites with NaN the result of each sequence that had one outside it.
"""

import functools
import math
from dataclasses import dataclass, replace

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    TILE_ELEMENTS,
    Band,
    capped,
    causal_triangle,
    check_head_limits,
    sink_rows,
    tile_elements,
    window,
)
from pypto_ops.kernels.attention._decoding import (
    MOST_FOLDED_SPANS,
    MOST_ROWS,
    Decoder,
    HeadSpec,
    Split,
    scratch,
    sink_column,
)
from pypto_ops.kernels.attention._prefill import Heads, PrefillBlock, Rows
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    excess,
    jit_options,
    largest_divisor,
    no_combine_axis,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.attention._attention_reference import scale_or_default

SPLITS = (Split(512, 1), Split(1024, MOST_FOLDED_SPANS))
PREFILL_ROWS, PREFILL_KEYS = 128, 512
# The bytes of a step's keys in prefill. Wide heads have fewer keys in a step.
PREFILL_BYTES = 256 << 10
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

    def pieces_of(self, keys: int) -> int:
        """``keys`` rounded down to whole pieces, and at most MOST_PIECES of them."""
        return self.piece * min(keys // self.piece, MOST_PIECES)

    def span(self, keys: int) -> int:
        return self.pieces_of(self.heads.fitted(keys))

    @property
    def splits(self) -> list[Split]:
        return [Split(self.span(split.keys), split.spans) for split in SPLITS]

    def most_covered(self, keys: int, window: int | None) -> int:
        """The most that `Pages.covered` can be, with a table that holds ``keys`` keys."""
        return keys if window is None else min(keys, window + self.piece - 1)

    @property
    def sharing(self) -> int:
        """The heads of a token that share a block of queries in prefill."""
        return largest_divisor(self.heads.group, PREFILL_ROWS)

    @property
    def prefill_block(self) -> PrefillBlock:
        keys = self.pieces_of(min(PREFILL_KEYS, PREFILL_BYTES // self.heads.key_bytes))
        elements = tile_elements(self.heads.softcap)
        # The pieces are best joined in one task, unless the softmax's would then be too large.
        is_light = self.heads.softcap is None and self.heads.value_size <= PREFILL_KEYS
        return PrefillBlock(PREFILL_ROWS, keys, 8 if is_light else 4, elements)

    def short_block(self, window: int | None) -> PrefillBlock | None:
        """The least block whose one step holds the windows of all its queries, if there is one."""
        if window is None:
            return None
        reach = window + PREFILL_ROWS // self.sharing - 1
        keys, block = (math.ceil((reach - 1) / self.piece) + 1) * self.piece, self.prefill_block
        return replace(block, keys=keys) if keys <= block.keys else None

    @property
    def decoding_steps_in_flight(self) -> int:
        keys = self.heads.together * aligned(self.splits[-1].keys, itemsize=1)
        return steps_within_workspace(keys * (2 * self.heads.key_bytes + 8 * self.heads.rows))


def within(number: pypto.SymbolicScalar, most: pypto.SymInt) -> pypto.SymbolicScalar:
    """From 0 to ``most``, whether `max` is signed or not.

    The result must not be a bare `min`: PyPTO 0.2.1 drops an operand of a `min` of a `min`.
    """
    return number.max(0) - excess(number, most)


def _is_outside(number: pypto.SymbolicScalar, most: pypto.SymInt) -> pypto.SymbolicScalar:
    """1 unless ``number`` is from 0 to ``most``. Only the scheduler evaluates it, in signed
    integers."""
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
        return within(self.lengths[sequence], self.table.shape[1] * self.layout.block_size)

    def _is_bad(self, sequence: pypto.SymInt, entry: pypto.SymInt) -> pypto.SymbolicScalar:
        blocks = self.key.shape[0] // self.layout.block_size
        return _is_outside(self.table[sequence, entry], blocks - 1)

    def mark_if_bad(
        self,
        sequence: pypto.SymInt,
        out: pypto.Tensor,
        first: pypto.SymInt,
        rows: pypto.SymInt,
        begin: pypto.SymInt = 0,
        planes: int = 1,
    ) -> None:
        """Sets a sequence's rows of the result to NaN, if its length or a used entry is bad.

        Its keys are used from ``begin`` on, and it has rows in each of the result's ``planes``.
        For a valid sequence only the scheduler runs. It carries no value from step to step, so the
        NaNs are written once for each run of bad entries, each time after all earlier tasks.
        """
        block_size = self.layout.block_size
        skipped = begin // block_size
        used = excess((self.length(sequence) + block_size - 1) // block_size, skipped)
        bad_length = _is_outside(self.lengths[sequence], self.table.shape[1] * block_size)
        for index in pypto.loop((used * (1 - bad_length)).max(bad_length)):
            entry = index + skipped * (1 - bad_length)
            continues = index.min(1) * self._is_bad(sequence, excess(entry, 1))
            for _ in pypto.loop((self._is_bad(sequence, entry) * (1 - continues)).max(bad_length)):
                tiles = (rows + MOST_ROWS - 1) // MOST_ROWS
                for tile in pypto.loop(tiles * planes, submit_before_loop=True):
                    plane, row = tile % planes, tile // planes * MOST_ROWS
                    corner = plane * (out.shape[0] // planes) + first + row
                    fill(out, corner, (rows - row).min(MOST_ROWS), math.nan)

    def read(
        self,
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        start: pypto.SymInt,
        keys: pypto.SymInt,
        span: int,
        skipped: pypto.SymbolicScalar | None = None,
    ) -> list[pypto.Tensor]:
        """A key head's keys and values, each gathered into one matrix for a product.

        ``start`` begins a piece. The first ``skipped`` of the ``keys`` are left out.
        """
        place = sequence, head, start, keys, span, skipped
        return [self.joined(cache, *place) for cache in (self.key, self.value)]

    def joined(
        self,
        cache: pypto.Tensor,
        sequence: pypto.SymInt,
        head: pypto.SymInt,
        start: pypto.SymInt,
        keys: pypto.SymInt,
        span: int,
        skipped: pypto.SymbolicScalar | None = None,
    ) -> pypto.Tensor:
        piece, block_size = self.layout.piece, self.layout.block_size
        size = cache.shape[1] // self.layout.key_heads
        shape = [aligned(span, itemsize=1), aligned(size)]
        joined = pypto.tensor([shape[0] + (0 if skipped is None else piece), shape[1]], cache.dtype)
        pypto.set_vec_tile_shapes(piece, aligned(size))
        for offset in range(0, span, piece):
            entry = (self.table.shape[1] - 1).min((start + offset) // block_size)
            block = within(self.table[sequence, entry], cache.shape[0] // block_size - 1)
            corner = [block * block_size + (start + offset) % block_size, head * size]
            valid = [excess(keys, offset).min(piece), size]
            pypto.assemble(
                window(cache, corner, [piece, aligned(size)], valid), [offset, 0], joined
            )
        first = 0 if skipped is None else skipped
        return window(joined, [first, 0], shape, [keys - first, size])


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

    def covered(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        """Spans begin with a piece."""
        return super().covered(row) + self.begin(row) % self.cache.layout.piece

    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        head = row // self.heads.group % self.cache.layout.key_heads
        place = self._sequence(row), head
        if self.window is None:
            return self.cache.read(*place, start, keys, span)
        skipped = start % self.cache.layout.piece
        return self.cache.read(*place, start - skipped, keys + skipped, span, skipped)

    def attend_all(self, row: pypto.SymInt) -> None:
        super().attend_all(row)
        for _ in pypto.loop(1 - self.length(row).min(1)):
            for offset in self.heads.step_rows:
                fill(self.out, row + offset, self.heads.rows, 0.0)

    def run(self) -> None:
        super().run()
        for sequence in pypto.loop(self.cache.lengths.shape[0]):
            first, tokens = self._tokens(sequence)
            begin: pypto.SymInt = 0
            if self.window is not None:
                begin = excess(self.cache.length(sequence) + 1, tokens + self.window)
            rows = first * self.count, tokens * self.count
            self.cache.mark_if_bad(sequence, self.out, *rows, begin)


@functools.cache
def _decode_kernel(layout: Layout, has_window: bool, sinks_dtype: torch.dtype | None) -> Kernel:
    heads, key_heads, splits = layout.heads, layout.key_heads, layout.splits
    dtype, dynamic = pto_dtype(heads.dtype), pypto.DYNAMIC

    @pypto.frontend.jit(**jit_options(layout.decoding_steps_in_flight))
    def paged_decode_kernel(
        query: pypto.Tensor([dynamic, heads.size], dtype),
        key: pypto.Tensor([dynamic, key_heads * heads.size], dtype),
        value: pypto.Tensor([dynamic, key_heads * heads.value_size], dtype),
        table: pypto.Tensor([dynamic, dynamic], pypto.DT_INT32),
        lengths: pypto.Tensor([dynamic], pypto.DT_INT32),
        span: pypto.Tensor([dynamic], pypto.DT_BOOL),  # As long as the window, and never read.
        sinks: pypto.Tensor([dynamic, 1], pto_dtype(sinks_dtype or heads.dtype)),
        by_query: pypto.Tensor([dynamic, dynamic], FP32),
        by_span: pypto.Tensor([dynamic, heads.partial_width], FP32),
        out: pypto.Tensor([dynamic, heads.value_size], dtype),
    ):
        no_combine_axis()
        cache = Cache(layout, key, value, table, lengths)
        Pages(
            *(heads, splits, query, by_query, by_span, out, cache),
            window=span.shape[0] if has_window else None,
            sinks=sinks if sinks_dtype is not None else None,
        ).run()

    return paged_decode_kernel


@dataclass(frozen=True)
class _Prefill:
    """The rows of queries and results are [sets, tokens, heads of a set]: see `Layout.sharing`."""

    block: PrefillBlock
    cache: Cache
    query: pypto.Tensor
    starts: pypto.Tensor
    triangle: pypto.Tensor
    window: pypto.SymbolicScalar | None
    sinks: pypto.Tensor | None
    out: pypto.Tensor

    @property
    def sharing(self) -> int:
        return self.cache.layout.sharing

    @property
    def sets(self) -> int:
        layout = self.cache.layout
        return layout.key_heads * layout.heads.group // self.sharing

    def tokens(self, sequence: pypto.SymInt) -> tuple[pypto.SymbolicScalar, pypto.SymbolicScalar]:
        return tokens_of(self.starts, sequence, self.query.shape[0] // (self.sets * self.sharing))

    def band(self, sequence: pypto.SymInt) -> Band:
        shift = self.cache.length(sequence), self.tokens(sequence)[1]
        return Band(self.triangle, *shift, self.window)

    def run(self, is_short: bool) -> None:
        sequences, piece = self.cache.lengths.shape[0], self.cache.layout.piece
        step = self.block.rows // self.sharing
        for index in pypto.loop(sequences * self.sets):
            sequence = index // self.sets
            band, (_, tokens) = self.band(sequence), self.tokens(sequence)
            for token in pypto.loop(0, tokens, step):
                first = band.begin(token) // piece * piece
                reach = band.reach(tokens - excess(tokens, token + step))
                queries = _Queries(self, sequence, index % self.sets, token)
                (queries.attend_at_once if is_short else queries.attend)(reach - first, first)
        for sequence in pypto.loop(sequences):
            first, rows = (each * self.sharing for each in self.tokens(sequence))
            begin = self.band(sequence).begin(0)
            self.cache.mark_if_bad(sequence, self.out, first, rows, begin, self.sets)


class _Queries(Rows):
    """One set of heads, for a sequence's tokens from ``token`` on."""

    def __init__(
        self, launch: _Prefill, sequence: pypto.SymInt, which: pypto.SymInt, token: pypto.SymInt
    ) -> None:
        self.launch, self.heads, sharing = launch, launch.cache.layout.heads, launch.sharing
        self.which, self.token, self.band = which, token, launch.band(sequence)
        self.place = sequence, which * sharing // self.heads.group
        first, tokens = launch.tokens(sequence)
        corner = [which * (launch.query.shape[0] // launch.sets) + (first + token) * sharing, 0]
        query, out = (Heads(each, corner, each.shape[1]) for each in (launch.query, launch.out))
        rows = (tokens - token).min(launch.block.rows // sharing) * sharing
        super().__init__(launch.block, rows, query, out)

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        return self.launch.cache.read(*self.place, start, keys, self.block.keys)

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        """Steps begin with a piece, so either diagonal can lie in any of them."""
        place = self.token, start, [self.rows, keys]
        scores = capped(scores * self.heads.scale, self.heads.softcap)
        return self.band.hide_past(self.band.hide_future(scores, *place), *place)

    def sinks(self) -> pypto.Tensor | None:
        if self.launch.sinks is None:
            return None
        first = self.which * (self.launch.sinks.shape[0] // self.launch.sets)
        return window(self.launch.sinks, [first, 0], self.top.shape, [self.rows, 1])


def tokens_of(
    starts: pypto.Tensor, sequence: pypto.SymInt, tokens: pypto.SymInt
) -> tuple[pypto.SymbolicScalar, pypto.SymbolicScalar]:
    """A sequence's first token, and how many it has."""
    first = within(starts[sequence], tokens)
    return first, excess(within(starts[sequence + 1], tokens), first)


@functools.cache
def _prefill_kernel(
    layout: Layout, has_window: bool, short_block: PrefillBlock | None, has_sinks: bool
) -> Kernel:
    heads, key_heads = layout.heads, layout.key_heads
    dtype, dynamic = pto_dtype(heads.dtype), pypto.DYNAMIC
    block, is_short = short_block or layout.prefill_block, short_block is not None
    joined = aligned(block.keys, itemsize=1) * heads.key_bytes
    if is_short:
        step_bytes = 2 * joined + 4 * block.rows * (2 * aligned(block.keys) + heads.key_bytes)
    else:
        # For each of the four bodies' joined keys and values, PyPTO keeps room for the largest
        # value that a step passes on.
        step_bytes = block.passed_bytes(heads.size, heads.value_size, heads.dtype.itemsize)
        step_bytes += 8 * max(joined, 4 * block.rows * aligned(heads.value_size))

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def paged_prefill_kernel(
        query: pypto.Tensor([dynamic, heads.size], dtype),
        key: pypto.Tensor([dynamic, key_heads * heads.size], dtype),
        value: pypto.Tensor([dynamic, key_heads * heads.value_size], dtype),
        table: pypto.Tensor([dynamic, dynamic], pypto.DT_INT32),
        lengths: pypto.Tensor([dynamic], pypto.DT_INT32),
        span: pypto.Tensor([dynamic], pypto.DT_BOOL),  # As long as the window, and never read.
        sinks: pypto.Tensor([dynamic, 1], FP32),
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        triangle: pypto.Tensor([dynamic, dynamic], pypto.DT_BOOL),
        out: pypto.Tensor([dynamic, heads.value_size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        pypto.set_pass_options(
            vec_nbuffer_setting={-2: 1, -1: block.tiles_per_task}, cube_nbuffer_setting={-1: 2}
        )
        cache = Cache(layout, key, value, table, lengths)
        scoring = span.shape[0] if has_window else None, sinks if has_sinks else None
        _Prefill(block, cache, query, starts, triangle, *scoring, out).run(is_short)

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
    tokens, count, size = query.shape
    _, block_size, key_heads, value_size = value_cache.shape
    check_head_limits(query.dtype, block_table.numel(), size, value_size)
    check_size(
        query, key_cache, value_cache, block_table, query[..., :1].expand(-1, -1, value_size)
    )
    scale, keys = scale_or_default(query, scale), block_table.shape[1] * block_size
    layout = Layout(
        HeadSpec.of(query, key_heads, value_size, scale, softcap), key_heads, block_size
    )
    caches = (as_rows(cache.flatten(2)) for cache in (key_cache, value_cache))
    span = query.new_empty(min(window or 1, keys), dtype=torch.bool)
    shared = *caches, block_table.contiguous(), lengths.contiguous(), span
    if query_starts is None:
        rows, out = as_rows(query), query.new_empty(tokens * count, value_size)
        partials = scratch(rows, layout.heads, layout.splits, layout.most_covered(keys, window))
        column = sink_column(sinks, query)
        kernel = _decode_kernel(layout, window is not None, None if sinks is None else column.dtype)
        launch(kernel, rows, *shared, column, *partials, out)
        return out.view(tokens, count, value_size)
    sharing, sets = layout.sharing, count // layout.sharing
    rows = as_rows(query.unflatten(1, (sets, sharing)).transpose(0, 1))
    column = sink_rows(sinks, query, sets, PREFILL_ROWS // sharing).view(-1, 1)
    tables = query_starts.contiguous(), causal_triangle(query.device, sharing)
    # No step writes the tokens that belong to no sequence, or that see no key.
    out = query.new_zeros(sets, tokens, sharing * value_size)
    kernel = _prefill_kernel(
        layout, window is not None, layout.short_block(window), sinks is not None
    )
    launch(kernel, rows, *shared, column, *tables, out.view(-1, value_size))
    return out.transpose(0, 1).contiguous().view(tokens, count, value_size)
