"""Tokens times a quantised weight, and the gradient of the tokens.

With int8 tokens the cube cores multiply integers. Otherwise the vector cores expand the weight for
them: a loop step at a time for few tokens, and all at once for many and for the gradient. The
weight's shape is compiled in, so only the tokens are ragged.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import pypto
import torch
import torch.nn.functional as F

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    jit_options,
    load_rows,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._quantized import (
    COLUMN_UNIT,
    Format,
    Weight,
    in_plane_order,
    power_of_two_within,
    quantize_tokens,
)
from pypto_ops.kernels.linear import DEPTH_BYTES, LOAD_BYTES, WEIGHT_BYTES
from pypto_ops.npu.launch import Kernel, launch

# Tokens are taken in blocks of the least of these sizes that holds them all, or of the last.
ROWS = (1, 16, 128)
# More tokens than this repay expanding a weight once, for the vendor's matmul.
MOST_FUSED_ROWS = 16
# A loop step has at most this many cube tasks, or tasks that expand the weight.
CUBE_TASKS = 24
EXPANDING_TASKS = 24
STEPS_IN_FLIGHT = 16
# A cube core holds this much of each operand at once, and a task goes through this many such tiles.
OPERAND_BYTES = 64 << 10
MOST_DEPTHS = 64
# One tile of the result, in fp32.
RESULT_TILE = 16_384


def _even_step(total: int, most: int, unit: int) -> int:
    """A multiple of ``unit`` near ``most``, after which the last step is not much shorter."""
    steps = -(-total // most)
    return -(-total // (steps * unit)) * unit


def _steps(total: int, step: int) -> Iterator[tuple[pypto.SymInt, int]]:
    """Loops over a static axis, and gives each step's start and length."""
    whole = total - total % step
    for start, stop, count in ((0, whole, step), (whole, total, total - whole)):
        if start < stop:
            for first in pypto.loop(start, stop, count):
                yield first, count


