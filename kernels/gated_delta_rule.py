"""The gated delta rule on the NPU: chunk by chunk, or in one step for a single token."""

import functools

import pypto
import torch

from pypto_ops.kernels._common import FP32, cast_to, jit_options, pto_dtype
from pypto_ops.kernels._delta_chunk import Chunk, Operands, divided, filled, product, set_options
from pypto_ops.kernels._delta_heads import Heads, padded, states_of
from pypto_ops.kernels._delta_plan import (
    CHUNK,
    MASKS_SHAPE,
    Index,
    Plan,
    document_starts,
    head_rows,
    stacked_masks,
)
from pypto_ops.kernels._delta_step import step_kernel
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops._offsets import check_offsets


def _run_chunk(
    chunk: Chunk, qk: pypto.Tensor, kk: pypto.Tensor, state: pypto.Tensor, out: pypto.Tensor
) -> pypto.Tensor:
    """Stores the chunk's results, and returns the next state."""
    operands, narrow = chunk.operands, pypto.DT_BF16 if out.dtype == pypto.DT_BF16 else FP32
    with chunk.task():
        gates = chunk.gates()
        k = divided(*chunk.load_direction(operands.k))
        recalling, writing = k * gates.from_start, k * (gates.to_end * gates.beta)
        q, q_lengths = chunk.load_direction(operands.q)
        reading = cast_to(q * gates.from_start, narrow)
    with chunk.task():
        beta = chunk.beta()
        overlap, weights = chunk.overlap(kk, chunk.decay())
        scores = filled(qk) * weights * beta
        started = chunk.start_inverse(overlap * beta)
    inverse = chunk.inverse(*started)
    with chunk.task():
        writing = product(inverse, writing, a_trans=True)
        scores = product(scores, inverse, narrow)

    with chunk.task():
        recalled = product(recalling, state)
    with chunk.task():
        missing = chunk.load_values(operands.v) - recalled
        narrow_missing = cast_to(missing, narrow)
    with chunk.task():
        written = product(writing, missing, a_trans=True)
    with chunk.task():
        next_state, narrow_state = state * gates.across + written, cast_to(state, narrow)
    with chunk.task():
        old, new = product(reading, narrow_state), product(scores, narrow_missing)
    with chunk.task():
        chunk.store(divided(old + new, q_lengths) * chunk.heads.query_scale, chunk.head, out)
    return next_state


def _run_step(
    operands: Operands,
    head: Index,
    row: Index,
    left: Index,
    states: list[pypto.Tensor],
    out: pypto.Tensor,
) -> None:
    carried = iter(states)
    for group in operands.groups(head, row, left):
        qk, kk = group[0].with_keys(operands.q, operands.k)
        for chunk, state in zip(group, carried, strict=False):
            state[:] = _run_chunk(chunk, qk, kk, state, out)


def _head_bytes(heads: Heads) -> int:
    """What the tasks of one head's chunk pass to one another at a time, and its state."""
    keys, values = heads.key_size, heads.value_size
    return 4 * (CHUNK * (9 * CHUNK + 4 * (keys + values)) + 3 * keys * values)


@functools.cache
def _chunked_kernel(dtype: pypto.DataType, plan: Plan) -> Kernel:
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
        set_options()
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
    dtype, heads = pto_dtype(q.dtype), Heads.of(k, v, l2norm)
    batch, tokens, count, value_size = v.shape
    initial = states_of(initial_state, batch * check_offsets(offsets, batch), heads, v)
    values = padded(v, heads.value_size)
    out, final = torch.empty_like(values), torch.empty_like(initial)
    if tokens == 0:
        final = initial
    elif tokens == 1 and offsets is None:
        rows = (
            x.flatten(0, 2) for x in (padded(q, heads.key_size), padded(k, heads.key_size), values)
        )
        gates = (padded(x, dtype=torch.float32).view(-1, 1) for x in (g, beta))
        launch(step_kernel(dtype, heads), *rows, *gates, initial, out.flatten(0, 2), final)
    else:
        plan, out_rows = Plan.of(heads, _head_bytes(heads)), out.view(batch * tokens, -1)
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
