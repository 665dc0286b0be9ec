"""A few rows times a transposed weight on the NPU's cube cores."""

import functools
import operator

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    MOST_STEPS_IN_FLIGHT,
    aligned,
    as_rows,
    cast_to,
    check_matmul_row,
    check_size,
    jit_options,
    keep_cube_tasks_apart,
    pto_dtype,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# A task multiplies ROWS rows of x by about WEIGHT_BYTES of the weight, in 32 to 128 rows.
ROWS = 32
WEIGHT_BYTES = 256 << 10
# The bytes of each row that a cube core multiplies at once.
DEPTH_BYTES = 512
# The most of both operands that it loads at once, since each load has a fixed cost.
LOAD_BYTES = 480 << 10
# The most bytes of a row in one task. Each DEPTH_BYTES of them are three operations.
TASK_ROW_BYTES = 64 * DEPTH_BYTES
# The scheduler pays for each loop step, so a large weight, such as a vocabulary's, goes in long
# steps of LONG_STEP_TASKS tasks, if it fills MIN_LONG_STEPS of them. Smaller weights and the
# features left over go one task to a step, which starts sooner.
LONG_STEP_TASKS = 8
MIN_LONG_STEPS = 16

MAX_ROWS = 256


def _block(
    inputs: list[pypto.Tensor],
    out: pypto.Tensor,
    row: pypto.SymbolicScalar,
    feature: pypto.SymbolicScalar,
    count: int,
) -> None:
    """ROWS rows and ``count`` features of the result. The bias, if any, is the third input."""
    x, weight, *bias = inputs
    size, part = x.shape[1], TASK_ROW_BYTES // pypto.bytes_of(x.dtype)
    rows, features = (x.shape[0] - row).min(ROWS), (weight.shape[0] - feature).min(count)
    # The cube's own bias input is not documented for bf16.
    dtype = FP32 if bias or size > part else x.dtype
    terms = []
    for first in range(0, size, part):
        depth = min(part, size - first)
        left = pypto.view(x, [ROWS, aligned(depth)], [row, first], valid_shape=[rows, depth])
        right = pypto.view(
            weight, [count, aligned(depth)], [feature, first], valid_shape=[features, depth]
        )
        terms.append(pypto.matmul(left, right, dtype, b_trans=True))
    if bias:
        shift = pypto.view(bias[0], [1, count], [0, feature], valid_shape=[1, features])
        terms.append(cast_to(shift, FP32))
    pypto.assemble(cast_to(functools.reduce(operator.add, terms), out.dtype), [row, feature], out)


@functools.cache
def _kernel(torch_dtype: torch.dtype, size: int, has_bias: bool) -> Kernel:
    dtype = pto_dtype(torch_dtype)
    step = min(max(aligned(WEIGHT_BYTES // (size * torch_dtype.itemsize)), 32), 128)
    depth = DEPTH_BYTES // torch_dtype.itemsize
    loaded = depth * (LOAD_BYTES // ((ROWS + step) * DEPTH_BYTES))
    long = step * LONG_STEP_TASKS

    @pypto.frontend.jit(**jit_options(MOST_STEPS_IN_FLIGHT))
    def linear_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        weight: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        bias: pypto.Tensor([1, pypto.DYNAMIC], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], dtype),
    ):
        pypto.set_cube_tile_shapes([ROWS, ROWS], [depth, loaded], [step, step])
        pypto.set_vec_tile_shapes(ROWS, step)
        keep_cube_tasks_apart()
        inputs = [x, weight, bias] if has_bias else [x, weight]
        features = weight.shape[0]
        grouped = features // long * long * (features // (long * MIN_LONG_STEPS)).min(1)
        for row in pypto.loop(0, x.shape[0], ROWS):
            for feature in pypto.loop(0, grouped, long):
                _block(inputs, out, row, feature, long)
            for feature in pypto.loop(grouped, features, step):
                _block(inputs, out, row, feature, step)

    return linear_kernel


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    features, size = weight.shape
    check_matmul_row(size)
    if x.numel() > MAX_ROWS * size:
        raise Unsupported(f"the kernel is for decoding, up to {MAX_ROWS} rows")
    kernel = _kernel(x.dtype, size, bias is not None)
    check_size(weight)
    rows = as_rows(x)
    out = x.new_empty(rows.shape[0], features)
    check_size(out)
    unused = rows[:1]
    launch(kernel, rows, weight.contiguous(), unused if bias is None else as_rows(bias), out)
    return out.view(*x.shape[:-1], features)
