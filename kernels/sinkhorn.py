"""Sinkhorn normalisation and its backward on the NPU.

A 4 x 4 matrix would leave a vector unit nearly idle, so each block of matrices is transposed on
chip to ``[n, n, tokens]``. Every operation then runs along the tokens.
"""

import functools

import pypto
import torch

from pypto_ops.kernels._common import (
    aligned,
    as_rows,
    from_columns,
    fuse_into_one_task,
    jit_options,
    load_rows,
    pto_dtype,
    to_columns,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# Matrix entries in one block. The backward keeps every round's result, so its blocks are smaller.
BLOCK_ELEMENTS = 2816
BACKWARD_BLOCK_ELEMENTS = 2816
COMBINE_AXIS = True

# A block of the fewest matrices, 8, and its temporaries must fit on chip.
MAX_SIZE = 32
# The rounds are unrolled, and compile time grows faster than their number.
MAX_ITERS = 64

# The axis that a sum over a row, or over a column, runs along.
_ROW, _COLUMN = 1, 0


def _block_tokens(size: int, elements: int) -> int:
    return min(aligned(max(elements // size**2, 1), itemsize=4), 256)


def check_rounds(num_iters: int) -> None:
    if num_iters > MAX_ITERS:
        raise Unsupported(f"the kernel unrolls at most {MAX_ITERS} rounds")


def _as_matrices(x: torch.Tensor, num_iters: int) -> torch.Tensor:
    if x.shape[-1] > MAX_SIZE:
        raise Unsupported(f"matrices over {MAX_SIZE} x {MAX_SIZE} do not fit a tile")
    check_rounds(num_iters)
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


def _rounds(
    weights: pypto.Tensor, num_iters: int, eps: float
) -> list[tuple[int, pypto.Tensor, pypto.Tensor]]:
    """The axis, divisor and result of each normalisation in turn."""
    matrix = weights + eps
    rounds = []
    for axis in [_COLUMN] + [_ROW, _COLUMN] * (num_iters - 1):
        divisor = pypto.sum(matrix, axis, keepdim=True) + eps
        matrix = matrix / divisor
        rounds.append((axis, divisor, matrix))
    return rounds


def normalise(logits: pypto.Tensor, num_iters: int, eps: float) -> pypto.Tensor:
    """Sinkhorn of fp32 ``[n, n, tokens]``."""
    _, _, matrix = _rounds(_softmax(logits), num_iters, eps)[-1]
    return matrix


def normalise_backward(
    grad: pypto.Tensor, logits: pypto.Tensor, num_iters: int, eps: float
) -> pypto.Tensor:
    """The gradient of `normalise` with respect to ``logits``."""
    weights = _softmax(logits)
    for axis, divisor, matrix in reversed(_rounds(weights, num_iters, eps)):
        grad = (grad - pypto.sum(grad * matrix, axis, keepdim=True)) / divisor
    return weights * (grad - pypto.sum(grad * weights, _ROW, keepdim=True))


@functools.cache
def _forward_kernel(dtype: pypto.DataType, size: int, num_iters: int, eps: float) -> Kernel:
    tokens = _block_tokens(size, BLOCK_ELEMENTS)

    @pypto.frontend.jit(**jit_options())
    def sinkhorn_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS and size > 1)
        for start in pypto.loop(0, x.shape[0], tokens):
            fuse_into_one_task()
            logits = to_tokens_last(load_rows(x, start, tokens), size)
            matrix = normalise(logits, num_iters, eps)
            pypto.assemble(to_tokens_first(matrix, dtype), [start, 0], out)

    return sinkhorn_kernel


@functools.cache
def _backward_kernel(dtype: pypto.DataType, size: int, num_iters: int, eps: float) -> Kernel:
    tokens = _block_tokens(size, BACKWARD_BLOCK_ELEMENTS)

    @pypto.frontend.jit(**jit_options())
    def sinkhorn_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
        x: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, size * size], dtype),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS and size > 1)
        for start in pypto.loop(0, x.shape[0], tokens):
            fuse_into_one_task()
            grad_block = to_tokens_last(load_rows(grad, start, tokens), size)
            logits = to_tokens_last(load_rows(x, start, tokens), size)
            grad_logits = normalise_backward(grad_block, logits, num_iters, eps)
            pypto.assemble(to_tokens_first(grad_logits, dtype), [start, 0], out)

    return sinkhorn_backward_kernel


def sinkhorn(x: torch.Tensor, num_iters: int, eps: float) -> torch.Tensor:
    dtype = pto_dtype(x.dtype)
    rows = _as_matrices(x, num_iters)
    out = torch.empty_like(rows)
    kernel = _forward_kernel(dtype, x.shape[-1], num_iters, eps)
    launch(kernel, rows, out)
    return out.view(x.shape)


def sinkhorn_backward(
    grad: torch.Tensor, x: torch.Tensor, num_iters: int, eps: float
) -> torch.Tensor:
    dtype = pto_dtype(x.dtype)
    rows = _as_matrices(x, num_iters)
    out = torch.empty_like(rows)
    kernel = _backward_kernel(dtype, x.shape[-1], num_iters, eps)
    launch(kernel, _as_matrices(grad, num_iters), rows, out)
    return out.view(x.shape)
