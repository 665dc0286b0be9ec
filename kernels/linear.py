"""A few rows times a transposed weight on the NPU's cube cores."""

import functools

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_matmul_row,
    check_size,
    jit_options,
    pto_dtype,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# A loop step multiplies ROWS rows of x by about WEIGHT_BYTES of the weight, in 32 to 128 rows.
ROWS = 32
WEIGHT_BYTES = 256 << 10
# The bytes of each row that a cube core multiplies at once.
DEPTH_BYTES = 512
# The most of both operands that it loads at once, since each load has a fixed cost.
LOAD_BYTES = 480 << 10

MAX_ROWS = 256


@functools.cache
def _kernel(torch_dtype: torch.dtype, size: int, has_bias: bool) -> Kernel:
    dtype, padded = pto_dtype(torch_dtype), aligned(size)
    step = min(max(aligned(WEIGHT_BYTES // (size * torch_dtype.itemsize)), 32), 128)
    depth = DEPTH_BYTES // torch_dtype.itemsize
    loaded = depth * (LOAD_BYTES // ((ROWS + step) * DEPTH_BYTES))

    @pypto.frontend.jit(**jit_options())
    def linear_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        weight: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        bias: pypto.Tensor([1, pypto.DYNAMIC], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], dtype),
    ):
        pypto.set_cube_tile_shapes([ROWS, ROWS], [depth, loaded], [step, step])
        pypto.set_vec_tile_shapes(ROWS, step)
        for row in pypto.loop(0, x.shape[0], ROWS):
            for feature in pypto.loop(0, weight.shape[0], step):
                rows = (x.shape[0] - row).min(ROWS)
                features = (weight.shape[0] - feature).min(step)
                left = pypto.view(x, [ROWS, padded], [row, 0], valid_shape=[rows, size])
                right = pypto.view(
                    weight, [step, padded], [feature, 0], valid_shape=[features, size]
                )
                # The cube's own bias input is not documented for bf16.
                if has_bias:
                    shift = pypto.view(bias, [1, step], [0, feature], valid_shape=[1, features])
                    product = pypto.matmul(left, right, FP32, b_trans=True)
                    result = cast_to(product + cast_to(shift, FP32), dtype)
                else:
                    result = pypto.matmul(left, right, dtype, b_trans=True)
                pypto.assemble(result, [row, feature], out)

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
