"""What the attention kernels share: their products, masks and limits."""

import functools
import math
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.shared.common import FP32, aligned, cast_to, excess, pto_dtype, staged, tanh
from pypto_ops.npu.graphs import Table, once_per_device
from pypto_ops.npu.records import Unsupported

# fp32 elements in a vector tile.
TILE_ELEMENTS = 16384
# The most bytes of an operand that a cube core loads at once, which is more if the other operand
# has few rows.
LOAD_BYTES, LONG_LOAD_BYTES, FEW_ROWS = 128 << 10, 384 << 10, 16

MAX_HEAD_SIZE = 1024
# The largest block of scores that a `Band` masks.
CAUSAL_ROWS, CAUSAL_KEYS = 256, 512

# A finite floor under the top score gives a row that sees nothing weights of 0, not NaN.
FLOOR = pypto.Element(FP32, torch.finfo(torch.float32).min)
# A cube core's buffers for one operand and for the fp32 result.
_OPERAND_BYTES, _RESULT_BYTES = 64 << 10, 128 << 10


def check_head_limits(dtype: torch.dtype, keys: int, size: int, value_size: int) -> None:
    pto_dtype(dtype)
    if 0 in (keys, size, value_size):
        raise Unsupported("PyPTO takes no empty tensors")
    if max(size, value_size) > MAX_HEAD_SIZE:
        raise Unsupported(f"heads of more than {MAX_HEAD_SIZE} elements do not fit a tile")


def check_scale(scale: float) -> None:
    """For a kernel that has the scale compiled in."""
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise Unsupported("PyPTO multiplies by no infinite or NaN scalar")


def mask_type(dtype: torch.dtype) -> pypto.DataType:
    return pypto.DT_BOOL if dtype == torch.bool else pto_dtype(dtype)


def unexpanded(mask: torch.Tensor, keys: int) -> torch.Tensor:
    """A mask with four axes, of which only that of the keys is expanded."""
    mask = mask[(None,) * (4 - mask.dim())][..., :keys]
    for axis in range(3):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    return mask.expand(-1, -1, -1, keys)


@functools.cache
def _triangle(repeats: int) -> Table:
    @once_per_device
    def make(device: torch.device) -> torch.Tensor:
        places = torch.arange(CAUSAL_ROWS, device=device)[:, None] // repeats
        return torch.arange(2 * CAUSAL_KEYS + CAUSAL_ROWS, device=device) <= places + CAUSAL_KEYS

    return make


def causal_triangle(device: torch.device, repeats: int = 1) -> torch.Tensor:
    """Every block's causal mask is a part of this one, if each query has ``repeats`` rows.

    PyPTO's own `tril` is unknown to its cost model, so the kernels could not be tuned with it.
    """
    return _triangle(repeats)(device)


