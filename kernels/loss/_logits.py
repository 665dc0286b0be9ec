"""What the kernels of `linear_cross_entropy` and `linear_log_probs` share.

Each has two nested loops, over blocks of tokens and blocks of the vocabulary. The outer loop's
block is *held*, and the inner loop's blocks are *passing*. The weight's gradient holds the
vocabulary, and the other kernels hold tokens. A step multiplies the two blocks into logits,
computes a factor from each logit, and sums the passing rows weighted by those factors.

A cube core loads a whole block however little of it is valid. So the short block is an operand's
first, and the last one ends with the operand. That leaves an operand that is shorter than a block,
or whose rows need padding: such a weight is staged in each step. Tokens come from `Counted`, which
leaves room after them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.products._tiles import tiled_matmul
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    combine_axis,
    empty_with_slack,
    excess,
    on_chip,
    power_of_two_within,
    pto_dtype,
    staged,
    steps_within_workspace,
    tanh,
)
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.loss._softmax import LEAST_LOG, Head

# The rows of a step. An operand that a few short steps cover takes those, which compile sooner.
HELD, PASSING, SHORT_STEP, MOST_SHORT_STEPS = 512, 2048, 128, 3
# The most fp32 sums that a step carries, and the most of the weight that it stages.
CARRIED_ELEMENTS = 1 << 20
TILE_ELEMENTS, TILE_COLUMNS = 8192, 1024
# A cube task has as many tiles of a product as keep it within this depth.
TASK_DEPTH_BYTES = 8 << 10

MAX_HIDDEN = 16_384
# Indices into the vocabulary are held in fp32, which the vector cores can compare.
MAX_VOCAB = 1 << 24


class Counted:
    """Moves the tokens that are not ignored to the front, without waiting for the device.

    Only the scheduler reads their number. One more place, at the end, takes all the ignored ones.
    """

    def __init__(self, head: Head) -> None:
        self.shape, self.target = head.target.shape, head.target.flatten()
        self.ignored = self.target == head.ignore_index
        totals = (~self.ignored).cumsum(0)
        self.count, self.room = totals[-1:].int(), len(totals) + 1
        self.places = (totals - 1).masked_fill(self.ignored, len(totals))

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor whose leading axes are the tokens'."""
        return tensor.reshape(len(self.target), *tensor.shape[len(self.shape) :])

    def rows(self, x: torch.Tensor, step: int) -> torch.Tensor:
        """If all tokens are ignored, a kernel takes the first row, so that it still writes its
        results."""
        hidden = x.shape[-1]
        slack = max(step - self.room, 0) * hidden + aligned(1)
        rows = empty_with_slack(x, (self.room, hidden), slack)
        rows[0].zero_()
        return rows.index_copy_(0, self.places, self.flat(x))

    def table(self, entries: torch.Tensor) -> torch.Tensor:
        """``entries`` has a column for each token."""
        return entries.new_zeros(len(entries), self.room).index_copy_(1, self.places, entries)

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `flat`. It zeroes the ignored tokens' entries, in place."""
        ignored = self.ignored.view(-1, *[1] * (tensor.dim() - 1))
        return tensor.masked_fill_(ignored, 0).view(self.shape + tensor.shape[1:])


class Operand(NamedTuple):
    """The tokens or the vocabulary in a kernel, with a table of some numbers for each of them."""

    matrix: pypto.Tensor
    table: pypto.Tensor
    names: tuple[str, ...]
    count: pypto.SymbolicScalar


@dataclass(frozen=True)
class Block:
    """The rows of an operand that one step takes."""

    operand: Operand
    size: int
    is_held: bool
    number: pypto.SymInt
    start: pypto.SymInt
    valid: pypto.SymInt

    def __getitem__(self, name: str) -> pypto.Tensor:
        """Its entries of the table, as a column or a row that is broadcast over the logits."""
        matrix, table, names, _ = self.operand
        index = names.index(name)
        if not self.is_held:
            return pypto.view(
                table, [1, self.size], [index, self.start], valid_shape=[1, self.valid]
            )
        first = index * matrix.shape[0] + self.start
        return pypto.view(table, [self.size, 1], [first, 0], valid_shape=[self.valid, 1])


