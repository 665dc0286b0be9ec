"""What every kernel file needs: dtypes, jit options, limits, tasks and small sub-kernels."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pypto
import torch

from pypto_ops._versions import SIMULATED_PYPTO, pypto_version
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.npu.records import Unsupported

# The last axis of a tile must be a multiple of this.
ALIGNMENT_BYTES = 32
# `pypto.matmul` reads tensors with rows of up to 65,535 elements, and views are padded to 16.
MAX_MATMUL_ROW = 65520

# What a kernel's own estimate of its workspace may come to, which leaves room below 256 MB.
WORKSPACE_BYTES = 192 << 20
MOST_STEPS_IN_FLIGHT = 128

FP32 = pypto.DT_FP32

# One tile of a copy that `staged` makes.
_STAGED_BYTES = 64 << 10
# fp32 tiles of the same size as the 8 x 8 block that a broadcast under `combine_axis` makes.
_LIKE_A_BLOCK = ((1, 64), (2, 32), (4, 16))
_DTYPES = {
    torch.float32: FP32,
    torch.float16: pypto.DT_FP16,
    torch.bfloat16: pypto.DT_BF16,
}


# Host side


def pto_dtype(dtype: torch.dtype) -> pypto.DataType:
    """PyPTO's name for a dtype that its vector ops compute in."""
    if dtype not in _DTYPES:
        raise Unsupported(f"PyPTO's vector ops take float32, float16 and bfloat16, not {dtype}")
    return _DTYPES[dtype]


def dtypes_of(*tensors: torch.Tensor) -> tuple[pypto.DataType, ...]:
    return tuple(pto_dtype(tensor.dtype) for tensor in tensors)


