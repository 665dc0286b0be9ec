"""The indexer on the NPU. A few queries at a time get a row of scores each, and sort it.

A row's width is compiled in, as the power of two that holds all the keys. The sort is stable, which
gives a tie to the lower index.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    TILE_ELEMENTS,
    check_head_limits,
    exceeds,
    holds,
    operand,
    product,
    window,
)
from pypto_ops.kernels.attention._chosen import filled, padded
from pypto_ops.kernels.attention._token_heads import MOST_HEADS, sizes_of
from pypto_ops.kernels.attention.paged_attention import within
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    excess,
    jit_options,
    no_combine_axis,
    part_of,
    power_of_two_within,
    steps_within_workspace,
)
from pypto_ops.kernels.shared.entries import Argument, Parameter, entry
from pypto_ops.npu.graphs import once_per_device
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# The scores that are sorted in one tile, which must hold the chosen ones.
SORTED_TILE = MOST_COUNT = 4096
FEWEST_KEYS, MOST_KEYS = 512, 1 << 18
# A step scores KEYS keys, for at most QUERIES queries and ROWS heads in all.
KEYS, QUERIES, ROWS = 4096, 16, 256
TILES_PER_TASK = 4

# What a score is ranked as if it is NaN, or if its key may not be chosen. Others lie between.
_FIRST = torch.finfo(torch.float32).max
_LAST = -_FIRST
_LARGEST = _FIRST * (1 - 2**-23)


def _power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class _Spec:
    """What is compiled in."""

    heads: int
    width: int  # Of a row of scores.
    capacity: int  # Of a row of the result.

    @property
    def queries(self) -> int:
        return min(power_of_two_within(ROWS // self.heads), QUERIES, MOST_KEYS // self.width)

    @property
    def keys(self) -> int:
        return min(self.width, KEYS)


class _Tensors(NamedTuple):
    query: pypto.Tensor
    key: pypto.Tensor
    sizes: pypto.Tensor  # From `sizes_of`.
    counted: pypto.Tensor  # Never read. It has an element for each key to choose.
    numbers: pypto.Tensor
    out: pypto.Tensor
    weights: pypto.Tensor | None = None
    starts: pypto.Tensor | None = None
    ends: pypto.Tensor | None = None


@once_per_device
def _numbers(device: torch.device) -> torch.Tensor:
    """PyPTO's own `arange` gives one axis, and a reshape would join all its tiles on chip."""
    return torch.arange(MOST_KEYS, dtype=torch.float32, device=device)[None]


def _is_below(numbers: pypto.Tensor, limit: pypto.SymInt) -> pypto.Tensor:
    return pypto.lt(numbers - pypto.cast(filled(numbers.shape[1], limit), FP32), 0.0)


