"""Attention for one query per sequence, on a dense or a paged KV cache.

A loop step takes the queries that share a key head through one span of keys: a product, a softmax
and a product. No step waits for another. If a sequence has several spans, each leaves its sums, top
score and total in a *slot* of scratch memory, and a last loop merges them.

A sequence with more spans than slots alternates between the two halves of the slots. Each half is
*folded* into one further slot while the other is being filled, and the last loop merges those.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    FLOOR,
    TILE_ELEMENTS,
    capped,
    check_scale,
    exceeds,
    is_ragged,
    product,
    shares,
    window,
)
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    barrier,
    cast_to,
    check_size,
    excess,
    largest_divisor,
    own_task,
    staged,
)
from pypto_ops.npu.records import Unsupported

MOST_ROWS = 16
# The spans of a query are merged in one tile.
MOST_SPANS = 128
_FOLD = MOST_SPANS // 2
MOST_FOLDED_SPANS = _FOLD * MOST_SPANS
# A span's length is given for keys of this many bytes. Larger ones get shorter spans.
KEY_BYTES = 256
# fp32 elements in a block of 32 bytes.
_BLOCK = 8

# As `Decoder.read`.
Reader = Callable[[pypto.SymInt, pypto.SymInt, pypto.SymInt, int], list[pypto.Tensor]]


class Split(NamedTuple):
    """A way to cut a sequence: into at most ``spans`` of ``keys`` each."""

    keys: int
    spans: int

    @property
    def reach(self) -> int:
        return self.keys * self.spans


@dataclass(frozen=True)
class HeadSpec:
    """The heads' compile-time parameters. The scale is one: filling a tensor would be a launch."""

    dtype: torch.dtype
    group: int
    size: int
    value_size: int
    scale: float
    fill_a_tile: bool  # Whether one sequence's queries fill a cube tile.
    together: int = 1  # The sets of `rows` queries in a loop step. They belong to one token.
    softcap: float | None = None

    @classmethod
    def of(
        cls,
        query: torch.Tensor,
        key_heads: int,
        value_size: int,
        scale: float,
        softcap: float | None = None,
    ) -> "HeadSpec":
        count, size = query.shape[1], query.shape[-1]
        fill_a_tile = count >= MOST_ROWS and not is_ragged(size)
        group = count // key_heads
        return cls(query.dtype, group, size, value_size, scale, fill_a_tile, softcap=softcap)

    def __post_init__(self) -> None:
        check_scale(self.scale)

    @property
    def rows(self) -> int:
        """The queries of a product."""
        return largest_divisor(self.group, MOST_ROWS)

    @property
    def step_rows(self) -> range:
        """The first query of each product, counted from that of its step."""
        return range(0, self.together * self.rows, self.rows)

    @property
    def key_bytes(self) -> int:
        return aligned(max(self.size, self.value_size)) * self.dtype.itemsize

    @property
    def top_column(self) -> int:
        return aligned(self.value_size)

    @property
    def partial_width(self) -> int:
        """A span's sums, then a block for its top score and one for its total."""
        return self.top_column + 2 * _BLOCK

    def fitted(self, keys: int) -> int:
        return aligned(min(keys, keys * KEY_BYTES // self.key_bytes), itemsize=1)


def scratch(
    query: torch.Tensor, heads: HeadSpec, splits: Sequence[Split], most_keys: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scratch for the spans' results, viewed with a row for each query and for each slot."""
    if most_keys > splits[-1].reach:
        raise Unsupported(f"the kernel merges the spans of at most {splits[-1].reach} keys")
    spans = max(min(math.ceil(most_keys / split.keys), split.spans) for split in splits)
    slots = spans if spans <= MOST_SPANS else MOST_SPANS + math.ceil(spans / _FOLD)
    shape = len(query), slots * heads.partial_width
    check_size(torch.empty(shape, device="meta"))
    by_query = query.new_empty(shape, dtype=torch.float32)
    return by_query, by_query.view(-1, heads.partial_width)


def sink_column(sinks: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor:
    """For `Decoder.sinks`, with no cast if they have the query's dtype. None gives a stand-in."""
    if sinks is None:
        return query.new_empty(1, 1)
    return (sinks if sinks.dtype == query.dtype else sinks.float()).contiguous().view(-1, 1)


@dataclass
class Decoder(ABC):
    """Queries and results have a row for each head of each sequence.

    A sequence takes the first of ``splits`` that reaches its end. Splits with one span come first.
    """

    heads: HeadSpec
    splits: Sequence[Split]
    query: pypto.Tensor
    by_query: pypto.Tensor
    by_span: pypto.Tensor
    out: pypto.Tensor
    # A query sees only this many of its last keys.
    window: pypto.SymbolicScalar | None = field(default=None, kw_only=True)
    # A row for each of a token's queries, from `sink_column`.
    sinks: pypto.Tensor | None = field(default=None, kw_only=True)

    @abstractmethod
    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        """Where the keys that a query sees end."""

    def begin(self, row: pypto.SymInt) -> pypto.SymInt:
        """The first key that a query sees."""
        return 0 if self.window is None else excess(self.length(row), self.window)

    def covered(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        """How many keys a query's spans must have room for."""
        return self.length(row) if self.window is None else self.length(row) - self.begin(row)

    @abstractmethod
    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        """Keys and values from ``start``, in tiles of ``span`` that a cube core may load whole."""

    def extent(self, row: pypto.SymInt, span: pypto.SymInt, split: Split) -> list[pypto.SymInt]:
        """A span's first key, and how many it has."""
        start = span * split.keys
        keys = (self.covered(row) - start).min(split.keys)
        if self.window is None:
            return [start, keys]
        origin = self.length(row) - self.covered(row)
        unseen = excess(self.begin(row), origin + start)
        return [origin + start + unseen, keys - unseen]

    def hide(
        self, scores: pypto.Tensor, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt
    ) -> pypto.Tensor:
        return scores

    def spans(self, row: pypto.SymInt, which: int) -> pypto.SymbolicScalar:
        """A query's spans in one split, or 0 if it takes another."""
        split, length = self.splits[which], self.covered(row)
        shorter = self.splits[which - 1].reach if which else 0
        is_taken = exceeds(length, shorter) * (1 - exceeds(length, split.reach))
        return is_taken * ((length + split.keys - 1) // split.keys)

    def _scores(self, row: pypto.SymInt, key: pypto.Tensor, keys: pypto.SymInt) -> pypto.Tensor:
        """A cube core loads 16 queries at least, so the last tiles begin early or are staged."""
        rows, size = self.heads.rows, self.heads.size
        if not self.heads.fill_a_tile:
            queries = window(self.query, [row, 0], [rows, aligned(size)], [rows, size])
            return product(staged(queries), key, FP32, transposed=True)
        first = (self.query.shape[0] - MOST_ROWS).min(row)
        queries = pypto.view(self.query, [MOST_ROWS, size], [first, 0])
        scores = pypto.tensor([MOST_ROWS, key.shape[0]], FP32)
        pypto.assemble(product(queries, key, FP32, transposed=True), [0, 0], scores)
        return window(scores, [row - first, 0], [rows, key.shape[0]], [rows, keys])

    def _keep(self, row: pypto.SymInt, slot: pypto.SymInt, *parts: pypto.Tensor) -> None:
        """Stores sums, top and total."""
        heads = self.heads
        for part, column in zip(
            parts, (0, heads.top_column, heads.top_column + _BLOCK), strict=True
        ):
            pypto.assemble(part, [row, slot * heads.partial_width + column], self.by_query)

    def _with_sinks(
        self, row: pypto.SymInt, top: pypto.Tensor, total: pypto.Tensor
    ) -> pypto.Tensor:
        """The total of the queries from ``row`` on. If it overflows, the keys' weights are 0, as
        they should be."""
        if self.sinks is None:
            return total
        sinks = window(self.sinks, [row % self.sinks.shape[0], 0], top.shape, top.shape)
        return total + pypto.exp(cast_to(sinks, FP32) - top)

    def attend(self, row: pypto.SymInt, span: pypto.SymInt, split: Split, read: Reader) -> None:
        for offset in self.heads.step_rows:
            self._attend(row + offset, span, split, read)

    def _attend(self, row: pypto.SymInt, span: pypto.SymInt, split: Split, read: Reader) -> None:
        heads, width = self.heads, aligned(split.keys, itemsize=1)
        start, keys = self.extent(row, span, split)
        # Each product is one task, since the scheduler takes longer over a task than a core does.
        tiles = 8 if heads.softcap is None else 4
        pypto.set_pass_options(cube_l1_reuse_setting={-1: 16}, vec_nbuffer_setting={-1: tiles})
        key, value = read(row, start, keys, split.keys)
        scores = self._scores(row, key, keys)
        pypto.set_vec_tile_shapes(min(heads.rows, TILE_ELEMENTS // 2 // width), width)
        scores = self.hide(capped(scores * heads.scale, heads.softcap), row, start, keys)
        top = pypto.maximum(pypto.amax(scores, -1, keepdim=True), FLOOR)
        weights = pypto.exp(scores - top)
        total = pypto.sum(weights, -1, keepdim=True)
        if split.spans == 1:  # Dividing early lets the cube write the result.
            weights = cast_to(shares(weights, self._with_sinks(row, top, total)), value.dtype)
            pypto.assemble(product(weights, value, value.dtype), [row, 0], self.out)
            return
        sums = product(cast_to(weights, value.dtype), value, FP32)
        self._keep(row, span % MOST_SPANS, sums, top, total)

    def _merged(
        self, row: pypto.SymInt, slot: pypto.SymInt, slots: pypto.SymInt
    ) -> list[pypto.Tensor]:
        """The sums, top and total of some of a query's slots together."""
        heads, first = self.heads, row * (self.by_span.shape[0] // self.query.shape[0]) + slot

        def part(column: int, count: int) -> pypto.Tensor:
            shape = [MOST_SPANS, count if count == 1 else aligned(count)]
            return window(self.by_span, [first, column], shape, [slots, count])

        pypto.set_vec_tile_shapes(MOST_SPANS, 64)
        tops = part(heads.top_column, 1)
        top = pypto.amax(tops, 0, keepdim=True)
        fades = pypto.exp(tops - top)
        total = pypto.sum(part(heads.top_column + _BLOCK, 1) * fades, 0, keepdim=True)
        return [pypto.sum(part(0, heads.value_size) * fades, 0, keepdim=True), top, total]

    def _finish(self, row: pypto.SymInt, spans: pypto.SymbolicScalar) -> None:
        is_folded = exceeds(spans, MOST_SPANS)
        slots = is_folded * ((spans + _FOLD - 1) // _FOLD) + (1 - is_folded) * spans
        sums, top, total = self._merged(row, is_folded * MOST_SPANS, slots)
        total = self._with_sinks(row, top, total)
        pypto.assemble(cast_to(shares(sums, total), self.out.dtype), [row, 0], self.out)

    def _attend_and_fold(
        self, row: pypto.SymInt, spans: pypto.SymbolicScalar, split: Split
    ) -> None:
        for fold in pypto.loop((spans + _FOLD - 1) // _FOLD):
            first = fold * _FOLD
            count = (spans - first).min(_FOLD)
            for span in pypto.loop(count):
                self.attend(row, first + span, split, self.read)
            for _ in pypto.loop(exceeds(spans, MOST_SPANS)):
                for query in pypto.loop(self.heads.step_rows.stop, submit_before_loop=True):
                    with own_task():
                        parts = self._merged(row + query, first % MOST_SPANS, count)
                        self._keep(row + query, MOST_SPANS + fold, *parts)

    def attend_all(self, row: pypto.SymInt) -> None:
        """Every span of the queries from ``row`` on that share a step."""
        for which, split in enumerate(self.splits):
            spans = self.spans(row, which)
            if split.spans > MOST_SPANS:
                self._attend_and_fold(row, spans, split)
                continue
            for span in pypto.loop(spans):
                self.attend(row, span, split, self.read)

    def queries(self, step: int) -> Iterator[pypto.SymInt]:
        """Opens the loops over the queries, and yields every ``step``-th one's row."""
        yield from pypto.loop(0, self.query.shape[0], step)

    def run(self) -> None:
        """Loops of zero or one step serve as branches, which PyPTO does not allow in a helper."""
        for row in self.queries(self.heads.step_rows.stop):
            self.attend_all(row)
        # PyPTO does not know that the two scratch tensors are one, so it must be told to wait.
        merged = [which for which, split in enumerate(self.splits) if split.spans > 1]
        for _ in barrier():
            for row in self.queries(self.heads.together):
                spans: pypto.SymbolicScalar = sum(self.spans(row, which) for which in merged)
                for _ in pypto.loop(spans.min(1)):
                    for offset in range(self.heads.together):
                        with own_task():
                            self._finish(row + offset, spans)
