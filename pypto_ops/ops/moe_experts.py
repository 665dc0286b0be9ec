"""A mixture of experts: each token through its chosen gated MLPs, and their weighted sum."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops import geglu, swiglu
from pypto_ops.ops._common import (
    check,
    check_dtype,
    check_float,
    check_grad,
    check_not_negative,
    check_shape,
    widen,
)
from pypto_ops.ops._workloads import HIDDEN

# The NPU's kernels unroll an expert's tiles, and their compile time grows with this size.
LARGEST_NPU_INNER = 4096


class _Groups:
    """Sorts out the rows of a `[..., top_k, size]` tensor by their experts.

    `torch.func` takes no shape that depends on values. There, every expert gets all the rows, with
    zeros for those of the others.
    """

    def __init__(self, experts: Tensor, count: int) -> None:
        self.shape, flat = experts.shape, experts.flatten()
        self.masks = None
        if torch._C._are_functorch_transforms_active():
            self.masks = torch.eye(count, dtype=torch.bool, device=flat.device)
            self.masks = self.masks.index_select(1, flat)[..., None]
            return
        outside = flat[(flat < 0) | (flat >= count)]
        check(
            not len(outside),
            lambda: f"experts must be from 0 to {count - 1}, got {int(outside[0])}",
        )
        self.order = flat.argsort(stable=True)
        self.sizes = flat.bincount(minlength=count).tolist()

    def _split(self, rows: Tensor) -> Sequence[Tensor]:
        rows = rows.expand(*self.shape, -1).flatten(0, -2)
        if self.masks is None:
            return rows[self.order].split(self.sizes)
        return [rows.where(mask, 0) for mask in self.masks]

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its expert's matrix."""
        parts = [part @ matrix for part, matrix in zip(self._split(rows), matrices, strict=True)]
        if self.masks is None:
            products = torch.cat(parts)[self.order.argsort()]
        else:
            products = torch.stack(parts).where(self.masks, 0).sum(0)
        return products.reshape(*self.shape, matrices.shape[2])

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, the sum of its rows' outer products."""
        pairs = zip(self._split(left), self._split(right), strict=True)
        return torch.stack([a.T @ b for a, b in pairs])


def gated(gate: Tensor, up: Tensor, limit: float | None, activation: str) -> Tensor:
    if activation == "silu":
        return swiglu.reference(gate, up, limit)
    return geglu.reference(gate, up, "tanh" if activation == "gelu_tanh" else "none")


def _gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None, activation: str
) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        return swiglu.backward_reference(grad, gate, up, limit)
    return geglu.backward_reference(grad, gate, up, "tanh")


