"""What the forward and backward kernels of `moe_experts` share.

A *pair* is a token and one of its chosen experts. Sorted by expert, pairs make the rows of each
expert's products.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels import _gating
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    cast_to,
    check_matmul_row,
    check_size,
    part_of,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.npu.limits import TASK_OPERATIONS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.moe_experts import LARGEST_NPU_INNER

# The pairs in a step of one expert, and the tokens in a step that adds up pairs.
ROWS = 128
SUM_ROWS = 32
# A cube task's columns, the bytes of each row that it multiplies at once, and the most of both
# operands that it loads at once.
COLUMNS = 256
DEPTH_BYTES = 256
LOAD_BYTES = 384 << 10
# fp32 elements in a vector tile.
TILE_ELEMENTS = 8192

MAX_TOP_K = 32
# A cube core loads at least this many rows, so a token's operands in the workspace have as many.
CUBE_ROWS = 16

# A cube core's buffer for one operand. Each tile of the depth takes up to four operations.
_OPERAND_BYTES = 64 << 10
_MOST_DEPTH_TILES = TASK_OPERATIONS // 4


class Sorted(NamedTuple):
    """The pairs in their experts' order."""

    order: torch.Tensor  # [pairs]: each one's place among a token-major list.
    tokens: torch.Tensor  # [pairs]: each one's token.
    starts: torch.Tensor  # [experts + 1]: where each expert's pairs begin.
    places: torch.Tensor  # [top_k * tokens]: where each pair went, slot-major.
    weights: torch.Tensor  # [pairs], token-major, in fp32. NaN for an expert that does not exist.


