"""The per-head norms of q and k and their rotary embedding, in one launch on the NPU."""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.norms import _heads, _rows
from pypto_ops.kernels.norms._heads import HeadAxis
from pypto_ops.kernels.norms._rows import Normed, RowBlock, Tiling, rounded
from pypto_ops.kernels.shared.common import FP32, dtypes_of, jit_options, pto_dtype
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.norms.rms_norm import normed_dtype
from pypto_ops.ops.norms.rope import result_dtype

TILE_ELEMENTS = 8192
TILES_PER_TASK = 6
BACKWARD_TILE_ELEMENTS = 8192
BACKWARD_TILES_PER_TASK = 2

Tensor = torch.Tensor


@dataclass(frozen=True)
class Side:
    """What a kernel is compiled for, of the queries or of the keys."""

    heads: int
    width: int
    eps: float
    style: str
    dtype: pypto.DataType
    weight_dtype: pypto.DataType
    normed_dtype: pypto.DataType
    out_dtype: pypto.DataType

    @property
    def shape(self) -> list[int | pypto.StatusType]:
        return [pypto.DYNAMIC, self.heads, self.width]

    @property
    def tiling(self) -> Tiling:
        return Tiling.of((self.heads, self.width), TILE_ELEMENTS, TILES_PER_TASK)

    @property
    def backward_tiling(self) -> Tiling:
        return Tiling.of((self.heads, self.width), BACKWARD_TILE_ELEMENTS, BACKWARD_TILES_PER_TASK)


def _forward_block(
    side: Side, block: RowBlock, inputs: list[pypto.Tensor], out: pypto.Tensor
) -> None:
    x, weight, cos, sin = inputs
    normed = Normed(block.load(x), side.dtype, weight, side.eps, side.style)
    narrow = rounded(normed.result(), side.normed_dtype)
    block.store_pieces(_heads.rotate(narrow, block.load_table(cos), block.load_table(sin)), out)


def _backward_block(
    side: Side, block: RowBlock, inputs: list[pypto.Tensor], outputs: list[pypto.Tensor]
) -> None:
    grad, x, weight, cos, sin = inputs
    grad_x, partial_sums = outputs
    normed = Normed(block.load(x), side.dtype, weight, side.eps, side.style)
    tables = block.load_table(cos), block.load_table(sin)
    unrotated = _heads.rotate(block.load(grad), *tables, transposed=True)
    block.store_pieces(normed.backward(unrotated, block, partial_sums), grad_x)


