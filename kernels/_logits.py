"""What the forward and backward kernels of `linear_cross_entropy` share.

Both hold a block of one operand's rows while the other's go by, a loop step at a time: the words
past the tokens in the forward, and the tokens past the words in the backward. A step multiplies the
two into logits, turns those into factors, and adds up the passing rows by those factors.

A cube core loads a whole block however little of it is valid. So the short block is an operand's
first, and the last one ends with the operand. That leaves an operand that is shorter than a block,
or whose rows need padding: such words are staged in each step. Tokens are always copied first,
since their number is not compiled in.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    combine_axis,
    excess,
    on_chip,
    power_of_two_within,
    pto_dtype,
    staged,
    steps_within_workspace,
)
from pypto_ops.kernels._copies import room_for
from pypto_ops.kernels._experts import tiled_matmul
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._offsets import send_table
from pypto_ops.ops._softmax import check_targets

# The rows of a step. An operand that a few short steps cover takes those, which compile sooner.
HELD, PASSING, SHORT_STEP, MOST_SHORT_STEPS = 512, 2048, 128, 3
# The most fp32 sums that a step carries, and the most of the weight that it stages.
CARRIED_ELEMENTS = 1 << 20
TILE_ELEMENTS, TILE_COLUMNS = 8192, 1024
# A cube task has as many tiles of a product as keep it within this depth.
TASK_DEPTH_BYTES = 8 << 10

MAX_HIDDEN = 16_384
# Words are numbered in fp32, which the vector cores compare.
MAX_WORDS = 1 << 24


class Kept:
    """The tokens that count. Finding them, and checking their targets, waits for the device."""

    def __init__(self, target: torch.Tensor, words: int, ignore_index: int) -> None:
        on_host = target.cpu().flatten()
        check_targets(on_host, words, ignore_index)
        places = (on_host != ignore_index).nonzero().flatten()
        self.shape, self.count = target.shape, len(places)
        self.places = None if self.count == len(on_host) else send_table(places, target.device)
        self.target = self.select(target)

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        """Their entries of a tensor whose leading axes are the tokens'."""
        flat = tensor.reshape(self.shape.numel(), *tensor.shape[len(self.shape) :])
        return flat.contiguous() if self.places is None else flat.index_select(0, self.places)

    def spread(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `select`, with zeros for the ignored tokens."""
        if self.places is not None:
            zeros = tensor.new_zeros(self.shape.numel(), *tensor.shape[1:])
            tensor = zeros.index_copy_(0, self.places.long(), tensor)
        return tensor.reshape((*self.shape, *tensor.shape[1:]))


def checked_weight(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The weight, contiguous. Raises `Unsupported` for operands beyond the kernels' limits."""
    pto_dtype(x.dtype)
    check_size(x)
    words, hidden = weight.shape
    if not 0 < hidden <= MAX_HIDDEN:
        raise Unsupported(f"the kernel takes hidden sizes of 1 to {MAX_HIDDEN}, not {hidden}")
    if words > MAX_WORDS:
        raise Unsupported(f"the kernel takes at most {MAX_WORDS} words, not {words}")
    return as_rows(weight)


def _step(rows: int, most: int) -> int:
    """The rows of a step over an operand that has ``rows``."""
    if rows <= MOST_SHORT_STEPS * SHORT_STEP:
        return SHORT_STEP
    return min(power_of_two_within(2 * rows - 1), most)


@dataclass(frozen=True)
class Sweep:
    """What is compiled in. A step's logits are ``[held, passing]``."""

    dtype: pypto.DataType
    hidden: int
    held: int
    passing: int
    holds_words: bool
    stages_words: bool
    has_bias: bool
    smooths: bool
    softcap: float | None
    adds_up: bool  # Whether there is a second product.

    @classmethod
    def of(cls, x: torch.Tensor, weight: torch.Tensor, *options: Any, holds_words: bool) -> "Sweep":
        """``options`` are the fields from `has_bias` on."""
        words, hidden = weight.shape
        most = max(CARRIED_ELEMENTS // hidden // SHORT_STEP, 1) * SHORT_STEP
        rows, columns = (words, len(x)) if holds_words else (len(x), words)
        held, passing = _step(rows, min(HELD, most)), _step(columns, PASSING)
        stages = hidden != aligned(hidden) or words < (held if holds_words else passing)
        if stages and not holds_words:
            passing = min(passing, power_of_two_within(most))
        return cls(pto_dtype(x.dtype), hidden, held, passing, holds_words, stages, *options)

    @property
    def width(self) -> int:
        return aligned(self.hidden)

    @property
    def token_step(self) -> int:
        return self.passing if self.holds_words else self.held

    @property
    def word_step(self) -> int:
        return self.held if self.holds_words else self.passing

    def room_for_tokens(self, x: torch.Tensor) -> torch.Tensor:
        return room_for(x, max(self.token_step - len(x), 0))

    def steps_in_flight(self, carried: int, written: int) -> int:
        """For a kernel that carries so many matrices of sums, and writes so many tensors.

        For each of those tensors, a step reserves as much as the largest value that is carried.
        """
        matrices = 2 * carried + written if carried else 0
        itemsize = pypto.bytes_of(self.dtype)
        logits = self.passing * (4 + 2 * itemsize) * max(carried, 1)
        copied = self.word_step * self.width if self.stages_words else 0
        return steps_within_workspace(
            self.held * (logits + 4 * matrices * self.width) + copied * itemsize
        )

    def blocks(
        self, count: pypto.SymbolicScalar, size: int, wait: bool = False
    ) -> Iterator[tuple[pypto.SymInt, ...]]:
        """Loops over an operand's rows, and gives each step's number, start and length."""
        steps = (count + size - 1) // size
        missing = steps * size - count
        for step in pypto.loop(steps, submit_before_loop=wait):
            yield step, excess(step * size, missing), ((step + 1) * size - missing).min(size)

    def tokens(self, copy: pypto.Tensor, start: pypto.SymInt, valid: pypto.SymInt) -> pypto.Tensor:
        return self._rows(copy, start, valid, self.token_step)

    def words(self, weight: pypto.Tensor, start: pypto.SymInt, valid: pypto.SymInt) -> pypto.Tensor:
        block = self._rows(weight, start, valid, self.word_step)
        return staged(block) if self.stages_words else block

    def _rows(
        self, tensor: pypto.Tensor, start: pypto.SymInt, valid: pypto.SymInt, size: int
    ) -> pypto.Tensor:
        return pypto.view(tensor, [size, self.width], [start, 0], valid_shape=[valid, self.hidden])

    def tile(self, columns: int) -> None:
        """All tiles get one height: under `combine_axis`, PyPTO misplaces part of a column."""
        height = TILE_ELEMENTS // min(max(self.passing, self.width), TILE_COLUMNS) // 8 * 8
        pypto.set_vec_tile_shapes(min(height, self.held), min(aligned(columns), TILE_COLUMNS))

    def begin(self, operations: int, most_tiles: int = TASK_OPERATIONS) -> None:
        """Groups tiles into tasks. A tile takes about ``operations``, before the options' own."""
        self.tile(self.passing)
        tile = pypto.get_vec_tile_shapes()
        combine_axis(True, tile, (self.held, self.passing), (self.held, self.hidden))
        operations += 4 * self.has_bias + 4 * self.smooths + 32 * bool(self.softcap)
        # The tiles across a row share a task. A tile of sums has a third of the operations.
        across = max(-(-self.passing // TILE_COLUMNS), -(-self.width // (3 * TILE_COLUMNS)))
        tiles = power_of_two_within(TASK_OPERATIONS // (operations * across))
        tiles = min(tiles, most_tiles)
        depth = max(self.width, self.passing) * pypto.bytes_of(self.dtype)
        pypto.set_pass_options(
            # The key -2 lets tiles share a task even if no one task feeds them all, as with sums.
            vec_nbuffer_setting={-1: tiles, -2: 1},
            cube_l1_reuse_setting={-1: min(max(TASK_DEPTH_BYTES // depth, 1), 4)},
        )

    def logits(
        self, held: pypto.Tensor, passing: pypto.Tensor, bias: pypto.Tensor | None
    ) -> tuple[pypto.Tensor, pypto.Tensor | None]:
        """After the cap, and the cap's derivative."""
        logits = tiled_matmul(held, passing, FP32, b_trans=True)
        self.tile(self.passing)
        if bias is not None:
            logits = logits + bias
        if self.softcap is None:
            return logits, None
        share = _tanh(logits / self.softcap)
        return share * self.softcap, share * share * -1.0 + 1.0

    def added_up(
        self, factors: pypto.Tensor, passing: pypto.Tensor, dtype: pypto.DataType = FP32
    ) -> pypto.Tensor:
        """``factors @ passing``. It leaves the tile shape of the sums set."""
        self.tile(self.passing)
        sums = tiled_matmul(cast_to(factors, self.dtype), passing, dtype)
        self.tile(self.width)
        return sums

    def carry(self, columns: int, start: float | pypto.Element = 0.0) -> pypto.Tensor:
        """A value for each held row, or several, that lasts from step to step."""
        state = pypto.tensor([self.held, columns], FP32)
        for _ in pypto.loop(1):
            self.tile(columns)
            state[:] = pypto.full(state.shape, start, FP32)
        return state

    def carried(self, state: pypto.Tensor, valid: pypto.SymInt) -> pypto.Tensor:
        """What the last step left. A `pypto.tensor` does not remember how much of it is valid."""
        columns = min(state.shape[1], self.hidden)
        return pypto.view(state, state.shape, [0, 0], valid_shape=[valid, columns])

    def write(
        self, state: pypto.Tensor, start: pypto.SymInt, valid: pypto.SymInt, out: pypto.Tensor
    ) -> None:
        for _ in pypto.loop(1):
            self.tile(self.width)
            pypto.assemble(cast_to(on_chip(self.carried(state, valid)), out.dtype), [start, 0], out)


def column(
    tensor: pypto.Tensor, start: pypto.SymInt, valid: pypto.SymInt, size: int
) -> pypto.Tensor:
    return pypto.view(tensor, [size, 1], [start, 0], valid_shape=[valid, 1])


def row(
    tensor: pypto.Tensor, index: int, start: pypto.SymInt, valid: pypto.SymInt, size: int
) -> pypto.Tensor:
    return pypto.view(tensor, [1, size], [index, start], valid_shape=[1, valid])


def matches(along: pypto.Tensor, down: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
    """Where a row of numbers equals a column of them. Hardware broadcasts one axis at a time."""
    numbers = pypto.expand_clone(along, like.shape, valid_shape=like.valid_shape)
    return pypto.eq(numbers - down, 0.0)


def _tanh(x: pypto.Tensor) -> pypto.Tensor:
    """PyPTO has none. csrc/cpu/linear_cross_entropy.cpp has the same two forms."""
    square = x * x
    near = ((square + 105.0) * square + 945.0) * x / ((square * 15.0 + 420.0) * square + 945.0)
    growth = pypto.exp(pypto.minimum(x, 20.0) * 2.0)
    return pypto.where(pypto.ge(square, 0.5625), (growth - 1.0) / (growth + 1.0), near)
