"""RMSNorm on the NPU: plain, after a residual add, and gated, with the backward of each."""

import functools
from collections.abc import Callable, Sequence

import pypto
import torch

from pypto_ops.kernels.norms import _rows
from pypto_ops.kernels.norms._rows import Normed, RowBlock, Tiling, rounded
from pypto_ops.kernels.pointwise import _gating
from pypto_ops.kernels.shared.common import (
    FP32,
    as_rows,
    cast_to,
    dtypes_of,
    jit_options,
    sigmoid_divisor,
    silu,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.norms.rms_norm import normed_dtype

TILE_ELEMENTS = 11264
TILES_PER_TASK = 8
# The backward keeps more values alive at once.
BACKWARD_TILE_ELEMENTS = 8192
BACKWARD_TILES_PER_TASK = 4

Tensor = torch.Tensor
# The shape of a row: its width, or its groups and their width.
Row = tuple[int, ...]


def _tiling(*row: int) -> Tiling:
    return Tiling.of(row, TILE_ELEMENTS, TILES_PER_TASK)


def _backward_tiling(*row: int) -> Tiling:
    return Tiling.of(row, BACKWARD_TILE_ELEMENTS, BACKWARD_TILES_PER_TASK)


def _grad_x(
    normed: Normed, grad: pypto.Tensor, block: RowBlock, sums: pypto.Tensor
) -> pypto.Tensor:
    return normed.backward({0: grad}, block, sums)[0]


def _gated_factor(normed: Normed) -> pypto.Tensor:
    """What the gate multiplies. Two different dtypes promote to fp32, which needs no rounding."""
    result = normed.result()
    return rounded(result, normed.dtype) if normed.weight_dtype == normed.dtype else result


def gated_norm(normed: Normed, gate: pypto.Tensor, activation: str = "silu") -> pypto.Tensor:
    factor = _gated_factor(normed)
    return factor * silu(gate) if activation == "silu" else factor / sigmoid_divisor(gate)


def write_norm(
    x: pypto.Tensor, weight: pypto.Tensor, eps: float, style: str | None, out: pypto.Tensor
) -> None:
    """Opens the loops over the rows of x."""

    def write(block: RowBlock) -> None:
        block.store(Normed(block.load(x), x.dtype, weight, eps, style).result(), out)

    for block in _tiling(*x.shape[1:]).blocks(x.shape[0]):
        write(block)


@functools.cache
def _kernel(row: Row, eps: float, style: str | None, *dtypes: pypto.DataType) -> Kernel:
    x_dtype, weight_dtype, out_dtype = dtypes
    _tiling(*row)  # It refuses rows that are too wide.

    @pypto.frontend.jit(**jit_options())
    def rms_norm_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        weight: pypto.Tensor([1, *row], weight_dtype),
        out: pypto.Tensor([pypto.DYNAMIC, *row], out_dtype),
    ):
        write_norm(x, weight, eps, style, out)

    return rms_norm_kernel


@functools.cache
def _backward_kernel(row: Row, eps: float, style: str | None, *dtypes: pypto.DataType) -> Kernel:
    grad_dtype, x_dtype, weight_dtype, *_ = dtypes
    tiling = _backward_tiling(*row)

    @pypto.frontend.jit(**jit_options())
    def rms_norm_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, *row], grad_dtype),
        x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        weight: pypto.Tensor([1, *row], weight_dtype),
        grad_x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        partial_sums: pypto.Tensor([pypto.DYNAMIC, *row], FP32),
    ):
        for block in tiling.blocks(x.shape[0]):
            normed = Normed(block.load(x), x_dtype, weight, eps, style)
            block.store(_grad_x(normed, block.load(grad), block, partial_sums), grad_x)

    return rms_norm_backward_kernel


@functools.cache
def _add_kernel(row: Row, eps: float, style: str | None, *dtypes: pypto.DataType) -> Kernel:
    x_dtype, residual_dtype, weight_dtype, out_dtype, sum_dtype = dtypes
    tiling = _tiling(*row)

    @pypto.frontend.jit(**jit_options())
    def add_rms_norm_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        residual: pypto.Tensor([pypto.DYNAMIC, *row], residual_dtype),
        weight: pypto.Tensor([1, *row], weight_dtype),
        out: pypto.Tensor([pypto.DYNAMIC, *row], out_dtype),
        total: pypto.Tensor([pypto.DYNAMIC, *row], sum_dtype),
    ):
        for block in tiling.blocks(x.shape[0]):
            wide = block.load(x) + block.load(residual)
            narrow = cast_to(wide, sum_dtype)
            block.store(narrow, total)
            block.store(Normed(cast_to(narrow, FP32), sum_dtype, weight, eps, style).result(), out)

    return add_rms_norm_kernel


@functools.cache
def _add_backward_kernel(
    row: Row, eps: float, style: str | None, *dtypes: pypto.DataType
) -> Kernel:
    grad_dtype, sum_dtype, x_dtype, residual_dtype, weight_dtype, *_ = dtypes
    tiling = _backward_tiling(*row)

    @pypto.frontend.jit(**jit_options())
    def add_rms_norm_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, *row], grad_dtype),
        grad_sum: pypto.Tensor([pypto.DYNAMIC, *row], sum_dtype),
        x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        residual: pypto.Tensor([pypto.DYNAMIC, *row], residual_dtype),
        weight: pypto.Tensor([1, *row], weight_dtype),
        grad_x: pypto.Tensor([pypto.DYNAMIC, *row], sum_dtype),
        partial_sums: pypto.Tensor([pypto.DYNAMIC, *row], FP32),
    ):
        for block in tiling.blocks(x.shape[0]):
            wide = block.load(x) + block.load(residual)
            normed = Normed(rounded(wide, sum_dtype), sum_dtype, weight, eps, style)
            through_norm = _grad_x(normed, block.load(grad), block, partial_sums)
            block.store(through_norm + block.load(grad_sum), grad_x)

    return add_rms_norm_backward_kernel


