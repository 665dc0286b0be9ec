"""RMSNorm over the last axis, in the casting order of each model family."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms._rows import check_rows, empty_rows
from pypto_ops.ops.shared.common import (
    check,
    check_float,
    check_grad,
    check_not_negative,
    check_shape,
    widen,
)
from pypto_ops.ops.shared.long_shapes import NORM_SHAPES
from pypto_ops.ops.shared.workloads import HIDDEN, ROWS

STYLES = ("cast_first", "cast_last", "one_plus")


def _mean(values: Tensor, group_size: int | None) -> Tensor:
    """The mean of each element's group, or of its row."""
    if group_size is None:
        return values.mean(-1, keepdim=True)
    groups = values.unflatten(-1, (values.shape[-1] // group_size, group_size))
    return groups.mean(-1, keepdim=True).expand(groups.shape).flatten(-2)


def _inverse_rms(wide: Tensor, eps: float, group_size: int | None) -> Tensor:
    return (_mean(wide.square(), group_size) + eps).rsqrt()


def reference(
    x: Tensor, weight: Tensor | None, eps: float, style: str, group_size: int | None = None
) -> Tensor:
    wide = widen(x)
    unit = wide * _inverse_rms(wide, eps, group_size)
    if weight is None:
        return unit.to(x.dtype)
    if style == "cast_first":
        return weight * unit.to(x.dtype)
    return (unit * (1 + widen(weight) if style == "one_plus" else weight)).to(x.dtype)


def wide_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x, not yet rounded, and the weight's, which is empty if there is none."""
    wide, grad = widen(x), widen(grad)
    inverse = _inverse_rms(wide, eps, group_size)
    unit = wide * inverse
    if weight is None:
        grad_weight = x.new_empty(0)
    else:
        weighted = unit.to(x.dtype) if style == "cast_first" else unit
        grad_weight = (grad * weighted).sum_to_size(weight.shape).to(weight.dtype)
        grad = grad * (1 + widen(weight) if style == "one_plus" else weight)
    return inverse * (grad - unit * _mean(grad * unit, group_size)), grad_weight


def backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    grad_x, grad_weight = wide_gradients(grad, x, weight, eps, style, group_size)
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


def fake(
    x: Tensor, weight: Tensor | None, eps: float, style: str, group_size: int | None = None
) -> Tensor:
    check_rows(x, "x")
    check_norm(x, weight, "weight", eps, style)
    if group_size is not None:
        width = x.shape[-1]
        check(
            group_size >= 1 and width % group_size == 0,
            lambda: (
                f"group_size must be a positive divisor of the {width} features, got {group_size}"
            ),
        )
    return empty_rows(x, normed_dtype(x.dtype, weight, style))


def _backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, style: str, group_size: int | None
) -> tuple[Tensor, Tensor]:
    check_grad(grad, "grad", fake(x, weight, eps, style, group_size))
    return empty_rows(x, x.dtype), empty_weight_grad(x, weight)


def _samples(make: Maker) -> Iterator[Args]:
    yield make(2, make.size(1, 40), 40), make(40)
    yield make(2, make.size(1, 9), 3, 40).transpose(1, 2), make(40), 1e-2, "one_plus"
    yield make(make.size(1, 9), 7), make(7), 1e-5, "cast_last"
    yield (make(7),)
    yield make(make.size(1, 9), 120), make(120), 1e-6, "one_plus", 40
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
    yield "group_size", (make(2, 8), None, 1e-6, "one_plus", 3)
    yield "group_size", (make(2, 8), None, 1e-6, "one_plus", 0)


def _workload(make: Maker) -> Args:
    def stock(x: Tensor, weight: Tensor, eps: float, *rest: Any) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    return make.against(stock, make(*ROWS), make(HIDDEN))


_rms_norm_backward = define_op(
    "pypto::_rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, str style,"
    " int? group_size=None) -> (Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("norms.rms_norm", "rms_norm_backward"),
    fake=_backward_fake,
    axes="... _, ... _, _ -> ... _, _",
)

rms_norm = define_op(
    'pypto::rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6, str style="cast_first",'
    " int? group_size=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("norms.rms_norm", "rms_norm"),
    fake=fake,
    backward=lambda needs, *values: _rms_norm_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, _ -> ... _",
    workload=_workload,
)
