"""The gated delta rule's gradients on the NPU, by the steps of the op's ``_delta_chunks.py``.

A pass forward leaves each chunk's first state, inverse and residuals on a tape. A pass backward
works from those, and carries the gradient of the state.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.linear_attention._delta_chunk import (
    Chunk,
    Operands,
    chunk_product,
    divided,
    row_sums,
    set_chunk_options,
)
from pypto_ops.kernels.linear_attention._delta_heads import (
    DeltaHeads,
    as_column,
    as_row,
    column_sums,
    states_of,
)
from pypto_ops.kernels.linear_attention._delta_plan import (
    BEFORE,
    CHUNK,
    MASKS_SHAPE,
    UP_TO,
    ChunkPlan,
    document_starts,
    head_rows,
    stacked_masks,
    token_rows,
)
from pypto_ops.kernels.shared.common import FP32, check_size, jit_options, on_chip, pto_dtype
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.shared.offsets import check_offsets

# Larger heads make tasks that are too long for a card, and spill more than the workspace holds.
MAX_KEY_SIZE = 512
MAX_STATE_ELEMENTS = 512 * 512

# The gradient of v is beta times that of the update. Below this, beta is not divided out of it.
_LEAST_DIVISOR = 2.0**-10


class _Entry(NamedTuple):
    """What the tape holds of one head's chunk."""

    state: pypto.Tensor
    inverse: pypto.Tensor
    residual: pypto.Tensor


