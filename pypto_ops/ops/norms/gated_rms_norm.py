"""RMSNorm times a SiLU or sigmoid gate, which ends the gated delta rule's layer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms import rms_norm
from pypto_ops.ops.norms._rows import check_operand, check_rows, empty_rows
from pypto_ops.ops.shared.common import check, check_grad, silu_slope, widen
from pypto_ops.ops.shared.long_shapes import NORM_SHAPES
from pypto_ops.ops.shared.workloads import HEAD, HEADS, TOKENS

STYLE = "cast_first"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "sigmoid": torch.sigmoid}


def reference(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str = "silu"
) -> Tensor:
    normed = rms_norm.reference(x, weight, eps, STYLE)
    return (normed * ACTIVATIONS[activation](widen(gate.expand(x.shape)))).to(x.dtype)


def backward_reference(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    wide_grad, wide_gate = widen(grad), widen(gate.expand(x.shape))
    active = ACTIVATIONS[activation](wide_gate)
    slope = silu_slope(wide_gate) if activation == "silu" else active * (1 - active)
    grad_x, grad_weight = rms_norm.backward_reference(wide_grad * active, x, weight, eps, STYLE)
    grad_gate = wide_grad * rms_norm.reference(x, weight, eps, STYLE) * slope
    return grad_x, grad_gate.to(gate.dtype), grad_weight


def check_activation(activation: str, name: str = "activation") -> None:
    check(activation in ACTIVATIONS, lambda: f"{name} must be silu or sigmoid, got {activation}")


def _fake(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    check_rows(x, "x")
    check_operand(gate, "gate", x)
    rms_norm.check_norm(x, weight, "weight", eps, STYLE)
    check_activation(activation)
    return empty_rows(x, x.dtype)


def _backward_fake(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    result = _fake(x, gate, weight, eps, activation)
    check_grad(grad, "grad", result)
    return result, empty_rows(x, gate.dtype), rms_norm.empty_weight_grad(x, weight)


def _samples(make: Maker) -> Iterator[Args]:
    tokens = make.size(1, 70)
    yield make(tokens, 40), make(tokens, 40), make(40)
    yield make(3, 2, 7).transpose(0, 1), make(3, 7), make(7), 1e-2, "sigmoid"
    yield make(0, 40), make(0, 40), make(40)
    if make.long:
        for rows, width in NORM_SHAPES:
            yield make(rows, width), make(rows, width), make(width)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "x", (make(), make(), make(1))
    yield "gate", (make(2, 8), make(2, 7), make(8))
    yield "gate", (make(2, 8), make(2, 8, dtype=torch.int32), make(8))
    yield "weight", (make(2, 8), make(2, 8), make(7))
    yield "eps", (make(2, 8), make(2, 8), make(8), -1.0)
    yield "activation", (make(2, 8), make(2, 8), make(8), 1e-6, "gelu")


_gated_rms_norm_backward = define_op(
    "pypto::_gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor weight, float eps,"
    ' str activation="silu") -> (Tensor, Tensor, Tensor)',
    reference=backward_reference,
    npu=host_wrapper("norms.rms_norm", "gated_rms_norm_backward"),
    fake=_backward_fake,
    axes="... _, ... _, ~... _, _ -> ... _, ... _, _",
)

define_op(
    "pypto::gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps=1e-6,"
    ' str activation="silu") -> Tensor',
    reference=reference,
    npu=host_wrapper("norms.rms_norm", "gated_rms_norm"),
    fake=_fake,
    backward=lambda needs, *values: _gated_rms_norm_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, ~... _, _ -> ... _",
    workload=lambda make: (*make(2, TOKENS * HEADS, HEAD), make(HEAD)),
)
