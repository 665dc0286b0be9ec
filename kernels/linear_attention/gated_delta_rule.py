"""The gated delta rule on the NPU: chunk by chunk, or in one step for a single token."""

import functools
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.linear_attention._delta_chunk import (
    Chunk,
    Keys,
    Operands,
    chunk_product,
    divided,
    set_chunk_options,
)
from pypto_ops.kernels.linear_attention._delta_heads import DeltaHeads, padded, states_of
from pypto_ops.kernels.linear_attention._delta_plan import (
    CHUNK,
    MASKS_SHAPE,
    TILE_COLUMNS,
    ChunkPlan,
    document_starts,
    head_rows,
    stacked_masks,
)
from pypto_ops.kernels.linear_attention._delta_step import step_kernel
from pypto_ops.kernels.shared.common import FP32, cast_to, jit_options, on_chip, pto_dtype
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.shared.offsets import check_offsets, read_offsets


def _advance_quickly(
    chunk: Chunk,
    keys: Keys,
    inverse: pypto.Tensor,
    v: pypto.Tensor,
    scores: pypto.Tensor,
    state: pypto.Tensor,
) -> tuple[pypto.Tensor, ...]:
    """As `Chunk.advance`, for a 16-bit result, without forming the residuals.

    Returns two factors whose product is ``scores @ residuals``, and the first state, all in the
    dtype of `_narrow`; then the next state.

    The inverse is multiplied into the keys and the scores, which leaves only two tasks between one
    state and the next. It also lets the factors be rounded to bf16. The residuals could not be: on
    nearly equal keys they are large, and cancel.
    """
    narrow = _narrow(chunk)
    with chunk.task():
        writing = chunk_product(inverse, keys.writing, a_trans=True)
        shares = chunk_product(scores, inverse, narrow)
        written = chunk_product(writing, v, a_trans=True)
    with chunk.task():
        recalled = chunk_product(keys.recalling, state)
        erased = chunk_product(writing, recalled, a_trans=True)
    with chunk.task():
        missing = cast_to(v - recalled, narrow)
    with chunk.task():
        state = on_chip(state)  # Connects its two uses, so that they are one task.
        rounded = cast_to(state, narrow)
        return shares, missing, rounded, state * keys.across + written - erased


def _narrow(chunk: Chunk) -> pypto.DataType:
    """For the products that only the result depends on. A state may leave the range of fp16."""
    return pypto.DT_BF16 if chunk.operands.v.dtype == pypto.DT_BF16 else FP32


class _Queries(NamedTuple):
    given: pypto.Tensor  # As in `Direction`.
    scale: pypto.Tensor  # A column, with `l2norm`'s divisor.
    reading: pypto.Tensor  # The queries that read the first state.


def _queries(chunk: Chunk, keys: Keys) -> _Queries:
    given, q, lengths = chunk.load_direction(chunk.operands.q)
    scale = divided(pypto.full([CHUNK, 1], chunk.heads.query_scale, FP32), lengths)
    return _Queries(given, scale, cast_to(q * (keys.from_start * scale), _narrow(chunk)))


def _load(chunk: Chunk) -> tuple[_Queries, Keys]:
    """In one task, if a head is one tile. Wider ones would give it too many operations."""
    with chunk.task():
        keys = chunk.keys()
        if chunk.heads.key_size <= TILE_COLUMNS:
            return _queries(chunk, keys), keys
    with chunk.task():
        return _queries(chunk, keys), keys


def _run_chunk(
    chunk: Chunk,
    loaded: tuple[_Queries, Keys],
    products: list[pypto.Tensor],
    state: pypto.Tensor,
    out: pypto.Tensor,
) -> pypto.Tensor:
    """Stores the chunk's results, and returns the next state."""
    ((_, scale, reading), keys), (qk, kk) = loaded, products
    lower, inverse = chunk.system(kk, keys)
    with chunk.task():
        ones = pypto.full([CHUNK, 1], 1.0, FP32)  # Connects the values to this task.
        scores = qk * keys.weights * (scale * ones)
        v = None if out.dtype == FP32 else chunk.load_values(chunk.operands.v) * ones
    if v is None:
        seen, next_state = chunk.advance(keys, lower, inverse, state)
    else:
        scores, seen, state, next_state = _advance_quickly(chunk, keys, inverse, v, scores, state)
    with chunk.task():
        old, new = chunk_product(reading, state), chunk_product(scores, seen)
    with chunk.task():
        chunk.store(old + new, chunk.head, out)
    return next_state


