"""A mixture of experts on the NPU: pair by pair for a few tokens, and by expert for many.

A loop step takes small experts whole. Larger ones have a stage for each of their two products.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

import pypto
import torch

from pypto_ops.kernels.experts._expert_launches import Launches
from pypto_ops.kernels.experts._expert_layer import MoeLayer, weighted_sum
from pypto_ops.kernels.experts._expert_pairs import (
    Block,
    Tensors,
    add_up_pairs,
    blocks,
    chosen,
    one_token,
    tokens_of,
    widen,
    write_products,
)
from pypto_ops.kernels.experts._expert_stacks import Matrix
from pypto_ops.kernels.products._products import Step
from pypto_ops.kernels.products._tiles import view_rows
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    no_combine_axis,
    own_task,
    pto_dtype,
)
from pypto_ops.ops.experts._experts import Mixture


def _shares(layer: MoeLayer, tensors: Tensors, token: pypto.SymInt) -> pypto.Tensor:
    """A token's weights, with NaN for an expert that does not exist and 0 for another rank's."""
    pypto.set_vec_tile_shapes(1, aligned(layer.top_k, itemsize=1))
    experts, shares = (
        cast_to(view_rows(tensors[name], token, 1, 1), FP32) for name in ("experts", "weights")
    )
    inside = pypto.minimum(pypto.maximum(experts, 0.0), float(layer.count - 1))
    shares = pypto.where(pypto.eq(experts - inside, 0.0), shares, pypto.Element(FP32, math.nan))
    if not layer.expert_parallel:
        return shares
    return pypto.where(pypto.eq(experts, float(layer.count)), pypto.Element(FP32, 0.0), shares)


def _write_tokens(
    layer: MoeLayer, tensors: Tensors, results: Callable[[pypto.SymInt], list[pypto.Tensor]]
) -> None:
    """Writes each token's weighted sum of the ``results`` of its unsorted pairs."""

    def write(token: pypto.SymInt) -> None:
        # A task apart from the last one, which would otherwise load two more operands.
        with own_task(2) if layer.down.quantize_input else nullcontext():
            shares = _shares(layer, tensors, token)
        total = weighted_sum(results(token), shares)
        pypto.assemble(cast_to(total, layer.dtype), [token, 0], tensors["out"])

    for token in pypto.loop(tensors["out"].shape[0]):
        no_combine_axis()
        write(token)


def _whole_tokens(layer: MoeLayer, tensors: Tensors) -> None:
    def results(token: pypto.SymInt) -> list[pypto.Tensor]:
        tokens, found = one_token(layer, tensors["x"], token), []
        for slot in range(layer.top_k):
            expert = chosen(layer, tensors, token * layer.top_k + slot)
            gate_up, down = (Matrix(each, tensors, expert) for each in (layer.gate_up, layer.down))
            found.append(layer.mlp(tokens, gate_up, down, token.min(0), FP32))
        return found

    _write_tokens(layer, tensors, results)


def _add_up_tokens(layer: MoeLayer, tensors: Tensors) -> None:
    def results(token: pypto.SymInt) -> list[pypto.Tensor]:
        pairs = (token * layer.top_k + slot for slot in range(layer.top_k))
        return [view_rows(tensors["pairs"], pair, 1, 1) for pair in pairs]

    _write_tokens(layer, tensors, results)


def _whole_blocks(layer: MoeLayer, tensors: Tensors) -> None:
    def write(block: Block) -> None:
        no_combine_axis()
        gate_up, down = (block.matrix(each, tensors) for each in (layer.gate_up, layer.down))
        tokens = tokens_of(layer, tensors, block)
        results = layer.mlp(tokens, gate_up, down, block.start.min(0), layer.dtype)
        pypto.assemble(results, [block.start, 0], tensors["pairs"])

    for block in blocks(layer, tensors, layer.gate_up, layer.down):
        write(block)


def _narrow(layer: MoeLayer, tensors: Tensors) -> None:
    def product(block: Block, matrix: Matrix, step: Step) -> pypto.Tensor:
        tokens = layer.activations(block.of(tensors["both"]))
        return matrix.times(tokens, step, tensors["pairs"].dtype)

    write_products(layer, tensors, layer.down, "pairs", product)


def moe_experts(
    x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, gate_up: torch.Tensor,
    down: torch.Tensor, limit: float | None, activation: str, gate_up_scale: torch.Tensor | None,
    gate_up_zero_point: torch.Tensor | None, gate_up_bias: torch.Tensor | None,
    gate_up_input_scale: torch.Tensor | None, down_scale: torch.Tensor | None,
    down_zero_point: torch.Tensor | None, down_bias: torch.Tensor | None,
    down_input_scale: torch.Tensor | None, quantize_input: bool, interleaved: bool, alpha: float,
    expert_parallel: bool,
) -> torch.Tensor:  # fmt: skip
    mixture = Mixture(
        gate_up, down, limit, activation, gate_up_scale, gate_up_zero_point, gate_up_bias,
        gate_up_input_scale, down_scale, down_zero_point, down_bias, down_input_scale,
        quantize_input, interleaved, alpha, expert_parallel,
    )  # fmt: skip
    top_k = experts.shape[-1]
    # With few pairs, few share an expert's matrices, and sorting would cost more than it saves.
    is_sorted = experts.numel() > max(len(mixture.down), top_k)
    layer = MoeLayer.of(x, top_k, mixture, is_sorted)
    pto_dtype(weights.dtype)  # Refuses fp64.
    call, rows = Launches("moe_experts_kernel", layer, mixture, x), as_rows(x)
    out = torch.empty_like(rows)
    call.add(x=rows, out=out)
    if is_sorted:
        call.add(weights=call.sort(experts, weights).weights.view(-1, top_k))
        call.scratch("pairs", layer.hidden)
        if layer.down.is_weight_only:
            call.add_seats()
    else:
        flat = as_rows(experts).view(-1)
        # An offset can be read only from int32, so the kernel reads each expert's low word.
        words = flat.view(-1, 1).view(torch.int32)
        call.add(experts=flat.view(-1, top_k), words=words, weights=as_rows(weights))
    if layer.is_small and is_sorted:
        call.run(_whole_blocks, last=add_up_pairs)
    elif layer.is_small:
        call.run(_whole_tokens)
    else:
        call.scratch("both", 2 * layer.inner)
        if not is_sorted:
            call.scratch("pairs", layer.hidden, torch.float32)
        call.run(widen, _narrow, last=add_up_pairs if is_sorted else _add_up_tokens)
    return out.view(x.shape)