@dataclass(frozen=True)
class Product:
    """How tokens meet one weight."""

    form: Format
    quantize_input: bool
    rows: int
    itemsize: int  # Of what the cube cores multiply.

    @property
    def block(self) -> int:
        """The features of one cube task."""
        features = power_of_two_within(WEIGHT_BYTES // (self.form.size * self.itemsize))
        return min(max(features, 32), 512)

    @property
    def step(self) -> int:
        """The features of one loop step. Each step prepares the tokens again, which costs less
        than waiting for another step's: the scheduler pays for every pair of dependent tasks."""
        cubes, expanders = CUBE_TASKS * self.block, EXPANDING_TASKS * self.form.task_rows
        most = cubes if self.quantize_input else expanders
        return _even_step(self.form.features, most, self.block)

    @property
    def step_bytes(self) -> int:
        """Twice what the tasks of one step pass to each other: PyPTO reserves up to that."""
        form, step = self.form, min(self.step, self.form.features)
        # Groups that are not aligned are regrouped through memory, twice, in fp32.
        regrouped = 8 if form.groups > 1 and form.group % COLUMN_UNIT else 0
        expanded = 0 if self.quantize_input else step * form.size * (self.itemsize + regrouped)
        return 2 * (expanded + self.rows * (form.size * self.itemsize + step * 4))

    def _set_tiles(self) -> None:
        at_once = min(self.block, 256)
        # A long row is cut into deeper tiles, to keep a task's operations few.
        least = 2 * power_of_two_within((self.form.size * self.itemsize - 1) // MOST_DEPTHS)
        depth_bytes = max(min(DEPTH_BYTES, OPERAND_BYTES // at_once), least)
        depth = depth_bytes // self.itemsize
        loaded = depth * (LOAD_BYTES // ((aligned(self.rows, 1) + self.block) * depth_bytes))
        pypto.set_cube_tile_shapes([self.rows] * 2, [depth, loaded], [at_once, self.block])
        columns = min(max(RESULT_TILE // self.rows // self.block, 1) * self.block, self.step)
        rows = min(power_of_two_within(RESULT_TILE // columns), self.rows)
        pypto.set_vec_tile_shapes(rows, columns)

    def of(
        self,
        tokens: pypto.Tensor,
        weight: Weight,
        first: pypto.SymInt,
        count: int,
        dtype: pypto.DataType,
    ) -> pypto.Tensor:
        """``count`` features of a block of tokens, in ``dtype``: fp32 or the tokens' own."""
        if self.quantize_input:
            levels, steps = quantize_tokens(tokens)
            self._set_tiles()
            sums = pypto.matmul(levels, weight.rows(first, count), pypto.DT_INT32, b_trans=True)
            return cast_to(pypto.cast(sums, FP32) * steps * weight.scales(first, count), dtype)
        left = in_plane_order(tokens, self.form.planes)
        right = pypto.tensor([count, self.form.size], tokens.dtype)
        weight.expand(first, count, right)
        self._set_tiles()
        return pypto.matmul(left, right, dtype, b_trans=True)


@functools.cache
def _kernel(dtype: pypto.DataType, product: Product, has_bias: bool) -> Kernel:
    form = product.form

    @pypto.frontend.jit(
        **jit_options(min(steps_within_workspace(product.step_bytes), STEPS_IN_FLIGHT))
    )
    def quantized_linear_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, form.size], dtype),
        words: pypto.Tensor([form.features, form.width], form.dtype),
        scale: pypto.Tensor([1, form.features * form.groups], form.scale_dtype),
        zero_point: pypto.Tensor(form.zero_point_shape, form.dtype),
        bias: pypto.Tensor([1, form.features if has_bias else 1], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, form.features], dtype),
    ):
        # Left alone, PyPTO may merge the cube tasks of a step, as they read the same tokens.
        pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
        weight = Weight(form, words, scale, zero_point)
        for row in pypto.loop(0, x.shape[0], product.rows):
            for first, count in _steps(form.features, product.step):
                tokens = load_rows(x, row, product.rows)
                result = product.of(tokens, weight, first, count, FP32 if has_bias else dtype)
                if has_bias:
                    shift = pypto.view(bias, [1, count], [0, first])
                    result = cast_to(result + cast_to(shift, FP32), dtype)
                pypto.assemble(result, [row, first], out)

    return quantized_linear_kernel


@functools.cache
def _expand_kernel(dtype: pypto.DataType, form: Format) -> Kernel:
    step = _even_step(form.features, EXPANDING_TASKS * form.task_rows, max(form.task_rows, 8))

    @pypto.frontend.jit(**jit_options(STEPS_IN_FLIGHT))
    def expand_kernel(
        words: pypto.Tensor([form.features, form.width], form.dtype),
        scale: pypto.Tensor([1, form.features * form.groups], form.scale_dtype),
        zero_point: pypto.Tensor(form.zero_point_shape, form.dtype),
        out: pypto.Tensor([form.features, form.size], dtype),
    ):
        for first, count in _steps(form.features, step):
            Weight(form, words, scale, zero_point).expand(first, count, out, first)

    return expand_kernel


def _expanded(form: Format, operands: tuple[torch.Tensor, ...], like: torch.Tensor) -> torch.Tensor:
    """The whole weight in the order of planes, for as long as one product takes."""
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
    dtype, form = pto_dtype(x.dtype), Format.of(weight, scale, zero_point, bits)
    operands = form.operands(weight, scale, zero_point)
    if x.numel() > MOST_FUSED_ROWS * form.size and not quantize_input:
        return F.linear(_transposed(x, form.width, form.planes), _expanded(form, operands, x), bias)
    tokens = as_rows(x)
    out = x.new_empty(len(tokens), form.features)
    check_size(out)
    rows = next((rows for rows in ROWS if rows >= len(tokens)), ROWS[-1])
    product = Product(form, quantize_input, rows, 1 if quantize_input else x.itemsize)
    shift = tokens[:1, :1] if bias is None else as_rows(bias)
    launch(_kernel(dtype, product, bias is not None), tokens, *operands, shift, out)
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
