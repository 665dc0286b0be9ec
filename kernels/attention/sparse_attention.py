"""Attention over chosen keys on the NPU. A loop step takes the heads of one query.

The heads that share a key head are the rows of its products, and all its slots are one block.
"""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.attention._attention import check_head_limits, check_scale, first_key
from pypto_ops.kernels.attention._chosen import (
    Chosen,
    capacity_for,
    emptiness,
    index_operands,
    padded,
)
from pypto_ops.kernels.attention._prefill import Heads
from pypto_ops.kernels.attention._token_heads import (
    TokenHeads,
    alike_rows,
    heads_at_once,
    merge_tiles,
    sizes_of,
)
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    check_size,
    jit_options,
    largest_divisor,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.attention._attention_reference import scale_or_default

# The most sets of heads in a step, which share the sort of its indices.
SETS = 2


@dataclass(frozen=True)
class Sparse:
    """What is compiled in. The sizes are those after `padded`."""

    dtype: torch.dtype
    heads: int
    group: int
    size: int
    value_size: int
    capacity: int
    scale: float

    @classmethod
    def of(
        cls, query: torch.Tensor, value: torch.Tensor, indices: torch.Tensor, scale: float | None
    ) -> "Sparse":
        _, heads, _, size = query.shape
        _, key_heads, keys, value_size = value.shape
        check_head_limits(query.dtype, min(keys, query.numel()), size, value_size)
        sizes = aligned(size), aligned(value_size)
        check_size(*(each[..., :1].expand(-1, -1, -1, max(sizes)) for each in (query, value)))
        scale, capacity = scale_or_default(query, scale), capacity_for(indices.shape[2])
        check_scale(scale)
        return cls(query.dtype, heads, heads // key_heads, *sizes, capacity, scale)

    @property
    def rows(self) -> int:
        """The heads of a set."""
        return heads_at_once(self.group)

    def first_key(
        self, cache: pypto.Tensor, query: pypto.Tensor, sizes: pypto.Tensor, row: pypto.SymInt
    ) -> pypto.SymInt:
        """Where the keys of a row of the queries begin in `cache_rows`."""
        (entries, keys), key_heads = sizes.shape, self.heads // self.group
        head = row // (query.shape[0] // entries) * key_heads + row % self.heads // self.group
        return first_key(cache, head, entries * key_heads, keys)


def by_head(heads: torch.Tensor) -> torch.Tensor:
    """[batch, heads, tokens, size], padded, with a row for each head of each token."""
    return as_rows(padded(heads.transpose(1, 2)))


@dataclass(frozen=True)
class _Tensors:
    query: pypto.Tensor
    key: pypto.Tensor
    value: pypto.Tensor
    indices: pypto.Tensor
    table: pypto.Tensor
    sizes: pypto.Tensor
    out: pypto.Tensor
    top: pypto.Tensor
    total: pypto.Tensor


class _Set(TokenHeads):
    def __init__(self, spec: Sparse, tensors: _Tensors, chosen: Chosen, row: pypto.SymInt) -> None:
        query, out = (Heads(each, [row, 0], each.shape[1]) for each in (tensors.query, tensors.out))
        super().__init__(spec.rows, spec.capacity, query, out)
        self.spec, self.tensors, self.chosen, self.row = spec, tensors, chosen, row

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        tensors, chosen, rows = self.tensors, self.chosen, self.block.rows
        places = chosen.places(
            self.spec.first_key(tensors.key, tensors.query, tensors.sizes, self.row)
        )
        key = chosen.gather(tensors.key, places, rows, transposed=True)
        return [key, chosen.gather(tensors.value, places, rows)]

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        return self.chosen.hide(scores * self.spec.scale)

    def _write(self, result: pypto.Tensor) -> None:
        super()._write(self.chosen.unless_empty(result))

    def keep(self, top: pypto.Tensor, total: pypto.Tensor) -> None:
        pypto.assemble(top, [self.row, 0], self.tensors.top)
        pypto.assemble(total, [self.row, 0], self.tensors.total)


def _attend(spec: Sparse, tensors: _Tensors, row: pypto.SymbolicScalar, sets: int) -> None:
    token, keys = row // spec.heads, tensors.sizes.shape[1]

    def step(may_be_empty: bool) -> None:
        chosen = Chosen(tensors.indices, tensors.table, spec.capacity, token, keys, may_be_empty)
        for index in range(sets):
            _Set(spec, tensors, chosen, row + index * spec.rows).attend_once()

    for may_be_empty in emptiness(tensors.indices, token):
        step(may_be_empty)


@functools.cache
def _kernel(spec: Sparse) -> Kernel:
    dtype, dynamic = pto_dtype(spec.dtype), pypto.DYNAMIC
    sets = largest_divisor(spec.heads // spec.rows, SETS)
    step_bytes = sets * aligned(spec.rows) * 10 * (spec.capacity + spec.size)

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def sparse_attention_kernel(
        query: pypto.Tensor([dynamic, spec.size], dtype),
        key: pypto.Tensor([dynamic, spec.size], dtype),
        value: pypto.Tensor([dynamic, spec.value_size], dtype),
        indices: pypto.Tensor([dynamic, dynamic], pypto.DT_INT32),
        table: pypto.Tensor([1, 1], pypto.DT_INT32),
        sizes: pypto.Tensor([dynamic, dynamic], dtype),  # From `sizes_of`.
        out: pypto.Tensor([dynamic, spec.value_size], dtype),
        top: pypto.Tensor([dynamic, 1], FP32),
        total: pypto.Tensor([dynamic, 1], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        merge_tiles()
        tensors = _Tensors(query, key, value, indices, table, sizes, out, top, total)
        for row in pypto.loop(0, query.shape[0], sets * spec.rows):
            _attend(spec, tensors, row, sets)

    return sparse_attention_kernel


def sparse_attention_forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    indices: torch.Tensor,
    scale: float | None,
) -> list[torch.Tensor]:
    spec, shape = Sparse.of(query, value, indices, scale), query.transpose(1, 2).shape[:3]
    listed, caches = index_operands(indices, key.shape[2]), alike_rows(padded(key), padded(value))
    out = query.new_empty(*shape, spec.value_size)
    kept = [query.new_empty(shape, dtype=torch.float32) for _ in range(2)]
    launch(
        _kernel(spec),
        *(by_head(query), *caches, *listed, sizes_of(caches[0], len(key), key.shape[2])),
        *(as_rows(out), *(each.view(-1, 1) for each in kept)),
    )
    return [each.transpose(1, 2) for each in (out[..., : value.shape[3]], *kept)]


def sparse_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, indices: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:  # fmt: skip
    return sparse_attention_forward(query, key, value, indices, scale)[0]
