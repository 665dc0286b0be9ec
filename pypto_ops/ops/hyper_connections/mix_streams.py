"""The mean of gated residual streams, which is a block's input in Qwen4."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.hyper_connections._streams import LONG_SHAPES, apart, checked_width
from pypto_ops.ops.shared.common import check_float, check_grad, check_shape, widen
from pypto_ops.ops.shared.workloads import HIDDEN, TOKENS


def reference(streams: Tensor, logits: Tensor, count: int) -> Tensor:
    return (apart(logits, count).sigmoid() * apart(streams, count)).mean(-2).to(streams.dtype)


def _backward_reference(
    grad: Tensor, streams: Tensor, logits: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    gates = apart(logits, count).sigmoid()
    passed = widen(grad).unsqueeze(-2) / count * gates
    for_logits = passed * apart(streams, count) * (1 - gates)
    return passed.flatten(-2).to(streams.dtype), for_logits.flatten(-2).to(logits.dtype)


def _fake(streams: Tensor, logits: Tensor, count: int) -> Tensor:
    hidden = checked_width(streams, "streams", count)
    check_float(logits, "logits")
    check_shape(logits, "logits", streams.shape)
    return streams.new_empty([*streams.shape[:-1], hidden])


def _backward_fake(
    grad: Tensor, streams: Tensor, logits: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    check_grad(grad, "grad", _fake(streams, logits, count))
    return streams.new_empty(streams.shape), logits.new_empty(logits.shape)


def make_arguments(make: Maker, *shape: int) -> Args:
    *tokens, count, hidden = shape
    return make(*tokens, count * hidden), make(*tokens, count * hidden), count


def _samples(make: Maker) -> Iterator[Args]:
    hidden = make.size(33, 80)
    yield make_arguments(make, 2, make.size(1, 5), 3, hidden)
    yield make_arguments(make, 3, hidden)
    yield make_arguments(make, 0, 3, hidden)
    if make.long:
        yield from (make_arguments(make, *shape) for shape in LONG_SHAPES)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "streams", (make(), make(), 1)
    yield "streams", (make(2, 8, dtype=torch.int32), make(2, 8), 4)
    yield "streams", (make(2, 8), make(2, 8), 3)
    yield "streams", (make(2, 0), make(2, 0), 4)
    yield "logits", (make(2, 8), make(1, 8), 4)
    yield "logits", (make(2, 8), make(2, 8, dtype=torch.int32), 4)
    yield "count", (make(2, 8), make(2, 8), 0)


_mix_streams_backward = define_op(
    "pypto::_mix_streams_backward(Tensor grad, Tensor streams, Tensor logits, int count)"
    " -> (Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("hyper_connections.streams", "mix_streams_backward"),
    fake=_backward_fake,
    axes="... _, ... _, ... _ -> ... _, ... _",
)

define_op(
    "pypto::mix_streams(Tensor streams, Tensor logits, int count) -> Tensor",
    reference=reference,
    npu=host_wrapper("hyper_connections.streams", "mix_streams"),
    fake=_fake,
    backward=lambda needs, *values: _mix_streams_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, ... _ -> ... _",
    workload=lambda make: make_arguments(make, TOKENS, 4, HIDDEN),
)
