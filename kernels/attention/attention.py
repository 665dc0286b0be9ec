"""Attention on the NPU, for several queries. attention_decode.py has the kernel for one."""

import functools
from dataclasses import dataclass, replace

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    cache_rows,
    capped,
    causal_triangle,
    check_head_limits,
    first_key,
    holds,
    is_ragged,
    operand,
    sink_rows,
    tile_elements,
    window,
)
from pypto_ops.kernels.attention._prefill import Heads, PrefillBlock, Rows
from pypto_ops.kernels.attention._sequences import (
    Batch,
    SequenceBounds,
    Variant,
    band_argument,
    by_token,
    compact_mask,
    mask_arguments,
    sequence_starts,
)
from pypto_ops.kernels.attention.attention_decode import decode
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    check_matmul_row,
    check_size,
    jit_options,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.attention._attention_reference import Scoring, scale_or_default

# The keys are twice the rows, so that the causal diagonal lies in the last step.
PREFILL_BLOCK = PrefillBlock(rows=256, keys=512, tiles_per_task=4)


@dataclass(frozen=True)
class _Tensors:
    query: pypto.Tensor
    key: pypto.Tensor
    value: pypto.Tensor
    scales: pypto.Tensor
    sinks: pypto.Tensor
    out: pypto.Tensor
    kept: list[pypto.Tensor]  # Top and total, or nothing.


class _Queries(Rows):
    def __init__(
        self,
        block: PrefillBlock,
        batch: Batch,
        tensors: _Tensors,
        sequence: SequenceBounds,
        head: pypto.SymInt,
        row: pypto.SymInt,
    ) -> None:
        self.batch, self.tensors, self.variant = batch, tensors, batch.variant
        self.sequence, self.head, self.row = sequence, head, row
        self.band = batch.band
        self.first, self.count = batch.seen(sequence, row, block.rows)
        token = batch.token(sequence, row)
        size, value_size = self.variant.size, self.variant.value_size
        query = Heads(tensors.query, [token, head * size], size)
        out = Heads(tensors.out, [token, head * value_size], value_size)
        super().__init__(block, sequence.queries - row, query, out)

    def _first_key(self, cache: pypto.Tensor) -> pypto.SymInt:
        heads = self.variant.heads // self.variant.group
        head = self.sequence.entry * heads + self.head // self.variant.group
        first = first_key(cache, head, self.batch.entries * heads, self.batch.keys)
        return first + self.sequence.begin

    def lies_inside(self) -> pypto.SymbolicScalar | None:
        if is_ragged(self.variant.size, self.variant.value_size):
            return None
        inside = holds(self.query.matrix, self.query.corner[0], self.block.rows)
        for cache in self.tensors.key, self.tensors.value:
            inside = inside * holds(cache, self._first_key(cache) + self.first, self.block.keys)
        return inside

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        def block_of(cache: pypto.Tensor) -> pypto.Tensor:
            corner, size = [self._first_key(cache) + start, 0], cache.shape[1]
            block = window(cache, corner, [self.block.keys, aligned(size)], [keys, size])
            return operand(block, size, in_place)

        return [block_of(self.tensors.key), block_of(self.tensors.value)]

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        tensors, block, valid = self.tensors, self.block, [self.rows, keys]
        scores = scores * window(tensors.scales, [0, start], [1, block.keys], [1, keys])
        scores = capped(scores, self.variant.softcap)
        scores = self.batch.hide(scores, self.sequence, self.head, [self.row, start], valid)
        if self.variant.hides_future and is_last:
            scores = self.band.hide_future(scores, self.row, start, valid)
        return scores

    def hide_past(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt
    ) -> pypto.Tensor:
        return self.band.hide_past(scores, self.row, start, [self.rows, keys])

    def sinks(self) -> pypto.Tensor | None:
        if not self.variant.has_sinks:
            return None
        corner = [self.head * self.block.rows, 0]
        return window(self.tensors.sinks, corner, self.top.shape, [self.rows, 1])

    def extent(self, step: pypto.SymInt, count: pypto.SymbolicScalar) -> list[pypto.SymInt]:
        return self.batch.extent(step, count, self.block.keys)

    def keep(self, top: pypto.Tensor, total: pypto.Tensor) -> None:
        for column, kept in zip((top, total), self.tensors.kept, strict=False):
            pypto.assemble(column, self.batch.place(self.sequence, self.head, self.row), kept)