def sort_pairs(experts: torch.Tensor, weights: torch.Tensor, count: int) -> Sorted:
    """Sorts on the device, without waiting for it. Keys are fp32, which vector cores can sort."""
    flat, top_k = experts.flatten(), experts.shape[-1]
    inside = flat.clamp(0, count - 1)
    keys, order = inside.float().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(count + 1.0, device=keys.device), out_int32=True)
    numbers = torch.arange(len(flat), dtype=torch.int32, device=keys.device)
    places = torch.empty_like(numbers).scatter_(0, order, numbers)
    return Sorted(
        order=order,
        tokens=(order // top_k).int(),
        starts=starts,
        places=places.view(-1, top_k).t().flatten().contiguous(),
        weights=weights.flatten().float().where(inside == flat, math.nan),
    )


@dataclass(frozen=True)
class MoeLayer:
    """What is compiled in."""

    dtype: pypto.DataType
    count: int
    hidden: int
    inner: int
    top_k: int
    limit: float | None
    activation: str

    @classmethod
    def of(
        cls,
        experts: torch.Tensor,
        gate_up: torch.Tensor,
        down: torch.Tensor,
        limit: float | None,
        activation: str,
        *more: object,
    ) -> "MoeLayer":
        if activation == "swiglu_oai" or any(x is True or torch.is_tensor(x) for x in more):
            raise Unsupported("the kernel takes only plain experts of one rank, with no biases")
        count, hidden, inner = down.shape
        top_k = experts.shape[-1]
        check_size(gate_up)
        check_matmul_row(hidden)
        if not 0 < inner <= LARGEST_NPU_INNER:
            raise Unsupported(f"the kernel takes inner sizes to {LARGEST_NPU_INNER}, not {inner}")
        if (hidden, inner) != (aligned(hidden), aligned(inner)):
            raise Unsupported(f"the kernel takes sizes that 16 divides, not {hidden} and {inner}")
        if top_k > MAX_TOP_K:
            raise Unsupported(f"the kernel takes at most {MAX_TOP_K} experts a token, not {top_k}")
        if not 0 < experts.numel() * max(hidden, 2 * inner) <= MAX_ELEMENTS:
            raise Unsupported(f"the chosen experts must give 1 to {MAX_ELEMENTS} values")
        return cls(pto_dtype(down.dtype), count, hidden, inner, top_k, limit, activation)

    @property
    def tokens_in_flight(self) -> int:
        """For loop steps that each take one token through its experts."""
        row = self.hidden + self.top_k * (self.hidden + 3 * self.inner)
        return steps_within_workspace(4 * CUBE_ROWS * row)

    def gate_and_up(
        self, x: pypto.Tensor, gate_up: pypto.Tensor, expert: pypto.SymInt
    ) -> list[pypto.Tensor]:
        halves = (self.half(gate_up, expert, which) for which in range(2))
        return [tiled_matmul(x, half, FP32, b_trans=True) for half in halves]

    def half(self, gate_up: pypto.Tensor, expert: pypto.SymInt, which: int) -> pypto.Tensor:
        return pypto.view(
            gate_up, [self.inner, self.hidden], [(2 * expert + which) * self.inner, 0]
        )

    def down(self, down: pypto.Tensor, expert: pypto.SymInt) -> pypto.Tensor:
        return pypto.view(down, [self.hidden, self.inner], [expert * self.hidden, 0])

    def gated(self, gate: pypto.Tensor, up: pypto.Tensor) -> pypto.Tensor:
        if self.limit is not None:
            gate, up = _gating.clamped(gate, up, self.limit)
        return _gating.gated(gate, up, self.activation)

    def mlp(
        self,
        x: pypto.Tensor,
        gate_up: pypto.Tensor,
        down: pypto.Tensor,
        expert: pypto.SymInt,
        dtype: pypto.DataType,
    ) -> pypto.Tensor:
        gate, up = self.gate_and_up(x, gate_up, expert)
        tile_for(gate.shape)
        hidden = cast_to(self.gated(gate, up), self.dtype)
        return tiled_matmul(hidden, self.down(down, expert), dtype, b_trans=True)


def weighted_sum(results: list[pypto.Tensor], shares: pypto.Tensor) -> pypto.Tensor:
    """The first row of each of a token's results, times its entry in a row of ``shares``."""
    rows = [part_of(result, 0, 0, 1) for result in results]
    tile_for(rows[0].shape)
    terms = (row * part_of(shares, 1, slot, 1) for slot, row in enumerate(rows))
    return functools.reduce(pypto.add, terms)


def tile_for(shape: list[int], arrays: int = 1) -> None:
    """Sets the vector tile. It is ``arrays`` times smaller, if many values stay on chip."""
    columns = min(shape[1], 512)
    rows = TILE_ELEMENTS // arrays // columns // 8 * 8
    pypto.set_vec_tile_shapes(min(shape[0], rows, 128), columns)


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
    tile_for([rows, source.shape[1]])
    # Given a tensor with a dynamic axis, PyPTO generates code that reads from a wrong address.
    # So it is given a view of the greatest static height, with the real rows valid.
    whole = view_rows(source, 0, source.shape[0], MAX_ELEMENTS // source.shape[1])
    return pypto.index_select(whole, 0, pypto.view(index, [rows], [start], valid_shape=[valid]))


def add_up_pairs(
    layer: MoeLayer,
    pairs: pypto.Tensor,
    places: pypto.Tensor,
    weights: pypto.Tensor | None,
    token: pypto.SymInt,
    out: pypto.Tensor,
) -> None:
    """Writes a step's tokens: each is the sum of its pairs' rows, times their weights if given."""
    tokens = out.shape[0]
    valid, total = (tokens - token).min(SUM_ROWS), None
    for slot in range(layer.top_k):
        term = cast_to(gather_rows(pairs, places, slot * tokens + token, valid, SUM_ROWS), FP32)
        if weights is not None:
            term = term * view_rows(weights, token, valid, SUM_ROWS, slice(slot, slot + 1))
        total = term if total is None else total + term
    pypto.assemble(cast_to(total, layer.dtype), [token, 0], out)
