"""Sinkhorn normalisation and its backward on the NPU.

A 4 x 4 matrix would leave a vector unit nearly idle, so each block of matrices is transposed on
chip to ``[n, n, tokens]``. Every operation then runs along the tokens.
"""

import functools
import itertools

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    MOST_STEPS_IN_FLIGHT,
    TaskChain,
    aligned,
    as_rows,
    from_columns,
    jit_options,
    load_rows,
    pto_dtype,
    to_columns,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# Matrix entries in one block.
BLOCK_ELEMENTS = 2816
BACKWARD_BLOCK_ELEMENTS = 2816
# The normalisations that each task of the backward takes a gradient through. No two are alike:
# PyPTO's partitioner crashes on equal tasks in the middle of a long chain.
RUN_LENGTHS = (13, 12, 11, 10, 9, 8)
COMBINE_AXIS = True

# A block of the fewest matrices, 8, and its temporaries must fit on chip.
MAX_SIZE = 32
# The rounds are unrolled, and compile time grows faster than their number.
MAX_ITERS = 64
MAX_BACKWARD_ITERS = (sum(RUN_LENGTHS) + 1) // 2

# The axis that a sum over a row, or over a column, runs along.
_ROW, _COLUMN = 1, 0
# What a normalisation takes, and what it takes together with its gradient and a spill.
_FORWARD_OPERATIONS, _BACKWARD_OPERATIONS = 4, 13


def block_tokens(size: int, elements: int) -> int:
    return min(aligned(max(elements // size**2, 1), itemsize=4), 256)


def check_unrolled(num_iters: int, most: int = MAX_ITERS) -> None:
    if num_iters > most:
        raise Unsupported(f"the kernel unrolls at most {most} rounds")


def _as_matrices(x: torch.Tensor) -> torch.Tensor:
    if x.shape[-1] > MAX_SIZE:
        raise Unsupported(f"matrices over {MAX_SIZE} x {MAX_SIZE} do not fit a tile")
    return as_rows(x.flatten(-2))


def to_tokens_last(rows: pypto.Tensor, size: int) -> pypto.Tensor:
    """``[tokens, n * n]`` in any dtype to fp32 ``[n, n, tokens]``."""
    tokens, valid_tokens = rows.shape[0], rows.valid_shape[0]
    columns = to_columns(rows)
    return pypto.reshape(columns, [size, size, tokens], valid_shape=[size, size, valid_tokens])


def to_tokens_first(block: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """fp32 ``[n, n, tokens]`` to ``[tokens, n * n]`` in ``dtype``."""
    size, _, tokens = block.shape
    entries = size * size
    columns = pypto.reshape(block, [entries, tokens], valid_shape=[entries, block.valid_shape[2]])
    return from_columns(columns, dtype)


def _softmax(logits: pypto.Tensor) -> pypto.Tensor:
    pypto.set_vec_tile_shapes(*logits.shape)
    weights = pypto.exp(logits - pypto.amax(logits, _ROW, keepdim=True))
    return weights / pypto.sum(weights, _ROW, keepdim=True)


def _axes(num_iters: int) -> list[int]:
    """The axis of each normalisation in turn."""
    return [_COLUMN] + [_ROW, _COLUMN] * (num_iters - 1)


def _divide(matrix: pypto.Tensor, axis: int, eps: float) -> tuple[pypto.Tensor, pypto.Tensor]:
    """One normalisation's result and divisor."""
    divisor = pypto.sum(matrix, axis, keepdim=True) + eps
    return matrix / divisor, divisor


def _advance(matrix: pypto.Tensor, axes: list[int], eps: float, tasks: TaskChain) -> pypto.Tensor:
    for axis in axes:
        tasks.add(_FORWARD_OPERATIONS)
        matrix, _ = _divide(matrix, axis, eps)
    return matrix


def normalise(logits: pypto.Tensor, num_iters: int, eps: float, tasks: TaskChain) -> pypto.Tensor:
    """Sinkhorn of fp32 ``[n, n, tokens]``."""
    return _advance(_softmax(logits) + eps, _axes(num_iters), eps, tasks)


def normalise_backward(
    grad: pypto.Tensor, logits: pypto.Tensor, num_iters: int, eps: float, tasks: TaskChain
) -> pypto.Tensor:
    """The gradient of `normalise` with respect to ``logits``.

    Only the start of each run of normalisations is kept, and the run's own task computes it again.
    """
    weights, axes = _softmax(logits), iter(_axes(num_iters))
    runs = [run for length in RUN_LENGTHS if (run := list(itertools.islice(axes, length)))]
    starts = [weights + eps]
    for run in runs[:-1]:
        starts.append(_advance(starts[-1], run, eps, tasks))
    for run, matrix in zip(reversed(runs), reversed(starts), strict=True):
        tasks.add(len(run) * _BACKWARD_OPERATIONS)
        steps = []
        for axis in run:
            matrix, divisor = _divide(matrix, axis, eps)
            steps.append((axis, matrix, divisor))
        for axis, result, divisor in reversed(steps):
            grad = (grad - pypto.sum(grad * result, axis, keepdim=True)) / divisor
    return weights * (grad - pypto.sum(grad * weights, _ROW, keepdim=True))


@functools.cache
def _forward_kernel(dtype: pypto.DataType, size: int, num_iters: int, eps: float) -> Kernel:
    tokens = block_tokens(size, BLOCK_ELEMENTS)

    @pypto.frontend.jit(**jit_options(MOST_STEPS_IN_FLIGHT))
    def sinkhorn_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS and size > 1)
        for start in pypto.loop(0, x.shape[0], tokens):
            tasks = TaskChain()
            logits = to_tokens_last(load_rows(x, start, tokens), size)
            matrix = normalise(logits, num_iters, eps, tasks)
            pypto.assemble(to_tokens_first(matrix, dtype), [start, 0], out)

    return sinkhorn_kernel


@functools.cache
def _backward_kernel(dtype: pypto.DataType, size: int, num_iters: int, eps: float) -> Kernel:
    tokens = block_tokens(size, BACKWARD_BLOCK_ELEMENTS)

    @pypto.frontend.jit(**jit_options(MOST_STEPS_IN_FLIGHT))
    def sinkhorn_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
        x: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS and size > 1)
        for start in pypto.loop(0, x.shape[0], tokens):
            tasks = TaskChain()
            grad_block = to_tokens_last(load_rows(grad, start, tokens), size)
            logits = to_tokens_last(load_rows(x, start, tokens), size)
            grad_logits = normalise_backward(grad_block, logits, num_iters, eps, tasks)
            pypto.assemble(to_tokens_first(grad_logits, dtype), [start, 0], out)

    return sinkhorn_backward_kernel


def sinkhorn(x: torch.Tensor, num_iters: int, eps: float) -> torch.Tensor:
    dtype = pto_dtype(x.dtype)
    check_unrolled(num_iters)
    rows = _as_matrices(x)
    out = torch.empty_like(rows)
    kernel = _forward_kernel(dtype, x.shape[-1], num_iters, eps)
    launch(kernel, rows, out)
    return out.view(x.shape)


def sinkhorn_backward(
    grad: torch.Tensor, x: torch.Tensor, num_iters: int, eps: float
) -> torch.Tensor:
    dtype = pto_dtype(x.dtype)
    check_unrolled(num_iters, MAX_BACKWARD_ITERS)
    rows = _as_matrices(x)
    out = torch.empty_like(rows)
    kernel = _backward_kernel(dtype, x.shape[-1], num_iters, eps)
    launch(kernel, _as_matrices(grad), rows, out)
    return out.view(x.shape)