@dataclass
class _Tape:
    """A chunk's slot is its first row over `CHUNK`, plus the number of documents before its own."""

    heads: DeltaHeads
    tensors: _Entry

    def _places(
        self, chunk: Chunk, document: pypto.SymInt
    ) -> list[tuple[pypto.Tensor, int, pypto.SymInt]]:
        index = (chunk.row // CHUNK + document) * self.heads.values + chunk.head
        heights = self.heads.key_size, CHUNK, CHUNK
        return [(x, rows, index * rows) for x, rows in zip(self.tensors, heights, strict=True)]

    def write(self, chunk: Chunk, document: pypto.SymInt, entry: _Entry) -> None:
        for value, (tensor, _, row) in zip(entry, self._places(chunk, document), strict=True):
            pypto.assemble(value, [row, 0], tensor)

    def read(self, chunk: Chunk, document: pypto.SymInt) -> _Entry:
        places = self._places(chunk, document)
        return _Entry(*(pypto.view(x, [rows, x.shape[1]], [row, 0]) for x, rows, row in places))


@dataclass
class _Gradients:
    out: pypto.Tensor
    q: pypto.Tensor
    k: pypto.Tensor
    v: pypto.Tensor
    g: pypto.Tensor
    beta: pypto.Tensor


class _Directions(NamedTuple):
    """A key head's chunk. Both are normalised if asked, and neither is scaled."""

    q: pypto.Tensor
    k: pypto.Tensor
    q_lengths: pypto.Tensor | None
    k_lengths: pypto.Tensor | None
    qk: pypto.Tensor
    kk: pypto.Tensor

    @classmethod
    def of(cls, chunk: Chunk) -> "_Directions":
        with chunk.task():
            q, k = map(chunk.load_direction, (chunk.operands.q, chunk.operands.k))
            units = divided(q.wide, q.lengths), divided(k.wide, k.lengths)
        return cls(*units, q.lengths, k.lengths, *chunk.with_keys(k.given, q.given, k.given))


class _Gates(NamedTuple):
    """A chunk's beta and decays, each as a column."""

    beta: pypto.Tensor
    from_start: pypto.Tensor
    to_end: pypto.Tensor
    across: pypto.Tensor


class _Backward:
    """One value head's chunk. The queries' scale is applied to the gradient of the result.

    ``scores`` and ``overlap`` lack beta, so that it has a gradient where it is zero.
    """

    def __init__(self, chunk: Chunk, keys: _Directions, entry: _Entry, grads: _Gradients) -> None:
        self.chunk, self.keys, self.entry, self.grads = chunk, keys, entry, grads
        with chunk.task():
            decay, from_start, to_end, across = chunk.decays()
            beta = chunk.beta()
            self.gates = gates = _Gates(as_column(beta), from_start, as_column(to_end), across)
            self.shares = decay * beta
            weights = decay if keys.k_lengths is None else decay / as_row(keys.k_lengths)
        with chunk.task():
            self.recalling = keys.k * gates.from_start
            self.writing = keys.k * (gates.to_end * gates.beta)
            self.d_out = chunk.load_values(grads.out) * chunk.heads.query_scale
            self.d_read = self.d_out * gates.from_start
        with chunk.task():
            beta = chunk.beta()
            self.overlap = divided(keys.kk * weights, keys.k_lengths) * chunk.mask(BEFORE)
            self.scores = divided(keys.qk * weights, keys.q_lengths)
            self.lower, self.full_scores = self.overlap * beta, self.scores * beta

    def to_start(self, d_next: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
        """The gradients of the values and of the chunk's first state."""
        chunk = self.chunk
        with chunk.task():
            via_out = chunk_product(self.full_scores, self.d_out, a_trans=True)
        with chunk.task():
            via_next = chunk_product(self.writing, d_next)
        with chunk.task():
            d_residual = via_out + via_next
        dv = chunk.solve(self.lower, self.entry.inverse, d_residual, transposed=True)
        with chunk.task():
            recalled = chunk_product(self.recalling, dv, a_trans=True)
        with chunk.task():
            read = chunk_product(self.keys.q, self.d_read, a_trans=True)
        with chunk.task():
            return dv, d_next * self.gates.across + read - recalled

    def run(self, d_next: pypto.Tensor) -> tuple[pypto.Tensor, ...]:
        """Stores the gradients of v, g and beta. Returns those of q, k and the first state."""
        chunk, keys, gates, (state, _, residual) = self.chunk, self.keys, self.gates, self.entry
        dv, d_state = self.to_start(d_next)
        with chunk.task():
            chunk.store(dv, chunk.head, self.grads.v)
        with chunk.task():
            d_scores, d_overlap = (
                chunk_product(x, residual, b_trans=True) for x in (self.d_out, dv)
            )
        with chunk.task():
            q_read, k_read = (chunk_product(x, state, b_trans=True) for x in (self.d_read, dv))
        with chunk.task():
            k_written = chunk_product(residual, d_next, b_trans=True)
        with chunk.task():
            spans = d_scores * self.scores - d_overlap * self.overlap
            d_qk, d_kk = d_scores * self.shares, d_overlap * self.shares * chunk.mask(BEFORE)
            by_origin, spans = column_sums(on_chip(spans)), spans * chunk.beta()
        with chunk.task():
            q_within, k_within = (
                chunk_product(d_qk, keys.k),
                chunk_product(d_qk, keys.q, a_trans=True),
            )
        with chunk.task():
            k_later, k_earlier = (
                chunk_product(d_kk, keys.k),
                chunk_product(d_kk, keys.k, a_trans=True),
            )
        with chunk.task():
            crossing = chunk_product(spans, chunk.mask(BEFORE), b_trans=True)
        with chunk.task():
            k_read, k_written = k_read * gates.from_start, k_written * gates.to_end
            by_start = row_sums(keys.q * q_read - keys.k * k_read)
            by_end = row_sums(keys.k * k_written)
            dq = q_read + q_within
            dk = k_written * gates.beta - k_read + k_within - k_later - k_earlier
        with chunk.task():
            # The quotient is the more accurate, since the sum may cancel.
            beta, summed = chunk.beta(), by_origin + as_row(by_end)
            quotient = as_row(row_sums(dv * residual)) / beta
            d_beta = pypto.where(pypto.gt(pypto.abs(beta), _LEAST_DIVISOR), quotient, summed)
            chunk.store_gate(d_beta, self.grads.beta)
            # g[t] is in every decay whose span holds token t. Summing just those keeps the
            # gradient's relative precision under strong decay, where it is tiny.
            up_to = chunk.mask(UP_TO)
            terms = up_to * (crossing + by_start) - (up_to - 1.0) * (by_end * gates.beta)
            whole = row_sums(column_sums(d_next * state * gates.across))
            dg = column_sums(terms) + pypto.expand_clone(whole, [1, CHUNK])
            chunk.store_gate(dg, self.grads.g)
        return dq, dk, d_state


def _store_direction(
    chunk: Chunk,
    parts: list[pypto.Tensor],
    unit: pypto.Tensor,
    lengths: pypto.Tensor | None,
    to: pypto.Tensor,
) -> None:
    with chunk.task():
        grad = sum(parts[1:], parts[0])
        if lengths is not None:
            grad = (grad - unit * row_sums(grad * unit)) / lengths
        chunk.store(grad, chunk.key_head, to)


@dataclass
class _Passes:
    """A loop step of each pass, from the head ``first`` on among those of all the documents."""

    operands: Operands
    tape: _Tape
    grads: _Gradients

    def forward(
        self, first: pypto.SymInt, row: pypto.SymInt, left: pypto.SymInt, states: list[pypto.Tensor]
    ) -> None:
        count, carried = self.tape.heads.values, iter(states)
        for group in self.operands.groups(first % count, row, left):
            for chunk, state in zip(group, carried, strict=False):
                with chunk.task():
                    keys = chunk.keys()
                if chunk is group[0]:
                    (kk,) = chunk.with_keys(keys.given, keys.given)
                lower, inverse = chunk.system(kk, keys)
                residual, next_state = chunk.advance(keys, lower, inverse, state)
                self.tape.write(chunk, first // count, _Entry(state, inverse, residual))
                state[:] = next_state

    def backward(
        self,
        first: pypto.SymInt,
        row: pypto.SymInt,
        left: pypto.SymInt,
        d_states: list[pypto.Tensor],
    ) -> None:
        count, carried = self.tape.heads.values, iter(d_states)
        for group in self.operands.groups(first % count, row, left):
            keys, dqs, dks = _Directions.of(group[0]), [], []
            for chunk, d_state in zip(group, carried, strict=False):
                entry = self.tape.read(chunk, first // count)
                dq, dk, d_state[:] = _Backward(chunk, keys, entry, self.grads).run(d_state)
                dqs.append(dq)
                dks.append(dk)
            _store_direction(group[0], dqs, keys.q, keys.q_lengths, self.grads.q)
            _store_direction(group[0], dks, keys.k, keys.k_lengths, self.grads.k)


def _head_bytes(heads: DeltaHeads) -> int:
    """What the tasks of one head's chunk pass to one another at a time, and its state."""
    keys, values = heads.key_size, heads.value_size
    return 4 * (CHUNK * (12 * CHUNK + 14 * keys + 6 * values) + 4 * keys * values)


@functools.cache
def _backward_kernel(dtype: pypto.DataType, key_dtype: pypto.DataType, plan: ChunkPlan) -> Kernel:
    heads, dynamic = plan.heads, pypto.DYNAMIC
    count, value_size = heads.values, heads.value_size
    keys, values = [dynamic, heads.keys * heads.key_size], [dynamic, count * value_size]

    @pypto.frontend.jit(**jit_options(plan.steps))
    def gated_delta_rule_backward_kernel(
        q: pypto.Tensor(keys, dtype),
        k: pypto.Tensor(keys, dtype),
        v: pypto.Tensor(values, dtype),
        g: pypto.Tensor([count, dynamic], FP32),
        beta: pypto.Tensor([count, dynamic], FP32),
        masks: pypto.Tensor(MASKS_SHAPE, FP32),
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        initial: pypto.Tensor([dynamic, value_size], FP32),
        d_final: pypto.Tensor([dynamic, value_size], FP32),
        d_out: pypto.Tensor(values, dtype),
        dq: pypto.Tensor(keys, key_dtype),
        dk: pypto.Tensor(keys, key_dtype),
        dv: pypto.Tensor(values, dtype),
        dg: pypto.Tensor([count, dynamic], FP32),
        d_beta: pypto.Tensor([count, dynamic], FP32),
        d_initial: pypto.Tensor([dynamic, value_size], FP32),
        first_states: pypto.Tensor([dynamic, value_size], FP32),
        inverses: pypto.Tensor([dynamic, CHUNK], FP32),
        residuals: pypto.Tensor([dynamic, value_size], FP32),
    ):
        set_chunk_options()
        passes = _Passes(
            Operands(plan, q, k, v, g, beta, masks),
            _Tape(heads, _Entry(first_states, inverses, residuals)),
            _Gradients(d_out, dq, dk, dv, dg, d_beta),
        )
        for first in pypto.loop(0, (starts.shape[0] - 1) * count, plan.together):
            begin, end = starts[first // count], starts[first // count + 1]
            states = plan.load_states(initial, first)
            for token in pypto.loop(0, end - begin, CHUNK):
                passes.forward(first, begin + token, end - begin - token, states)
        for first in pypto.loop(
            0, (starts.shape[0] - 1) * count, plan.together, submit_before_loop=True
        ):
            begin, end = starts[first // count], starts[first // count + 1]
            d_states = plan.load_states(d_final, first)
            chunks = (end - begin + CHUNK - 1) // CHUNK
            for done in pypto.loop(chunks):
                row = begin + (chunks - 1 - done) * CHUNK
                passes.backward(first, row, end - row, d_states)
            plan.store_states(d_states, first, d_initial)

    return gated_delta_rule_backward_kernel


def _check_head_sizes(heads: DeltaHeads) -> None:
    if heads.key_size > MAX_KEY_SIZE or heads.key_size * heads.value_size > MAX_STATE_ELEMENTS:
        raise Unsupported(
            f"the kernel takes keys of size up to {MAX_KEY_SIZE}, and up to {MAX_STATE_ELEMENTS} "
            "elements of state for each head"
        )


def _empty_tape(heads: DeltaHeads, slots: int, like: torch.Tensor) -> list[torch.Tensor]:
    shapes = (heads.key_size, heads.value_size), (CHUNK, CHUNK), (CHUNK, heads.value_size)
    tape = [
        torch.empty(slots * heads.values * rows, size, dtype=torch.float32, device="meta")
        for rows, size in shapes
    ]
    check_size(*tape)
    return [torch.empty_like(x, device=like.device) for x in tape]


def gated_delta_rule_backward(
    grad_out: torch.Tensor,
    grad_state: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    l2norm: bool,
    offsets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    dtype, heads = pto_dtype(q.dtype), DeltaHeads.of(k, v, l2norm)
    batch, tokens, count, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    documents = batch * check_offsets(offsets, batch)
    _check_head_sizes(heads)
    if tokens == 0:
        return *map(torch.empty_like, (q, k, v, g, beta)), grad_state
    plan = ChunkPlan.of(heads, _head_bytes(heads))
    tape = _empty_tape(heads, (batch * tokens - 1) // CHUNK + documents, v)
    values, d_out = (token_rows(x, heads.value_size) for x in (v, grad_out))
    sequences = *map(plan.key_rows, (q, k)), values, head_rows(g), head_rows(beta)
    tables = stacked_masks(v.device), document_starts(offsets, v)
    initial, d_final = (states_of(x, documents, heads, v) for x in (initial_state, grad_state))

    # The copies of a repeated key head are added up before they are rounded.
    repeats = plan.heads.keys // key_heads
    key_dtype = q.dtype if repeats == 1 else torch.float32
    d_keys = [torch.empty_like(x, dtype=key_dtype) for x in sequences[:2]]
    dv, *d_gates, d_initial = map(torch.empty_like, (*sequences[2:], initial))
    kernel = _backward_kernel(dtype, pto_dtype(key_dtype), plan)
    launch(
        kernel,
        *sequences,
        *tables,
        initial,
        d_final,
        d_out,
        *d_keys,
        dv,
        *d_gates,
        d_initial,
        *tape,
    )

    d_keys = [x.view(batch, tokens, key_heads, repeats, -1)[..., :key_size] for x in d_keys]
    dq, dk = (x[:, :, :, 0] if repeats == 1 else x.sum(3).to(q.dtype) for x in d_keys)
    dg, d_beta = (
        like.new_empty(like.shape).copy_(x.T.view(like.shape))
        for x, like in zip(d_gates, (g, beta), strict=True)
    )
    d_initial = d_initial.view(documents, count, heads.key_size, -1)[..., :key_size, :value_size]
    return dq, dk, dv.view(batch, tokens, count, -1)[..., :value_size], dg, d_beta, d_initial
