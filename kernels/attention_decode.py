"""`attention` for one query, in one launch that reads the cache where it lies."""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._attention import (
    cache_rows,
    first_key,
    mask_type,
    masked,
    unexpanded,
    window,
)
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    check_size,
    jit_options,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._decoding import MOST_SPANS, Decoder, HeadSpec, Split, scratch
from pypto_ops.npu.launch import Kernel, launch

# Three spans of eight key heads fill the 24 cube cores.
SPLITS = (Split(512, 1), Split(1024, 1), Split(1024, 3), Split(3072, MOST_SPANS))


@dataclass
class _Slices(Decoder):
    key: pypto.Tensor
    value: pypto.Tensor
    keys: pypto.SymbolicScalar
    mask: pypto.Tensor | None
    mask_has_heads: bool
    batch: pypto.SymbolicScalar

    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        return self.keys

    def read(
        self, row: pypto.SymInt, start: pypto.SymInt, keys: pypto.SymInt, span: int
    ) -> list[pypto.Tensor]:
        head, heads = row // self.heads.group, self.query.shape[0] // self.heads.group
        return [
            window(
                rows,
                [first_key(rows, head, heads, self.keys) + start, 0],
                [span, aligned(rows.shape[1])],
                [keys, rows.shape[1]],
            )
            for rows in (self.key, self.value)
        ]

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


def _splits(heads: HeadSpec) -> list[Split]:
    return [Split(heads.fitted(split.keys), split.spans) for split in SPLITS]


@functools.cache
def _kernel(heads: HeadSpec, mask_dtype: torch.dtype | None, mask_has_heads: bool) -> Kernel:
    dtype, dynamic, splits = pto_dtype(heads.dtype), pypto.DYNAMIC, _splits(heads)
    size, value_size = heads.size, heads.value_size

    @pypto.frontend.jit(**jit_options(steps_within_workspace(8 * heads.rows * splits[-1].keys)))
    def attention_decode_kernel(
        query: pypto.Tensor([dynamic, size], dtype),
        key: pypto.Tensor([dynamic, size], dtype),
        value: pypto.Tensor([dynamic, value_size], dtype),
        mask: pypto.Tensor([dynamic, dynamic], mask_type(mask_dtype or heads.dtype)),
        sizes: pypto.Tensor([dynamic, dynamic], dtype),  # [batch, keys], and never read.
        by_query: pypto.Tensor([dynamic, dynamic], FP32),
        by_span: pypto.Tensor([dynamic, heads.partial_width], FP32),
        out: pypto.Tensor([dynamic, value_size], dtype),
    ):
        seen = mask if mask_dtype is not None else None
        slices = key, value, sizes.shape[1], seen, mask_has_heads, sizes.shape[0]
        _Slices(heads, splits, query, by_query, by_span, out, *slices).run(may_be_empty=False)

    return attention_decode_kernel


def decode(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    keys: int,
    scale: float,
) -> torch.Tensor:
    """Attends to the first ``keys`` keys."""
    batch, count, _, size = query.shape
    heads = HeadSpec(query.dtype, count // key.shape[1], size, value.shape[3], scale)
    rows, caches = as_rows(query), [cache_rows(cache[:, :, :keys]) for cache in (key, value)]
    check_size(*caches)
    partials = scratch(rows, heads, _splits(heads), keys)
    sizes = caches[0].as_strided((batch, keys), (keys, 1))
    if mask is None:
        kernel, seen = _kernel(heads, None, False), sizes
    else:
        mask = unexpanded(mask, keys)
        kernel, seen = _kernel(heads, mask.dtype, mask.shape[1] > 1), as_rows(mask)
    out = query.new_empty(batch * count, heads.value_size)
    launch(kernel, rows, *caches, seen, sizes, *partials, out)
    return out.view(batch, 1, count, -1).transpose(1, 2)
