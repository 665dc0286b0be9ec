"""``masked_fill`` and ``masked_fill_gt_`` on the NPU."""

import functools

import pypto
import torch

from pypto_ops.kernels.pointwise import _pointwise
from pypto_ops.kernels.pointwise._pointwise import FULL, Layout, Tile, axes
from pypto_ops.kernels.shared.common import jit_options, pto_dtype, scalar_tensor, shared
from pypto_ops.npu.launch import Kernel, launch


def _value_tensor(value: float | torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(like.device, like.dtype).view(1, 1, 1)
    return scalar_tensor(value.real, like, like.dtype, rank=3)


def _fill_tiles(
    layout: Layout,
    tiles: list[Tile],
    x: pypto.Tensor,
    mask: pypto.Tensor,
    value: pypto.Tensor,
    out: pypto.Tensor,
) -> None:
    x_broadcast, mask_broadcast = layout.operands
    for tile in tiles:
        filled = pypto.where(
            tile.load(mask, mask_broadcast), tile.repeat(value), tile.load(x, x_broadcast)
        )
        pypto.assemble(filled, tile.offsets, out)


def _fill_gt_tiles(
    tiles: list[Tile],
    x: pypto.Tensor,
    threshold: pypto.Tensor,
    value: pypto.Tensor,
    out: pypto.Tensor,
) -> None:
    for tile in tiles:
        part = tile.load(x, FULL)
        operands = part, tile.repeat(threshold)
        if part.dtype == pypto.DT_BF16:  # PyPTO 0.2.1 does not widen it for a comparison.
            operands = tuple(pypto.cast(operand, pypto.DT_FP32) for operand in operands)
        above = pypto.gt(*operands)
        pypto.assemble(pypto.where(above, tile.repeat(value), part), tile.offsets, out)


@functools.cache
def _fill_kernel(dtype: pypto.DataType, layout: Layout) -> Kernel:
    x_broadcast, mask_broadcast = layout.operands

    @pypto.frontend.jit(**jit_options())
    def masked_fill_kernel(
        x: pypto.Tensor(axes(x_broadcast), dtype),
        mask: pypto.Tensor(axes(mask_broadcast), pypto.DT_BOOL),
        value: pypto.Tensor([1, 1, 1], dtype),
        out: pypto.Tensor(axes(FULL), dtype),
    ):
        for tiles in _pointwise.tasks(layout, out):
            _fill_tiles(layout, tiles, x, mask, shared(value), out)

    return masked_fill_kernel


@functools.cache
def _fill_gt_kernel(dtype: pypto.DataType, layout: Layout) -> Kernel:
    @pypto.frontend.jit(**jit_options())
    def masked_fill_gt_kernel(
        x: pypto.Tensor(axes(FULL), dtype),
        threshold: pypto.Tensor([1, 1, 1], dtype),
        value: pypto.Tensor([1, 1, 1], dtype),
        out: pypto.Tensor(axes(FULL), dtype),
    ):
        for tiles in _pointwise.tasks(layout, out):
            _fill_gt_tiles(tiles, x, shared(threshold), shared(value), out)

    return masked_fill_gt_kernel


def _fill(
    self: torch.Tensor, mask: torch.Tensor, value: float | torch.Tensor, *, in_place: bool
) -> torch.Tensor:
    dtype = pto_dtype(self.dtype)
    fill = _value_tensor(value, self)
    with _pointwise.folded(self, mask, in_place=in_place) as folded:
        launch(_fill_kernel(dtype, folded.layout), *folded.operands, fill, folded.out)
    return folded.result


def masked_fill(
    self: torch.Tensor, mask: torch.Tensor, value: float | torch.Tensor
) -> torch.Tensor:
    return _fill(self, mask, value, in_place=False)


def masked_fill_(self: torch.Tensor, mask: torch.Tensor, value: float | torch.Tensor) -> None:
    _fill(self, mask, value, in_place=True)


def masked_fill_gt_(self: torch.Tensor, threshold: float, value: float) -> None:
    dtype = pto_dtype(self.dtype)
    # `self > threshold` rounds the threshold to self's dtype, up to infinity if need be.
    rounded = torch.tensor(threshold, dtype=self.dtype, device="cpu").item()
    scalars = _value_tensor(rounded, self), _value_tensor(value, self)
    with _pointwise.folded(self, in_place=True) as folded:
        launch(_fill_gt_kernel(dtype, folded.layout), *folded.operands, *scalars, folded.out)
