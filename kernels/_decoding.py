"""Attention for one query a sequence, wherever its keys lie.

A loop step takes the queries that share a key head through one span of keys: a product, a softmax
and a product. No step waits for another. If a sequence has several spans, each leaves its sums, top
score and total in scratch memory, and a last loop merges them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels._attention import FLOOR, TILE_ELEMENTS, check_scale, product, shares, window
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    cast_to,
    check_size,
    largest_divisor,
    own_task,
    pto_dtype,
)
from pypto_ops.npu.records import Unsupported

MOST_ROWS = 16
# The spans of a query are merged in one tile.
MOST_SPANS = 128
# A span's length is given for keys of this many bytes. Larger ones get shorter spans.
KEY_BYTES = 256
# fp32 elements in a block of 32 bytes.
_BLOCK = 8


class Split(NamedTuple):
    """A way to cut a sequence: into at most ``spans`` of ``keys`` each."""

    keys: int
    spans: int

    @property
    def reach(self) -> int:
        return self.keys * self.spans


@dataclass(frozen=True)
class HeadSpec:
    """What is compiled in of the heads. The scale is too: filling a tensor would be a launch."""

    dtype: torch.dtype
    group: int
    size: int
    value_size: int
    scale: float

    def __post_init__(self) -> None:
        check_scale(self.scale)

    @property
    def rows(self) -> int:
        """The queries of a step."""
        return largest_divisor(self.group, MOST_ROWS)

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
    """Room for the spans' results: with a row for each query, and again with one for each span."""
    if most_keys > splits[-1].reach:
        raise Unsupported(f"the kernel merges the spans of at most {splits[-1].reach} keys")
    spans = max(min(math.ceil(most_keys / split.keys), split.spans) for split in splits)
    shape = len(query), spans * heads.partial_width
    check_size(torch.empty(shape, device="meta"))
    by_query = query.new_empty(shape, dtype=torch.float32)
    return by_query, by_query.view(-1, heads.partial_width)


@dataclass
class Decoder(ABC):
    """Queries and results have a row for each head of each sequence.

    A sequence takes the first of ``splits`` that reaches its end. Those with one span come first.
    """

    heads: HeadSpec
    splits: Sequence[Split]
    query: pypto.Tensor
    by_query: pypto.Tensor
    by_span: pypto.Tensor
    out: pypto.Tensor

    @abstractmethod
    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        """How many keys a query sees."""

    @abstractmethod
    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        """Keys and values from ``start``, in tiles that hold ``span``."""

    def hide(
        self, scores: pypto.Tensor, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt
    ) -> pypto.Tensor:
        return scores

    def _spans(self, row: pypto.SymInt, which: int) -> pypto.SymbolicScalar:
        """A query's spans in one split, or 0 if it takes another.

        No intermediate value is negative: see `excess`.
        """
        split, length = self.splits[which], self.length(row)
        shorter = self.splits[which - 1].reach if which else 0
        is_taken = (length.min(shorter + 1) - length.min(shorter)) * (
            1 + length.min(split.reach) - length.min(split.reach + 1)
        )
        return is_taken * ((length + split.keys - 1) // split.keys)

    def _attend(self, row: pypto.SymInt, span: pypto.SymInt, split: Split) -> None:
        heads, start = self.heads, span * split.keys
        keys, width = (self.length(row) - start).min(split.keys), aligned(split.keys, itemsize=1)
        # Each product is one task, since the scheduler takes longer over a task than a core does.
        pypto.set_pass_options(cube_l1_reuse_setting={-1: 16}, vec_nbuffer_setting={-1: 8})
        key, value = self.read(row, start, keys, split.keys)
        shape = [heads.rows, aligned(heads.size)]
        queries = window(self.query, [row, 0], shape, [heads.rows, heads.size])
        scores = product(queries, key, FP32, transposed=True)
        pypto.set_vec_tile_shapes(min(heads.rows, TILE_ELEMENTS // 2 // width), width)
        scores = self.hide(scores * heads.scale, row, start, keys)
        top = pypto.maximum(pypto.amax(scores, -1, keepdim=True), FLOOR)
        weights = pypto.exp(scores - top)
        total = pypto.sum(weights, -1, keepdim=True)
        if split.spans == 1:  # Dividing early lets the cube write the result.
            weights = cast_to(shares(weights, total), value.dtype)
            pypto.assemble(product(weights, value, value.dtype), [row, 0], self.out)
            return
        sums = product(cast_to(weights, value.dtype), value, FP32)
        for part, column in (sums, 0), (top, heads.top_column), (total, heads.top_column + _BLOCK):
            pypto.assemble(part, [row, span * heads.partial_width + column], self.by_query)

    def _merge(self, row: pypto.SymInt, spans: pypto.SymInt) -> None:
        heads, first = self.heads, row * (self.by_span.shape[0] // self.query.shape[0])

        def part(column: int, count: int) -> pypto.Tensor:
            shape = [MOST_SPANS, count if count == 1 else aligned(count)]
            return window(self.by_span, [first, column], shape, [spans, count])

        pypto.set_vec_tile_shapes(MOST_SPANS, 64)
        tops = part(heads.top_column, 1)
        fades = pypto.exp(tops - pypto.amax(tops, 0, keepdim=True))
        total = pypto.sum(part(heads.top_column + _BLOCK, 1) * fades, 0, keepdim=True)
        sums = pypto.sum(part(0, heads.value_size) * fades, 0, keepdim=True)
        pypto.assemble(cast_to(shares(sums, total), pto_dtype(heads.dtype)), [row, 0], self.out)

    def _clear(self, row: pypto.SymInt) -> None:
        heads = self.heads
        pypto.set_vec_tile_shapes(heads.rows, aligned(heads.value_size))
        zeros = pypto.full([heads.rows, heads.value_size], 0.0, FP32)
        pypto.assemble(cast_to(zeros, pto_dtype(heads.dtype)), [row, 0], self.out)

    def run(self, may_be_empty: bool) -> None:
        """Loops of no step or one stand for branches, which a helper cannot have."""
        for row in pypto.loop(0, self.query.shape[0], self.heads.rows):
            for which, split in enumerate(self.splits):
                for span in pypto.loop(self._spans(row, which)):
                    self._attend(row, span, split)
            if may_be_empty:
                for _ in pypto.loop(1 - self.length(row).min(1)):
                    self._clear(row)
        # PyPTO does not know that the two scratch tensors are one, so it must be told to wait.
        for row in pypto.loop(self.query.shape[0], submit_before_loop=True):
            merged = (i for i, split in enumerate(self.splits) if split.spans > 1)
            spans: pypto.SymbolicScalar = sum(self._spans(row, which) for which in merged)
            for _ in pypto.loop(spans.min(1)):
                with own_task():
                    self._merge(row, spans)