def _gate_and_up(groups: _Groups, x: Tensor, gate_up: Tensor) -> Sequence[Tensor]:
    return groups.times(x[..., None, :], gate_up.mT).split([gate_up.shape[1] // 2] * 2, -1)


def reference(
    x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *options: Any
) -> Tensor:
    groups = _Groups(experts, gate_up.shape[0])
    gate, up = _gate_and_up(groups, x, gate_up)
    hidden = gated(gate, up, *options)
    results = widen(groups.times(hidden, down.mT))
    return (results * weights.to(results.dtype)[..., None]).sum(-2).to(x.dtype)


def backward_reference(
    grad: Tensor,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    frozen: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    groups, grad = _Groups(experts, gate_up.shape[0]), grad[..., None, :]
    gate, up = _gate_and_up(groups, x, gate_up)
    hidden, pulled = widen(gated(gate, up, *options)), widen(groups.times(grad, down))
    shares = weights.to(hidden.dtype)[..., None]
    grad_both = torch.cat(_gate_gradients(pulled * shares, gate, up, *options), -1)
    return (
        widen(groups.times(grad_both, gate_up)).sum(-2).to(x.dtype),
        (pulled * hidden).sum(-1).to(weights.dtype),
        gate_up[:0].clone() if frozen else groups.outer_sums(grad_both, x[..., None, :]),
        down[:0].clone() if frozen else groups.outer_sums(grad, (hidden * shares).to(x.dtype)),
    )


def _backward(needs: Sequence[bool], grad: Tensor, *args: Any) -> Args:
    frozen = not (needs[3] or needs[4])
    grad_x, *others = _moe_experts_backward(grad, *args[:5], frozen, *args[5:])
    return grad_x, None, *others


def _fake(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: float | None,
    activation: str,
) -> Tensor:
    check_float(x, "x")
    check_dtype(experts, "experts", torch.int64)
    check_float(weights, "weights")
    check_dtype(gate_up, "gate_up", x.dtype)
    check_dtype(down, "down", x.dtype)
    check(x.dim() >= 1, lambda: "x must have shape [..., hidden], got []")
    check(experts.dim() >= 1, lambda: "experts must have shape [..., top_k], got []")
    check_shape(experts, "experts", (*x.shape[:-1], experts.shape[-1]))
    check_shape(weights, "weights", experts.shape)
    check(
        down.dim() == 3 and down.shape[0] > 0,
        lambda: (
            f"down must have shape [experts, hidden, inner], with an expert, got {list(down.shape)}"
        ),
    )
    count, _, inner = down.shape
    check_shape(down, "down", (count, x.shape[-1], inner))
    check_shape(gate_up, "gate_up", (count, 2 * inner, x.shape[-1]))
    check(
        activation in ("silu", "gelu_tanh"),
        lambda: f'activation must be "silu" or "gelu_tanh", got "{activation}"',
    )
    if limit is not None:
        check(activation == "silu", lambda: 'limit is only for the activation "silu"')
        check_not_negative(limit, "limit")
    return x.new_empty(x.shape)


def _backward_fake(
    grad: Tensor,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    frozen: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    check_grad(grad, "grad", _fake(x, experts, weights, gate_up, down, *options))
    count = 0 if frozen else down.shape[0]
    matrices = (x.new_empty(count, *tensor.shape[1:]) for tensor in (gate_up, down))
    return x.new_empty(x.shape), weights.new_empty(weights.shape), *matrices


def _product_flops(experts: Tensor, down: Tensor) -> int:
    """One of the gate, up and down products."""
    return 2 * experts.numel() * down.shape[1] * down.shape[2]


def _backward_flops(grad: Tensor, *args: Any) -> int:
    """Gate and up again, then the gradients of each product's input and of its matrix."""
    _, experts, _, _, down, frozen, *_ = args
    return (5 if frozen else 8) * _product_flops(experts, down)


def make_layer(
    make: Maker, *tokens: int, count: int = 5, hidden: int = 48, inner: int = 32, top_k: int = 2
) -> Args:
    return (
        make(*tokens, hidden),
        make(*tokens, count, dtype=torch.float32).topk(top_k).indices,
        make(*tokens, top_k),
        make(count, 2 * inner, hidden) / math.sqrt(hidden),
        make(count, hidden, inner) / math.sqrt(inner),
    )


def _samples(make: Maker) -> Iterator[Args]:
    yield make_layer(make, make.size(3, 12))
    yield make_layer(make, 1, 2)
    x, experts, *rest = make_layer(make, make.size(65, 80))
    yield x, torch.full_like(experts, 3), *rest
    odd = make_layer(
        make, make.size(1, 9), hidden=make.size(1, 15), inner=make.size(1, 40), top_k=3
    )
    yield make.falls_back(*odd, 0.75)
    yield make.falls_back(*odd, None, "gelu_tanh")
    yield make_layer(make, 0)
    if make.long:
        x, experts, *rest = make_layer(make, 390)
        yield x, experts.clamp(2, 3).where(experts != 3, 2), *rest


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, experts, weights, gate_up, down = make_layer(make, 3)
    yield "x", (x.int(), experts, weights, gate_up.int(), down.int())
    yield "x", (make(), experts, weights, gate_up, down)
    yield "experts", (x, experts.float(), weights, gate_up, down)
    yield "experts", (x, experts[:2], weights[:2], gate_up, down)
    yield "weights", (x, experts, weights[:, :1], gate_up, down)
    yield "weights", (x, experts, experts, gate_up, down)
    yield "gate_up", (x, experts, weights, gate_up[:4], down)
    yield "gate_up", (x, experts, weights, gate_up[:, :32], down)
    yield "gate_up", (x, experts, weights, gate_up.int(), down)
    yield "down", (x, experts, weights, gate_up, down.mT)
    yield "down", (x, experts, weights, gate_up[:0], down[:0])
    yield "limit", (x, experts, weights, gate_up, down, -1.0)
    yield "limit", (x, experts, weights, gate_up, down, 1.0, "gelu_tanh")
    yield "activation", (x, experts, weights, gate_up, down, None, "relu")


_INPUTS = "... _, ... _, ... _, _ _ _, _ _ _"

_moe_experts_backward = define_op(
    "pypto::_moe_experts_backward(Tensor grad, Tensor x, Tensor experts, Tensor weights,"
    " Tensor gate_up, Tensor down, bool frozen, float? limit, str activation)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("moe_experts_backward", "moe_experts_backward"),
    fake=_backward_fake,
    axes=f"... _, {_INPUTS} -> ... _, ... _, _ _ _, _ _ _",
    flops=_backward_flops,
)

define_op(
    "pypto::moe_experts(Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down,"
    ' float? limit=None, str activation="silu") -> Tensor',
    reference=reference,
    npu=host_wrapper("moe_experts", "moe_experts"),
    fake=_fake,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_INPUTS} -> ... _",
    autocast=("x", "gate_up", "down"),
    flops=lambda x, experts, weights, gate_up, down, *_: 3 * _product_flops(experts, down),
    workload=lambda make: make_layer(make, 1, count=8, hidden=HIDDEN, inner=HIDDEN // 2, top_k=4),
)
