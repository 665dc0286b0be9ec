"""A residual add and the RMSNorm of its sum, in one pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms import rms_norm
from pypto_ops.ops.norms._rows import check_operand, check_rows, empty_rows
from pypto_ops.ops.shared.common import check_grad
from pypto_ops.ops.shared.long_shapes import NORM_SHAPES
from pypto_ops.ops.shared.workloads import HIDDEN, ROWS


def reference(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, style: str
) -> tuple[Tensor, Tensor]:
    total = x + residual.expand(x.shape)  # A 0-dim residual takes part in promotion too.
    return rms_norm.reference(total, weight, eps, style), total


def backward_reference(
    grad: Tensor,
    grad_sum: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    style: str,
) -> tuple[Tensor, Tensor]:
    total = x + residual.expand(x.shape)
    through_norm, grad_weight = rms_norm.wide_gradients(grad, total, weight, eps, style)
    return (through_norm + grad_sum).to(total.dtype), grad_weight


def _fake(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, style: str
) -> tuple[Tensor, Tensor]:
    check_rows(x, "x")
    check_operand(residual, "residual", x)
    total = empty_rows(x, torch.promote_types(x.dtype, residual.dtype))
    return rms_norm.fake(total, weight, eps, style), total


def _backward_fake(
    grad: Tensor,
    grad_sum: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    style: str,
) -> tuple[Tensor, Tensor]:
    normed, total = _fake(x, residual, weight, eps, style)
    check_grad(grad, "grad", normed)
    check_grad(grad_sum, "grad_sum", total)
    return total, rms_norm.empty_weight_grad(total, weight)


def _backward(needs: Sequence[bool], *values: Any) -> tuple[Tensor, Tensor, Tensor]:
    # Autograd sums and casts the one gradient to each addend's shape and dtype.
    grad_total, grad_weight = _add_rms_norm_backward(*values)
    return grad_total, grad_total, grad_weight


def _samples(make: Maker) -> Iterator[Args]:
    tokens = make.size(1, 40)
    yield make(2, tokens, 40), make(2, tokens, 40), make(40)
    yield make(3, 2, 7).transpose(0, 1), make(3, 7), make(7), 1e-2, "one_plus"
    yield make(7), make(7)
    yield make(0, 40), make(0, 40), make(40)
    if make.long:
        for rows, width in NORM_SHAPES:
            yield make(rows, width), make(rows, width), make(width)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "x", (make(), make())
    yield "residual", (make(2, 8), make(3, 8))
    yield "residual", (make(2, 8), make(2, 8, dtype=torch.int32))
    yield "weight", (make(2, 8), make(2, 8), make(7))
    yield "eps", (make(2, 8), make(2, 8), None, float("inf"))
    yield "style", (make(2, 8), make(2, 8), None, 1e-6, "")


_add_rms_norm_backward = define_op(
    "pypto::_add_rms_norm_backward(Tensor grad, Tensor grad_sum, Tensor x, Tensor residual,"
    " Tensor? weight, float eps, str style) -> (Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("norms.rms_norm", "add_rms_norm_backward"),
    fake=_backward_fake,
    axes="... _, ... _, ... _, ~... _, _ -> ... _, _",
)

define_op(
    "pypto::add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6,"
    ' str style="cast_first") -> (Tensor, Tensor)',
    reference=reference,
    npu=host_wrapper("norms.rms_norm", "add_rms_norm"),
    fake=_fake,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, ~... _, _ -> ... _, ... _",
    workload=lambda make: (make(*ROWS), make(*ROWS), make(HIDDEN)),
)
