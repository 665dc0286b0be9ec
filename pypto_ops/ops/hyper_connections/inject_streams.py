"""Adds a block's output to each residual stream with a weight of its own, as Qwen4 does."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.hyper_connections._streams import LONG_SHAPES, apart, checked_width
from pypto_ops.ops.shared.common import check, check_float, check_shape, widen
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS


def reference(x: Tensor, streams: Tensor, weights: Tensor) -> Tensor:
    added = widen(x).unsqueeze(-2) * widen(weights).unsqueeze(-1)
    return (widen(streams) + added.flatten(-2)).to(streams.dtype)


def _backward_reference(grad: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    each = apart(grad, weights.shape[-1])
    return (
        (each * widen(weights).unsqueeze(-1)).sum(-2).to(x.dtype),
        (each * widen(x).unsqueeze(-2)).sum(-1).to(weights.dtype),
    )


def _check(x: Tensor, streams: Tensor, name: str, weights: Tensor) -> None:
    """`name` is what errors call `streams`: the backward passes their gradient here."""

    def message() -> str:
        return f"weights must have shape [..., count], with count >= 1, got {list(weights.shape)}"

    check_float(weights, "weights")
    check(weights.dim() >= 1, message)
    check(weights.shape[-1] >= 1, message)
    hidden = checked_width(streams, name, weights.shape[-1])
    check_shape(weights, "weights", [*streams.shape[:-1], weights.shape[-1]])
    check_float(x, "x")
    check_shape(x, "x", [*streams.shape[:-1], hidden])


def _fake(x: Tensor, streams: Tensor, weights: Tensor) -> Tensor:
    _check(x, streams, "streams", weights)
    return streams.new_empty(streams.shape)


def _backward_fake(grad: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    _check(x, grad, "grad", weights)
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _gradients(needs: Sequence[bool], grad: Tensor, x: Tensor, weights: Tensor) -> Args:
    grad_x, grad_weights = _inject_streams_backward(grad, x, weights)
    return grad_x, grad, grad_weights


def make_arguments(make: Maker, *shape: int) -> Args:
    *tokens, count, hidden = shape
    return make(*tokens, hidden), make(*tokens, count * hidden), make(*tokens, count)


def _samples(make: Maker) -> Iterator[Args]:
    hidden = make.size(33, 80)
    yield make_arguments(make, 2, make.size(1, 5), 3, hidden)
    yield make_arguments(make, 3, hidden)
    yield make_arguments(make, 0, 3, hidden)
    if make.long:
        yield from (make_arguments(make, *shape) for shape in LONG_SHAPES)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, streams, weights = make_arguments(make, 3, 4, 8)
    yield "streams", (x, make(3, 30), weights)
    yield "streams", (x, make(3, 32, dtype=torch.int32), weights)
    yield "x", (make(3, 7), streams, weights)
    yield "x", (make(3, 8, dtype=torch.int32), streams, weights)
    yield "weights", (x, streams, make())
    yield "weights", (x, streams, make(3, 0))
    yield "weights", (x, streams, make(1, 4))
    yield "weights", (x, streams, make(3, 4, dtype=torch.int32))


_inject_streams_backward = define_op(
    "pypto::_inject_streams_backward(Tensor grad, Tensor x, Tensor weights) -> (Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("hyper_connections.streams", "inject_streams_backward"),
    fake=_backward_fake,
    axes="... _, ... _, ... _ -> ... _, ... _",
)

define_op(
    "pypto::inject_streams(Tensor x, Tensor streams, Tensor weights) -> Tensor",
    reference=reference,
    npu=host_wrapper("hyper_connections.streams", "inject_streams"),
    fake=_fake,
    save=lambda x, streams, weights: (x, weights),
    backward=_gradients,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, ... _, ... _ -> ... _",
    workload=lambda make: make_arguments(make, TOKENS, 4, HIDDEN),
)
