"""Tokens times a quantised weight, and the gradient of the tokens.

Without int8 tokens the weight is expanded: a loop step at a time for few tokens, and all at once
for many and for the gradient.
"""

import functools

import pypto
import torch
import torch.nn.functional as F

from pypto_ops.kernels._common import (
    as_rows,
    check_size,
    jit_options,
    keep_cube_tasks_apart,
    load_rows,
    no_combine_axis,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._products import (
    EXPANDING_TASKS,
    Layer,
    Product,
    Source,
    Tokens,
    even_step,
    steps,
)
from pypto_ops.kernels._quantized import Format, Weight
from pypto_ops.npu.launch import Kernel, launch

# Tokens are taken in blocks of the least of these sizes that holds them all, or of the last.
ROWS = (1, 16, 128)
# More tokens than this repay expanding a weight once, for the vendor's matmul.
MOST_FUSED_ROWS = 16
STEPS_IN_FLIGHT = 16


@functools.cache
def _kernel(product: Product) -> Kernel:
    length = even_step(product.features, product.longest_step, product.block)
    tail = product.tail(length, product.block)
    in_flight = min(steps_within_workspace(product.step_bytes(length, tail)), STEPS_IN_FLIGHT)

    @pypto.frontend.jit(**jit_options(in_flight))
    def quantized_linear_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, product.size], product.dtype),
        words: product.operand(0),
        scale: product.operand(1),
        zero_point: product.operand(2),
        bias: product.operand(3),
        out: pypto.Tensor([pypto.DYNAMIC, product.features], product.dtype),
    ):
        no_combine_axis()
        keep_cube_tasks_apart()
        layer = Layer(product, words, scale, zero_point, bias)
        for row in pypto.loop(0, x.shape[0], product.rows):
            for step in steps(product.features, length, tail):
                tokens = Tokens(load_rows(x, row, product.rows), Source.ARGUMENT)
                pypto.assemble(layer.sums(tokens, step).result(), [row, step.first], out)

    return quantized_linear_kernel


@functools.cache
def _expand_kernel(dtype: pypto.DataType, form: Format) -> Kernel:
    step = even_step(form.features, EXPANDING_TASKS * form.task_rows, max(form.task_rows, 8))

    @pypto.frontend.jit(**jit_options(STEPS_IN_FLIGHT))
    def expand_kernel(
        words: pypto.Tensor([form.features, form.width], form.dtype),
        scale: pypto.Tensor([1, form.features * form.groups], form.scale_dtype),
        zero_point: pypto.Tensor(form.zero_point_shape, form.dtype),
        out: pypto.Tensor([form.features, form.size], dtype),
    ):
        no_combine_axis()
        for first, count, _ in steps(form.features, step):
            Weight(form, words, scale, zero_point).expand(first, count, out, first)

    return expand_kernel


def _expanded(form: Format, operands: tuple[torch.Tensor, ...], like: torch.Tensor) -> torch.Tensor:
    """The whole weight in ``like``'s dtype, in the order of planes. No call keeps it."""
    kernel = _expand_kernel(pto_dtype(like.dtype), form)
    planes = like.new_empty(form.features, form.size)
    launch(kernel, *operands, planes)
    return planes


def _transposed(rows: torch.Tensor, *shape: int) -> torch.Tensor:
    """Each row read as a matrix and transposed, which goes to the order of planes or back."""
    return rows.unflatten(-1, shape).mT.flatten(-2)


def quantized_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    bias: torch.Tensor | None,
    bits: int,
    quantize_input: bool,
) -> torch.Tensor:
    form = Format.of(weight, scale, zero_point, bits)
    if x.numel() > MOST_FUSED_ROWS * form.size and not quantize_input:
        planes = _expanded(form, form.operands(weight, scale, zero_point), x)
        return F.linear(_transposed(x, form.width, form.planes), planes, bias)
    rows = next((rows for rows in ROWS if rows * form.size >= x.numel()), ROWS[-1])
    layer = weight, scale, zero_point, bias
    product = Product.of(layer, bits, quantize_input, x.dtype, rows)
    tokens = as_rows(x)
    out = x.new_empty(len(tokens), form.features)
    check_size(out)
    launch(_kernel(product), tokens, *product.operands(layer), out)
    return out.view(*x.shape[:-1], form.features)


def quantized_linear_backward(
    grad: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    bits: int,
) -> torch.Tensor:
    form = Format.of(weight, scale, zero_point, bits)
    product = grad @ _expanded(form, form.operands(weight, scale, zero_point), grad)
    return _transposed(product, form.planes, form.width)
