"""A layer's norm, SwiGLU MLP and residual in one launch."""

import functools

import pypto
import torch

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Norm, Stage
from pypto_ops.kernels.pointwise import _gating
from pypto_ops.kernels.products._products import Layer, Product, Step
from pypto_ops.kernels.shared.common import (
    FP32,
    as_rows,
    barrier,
    cast_to,
    empty_with_slack,
    jit_options,
    load_rows,
    no_combine_axis,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.decoding._blocks import Projection


def write_activations(
    stage: Stage,
    layers: list[Layer],
    norm: Norm,
    x: pypto.Tensor,
    norm_weight: pypto.Tensor,
    inner: pypto.Tensor,
    activation: str = "silu",
) -> None:
    """``layers`` are the gate's and up's."""

    def write(row: pypto.SymInt, step: Step) -> None:
        tokens = norm.tokens(load_rows(x, row, stage.rows), norm_weight)
        sums = _blocks.normed_sums(layers, tokens, step)
        with _blocks.finishing(layers[0].product):
            gate, up = (cast_to(each.result(), FP32) for each in sums)
            activations = cast_to(_gating.gated(gate, up, activation), inner.dtype)
        pypto.assemble(activations, [row, step.first], inner)

    stage.each_block(x, write)


@functools.cache
def _kernel(norm: Norm, gate: Product, up: Product, down: Product) -> Kernel:
    widen, narrow = Stage.of(gate, up), Stage.of(down)
    dtype = down.dtype

    @pypto.frontend.jit(**jit_options(_blocks.steps_in_flight(widen, narrow)))
    def mlp_block_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, gate.size], dtype),
        norm_weight: pypto.Tensor([1, gate.size], dtype),
        gate_words: gate.operand(0),
        gate_scale: gate.operand(1),
        gate_zeros: gate.operand(2),
        gate_bias: gate.operand(3),
        up_words: up.operand(0),
        up_scale: up.operand(1),
        up_zeros: up.operand(2),
        up_bias: up.operand(3),
        down_words: down.operand(0),
        down_scale: down.operand(1),
        down_zeros: down.operand(2),
        down_bias: down.operand(3),
        inner: pypto.Tensor([pypto.DYNAMIC, down.size], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, down.features], dtype),
    ):
        no_combine_axis()
        layers = [
            Layer(widen.products[0], gate_words, gate_scale, gate_zeros, gate_bias),
            Layer(widen.products[1], up_words, up_scale, up_zeros, up_bias),
        ]
        last = Layer(narrow.products[0], down_words, down_scale, down_zeros, down_bias)
        write_activations(widen, layers, norm, x, norm_weight, inner)
        # Every step below needs every step above. One barrier costs less than all of those pairs.
        for _ in barrier():
            _blocks.add_product(narrow, last, inner, x, out)

    return mlp_block_kernel


def mlp_block(
    x: torch.Tensor, norm_weight: torch.Tensor, gate_weight: torch.Tensor,
    gate_scale: torch.Tensor | None, gate_zero_point: torch.Tensor | None,
    gate_bias: torch.Tensor | None, up_weight: torch.Tensor, up_scale: torch.Tensor | None,
    up_zero_point: torch.Tensor | None, up_bias: torch.Tensor | None, down_weight: torch.Tensor,
    down_scale: torch.Tensor | None, down_zero_point: torch.Tensor | None,
    down_bias: torch.Tensor | None, eps: float, style: str, quantize_input: bool,
) -> torch.Tensor:  # fmt: skip
    layers = [
        Projection(gate_weight, gate_scale, gate_zero_point, gate_bias),
        Projection(up_weight, up_scale, up_zero_point, up_bias),
        Projection(down_weight, down_scale, down_zero_point, down_bias),
    ]
    sizes = x.shape[-1], x.shape[-1], len(layers[0].weight)
    products, operands = _blocks.products_of(layers, sizes, x, quantize_input)
    rows, out = as_rows(x), x.new_empty(x.shape)
    inner = empty_with_slack(x, (len(rows), sizes[2]), products[2].slack)
    kernel = _kernel(Norm(eps, style), *products)
    launch(kernel, rows, as_rows(norm_weight), *operands, inner, as_rows(out))
    return out
