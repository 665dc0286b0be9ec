"""A few rows times a transposed weight on the NPU's cube cores.

A cube core loads whole tiles, whatever is valid. So x is first copied to a tensor with spare
storage after it, and the weight is walked from its end, which leaves the ragged tile at its start.
Only a weight that is smaller than a tile, or a last row that ends inside a block, has to be
`staged`.
"""

import functools
import operator
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_matmul_row,
    check_size,
    empty_with_slack,
    excess,
    jit_options,
    keep_cube_tasks_apart,
    load_rows,
    no_combine_axis,
    pto_dtype,
    staged,
    steps_within_workspace,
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
# The rows of x that one step copies, and the features of a step that is `staged`.
COPIED_ROWS = 8
TAIL = 16

MAX_ROWS = 256


def _parts(
    matrix: pypto.Tensor, first: pypto.SymInt, count: int, valid: pypto.SymInt
) -> list[pypto.Tensor]:
    """``count`` rows from ``first``, cut into the columns that one task multiplies."""
    size, part = matrix.shape[1], TASK_ROW_BYTES // pypto.bytes_of(matrix.dtype)
    depths = {column: min(part, size - column) for column in range(0, size, part)}
    return [
        pypto.view(matrix, [count, aligned(depth)], [first, column], valid_shape=[valid, depth])
        for column, depth in depths.items()
    ]


@dataclass(frozen=True)
class _Rows:
    """ROWS rows of the result, from ``row`` on. A cube tile has ``step`` features."""

    x: pypto.Tensor
    weight: pypto.Tensor
    bias: pypto.Tensor | None
    out: pypto.Tensor
    row: pypto.SymbolicScalar
    step: int

    def write(
        self, start: pypto.SymInt, end: pypto.SymbolicScalar, count: int, in_place: bool = True
    ) -> None:
        """The last ``count`` features from ``start`` to ``end``, or as many as there are."""
        valid = (end - start).min(count)
        first = end - valid
        left = _parts(self.x, self.row, ROWS, (self.x.shape[0] - self.row).min(ROWS))
        right = _parts(self.weight, first, count, valid)
        if not in_place:
            right = [staged(part) for part in right]
        pypto.set_vec_tile_shapes(ROWS, self.step)
        # The cube's own bias input is not documented for bf16.
        dtype = self.out.dtype if self.bias is None and len(left) == 1 else FP32
        terms = [pypto.matmul(a, b, dtype, b_trans=True) for a, b in zip(left, right, strict=True)]
        if self.bias is not None:
            shift = pypto.view(self.bias, [1, count], [0, first], valid_shape=[1, valid])
            terms.append(cast_to(shift, FP32))
        total = cast_to(functools.reduce(operator.add, terms), self.out.dtype)
        pypto.assemble(total, [self.row, first], self.out)


@functools.cache
def _kernel(torch_dtype: torch.dtype, size: int, has_bias: bool) -> Kernel:
    dtype = pto_dtype(torch_dtype)
    step = min(max(aligned(WEIGHT_BYTES // (size * torch_dtype.itemsize)), 32), 128)
    depth = DEPTH_BYTES // torch_dtype.itemsize
    loaded = depth * (LOAD_BYTES // ((ROWS + step) * DEPTH_BYTES))
    long = step * LONG_STEP_TASKS
    # The load of a row that ends inside a block of 16 runs into this many further rows.
    overrun = (aligned(size) - 1) // size
    in_flight = steps_within_workspace(2 * TAIL * aligned(size) * torch_dtype.itemsize)

    @pypto.frontend.jit(**jit_options(in_flight))
    def linear_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        weight: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        bias: pypto.Tensor([1, pypto.DYNAMIC], dtype),
        copy: pypto.Tensor([pypto.DYNAMIC, size], dtype),
        out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], dtype),
    ):
        no_combine_axis()
        pypto.set_cube_tile_shapes([ROWS, ROWS], [depth, loaded], [step, step])
        keep_cube_tasks_apart()
        for row in pypto.loop(0, x.shape[0], COPIED_ROWS):
            pypto.assemble(staged(load_rows(x, row, COPIED_ROWS)), [row, 0], copy)
        features = weight.shape[0]
        in_place = excess(features, overrun) * (features // (step + overrun)).min(1)
        grouped = in_place // long * long * (in_place // (long * MIN_LONG_STEPS)).min(1)
        for row in pypto.loop(0, x.shape[0], ROWS, submit_before_loop=True):
            rows = _Rows(copy, weight, bias if has_bias else None, out, row, step)
            for done in pypto.loop(0, grouped, long):
                rows.write(0, in_place - done, long)
            for done in pypto.loop(grouped, in_place, step):
                rows.write(0, in_place - done, step)
            for done in pypto.loop(0, features - in_place, TAIL):
                rows.write(in_place, features - done, TAIL, in_place=False)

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
    shift = rows[:1] if bias is None else as_rows(bias)
    copy = empty_with_slack(rows, rows.shape, ROWS * aligned(size))
    launch(kernel, rows, weight.contiguous(), shift, copy, out)
    return out.view(*x.shape[:-1], features)
