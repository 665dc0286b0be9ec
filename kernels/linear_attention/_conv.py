"""What the causal convolution's kernels share: weights, and tiles that stay within one document.

Tokens are rows. A tile's window starts with the ``taps - 1`` rows before it, which are zeros at the
start of a document. Rows of another document are never loaded, so not even a NaN gets across.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    aligned,
    cast_to,
    check_size,
    excess,
    fuse_into_one_task,
    largest_divisor,
    part_of,
    pto_dtype,
    shared,
    widened,
)
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.shared.offsets import read_offsets, send_table

# The taps are unrolled, reach back at most one tile, and a tile holds all of a channel's state.
MAX_TAPS = 16


# Host side


def check_supported(x: torch.Tensor, taps: int) -> None:
    pto_dtype(x.dtype)
    check_size(x)
    if taps > MAX_TAPS:
        raise Unsupported(f"the kernel takes at most {MAX_TAPS} taps or tokens of state")


def weight_rows(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """An fp32 row for each tap, then one for the bias if there is one."""
    rows = weight.T if bias is None else torch.cat([weight.T, bias[None]])
    return rows.float().contiguous()


def tile_table(x: torch.Tensor, offsets: torch.Tensor, tile_tokens: int) -> torch.Tensor:
    """For each tile: its first row, and its document's tokens before that row and from it on."""
    batch, _, tokens = x.shape
    bounds = read_offsets(offsets, batch, tokens)
    tiles = [
        (sequence * tokens + token, token - begin, end - token)
        for sequence, row in enumerate(bounds.tolist() if tokens else ())
        for begin, end in itertools.pairwise(row)
        for token in range(begin, end, tile_tokens)
    ]
    return send_table(torch.tensor(tiles, device="cpu"), x.device)


# Inside a kernel


def ragged_view(
    x: pypto.Tensor, row: pypto.SymInt, column: pypto.SymInt, shape: list[int], *valid: pypto.SymInt
) -> pypto.Tensor:
    return pypto.view(x, shape, [row, column], valid_shape=list(valid))


def shifted(window: pypto.Tensor, first: int, like: pypto.Tensor) -> pypto.Tensor:
    """Rows of ``window`` from ``first``. Only the interpreter gives them the valid shape of
    ``like``.

    On chip they run to the window's end, so they must not be an operation's first operand.
    """
    shape, valid = like.shape, like.valid_shape
    return window.view(shape, [first, 0], valid_shape=valid)  # pypto: ignore[computed-view]


def weighted_sum(terms: list[pypto.Tensor], weights: pypto.Tensor) -> pypto.Tensor:
    """Each term times its row of ``weights``, which is spread over the term's valid rows."""
    products = [part_of(weights, 0, tap, 1) * term for tap, term in enumerate(terms)]
    return functools.reduce(operator.add, [products[-1], *products[:-1]])


def convolve(terms: list[pypto.Tensor], weights: pypto.Tensor) -> pypto.Tensor:
    """As `weighted_sum`, plus the bias if ``weights`` has a row for it."""
    total, taps = weighted_sum(terms, weights), len(terms)
    return total + part_of(weights, 0, taps, 1) if weights.shape[0] > taps else total


@dataclass(frozen=True)
class ConvTile:
    """Some channels of the tokens from ``row``, and what a task has loaded for them."""

    index: pypto.SymInt  # Among the tiles of the same channels.
    row: pypto.SymInt
    remaining: pypto.SymInt  # Tokens of the document, from ``row`` on.
    channel: pypto.SymInt
    width: pypto.SymInt
    weights: pypto.Tensor
    history: pypto.Tensor | None  # The rows before, unless there is only one tap.

    def load(self, tensor: pypto.Tensor, count: int) -> pypto.Tensor:
        """``count`` rows in fp32, or as many as the document has left."""
        shape, rows = [count, self.weights.shape[1]], self.remaining.min(count)
        return widened(ragged_view(tensor, self.row, self.channel, shape, rows, self.width))

    def store(self, value: pypto.Tensor, out: pypto.Tensor) -> None:
        pypto.assemble(cast_to(value, out.dtype), [self.row, self.channel], out)

    def terms(self, x: pypto.Tensor, count: int) -> list[pypto.Tensor]:
        """What each tap multiplies, for ``count`` tokens."""
        newest = self.load(x, count)
        if self.history is None:
            return [newest]
        # `concat` has an operation write into the window, but takes a view through device memory.
        window = pypto.concat([widened(self.history), newest], 0)
        return [*(shifted(window, tap, newest) for tap in range(self.history.shape[0])), newest]


@dataclass(frozen=True)
class ConvTiling:
    """A loop step is one task: tiles of the same tokens, side by side."""

    channels: int
    taps: int
    tokens: int
    columns: int
    across: int

    @classmethod
    def of(
        cls, channels: int, taps: int, tokens: int, columns: int, operations: int
    ) -> "ConvTiling":
        """For tiles of at most this many columns, which take this many operations each."""
        columns = min(columns, aligned(channels))
        across = largest_divisor(-(-channels // columns), TASK_OPERATIONS // operations)
        return cls(channels, taps, tokens, columns, across)

    def packed(
        self, x: pypto.Tensor, weights: pypto.Tensor, table: pypto.Tensor
    ) -> Iterator[ConvTile]:
        """The kernel's loops, over a `tile_table`."""
        for index in pypto.loop(table.shape[0]):
            row, before, remaining = (table[index, field] for field in range(3))
            yield from self._across(x, weights, index, row, before, remaining)

    def unpacked(
        self, x: pypto.Tensor, weights: pypto.Tensor, batch: pypto.SymInt
    ) -> Iterator[ConvTile]:
        """The kernel's loops, where each sequence is one document."""
        length = x.shape[0] // batch
        each = (length + self.tokens - 1) // self.tokens
        for index in pypto.loop(batch * each):
            before = index % each * self.tokens
            row = index // each * length + before
            yield from self._across(x, weights, index, row, before, length - before)

    def _across(
        self,
        x: pypto.Tensor,
        weights: pypto.Tensor,
        index: pypto.SymInt,
        row: pypto.SymInt,
        before: pypto.SymInt,
        remaining: pypto.SymInt,
    ) -> Iterator[ConvTile]:
        reach, span, rows = self.taps - 1, self.across * self.columns, weights.shape[0]
        for start in pypto.loop(0, self.channels, span):
            fuse_into_one_task()
            pypto.set_vec_tile_shapes(self.taps + 1, span)
            width = (self.channels - start).min(span)
            factors = shared(ragged_view(weights, 0, start, [rows, span], rows, width))
            history = None
            if reach:
                earlier = ragged_view(
                    x, excess(row, reach), start, [reach, span], before.min(reach), width
                )
                history = pypto.fillpad(earlier)
            pypto.set_vec_tile_shapes(self.tokens + 2 * reach, self.columns)
            for first in range(0, span, self.columns):
                yield ConvTile(
                    index,
                    row,
                    remaining,
                    start + first,
                    (self.channels - start - first).min(self.columns),
                    part_of(factors, 1, first, self.columns),
                    None if history is None else part_of(history, 1, first, self.columns),
                )
