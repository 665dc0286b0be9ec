"""What attention's prefill and backward share: which queries attend to which keys, and their
masks."""

from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.attention._attention import Band, mask_type, masked, unexpanded, window
from pypto_ops.kernels.shared.common import check_size, excess
from pypto_ops.ops.attention._attention_reference import Scoring
from pypto_ops.ops.shared.offsets import read_offsets, send_table


@dataclass(frozen=True)
class Variant:
    """What is compiled in."""

    dtype: torch.dtype
    heads: int
    group: int
    size: int
    value_size: int
    is_causal: bool  # Only without a window. With one, `band_argument` tells.
    mask_dtype: torch.dtype | None
    mask_has_rows: bool
    has_window: bool
    has_sinks: bool
    softcap: float | None

    @classmethod
    def of(
        cls, query: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, how: Scoring
    ) -> "Variant":
        """``mask`` is from `compact_mask`."""
        return cls(
            dtype=query.dtype,
            heads=query.shape[1],
            group=query.shape[1] // value.shape[1],
            size=query.shape[3],
            value_size=value.shape[3],
            is_causal=how.is_causal and how.window is None,
            mask_dtype=None if mask is None else mask.dtype,
            mask_has_rows=mask is not None and mask.shape[2] > 1,
            has_window=how.window is not None,
            has_sinks=how.sinks is not None,
            softcap=how.softcap,
        )

    @property
    def hides_future(self) -> bool:
        return self.is_causal or self.has_window

    @property
    def mask_type(self) -> pypto.DataType:
        return mask_type(self.mask_dtype or self.dtype)


def compact_mask(mask: torch.Tensor | None, keys: int) -> torch.Tensor | None:
    if mask is None:
        return None
    mask = unexpanded(mask, keys)
    check_size(mask)
    return mask.contiguous()


def mask_arguments(mask: torch.Tensor | None, rows: torch.Tensor) -> list[torch.Tensor]:
    """As a matrix, and again for its sizes alone: a reshape in the kernel would be a task."""
    if mask is None:
        mask = rows.view(-1)[:1].view(1, 1, 1, 1)  # Never read.
    return [mask.flatten(0, -2), mask]


def band_argument(how: Scoring, query: torch.Tensor, keys: int) -> torch.Tensor:
    """Its sizes are the window, and 1 if the queries are the first keys or 2 if the last."""
    window = min(how.window or 1, max(query.shape[2], keys))
    return query.new_empty(window, 2 - how.is_causal, dtype=torch.bool)


def by_token(tensor: torch.Tensor) -> torch.Tensor:
    """[batch, heads, tokens, size] as a matrix with a row for each token."""
    batch, _, tokens, _ = tensor.shape
    return tensor.transpose(1, 2).contiguous().view(batch * tokens, -1)


def sequence_starts(offsets: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor:
    """The bounds of the sequences that are not empty, among all the batch's queries."""
    batch, _, tokens, _ = query.shape
    if offsets is None:
        return torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=query.device)
    rows = read_offsets(offsets, batch, tokens)
    starts = rows + tokens * torch.arange(batch, device="cpu")[:, None]
    return send_table(starts.flatten().unique_consecutive(), query.device)


@dataclass(frozen=True)
class SequenceBounds:
    """A document, or all of an entry of the batch."""

    entry: pypto.SymInt
    begin: pypto.SymInt
    queries: pypto.SymbolicScalar
    keys: pypto.SymbolicScalar


@dataclass(frozen=True)
class Batch:
    """The sizes and the mask of a launch."""

    variant: Variant
    entries: pypto.SymbolicScalar
    queries: pypto.SymbolicScalar
    keys: pypto.SymbolicScalar
    mask: pypto.Tensor
    mask_shape: list[pypto.SymbolicScalar]
    triangle: pypto.Tensor
    band_shape: list[pypto.SymbolicScalar]

    def whole(self, entry: pypto.SymInt) -> SequenceBounds:
        return SequenceBounds(entry, 0, self.queries, self.keys)

    def listed(self, starts: pypto.Tensor, index: pypto.SymInt) -> SequenceBounds:
        """From `sequence_starts`. There are documents only if keys and queries are as many."""
        first, queries = starts[index], starts[index + 1] - starts[index]
        keys = queries + self.keys - self.queries
        return SequenceBounds(first // self.queries, first % self.queries, queries, keys)

    def token(self, sequence: SequenceBounds, row: pypto.SymInt) -> pypto.SymInt:
        """A query's row in `by_token`."""
        return sequence.entry * self.queries + sequence.begin + row

    def place(
        self, sequence: SequenceBounds, head: pypto.SymInt, row: pypto.SymInt
    ) -> list[pypto.SymInt]:
        """A query's corner in [batch, heads, queries] as one column."""
        plane = sequence.entry * self.variant.heads + head
        return [plane * self.queries + sequence.begin + row, 0]

    @property
    def band(self) -> Band:
        """For a variant that `hides_future`."""
        if not self.variant.has_window:
            return Band(self.triangle, 0, 0, None)
        size, are_last = self.band_shape[0], self.band_shape[1] - 1
        return Band(self.triangle, are_last * self.keys, are_last * self.queries, size)

    def seen(
        self, sequence: SequenceBounds, row: pypto.SymInt, rows: int
    ) -> tuple[pypto.SymInt, pypto.SymbolicScalar]:
        """The first key that a block of queries sees, and how many. A block that sees none is given
        one."""
        if not self.variant.has_window:
            return 0, sequence.keys.min(row + rows) if self.variant.is_causal else sequence.keys
        reach, begin = self.band.reach(row + rows), self.band.begin(row)
        last = excess(reach - excess(reach, sequence.keys), 1)
        count = excess(last, begin) + 1
        return last + 1 - count, count

    def extent(
        self, step: pypto.SymInt, count: pypto.SymbolicScalar, most: int
    ) -> list[pypto.SymInt]:
        """As `Rows.extent`, in steps of at most ``most`` keys.

        A window's keys are shared evenly. Each step then has at least half a block, so that one
        diagonal of the band lies in the first step, and the other in the last.
        """
        if not self.variant.has_window:
            return [step * most, (count - step * most).min(most)]
        steps = (count + most - 1) // most
        start, end = (each * count // steps for each in (step, step + 1))
        return [start, end - start]

    def hide(
        self,
        scores: pypto.Tensor,
        sequence: SequenceBounds,
        head: pypto.SymInt,
        corner: list[pypto.SymInt],
        valid: list[pypto.SymInt],
    ) -> pypto.Tensor:
        """Applies the mask to a block of scores, whose ``corner`` counts within the sequence."""
        if self.variant.mask_dtype is None:
            return scores
        entries, heads, rows, _ = self.mask_shape
        plane = (
            sequence.entry * entries // self.entries * heads + head * heads // self.variant.heads
        )
        row, key = (sequence.begin + each for each in corner)
        if self.variant.mask_has_rows:
            seen = window(self.mask, [plane * rows + row, key], scores.shape, valid)
        else:
            seen = window(self.mask, [plane, key], [1, scores.shape[1]], [1, valid[1]])
        return masked(scores, seen)
