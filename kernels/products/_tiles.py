"""The tiles in which `moe_experts` multiplies, and gathers rows. Other kernels use them too."""

import pypto

from pypto_ops.kernels.shared.common import FP32, aligned, power_of_two_within
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.npu.limits import TASK_OPERATIONS

# A cube task's columns, the bytes of each row that it multiplies at once, and the most of both
# operands that it loads at once.
COLUMNS = 256
DEPTH_BYTES = 256
LOAD_BYTES = 384 << 10
# fp32 elements in a vector tile.
TILE_ELEMENTS = 8192

# A cube core loads at least this many rows, so a token's operands in the workspace have as many.
CUBE_ROWS = 16

# A cube core's buffer for one operand. Each tile of the depth takes up to four operations.
_OPERAND_BYTES = 64 << 10
_MOST_DEPTH_TILES = TASK_OPERATIONS // 4


def tile_for(shape: list[int], arrays: int = 1) -> None:
    """Sets the vector tile. It is ``arrays`` times smaller, if many values stay on chip."""
    columns = min(shape[1], 512)
    rows = TILE_ELEMENTS // arrays // columns // 8 * 8
    pypto.set_vec_tile_shapes(min(shape[0], rows, 128), columns)


def row_tile_for(shape: list[int], elements: int) -> None:
    """Sets a vector tile of about ``elements`` elements: whole rows, or an even part of one.

    Rounding tokens, or putting them in the order of planes, takes whole rows. Its task also takes
    in every tile that computes part of them, with all of that tile's other rows.
    """
    parts = -(-shape[1] // elements)
    columns = aligned(-(-shape[1] // parts), 1)
    pypto.set_vec_tile_shapes(min(power_of_two_within(elements // columns), shape[0]), columns)


def cube_tile(depth: int, itemsize: int) -> tuple[int, int]:
    """How much of the depth `tiled_matmul` multiplies at once, and the most columns of a task."""
    k = min(depth, DEPTH_BYTES // itemsize)
    while depth > k * _MOST_DEPTH_TILES:
        k *= 2
    return k, min(COLUMNS, _OPERAND_BYTES // (k * itemsize) // 16 * 16)


def tiled_matmul(
    left: pypto.Tensor,
    right: pypto.Tensor,
    dtype: pypto.DataType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
) -> pypto.Tensor:
    """``pypto.matmul``, in tiles that fit a cube core and keep its task's operations few."""
    rows, depth = left.shape[::-1] if a_trans else left.shape
    itemsize = 4 if left.dtype == FP32 else 2
    k, columns = cube_tile(depth, itemsize)
    m, n = min(aligned(rows), 128, columns), min(right.shape[0 if b_trans else 1], columns)
    loaded = k * min(-(-depth // k), LOAD_BYTES // ((m + n) * k * itemsize))
    pypto.set_cube_tile_shapes([m, m], [k, loaded], [n, n])
    return pypto.matmul(left, right, dtype, a_trans=a_trans, b_trans=b_trans)


def view_rows(
    tensor: pypto.Tensor,
    start: pypto.SymInt,
    valid: pypto.SymInt,
    rows: int,
    columns: slice = slice(None),
) -> pypto.Tensor:
    """``rows`` rows from ``start``, of which the first ``valid`` count."""
    first, last, _ = columns.indices(tensor.shape[1])
    width = last - first
    return pypto.view(tensor, [rows, width], [start, first], valid_shape=[valid, width])


def gather_rows(
    source: pypto.Tensor, index: pypto.Tensor, start: pypto.SymInt, valid: pypto.SymInt, rows: int
) -> pypto.Tensor:
    """In the vector tile that is set."""
    # Given a tensor with a dynamic axis, PyPTO generates code that reads from a wrong address.
    # So it is given a view of the greatest static height, with the real rows valid.
    whole = view_rows(source, 0, source.shape[0], MAX_ELEMENTS // source.shape[1])
    return pypto.index_select(whole, 0, pypto.view(index, [rows], [start], valid_shape=[valid]))