def checked(head: Head) -> Head:
    """With a contiguous weight. Raises `Unsupported` for operands beyond the kernels' limits."""
    pto_dtype(head.input.dtype)
    vocab, hidden = head.weight.shape
    if not 0 < hidden <= MAX_HIDDEN:
        raise Unsupported(f"the kernel takes hidden sizes of 1 to {MAX_HIDDEN}, not {hidden}")
    if vocab > MAX_VOCAB:
        raise Unsupported(f"the kernel takes a vocabulary of at most {MAX_VOCAB}, not {vocab}")
    check_size(torch.empty(head.target.numel() + 1, hidden, device="meta"))
    return head._replace(weight=as_rows(head.weight))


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
    holds_vocab: bool
    stages_vocab: bool
    has_bias: bool
    scales: bool
    smooths: bool
    softcap: float | None
    adds_up: bool  # Whether there is a second product.
    has_details: bool

    @classmethod
    def of(
        cls, head: Head, scale: float, *, holds_vocab: bool, adds_up: bool, has_details: bool
    ) -> "Sweep":
        (vocab, hidden), tokens = head.weight.shape, head.target.numel()
        most = max(CARRIED_ELEMENTS // hidden // SHORT_STEP, 1) * SHORT_STEP
        rows, columns = (vocab, tokens) if holds_vocab else (tokens, vocab)
        held, passing = _step(rows, min(HELD, most)), _step(columns, PASSING)
        stages = hidden != aligned(hidden) or vocab < (held if holds_vocab else passing)
        if stages and not holds_vocab:
            passing = min(passing, power_of_two_within(most))
        sizes = pto_dtype(head.input.dtype), hidden, held, passing, holds_vocab, stages
        options = head.bias is not None, scale != 1, head.label_smoothing > 0, head.softcap
        return cls(*sizes, *options, adds_up, has_details)

    @property
    def width(self) -> int:
        return aligned(self.hidden)

    @property
    def token_step(self) -> int:
        return self.passing if self.holds_vocab else self.held

    @property
    def vocab_step(self) -> int:
        return self.held if self.holds_vocab else self.passing

    @property
    def vocab_names(self) -> tuple[str, ...]:
        return "number", *["bias"] * self.has_bias, *["scale"] * self.scales

    def table_shape(self, names: tuple[str, ...], of_vocab: bool) -> list[int]:
        """The held operand's table is one long column."""
        return [pypto.DYNAMIC, 1] if of_vocab == self.holds_vocab else [len(names), pypto.DYNAMIC]

    def operands(
        self, head: Head, scale: float, counted: Counted, of_tokens: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """A kernel's first arguments: the tokens, their table and count, the weight, its table."""
        weight = head.weight
        numbers = torch.arange(len(weight), dtype=torch.float32, device=weight.device)
        rows = [numbers, *([] if head.bias is None else [head.bias.float()])]
        rows += [torch.full_like(numbers, scale)] if self.scales else []
        by_vocab = _stacked(rows)
        by_token = counted.table(_stacked([*of_tokens.values()]))
        if self.holds_vocab:
            by_vocab = by_vocab.view(-1, 1)
        else:
            by_token = by_token.view(-1, 1)
        return counted.rows(head.input, self.token_step), by_token, counted.count, weight, by_vocab

    def steps_in_flight(self, carried: int, written: int) -> int:
        """For a kernel that carries ``carried`` matrices of sums, and writes ``written`` tensors.

        For each of those tensors, a step reserves as much as the largest value that is carried.
        """
        matrices = 2 * carried + written if carried else 0
        itemsize = pypto.bytes_of(self.dtype)
        logits = self.passing * (4 + 2 * itemsize) * max(carried, 1)
        copied = self.vocab_step * self.width if self.stages_vocab else 0
        return steps_within_workspace(
            self.held * (logits + 4 * matrices * self.width) + copied * itemsize
        )

    def held_and_passing(
        self, names: tuple[str, ...], *operands: pypto.Tensor
    ) -> tuple[Operand, Operand]:
        """``names`` name the rows of the tokens' table, and the rest are from `operands`."""
        x, by_token, count, weight, by_vocab = operands
        tokens = Operand(x, by_token, names, count[0].max(1))
        vocab = Operand(weight, by_vocab, self.vocab_names, weight.shape[0])
        return (vocab, tokens) if self.holds_vocab else (tokens, vocab)

    def blocks(self, operand: Operand, is_held: bool) -> Iterator[Block]:
        size = self.held if is_held else self.passing
        steps = (operand.count + size - 1) // size
        missing = steps * size - operand.count
        for step in pypto.loop(steps, submit_before_loop=is_held):
            valid = ((step + 1) * size - missing).min(size)
            yield Block(operand, size, is_held, step, excess(step * size, missing), valid)

    def rows(self, block: Block) -> pypto.Tensor:
        shape, valid = [block.size, self.width], [block.valid, self.hidden]
        rows = pypto.view(block.operand.matrix, shape, [block.start, 0], valid_shape=valid)
        return staged(rows) if self.stages_vocab and block.is_held == self.holds_vocab else rows

    def tile(self, columns: int) -> None:
        """All tiles get one height: under `combine_axis`, PyPTO misplaces part of a column."""
        height = TILE_ELEMENTS // min(max(self.passing, self.width), TILE_COLUMNS) // 8 * 8
        pypto.set_vec_tile_shapes(min(height, self.held), min(aligned(columns), TILE_COLUMNS))

    def begin(self, operations: int, most_tiles: int = TASK_OPERATIONS) -> None:
        """Groups tiles into tasks. A tile takes about ``operations``, before the options' own."""
        self.tile(self.passing)
        tile = pypto.get_vec_tile_shapes()
        combine_axis(True, tile, (self.held, self.passing), (self.held, self.hidden))
        operations += 4 * (self.has_bias + self.scales + self.smooths) + 32 * bool(self.softcap)
        operations += 16 * self.has_details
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
        self, held: pypto.Tensor, passing: pypto.Tensor, vocab: Block
    ) -> tuple[pypto.Tensor, pypto.Tensor | None]:
        """After the scale and the cap, and the cap's derivative."""
        logits = tiled_matmul(held, passing, FP32, b_trans=True)
        self.tile(self.passing)
        if self.has_bias:
            logits = logits + vocab["bias"]
        if self.scales:
            logits = logits * vocab["scale"]
        if self.softcap is None:
            return logits, None
        share = tanh(logits / self.softcap)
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

    def write(self, state: pypto.Tensor, held: Block, out: pypto.Tensor) -> None:
        for _ in pypto.loop(1):
            self.tile(self.width)
            sums = on_chip(self.carried(state, held.valid))
            pypto.assemble(cast_to(sums, out.dtype), [held.start, 0], out)


def _stacked(rows: list[torch.Tensor]) -> torch.Tensor:
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)


def distances(along: pypto.Tensor, down: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
    """A row of numbers minus a column of them. Hardware broadcasts one axis at a time."""
    return pypto.expand_clone(along, like.shape, valid_shape=like.valid_shape) - down


def finite(logs: pypto.Tensor) -> pypto.Tensor:
    """A logit whose probability is 0 adds nothing to the entropy."""
    return pypto.maximum(logs, LEAST_LOG)