@functools.cache
def _gated_kernel(
    activation: str, row: Row, eps: float, style: str, *dtypes: pypto.DataType
) -> Kernel:
    x_dtype, gate_dtype, weight_dtype, *_ = dtypes
    tiling = _tiling(*row)

    @pypto.frontend.jit(**jit_options())
    def gated_rms_norm_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        gate: pypto.Tensor([pypto.DYNAMIC, *row], gate_dtype),
        weight: pypto.Tensor([1, *row], weight_dtype),
        out: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
    ):
        for block in tiling.blocks(x.shape[0]):
            normed = Normed(block.load(x), x_dtype, weight, eps, style)
            block.store(gated_norm(normed, block.load(gate), activation), out)

    return gated_rms_norm_kernel


@functools.cache
def _gated_backward_kernel(
    activation: str, row: Row, eps: float, style: str, *dtypes: pypto.DataType
) -> Kernel:
    _, x_dtype, gate_dtype, weight_dtype, *_ = dtypes
    gradients = _gating.silu_gradients if activation == "silu" else _gating.sigmoid_gradients
    tiling = _backward_tiling(*row)

    @pypto.frontend.jit(**jit_options())
    def gated_rms_norm_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        gate: pypto.Tensor([pypto.DYNAMIC, *row], gate_dtype),
        weight: pypto.Tensor([1, *row], weight_dtype),
        grad_x: pypto.Tensor([pypto.DYNAMIC, *row], x_dtype),
        grad_gate: pypto.Tensor([pypto.DYNAMIC, *row], gate_dtype),
        partial_sums: pypto.Tensor([pypto.DYNAMIC, *row], FP32),
    ):
        for block in tiling.blocks(x.shape[0]):
            normed = Normed(block.load(x), x_dtype, weight, eps, style)
            for_gate, for_norm = gradients(
                block.load(grad), block.load(gate), _gated_factor(normed)
            )
            block.store(for_gate, grad_gate)
            block.store(_grad_x(normed, for_norm, block, partial_sums), grad_x)

    return gated_rms_norm_backward_kernel


def _row_of(x: Tensor, group_size: int | None) -> Row:
    width = x.shape[-1]
    return (width,) if group_size in (None, width) else (width // group_size, group_size)


def _run(
    factory: Callable[..., Kernel],
    inputs: Sequence[Tensor],
    weight: Tensor | None,
    eps: float,
    style: str,
    result_dtypes: Sequence[torch.dtype],
    *extra_results: Tensor,
    group_size: int | None = None,
) -> list[Tensor]:
    """Launches a kernel whose inputs and results have the first input's shape."""
    shape, row = inputs[0].shape, _row_of(inputs[0], group_size)
    rows = [as_rows(tensor.expand(shape)).view(-1, *row) for tensor in inputs]
    results = [torch.empty_like(rows[0], dtype=dtype) for dtype in result_dtypes]
    # A kernel that has no weight never reads that argument, so any row serves.
    weights = rows[0][:1] if weight is None else as_rows(weight).view(1, *row)
    tensors = *rows, weights, *results
    kernel = factory(row, eps, None if weight is None else style, *dtypes_of(*tensors))
    launch(kernel, *tensors, *extra_results)
    return [result.view(shape) for result in results]


def _run_backward(
    factory: Callable[..., Kernel],
    inputs: Sequence[Tensor],
    weight: Tensor | None,
    eps: float,
    style: str,
    result_dtypes: Sequence[torch.dtype],
    group_size: int | None = None,
) -> tuple[Tensor, ...]:
    """As `_run`, and also returns the weight's gradient."""
    grad = inputs[0]
    row = _row_of(grad, group_size)
    partial_sums = _rows.empty_partial_sums(grad, row, _backward_tiling(*row))
    if grad.numel():
        grads = _run(
            factory, inputs, weight, eps, style, result_dtypes, partial_sums, group_size=group_size
        )
    else:
        grads = [torch.empty_like(grad, dtype=dtype) for dtype in result_dtypes]
    if weight is None:
        return *grads, grads[0].new_empty(0)
    return *grads, partial_sums.sum(0).flatten().to(weight.dtype)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, style: str, group_size: int | None
) -> Tensor:
    dtypes = [normed_dtype(x.dtype, weight, style)]
    return _run(_kernel, [x], weight, eps, style, dtypes, group_size=group_size)[0]


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str, group_size: int | None
) -> tuple[Tensor, ...]:
    return _run_backward(_backward_kernel, [grad, x], weight, eps, style, [x.dtype], group_size)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, style: str
) -> tuple[Tensor, ...]:
    sum_dtype = torch.promote_types(x.dtype, residual.dtype)
    dtypes = normed_dtype(sum_dtype, weight, style), sum_dtype
    return tuple(_run(_add_kernel, [x, residual], weight, eps, style, dtypes))


def add_rms_norm_backward(
    grad: Tensor,
    grad_sum: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    style: str,
) -> tuple[Tensor, ...]:
    inputs = grad, grad_sum, x, residual
    return _run_backward(_add_backward_kernel, inputs, weight, eps, style, [grad_sum.dtype])


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    return _run(
        functools.partial(_gated_kernel, activation),
        [x, gate],
        weight,
        eps,
        "cast_first",
        [x.dtype],
    )[0]


def gated_rms_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, ...]:
    inputs, dtypes = (grad, x, gate), (x.dtype, gate.dtype)
    factory = functools.partial(_gated_backward_kernel, activation)
    return _run_backward(factory, inputs, weight, eps, "cast_first", dtypes)
