"""mix_streams and inject_streams on the NPU, with the backward of each, on mHC's tiles."""

import functools
import math
from collections.abc import Callable

import pypto
import torch

from pypto_ops.kernels.hyper_connections import _mhc
from pypto_ops.kernels.hyper_connections._mhc import StreamBlock
from pypto_ops.kernels.pointwise import _gating
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    dtypes_of,
    fuse_into_one_task,
    jit_options,
    sigmoid_divisor,
    widened,
)
from pypto_ops.npu.launch import Kernel, launch

TILES_PER_STEP = 4

Tensor = torch.Tensor


def _each_block(streams: pypto.Tensor, write: Callable[[StreamBlock], None]) -> None:
    """Opens the loops over ``[tokens, count, hidden]``."""
    tokens, count, hidden = streams.shape
    tile = _mhc.stream_tile(count, hidden)
    shape = [tile[0] * TILES_PER_STEP, *tile[1:]]
    for start in pypto.loop(0, tokens, shape[0]):
        for channel in pypto.loop(0, hidden, shape[2]):
            fuse_into_one_task()
            _mhc.set_stream_options(count, hidden)
            pypto.set_vec_tile_shapes(*tile)
            write(StreamBlock.of(streams, start, channel, shape))


def _store(value: pypto.Tensor, block: StreamBlock, out: pypto.Tensor) -> None:
    pypto.assemble(cast_to(value, out.dtype), block.corner, out)


def _weights_of(block: StreamBlock, weights: pypto.Tensor) -> pypto.Tensor:
    tile = pypto.get_vec_tile_shapes()
    loaded = block.gates(weights, 0)
    pypto.set_vec_tile_shapes(*tile)
    return loaded


def write_mix(streams: pypto.Tensor, logits: pypto.Tensor, out: pypto.Tensor) -> None:
    """``out`` has one stream."""

    def write(block: StreamBlock) -> None:
        value, logit = (cast_to(block.load(each), FP32) for each in (streams, logits))
        total = pypto.sum(value / sigmoid_divisor(logit), 1, keepdim=True)
        _store(total * (1 / streams.shape[1]), block, out)

    _each_block(streams, write)


def write_injection(
    x: pypto.Tensor, streams: pypto.Tensor, weights: pypto.Tensor, out: pypto.Tensor
) -> None:
    """``x`` has one stream, and ``weights`` is fp32 ``[tokens, count, 1]``."""

    def write(block: StreamBlock) -> None:
        shares = _weights_of(block, weights)
        new, old = (cast_to(block.load(each), FP32) for each in (x, streams))
        _store(block.spread(new) * shares + old, block, out)

    _each_block(streams, write)


def _write_mix_gradients(inputs: list[pypto.Tensor], outputs: list[pypto.Tensor]) -> None:
    grad, streams, logits = inputs

    def write(block: StreamBlock) -> None:
        share = block.spread(cast_to(block.load(grad), FP32) * (1 / streams.shape[1]))
        logit, value = (cast_to(block.load(each), FP32) for each in (logits, streams))
        for_logits, for_streams = _gating.sigmoid_gradients(share, logit, value)
        _store(for_streams, block, outputs[0])
        _store(for_logits, block, outputs[1])

    _each_block(streams, write)


def _write_injection_gradients(
    inputs: list[pypto.Tensor], grad_x: pypto.Tensor, sums: pypto.Tensor
) -> None:
    """Each block's channels add a share of the weights' gradient to ``sums``."""
    grad, x, weights = inputs

    def write(block: StreamBlock) -> None:
        (start, _, channel), (_, count, span) = block.corner, block.shape
        shares = _weights_of(block, weights)
        each, new = (widened(block.load(tensor)) for tensor in (grad, x))
        _store(pypto.sum(each * shares, 1, keepdim=True), block, grad_x)
        dots = pypto.sum(each * block.spread(new), -1, keepdim=True)
        pypto.assemble(dots, [start, channel // span * count, 0], sums)

    _each_block(grad, write)


def _parts(count: int, hidden: int) -> int:
    """The blocks into which a token's channels are cut."""
    return math.ceil(hidden / _mhc.stream_tile(count, hidden)[2])


@functools.cache
def _mix_kernel(count: int, hidden: int, *dtypes: pypto.DataType) -> Kernel:
    dtype, logits_dtype = dtypes

    @pypto.frontend.jit(**jit_options())
    def mix_streams_kernel(
        streams: pypto.Tensor([pypto.DYNAMIC, count, hidden], dtype),
        logits: pypto.Tensor([pypto.DYNAMIC, count, hidden], logits_dtype),
        out: pypto.Tensor([pypto.DYNAMIC, 1, hidden], dtype),
    ):
        write_mix(streams, logits, out)

    return mix_streams_kernel


@functools.cache
def _mix_backward_kernel(count: int, hidden: int, *dtypes: pypto.DataType) -> Kernel:
    dtype, logits_dtype = dtypes

    @pypto.frontend.jit(**jit_options())
    def mix_streams_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, 1, hidden], dtype),
        streams: pypto.Tensor([pypto.DYNAMIC, count, hidden], dtype),
        logits: pypto.Tensor([pypto.DYNAMIC, count, hidden], logits_dtype),
        grad_streams: pypto.Tensor([pypto.DYNAMIC, count, hidden], dtype),
        grad_logits: pypto.Tensor([pypto.DYNAMIC, count, hidden], logits_dtype),
    ):
        _write_mix_gradients([grad, streams, logits], [grad_streams, grad_logits])

    return mix_streams_backward_kernel


