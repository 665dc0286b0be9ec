"""Top-k routing on the NPU's vector cores, a block of tokens to a task."""

import functools
import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.products._quantized import COLUMN_UNIT
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    fuse_into_one_task,
    jit_options,
    load_rows,
    no_combine_axis,
    ones_like,
    part_of,
    pto_dtype,
    sigmoid_divisor,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.experts.moe_route import TINY

# The most tokens in a step, and the most logits.
ROWS = 16
TILE_ELEMENTS = 4096
STEPS_IN_FLIGHT = 128

MAX_EXPERTS = 2048
# Each group adds about ten operations to the task.
MAX_GROUPS = 16

_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Groups:
    """Experts come from the ``top`` of ``count`` groups, by the sum of their ``best`` keys."""

    count: int
    top: int
    best: int


@dataclass(frozen=True)
class Routing:
    """What is compiled in."""

    dtype: pypto.DataType
    count: int
    top_k: int
    scoring: str
    renormalize: bool
    groups: Groups | None

    @classmethod
    def of(
        cls,
        logits: torch.Tensor,
        top_k: int,
        scoring: str,
        renormalize: bool,
        groups: Groups | None = None,
    ) -> "Routing":
        if logits.shape[-1] > MAX_EXPERTS:
            raise Unsupported(f"the logits of more than {MAX_EXPERTS} experts do not fit a tile")
        if groups and groups.count > MAX_GROUPS:
            raise Unsupported(f"the kernel takes at most {MAX_GROUPS} groups, not {groups.count}")
        return cls(pto_dtype(logits.dtype), logits.shape[-1], top_k, scoring, renormalize, groups)

    @property
    def rows(self) -> int:
        return min(ROWS, TILE_ELEMENTS // aligned(self.count))

    def load(self, tensor: pypto.Tensor, start: pypto.SymbolicScalar) -> pypto.Tensor:
        self.tile(tensor.shape[1])
        return cast_to(load_rows(tensor, start, self.rows), FP32)

    def tile(self, width: int) -> None:
        pypto.set_vec_tile_shapes(self.rows, aligned(width, itemsize=1))

    def scores(self, logits: pypto.Tensor) -> pypto.Tensor:
        if self.scoring == "sigmoid":
            return ones_like(logits) / sigmoid_divisor(logits)
        powers = pypto.exp(logits - pypto.amax(logits, -1, keepdim=True))
        return powers / _total(powers)

    def choose(
        self, logits: pypto.Tensor, bias: pypto.Tensor | None
    ) -> tuple[pypto.Tensor, pypto.Tensor]:
        """The weights in fp32 and the experts in int32, for logits from `load`."""
        scores = self.scores(logits)
        biased = scores if bias is None else scores + cast_to(bias, FP32)
        keys = _sortable(logits if bias is None else biased)
        if self.groups:
            allowed = self._allowed(_sortable(biased) if bias is None else keys, self.groups)
            keys = pypto.where(allowed, keys, -math.inf)
        # Unlike `topk`, it is documented as stable, which gives a tie to the lower expert.
        best = part_of(pypto.argsort(keys, -1, True), 1, 0, self.top_k)
        chosen = pypto.gather(scores, 1, best)
        self.tile(self.top_k)
        return chosen / (_total(chosen) + TINY) if self.renormalize else chosen, best

    def _allowed(self, keys: pypto.Tensor, groups: Groups) -> pypto.Tensor:
        """Whether each expert is in one of the best groups, given finite keys."""
        size, zeros = self.count // groups.count, keys * 0.0
        pypto.set_vec_tile_shapes(aligned(self.count, itemsize=1))
        numbers = pypto.reshape(pypto.arange(0.0, float(self.count), 1.0), [1, self.count])
        self.tile(self.count)
        places, totals = zeros + numbers, zeros
        for first in range(0, self.count, size):
            # A tile can be cut only at some columns, so the earlier groups are hidden as well.
            is_reached, start = pypto.ge(places, float(first)), first - first % COLUMN_UNIT
            shown = pypto.where(is_reached, keys, -math.inf)
            best, _ = pypto.topk(part_of(shown, 1, start, first + size - start), groups.best, -1)
            totals = pypto.where(is_reached, zeros + _total(best), totals)
        # Every expert now has its group's total. The inverse of their order is their ranks.
        order = pypto.cast(pypto.argsort(_sortable(totals), -1, True), FP32)
        ranks = pypto.cast(pypto.argsort(order * -1.0, -1, True), FP32)
        return pypto.lt(ranks, float(groups.top * size))


def _total(tile: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(tile, -1, keepdim=True)


def _sortable(keys: pypto.Tensor) -> pypto.Tensor:
    """The keys made finite, with NaN as the largest and -0 as 0.

    The sort pads with -inf, and its order for NaN is not documented.
    """
    largest = pypto.Element(FP32, _LARGEST)
    below = pypto.where(pypto.lt(keys, largest), keys, largest)
    return pypto.maximum(below, pypto.Element(FP32, -_LARGEST)) + 0.0


@functools.cache
def _kernel(variant: Routing, bias_dtype: pypto.DataType | None) -> Kernel:
    dtype, count, top_k = variant.dtype, variant.count, variant.top_k
    bias_type = dtype if bias_dtype is None else bias_dtype

    @pypto.frontend.jit(**jit_options(STEPS_IN_FLIGHT))
    def moe_route_kernel(
        logits: pypto.Tensor([pypto.DYNAMIC, count], dtype),
        bias: pypto.Tensor([1, count], bias_type),
        weights: pypto.Tensor([pypto.DYNAMIC, top_k], dtype),
        experts: pypto.Tensor([pypto.DYNAMIC, top_k], pypto.DT_INT64),
    ):
        no_combine_axis()
        for start in pypto.loop(0, logits.shape[0], variant.rows):
            fuse_into_one_task()
            shift = bias if bias_dtype is not None else None
            chosen, best = variant.choose(variant.load(logits, start), shift)
            pypto.assemble(cast_to(chosen, dtype), [start, 0], weights)
            pypto.assemble(pypto.cast(best, pypto.DT_INT64), [start, 0], experts)

    return moe_route_kernel


def _gradient(
    variant: Routing, grad: pypto.Tensor, scores: pypto.Tensor, experts: pypto.Tensor
) -> pypto.Tensor:
    """`grad` and `experts` are in fp32."""
    variant.tile(variant.top_k)
    inside = pypto.minimum(pypto.maximum(experts, 0.0), float(variant.count - 1))
    best = pypto.cast(inside, pypto.DT_INT32)
    variant.tile(variant.count)
    chosen = pypto.gather(scores, 1, best)
    variant.tile(variant.top_k)
    if variant.renormalize:
        total = _total(chosen) + TINY
        grad = (grad - _total(grad * chosen) / total) / total
    mean = _total(grad * chosen)
    variant.tile(variant.count)
    base = pypto.full(scores.shape, 0.0, FP32, valid_shape=scores.valid_shape)
    # The scatter depends on every broadcast along a row. One that ran after it could set the flag
    # by which the scatter's result passes to the vector unit, and hang the core.
    if variant.scoring == "softmax":
        base = base - mean
    result = pypto.scatter(base, 1, best, grad, reduce="add") * scores
    return result * (scores * -1.0 + 1.0) if variant.scoring == "sigmoid" else result


@functools.cache
def _backward_kernel(variant: Routing) -> Kernel:
    dtype, count, top_k = variant.dtype, variant.count, variant.top_k

    @pypto.frontend.jit(**jit_options(STEPS_IN_FLIGHT))
    def moe_route_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, top_k], dtype),
        logits: pypto.Tensor([pypto.DYNAMIC, count], dtype),
        experts: pypto.Tensor([pypto.DYNAMIC, top_k], pypto.DT_INT64),
        out: pypto.Tensor([pypto.DYNAMIC, count], dtype),
    ):
        no_combine_axis()
        for start in pypto.loop(0, logits.shape[0], variant.rows):
            fuse_into_one_task()
            scores = variant.scores(variant.load(logits, start))
            result = _gradient(
                variant, variant.load(grad, start), scores, variant.load(experts, start)
            )
            pypto.assemble(cast_to(result, dtype), [start, 0], out)

    return moe_route_backward_kernel


def moe_route(
    logits: torch.Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: torch.Tensor | None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
) -> tuple[torch.Tensor, torch.Tensor]:
    grouped = Groups(groups, top_groups, group_top) if top_groups < groups else None
    variant = Routing.of(logits, top_k, scoring, renormalize, grouped)
    kernel = _kernel(variant, None if bias is None else pto_dtype(bias.dtype))
    rows, shape = as_rows(logits), (*logits.shape[:-1], top_k)
    weights, experts = logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)
    unused = rows[:1]
    launch(
        kernel, rows, unused if bias is None else as_rows(bias), *map(as_rows, (weights, experts))
    )
    return weights, experts


def moe_route_backward(
    grad: torch.Tensor, logits: torch.Tensor, experts: torch.Tensor, scoring: str, renormalize: bool
) -> torch.Tensor:
    kernel = _backward_kernel(Routing.of(logits, experts.shape[-1], scoring, renormalize))
    rows = as_rows(logits)
    out = torch.empty_like(rows)
    launch(kernel, as_rows(grad), rows, as_rows(experts), out)
    return out.view(logits.shape)
