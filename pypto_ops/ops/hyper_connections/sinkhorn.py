"""Sinkhorn normalisation, which makes the mixing matrices of mHC doubly stochastic."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import (
    check,
    check_float,
    check_grad,
    check_not_negative,
    widen,
)

LARGEST_MATRIX = 1024
MOST_ITERS = 10_000


def _axes(num_iters: int) -> list[int]:
    return [-2] + [-1, -2] * (num_iters - 1)


def reference(x: Tensor, num_iters: int, eps: float) -> Tensor:
    c = widen(x).softmax(-1) + eps
    for axis in _axes(num_iters):
        c = c / (c.sum(axis, keepdim=True) + eps)
    return c.to(x.dtype)


def backward_reference(grad: Tensor, x: Tensor, num_iters: int, eps: float) -> Tensor:
    p = widen(x).softmax(-1)
    c, g, tape = p + eps, widen(grad), []
    for axis in _axes(num_iters):
        total = c.sum(axis, keepdim=True) + eps
        c = c / total
        tape.append((axis, c, total))
    for axis, c, total in reversed(tape):
        g = (g - (g * c).sum(axis, keepdim=True)) / total
    return (p * (g - (g * p).sum(-1, keepdim=True))).to(x.dtype)


def check_rounds(n: int, name: str, num_iters: int, eps: float) -> None:
    """Checks what every op with Sinkhorn rounds takes. `name` is the argument that n comes from."""
    check(
        n <= LARGEST_MATRIX,
        lambda: f"{name} gives matrices of size {n}; the limit is {LARGEST_MATRIX}",
    )
    check(
        1 <= num_iters <= MOST_ITERS,
        lambda: f"num_iters must be between 1 and {MOST_ITERS}, got {num_iters}",
    )
    check_not_negative(eps, "eps")


def _fake(x: Tensor, num_iters: int, eps: float) -> Tensor:
    check_float(x, "x")
    check(
        x.dim() >= 2 and x.shape[-1] == x.shape[-2],
        lambda: f"x must have shape [..., n, n], got {list(x.shape)}",
    )
    check_rounds(x.shape[-1], "x", num_iters, eps)
    return x.new_empty(x.shape)


def _backward_fake(grad: Tensor, x: Tensor, num_iters: int, eps: float) -> Tensor:
    result = _fake(x, num_iters, eps)
    check_grad(grad, "grad", x)
    return result


def _samples(make: Maker) -> Iterator[Args]:
    yield (make(make.size(2, 40), 4, 4),)
    yield make(2, make.size(1, 20), 2, 2), 5, 1e-3
    yield make(make.size(1, 20), 8, 8), 2
    yield make(3, 3), 1, 0.0
    yield make(2, 17, 17), 2
    yield (make(0, 4, 4),)
    if make.long:
        yield (make(400, 4, 4),)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "x", (make(4),)
    yield "x", (make(3, 4),)
    yield "x", (make(4, 4, dtype=torch.int32),)
    yield "x", (make(1, 1).expand(LARGEST_MATRIX + 1, LARGEST_MATRIX + 1),)
    yield "num_iters", (make(4, 4), 0)
    yield "num_iters", (make(4, 4), 2**40)
    yield "eps", (make(4, 4), 20, -1.0)
    yield "eps", (make(4, 4), 20, float("nan"))


_sinkhorn_backward = define_op(
    "pypto::_sinkhorn_backward(Tensor grad, Tensor x, int num_iters, float eps) -> Tensor",
    reference=backward_reference,
    npu=host_wrapper("hyper_connections.sinkhorn", "sinkhorn_backward"),
    fake=_backward_fake,
    axes="... _ _, ... _ _ -> ... _ _",
)

define_op(
    "pypto::sinkhorn(Tensor x, int num_iters=20, float eps=1e-6) -> Tensor",
    reference=reference,
    npu=host_wrapper("hyper_connections.sinkhorn", "sinkhorn"),
    fake=_fake,
    backward=lambda needs, *values: _sinkhorn_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _ _ -> ... _ _",
    workload=lambda make: (make(8192, 4, 4, dtype=torch.float32),),
)
