"""The gated delta rule on a single token, which needs only the vector cores."""

import functools

import pypto

from pypto_ops.kernels.linear_attention._delta_heads import (
    TILE_ROWS,
    DeltaHeads,
    as_column,
    column_sums,
)
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    cast_to,
    fuse_into_one_task,
    jit_options,
    largest_divisor,
)
from pypto_ops.npu.launch import Kernel
from pypto_ops.ops.linear_attention.gated_delta_rule import L2NORM_EPS

# Elements of the state in a tile, and in a task.
STEP_TILE_ELEMENTS = 8192
STEP_TASK_ELEMENTS = 16384
COMBINE_AXIS = True


def load_head(
    x: pypto.Tensor, rows: int, size: int, row: pypto.SymInt, head: pypto.SymInt
) -> pypto.Tensor:
    return cast_to(pypto.view(x, [rows, size], [row, head * size]), FP32)


def _length(x: pypto.Tensor) -> pypto.Tensor:
    length = pypto.sqrt(pypto.sum(x * x, 1, keepdim=True) + L2NORM_EPS)
    # Under `combine_axis`, a single row's result may overwrite the broadcast that it reads.
    return pypto.expand_clone(length, x.shape) if x.shape[0] == 1 else length


def directions(q: pypto.Tensor, k: pypto.Tensor, heads: DeltaHeads) -> tuple[pypto.Tensor, ...]:
    if heads.l2norm:
        q, k = q / _length(q), k / _length(k)
    return q * heads.query_scale, k


def _recall(state: pypto.Tensor, column: pypto.Tensor) -> pypto.Tensor:
    """``column.T @ state``."""
    return column_sums(state * column)


def advance(
    q: pypto.Tensor,
    k: pypto.Tensor,
    v: pypto.Tensor,
    g: pypto.Tensor,
    beta: pypto.Tensor,
    state: pypto.Tensor,
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The result and the next state, from a row of each of the others."""
    key_size, columns = state.shape
    q, k = as_column(q), as_column(k)
    pypto.set_vec_tile_shapes(TILE_ROWS, aligned(STEP_TILE_ELEMENTS // key_size))
    # Hardware broadcasts along one axis at a time.
    state = state * pypto.exp(pypto.expand_clone(g, [1, columns]))
    update = (v - _recall(state, k)) * pypto.expand_clone(beta, [1, columns])
    state = state + pypto.expand_clone(update, [key_size, columns]) * k
    return _recall(state, q), state


@functools.cache
def step_kernel(dtype: pypto.DataType, heads: DeltaHeads) -> Kernel:
    key_size, value_size = heads.key_size, heads.value_size
    group, unit = heads.group, aligned(1)
    # The columns of a state do not depend on one another.
    columns = unit * largest_divisor(value_size // unit, STEP_TASK_ELEMENTS // (key_size * unit))

    @pypto.frontend.jit(**jit_options())
    def gated_delta_rule_step_kernel(
        q: pypto.Tensor([pypto.DYNAMIC, key_size], dtype),
        k: pypto.Tensor([pypto.DYNAMIC, key_size], dtype),
        v: pypto.Tensor([pypto.DYNAMIC, value_size], dtype),
        g: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        beta: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        initial: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, value_size], dtype),
        final: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
        for head in pypto.loop(v.shape[0]):
            for column in pypto.loop(0, value_size, columns):
                fuse_into_one_task()
                pypto.set_vec_tile_shapes(1, key_size)
                q_row, k_row = directions(
                    load_head(q, 1, key_size, head // group, 0),
                    load_head(k, 1, key_size, head // group, 0),
                    heads,
                )
                pypto.set_vec_tile_shapes(1, columns)
                result, state = advance(
                    q_row,
                    k_row,
                    cast_to(pypto.view(v, [1, columns], [head, column]), FP32),
                    pypto.view(g, [1, 1], [head, 0]),
                    pypto.view(beta, [1, 1], [head, 0]),
                    pypto.view(initial, [key_size, columns], [head * key_size, column]),
                )
                pypto.assemble(cast_to(result, dtype), [head, column], out)
                pypto.assemble(state, [head * key_size, column], final)

    return gated_delta_rule_step_kernel
