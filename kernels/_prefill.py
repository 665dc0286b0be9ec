"""Attention for many queries, by online softmax over blocks of keys, wherever those lie."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import pypto

from pypto_ops.kernels._attention import FLOOR, TILE_ELEMENTS, product, shares, window
from pypto_ops.kernels._common import FP32, aligned, cast_to


@dataclass(frozen=True)
class PrefillBlock:
    """What a loop step takes of one head."""

    rows: int
    keys: int
    tiles_per_task: int

    def passed_bytes(self, value_size: int) -> int:
        """What a step passes between its tasks: scores, weights, and the sums at each stage."""
        return 4 * self.rows * (2 * self.keys + 5 * aligned(value_size))


class Rows(ABC):
    """A block of one head's queries, and what it carries from one block of keys to the next."""

    def __init__(
        self,
        block: PrefillBlock,
        rows_left: pypto.SymbolicScalar,
        value_size: int,
        out: pypto.Tensor,
        corner: list[pypto.SymInt],
    ) -> None:
        self.block, self.value_size, self.out, self.corner = block, value_size, out, corner
        self.rows = rows_left.min(block.rows)
        self.top = pypto.tensor([block.rows, 1], FP32)
        self.total = pypto.tensor([block.rows, 1], FP32)
        self.sums = pypto.tensor([block.rows, aligned(value_size)], FP32)

    @abstractmethod
    def scores(self, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool) -> pypto.Tensor:
        """Scaled and masked."""

    @abstractmethod
    def values(self, start: pypto.SymInt, keys: pypto.SymInt) -> pypto.Tensor: ...

    def keep(self, top: pypto.Tensor, total: pypto.Tensor) -> None:  # noqa: B027
        """A subclass may store the rows' final top and total here."""

    def tile_for(self, matrix: pypto.Tensor) -> None:
        """Whole rows, so that a row's reduction stays in one tile.

        Scores and sums get one height. Under `combine_axis`, PyPTO misplaces part of a column.
        """
        widest = aligned(max(self.block.keys, self.value_size), itemsize=1)
        rows = min(self.block.rows, 8 * (TILE_ELEMENTS // widest // 8))
        pypto.set_vec_tile_shapes(rows, aligned(matrix.shape[1], itemsize=1))

    def _carried(self, state: pypto.Tensor, columns: int = 1) -> pypto.Tensor:
        """What the last step left. A `pypto.tensor` does not remember how much of it is valid."""
        return window(state, [0, 0], state.shape, [self.rows, columns])

    def _write(self, result: pypto.Tensor) -> None:
        pypto.assemble(result, self.corner, self.out)

    def attend(self, reach: pypto.SymbolicScalar) -> None:
        """Take in the first ``reach`` keys, a block at a step."""
        size = self.block.keys
        for step in pypto.loop((reach + size - 1) // size):
            start = step * size
            keys = (reach - start).min(size)
            if pypto.cond(pypto.is_loop_begin(step)):
                if pypto.cond(pypto.is_loop_end(step)):
                    self._step(start, keys, is_first=True, is_last=True)
                else:
                    self._step(start, keys, is_first=True, is_last=False)
            elif pypto.cond(pypto.is_loop_end(step)):
                self._step(start, keys, is_first=False, is_last=True)
            else:
                self._step(start, keys, is_first=False, is_last=False)

    def _step(self, start: pypto.SymInt, keys: pypto.SymInt, is_first: bool, is_last: bool) -> None:
        values = self.values(start, keys)
        scores = self.scores(start, keys, is_last)
        old_top = FLOOR if is_first else self._carried(self.top)
        top = pypto.maximum(pypto.amax(scores, -1, keepdim=True), old_top)
        weights = pypto.exp(scores - top)
        total = pypto.sum(weights, -1, keepdim=True)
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
            sums = sums + self._carried(self.sums, self.value_size) * fade
        if is_last:
            self.keep(top, total)
            self._write(cast_to(shares(sums, total), values.dtype))
        else:
            self.top[:], self.total[:], self.sums[:] = top, total, sums
