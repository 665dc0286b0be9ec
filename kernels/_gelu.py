"""GELU on fp32 tiles: x times a share of it between 0 and 1, as SiLU is x times the sigmoid."""

import pypto

from pypto_ops.kernels._common import sigmoid_divisor

_LINEAR, _CUBIC = 1.5957691216057308, 0.07135481627260025
# PyPTO has no erf. csrc/cpu/gelu.h describes this fit of the normal distribution's tail.
_TAIL = (
    *(0.0356787207, -0.157219189, 0.206380756, -0.0537083319),
    *(0.128574514, 0.0999096303, 0.120754569, 0.119629259),
)


def _bell(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.exp(x * x * -0.5)


def share(x: pypto.Tensor, tanh: bool, one: pypto.Tensor) -> pypto.Tensor:
    """``gelu(x) / x``, given a tile of ones."""
    if tanh:
        return one / sigmoid_divisor((x * x * _CUBIC + _LINEAR) * x)
    t = one / (pypto.abs(x) * 0.3 + 1.0)
    tail = t * _TAIL[0]
    for term in _TAIL[1:]:
        tail = (tail + term) * t
    tail = tail * _bell(x)
    return pypto.where(pypto.gt(x, 0.0), tail * -1.0 + 1.0, tail)


def gradients(
    grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor, tanh: bool, one: pypto.Tensor
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gradients of ``gelu(gate) * up``."""
    part = share(gate, tanh, one)
    if tanh:
        slope = part * (part * -1.0 + 1.0) * (gate * gate * (3 * _CUBIC) + _LINEAR)
    else:
        slope = _bell(gate) * 0.3989422804014327
    return (slope * gate + part) * up * grad, part * gate * grad
