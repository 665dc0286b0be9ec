"""The activations of ``activation(gate) * up`` and their gradients, on fp32 tiles."""

import pypto

from pypto_ops.kernels.shared.common import FP32, ones_like, sigmoid_divisor, silu

# GELU's tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x**3).
_LINEAR, _CUBIC = 1.5957691216057308, 0.07135481627260025
# PyPTO has no erf. csrc/cpu/pointwise/gelu.h describes this fit of the normal distribution's tail.
_TAIL = (
    *(0.0356787207, -0.157219189, 0.206380756, -0.0537083319),
    *(0.128574514, 0.0999096303, 0.120754569, 0.119629259),
)


def silu_gradients(
    grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gradients of ``silu(gate) * up``."""
    divisor = sigmoid_divisor(gate)
    shared_grad = grad / divisor
    return shared_grad * up * (gate - gate / divisor + 1.0), shared_grad * gate


def sigmoid_gradients(
    grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gradients of ``sigmoid(gate) * up``."""
    divisor = sigmoid_divisor(gate)
    passed = grad / divisor
    return (passed - passed / divisor) * up, passed


def clamped(
    gate: pypto.Tensor, up: pypto.Tensor, limit: pypto.Tensor | float
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gate is limited from above, and ``up`` on both sides."""
    return pypto.minimum(gate, limit), pypto.maximum(pypto.minimum(up, limit), limit * -1.0)


def within_limit(
    grads: tuple[pypto.Tensor, pypto.Tensor],
    gate: pypto.Tensor,
    up: pypto.Tensor,
    limit: pypto.Tensor | float,
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gradients of the `clamped` operands, with zero for one that is past the limit."""
    zero = pypto.Element(FP32, 0.0)
    return (
        pypto.where(pypto.le(gate, limit), grads[0], zero),
        pypto.where(pypto.le(pypto.abs(up), limit), grads[1], zero),
    )


def clamped_silu_gradients(
    grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor, limit: pypto.Tensor | float
) -> tuple[pypto.Tensor, pypto.Tensor]:
    return within_limit(silu_gradients(grad, *clamped(gate, up, limit)), gate, up, limit)


def oai_gated(gate: pypto.Tensor, up: pypto.Tensor, alpha: float) -> pypto.Tensor:
    """gpt-oss's ``gate * sigmoid(alpha * gate) * (up + 1)``."""
    return gate / sigmoid_divisor(gate * alpha) * (up + 1.0)


def oai_gradients(
    grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor, alpha: float
) -> tuple[pypto.Tensor, pypto.Tensor]:
    for_gate, for_up = silu_gradients(grad, gate * alpha, up + 1.0)
    return for_gate, for_up * (1 / alpha)


def _bell(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.exp(x * x * -0.5)


def gelu_share(x: pypto.Tensor, tanh: bool, one: pypto.Tensor) -> pypto.Tensor:
    """``gelu(x) / x``, which is between 0 and 1. ``one`` is a tile of ones."""
    if tanh:
        return one / sigmoid_divisor((x * x * _CUBIC + _LINEAR) * x)
    t = one / (pypto.abs(x) * 0.3 + 1.0)
    tail = t * _TAIL[0]
    for term in _TAIL[1:]:
        tail = (tail + term) * t
    tail = tail * _bell(x)
    return pypto.where(pypto.gt(x, 0.0), tail * -1.0 + 1.0, tail)


def gated(gate: pypto.Tensor, up: pypto.Tensor, activation: str) -> pypto.Tensor:
    if activation == "silu":
        return silu(gate) * up
    return gelu_share(gate, activation == "gelu_tanh", ones_like(gate)) * gate * up


def gelu_gradients(
    grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor, tanh: bool, one: pypto.Tensor
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gradients of ``gelu(gate) * up``."""
    part = gelu_share(gate, tanh, one)
    if tanh:
        slope = part * (part * -1.0 + 1.0) * (gate * gate * (3 * _CUBIC) + _LINEAR)
    else:
        slope = _bell(gate) * 0.3989422804014327
    return (slope * gate + part) * up * grad, part * gate * grad
