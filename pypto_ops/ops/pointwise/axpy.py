"""`y + alpha * x`, and zero outside an optional mask."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import FLOATS, Args, Function
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import (
    broadcast_with,
    check,
    check_broadcasts_to,
    check_dtype,
    check_fits,
    check_writable,
    widen,
)
from pypto_ops.ops.shared.long_shapes import GROUPED_TILES, SINGLE_TILES
from pypto_ops.ops.shared.workloads import ROWS

# ATen has no arithmetic on these. It wraps in the signed dtype to the same bits.
_AS_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_DTYPES = (*FLOATS, torch.uint8, torch.int8, *_AS_SIGNED.values(), *_AS_SIGNED)


def reference(y: Tensor, x: Tensor, alpha: Any, mask: Tensor | None) -> Tensor:
    if signed := _AS_SIGNED.get(y.dtype):
        half = 1 << (8 * y.element_size() - 1)
        wrapped = (alpha + half) % (2 * half) - half
        return reference(y.view(signed), x.view(signed), wrapped, mask).view(y.dtype)
    total = (widen(y) + alpha * widen(x)).to(y.dtype) if y.is_floating_point() else y + alpha * x
    return total if mask is None else torch.where(mask, total, 0)


def _reference_in_place(y: Tensor, x: Tensor, alpha: Any, mask: Tensor | None) -> Tensor:
    return y.copy_(reference(y, x, alpha, mask))


def _check(y: Tensor, x: Tensor, alpha: Any, mask: Tensor | None) -> None:
    check(y.dtype in _DTYPES, lambda: f"y must have a floating or integer dtype, got {y.dtype}")
    check(not isinstance(alpha, complex), lambda: "alpha must be real")
    if y.is_floating_point():
        check_fits(alpha, "alpha", torch.promote_types(y.dtype, torch.float32))
    else:
        fractional = isinstance(alpha, float | torch.SymFloat)
        check(not fractional, lambda: "alpha must be an integer for integer tensors")
        check_fits(alpha, "alpha", y.dtype)
    check_dtype(x, "x", y.dtype)
    if mask is not None:
        check_dtype(mask, "mask", torch.bool)


def _fake(y: Tensor, x: Tensor, alpha: Any, mask: Tensor | None) -> Tensor:
    _check(y, x, alpha, mask)
    shape = broadcast_with(x, "x", y.shape)
    if mask is not None:
        shape = broadcast_with(mask, "mask", shape)
    return torch.empty_like(y) if shape == list(y.shape) else y.new_empty(shape)


def _fake_in_place(y: Tensor, x: Tensor, alpha: Any, mask: Tensor | None) -> None:
    _check(y, x, alpha, mask)
    check_broadcasts_to(x, "x", y.shape)
    if mask is not None:
        check_broadcasts_to(mask, "mask", y.shape)
    check_writable(y, "y")


def _save(y: Tensor, x: Tensor, alpha: Any, mask: Tensor | None) -> Args:
    return x.shape, alpha, mask


def _backward(
    needs: Sequence[bool], grad: Tensor, x_shape: torch.Size, alpha: Any, mask: Tensor | None
) -> Args:
    if mask is not None:
        grad = torch.where(mask, grad, 0)
    if not needs[1]:
        return (grad,)
    if grad.shape == x_shape:
        return grad, grad * alpha
    return grad, (widen(grad).sum_to_size(x_shape) * alpha).to(grad.dtype)


def _samples(make: Maker) -> Iterator[Args]:
    rows, columns = make.size(2, 9), make.size(1, 150)
    alpha = -0.7 if make.dtype.is_floating_point else 3
    yield make(rows, columns), make(rows, columns), alpha, make.mask(rows, columns)
    yield make(rows, columns), make(rows, columns)
    yield make(2, rows, columns), make(columns), alpha
    yield make(2, rows, columns), make(rows, 1), alpha, make.mask(2, 1, columns)
    yield make(), make(), alpha
    yield make(0, 3), make(3)
    if make.long:
        for batch, rows, columns in GROUPED_TILES, SINGLE_TILES:
            y = make(batch, rows, columns)
            yield y, make(batch, 1, columns), alpha
            yield y.clone(), make(rows, 1), alpha, make.mask(batch, 1, columns)


def _growing_samples(make: Maker) -> Iterator[Args]:
    yield from _samples(make)
    yield make(5), make(3, 1), 2, make.mask(2, 1, 1)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "y", (make.mask(3), make.mask(3))
    yield "x", (make(2, 3), make(2))
    yield "x", (make(3), make(3, dtype=torch.int32))
    yield "alpha", (make(3), make(3), 1j)
    yield "alpha", (make(3, dtype=torch.int32), make(3, dtype=torch.int32), 0.5)
    yield "alpha", (make(3, dtype=torch.int8), make(3, dtype=torch.int8), 300)
    yield "mask", (make(3), make(3), 1, make(3))
    yield "mask", (make(3), make(3), 1, make.mask(2))


def _bad_samples_in_place(make: Maker) -> Iterator[tuple[str, Args]]:
    yield from _bad_samples(make)
    yield "x", (make(3), make(1, 3))
    yield "mask", (make(3), make(3), 1, make.mask(2, 3))
    yield "y", (make(1).expand(3), make(3))


def _workload(add: Function, make: Maker) -> Args:
    return make.against(lambda y, x, alpha, _: add(y, x, alpha=alpha), *make(2, *ROWS), 0.5)


define_op(
    "pypto::axpy(Tensor y, Tensor x, Scalar alpha=1, Tensor? mask=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("pointwise.axpy", "axpy"),
    fake=_fake,
    save=_save,
    backward=_backward,
    samples=_growing_samples,
    bad_samples=_bad_samples,
    dtypes=_DTYPES,
    axes="~..., ~..., ~... -> ...",
    workload=partial(_workload, Tensor.add),
)

define_op(
    "pypto::axpy_(Tensor(a!) y, Tensor x, Scalar alpha=1, Tensor? mask=None) -> Tensor(a!)",
    reference=_reference_in_place,
    npu=host_wrapper("pointwise.axpy", "axpy_"),
    fake=_fake_in_place,
    save=_save,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples_in_place,
    dtypes=_DTYPES,
    axes="..., ~..., ~... ->",
    workload=partial(_workload, Tensor.add_),
)
