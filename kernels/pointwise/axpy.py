"""``axpy`` on the NPU: a multiply and an add, in fp32."""

import functools

import pypto
import torch

from pypto_ops.kernels.pointwise import _ascend950, _pointwise
from pypto_ops.kernels.pointwise._pointwise import FULL, Layout, Tile, axes
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    jit_options,
    pto_dtype,
    scalar_tensor,
    shared,
)
from pypto_ops.npu.launch import Kernel, launch


def _axpy_tiles(
    layout: Layout,
    tiles: list[Tile],
    y: pypto.Tensor,
    x: pypto.Tensor,
    mask: pypto.Tensor | None,
    alpha: pypto.Tensor,
    out: pypto.Tensor,
) -> None:
    y_broadcast, x_broadcast, *mask_broadcast = layout.operands
    for tile in tiles:
        scaled = cast_to(tile.load(x, x_broadcast), FP32) * tile.repeat(alpha)
        total = cast_to(tile.load(y, y_broadcast), FP32) + scaled
        if mask is not None:
            zero = pypto.Element(FP32, 0.0)
            total = pypto.where(tile.load(mask, *mask_broadcast), total, zero)
        pypto.assemble(cast_to(total, out.dtype), tile.offsets, out)


@functools.cache
def _kernel(dtype: pypto.DataType, layout: Layout) -> Kernel:
    y_broadcast, x_broadcast = layout.operands

    @pypto.frontend.jit(**jit_options())
    def axpy_kernel(
        y: pypto.Tensor(axes(y_broadcast), dtype),
        x: pypto.Tensor(axes(x_broadcast), dtype),
        alpha: pypto.Tensor([1, 1, 1], FP32),
        out: pypto.Tensor(axes(FULL), dtype),
    ):
        for tiles in _pointwise.tasks(layout, out):
            _axpy_tiles(layout, tiles, y, x, None, shared(alpha), out)

    return axpy_kernel


@functools.cache
def _masked_kernel(dtype: pypto.DataType, layout: Layout) -> Kernel:
    y_broadcast, x_broadcast, mask_broadcast = layout.operands

    @pypto.frontend.jit(**jit_options())
    def masked_axpy_kernel(
        y: pypto.Tensor(axes(y_broadcast), dtype),
        x: pypto.Tensor(axes(x_broadcast), dtype),
        mask: pypto.Tensor(axes(mask_broadcast), pypto.DT_BOOL),
        alpha: pypto.Tensor([1, 1, 1], FP32),
        out: pypto.Tensor(axes(FULL), dtype),
    ):
        for tiles in _pointwise.tasks(layout, out):
            _axpy_tiles(layout, tiles, y, x, mask, shared(alpha), out)

    return masked_axpy_kernel


def _axpy(
    y: torch.Tensor, x: torch.Tensor, alpha: float, mask: torch.Tensor | None, *, in_place: bool
) -> torch.Tensor:
    if _ascend950.serves(y, alpha):
        return _ascend950.axpy(y, x, alpha, mask, in_place)
    dtype = pto_dtype(y.dtype)
    kernel, operands = (_kernel, (y, x)) if mask is None else (_masked_kernel, (y, x, mask))
    scale = scalar_tensor(alpha, y, rank=3)
    with _pointwise.folded(*operands, in_place=in_place) as folded:
        launch(kernel(dtype, folded.layout), *folded.operands, scale, folded.out)
    return folded.result


def axpy(y: torch.Tensor, x: torch.Tensor, alpha: float, mask: torch.Tensor | None) -> torch.Tensor:
    return _axpy(y, x, alpha, mask, in_place=False)


def axpy_(y: torch.Tensor, x: torch.Tensor, alpha: float, mask: torch.Tensor | None) -> None:
    _axpy(y, x, alpha, mask, in_place=True)
