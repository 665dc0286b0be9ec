"""Tokens times a quantised weight, and the gradient of the tokens.

Without int8 tokens, each loop step expands some rows of the weight and multiplies a block of tokens
by them. The gradient sums over the rows instead, so it takes many more at a time, a *panel*: the
vector cores expand one panel while the cube cores multiply by the one before.
"""

import functools
from dataclasses import dataclass, replace

import pypto
import torch

from pypto_ops.kernels.products._products import (
    CUBE_COLUMNS,
    CUBE_ROWS,
    RESULT_TILE,
    Layer,
    Product,
    Source,
    Tokens,
    even_step,
    steps,
)
from pypto_ops.kernels.products._quantized import Format, Weight
from pypto_ops.kernels.products._tiles import tiled_matmul
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    barrier,
    check_size,
    empty_with_slack,
    jit_options,
    keep_cube_tasks_apart,
    load_rows,
    no_combine_axis,
    power_of_two_within,
    pto_dtype,
    staged,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.decoding._blocks import Projection

# Tokens are taken in blocks of the least of these sizes that holds them all, or of the last. A
# weight is expanded again for each block, so those blocks may be longer.
INT8_ROWS = (1, 16, 128)
ROWS = (*INT8_ROWS, 256)
STEPS_IN_FLIGHT = 16
# The expanding tasks in all of a kernel's loop bodies, on which the time to compile it depends.
COMPILED_TASKS = 32
# The most rows and bytes of a panel.
PANEL_ROWS = 1024
PANEL_BYTES = 32 << 20


def _expanding_step(form: Format) -> int:
    """The longest step that stays within `COMPILED_TASKS`, together with the shorter last one."""
    unit = aligned(form.task_rows)
    most = max(COMPILED_TASKS * form.task_rows, 2 * unit)
    return next(step for step in range(most, 0, -unit) if step + form.features % step <= most)


@functools.cache
def _kernel(product: Product, source: Source) -> Kernel:
    if product.expanded:
        length = min(_expanding_step(product.expanded), aligned(product.features))
        if product.rows >= CUBE_ROWS:
            product = replace(product, block=even_step(length, CUBE_COLUMNS, product.unit))
    else:
        length = even_step(product.features, product.longest_step, product.block)
    tail = product.tail(length, product.block)
    in_flight = steps_within_workspace(product.step_bytes(length, tail, source))
    is_static = product.input_scale_dtype is not None

    @pypto.frontend.jit(**jit_options(min(in_flight, STEPS_IN_FLIGHT)))
    def quantized_linear_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, product.size], product.dtype),
        words: product.operand(0),
        scale: product.operand(1),
        zero_point: product.operand(2),
        bias: product.operand(3),
        input_scale: pypto.Tensor([1, 1], product.input_scale_dtype or product.dtype),
        out: pypto.Tensor([pypto.DYNAMIC, product.features], product.dtype),
    ):
        no_combine_axis()
        keep_cube_tasks_apart()
        layer = Layer(product, words, scale, zero_point, bias, input_scale if is_static else None)
        for row in pypto.loop(0, x.shape[0], product.rows):
            for step in steps(product.features, length, tail):
                tokens = Tokens(load_rows(x, row, product.rows), source)
                pypto.assemble(layer.sums(tokens, step).result(), [row, step.first], out)

    return quantized_linear_kernel


def _transposed(rows: torch.Tensor, *shape: int) -> torch.Tensor:
    """Each row read as a matrix and transposed, which goes to the order of planes or back."""
    return rows.unflatten(-1, shape).mT


def quantized_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    bias: torch.Tensor | None,
    bits: int,
    quantize_input: bool,
    input_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    count, blocks = x.shape[:-1].numel(), INT8_ROWS if quantize_input else ROWS
    rows = next((rows for rows in blocks if rows >= count), blocks[-1])
    layer = Projection(weight, scale, zero_point, bias, input_scale)
    product = Product.of(layer, bits, quantize_input, x.dtype, rows)
    check_size(x, x.new_empty(count, product.features, device="meta"))
    if (form := product.expanded) and rows >= CUBE_ROWS:
        # Many tokens are laid out once, not by every step.
        tokens = empty_with_slack(x, (count, form.size), product.slack)
        source, ordered = Source.IN_PLANE_ORDER, _transposed(x, form.width, form.planes)
        tokens.view(ordered.shape).copy_(ordered)
    else:
        source, tokens = Source.ARGUMENT, as_rows(x)
    step = tokens[:1, :1] if input_scale is None else input_scale.reshape(1, 1)
    out = x.new_empty(count, product.features)
    launch(_kernel(product, source), tokens, *product.operands(layer), step, out)
    return out.view(*x.shape[:-1], product.features)


