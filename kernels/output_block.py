"""A layer's output product, with the gate before it and the residual after it, in one launch."""

import functools
from typing import Any

import pypto
import torch

from pypto_ops.kernels import _blocks
from pypto_ops.kernels._blocks import Stage
from pypto_ops.kernels._common import (
    FP32,
    as_rows,
    cast_to,
    jit_options,
    load_rows,
    no_combine_axis,
    sigmoid_divisor,
)
from pypto_ops.kernels._products import Layer, Product, Source, Tokens
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops._blocks import projections


def _gated(x: pypto.Tensor, gate: pypto.Tensor) -> pypto.Tensor:
    with _blocks.preparing(x):
        return cast_to(cast_to(x, FP32) / sigmoid_divisor(cast_to(gate, FP32)), x.dtype)


@functools.cache
def _kernel(product: Product, gated: bool) -> Kernel:
    stage, dtype = Stage.of(product), product.dtype

    @pypto.frontend.jit(**jit_options(_blocks.steps_in_flight(stage)))
    def output_block_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, product.size], dtype),
        gate: pypto.Tensor([pypto.DYNAMIC, product.size], dtype),
        residual: pypto.Tensor([pypto.DYNAMIC, product.features], dtype),
        words: product.operand(0),
        scale: product.operand(1),
        zero_point: product.operand(2),
        bias: product.operand(3),
        out: pypto.Tensor([pypto.DYNAMIC, product.features], dtype),
    ):
        no_combine_axis()
        layer = Layer(stage.products[0], words, scale, zero_point, bias)
        for row in pypto.loop(0, x.shape[0], stage.rows):
            for step in stage.steps():
                block = load_rows(x, row, stage.rows)
                if gated:
                    tokens = Tokens(_gated(block, load_rows(gate, row, stage.rows)))
                else:
                    tokens = Tokens(block, Source.ARGUMENT)
                _blocks.add_product(layer, tokens, residual, row, step, out)

    return output_block_kernel


def output_block(x: torch.Tensor, residual: torch.Tensor, *args: Any) -> torch.Tensor:
    layers, (gate, quantize_input) = projections(args, 1)
    (product,), operands = _blocks.products_of(layers, x.shape[-1:], x, quantize_input)
    rows, out = as_rows(x), residual.new_empty(residual.shape)
    inputs = rows, rows if gate is None else as_rows(gate), as_rows(residual)
    launch(_kernel(product, gate is not None), *inputs, *operands, as_rows(out))
    return out
