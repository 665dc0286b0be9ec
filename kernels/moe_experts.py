"""A mixture of experts on the NPU: pair by pair for a few tokens, and by expert for many."""

import functools
import math

import pypto
import torch

from pypto_ops.kernels import _experts
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    jit_options,
    keep_cube_tasks_apart,
    no_combine_axis,
    pto_dtype,
    staged,
    steps_within_workspace,
)
from pypto_ops.kernels._experts import MoeLayer, add_up_pairs, gather_rows, view_rows
from pypto_ops.npu.launch import Kernel, launch


def _shares(
    layer: MoeLayer, experts: pypto.Tensor, weights: pypto.Tensor, token: pypto.SymInt
) -> pypto.Tensor:
    """A token's weights, with NaN for an expert that does not exist."""
    pypto.set_vec_tile_shapes(1, aligned(layer.top_k, itemsize=1))
    chosen, shares = (
        cast_to(view_rows(tensor, token, 1, 1), FP32) for tensor in (experts, weights)
    )
    inside = pypto.minimum(pypto.maximum(chosen, 0.0), float(layer.count - 1))
    return pypto.where(pypto.eq(chosen - inside, 0.0), shares, pypto.Element(FP32, math.nan))


def _chosen(layer: MoeLayer, words: pypto.Tensor, token: pypto.SymInt) -> list[pypto.SymInt]:
    """A token's experts, clamped to those that exist. A core's unsigned `max` leaves a negative
    index huge, and the `min` then catches it."""
    return [words[token, 2 * slot].max(0).min(layer.count - 1) for slot in range(layer.top_k)]


def _results(
    layer: MoeLayer,
    row: pypto.Tensor,
    chosen: list[pypto.SymInt],
    gate_up: pypto.Tensor,
    down: pypto.Tensor,
) -> list[pypto.Tensor]:
    """A comprehension in an entry cannot see the names outside it."""
    return [layer.mlp(row, gate_up, down, expert, FP32) for expert in chosen]


@functools.cache
def _few_kernel(layer: MoeLayer, weights_dtype: pypto.DataType) -> Kernel:
    dtype, hidden, inner, top_k = layer.dtype, layer.hidden, layer.inner, layer.top_k

    @pypto.frontend.jit(**jit_options(layer.tokens_in_flight))
    def moe_few_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, hidden], dtype),
        experts: pypto.Tensor([pypto.DYNAMIC, top_k], pypto.DT_INT64),
        # The experts again, low words first: an offset can be read only from int32.
        words: pypto.Tensor([pypto.DYNAMIC, 2 * top_k], pypto.DT_INT32),
        weights: pypto.Tensor([pypto.DYNAMIC, top_k], weights_dtype),
        gate_up: pypto.Tensor([layer.count * 2 * inner, hidden], dtype),
        down: pypto.Tensor([layer.count * hidden, inner], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, hidden], dtype),
    ):
        no_combine_axis()
        keep_cube_tasks_apart()
        for token in pypto.loop(x.shape[0]):
            row = staged(view_rows(x, token, 1, _experts.CUBE_ROWS))
            shares, chosen = _shares(layer, experts, weights, token), _chosen(layer, words, token)
            total = _experts.weighted_sum(_results(layer, row, chosen, gate_up, down), shares)
            pypto.assemble(cast_to(total, dtype), [token, 0], out)

    return moe_few_kernel


@functools.cache
def _many_kernel(layer: MoeLayer) -> Kernel:
    dtype, hidden, inner, top_k = layer.dtype, layer.hidden, layer.inner, layer.top_k
    rows, sum_rows = _experts.ROWS, _experts.SUM_ROWS
    step_bytes = 4 * max(rows * (hidden + 3 * inner), sum_rows * top_k * hidden)

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def moe_many_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, hidden], dtype),
        tokens: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
        starts: pypto.Tensor([layer.count + 1], pypto.DT_INT32),
        places: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
        weights: pypto.Tensor([pypto.DYNAMIC, top_k], FP32),
        gate_up: pypto.Tensor([layer.count * 2 * inner, hidden], dtype),
        down: pypto.Tensor([layer.count * hidden, inner], dtype),
        pairs: pypto.Tensor([pypto.DYNAMIC, hidden], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, hidden], dtype),
    ):
        no_combine_axis()
        keep_cube_tasks_apart()
        for expert in pypto.loop(layer.count):
            first, last = starts[expert], starts[expert + 1]
            for step in pypto.loop((last - first + rows - 1) // rows):
                start = first + step * rows
                block = gather_rows(x, tokens, start, (last - start).min(rows), rows)
                pypto.assemble(layer.mlp(block, gate_up, down, expert, dtype), [start, 0], pairs)
        for token in pypto.loop(0, x.shape[0], sum_rows, submit_before_loop=True):
            add_up_pairs(layer, pairs, places, weights, token, out)

    return moe_many_kernel


def moe_experts(
    x: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    limit: float | None,
    activation: str,
    *more: object,
) -> torch.Tensor:
    layer = MoeLayer.of(experts, gate_up, down, limit, activation, *more)
    weights_dtype = pto_dtype(weights.dtype)
    rows, matrices = as_rows(x), (as_rows(gate_up), as_rows(down))
    out = torch.empty_like(rows)
    # With few pairs, few share an expert's matrices, and sorting would cost more than it saves.
    if len(rows) == 1 or experts.numel() <= layer.count:
        # Flattening first gives the last axis a stride of 1 even if its size is 1, which the view
        # as int32 needs.
        chosen = as_rows(experts).view(-1).view(-1, layer.top_k)
        kernel = _few_kernel(layer, weights_dtype)
        launch(kernel, rows, chosen, chosen.view(torch.int32), as_rows(weights), *matrices, out)
    else:
        pairs = _experts.sort_pairs(experts, weights, layer.count)
        routes = pairs.tokens, pairs.starts, pairs.places, pairs.weights.view(-1, layer.top_k)
        results = rows.new_empty(experts.numel(), layer.hidden)
        launch(_many_kernel(layer), rows, *routes, *matrices, results, out)
    return out.view(x.shape)
