"""SwiGLU: `silu(gate) * up`, with DeepSeek-V4's optional clamp."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms._rows import check_operand
from pypto_ops.ops.shared.common import (
    check_float,
    check_grad,
    check_not_negative,
    silu_slope,
    widen,
)
from pypto_ops.ops.shared.long_shapes import SINGLE_TILES
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    gate, up = widen(gate), widen(up.expand(gate.shape))
    if limit is None:
        return gate, up
    # `clamp` alone would do, but its gradient exactly at the limit depends on the torch release.
    return (
        gate.where(gate <= limit, gate.detach().clamp(max=limit)),
        up.where(up.abs() <= limit, up.detach().clamp(-limit, limit)),
    )


def reference(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    g, u = _clamped(gate, up, limit)
    return (silu(g) * u).to(torch.promote_types(gate.dtype, up.dtype))


def backward_reference(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None
) -> tuple[Tensor, Tensor]:
    g, u = _clamped(gate, up, limit)
    grad_gate, grad_up = grad * u * silu_slope(g), grad * silu(g)
    if limit is not None:
        grad_gate = grad_gate.where(widen(gate) <= limit, 0)
        grad_up = grad_up.where(widen(up).abs() <= limit, 0)
    return grad_gate.to(gate.dtype), grad_up.to(up.dtype)


def _fake(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    check_float(gate, "gate")
    check_operand(up, "up", gate)
    if limit is not None:
        check_not_negative(limit, "limit")
    return torch.empty_like(gate, dtype=torch.promote_types(gate.dtype, up.dtype))


def _backward_fake(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None
) -> tuple[Tensor, Tensor]:
    check_grad(grad, "grad", _fake(gate, up, limit))
    return torch.empty_like(gate), torch.empty_like(gate, dtype=up.dtype)


def _samples(make: Maker) -> Iterator[Args]:
    yield make(2, make.size(1, 20), 80).chunk(2, -1)
    tokens = make.size(1, 20)
    yield make(tokens, 37), make(tokens, 37), 0.75
    yield make(5, 3).t(), make(3, 1)
    yield make(), make()
    yield make(0, 8), make(0, 8)
    if make.long:
        batch, rows, columns = SINGLE_TILES
        yield make(batch, rows, 2 * columns).chunk(2, -1)
        yield make(2170, 2 * 9).chunk(2, -1)  # Groups of tiles, and some left over.
        yield make(23000), make(23000), 0.75


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "gate", (make(2, 8, dtype=torch.int32), make(2, 8))
    yield "up", (make(2, 8), make(2, 8, dtype=torch.int32))
    yield "up", (make(2, 8), make(2, 7))
    yield "limit", (make(2, 8), make(2, 8), -1.0)
    yield "limit", (make(2, 8), make(2, 8), float("nan"))


def _workload(make: Maker) -> Args:
    return make.against(lambda gate, up, _: silu(gate) * up, *make(2, TOKENS, 3 * HIDDEN))


_swiglu_backward = define_op(
    "pypto::_swiglu_backward(Tensor grad, Tensor gate, Tensor up, float? limit)"
    " -> (Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("pointwise.swiglu", "swiglu_backward"),
    fake=_backward_fake,
    axes="..., ..., ~... -> ..., ...",
)

define_op(
    "pypto::swiglu(Tensor gate, Tensor up, float? limit=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("pointwise.swiglu", "swiglu"),
    fake=_fake,
    backward=lambda needs, *values: _swiglu_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="..., ~... -> ...",
    workload=_workload,
)