@dataclass(frozen=True)
class _Panels:
    """The backward's compile-time parameters. Two panels alternate in one tensor."""

    form: Format
    dtype: pypto.DataType

    @property
    def row_bytes(self) -> int:
        return aligned(self.form.size) * int(pypto.bytes_of(self.dtype))

    @property
    def most_rows(self) -> int:
        return min(power_of_two_within(PANEL_BYTES // self.row_bytes), PANEL_ROWS)

    @property
    def rows(self) -> int:
        return min(self.most_rows, aligned(self.form.features))

    @property
    def count(self) -> int:
        return -(-self.form.features // self.rows)

    def expand(self, weight: Weight, index: pypto.SymbolicScalar, panels: pypto.Tensor) -> None:
        """Writes panel ``index``, if there is one."""
        features, start = self.form.features, index * self.rows
        step = min(aligned(COMPILED_TASKS // 2 * self.form.task_rows), self.most_rows)
        whole = features - features % step
        for low, high, count in (0, whole, step), (whole, features, features - whole):
            if low < high:
                for first in pypto.loop(start.max(low), (start + self.rows).min(high), count):
                    weight.expand(first, count, panels, first % (2 * self.rows), unit=step)

    def multiply(
        self, grad: pypto.Tensor, panels: pypto.Tensor, index: pypto.SymbolicScalar,
        row: pypto.SymbolicScalar, total: pypto.Tensor, out: pypto.Tensor,
    ) -> None:  # fmt: skip
        """Writes a block of tokens' product with panel ``index``, plus the ``total`` so far."""
        size, first = self.form.size, index * self.rows
        tokens = (grad.shape[0] - row).min(CUBE_ROWS)
        depth = (self.form.features - first).min(self.rows)
        left = pypto.view(grad, [CUBE_ROWS, self.rows], [row, first], valid_shape=[tokens, depth])
        place, shape = [index % 2 * self.rows, 0], [self.rows, aligned(size)]
        right = pypto.view(panels, shape, place, valid_shape=[depth, size])
        keep_cube_tasks_apart()
        sums = tiled_matmul(staged(left), right, out.dtype)
        if self.count > 1:
            pypto.set_vec_tile_shapes(RESULT_TILE // CUBE_COLUMNS, CUBE_COLUMNS)
            sums = pypto.view(total, sums.shape, [row, 0], valid_shape=[tokens, size]) + sums
        pypto.assemble(sums, [row, 0], out)


@functools.cache
def _backward_kernel(plan: _Panels) -> Kernel:
    form, dtype = plan.form, plan.dtype
    sum_dtype, held = (FP32, 2 * plan.rows) if plan.count > 1 else (dtype, plan.rows)
    in_flight = steps_within_workspace(2 * CUBE_ROWS * (form.size + plan.rows) * 4)

    @pypto.frontend.jit(**jit_options(min(in_flight, STEPS_IN_FLIGHT)))
    def quantized_linear_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, form.features], dtype),
        words: pypto.Tensor([form.features, form.width], form.dtype),
        scale: pypto.Tensor([1, form.scales], form.scale_dtype),
        zero_point: pypto.Tensor(form.zero_point_shape, form.dtype),
        panels: pypto.Tensor([held, form.size], dtype),
        new_panels: pypto.Tensor([held, form.size], dtype),
        total: pypto.Tensor([pypto.DYNAMIC, form.size], sum_dtype),
        new_total: pypto.Tensor([pypto.DYNAMIC, form.size], sum_dtype),
    ):
        no_combine_axis()
        for turn in pypto.loop(plan.count + 1):
            for _ in barrier():
                plan.expand(Weight(form, words, scale, zero_point), turn, new_panels)
                for row in pypto.loop(0, grad.shape[0] * turn.min(1), CUBE_ROWS):
                    plan.multiply(grad, panels, turn - 1, row, total, new_total)

    return quantized_linear_backward_kernel


def quantized_linear_backward(
    grad: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    bits: int,
) -> torch.Tensor:
    form = Format.of(weight, scale, zero_point, bits)
    plan, rows = _Panels(form, pto_dtype(grad.dtype)), as_rows(grad)
    shape = len(rows), form.size
    check_size(grad.new_empty(shape, device="meta"))
    total = grad.new_zeros(shape, dtype=torch.float32) if plan.count > 1 else grad.new_empty(shape)
    panels = empty_with_slack(grad, (min(plan.count, 2) * plan.rows, form.size), aligned(1))
    operands = form.operands(weight, scale, zero_point)
    launch(_backward_kernel(plan), rows, *operands, panels, panels, total, total)
    ordered = _transposed(total.to(grad.dtype), form.planes, form.width)
    return ordered.reshape(*grad.shape[:-1], form.size)
