"""Attention for many queries, by online softmax over blocks of a dense or a paged KV cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import pypto

from pypto_ops.kernels.attention._attention import FLOOR, TILE_ELEMENTS, product, shares, window
from pypto_ops.kernels.shared.common import FP32, aligned, cast_to, power_of_two_within, staged


@dataclass(frozen=True)
class PrefillBlock:
    """What a loop step takes of one head."""

    rows: int
    keys: int
    tiles_per_task: int
    tile_elements: int = TILE_ELEMENTS

    def passed_bytes(self, size: int, value_size: int, itemsize: int) -> int:
        """What a step passes between its tasks: operands, scores, weights, and sums."""
        size, value_size = aligned(size), aligned(value_size)
        operands = itemsize * (2 * self.rows * size + self.keys * (size + value_size))
        return operands + 4 * self.rows * (2 * self.keys + 5 * value_size)


class Heads(NamedTuple):
    """A matrix with a row for each token, and where a block of one head begins in it."""

    matrix: pypto.Tensor
    corner: list[pypto.SymInt]
    size: int


class Rows(ABC):
    """A block of one head's queries, and what it carries from one block of keys to the next."""

    def __init__(
        self, block: PrefillBlock, rows_left: pypto.SymbolicScalar, query: Heads, out: Heads
    ) -> None:
        self.block, self.query, self.out = block, query, out
        self.rows = rows_left.min(block.rows)
        self.widest = max(block.keys, out.size)  # Of the matrices that vector cores work on.
        self.queries = pypto.tensor([block.rows, aligned(query.size)], query.matrix.dtype)
        self.top = pypto.tensor([block.rows, 1], FP32)
        self.total = pypto.tensor([block.rows, 1], FP32)
        self.sums = pypto.tensor([block.rows, aligned(out.size)], FP32)

    @abstractmethod
    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        """Keys and values from ``start``, in tiles that a cube core may load whole.

        With ``in_place``, a whole block of rows is known to exist.
        """

    def lies_inside(self) -> pypto.SymbolicScalar | None:
        """Whether the first step's tiles all end inside their tensors. None skips that fast
        path."""
        return None

    @abstractmethod
    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        """Scales and masks."""

    def hide_past(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt
    ) -> pypto.Tensor:
        """A mask that only the first step needs."""
        return scores

    def sinks(self) -> pypto.Tensor | None:
        """A column with each row's sink, if there are any."""
        return None

    def extent(self, step: pypto.SymInt, count: pypto.SymbolicScalar) -> list[pypto.SymInt]:
        """Which of ``count`` keys a step begins with, and how many it takes."""
        start = step * self.block.keys
        return [start, (count - start).min(self.block.keys)]

    def keep(self, top: pypto.Tensor, total: pypto.Tensor) -> None:  # noqa: B027
        """A subclass may store the rows' final top and total here."""

    def tile_for(self, matrix: pypto.Tensor) -> None:
        """Whole rows, so that a row's reduction stays in one tile.

        Scores and sums get one height. Under `combine_axis`, PyPTO misplaces part of a column.
        """
        widest = aligned(self.widest, itemsize=1)
        rows = min(self.block.rows, power_of_two_within(self.block.tile_elements // widest))
        pypto.set_vec_tile_shapes(rows, aligned(matrix.shape[1], itemsize=1))

    def _carried(self, state: pypto.Tensor, columns: int = 1) -> pypto.Tensor:
        """What the last step left. A `pypto.tensor` does not remember how much of it is valid."""
        return window(state, [0, 0], state.shape, [self.rows, columns])

    def _write(self, result: pypto.Tensor) -> None:
        pypto.assemble(result, self.out.corner, self.out.matrix)

    def _read_queries(self, is_first: bool, in_place: bool) -> pypto.Tensor:
        """Unless a lone step reads them in place, the first stages them for all."""
        matrix, corner, size = self.query
        if not is_first:
            return self._carried(self.queries, size)
        queries = window(matrix, corner, self.queries.shape, [self.rows, size])
        if in_place:
            return queries
        self.queries[:] = staged(queries)
        return self.queries

    def attend(self, count: pypto.SymbolicScalar, first: pypto.SymInt = 0) -> None:
        """Attends to ``count`` keys from ``first`` on, one block in each step."""
        size = self.block.keys
        for step in pypto.loop((count + size - 1) // size):
            offset, keys = self.extent(step, count)
            start = first + offset
            if pypto.cond(pypto.is_loop_begin(step)):
                if pypto.cond(pypto.is_loop_end(step)):
                    self._lone_step(start, keys)
                else:
                    self._step(start, keys, is_first=True, is_last=False)
            elif pypto.cond(pypto.is_loop_end(step)):
                self._step(start, keys, is_first=False, is_last=True)
            else:
                self._step(start, keys, is_first=False, is_last=False)

    def attend_at_once(self, count: pypto.SymbolicScalar, first: pypto.SymInt) -> None:
        """`attend` for at most a block of keys. With one body, it needs far less workspace."""
        self.widest = self.block.keys
        for _ in pypto.loop(count.min(1)):
            self._lone_step(first, count)

    def _lone_step(self, start: pypto.SymInt, keys: pypto.SymInt) -> None:
        """A single step reads in place if it can, since staging would add over half to its cost."""
        inside = self.lies_inside()
        if inside is not None and pypto.cond(inside > 0):
            self._step(start, keys, is_first=True, is_last=True, in_place=True)
        else:
            self._step(start, keys, is_first=True, is_last=True)

    def _step(
        self,
        start: pypto.SymInt,
        keys: pypto.SymInt,
        is_first: bool,
        is_last: bool,
        in_place: bool = False,
    ) -> None:
        key, values = self.read(start, keys, in_place or not is_last)
        scores = product(self._read_queries(is_first, in_place), key, FP32, transposed=True)
        self.tile_for(scores)
        scores = self.adjust(scores, start, keys, is_last)
        if is_first:
            scores = self.hide_past(scores, start, keys)
        old_top = FLOOR if is_first else self._carried(self.top)
        top = pypto.maximum(pypto.amax(scores, -1, keepdim=True), old_top)
        sinks = self.sinks() if is_first else None
        if sinks is not None:
            top = pypto.maximum(top, sinks)
        weights = pypto.exp(scores - top)
        total = pypto.sum(weights, -1, keepdim=True)
        if sinks is not None:
            total = total + pypto.exp(sinks - top)
        if is_first and is_last:  # Dividing early lets the cube write the result.
            self.keep(top, total)
            weights = cast_to(shares(weights, total), values.dtype)
            self._write(product(weights, values, values.dtype))
            return
        sums = product(cast_to(weights, values.dtype), values, FP32)
        if not is_first:
            fade = pypto.exp(old_top - top)
            total = total + self._carried(self.total) * fade
            self.tile_for(sums)
            sums = sums + self._carried(self.sums, self.out.size) * fade
        if is_last:
            self.keep(top, total)
            self._write(cast_to(shares(sums, total), values.dtype))
        else:
            self.top[:], self.total[:], self.sums[:] = top, total, sums