def _run_step(
    operands: Operands,
    head: pypto.SymInt,
    row: pypto.SymInt,
    left: pypto.SymInt,
    states: list[pypto.Tensor],
    out: pypto.Tensor,
) -> None:
    carried = iter(states)
    for group in operands.groups(head, row, left):
        loaded = [_load(chunk) for chunk in group]
        q, k = (each.given for each in loaded[0])
        products = group[0].with_keys(k, q, k)
        for chunk, own, state in zip(group, loaded, carried, strict=False):
            state[:] = _run_chunk(chunk, own, products, state, out)


def _head_bytes(heads: DeltaHeads) -> int:
    """What the tasks of one head's chunk pass to one another at a time, and its state."""
    keys, values = heads.key_size, heads.value_size
    return 4 * (CHUNK * (9 * CHUNK + 4 * (keys + values)) + 3 * keys * values)


@functools.cache
def _chunked_kernel(dtype: pypto.DataType, plan: ChunkPlan) -> Kernel:
    heads, dynamic = plan.heads, pypto.DYNAMIC
    count, value_size = heads.values, heads.value_size

    @pypto.frontend.jit(**jit_options(plan.steps))
    def gated_delta_rule_kernel(
        q: pypto.Tensor([dynamic, heads.keys * heads.key_size], dtype),
        k: pypto.Tensor([dynamic, heads.keys * heads.key_size], dtype),
        v: pypto.Tensor([dynamic, count * value_size], dtype),
        g: pypto.Tensor([count, dynamic], FP32),
        beta: pypto.Tensor([count, dynamic], FP32),
        masks: pypto.Tensor(MASKS_SHAPE, FP32),
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        initial: pypto.Tensor([dynamic, value_size], FP32),
        out: pypto.Tensor([dynamic, count * value_size], dtype),
        final: pypto.Tensor([dynamic, value_size], FP32),
    ):
        set_chunk_options()
        operands = Operands(plan, q, k, v, g, beta, masks)
        for first in pypto.loop(0, (starts.shape[0] - 1) * count, plan.together):
            begin, end = starts[first // count], starts[first // count + 1]
            states = plan.load_states(initial, first)
            for token in pypto.loop(0, end - begin, CHUNK):
                _run_step(operands, first % count, begin + token, end - begin - token, states, out)
            plan.store_states(states, first, final)

    return gated_delta_rule_kernel


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    l2norm: bool,
    offsets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype, heads = pto_dtype(q.dtype), DeltaHeads.of(k, v, l2norm)
    batch, tokens, count, value_size = v.shape
    initial = states_of(initial_state, batch * check_offsets(offsets, batch), heads, v)
    values = padded(v, heads.value_size)
    out, final = torch.empty_like(values), torch.empty_like(initial)
    if tokens == 0:
        if offsets is not None:
            read_offsets(offsets, batch, tokens)  # Refuses bad values.
        final = initial
    elif tokens == 1 and offsets is None:
        rows = (
            x.flatten(0, 2) for x in (padded(q, heads.key_size), padded(k, heads.key_size), values)
        )
        gates = (padded(x, dtype=torch.float32).view(-1, 1) for x in (g, beta))
        launch(step_kernel(dtype, heads), *rows, *gates, initial, out.flatten(0, 2), final)
    else:
        plan, out_rows = ChunkPlan.of(heads, _head_bytes(heads)), out.view(batch * tokens, -1)
        sequences = (
            *map(plan.key_rows, (q, k)),
            values.view_as(out_rows),
            head_rows(g),
            head_rows(beta),
        )
        tables = stacked_masks(v.device), document_starts(offsets, v)
        launch(_chunked_kernel(dtype, plan), *sequences, *tables, initial, out_rows, final)
    final = final.view(-1, count, heads.key_size, heads.value_size)
    return out[..., :value_size], final[..., : k.shape[3], :value_size]
