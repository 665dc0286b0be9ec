"""The gradients of `attention` on the NPU, from blocks of scores that are computed again.

No two loop steps may add to one place, so there are two stages. A query is *near* if all the keys
that it sees lie in one block, and *far* otherwise.

1. Each block of far queries goes through its keys, for the queries' gradients.
2. Each block of keys goes through its queries, for the keys' and values' gradients. A near query
   sees all its keys in one step here, and so gets its gradient too.

A window's keys begin anywhere, so its queries all count as far. With sinks, a last loop adds up
their gradients from what the stages have left for each query.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    TILE_ELEMENTS,
    capped,
    causal_triangle,
    check_head_limits,
    check_scale,
    exceeds,
    holds,
    is_ragged,
    product,
    shares,
    sink_rows,
    tile_elements,
    window,
)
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
from pypto_ops.kernels.attention.attention import PREFILL_BLOCK, attention_forward
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    barrier,
    cast_to,
    check_matmul_row,
    check_size,
    excess,
    jit_options,
    on_chip,
    power_of_two_within,
    pto_dtype,
    staged,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.attention._attention_reference import Scoring, scale_or_default

# As in the forward, whose scores must come out again bit for bit.
ROWS, KEYS = PREFILL_BLOCK.rows, PREFILL_BLOCK.keys
TILES_PER_TASK, PRODUCT_TILES_PER_TASK = 2, 4
# The queries of each head that a step of the sinks' gradient takes.
SINK_QUERIES = 1024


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


class _Weights(NamedTuple):
    """A block's weights, their gradients, and the soft cap's derivative at each score."""

    weights: pypto.Tensor
    grads: pypto.Tensor
    slopes: pypto.Tensor | None

    def uncapped(self, grads: pypto.Tensor) -> pypto.Tensor:
        """Takes gradients back through the cap."""
        return grads if self.slopes is None else grads * self.slopes


class _Held:
    """A `_Block` that is staged once, for all the steps of a loop."""

    def __init__(self, span: _Span, *sources: tuple[pypto.Tensor, int]) -> None:
        self.span, self.sources = span, sources
        self.copies = [pypto.tensor([span.count, aligned(n)], each.dtype) for each, n in sources]

    def stage(self) -> _Block:
        for copy, source in zip(self.copies, self.sources, strict=True):
            copy[:] = staged(self.span.read(*source))
        return _Block(self.span, *self.copies)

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
    sinks: pypto.Tensor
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
        self.band = batch.band
        # The queries before this one are near.
        self.far: pypto.SymInt = sequence.queries * (KEYS // sequence.keys).min(1)
        if self.variant.has_window:
            self.far = 0
        elif self.variant.is_causal:
            self.far = sequence.queries.min(KEYS).max(self.far)

    def _queries(self, head: pypto.SymInt, row: pypto.SymInt) -> _Span:
        valid = (self.sequence.queries - row).min(ROWS)
        return _Span(head, row, self.batch.token(self.sequence, row), ROWS, valid)

    def _keys(self, head: pypto.SymInt, start: pypto.SymInt, count: pypto.SymInt) -> _Span:
        token = self.sequence.entry * self.batch.keys + self.sequence.begin + start
        return _Span(head, start, token, KEYS, count)

    def _place(self, rows: _Span) -> list[pypto.SymInt]:
        return self.batch.place(self.sequence, rows.head, rows.start)

    def _column(self, tensor: pypto.Tensor, rows: _Span) -> pypto.Tensor:
        return window(tensor, self._place(rows), [rows.count, 1], [rows.valid, 1])

    def _tile_with_scores(self, matrix: pypto.Tensor) -> None:
        """Whatever shares a column with the scores needs their height: see `Rows.tile_for`."""
        widest = max(KEYS, self.size, self.value_size)
        rows = power_of_two_within(tile_elements(self.variant.softcap) // widest)
        pypto.set_vec_tile_shapes(rows, aligned(matrix.shape[1], itemsize=1))

    def _weigh(
        self, left: _Block, right: _Block, at_edge: bool, is_whole: bool = False
    ) -> _Weights:
        """With ``is_whole`` the block has the whole softmax, and a sum is cheaper than a load."""
        tensors, rows, keys, softcap = self.tensors, left.span, right.span, self.variant.softcap
        valid = [rows.valid, keys.valid]
        scores = product(left.first, right.first, FP32, transposed=True)
        grads = product(left.second, right.second, FP32, transposed=True)
        self._tile_with_scores(scores)
        scores, slopes = capped(scores * self.scale, softcap), None
        if softcap is not None:
            share = scores / softcap
            slopes = share * share * -1.0 + 1.0
        scores = self.batch.hide(scores, self.sequence, rows.head, [rows.start, keys.start], valid)
        if at_edge and self.variant.hides_future:
            place = rows.start, keys.start, valid
            scores = self.band.hide_past(self.band.hide_future(scores, *place), *place)
        weights = pypto.exp(scores - self._column(tensors.top, rows))
        if is_whole:
            return _Weights(shares(weights, pypto.sum(weights, -1, keepdim=True)), grads, slopes)
        return _Weights(shares(weights, self._column(tensors.total, rows)), grads, slopes)

    def _at_once(self, rows: _Block, keys: _Block) -> list[pypto.Tensor]:
        """Writes the gradient of queries that see no other keys. Returns as `_rounded` does."""
        needs_mean = self.variant.has_sinks or self.variant.has_window
        block = self._weigh(rows, keys, at_edge=True, is_whole=not needs_mean)
        rounded, weighted = cast_to(block.weights, self.dtype), block.weights * block.grads
        mean = pypto.sum(weighted, -1, keepdim=True)
        if needs_mean:
            pypto.assemble(mean, self._place(rows.span), self.tensors.mean)
        grads = cast_to(block.uncapped(weighted - block.weights * mean), self.dtype)
        sums = product(grads, keys.first, FP32)
        _tile_for(sums.shape)
        rows.span.write(sums * self.scale, self.tensors.grad_query, self.size)
        return [rounded, grads]

    def _rounded(self, rows: _Block, keys: _Block, at_edge: bool) -> list[pypto.Tensor]:
        """The weights and the scores' gradients of far queries, rounded."""
        block = self._weigh(rows, keys, at_edge)
        grads = block.weights * (block.grads - self._column(self.tensors.mean, rows.span))
        return [cast_to(block.weights, self.dtype), cast_to(block.uncapped(grads), self.dtype)]

    def _guess(self, rows: _Span) -> tuple[pypto.Tensor, pypto.Tensor | None]:
        """An estimate of each row's mean from the result, and the sinks' part of its error."""
        tensors = self.tensors
        grad, out = (rows.read(each, self.value_size) for each in (tensors.grad, tensors.out))
        self._tile_with_scores(out)
        guess = pypto.sum(cast_to(grad, FP32) * cast_to(out, FP32), -1, keepdim=True)
        if not self.variant.has_sinks:
            return guess, None
        sinks = window(tensors.sinks, [rows.head * SINK_QUERIES, 0], guess.shape, [rows.valid, 1])
        top, total = (self._column(each, rows) for each in (tensors.top, tensors.total))
        # A sink is a key whose weight's gradient is 0.
        return guess, shares(pypto.exp(sinks - top), total) * guess * -1.0

    def _far_queries(self, rows: _Span, first: pypto.SymInt, count: pypto.SymbolicScalar) -> None:
        """Writes their gradient, and each row's weighted mean of the weights' gradients.

        Every step needs that mean, so it is first estimated from the rounded result. The estimate
        alone would lose the gradient of a row with a peaked softmax. But the scores' gradients add
        up to the estimate's error, so the sums are corrected at the end by that error times the
        weighted keys.
        """
        tensors, steps = self.tensors, (count + KEYS - 1) // KEYS
        guesses, errors = _Sum(rows), _Sum(rows)
        carried = _Sum(rows, self.size), _Sum(rows, self.size)
        held = _Held(rows, *self.by_query)

        def step(span: _Span, is_first: bool, is_last: bool) -> None:
            keys = _read(span, *self.by_key, in_place=self.is_aligned and not is_last)
            queries = held.stage() if is_first else held.read()
            guess, error = self._guess(rows) if is_first else (guesses.read(), errors.read())
            block = self._weigh(queries, keys, is_last or (is_first and self.variant.has_window))
            grads = block.weights * (block.grads - guess)
            missed = pypto.sum(grads, -1, keepdim=True)
            error = missed if error is None else missed + error
            factors = [cast_to(block.uncapped(x), self.dtype) for x in (grads, block.weights)]
            sums = [product(each, keys.first, FP32) for each in factors]
            if is_last:
                self._tile_with_scores(sums[0])
            else:
                _tile_for(sums[0].shape)
            if not is_first:
                sums = [new + old.read() for new, old in zip(sums, carried, strict=True)]
            if is_last:
                pypto.assemble(guess + error, self._place(rows), tensors.mean)
                rows.write((sums[0] - sums[1] * error) * self.scale, tensors.grad_query, self.size)
                return
            if is_first:
                guesses.state[:] = guess
            errors.state[:], carried[0].state[:], carried[1].state[:] = error, *sums

        for index in pypto.loop(steps):
            offset, valid = self.batch.extent(index, count, KEYS)
            keys = self._keys(rows.head // self.variant.group, first + offset, valid)
            if self.variant.has_window and pypto.cond(steps < 2):
                self._at_once(
                    _read(rows, *self.by_query, in_place=False),
                    _read(keys, *self.by_key, in_place=False),
                )
            elif pypto.cond(index < 1):
                step(keys, is_first=True, is_last=False)
            elif pypto.cond(index < steps - 1):
                step(keys, is_first=False, is_last=False)
            else:
                step(keys, is_first=False, is_last=True)

    def of_far_queries(self, head: pypto.SymInt) -> None:
        for row in pypto.loop(0, self.sequence.queries - self.far, ROWS):
            rows = self._queries(head, self.far + row)
            self._far_queries(rows, *self.batch.seen(self.sequence, rows.start, ROWS))

    def _seeing(self, keys: _Span) -> tuple[pypto.SymInt, pypto.SymbolicScalar]:
        """The first query that sees any of some keys, and how many do."""
        queries, band = self.sequence.queries, self.band
        first = band.first_query(keys.start) if self.variant.hides_future else 0
        if band.window is None:
            return first, excess(queries, first)
        end = band.first_query(keys.start + keys.valid + band.window - 1)
        return first, excess(end - excess(end, queries), first)

    def _is_inner(self, rows: _Span, keys: _Span) -> pypto.SymbolicScalar:
        """1 if the queries' tile ends inside its tensor, and no diagonal crosses the block."""
        inner = holds(self.tensors.query, rows.token, ROWS)
        if self.variant.hides_future:
            inner = inner * exceeds(self.band.reach(rows.start), keys.start + KEYS - 1)
        if self.variant.has_window:
            inner = inner * exceeds(keys.start + 1, self.band.begin(rows.start + ROWS - 1))
        return inner

    def _of_key_block(self, keys: _Span) -> None:
        tensors, group = self.tensors, self.variant.group
        key_sums, value_sums = _Sum(keys, self.size), _Sum(keys, self.value_size)
        first, count = self._seeing(keys)
        # A step at an edge is staged or has a diagonal, and so needs a body of its own.
        edges_differ = self.is_aligned or self.variant.hides_future
        held = _Held(keys, *self.by_key)

        def add(span: _Span, is_near: bool, at_edge: bool) -> None:
            rows = _read(span, *self.by_query, in_place=self.is_aligned and not at_edge)
            if is_near:
                weights, grads = self._at_once(rows, held.read())
            else:
                weights, grads = self._rounded(rows, held.read(), at_edge)
            key_sums.add(product(grads, rows.first, FP32, left_transposed=True))
            value_sums.add(product(weights, rows.second, FP32, left_transposed=True))

        for _ in pypto.loop(1):
            held.stage()
            key_sums.clear()
            value_sums.clear()
        for index in pypto.loop((count + ROWS - 1) // ROWS * group):
            rows = self._queries(keys.head * group + index % group, first + index // group * ROWS)
            if not self.variant.has_window and pypto.cond(rows.start < self.far):
                if self.is_aligned and pypto.cond(holds(tensors.query, rows.token, ROWS) < 1):
                    add(rows, is_near=True, at_edge=True)
                else:
                    add(rows, is_near=True, at_edge=False)
            elif edges_differ and pypto.cond(self._is_inner(rows, keys) < 1):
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
            self._of_key_block(self._keys(head, start, (self.sequence.keys - start).min(KEYS)))


def _of_sinks(
    batch: Batch, sinks: pypto.Tensor, kept: list[pypto.Tensor], out: pypto.Tensor
) -> None:
    """Each query adds minus its sink's weight times its mean.

    ``kept`` is top, total and mean, with a row for each head of each entry.
    """
    heads = batch.variant.heads
    sums = _Sum(_Span(0, 0, 0, aligned(heads, itemsize=4), heads))
    shape = [sums.state.shape[0], SINK_QUERIES]

    def add(entry: pypto.SymInt, start: pypto.SymInt) -> None:
        valid = [heads, (batch.queries - start).min(SINK_QUERIES)]
        top, total, mean = (window(each, [entry * heads, start], shape, valid) for each in kept)
        pypto.set_vec_tile_shapes(8, SINK_QUERIES)
        weights = shares(pypto.exp(window(sinks, [0, 0], shape, valid) - top), total)
        sums.state[:] = pypto.sum(weights * mean, -1, keepdim=True) + sums.read()

    for _ in barrier():
        sums.clear()
    for entry in pypto.loop(batch.entries):
        for start in pypto.loop(0, batch.queries, SINK_QUERIES):
            add(entry, start)
    for _ in pypto.loop(1):
        _tile_for(sums.state.shape)
        pypto.assemble(sums.read() * -1.0, [0, 0], out)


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
    score_bytes = 8 + 3 * variant.dtype.itemsize + 8 * (variant.softcap is not None)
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
        band: pypto.Tensor([dynamic, dynamic], pypto.DT_BOOL),  # For its sizes alone.
        starts: pypto.Tensor([dynamic], pypto.DT_INT32),
        sinks: pypto.Tensor([dynamic, 1], FP32),
        mean: pypto.Tensor([dynamic, 1], FP32),
        # Four of the columns again, with a row for each head.
        sinks_2d: pypto.Tensor([dynamic, SINK_QUERIES], FP32),
        top_2d: pypto.Tensor([dynamic, dynamic], FP32),
        total_2d: pypto.Tensor([dynamic, dynamic], FP32),
        mean_2d: pypto.Tensor([dynamic, dynamic], FP32),
        grad_sinks: pypto.Tensor([dynamic, 1], FP32),
        grad_query: pypto.Tensor([dynamic, heads * size], dtype),
        grad_key: pypto.Tensor([dynamic, key_heads * size], dtype),
        grad_value: pypto.Tensor([dynamic, key_heads * value_size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        # With the key -2, PyPTO also merges tiles that share no neighbouring task.
        pypto.set_pass_options(
            vec_nbuffer_setting={-2: 1, -1: tiles},
            cube_l1_reuse_setting={-1: products},
            cube_nbuffer_setting={-1: min(products, 2)},
        )
        entries, sequences = query_3d.shape[0], starts.shape[0] - 1
        sizes = entries, query_3d.shape[1], key.shape[0] // entries
        batch = Batch(variant, *sizes, mask, mask_4d.shape, triangle, band.shape)
        read = grad, query, key, value, out, top, total, sinks
        tensors = _Tensors(*read, mean, grad_query, grad_key, grad_value)
        for index in pypto.loop(sequences * heads):
            sequence = batch.listed(starts, index // heads)
            _Gradients(batch, tensors, scale, sequence).of_far_queries(index % heads)
        for index in pypto.loop(sequences * key_heads, submit_before_loop=True):
            sequence = batch.listed(starts, index // key_heads)
            _Gradients(batch, tensors, scale, sequence).of_keys(index % key_heads)
        if variant.has_sinks:
            _of_sinks(batch, sinks_2d, [top_2d, total_2d, mean_2d], grad_sinks)

    return attention_backward_kernel


def _backward(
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
    """The last result is in fp32, and holds something only if there are sinks."""
    batch, heads, tokens, size = query.shape
    _, _, keys, value_size = value.shape
    check_head_limits(query.dtype, min(keys, grad.numel()), size, value_size)
    check_size(grad, query, key, value)
    check_matmul_row(heads * max(size, value_size))
    scale = scale_or_default(query, scale)
    check_scale(scale)
    if out is None or top is None or total is None:
        options = is_causal, scale, offsets, window, sinks, softcap
        out, top, total = attention_forward(query, key, value, mask, *options)
    starts, mask = sequence_starts(offsets, query), compact_mask(mask, keys)
    matrices = [by_token(each) for each in (grad, query, key, value, out)]
    top, total = (each.contiguous().view(-1, tokens) for each in (top, total))
    mean, grad_sinks = torch.empty_like(top), top.new_empty(heads)
    repeated = sink_rows(sinks, query, heads, SINK_QUERIES).view(heads, -1)
    grads = [torch.empty_like(each) for each in matrices[1:4]]
    how = Scoring(is_causal, scale, window, sinks, softcap)
    launch(
        _kernel(Variant.of(query, value, mask, how), scale),
        *(*matrices, top.view(-1, 1), total.view(-1, 1), *mask_arguments(mask, matrices[1])),
        *(matrices[1].view(batch, tokens, -1), causal_triangle(query.device)),
        *(band_argument(how, query, keys), starts),
        *(repeated.view(-1, 1), mean.view(-1, 1), repeated, top, total, mean),
        *(grad_sinks.view(-1, 1), *grads),
    )
    by_head = (
        each.view(like.transpose(1, 2).shape).transpose(1, 2)
        for each, like in zip(grads, (query, key, value), strict=True)
    )
    return [*by_head, grad_sinks]


def attention_backward(
    grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    mask: torch.Tensor | None, is_causal: bool, scale: float | None, out: torch.Tensor | None,
    top: torch.Tensor | None, total: torch.Tensor | None, offsets: torch.Tensor | None,
    window: int | None, sinks: torch.Tensor | None, softcap: float | None,
) -> list[torch.Tensor]:  # fmt: skip
    *grads, _ = _backward(
        grad, query, key, value, mask, is_causal, scale, out, top, total, offsets, window, sinks,
        softcap,
    )  # fmt: skip
    return grads


def attention_sinks_backward(
    grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    mask: torch.Tensor | None, is_causal: bool, scale: float | None, out: torch.Tensor | None,
    top: torch.Tensor | None, total: torch.Tensor | None, offsets: torch.Tensor | None,
    window: int | None, sinks: torch.Tensor | None, softcap: float | None,
) -> list[torch.Tensor]:  # fmt: skip
    assert sinks is not None  # The fake has checked it.
    *grads, grad_sinks = _backward(
        grad, query, key, value, mask, is_causal, scale, out, top, total, offsets, window, sinks,
        softcap,
    )  # fmt: skip
    return [*grads, grad_sinks.to(sinks.dtype)]