@dataclass(frozen=True)
class _Queries:
    """``count`` queries of one entry of the batch, from ``token`` on."""

    spec: _Spec
    tensors: _Tensors
    entry: pypto.SymInt
    token: pypto.SymbolicScalar
    count: int

    def _bounds(self, row: int) -> list[pypto.SymbolicScalar]:
        keys, given = self.tensors.sizes.shape[1], (self.tensors.starts, self.tensors.ends)
        return [
            default if bounds is None else within(bounds[self.token + row], keys)
            for bounds, default in zip(given, (keys * 0, keys), strict=True)
        ]

    def _score(self, start: pypto.SymInt, scores: pypto.Tensor, in_place: bool) -> None:
        spec, tensors, heads = self.spec, self.tensors, self.spec.heads
        rows, size, first = self.count * heads, tensors.key.shape[1], self.token * heads
        queries = window(tensors.query, [first, 0], [aligned(rows), size], [rows, size])
        corner = [self.entry * tensors.sizes.shape[1] + start, 0]
        keys = (tensors.sizes.shape[1] - start).min(spec.keys)
        block = window(tensors.key, corner, [spec.keys, size], [keys, size])
        operands = (
            operand(queries, size, rows == aligned(rows)),
            operand(block, size, in_place),
        )
        products = product(*operands, FP32, transposed=True)
        pypto.set_vec_tile_shapes(heads, power_of_two_within(TILE_ELEMENTS // heads))
        for row in range(self.count):
            terms = pypto.maximum(part_of(products, 0, row * heads, heads), 0.0)
            if tensors.weights is not None:
                weights = pypto.view(tensors.weights, [heads, 1], [first + row * heads, 0])
                terms = terms * cast_to(weights, FP32)
            pypto.assemble(pypto.sum(terms, 0, keepdim=True), [row, start], scores)

    def _choose(self, scores: pypto.Tensor, row: int) -> None:
        spec, (start, end) = self.spec, self._bounds(row)
        pypto.set_vec_tile_shapes(1, min(spec.width, 2 * SORTED_TILE))
        places, ranks = (
            part_of(self.tensors.numbers, 1, 0, n) for n in (spec.width, spec.capacity)
        )
        line = window(scores, [row, 0], [1, spec.width], [1, spec.width])
        finite = pypto.maximum(pypto.minimum(line, _LARGEST), -_LARGEST) + 0.0
        ranked = pypto.where(pypto.eq(line, line), finite, _FIRST)
        ranked = pypto.where(_is_below(places, end), ranked, _LAST)
        if self.tensors.starts is not None:
            ranked = pypto.where(_is_below(places, start), _LAST, ranked)
        pypto.set_vec_tile_shapes(1, min(spec.width, SORTED_TILE))
        _, best = pypto.topk(ranked, spec.capacity, -1)
        found = excess(end, start).min(self.tensors.counted.shape[0])
        is_found = _is_below(ranks, found)
        negated = pypto.where(is_found, pypto.cast(best, FP32) * -1.0, _LAST)
        negated, _ = pypto.topk(negated, spec.capacity, -1)
        result = pypto.cast(pypto.where(is_found, negated * -1.0, -1.0), pypto.DT_INT32)
        pypto.assemble(result, [self.token + row, 0], self.tensors.out)

    def run(self) -> None:
        size, (_, keys), merged = self.spec.keys, self.tensors.sizes.shape, {-1: TILES_PER_TASK}
        scores = pypto.tensor([self.count, self.spec.width], FP32)
        bounds = [self._bounds(row) for row in range(self.count)]
        for start in pypto.loop(0, keys, size):
            uses = sum(exceeds(start + size, low) * exceeds(high, start) for low, high in bounds)
            # The first block is always scored: a tensor that is never written has no memory.
            is_used = (uses + 1 - start.min(1)).min(1)
            inside = holds(self.tensors.key, self.entry * keys + start, size)
            turns = {False: 1} if size == self.spec.width else {True: inside, False: 1 - inside}
            for in_place, is_taken in turns.items():
                for _ in pypto.loop(is_used * is_taken):
                    pypto.set_pass_options(vec_nbuffer_setting=merged, cube_l1_reuse_setting=merged)
                    self._score(start, scores, in_place)
        for _ in pypto.loop(1):
            for row in range(self.count):
                self._choose(scores, row)


@functools.cache
def _kernel(spec: _Spec, parameters: tuple[tuple[str, Parameter], ...]) -> Kernel:
    def body(given: list[pypto.Tensor]) -> None:
        no_combine_axis()
        tensors = _Tensors(**dict(zip(dict(parameters), given, strict=True)))
        entries = tensors.sizes.shape[0]
        queries = tensors.out.shape[0] // entries
        whole = queries // spec.queries * spec.queries if spec.queries > 1 else 0
        for index in pypto.loop(entries):
            if spec.queries > 1:
                for row in pypto.loop(0, whole, spec.queries):
                    _Queries(spec, tensors, index, index * queries + row, spec.queries).run()
            for row in pypto.loop(whole, queries, 1):
                _Queries(spec, tensors, index, index * queries + row, 1).run()

    # The heads' scores, the rows that are sorted, and staged keys, fitted to what PyPTO asks for.
    key = dict(parameters)["key"]
    step_bytes = 8 * aligned(spec.queries * spec.heads) * spec.keys + 32 * spec.queries * spec.width
    step_bytes += 2 * spec.keys * key.sizes[0] * key.dtype.itemsize
    options = jit_options(steps_within_workspace(step_bytes))
    return entry("top_keys_kernel", dict(parameters), body, options)


def top_keys(
    query: torch.Tensor,
    key: torch.Tensor,
    weights: torch.Tensor | None,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    count: int,
) -> torch.Tensor:
    (batch, queries, heads, size), keys = query.shape, key.shape[1]
    check_head_limits(query.dtype, min(keys, heads), size, size)
    for name, number, most in ("heads", heads, MOST_HEADS), ("keys", keys, MOST_KEYS):
        if number > most:
            raise Unsupported(f"the kernel takes at most {most} {name}, not {number}")
    if count > MOST_COUNT:
        raise Unsupported(f"the kernel chooses at most {MOST_COUNT} keys, not {count}")
    capacity = _power_of_two_from(max(count, 32))
    check_size(query, key, query[..., :1, 0].expand(-1, -1, capacity))
    spec = _Spec(heads, _power_of_two_from(max(keys, capacity, FEWEST_KEYS)), capacity)
    rows, out = as_rows(padded(key)), query.new_empty(batch * queries, capacity, dtype=torch.int32)
    arguments = {
        "query": Argument(as_rows(padded(query)), 1),
        "key": Argument(rows, 1),
        "sizes": Argument(sizes_of(rows, batch, keys), 2),
        "counted": Argument(out.new_empty(count), 1),
        "numbers": Argument(_numbers(query.device)),
        "out": Argument(out, 1),
    }
    if weights is not None:
        column = weights if weights.dtype == query.dtype else weights.float()
        arguments["weights"] = Argument(as_rows(column[..., None]), 1)
    for name, bounds in ("starts", starts), ("ends", ends):
        if bounds is not None:
            narrow = bounds if bounds.dtype == torch.int32 else bounds.clamp(0, keys).int()
            arguments[name] = Argument(narrow.contiguous().view(-1), 1)
    parameters = tuple((name, each.parameter) for name, each in arguments.items())
    launch(_kernel(spec, parameters), *(each.tensor for each in arguments.values()))
    return out.view(batch, queries, capacity)[..., :count]
