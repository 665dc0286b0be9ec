"""The gradients of `attention` on the NPU, from blocks of scores that are computed again.

No two loop steps may add to one place, so there are two stages. A query is *near* if all the keys
that it sees lie in one block, and *far* otherwise.

1. Each block of far queries goes through its keys, for the queries' gradients.
2. Each block of keys goes through its queries, for the keys' and values' gradients. A near query
   meets all its keys in one step here, and so gets its gradient too.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels._attention import (
    TILE_ELEMENTS,
    causal_triangle,
    check_head_limits,
    check_scale,
    exceeds,
    hide_future,
    holds,
    is_ragged,
    product,
    shares,
    window,
)
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    cast_to,
    check_matmul_row,
    check_size,
    excess,
    jit_options,
    on_chip,
    pto_dtype,
    staged,
    steps_within_workspace,
)
from pypto_ops.kernels._sequences import (
    Batch,
    SequenceBounds,
    Variant,
    by_token,
    compact_mask,
    mask_arguments,
    sequence_starts,
)
from pypto_ops.kernels.attention import PREFILL_BLOCK, attention_forward
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._attention_reference import scale_or_default

# As in the forward, whose scores must come out again bit for bit.
ROWS, KEYS = PREFILL_BLOCK.rows, PREFILL_BLOCK.keys
TILES_PER_TASK, PRODUCT_TILES_PER_TASK = 2, 4


def _tile_for(shape: list[int]) -> None:
    """Whole rows, so that a row's sum stays in one tile."""
    width = aligned(shape[1], itemsize=1)
    pypto.set_vec_tile_shapes(min(shape[0], TILE_ELEMENTS // width // 8 * 8), width)


@dataclass(frozen=True)
class _Span:
    """A block of one head's queries or keys, of which ``valid`` exist from ``start`` on."""

    head: pypto.SymInt
    start: pypto.SymInt  # Within the sequence.
    token: pypto.SymInt  # Within the batch.
    count: int
    valid: pypto.SymInt

    def read(self, matrix: pypto.Tensor, size: int) -> pypto.Tensor:
        corner = [self.token, self.head * size]
        return window(matrix, corner, [self.count, aligned(size)], [self.valid, size])

    def write(self, block: pypto.Tensor, matrix: pypto.Tensor, size: int) -> None:
        pypto.assemble(cast_to(block, matrix.dtype), [self.token, self.head * size], matrix)


class _Sum:
    """What a block's rows carry from step to step."""

    def __init__(self, span: _Span, size: int | None = None) -> None:
        """Without a size it is a column."""
        self.valid = [span.valid, size or 1]
        self.state = pypto.tensor([span.count, aligned(size) if size else 1], FP32)

    def read(self) -> pypto.Tensor:
        """A `pypto.tensor` does not remember how much of it is valid."""
        return window(self.state, [0, 0], self.state.shape, self.valid)

    def clear(self) -> None:
        _tile_for(self.state.shape)
        self.state[:] = pypto.full(self.state.shape, 0.0, FP32)

    def add(self, term: pypto.Tensor) -> None:
        _tile_for(self.state.shape)
        self.state[:] = term + self.read()


class _Block(NamedTuple):
    """A span and its operands: queries and the result's gradients, or keys and values."""

    span: _Span
    first: pypto.Tensor
    second: pypto.Tensor


class _Held:
    """A `_Block` that is staged once, for all the steps of a loop."""

    def __init__(self, span: _Span, *sources: tuple[pypto.Tensor, int]) -> None:
        self.span, self.sources = span, sources
        self.copies = [pypto.tensor([span.count, aligned(n)], each.dtype) for each, n in sources]

    def stage(self) -> None:
        for copy, source in zip(self.copies, self.sources, strict=True):
            copy[:] = staged(self.span.read(*source))

    def read(self) -> _Block:
        first, second = (
            window(copy, [0, 0], copy.shape, [self.span.valid, size])
            for copy, (_, size) in zip(self.copies, self.sources, strict=True)
        )
        return _Block(self.span, first, second)


def _read(span: _Span, *sources: tuple[pypto.Tensor, int], in_place: bool) -> _Block:
    """A `_Block` for one step. With ``in_place``, its tiles are known to end inside the tensors."""
    first, second = (span.read(*source) for source in sources)
    return _Block(span, first, second) if in_place else _Block(span, staged(first), staged(second))


@dataclass(frozen=True)
class _Tensors:
    grad: pypto.Tensor
    query: pypto.Tensor
    key: pypto.Tensor
    value: pypto.Tensor
    out: pypto.Tensor
    top: pypto.Tensor
    total: pypto.Tensor
    triangle: pypto.Tensor
    mean: pypto.Tensor
    grad_query: pypto.Tensor
    grad_key: pypto.Tensor
    grad_value: pypto.Tensor


class _Gradients:
    """The two stages for one sequence."""

    def __init__(
        self, batch: Batch, tensors: _Tensors, scale: float, sequence: SequenceBounds
    ) -> None:
        self.batch, self.tensors, self.scale, self.sequence = batch, tensors, scale, sequence
        self.variant, self.dtype = batch.variant, tensors.query.dtype
        self.size, self.value_size = batch.variant.size, batch.variant.value_size
        self.by_query = (tensors.query, self.size), (tensors.grad, self.value_size)
        self.by_key = (tensors.key, self.size), (tensors.value, self.value_size)
        self.is_aligned = not is_ragged(self.size, self.value_size)
        # A step at an edge is staged or has the causal diagonal, and so needs a body of its own.
        self.edges_differ = self.is_aligned or self.variant.is_causal
        # The queries before this one are near.
        self.far = sequence.queries * (KEYS // sequence.keys).min(1)
        if self.variant.is_causal:
            self.far = self.far.max(sequence.queries.min(KEYS))

    def _queries(self, head: pypto.SymInt, row: pypto.SymInt) -> _Span:
        valid = (self.sequence.queries - row).min(ROWS)
        return _Span(head, row, self.batch.token(self.sequence, row), ROWS, valid)

    def _keys(self, head: pypto.SymInt, start: pypto.SymInt, end: pypto.SymbolicScalar) -> _Span:
        token = self.sequence.entry * self.batch.keys + self.sequence.begin + start
        return _Span(head, start, token, KEYS, (end - start).min(KEYS))

    def _reach(self, rows: _Span) -> pypto.SymbolicScalar:
        keys = self.sequence.keys
        return keys.min(rows.start + rows.valid) if self.variant.is_causal else keys

    def _place(self, rows: _Span) -> list[pypto.SymInt]:
        return self.batch.place(self.sequence, rows.head, rows.start)

    def _column(self, tensor: pypto.Tensor, rows: _Span) -> pypto.Tensor:
        return window(tensor, self._place(rows), [rows.count, 1], [rows.valid, 1])

    def _weigh(self, left: _Block, right: _Block, on_diagonal: bool) -> list[pypto.Tensor]:
        """The weights, not yet divided by their total, and their gradients."""
        tensors, rows, keys = self.tensors, left.span, right.span
        valid = [rows.valid, keys.valid]
        scores = product(left.first, right.first, FP32, transposed=True)
        grads = product(left.second, right.second, FP32, transposed=True)
        _tile_for(scores.shape)
        scores = scores * self.scale
        scores = self.batch.hide(scores, self.sequence, rows.head, [rows.start, keys.start], valid)
        if on_diagonal:
            scores = hide_future(scores, tensors.triangle, rows.start, keys.start, valid)
        return [pypto.exp(scores - self._column(tensors.top, rows)), grads]

    def _near_queries(self, rows: _Block, keys: _Block) -> list[pypto.Tensor]:
        """Writes their gradient. Returns the weights and the scores' gradients, rounded."""
        weights, grads = self._weigh(rows, keys, self.variant.is_causal)
        weights = shares(weights, pypto.sum(weights, -1, keepdim=True))  # Cheaper than a load.
        rounded, weighted = cast_to(weights, self.dtype), weights * grads
        grads = cast_to(weighted - weights * pypto.sum(weighted, -1, keepdim=True), self.dtype)
        sums = product(grads, keys.first, FP32)
        _tile_for(sums.shape)
        rows.span.write(sums * self.scale, self.tensors.grad_query, self.size)
        return [rounded, grads]

    def _rounded(self, rows: _Block, keys: _Block, on_diagonal: bool) -> list[pypto.Tensor]:
        """The weights and the scores' gradients of far queries, rounded."""
        weights, grads = self._weigh(rows, keys, on_diagonal)
        weights = shares(weights, self._column(self.tensors.total, rows.span))
        grads = weights * (grads - self._column(self.tensors.mean, rows.span))
        return [cast_to(weights, self.dtype), cast_to(grads, self.dtype)]

    def _far_queries(self, rows: _Span) -> None:
        """Writes their gradient, and each row's weighted mean of the weights' gradients.

        Every step needs that mean, so it is first guessed from the rounded result. The guess alone
        would lose a sharp row's gradient. But the scores' gradients add up to the guess's error,
        so the sums are corrected at the end by that error times the weighted keys.
        """
        tensors, reach = self.tensors, self._reach(rows)
        guess, error = _Sum(rows), _Sum(rows)
        sums, weighted_keys = _Sum(rows, self.size), _Sum(rows, self.size)
        held = _Held(rows, *self.by_query)

        def step(span: _Span, is_last: bool) -> None:
            keys = _read(span, *self.by_key, in_place=self.is_aligned and not is_last)
            weights, grads = self._weigh(held.read(), keys, is_last and self.variant.is_causal)
            weights = shares(weights, self._column(tensors.total, rows))
            grads = weights * (grads - guess.read())
            error.state[:] = pypto.sum(grads, -1, keepdim=True) + error.read()
            weights, grads = cast_to(weights, self.dtype), cast_to(grads, self.dtype)
            sums.add(product(grads, keys.first, FP32))
            weighted_keys.add(product(weights, keys.first, FP32))

        for _ in pypto.loop(1):
            held.stage()
            grad, out = (rows.read(each, self.value_size) for each in (tensors.grad, tensors.out))
            _tile_for(out.shape)
            guess.state[:] = pypto.sum(cast_to(grad, FP32) * cast_to(out, FP32), -1, keepdim=True)
            for each in error, sums, weighted_keys:
                each.clear()
        for index in pypto.loop((reach + KEYS - 1) // KEYS):
            keys = self._keys(rows.head // self.variant.group, index * KEYS, reach)
            if self.edges_differ and pypto.cond(pypto.is_loop_end(index)):
                step(keys, is_last=True)
            else:
                step(keys, is_last=False)
        for _ in pypto.loop(1):
            _tile_for(sums.state.shape)
            pypto.assemble(guess.read() + error.read(), self._place(rows), tensors.mean)
            corrected = sums.read() - weighted_keys.read() * error.read()
            rows.write(corrected * self.scale, tensors.grad_query, self.size)

    def of_far_queries(self, head: pypto.SymInt) -> None:
        for row in pypto.loop(0, self.sequence.queries - self.far, ROWS):
            self._far_queries(self._queries(head, self.far + row))

    def _of_key_block(self, keys: _Span) -> None:
        tensors, group, is_causal = self.tensors, self.variant.group, self.variant.is_causal
        key_sums, value_sums = _Sum(keys, self.size), _Sum(keys, self.value_size)
        first = keys.start if is_causal else 0
        held = _Held(keys, *self.by_key)

        def add(span: _Span, is_near: bool, at_edge: bool) -> None:
            rows = _read(span, *self.by_query, in_place=self.is_aligned and not at_edge)
            if is_near:
                weights, grads = self._near_queries(rows, held.read())
            else:
                weights, grads = self._rounded(rows, held.read(), is_causal and at_edge)
            key_sums.add(product(grads, rows.first, FP32, left_transposed=True))
            value_sums.add(product(weights, rows.second, FP32, left_transposed=True))

        for _ in pypto.loop(1):
            held.stage()
            key_sums.clear()
            value_sums.clear()
        for index in pypto.loop((excess(self.sequence.queries, first) + ROWS - 1) // ROWS * group):
            rows = self._queries(keys.head * group + index % group, first + index // group * ROWS)
            inside = holds(tensors.query, rows.token, ROWS)
            inner = inside * exceeds(rows.start + 1, first + KEYS) if is_causal else inside
            if pypto.cond(rows.start < self.far):
                if self.is_aligned and pypto.cond(inside < 1):
                    add(rows, is_near=True, at_edge=True)
                else:
                    add(rows, is_near=True, at_edge=False)
            elif self.edges_differ and pypto.cond(inner < 1):
                add(rows, is_near=False, at_edge=True)
            else:
                add(rows, is_near=False, at_edge=False)
        for _ in pypto.loop(1):
            _tile_for(key_sums.state.shape)
            keys.write(key_sums.read() * self.scale, tensors.grad_key, self.size)
            _tile_for(value_sums.state.shape)
            keys.write(on_chip(value_sums.read()), tensors.grad_value, self.value_size)

    def of_keys(self, head: pypto.SymInt) -> None:
        for start in pypto.loop(0, self.sequence.keys, KEYS):
            self._of_key_block(self._keys(head, start, self.sequence.keys))


@functools.cache
def _kernel(variant: Variant, scale: float) -> Kernel:
    """The scale is compiled in: to load it with every tile would cost as much as the scores."""
    dtype, dynamic = pto_dtype(variant.dtype), pypto.DYNAMIC
    heads, key_heads = variant.heads, variant.heads // variant.group
    size, value_size = variant.size, variant.value_size
    # A wide head's products are long enough as they are.
    is_wide = max(size, value_size) > 256
    tiles, products = TILES_PER_TASK, 1 if is_wide else PRODUCT_TILES_PER_TASK
    # A row's bytes for each score and each element of a head, fitted to what PyPTO asks for.
    score_bytes = 8 + 3 * variant.dtype.itemsize
    element_bytes = 48 + 12 * variant.dtype.itemsize + 16 * (is_wide + is_ragged(size, value_size))
    step_bytes = ROWS * (score_bytes * KEYS + element_bytes * aligned(max(size, value_size)))

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def attention_backward_kernel(
        grad: pypto.Tensor([dynamic, heads * value_size], dtype),
        query: pypto.Tensor([dynamic, heads * size], dtype),
        key: pypto.Tensor([dynamic, key_heads * size], dtype),
        value: pypto.Tensor([dynamic, key_heads * value_size], dtype),
        out: pypto.Tensor([dynamic, heads * value_size], dtype),
        top: pypto.Tensor([dynamic, 1], FP32),
        total: pypto.Tensor([dynamic, 1], FP32),
        mask: pypto.Tensor([dynamic, dynamic], variant.mask_type),
        mask_4d: pypto.Tensor([dynamic, dynamic, dynamic, dynamic], variant.mask_type),
        query_3d: pypto.Tensor([dynamic, dynamic, heads * size], dtype),  # For its sizes alone.
        triangle: pypto.Tensor([dynamic, dynamic], pypto.DT_BOOL),
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        mean: pypto.Tensor([dynamic, 1], FP32),
        grad_query: pypto.Tensor([dynamic, heads * size], dtype),
        grad_key: pypto.Tensor([dynamic, key_heads * size], dtype),
        grad_value: pypto.Tensor([dynamic, key_heads * value_size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        # With the key -2, PyPTO also merges tiles that share no neighbouring task.
        pypto.set_pass_options(
            vec_nbuffer_setting={-2: 1, -1: tiles}, cube_l1_reuse_setting={-1: products}
        )
        entries, sequences = query_3d.shape[0], starts.shape[0] - 1
        sizes = entries, query_3d.shape[1], key.shape[0] // entries
        batch = Batch(variant, *sizes, mask, mask_4d.shape)
        read = grad, query, key, value, out, top, total, triangle
        tensors = _Tensors(*read, mean, grad_query, grad_key, grad_value)
        for index in pypto.loop(sequences * heads):
            sequence = batch.listed(starts, index // heads)
            _Gradients(batch, tensors, scale, sequence).of_far_queries(index % heads)
        for index in pypto.loop(sequences * key_heads, submit_before_loop=True):
            sequence = batch.listed(starts, index // key_heads)
            _Gradients(batch, tensors, scale, sequence).of_keys(index % key_heads)

    return attention_backward_kernel


def attention_backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    out: torch.Tensor | None,
    top: torch.Tensor | None,
    total: torch.Tensor | None,
    offsets: torch.Tensor | None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
) -> list[torch.Tensor]:
    if window is not None or sinks is not None or softcap is not None:
        raise Unsupported("the kernel has no window, sinks or soft cap")
    batch, heads, tokens, size = query.shape
    _, _, keys, value_size = value.shape
    check_head_limits(query.dtype, min(keys, grad.numel()), size, value_size)
    check_size(grad, query, key, value)
    check_matmul_row(heads * max(size, value_size))
    scale = scale_or_default(query, scale)
    check_scale(scale)
    if out is None or top is None or total is None:
        out, top, total = attention_forward(query, key, value, mask, is_causal, scale, offsets)
    starts, mask = sequence_starts(offsets, query), compact_mask(mask, keys)
    matrices = [by_token(each) for each in (grad, query, key, value, out)]
    columns = [each.contiguous().view(-1, 1) for each in (top, total)]
    grads = [torch.empty_like(each) for each in matrices[1:4]]
    launch(
        _kernel(Variant.of(query, value, mask, is_causal), scale),
        *(*matrices, *columns, *mask_arguments(mask, matrices[1])),
        *(matrices[1].view(batch, tokens, -1), causal_triangle(query.device), starts),
        *(torch.empty_like(columns[0]), *grads),
    )
    return [
        each.view(like.transpose(1, 2).shape).transpose(1, 2)
        for each, like in zip(grads, (query, key, value), strict=True)
    ]
