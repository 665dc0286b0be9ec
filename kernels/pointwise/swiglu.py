"""SwiGLU, GEGLU and their backward on the NPU, in fp32.

A kernel's `gating` is "silu", "clamped" for SiLU with a limit, or GEGLU's `approximate`.
"""

import functools
from dataclasses import replace

import pypto
import torch

from pypto_ops.kernels.pointwise import _gating, _pointwise
from pypto_ops.kernels.pointwise._pointwise import FULL, Layout, Tile, axes
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    check_size,
    dtypes_of,
    jit_options,
    scalar_tensor,
    shared,
    silu,
)
from pypto_ops.npu.launch import Kernel, launch

TILE_ELEMENTS = 11264
BACKWARD_TILE_ELEMENTS = 8192
# GELU holds more tiles on chip at once.
GELU_TILE_ELEMENTS = 7168
GELU_BACKWARD_TILE_ELEMENTS = 5120
# The width of a tile where gate and up are read from one tensor.
HALVES_COLUMNS = 512

Tensor = torch.Tensor
_SILU = ("silu", "clamped")


def _layout(halves: bool, elements: int) -> Layout:
    columns = HALVES_COLUMNS if halves else elements
    return Layout((1, elements // columns, columns), ())


def _are_halves(gate: Tensor, up: Tensor) -> bool:
    """Whether they are what ``chunk(2, -1)`` makes of a contiguous tensor."""
    if gate.dim() == 0 or (gate.shape, gate.dtype) != (up.shape, up.dtype):
        return False
    width = gate.shape[-1]
    strides = torch.empty(*gate.shape[:-1], 2 * width, device="meta").stride()
    return (
        gate.stride() == up.stride() == strides
        and gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
        and up.storage_offset() == gate.storage_offset() + width
    )


def _operands(gate: Tensor, up: Tensor) -> tuple[bool, tuple[int, ...], list[Tensor]]:
    """Whether each operand is a whole fused projection, the results' shape, and the operands."""
    check_size(gate)
    if _are_halves(gate, up):
        width = gate.shape[-1]
        rows = gate.numel() // width
        whole = gate.as_strided((1, rows, 2 * width), (2 * width * rows, 2 * width, 1))
        check_size(whole)
        return True, (1, rows, width), [whole, whole]
    shape = 1, 1, gate.numel()
    return False, shape, [t.expand(gate.shape).contiguous().view(shape) for t in (gate, up)]


def _load(tile: Tile, tensor: pypto.Tensor, out: pypto.Tensor | None = None) -> pypto.Tensor:
    """The tile in fp32. Given ``out``, it is read from the last ``out.shape[2]`` columns.

    That finds ``up`` both in a tensor of its own and in the second half of a fused projection.
    """
    batch, row, column = tile.offsets
    if out is not None:
        column = column + tensor.shape[2] - out.shape[2]
    return cast_to(replace(tile, offsets=[batch, row, column]).load(tensor, FULL), FP32)


def _forward_tiles(
    tiles: list[Tile], inputs: list[pypto.Tensor], gating: str, out: pypto.Tensor
) -> None:
    gates, ups, limit = inputs
    scalar = _scalar(limit, gating)
    for tile in tiles:
        gate, up, limit_or_one = _load(tile, gates), _load(tile, ups, out), tile.repeat(scalar)
        if gating == "clamped":
            gate, up = _gating.clamped(gate, up, limit_or_one)
            result = silu(gate) * up
        elif gating == "silu":
            result = gate / (pypto.exp(gate * -1.0) + limit_or_one) * up
        else:
            result = _gating.gelu_share(gate, gating == "tanh", limit_or_one) * gate * up
        pypto.assemble(cast_to(result, out.dtype), tile.offsets, out)


def _scalar(limit: pypto.Tensor, gating: str) -> pypto.Tensor:
    """The limit, or else a 1. Every tile of a step uses it, which makes them one task."""
    return shared(limit) if gating == "clamped" else shared(pypto.full([1, 1, 1], 1.0, FP32))


def _backward_tiles(
    tiles: list[Tile], inputs: list[pypto.Tensor], gating: str, outputs: list[pypto.Tensor]
) -> None:
    grads, gates, ups, limit = inputs
    scalar = _scalar(limit, gating)
    for tile in tiles:
        grad, gate, up = _load(tile, grads), _load(tile, gates), _load(tile, ups, grads)
        limit_or_one = tile.repeat(scalar)
        if gating == "clamped":
            results = _gating.clamped_silu_gradients(grad, gate, up, limit_or_one)
        elif gating == "silu":
            results = _gating.silu_gradients(grad * limit_or_one, gate, up)
        else:
            results = _gating.gelu_gradients(grad, gate, up, gating == "tanh", limit_or_one)
        for result, out in zip(results, outputs, strict=True):
            pypto.assemble(cast_to(result, out.dtype), tile.offsets, out)


@functools.cache
def _kernel(halves: bool, gating: str, *dtypes: pypto.DataType) -> Kernel:
    gate_dtype, up_dtype, out_dtype = dtypes
    layout = _layout(halves, TILE_ELEMENTS if gating in _SILU else GELU_TILE_ELEMENTS)

    @pypto.frontend.jit(**jit_options())
    def swiglu_kernel(
        gate: pypto.Tensor(axes(FULL), gate_dtype),
        up: pypto.Tensor(axes(FULL), up_dtype),
        limit: pypto.Tensor([1, 1, 1], FP32),
        out: pypto.Tensor(axes(FULL), out_dtype),
    ):
        for tiles in _pointwise.tasks(layout, out):
            _forward_tiles(tiles, [gate, up, limit], gating, out)

    return swiglu_kernel


@functools.cache
def _backward_kernel(halves: bool, gating: str, *dtypes: pypto.DataType) -> Kernel:
    grad_dtype, gate_dtype, up_dtype = dtypes
    layout = _layout(
        halves, BACKWARD_TILE_ELEMENTS if gating in _SILU else GELU_BACKWARD_TILE_ELEMENTS
    )

    @pypto.frontend.jit(**jit_options())
    def swiglu_backward_kernel(
        grad: pypto.Tensor(axes(FULL), grad_dtype),
        gate: pypto.Tensor(axes(FULL), gate_dtype),
        up: pypto.Tensor(axes(FULL), up_dtype),
        limit: pypto.Tensor([1, 1, 1], FP32),
        grad_gate: pypto.Tensor(axes(FULL), gate_dtype),
        grad_up: pypto.Tensor(axes(FULL), up_dtype),
    ):
        for tiles in _pointwise.tasks(layout, grad):
            _backward_tiles(tiles, [grad, gate, up, limit], gating, [grad_gate, grad_up])

    return swiglu_backward_kernel


def _limit_tensor(limit: float | None, like: Tensor) -> Tensor:
    if limit is None:  # It is never read, so no launch is spent on filling it.
        return like.new_empty(1, 1, 1, dtype=torch.float32)
    return scalar_tensor(limit, like, rank=3)


def _forward(gate: Tensor, up: Tensor, gating: str, limit: float | None = None) -> Tensor:
    halves, shape, operands = _operands(gate, up)
    out = gate.new_empty(shape, dtype=torch.promote_types(gate.dtype, up.dtype))
    kernel = _kernel(halves, gating, *dtypes_of(gate, up, out))
    launch(kernel, *operands, _limit_tensor(limit, gate), out)
    return out.view(gate.shape)


def _backward(
    grad: Tensor, gate: Tensor, up: Tensor, gating: str, limit: float | None = None
) -> tuple[Tensor, Tensor]:
    halves, shape, operands = _operands(gate, up)
    grad_gate, grad_up = gate.new_empty(shape), up.new_empty(shape)
    kernel = _backward_kernel(halves, gating, *dtypes_of(grad, gate, up))
    flat_grad = grad.contiguous().view(shape)
    launch(kernel, flat_grad, *operands, _limit_tensor(limit, gate), grad_gate, grad_up)
    return grad_gate.view(gate.shape), grad_up.view(gate.shape)


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    return _forward(gate, up, "silu" if limit is None else "clamped", limit)


def swiglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None
) -> tuple[Tensor, Tensor]:
    return _backward(grad, gate, up, "silu" if limit is None else "clamped", limit)


def geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    return _forward(gate, up, approximate)


def geglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, approximate: str
) -> tuple[Tensor, Tensor]:
    return _backward(grad, gate, up, approximate)
