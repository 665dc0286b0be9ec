"""A layer's output product, with the gate before it and the residual after it, in one launch."""

import functools

import pypto
import torch

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Stage
from pypto_ops.kernels.products._products import Layer, Product, Source
from pypto_ops.kernels.shared.common import as_rows, jit_options, no_combine_axis
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.decoding._blocks import Projection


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
        factor = gate if gated else None
        _blocks.add_product(stage, layer, x, residual, out, source=Source.ARGUMENT, gate=factor)

    return output_block_kernel


def output_block(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor | None,
    zero_point: torch.Tensor | None, bias: torch.Tensor | None, gate: torch.Tensor | None,
    quantize_input: bool,
) -> torch.Tensor:  # fmt: skip
    layers = [Projection(weight, scale, zero_point, bias)]
    (product,), operands = _blocks.products_of(layers, x.shape[-1:], x, quantize_input)
    rows, out = as_rows(x), residual.new_empty(residual.shape)
    inputs = rows, rows if gate is None else as_rows(gate), as_rows(residual)
    launch(_kernel(product, gate is not None), *inputs, *operands, as_rows(out))
    return out