@functools.cache
def _kernel(queries: Side, keys: Side, channels: int, *table_dtypes: pypto.DataType) -> Kernel:
    cos_dtype, sin_dtype = table_dtypes
    q_tiling, k_tiling = (
        side.tiling.in_pieces(channels // 2, side.width - channels) for side in (queries, keys)
    )

    @pypto.frontend.jit(**jit_options())
    def qk_norm_rope_kernel(
        q: pypto.Tensor(queries.shape, queries.dtype),
        k: pypto.Tensor(keys.shape, keys.dtype),
        q_weight: pypto.Tensor([1, 1, queries.width], queries.weight_dtype),
        k_weight: pypto.Tensor([1, 1, keys.width], keys.weight_dtype),
        cos: pypto.Tensor([pypto.DYNAMIC, 1, channels], cos_dtype),
        sin: pypto.Tensor([pypto.DYNAMIC, 1, channels], sin_dtype),
        q_out: pypto.Tensor(queries.shape, queries.out_dtype),
        k_out: pypto.Tensor(keys.shape, keys.out_dtype),
    ):
        for block in q_tiling.blocks(q.shape[0]):
            _forward_block(queries, block, [q, q_weight, cos, sin], q_out)
        for block in k_tiling.blocks(k.shape[0]):
            _forward_block(keys, block, [k, k_weight, cos, sin], k_out)

    return qk_norm_rope_kernel


@functools.cache
def _backward_kernel(
    queries: Side, keys: Side, channels: int, *table_dtypes: pypto.DataType
) -> Kernel:
    cos_dtype, sin_dtype = table_dtypes
    q_tiling, k_tiling = (
        side.backward_tiling.in_pieces(channels // 2, side.width - channels)
        for side in (queries, keys)
    )

    @pypto.frontend.jit(**jit_options())
    def qk_norm_rope_backward_kernel(
        q_out_grad: pypto.Tensor(queries.shape, queries.out_dtype),
        k_out_grad: pypto.Tensor(keys.shape, keys.out_dtype),
        q: pypto.Tensor(queries.shape, queries.dtype),
        k: pypto.Tensor(keys.shape, keys.dtype),
        q_weight: pypto.Tensor([1, 1, queries.width], queries.weight_dtype),
        k_weight: pypto.Tensor([1, 1, keys.width], keys.weight_dtype),
        cos: pypto.Tensor([pypto.DYNAMIC, 1, channels], cos_dtype),
        sin: pypto.Tensor([pypto.DYNAMIC, 1, channels], sin_dtype),
        q_grad: pypto.Tensor(queries.shape, queries.dtype),
        k_grad: pypto.Tensor(keys.shape, keys.dtype),
        q_sums: pypto.Tensor(queries.shape, FP32),
        k_sums: pypto.Tensor(keys.shape, FP32),
    ):
        for block in q_tiling.blocks(q.shape[0]):
            q_inputs = [q_out_grad, q, q_weight, cos, sin]
            _backward_block(queries, block, q_inputs, [q_grad, q_sums])
        for block in k_tiling.blocks(k.shape[0]):
            k_inputs = [k_out_grad, k, k_weight, cos, sin]
            _backward_block(keys, block, k_inputs, [k_grad, k_sums])

    return qk_norm_rope_backward_kernel


class _Arguments:
    """The op's arguments, laid out for either kernel."""

    def __init__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
        eps: float, style: str,
    ) -> None:  # fmt: skip
        self.axis = HeadAxis.of(cos, q, k)
        self.rows = self.axis.fold(q), self.axis.fold(k)
        tokens = [self.axis.token_shape(x) for x in (q, k)]
        if tokens[0] != tokens[1]:
            raise Unsupported("q and k differ in more than their heads, so they share no tables")
        if not all(tensor.numel() for tensor in (q, k, cos)):
            raise Unsupported("PyPTO takes no empty tensors")
        self.sides, self.out_dtypes = [], []
        for rows, weight in zip(self.rows, (q_weight, k_weight), strict=True):
            normed = normed_dtype(rows.dtype, weight, style)
            self.out_dtypes.append(result_dtype(normed, cos, sin))
            dtypes = rows.dtype, weight.dtype, normed, self.out_dtypes[-1]
            _, heads, width = rows.shape
            self.sides.append(Side(heads, width, eps, style, *map(pto_dtype, dtypes)))
        self.variant = *self.sides, cos.shape[-1], *dtypes_of(cos, sin)
        self.inputs = (
            *self.rows,
            *(weight.contiguous().view(1, 1, -1) for weight in (q_weight, k_weight)),
            *(self.axis.fold_table(table, q) for table in (cos, sin)),
        )


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float,
    style: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    args = _Arguments(q, k, q_weight, k_weight, cos, sin, eps, style)
    q_out, k_out = (
        torch.empty_like(rows, dtype=dtype)
        for rows, dtype in zip(args.rows, args.out_dtypes, strict=True)
    )
    launch(_kernel(*args.variant), *args.inputs, q_out, k_out)
    return args.axis.unfold(q_out, q), args.axis.unfold(k_out, k)


def qk_norm_rope_backward(
    grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor, eps: float, style: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    if not q.numel() and not k.numel():
        return (
            torch.empty_like(q),
            torch.empty_like(k),
            *map(torch.zeros_like, (q_weight, k_weight)),
        )
    args = _Arguments(q, k, q_weight, k_weight, cos, sin, eps, style)
    q_grad, k_grad = map(torch.empty_like, args.rows)
    q_sums, k_sums = (
        _rows.empty_partial_sums(rows, rows.shape[1:], side.backward_tiling)
        for rows, side in zip(args.rows, args.sides, strict=True)
    )
    grads = args.axis.fold(grad_q), args.axis.fold(grad_k)
    launch(_backward_kernel(*args.variant), *grads, *args.inputs, q_grad, k_grad, q_sums, k_sums)
    return (
        args.axis.unfold(q_grad, q),
        args.axis.unfold(k_grad, k),
        q_sums.sum((0, 1)).to(q_weight.dtype),
        k_sums.sum((0, 1)).to(k_weight.dtype),
    )
