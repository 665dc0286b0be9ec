"""What both directions of the gated delta rule compute for a chunk.

The equations are those of ``pypto_ops/ops/_delta_chunks.py``. A document's last chunk is filled out
with zeros on chip: such a token neither decays the state nor writes to it.

Tasks are marked out by hand. Handing one to a core takes longer than most of them run, and PyPTO
would put work that waits for the state in one task with work that does not.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import pypto

from pypto_ops.kernels._common import FP32, MAX_MATMUL_ROW, cast_to, own_task, trimmed
from pypto_ops.kernels._delta_heads import as_column, column_sums
from pypto_ops.kernels._delta_plan import (
    BEFORE,
    CHUNK,
    FIRST_JOIN,
    JOINS,
    SAME,
    UNJOINED,
    UP_TO,
    Index,
    Plan,
)
from pypto_ops.ops.gated_delta_rule import L2NORM_EPS

# A vector tile has a chunk's rows.
TILE_COLUMNS = 128
COMBINE_AXIS = True

# Its exponential is zero, like that of -inf, but it can be multiplied by a mask.
_LEAST_G = -1000.0


def set_options() -> None:
    pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
    pypto.set_vec_tile_shapes(CHUNK, TILE_COLUMNS)


def product(
    a: pypto.Tensor, b: pypto.Tensor, dtype: pypto.DataType = FP32, **transposed: bool
) -> pypto.Tensor:
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
    return pypto.matmul(a, b, dtype, **transposed)


def row_sums(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(x, -1, keepdim=True)


def filled(ragged: pypto.Tensor) -> pypto.Tensor:
    return pypto.fillpad(ragged, "constant", 0.0)


@dataclass
class Operands:
    """A kernel's arguments, laid out by ``_delta_plan.py``."""

    plan: Plan
    q: pypto.Tensor
    k: pypto.Tensor
    v: pypto.Tensor
    g: pypto.Tensor
    beta: pypto.Tensor
    masks: pypto.Tensor
    stages: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def groups(
        self, head: Index, row: Index, left: pypto.SymbolicScalar
    ) -> Iterator[list["Chunk"]]:
        """A step's chunks by key head. Its document has ``left`` tokens from ``row`` on."""
        group, tokens = self.plan.heads.group, left.min(CHUNK)
        for first in range(0, self.plan.together, group):
            key_head = head // group + first // group
            yield [Chunk(self, head + first + i, key_head, row, tokens) for i in range(group)]


class Gates(NamedTuple):
    """Columns. The state has a row for each element of a key, and so has ``across``."""

    beta: pypto.Tensor
    from_start: pypto.Tensor
    to_end: pypto.Tensor
    across: pypto.Tensor


@dataclass
class Chunk:
    """One value head's ``tokens`` from ``row`` on."""

    operands: Operands
    head: Index
    key_head: Index
    row: Index
    tokens: pypto.SymbolicScalar

    def __post_init__(self) -> None:
        self.heads = self.operands.plan.heads

    def task(self) -> AbstractContextManager[None]:
        return own_task(next(self.operands.stages))

    # Reading and writing

    def mask(self, index: int) -> pypto.Tensor:
        return pypto.view(self.operands.masks, [CHUNK, CHUNK], [index * CHUNK, 0])

    def _rows(self, x: pypto.Tensor, head: Index, size: int) -> pypto.Tensor:
        return pypto.view(
            x, [CHUNK, size], [self.row, head * size], valid_shape=[self.tokens, size]
        )

    def load_values(self, x: pypto.Tensor) -> pypto.Tensor:
        return cast_to(filled(self._rows(x, self.head, self.heads.value_size)), FP32)

    def load_direction(self, x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor | None]:
        """Queries or keys as given, and with `l2norm` what each is to be divided by."""
        x = cast_to(filled(self._rows(x, self.key_head, self.heads.key_size)), FP32)
        return x, pypto.sqrt(row_sums(x * x) + L2NORM_EPS) if self.heads.l2norm else None

    def _gate(self, gates: pypto.Tensor) -> pypto.Tensor:
        return filled(
            pypto.view(gates, [1, CHUNK], [self.head, self.row], valid_shape=[1, self.tokens])
        )

    def beta(self) -> pypto.Tensor:
        """A row."""
        return self._gate(self.operands.beta)

    def _g(self) -> pypto.Tensor:
        return pypto.maximum(self._gate(self.operands.g), _LEAST_G)

    def store(self, value: pypto.Tensor, head: Index, to: pypto.Tensor) -> None:
        size = value.shape[1]
        kept = trimmed(value, [self.tokens, size])
        pypto.assemble(cast_to(kept, to.dtype), [self.row, head * size], to)

    def store_gate(self, row: pypto.Tensor, to: pypto.Tensor) -> None:
        pypto.assemble(trimmed(row, [1, self.tokens]), [self.head, self.row], to)

    # Arithmetic

    def gates(self) -> Gates:
        g = self._g()
        up_to = self.mask(UP_TO) * g
        return Gates(
            beta=as_column(self.beta()),
            from_start=pypto.exp(row_sums(up_to)),
            to_end=pypto.exp(row_sums(up_to - g) * -1.0),
            across=pypto.exp(row_sums(pypto.expand_clone(g, [self.heads.key_size, CHUNK]))),
        )

    def with_keys(self, *directions: pypto.Tensor) -> list[pypto.Tensor]:
        """``x @ k.T`` for each, to be `filled`. It is taken before `l2norm`, in the inputs' dtype,
        which loses nothing: the cube multiplies 16-bit numbers exactly, and adds up in fp32."""

        def operand(x: pypto.Tensor) -> pypto.Tensor:
            rows = self._rows(x, self.key_head, self.heads.key_size)
            return rows if x.shape[1] <= MAX_MATMUL_ROW else filled(rows)

        k = operand(self.operands.k)
        lefts = [k if x is self.operands.k else operand(x) for x in directions]
        with self.task():
            return [product(x, k, b_trans=True) for x in lefts]

    def decay(self) -> pypto.Tensor:
        # Sums over each span: differences of one running sum would cancel under strong decay.
        spans = pypto.cumsum(self.mask(BEFORE) * as_column(self._g()), 0)
        return pypto.exp(spans) * self.mask(UP_TO)

    def overlap(self, kk: pypto.Tensor, decay: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
        """Given the product of the keys. Also the weights that take any `with_keys` to scores."""
        kk = filled(kk)
        if not self.heads.l2norm:
            return kk * decay * self.mask(BEFORE), decay
        lengths = pypto.sqrt(column_sums(kk * self.mask(SAME)) + L2NORM_EPS)
        weights = decay / lengths
        return kk * weights * self.mask(BEFORE) / as_column(lengths), weights

    def inverse(self, work: pypto.Tensor, step: pypto.Tensor) -> pypto.Tensor:
        for level in range(1, JOINS):
            work = product(step, work)
            with self.task():
                step = work * self.mask(FIRST_JOIN + level)
                if level == JOINS - 1:
                    work = work * self.mask(UNJOINED)
        return product(step, work)

    def start_inverse(self, lower: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
        work = lower + self.mask(SAME) * 2.0
        return work, work * self.mask(FIRST_JOIN)


def divided(x: pypto.Tensor, lengths: pypto.Tensor | None) -> pypto.Tensor:
    return x if lengths is None else x / lengths
