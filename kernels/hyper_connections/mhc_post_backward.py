"""mhc_post's backward on the NPU. As in the forward, the block's output is one more stream."""

import functools
import math

import pypto
import torch

from pypto_ops.kernels.hyper_connections import _mhc
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    check_size,
    fuse_into_one_task,
    jit_options,
    part_of,
    pto_dtype,
    widened,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.limits import TASK_OPERATIONS

# Fewer where there are many streams.
TILES_PER_TASK = 4


def _pull_back(
    block: _mhc.StreamBlock,
    inputs: list[pypto.Tensor],
    grad_x: pypto.Tensor,
    grad_streams: pypto.Tensor,
    sums: pypto.Tensor,
) -> None:
    """One task. Its channels' share of each gate's gradient goes to ``sums``."""
    all_grads, x, streams, post, comb = inputs
    (start, _, channel), (_, n, span) = block.corner, block.shape
    fuse_into_one_task()
    gates = [block.gates(post, 0), *(block.gates(comb, i) for i in range(n))]
    pypto.set_vec_tile_shapes(*_mhc.stream_tile(n, streams.shape[2]))
    grad, old, new = (widened(block.load(tensor)) for tensor in (all_grads, streams, x))
    sources = [
        (new, grad_x, 0),
        *((part_of(old, 1, i, 1), grad_streams, i) for i in range(n)),
    ]
    for index, (source, out, row) in enumerate(sources):
        gathered = pypto.sum(grad * gates[index], 1, keepdim=True)
        pypto.assemble(cast_to(gathered, out.dtype), [start, row, channel], out)
        dots = pypto.sum(grad * block.spread(source), -1, keepdim=True)
        pypto.assemble(dots, [start, (channel // span * (n + 1) + index) * n, 0], sums)


def _task_shape(n: int, hidden: int) -> list[int]:
    tokens, _, channels = _mhc.stream_tile(n, hidden)
    # A stream costs each tile two broadcasts, two products, three sums, a cast and two stores.
    tiles = min(TILES_PER_TASK, TASK_OPERATIONS // (11 * (n + 1) + 7))
    return [tokens * tiles, n, channels]  # Tiles side by side would share sums, and spill.


@functools.cache
def _kernel(dtype: pypto.DataType, n: int, hidden: int) -> Kernel:
    shape = _task_shape(n, hidden)
    shares = math.ceil(hidden / shape[2]) * (n + 1) * n

    @pypto.frontend.jit(**jit_options())
    def mhc_post_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, n, hidden], dtype),
        x: pypto.Tensor([pypto.DYNAMIC, 1, hidden], dtype),
        streams: pypto.Tensor([pypto.DYNAMIC, n, hidden], dtype),
        post: pypto.Tensor([pypto.DYNAMIC, n, 1], FP32),
        comb: pypto.Tensor([pypto.DYNAMIC, n * n, 1], FP32),
        grad_x: pypto.Tensor([pypto.DYNAMIC, 1, hidden], dtype),
        grad_streams: pypto.Tensor([pypto.DYNAMIC, n, hidden], dtype),
        sums: pypto.Tensor([pypto.DYNAMIC, shares, 1], FP32),
    ):
        _mhc.set_stream_options(n, hidden)
        for start in pypto.loop(0, streams.shape[0], shape[0]):
            for channel in pypto.loop(0, hidden, shape[2]):
                block = _mhc.StreamBlock.of(streams, start, channel, shape)
                _pull_back(block, [grad, x, streams, post, comb], grad_x, grad_streams, sums)

    return mhc_post_backward_kernel


def mhc_post_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    streams: torch.Tensor,
    post: torch.Tensor,
    comb: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    dtype = pto_dtype(streams.dtype)
    operands = _mhc.post_operands(x, streams, post, comb)
    count, n, hidden = operands[1].shape
    shape = count, math.ceil(hidden / _task_shape(n, hidden)[2]), n + 1, n
    check_size(torch.empty(shape, device="meta"))
    grad_x, grad_streams = map(torch.empty_like, operands[:2])
    sums = grad.new_empty(shape, dtype=torch.float32)
    results = grad_x, grad_streams, sums.view(count, -1, 1)
    launch(_kernel(dtype, n, hidden), _mhc.as_tokens(grad), *operands, *results)
    return (
        grad_x.view(x.shape).to(x.dtype),
        grad_streams.view(streams.shape),
        sums[:, :, 0].sum(1).view(post.shape).to(post.dtype),
        sums[:, :, 1:].sum(1).view(comb.shape).to(comb.dtype),
    )
