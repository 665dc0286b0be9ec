"""RMSNorm over the last axis, in the casting order of each model family."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops._common import (
    check,
    check_float,
    check_grad,
    check_not_negative,
    check_shape,
    widen,
)
from pypto_ops.ops._long_shapes import NORM_SHAPES
from pypto_ops.ops._rows import check_rows, empty_rows
from pypto_ops.ops._workloads import HIDDEN, ROWS

STYLES = ("cast_first", "cast_last", "one_plus")


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    return (wide.square().mean(-1, keepdim=True) + eps).rsqrt()


def reference(x: Tensor, weight: Tensor | None, eps: float, style: str) -> Tensor:
    wide = widen(x)
    unit = wide * _inverse_rms(wide, eps)
    if weight is None:
        return unit.to(x.dtype)
    if style == "cast_first":
        return weight * unit.to(x.dtype)
    return (unit * (1 + widen(weight) if style == "one_plus" else weight)).to(x.dtype)


def wide_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str
) -> tuple[Tensor, Tensor]:
    """The gradient of x, not yet rounded, and the weight's, which is empty if there is none."""
    wide, grad = widen(x), widen(grad)
    inverse = _inverse_rms(wide, eps)
    unit = wide * inverse
    if weight is None:
        grad_weight = x.new_empty(0)
    else:
        weighted = unit.to(x.dtype) if style == "cast_first" else unit
        grad_weight = (grad * weighted).sum_to_size(weight.shape).to(weight.dtype)
        grad = grad * (1 + widen(weight) if style == "one_plus" else weight)
    return inverse * (grad - unit * (grad * unit).mean(-1, keepdim=True)), grad_weight


def backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str
) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = wide_gradients(grad, x, weight, eps, style)
    return grad_x.to(x.dtype), grad_weight


def check_norm(x: Tensor, weight: Tensor | None, weight_name: str, eps: float, style: str) -> None:
    if weight is not None:
        check_float(weight, weight_name)
        check_shape(weight, weight_name, x.shape[-1:])
    check_not_negative(eps, "eps")
    check(
        style in STYLES,
        lambda: f"style must be cast_first, cast_last or one_plus, got {style}",
    )


def normed_dtype(dtype: torch.dtype, weight: Tensor | None, style: str) -> torch.dtype:
    if weight is None or style != "cast_first":
        return dtype
    return torch.promote_types(dtype, weight.dtype)


def empty_weight_grad(x: Tensor, weight: Tensor | None) -> Tensor:
    return x.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def fake(x: Tensor, weight: Tensor | None, eps: float, style: str) -> Tensor:
    check_rows(x, "x")
    check_norm(x, weight, "weight", eps, style)
    return empty_rows(x, normed_dtype(x.dtype, weight, style))


def _backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str
) -> tuple[Tensor, Tensor]:
    check_grad(grad, "grad", fake(x, weight, eps, style))
    return empty_rows(x, x.dtype), empty_weight_grad(x, weight)


def _samples(make: Maker) -> Iterator[Args]:
    yield make(2, make.size(1, 40), 40), make(40)
    yield make(2, make.size(1, 9), 3, 40).transpose(1, 2), make(40), 1e-2, "one_plus"
    yield make(make.size(1, 9), 7), make(7), 1e-5, "cast_last"
    yield (make(7),)
    yield make(0, 40), make(40)
    yield make(3, 0), make(0)
    if make.long:
        for rows, width in NORM_SHAPES:
            yield make(rows, width), make(width)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "x", (make(),)
    yield "x", (make(2, 8, dtype=torch.int32),)
    yield "weight", (make(2, 8), make(7))
    yield "weight", (make(2, 8), make(1, 8))
    yield "weight", (make(2, 8), make(8, dtype=torch.int32))
    yield "eps", (make(2, 8), None, -1.0)
    yield "eps", (make(2, 8), None, float("nan"))
    yield "style", (make(2, 8), None, 1e-6, "llama")


def _workload(make: Maker) -> Args:
    def stock(x: Tensor, weight: Tensor, eps: float, style: str) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    return make.against(stock, make(*ROWS), make(HIDDEN))


_rms_norm_backward = define_op(
    "pypto::_rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, str style)"
    " -> (Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("rms_norm", "rms_norm_backward"),
    fake=_backward_fake,
    axes="... _, ... _, _ -> ... _, _",
)

rms_norm = define_op(
    'pypto::rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6, str style="cast_first")'
    " -> Tensor",
    reference=reference,
    npu=host_wrapper("rms_norm", "rms_norm"),
    fake=fake,
    backward=lambda needs, *values: _rms_norm_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, _ -> ... _",
    workload=_workload,
)
