"""Checks for fakes, worded as in csrc/ops/shared/common.h, and helpers for references."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.op import FLOATS


def widen(x: Tensor) -> Tensor:
    """The tensor in the dtype that kernels compute in: fp32, unless it is fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def overwrite(state: Tensor, value: Tensor) -> None:
    """`copy_`. From torch 2.14 on, DTensor's will not shard `value` along a very short axis."""
    if hasattr(state, "placements"):
        value = value.redistribute(placements=state.placements)  # type: ignore[attr-defined]
    state.copy_(value)


def silu_slope(x: Tensor) -> Tensor:
    share = x.sigmoid()
    return share * (1 + x * (1 - share))


def check(condition: Any, message: Callable[[], str]) -> None:
    """`torch._check`, which is slow and imports sympy, only where the condition is symbolic."""
    if not isinstance(condition, bool):
        torch._check(condition, message)
    elif not condition:
        raise RuntimeError(message())


def check_float(tensor: Tensor, name: str) -> None:
    check(
        tensor.dtype in FLOATS,
        lambda: f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}",
    )


def check_dtype(tensor: Tensor, name: str, dtype: torch.dtype) -> None:
    check(tensor.dtype == dtype, lambda: f"{name} must have dtype {dtype}, got {tensor.dtype}")


def check_shape(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    def message() -> str:
        return f"{name} must have shape {list(shape)}, got {list(tensor.shape)}"

    check(tensor.dim() == len(shape), message)
    for size, wanted in zip(tensor.shape, shape, strict=True):
        check(size == wanted, message)


def check_grad(grad: Tensor, name: str, result: Tensor) -> None:
    check_dtype(grad, name, result.dtype)
    check_shape(grad, name, result.shape)


def check_factor(value: float, name: str) -> None:
    limits = torch.finfo(torch.float32)
    check(
        limits.tiny <= value <= limits.max,
        lambda: f"{name} must be positive and finite, got {value}",
    )


def check_index_dtype(tensor: Tensor, name: str) -> None:
    check(
        tensor.dtype in (torch.int32, torch.int64),
        lambda: f"{name} must be int32 or int64, got {tensor.dtype}",
    )


def check_not_negative(value: float, name: str) -> None:
    check(
        0 <= value <= torch.finfo(torch.float32).max,
        lambda: f"{name} must be finite and not negative, got {value}",
    )


def _is_one(size: Any) -> bool:
    if isinstance(size, int):
        return size == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 1)


def check_broadcasts_to(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    def message() -> str:
        return f"{name} of shape {list(tensor.shape)} does not broadcast to {list(shape)}"

    check(tensor.dim() <= len(shape), message)
    for size, wanted in zip(reversed(tensor.shape), reversed(shape), strict=False):
        check(_is_one(size) or size == wanted, message)


def broadcast_with(tensor: Tensor, name: str, shape: Sequence[int]) -> list[int]:
    """The shape that `tensor` and `shape` broadcast to."""
    result = [*tensor.shape[: max(tensor.dim() - len(shape), 0)], *shape]
    for axis in range(-tensor.dim(), 0):
        if _is_one(result[axis]):
            result[axis] = tensor.shape[axis]
        check(
            _is_one(tensor.shape[axis]) or tensor.shape[axis] == result[axis],
            lambda: f"{name} of shape {list(tensor.shape)} does not broadcast with {list(shape)}",
        )
    return result


def check_writable(tensor: Tensor, name: str) -> None:
    """Refuses an expanded tensor, whose elements share addresses."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    expanded = any(isinstance(step, int) and step == 0 and size > 1 for size, step in axes)
    check(
        not expanded or tensor.numel() == 0,
        lambda: f"{name} has elements that share a memory location; clone it before writing to it",
    )


def check_fits(value: Any, name: str, dtype: torch.dtype) -> None:
    """Checks a scalar by ATen's rule for conversion to `dtype`. A symbolic one is checked when the
    op runs."""
    if not isinstance(value, int | float | complex) or dtype == torch.bool:
        return
    if dtype.is_floating_point or dtype.is_complex:
        largest = torch.finfo(dtype).max
        fits = all(abs(v) <= largest or not math.isfinite(v) for v in (value.real, value.imag))
    else:
        info = torch.iinfo(dtype)
        if isinstance(value, int):  # Negative integers wrap in an unsigned dtype.
            fits = (info.min or -info.max) <= value <= info.max
        elif torch.__version__ >= "2.14":
            fits = info.min <= value.real < info.max + 1
        else:
            fits = float(info.min) <= value.real <= float(info.max)
    check(
        fits and (dtype.is_complex or value.imag == 0),
        lambda: f"{name} cannot be converted to type {dtype} without overflow",
    )