def sink_rows(
    sinks: torch.Tensor | None, query: torch.Tensor, sets: int, repeats: int
) -> torch.Tensor:
    """[sets, repeats, heads of a set] in fp32, so that a block of rows loads them as a column."""
    rows = query.new_empty(sets, repeats, query.shape[1] // sets, dtype=torch.float32)
    return rows if sinks is None else rows.copy_(sinks.reshape(sets, 1, -1))


def capacity_of(cache: torch.Tensor) -> int | None:
    """The rows from one head to the next, if a cache is a slice of a contiguous one."""
    batch, heads, keys, size = cache.shape
    capacity = keys if batch * heads == 1 else cache.stride(1 if heads > 1 else 0) // size
    steps = (heads * capacity * size, capacity * size, size, 1)
    axes = zip(cache.shape, cache.stride(), steps, strict=True)
    return capacity if keys <= capacity and all(n == 1 or a == b for n, a, b in axes) else None


def cache_rows(cache: torch.Tensor) -> torch.Tensor:
    """The keys of all heads as one matrix, which begins with the first key and ends with the last.

    Of a slice of a contiguous cache that is a view, with the unused rows between the heads.
    """
    batch, heads, keys, size = cache.shape
    if (capacity := capacity_of(cache)) is None:
        return cache.contiguous().view(-1, size)
    return cache.as_strided(((batch * heads - 1) * capacity + keys, size), (size, 1))


def first_key(
    rows: pypto.Tensor, head: pypto.SymInt, heads: pypto.SymbolicScalar, keys: pypto.SymInt
) -> pypto.SymInt:
    """Where one of all the batch's key heads begins in `cache_rows`."""
    return head * ((rows.shape[0] - keys) // (heads - 1).max(1))


def exceeds(number: pypto.SymbolicScalar, limit: pypto.SymInt) -> pypto.SymbolicScalar:
    """``number > limit`` as 1 or 0, with no negative intermediate value: see `excess`."""
    return number.min(limit + 1) - number.min(limit)


def window(
    matrix: pypto.Tensor, corner: list[pypto.SymInt], shape: list[int], valid: list[pypto.SymInt]
) -> pypto.Tensor:
    return pypto.view(matrix, shape, corner, valid_shape=valid)


def is_ragged(*sizes: int) -> bool:
    """Whether a tile is wider than a head of one of these sizes."""
    return any(size != aligned(size) for size in sizes)


def holds(matrix: pypto.Tensor, first: pypto.SymInt, rows: int) -> pypto.SymbolicScalar:
    """1 if a matrix has ``rows`` rows from ``first`` on, and otherwise 0."""
    return exceeds(matrix.shape[0] - first, rows - 1)


def operand(heads: pypto.Tensor, size: int, rows_exist: bool) -> pypto.Tensor:
    """An operand for `product`: the view itself if its whole tile is in the tensor, else a copy."""
    return heads if rows_exist and not is_ragged(size) else staged(heads)


def tile_product(rows: int, depth: int, columns: int, dtype: pypto.DataType) -> tuple[int, int]:
    """The largest tiles that a cube core holds, since each load has a fixed cost.

    Returns the depth and the columns of one load of the right operand.
    """
    itemsize = 4 if dtype == FP32 else 2
    m = min(rows, 128)
    # A deep product has few tiles, so they are narrowed for more cores to share them.
    is_deep = rows > FEW_ROWS and depth > MAX_HEAD_SIZE
    n = min(columns, _RESULT_BYTES // (4 * m), 128 if is_deep else 512)
    k = min(depth, _OPERAND_BYTES // (max(m, n) * itemsize) // 16 * 16)
    most = LONG_LOAD_BYTES if rows <= FEW_ROWS or is_deep else LOAD_BYTES
    loaded = k * min(-(-depth // k), most // _OPERAND_BYTES // (1 + is_deep))
    pypto.set_cube_tile_shapes([m, m], [k, loaded], [n, n])
    return loaded, n


def product(
    left: pypto.Tensor,
    right: pypto.Tensor,
    dtype: pypto.DataType,
    transposed: bool = False,
    left_transposed: bool = False,
) -> pypto.Tensor:
    rows, depth = left.shape[::-1] if left_transposed else left.shape
    tile_product(rows, depth, right.shape[0 if transposed else 1], left.dtype)
    return pypto.matmul(left, right, dtype, a_trans=left_transposed, b_trans=transposed)


def tile_elements(softcap: float | None) -> int:
    """A cap's tanh keeps several tiles on chip."""
    return TILE_ELEMENTS if softcap is None else TILE_ELEMENTS // 2


def capped(scores: pypto.Tensor, softcap: float | None) -> pypto.Tensor:
    return scores if softcap is None else tanh(scores / softcap) * softcap


def masked(scores: pypto.Tensor, mask: pypto.Tensor) -> pypto.Tensor:
    if mask.dtype == pypto.DT_BOOL:
        return pypto.where(mask, scores, pypto.Element(FP32, -math.inf))
    return scores + cast_to(mask, FP32)


def _not_after(
    triangle: pypto.Tensor,
    query: pypto.SymInt,
    key: pypto.SymbolicScalar,
    shape: list[int],
    valid: list[pypto.SymInt],
) -> pypto.Tensor:
    """`causal_triangle` for a block whose first query and key are at these positions."""
    column = excess(key + CAUSAL_KEYS, query) - excess(key, query + CAUSAL_ROWS)
    return window(triangle, [0, column], shape, valid)


def hide_future(
    scores: pypto.Tensor,
    triangle: pypto.Tensor,
    query: pypto.SymInt,
    key: pypto.SymbolicScalar,
    valid: list[pypto.SymInt],
) -> pypto.Tensor:
    """Applies `causal_triangle` to a block whose first query and key are at these positions."""
    return masked(scores, _not_after(triangle, query, key, scores.shape, valid))


@dataclass(frozen=True)
class Band:
    """Query i sees the keys up to i + lead - lag, or only the last ``window`` of those.

    The shift is in two parts so that no number is negative: see `excess`.
    """

    triangle: pypto.Tensor
    lead: pypto.SymInt
    lag: pypto.SymInt
    window: pypto.SymbolicScalar | None

    def begin(self, query: pypto.SymInt) -> pypto.SymInt:
        """The first key that a query sees."""
        if self.window is None:
            return 0
        return excess(query + self.lead + 1, self.lag + self.window)

    def reach(self, queries: pypto.SymInt) -> pypto.SymbolicScalar:
        """The end of the keys that the first ``queries`` queries see."""
        return excess(queries + self.lead, self.lag)

    def first_query(self, key: pypto.SymInt) -> pypto.SymbolicScalar:
        """The first query that sees a key."""
        return excess(key + self.lag, self.lead)

    def hide_future(
        self,
        scores: pypto.Tensor,
        query: pypto.SymInt,
        key: pypto.SymInt,
        valid: list[pypto.SymInt],
    ) -> pypto.Tensor:
        return hide_future(scores, self.triangle, query + self.lead, key + self.lag, valid)

    def hide_past(
        self,
        scores: pypto.Tensor,
        query: pypto.SymInt,
        key: pypto.SymInt,
        valid: list[pypto.SymInt],
    ) -> pypto.Tensor:
        """Masks the keys that lie before the window."""
        if self.window is None:
            return scores
        places = query + self.lead, key + self.lag + self.window
        is_past = _not_after(self.triangle, *places, scores.shape, valid)
        return pypto.where(is_past, pypto.Element(FP32, -math.inf), scores)


def shares(parts: pypto.Tensor, total: pypto.Tensor) -> pypto.Tensor:
    """``parts / total``. The top score has weight 1, so only a fully masked row has a total below
    1."""
    return parts / pypto.maximum(total, pypto.Element(FP32, 1.0))
