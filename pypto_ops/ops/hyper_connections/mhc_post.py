"""The step of mHC after a block: its output and the old streams are mixed into new streams."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.hyper_connections.mhc_pre import MOST_STREAMS, check_streams
from pypto_ops.ops.shared.common import check_float, check_grad, check_shape, widen
from pypto_ops.ops.shared.workloads import HIDDEN, ROWS, TOKENS


def reference(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    wide = widen(streams)
    written = post.to(wide.dtype).unsqueeze(-1) * x.to(streams.dtype).unsqueeze(-2)
    return (written + comb.to(wide.dtype).mT @ wide).to(streams.dtype)


def _backward_reference(
    grad: Tensor, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, ...]:
    g = widen(grad)
    return (
        (post.to(g.dtype).unsqueeze(-1) * g).sum(-2).to(streams.dtype).to(x.dtype),
        (comb.to(g.dtype) @ g).to(streams.dtype),
        (g * x.to(streams.dtype).unsqueeze(-2)).sum(-1).to(post.dtype),
        (widen(streams) @ g.mT).to(comb.dtype),
    )


def _fake(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    check_streams(streams)
    *tokens, n, hidden = streams.shape
    for tensor, name, shape in (x, "x", [hidden]), (post, "post", [n]), (comb, "comb", [n, n]):
        check_float(tensor, name)
        check_shape(tensor, name, tokens + shape)
    return streams.new_empty(streams.shape)


def _backward_fake(
    grad: Tensor, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, ...]:
    _fake(x, streams, post, comb)
    check_grad(grad, "grad", streams)
    return tuple(tensor.new_empty(tensor.shape) for tensor in (x, streams, post, comb))


def _arguments(make: Maker, *shape: int, gates: torch.dtype | None = None) -> Args:
    *tokens, n, hidden = shape
    post, comb = make(*tokens, n, dtype=gates), make(*tokens, n, n, dtype=gates)
    return make(*tokens, hidden), make(*shape), post, comb


def _samples(make: Maker) -> Iterator[Args]:
    wide = torch.promote_types(make.dtype, torch.float32)
    yield _arguments(make, make.size(2, 20), 4, 8, gates=wide)
    yield _arguments(make, 2, make.size(1, 5), 5, make.size(65, 140))
    yield _arguments(make, 1, 3)
    yield _arguments(make, 0, 4, 8)
    if make.long:
        yield _arguments(make, 373, 4, 8, gates=wide)
        yield _arguments(make, 15, 8, 4100)  # Each token's channels take several tasks.


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, streams, post, comb = _arguments(make, 3, 4, 8)
    yield "streams", (x, make(8), post, comb)
    yield "streams", (x, make(3, 4, 8, dtype=torch.int32), post, comb)
    yield "streams", _arguments(make, 1, MOST_STREAMS + 1, 2)
    yield "x", (make(3, 7), streams, post, comb)
    yield "x", (make(3, 8, dtype=torch.int32), streams, post, comb)
    yield "post", (x, streams, make(2, 4), comb)
    yield "comb", (x, streams, post, make(3, 16))


def _workload(make: Maker) -> Args:
    post, comb = make(TOKENS, 4, dtype=torch.float32), make(TOKENS, 4, 4, dtype=torch.float32)
    return make(*ROWS), make(TOKENS, 4, HIDDEN), post, comb


def _flops(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> int:
    return 2 * streams.numel() * comb.shape[-1]


_INPUTS = "... _, ... _ _, ... _, ... _ _"


_mhc_post_backward = define_op(
    "pypto::_mhc_post_backward(Tensor grad, Tensor x, Tensor streams, Tensor post, Tensor comb)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("hyper_connections.mhc_post_backward", "mhc_post_backward"),
    fake=_backward_fake,
    axes=f"... _ _, {_INPUTS} -> {_INPUTS}",
    flops=lambda grad, *args: 2 * _flops(*args),
)

define_op(
    "pypto::mhc_post(Tensor x, Tensor streams, Tensor post, Tensor comb) -> Tensor",
    reference=reference,
    npu=host_wrapper("hyper_connections.mhc_post", "mhc_post"),
    fake=_fake,
    backward=lambda needs, *values: _mhc_post_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_INPUTS} -> ... _ _",
    flops=_flops,
    workload=_workload,
)
