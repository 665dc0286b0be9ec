"""`attention` for one query, in one launch that reads the KV cache in place.

A cube core loads whole tiles, which must not pass the end of a tensor's storage. So of several
spans the first is the short one. A lone span whose tile would pass the end is staged, as is every
span of a head that is narrower than its tile.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    FEW_ROWS,
    cache_rows,
    exceeds,
    first_key,
    is_ragged,
    mask_type,
    masked,
    operand,
    unexpanded,
    window,
)
from pypto_ops.kernels.attention._decoding import (
    MOST_SPANS,
    Decoder,
    HeadSpec,
    Split,
    scratch,
    sink_column,
)
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    check_size,
    excess,
    jit_options,
    no_combine_axis,
    pto_dtype,
    staged,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch

# Three spans of eight key heads fill the 24 cube cores.
SPLITS = (Split(512, 1), Split(1024, 1), Split(1024, 3), Split(3072, MOST_SPANS))


@dataclass
class Slices(Decoder):
    key: pypto.Tensor
    value: pypto.Tensor
    keys: pypto.SymbolicScalar
    mask: pypto.Tensor | None
    mask_has_heads: bool
    batch: pypto.SymbolicScalar
    spare: pypto.SymbolicScalar  # The rows of storage that follow both caches.

    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        return self.keys

    def extent(self, row: pypto.SymInt, span: pypto.SymInt, split: Split) -> list[pypto.SymInt]:
        begin, keys = self.begin(row), self.covered(row)
        if split.spans == 1:
            return [begin, keys]
        missing = split.keys - 1 - (keys - 1) % split.keys
        start = span * split.keys
        return [begin + excess(start, missing), (start + split.keys - missing).min(split.keys)]

    def _first_key(self, rows: pypto.Tensor, row: pypto.SymInt) -> pypto.SymInt:
        head, heads = row // self.heads.group, self.query.shape[0] // self.heads.group
        return first_key(rows, head, heads, self.keys)

    def _windows(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> Iterator[tuple[pypto.Tensor, int]]:
        for rows in self.key, self.value:
            corner, size = [self._first_key(rows, row) + start, 0], rows.shape[1]
            yield window(rows, corner, [span, aligned(size)], [keys, size]), size

    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        return [operand(*each, rows_exist=True) for each in self._windows(row, start, keys, span)]

    def _read_staged(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        return [staged(each) for each, _ in self._windows(row, start, keys, span)]

    def _passes_the_end(self, row: pypto.SymInt, split: Split) -> pypto.SymbolicScalar:
        row = row + self.heads.step_rows[-1]
        key, value = (rows.shape[0] - self._first_key(rows, row) for rows in (self.key, self.value))
        return 1 - exceeds(key.min(value) + self.spare, self.begin(row) + split.keys - 1)

    def spans(self, row: pypto.SymInt, which: int) -> pypto.SymbolicScalar:
        """The spans that are read in place."""
        spans, split = super().spans(row, which), self.splits[which]
        return spans if split.spans > 1 else spans * (1 - self._passes_the_end(row, split))

    def attend_all(self, row: pypto.SymInt) -> None:
        super().attend_all(row)
        lone = [split for split in self.splits if split.spans == 1]
        in_place = sum(self.spans(row, which) for which in range(len(lone)))
        for _ in pypto.loop(1 - exceeds(self.covered(row), lone[-1].keys) - in_place):
            self.attend(row, 0, lone[-1], self._read_staged)

    def hide(
        self, scores: pypto.Tensor, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt
    ) -> pypto.Tensor:
        if self.mask is None:
            return scores
        # A mask that the batch shares has fewer rows, and so wraps around.
        if self.mask_has_heads:
            first, rows = row % self.mask.shape[0], self.heads.rows
        else:
            first, rows = row // (self.query.shape[0] // self.batch) % self.mask.shape[0], 1
        seen = window(self.mask, [first, start], [rows, scores.shape[1]], [rows, keys])
        return masked(scores, seen)


def splits_for(heads: HeadSpec) -> list[Split]:
    """A sequence that has several spans is at least as long as one."""
    splits: list[Split] = []
    for keys, spans in SPLITS:
        fitted = heads.fitted(keys)
        splits.append(Split(fitted if spans == 1 else min(fitted, splits[-1].reach), spans))
    return splits


def steps_in_flight(heads: HeadSpec) -> int:
    splits = splits_for(heads)
    staged_keys = splits[-1 if is_ragged(heads.size, heads.value_size) else 1].keys
    scores = 8 * FEW_ROWS * splits[-1].keys
    product_bytes = scores + (2 * staged_keys + FEW_ROWS) * heads.key_bytes
    return steps_within_workspace(heads.together * product_bytes)


@functools.cache
def _kernel(
    heads: HeadSpec,
    mask_dtype: torch.dtype | None,
    mask_has_heads: bool,
    sinks_dtype: torch.dtype | None,
) -> Kernel:
    dtype, dynamic, splits = pto_dtype(heads.dtype), pypto.DYNAMIC, splits_for(heads)
    size, value_size = heads.size, heads.value_size

    @pypto.frontend.jit(**jit_options(steps_in_flight(heads)))
    def attention_decode_kernel(
        query: pypto.Tensor([dynamic, size], dtype),
        key: pypto.Tensor([dynamic, size], dtype),
        value: pypto.Tensor([dynamic, value_size], dtype),
        mask: pypto.Tensor([dynamic, dynamic], mask_type(mask_dtype or heads.dtype)),
        sizes: pypto.Tensor([dynamic, dynamic], dtype),  # [batch, keys], and never read.
        room: pypto.Tensor([dynamic], dtype),  # From `room_after`, and never read.
        sinks: pypto.Tensor([dynamic, 1], pto_dtype(sinks_dtype or heads.dtype)),
        by_query: pypto.Tensor([dynamic, dynamic], FP32),
        by_span: pypto.Tensor([dynamic, heads.partial_width], FP32),
        out: pypto.Tensor([dynamic, value_size], dtype),
    ):
        no_combine_axis()
        seen = mask if mask_dtype is not None else None
        slices = key, value, sizes.shape[1], seen, mask_has_heads, sizes.shape[0]
        fields = heads, splits, query, by_query, by_span, out, *slices, room.shape[0] - 1
        Slices(*fields, sinks=sinks if sinks_dtype is not None else None).run()

    return attention_decode_kernel


def room_after(caches: list[torch.Tensor]) -> torch.Tensor:
    """One element, and one more for each row of storage that follows every cache, up to a span."""
    spare = SPLITS[-1].keys
    for cache in caches:
        stored = cache.untyped_storage().nbytes() // cache.itemsize - int(cache.storage_offset())
        spare = min(spare, stored // cache.shape[1] - len(cache))
    return caches[0].as_strided((1 + spare,), (1,))


def decode(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    seen: slice,
    scale: float,
    sinks: torch.Tensor | None,
    softcap: float | None,
) -> torch.Tensor:
    """Attends to the keys in ``seen``."""
    (batch, count, _, _), keys = query.shape, seen.stop - seen.start
    heads = HeadSpec.of(query, key.shape[1], value.shape[3], scale, softcap)
    rows, caches = as_rows(query), [cache_rows(cache[:, :, seen]) for cache in (key, value)]
    check_size(*caches)
    partials = scratch(rows, heads, splits_for(heads), keys)
    sizes, column = caches[0].as_strided((batch, keys), (keys, 1)), sink_column(sinks, query)
    sinks_dtype = None if sinks is None else column.dtype
    if mask is None:
        kernel, mask = _kernel(heads, None, False, sinks_dtype), sizes
    else:
        mask = unexpanded(mask, seen.stop)[..., seen]
        kernel, mask = _kernel(heads, mask.dtype, mask.shape[1] > 1, sinks_dtype), as_rows(mask)
    out = query.new_empty(batch * count, heads.value_size)
    launch(kernel, rows, *caches, mask, sizes, room_after(caches), column, *partials, out)
    return out.view(batch, 1, count, -1).transpose(1, 2)
