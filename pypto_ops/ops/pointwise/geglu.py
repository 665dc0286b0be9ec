"""GEGLU: `gelu(gate) * up`, exact or in its tanh form."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import gelu

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms._rows import check_operand
from pypto_ops.ops.shared.common import check, check_float, check_grad, widen
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS


def reference(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    result = gelu(widen(gate), approximate=approximate) * widen(up.expand(gate.shape))
    return result.to(torch.promote_types(gate.dtype, up.dtype))


def backward_reference(
    grad: Tensor, gate: Tensor, up: Tensor, approximate: str
) -> tuple[Tensor, Tensor]:
    g, for_gelu = widen(gate), widen(grad) * widen(up.expand(gate.shape))
    grad_gate = torch.ops.aten.gelu_backward(for_gelu.to(g.dtype), g, approximate=approximate)
    return grad_gate.to(gate.dtype), (grad * gelu(g, approximate=approximate)).to(up.dtype)


def _fake(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    check_float(gate, "gate")
    check_operand(up, "up", gate)
    check(
        approximate in ("none", "tanh"),
        lambda: f"approximate must be none or tanh, got {approximate}",
    )
    return torch.empty_like(gate, dtype=torch.promote_types(gate.dtype, up.dtype))


def _backward_fake(
    grad: Tensor, gate: Tensor, up: Tensor, approximate: str
) -> tuple[Tensor, Tensor]:
    check_grad(grad, "grad", _fake(gate, up, approximate))
    return torch.empty_like(gate), torch.empty_like(gate, dtype=up.dtype)


def _samples(make: Maker) -> Iterator[Args]:
    yield *make(2, make.size(1, 20), 80).chunk(2, -1), "tanh"
    tokens = make.size(1, 20)
    yield make(tokens, 37), make(tokens, 37)
    yield make(5, 3).t(), make(3, 1)
    yield make(), make()
    yield make(0, 8), make(0, 8)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "gate", (make(2, 8, dtype=torch.int32), make(2, 8))
    yield "up", (make(2, 8), make(2, 8, dtype=torch.int32))
    yield "up", (make(2, 8), make(2, 7))
    yield "approximate", (make(2, 8), make(2, 8), "sigmoid")


def _workload(make: Maker) -> Args:
    return make.against(
        lambda gate, up, form: gelu(gate, approximate=form) * up,
        *make(2, TOKENS, 3 * HIDDEN),
        "tanh",
    )


_geglu_backward = define_op(
    "pypto::_geglu_backward(Tensor grad, Tensor gate, Tensor up, str approximate)"
    " -> (Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("pointwise.swiglu", "geglu_backward"),
    fake=_backward_fake,
    axes="..., ..., ~... -> ..., ...",
)

define_op(
    'pypto::geglu(Tensor gate, Tensor up, str approximate="none") -> Tensor',
    reference=reference,
    npu=host_wrapper("pointwise.swiglu", "geglu"),
    fake=_fake,
    backward=lambda needs, *values: _geglu_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="..., ~... -> ...",
    workload=_workload,
)