def jit_options(steps_in_flight: int | None = None) -> dict[str, Any]:
    """Keywords for ``pypto.frontend.jit``.

    By default PyPTO keeps workspace for about ten loop steps at once, which can leave cores idle.
    """
    # A kernel that names no run mode silently computes nothing where CANN is not set up.
    options = {"run_mode": pypto.RunMode.NPU}
    if pypto_version() != SIMULATED_PYPTO:
        # Later releases keep workspace for 128 steps by default, and reserve more for each.
        steps_in_flight = 10 if steps_in_flight is None else max(steps_in_flight * 2 // 3, 1)
    if steps_in_flight is not None:
        options["stitch_function_max_num"] = steps_in_flight
    # PyPTO's master branch defaults to a new front end. The kernels are written for the old one.
    if "new_ir" in inspect.signature(pypto.frontend.jit).parameters:
        return {"runtime_options": options, "new_ir": False}
    return {"runtime_options": options}


def steps_within_workspace(step_bytes: int) -> int:
    """The steps that may be in flight, if each passes ``step_bytes`` between its tasks."""
    return min(max(WORKSPACE_BYTES // step_bytes, 1), MOST_STEPS_IN_FLIGHT)


def largest_divisor(number: int, most: int) -> int:
    """The largest divisor of ``number`` up to ``most``, or 1.

    Steps of this size leave no remainder, and so need no second loop body.
    """
    return next(size for size in range(max(most, 1), 0, -1) if number % size == 0)


def power_of_two_within(most: int) -> int:
    """The largest power of two up to ``most``, or 1."""
    return 1 << max(most.bit_length() - 1, 0)


def check_size(*tensors: torch.Tensor) -> None:
    """Refuse what PyPTO's 32-bit indices cannot reach. Call it before allocating or copying."""
    for tensor in tensors:
        if tensor.numel() > MAX_ELEMENTS:
            raise Unsupported(f"PyPTO takes at most {MAX_ELEMENTS} elements, got {tensor.numel()}")


def check_matmul_row(elements: int) -> None:
    if not 0 < elements <= MAX_MATMUL_ROW:
        raise Unsupported(
            f"PyPTO's matmul takes 1 to {MAX_MATMUL_ROW} elements a token, not {elements}"
        )


def scalar_tensor(
    value: float, like: torch.Tensor, dtype: torch.dtype = torch.float32, rank: int = 2
) -> torch.Tensor:
    """``value`` as one element on ``like``'s device. A plain argument would be compiled in."""
    return torch.full((1,) * rank, value, dtype=dtype, device=like.device)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """``[..., width]`` as a contiguous ``[rows, width]``; a view where the strides allow."""
    check_size(tensor)
    return tensor.contiguous().view(-1, tensor.shape[-1])


def empty_with_slack(
    like: torch.Tensor, shape: Sequence[int], slack: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A new tensor with ``slack`` spare elements after it, since a cube load may read past the
    end."""
    count = math.prod(shape)
    return like.new_empty(count + slack, dtype=dtype)[:count].view(*shape)


def aligned(elements: int, itemsize: int = 2) -> int:
    """The least tile width that holds ``elements``. The default suits 16-bit and wider dtypes."""
    unit = ALIGNMENT_BYTES // itemsize
    return -(-elements // unit) * unit


# Inside a kernel


def fuse_into_one_task() -> None:
    """Keep the connected vector operations of this loop step on one core.

    Call it first in the step. Left alone, PyPTO makes a task of each tile and cuts long chains,
    and every task pays for being handed to a core and for reloading its inputs. Tiles are connected
    only through a shared operation: see `shared`.
    """
    pypto.set_pass_options(sg_set_scope=1)


@contextlib.contextmanager
def own_task(stage: int = 1) -> Iterator[None]:
    """As `fuse_into_one_task`, for part of a step. Different stages never share a task."""
    pypto.set_pass_options(sg_set_scope=stage)
    yield
    pypto.set_pass_options(sg_set_scope=-1)


class TaskChain:
    """Cuts one long chain of operations into tasks, from ``stage`` on. Call `add` along the way."""

    # Left for what opens and ends the chain, and for spills.
    _SPARE_OPERATIONS = 70

    def __init__(self, stage: int = 1) -> None:
        self._stage, self._operations = stage, 0
        pypto.set_pass_options(sg_set_scope=stage)

    def add(self, operations: int) -> None:
        """Makes room for the operations that come next."""
        self._operations += operations
        if self._operations > TASK_OPERATIONS - self._SPARE_OPERATIONS:
            self._stage, self._operations = self._stage + 1, operations
            pypto.set_pass_options(sg_set_scope=self._stage)


def barrier() -> Iterator[pypto.SymInt]:
    """A loop of one step, whose tasks begin when all earlier ones have ended."""
    yield from pypto.loop(1, submit_before_loop=True)  # pypto: ignore[single-loop]


def keep_cube_tasks_apart() -> None:
    """Left alone, PyPTO may merge the cube tasks of a step that read the same tokens into one."""
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})


def no_combine_axis() -> None:
    """Call it first in a kernel that does not set the option itself. PyPTO 0.2.1 has it on."""
    pypto.experimental.set_operation_options(combine_axis=False)


def combine_axis(wanted: bool, tile: Sequence[int], *shapes: Sequence[int]) -> None:
    """Broadcast along the last axis on the vector unit, not row by row through the scalar unit.

    It stays off if cutting any of ``shapes`` by ``tile`` gives a matrix that PyPTO gets wrong: a
    column, or one that it mistakes by its size for the broadcast's 8 x 8 block, and overwrites.
    """
    for shape in shapes:
        heights, widths = ({min(shape[i], tile[i]), shape[i] % tile[i]} for i in (-2, -1))
        for height, width in itertools.product(heights, widths):
            padded = {(height, aligned(width, itemsize)) for itemsize in (2, 4)}
            wanted &= width != 1 and padded.isdisjoint(_LIKE_A_BLOCK)
    pypto.experimental.set_operation_options(combine_axis=wanted)


def shared(scalar: pypto.Tensor) -> pypto.Tensor:
    """``scalar``, loaded once for all the tiles of a step, which it thereby connects."""
    return pypto.maximum(scalar, scalar)


def load_rows(tensor: pypto.Tensor, start: pypto.SymbolicScalar, count: int) -> pypto.Tensor:
    """``count`` entries of the dynamic first axis from ``start``, or as many as are left."""
    rows, *rest = tensor.shape
    return pypto.view(
        tensor,
        [count, *rest],
        [start, *[0] * len(rest)],
        valid_shape=[(rows - start).min(count), *rest],
    )


def part_of(block: pypto.Tensor, axis: int, first: int, count: int) -> pypto.Tensor:
    """``count`` entries along an axis, valid as far as ``block`` is."""
    shape, offsets = list(block.shape), [0] * block.dim
    if shape[axis] == count:
        return block
    shape[axis], offsets[axis] = count, first
    return pypto.view(block, shape, offsets)


def trimmed(value: pypto.Tensor, valid: Sequence[pypto.SymInt]) -> pypto.Tensor:
    """A computed fp32 ``value``, with ``valid`` as its valid shape.

    PyPTO's passes drop the `valid_shape` of a view of a computed value. They keep that of `full`,
    and a product has its first operand's, so this multiplies ones by the value. The view is only
    for the interpreter, which wants the same valid shape on both operands.
    """
    ones = pypto.full(value.shape, 1.0, FP32, valid_shape=list(valid))
    shape, origin, valid = value.shape, [0] * value.dim, list(valid)
    alike = pypto.view(value, shape, origin, valid_shape=valid)  # pypto: ignore[computed-view]
    return ones * alike


def excess(value: pypto.SymbolicScalar, limit: pypto.SymInt) -> pypto.SymbolicScalar:
    """``max(value - limit, 0)`` with no negative value on the way: a core's `max` is unsigned."""
    return value.max(limit) - limit


def cast_to(tile: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """``pypto.cast``, unless the dtype is already right: PyPTO does not guarantee such a cast."""
    return tile if tile.dtype == dtype else pypto.cast(tile, dtype)


def on_chip(tile: pypto.Tensor) -> pypto.Tensor:
    """A copy in a buffer of its own, which can be reshaped, shared or stored. It keeps -0."""
    return tile * 1.0


def staged(operand: pypto.Tensor) -> pypto.Tensor:
    """A view for `pypto.matmul` that may end past its tensor, copied to the workspace.

    A cube core loads a tile's whole static shape, rounded up to blocks of 16 by 16 elements, or
    more in int8. A vector core loads only what is valid. This changes the vector tile.
    """
    itemsize = pypto.bytes_of(operand.dtype)
    width = min(aligned(operand.shape[1], itemsize), _STAGED_BYTES // (16 * itemsize))
    pypto.set_vec_tile_shapes(power_of_two_within(_STAGED_BYTES // (width * itemsize)), width)
    return pypto.clone(operand)


def widened(tile: pypto.Tensor) -> pypto.Tensor:
    """``tile`` in fp32. An fp32 tile is copied, since each use of a mere view loads it again."""
    return on_chip(tile) if tile.dtype == FP32 else pypto.cast(tile, FP32)


def to_columns(rows: pypto.Tensor) -> pypto.Tensor:
    """Many short rows, transposed into fp32, so that they lie side by side in the vector lanes."""
    count, size = rows.shape
    pypto.set_vec_tile_shapes(count, aligned(size))
    return pypto.transpose(cast_to(rows, FP32), 0, 1)


def from_columns(columns: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """The inverse of `to_columns`."""
    size, count = columns.shape
    pypto.set_vec_tile_shapes(aligned(size), count)
    rows = pypto.transpose(columns, 0, 1)
    pypto.set_vec_tile_shapes(count, aligned(size))
    return cast_to(rows, dtype)


def ones_like(tile: pypto.Tensor) -> pypto.Tensor:
    return pypto.full(tile.shape, 1.0, FP32, valid_shape=tile.valid_shape)


def sigmoid_divisor(x: pypto.Tensor) -> pypto.Tensor:
    """``1 / sigmoid(x)``. `pypto.sigmoid` fails on a ragged block."""
    return pypto.exp(x * -1.0) + 1.0


def silu(x: pypto.Tensor) -> pypto.Tensor:
    return x / sigmoid_divisor(x)


def tanh(x: pypto.Tensor) -> pypto.Tensor:
    """PyPTO has none. csrc/cpu/shared/cap.h has the same two forms."""
    square = x * x
    near = ((square + 105.0) * square + 945.0) * x / ((square * 15.0 + 420.0) * square + 945.0)
    growth = pypto.exp(pypto.minimum(x, 20.0) * 2.0)
    return pypto.where(pypto.ge(square, 0.5625), (growth - 1.0) / (growth + 1.0), near)
