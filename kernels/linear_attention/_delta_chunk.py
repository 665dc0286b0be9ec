"""What both directions of the gated delta rule compute for a chunk.

The equations are those of ``pypto_ops/ops/linear_attention/_delta_chunks.py``. A document's last
chunk is filled out with zeros on chip: such a token neither decays the state nor writes to it.

Tasks are marked out by hand. Handing one to a core takes longer than most of them run, and PyPTO
would put work that waits for the state in one task with work that does not.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import pypto

from pypto_ops.kernels.linear_attention._delta_heads import as_column, as_row
from pypto_ops.kernels.linear_attention._delta_plan import (
    BEFORE,
    CHUNK,
    FIRST_JOIN,
    JOINS,
    LEAF,
    SAME_LEAF,
    SAME_PLACE,
    TILE_COLUMNS,
    UP_TO,
    ChunkPlan,
)
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    on_chip,
    own_task,
    part_of,
    trimmed,
)
from pypto_ops.ops.linear_attention.gated_delta_rule import L2NORM_EPS

COMBINE_AXIS = True

# Its exponential is zero, like that of -inf, but it can be multiplied by a mask.
_LEAST_G = -1000.0


def set_chunk_options() -> None:
    pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
    pypto.set_vec_tile_shapes(CHUNK, TILE_COLUMNS)


def chunk_product(
    a: pypto.Tensor, b: pypto.Tensor, dtype: pypto.DataType = FP32, **transposed: bool
) -> pypto.Tensor:
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
    return pypto.matmul(a, b, dtype, **transposed)


def row_sums(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(x, -1, keepdim=True)


def _filled(ragged: pypto.Tensor) -> pypto.Tensor:
    return pypto.fillpad(ragged, "constant", 0.0)


def divided(x: pypto.Tensor, lengths: pypto.Tensor | None) -> pypto.Tensor:
    return x if lengths is None else x / lengths


@dataclass
class Operands:
    """A kernel's arguments, laid out by ``_delta_plan.py``."""

    plan: ChunkPlan
    q: pypto.Tensor
    k: pypto.Tensor
    v: pypto.Tensor
    g: pypto.Tensor
    beta: pypto.Tensor
    masks: pypto.Tensor
    stages: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def groups(
        self, head: pypto.SymInt, row: pypto.SymInt, left: pypto.SymbolicScalar
    ) -> Iterator[list["Chunk"]]:
        """A step's chunks by key head. Its document has ``left`` tokens from ``row`` on."""
        group, tokens = self.plan.heads.group, left.min(CHUNK)
        for first in range(0, self.plan.together, group):
            key_head = head // group + first // group
            yield [Chunk(self, head + first + i, key_head, row, tokens) for i in range(group)]


class Direction(NamedTuple):
    """A chunk's queries or keys, before `l2norm`."""

    # In the inputs' dtype. A cube core takes this copy: in place, it would read a whole chunk's
    # rows past a last token.
    given: pypto.Tensor
    wide: pypto.Tensor  # In fp32.
    lengths: pypto.Tensor | None  # With `l2norm`, a column of what each is to be divided by.


class Keys(NamedTuple):
    """A chunk's keys, normalised if asked, and its gates."""

    given: pypto.Tensor  # As in `Direction`.
    lengths: pypto.Tensor | None  # A column: what each key was divided by.
    from_start: pypto.Tensor  # A column of decays.
    across: pypto.Tensor  # The whole chunk's decay, as a column for the state.
    recalling: pypto.Tensor  # The keys that read the first state.
    writing: pypto.Tensor  # The keys that write to the last one, with beta.
    weights: pypto.Tensor  # Decay * beta / key length: the factor of each entry of a `with_keys`.