@functools.cache
def _inject_kernel(count: int, hidden: int, *dtypes: pypto.DataType) -> Kernel:
    x_dtype, dtype = dtypes

    @pypto.frontend.jit(**jit_options())
    def inject_streams_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, 1, hidden], x_dtype),
        streams: pypto.Tensor([pypto.DYNAMIC, count, hidden], dtype),
        weights: pypto.Tensor([pypto.DYNAMIC, count, 1], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, count, hidden], dtype),
    ):
        write_injection(x, streams, weights, out)

    return inject_streams_kernel


@functools.cache
def _inject_backward_kernel(count: int, hidden: int, *dtypes: pypto.DataType) -> Kernel:
    (x_dtype, dtype), shares = dtypes, _parts(count, hidden) * count

    @pypto.frontend.jit(**jit_options())
    def inject_streams_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, count, hidden], dtype),
        x: pypto.Tensor([pypto.DYNAMIC, 1, hidden], x_dtype),
        weights: pypto.Tensor([pypto.DYNAMIC, count, 1], FP32),
        grad_x: pypto.Tensor([pypto.DYNAMIC, 1, hidden], x_dtype),
        sums: pypto.Tensor([pypto.DYNAMIC, shares, 1], FP32),
    ):
        _write_injection_gradients([grad, x, weights], grad_x, sums)

    return inject_streams_backward_kernel


def as_streams(tensor: Tensor, count: int) -> Tensor:
    """``[..., count * hidden]`` as a contiguous ``[tokens, count, hidden]``."""
    return _mhc.as_tokens(tensor.unflatten(-1, (count, -1)))


def _as_columns(weights: Tensor) -> Tensor:
    dtypes_of(weights)
    return as_streams(weights.float(), weights.shape[-1])


def mix_streams(streams: Tensor, logits: Tensor, count: int) -> Tensor:
    hidden = streams.shape[-1] // count
    kernel = _mix_kernel(count, hidden, *dtypes_of(streams, logits))
    inputs = as_streams(streams, count), as_streams(logits, count)
    out = streams.new_empty(*streams.shape[:-1], hidden)
    launch(kernel, *inputs, as_streams(out, 1))
    return out


def mix_streams_backward(
    grad: Tensor, streams: Tensor, logits: Tensor, count: int
) -> tuple[Tensor, ...]:
    kernel = _mix_backward_kernel(count, grad.shape[-1], *dtypes_of(streams, logits))
    inputs = as_streams(streams, count), as_streams(logits, count)
    results = [torch.empty_like(each) for each in inputs]
    launch(kernel, as_streams(grad, 1), *inputs, *results)
    return tuple(each.view(streams.shape) for each in results)


def inject_streams(x: Tensor, streams: Tensor, weights: Tensor) -> Tensor:
    count = weights.shape[-1]
    kernel = _inject_kernel(count, x.shape[-1], *dtypes_of(x, streams))
    old = as_streams(streams, count)
    out = torch.empty_like(old)
    launch(kernel, as_streams(x, 1), old, _as_columns(weights), out)
    return out.view(streams.shape)


def inject_streams_backward(grad: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    count, hidden = weights.shape[-1], x.shape[-1]
    kernel = _inject_backward_kernel(count, hidden, *dtypes_of(x, grad))
    inputs = as_streams(grad, count), as_streams(x, 1), _as_columns(weights)
    tokens, grad_x = len(inputs[0]), x.new_empty(x.shape)
    sums = x.new_empty(tokens, _parts(count, hidden), count, dtype=torch.float32)
    launch(kernel, *inputs, as_streams(grad_x, 1), sums.view(tokens, -1, 1))
    return grad_x, sums.sum(1).view(weights.shape).to(weights.dtype)