@functools.cache
def _kernel(variant: Variant, block: PrefillBlock, is_listed: bool) -> Kernel:
    """With ``is_listed`` it reads its sequences from ``starts``, and writes top and total too."""
    dtype, dynamic = pto_dtype(variant.dtype), pypto.DYNAMIC
    heads, size, value_size = variant.heads, variant.size, variant.value_size
    block = replace(block, tile_elements=tile_elements(variant.softcap))
    # A wide head's products are long enough as they are.
    merged = {-1: block.tiles_per_task if max(size, value_size) <= 256 else 1}
    step_bytes = block.passed_bytes(size, value_size, variant.dtype.itemsize)

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def attention_kernel(
        query: pypto.Tensor([dynamic, heads * size], dtype),
        key: pypto.Tensor([dynamic, size], dtype),
        value: pypto.Tensor([dynamic, value_size], dtype),
        mask: pypto.Tensor([dynamic, dynamic], variant.mask_type),
        mask_4d: pypto.Tensor([dynamic, dynamic, dynamic, dynamic], variant.mask_type),
        query_3d: pypto.Tensor([dynamic, dynamic, heads * size], dtype),  # For its sizes alone.
        triangle: pypto.Tensor([dynamic, dynamic], pypto.DT_BOOL),
        scales: pypto.Tensor([1, dynamic], FP32),  # One for each key in use.
        band: pypto.Tensor([dynamic, dynamic], pypto.DT_BOOL),  # For its sizes alone.
        sinks: pypto.Tensor([dynamic, 1], FP32),
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        out: pypto.Tensor([dynamic, heads * value_size], dtype),
        top: pypto.Tensor([dynamic, 1], FP32),
        total: pypto.Tensor([dynamic, 1], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        pypto.set_pass_options(vec_nbuffer_setting=merged, cube_l1_reuse_setting=merged)
        sizes = query_3d.shape[0], query_3d.shape[1], scales.shape[1]
        batch = Batch(variant, *sizes, mask, mask_4d.shape, triangle, band.shape)
        kept = [top, total] if is_listed else []
        tensors = _Tensors(query, key, value, scales, sinks, out, kept)
        for index in pypto.loop((starts.shape[0] - 1 if is_listed else batch.entries) * heads):
            which, head = index // heads, index % heads
            sequence = batch.listed(starts, which) if is_listed else batch.whole(which)
            for row in pypto.loop(0, sequence.queries, block.rows):
                rows = _Queries(block, batch, tensors, sequence, head, row)
                rows.attend(rows.count, rows.first)

    return attention_kernel


def _keys_in_use(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_causal: bool
) -> int:
    """Checks the kernels' limits too."""
    _, _, keys, value_size = value.shape
    check_head_limits(query.dtype, keys, query.shape[3], value_size)
    check_size(query, key, value, query[..., :1].expand(-1, -1, -1, value_size))
    return min(keys, query.shape[2]) if is_causal else keys


def _prefill(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    offsets: torch.Tensor | None,
    how: Scoring,
    *,
    is_listed: bool,
) -> list[torch.Tensor]:
    """The result, and top and total, which hold something only if ``is_listed``."""
    batch, heads, tokens, size = query.shape
    keys = _keys_in_use(query, key, value, how.is_causal)
    check_matmul_row(heads * size)
    starts = sequence_starts(offsets, query) if is_listed else query.new_empty(1, dtype=torch.int32)
    rows, mask = by_token(query), compact_mask(mask, keys)
    caches = [cache_rows(cache[:, :, :keys]) for cache in (key, value)]
    check_size(*caches)
    scales = query.new_full((1, keys), scale_or_default(query, how.scale), dtype=torch.float32)
    band = band_argument(how, query, keys)
    sinks = sink_rows(how.sinks, query, heads, PREFILL_BLOCK.rows)
    out = query.new_empty(batch, tokens, heads, value.shape[3])
    kept = [scales.new_empty(query.shape[:3] if is_listed else 1) for _ in range(2)]
    launch(
        _kernel(Variant.of(query, value, mask, how), PREFILL_BLOCK, is_listed),
        *(rows, *caches, *mask_arguments(mask, rows), rows.view(batch, tokens, -1)),
        *(causal_triangle(query.device), scales, band, sinks.view(-1, 1), starts),
        *(out.view(batch * tokens, -1), *(each.view(-1, 1) for each in kept)),
    )
    return [out.transpose(1, 2), *kept]


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    offsets: torch.Tensor | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    if query.shape[2] == 1 and offsets is None:
        keys = _keys_in_use(query, key, value, is_causal)
        seen = slice(max(keys - (window or keys), 0), keys)
        return decode(query, key, value, mask, seen, scale_or_default(query, scale), sinks, softcap)
    how = Scoring(is_causal, scale, window, sinks, softcap)
    return _prefill(query, key, value, mask, offsets, how, is_listed=offsets is not None)[0]


def attention_forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    offsets: torch.Tensor | None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
) -> list[torch.Tensor]:
    """One query takes the prefill kernel too, since backward must find the very same scores."""
    how = Scoring(is_causal, scale, window, sinks, softcap)
    return _prefill(query, key, value, mask, offsets, how, is_listed=True)