@dataclass
class Chunk:
    """One value head's ``tokens`` from ``row`` on."""

    operands: Operands
    head: pypto.SymInt
    key_head: pypto.SymInt
    row: pypto.SymInt
    tokens: pypto.SymbolicScalar

    def __post_init__(self) -> None:
        self.heads = self.operands.plan.heads

    def task(self) -> AbstractContextManager[None]:
        return own_task(next(self.operands.stages))

    # Reading and writing

    def mask(self, index: int) -> pypto.Tensor:
        return pypto.view(self.operands.masks, [CHUNK, CHUNK], [index * CHUNK, 0])

    def _rows(self, x: pypto.Tensor, head: pypto.SymInt, size: int) -> pypto.Tensor:
        return pypto.view(
            x, [CHUNK, size], [self.row, head * size], valid_shape=[self.tokens, size]
        )

    def load_values(self, x: pypto.Tensor) -> pypto.Tensor:
        return cast_to(_filled(self._rows(x, self.head, self.heads.value_size)), FP32)

    def load_direction(self, x: pypto.Tensor) -> Direction:
        given = _filled(self._rows(x, self.key_head, self.heads.key_size))
        wide = cast_to(given, FP32)
        lengths = pypto.sqrt(row_sums(wide * wide) + L2NORM_EPS) if self.heads.l2norm else None
        return Direction(given, wide, lengths)

    def _gate(self, gates: pypto.Tensor) -> pypto.Tensor:
        return _filled(
            pypto.view(gates, [1, CHUNK], [self.head, self.row], valid_shape=[1, self.tokens])
        )

    def beta(self) -> pypto.Tensor:
        """The chunk's beta, as a row."""
        return self._gate(self.operands.beta)

    def _g(self) -> pypto.Tensor:
        return pypto.maximum(self._gate(self.operands.g), _LEAST_G)

    def store(self, value: pypto.Tensor, head: pypto.SymInt, to: pypto.Tensor) -> None:
        size = value.shape[1]
        kept = trimmed(value, [self.tokens, size])
        pypto.assemble(cast_to(kept, to.dtype), [self.row, head * size], to)

    def store_gate(self, row: pypto.Tensor, to: pypto.Tensor) -> None:
        pypto.assemble(trimmed(row, [1, self.tokens]), [self.head, self.row], to)

    # Arithmetic

    def with_keys(self, k: pypto.Tensor, *directions: pypto.Tensor) -> list[pypto.Tensor]:
        """``x @ k.T`` for each. All are `Direction.given`, which loses nothing: the cube multiplies
        16-bit numbers exactly, and adds up in fp32."""
        with self.task():
            return [chunk_product(x, k, b_trans=True) for x in directions]

    def decays(self) -> tuple[pypto.Tensor, ...]:
        """From token to token, from the start (a column), to the end (a row), and across."""
        g = self._g()
        column, up_to = as_column(g), self.mask(UP_TO)
        # Sums over each span: differences of one running sum would cancel under strong decay.
        decay = pypto.exp(pypto.cumsum(self.mask(BEFORE) * column, 0)) * up_to
        across = pypto.expand_clone(pypto.exp(row_sums(g)), [1, self.heads.key_size])
        return (
            decay,
            pypto.exp(row_sums(up_to * g)),
            part_of(decay, 0, CHUNK - 1, 1),
            as_column(across),
        )

    def keys(self) -> Keys:
        """Call it in a `task`."""
        decay, from_start, to_end, across = self.decays()
        (given, k, lengths), beta = self.load_direction(self.operands.k), self.beta()
        k = divided(k, lengths)
        weights = decay * (beta if lengths is None else beta / as_row(lengths))
        recalling, writing = k * from_start, k * as_column(to_end * beta)
        return Keys(given, lengths, from_start, across, recalling, writing, weights)

    def system(self, kk: pypto.Tensor, keys: Keys) -> tuple[pypto.Tensor, pypto.Tensor]:
        """The strictly lower triangular matrix L that couples the residuals, and (I + L)^-1."""
        with self.task():
            lower = divided(kk * keys.weights, keys.lengths) * self.mask(BEFORE)
            inverse = self._invert_leaves(lower)
        # A power series would take as many products, and overflows when keys repeat. And on nearly
        # equal keys, the other order of the two products doubles the error.
        for level in range(JOINS):
            with self.task():
                corners = chunk_product(inverse, chunk_product(lower, inverse))
            with self.task():
                inverse = inverse - corners * self.mask(FIRST_JOIN + level)
        return lower, inverse

    def _invert_leaves(self, lower: pypto.Tensor) -> pypto.Tensor:
        """By substitution, in all of them at once, as ``[row, leaf, column]``."""
        count, same_leaf = CHUNK // LEAF, self.mask(SAME_LEAF)
        shape, stacked = [LEAF, count, LEAF], [count, LEAF, CHUNK]
        leaves = lower * same_leaf
        while (half := leaves.shape[0] // 2) >= LEAF:
            leaves = part_of(leaves, 0, 0, half) + part_of(leaves, 0, half, half)
        columns = pypto.transpose(pypto.reshape(leaves, [CHUNK, LEAF]), 0, 1)
        identity = on_chip(pypto.view(self.operands.masks, [LEAF, CHUNK], [SAME_PLACE * CHUNK, 0]))
        inverse = pypto.reshape(identity, shape)
        for row in range(LEAF - 1):
            pypto.set_vec_tile_shapes(CHUNK, TILE_COLUMNS)
            factors = pypto.reshape(on_chip(part_of(columns, 0, row, 1)), [LEAF, count, 1])
            pypto.set_vec_tile_shapes(*shape)
            inverse = inverse - pypto.expand_clone(part_of(inverse, 0, row, 1), shape) * factors
        inverse = pypto.reshape(inverse, [1, LEAF, CHUNK])
        pypto.set_vec_tile_shapes(*stacked)
        repeated = pypto.reshape(pypto.expand_clone(inverse, stacked), [CHUNK, CHUNK])
        pypto.set_vec_tile_shapes(CHUNK, TILE_COLUMNS)
        return repeated * same_leaf

    def solve(
        self,
        lower: pypto.Tensor,
        inverse: pypto.Tensor,
        given: pypto.Tensor,
        transposed: bool = False,
    ) -> pypto.Tensor:
        """``inverse @ given``, refined once: on nearly equal keys its error would show in fp32."""
        with self.task():
            guess = chunk_product(inverse, given, a_trans=transposed)
            others = chunk_product(lower, guess, a_trans=transposed)
        with self.task():
            unexplained = given - guess - others
        with self.task():
            correction = chunk_product(inverse, unexplained, a_trans=transposed)
        with self.task():
            return guess + correction

    def advance(
        self, keys: Keys, lower: pypto.Tensor, inverse: pypto.Tensor, state: pypto.Tensor
    ) -> tuple[pypto.Tensor, pypto.Tensor]:
        """The residuals and the next state."""
        with self.task():
            recalled = chunk_product(keys.recalling, state)
        with self.task():
            missing = self.load_values(self.operands.v) - recalled
        residual = self.solve(lower, inverse, missing)
        with self.task():
            written = chunk_product(keys.writing, residual, a_trans=True)
        with self.task():
            return residual, state * keys.across + written
