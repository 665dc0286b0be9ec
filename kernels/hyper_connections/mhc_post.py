"""mhc_post on the NPU. The block's output is one more stream, and post one more row of comb."""

import functools
import math

import pypto
import torch

from pypto_ops.kernels.hyper_connections import _mhc
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    fuse_into_one_task,
    jit_options,
    largest_divisor,
    part_of,
    pto_dtype,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.limits import TASK_OPERATIONS

# Fewer where there are many streams. The tokens that are left over go one tile's worth to a task.
TILES_PER_TASK = 8


def _mix(block: _mhc.StreamBlock, inputs: list[pypto.Tensor], out: pypto.Tensor) -> None:
    """One task's block of ``out``: each old stream is spread over the new ones, and weighted."""
    x, streams, post, comb = inputs
    _, n, hidden = streams.shape
    fuse_into_one_task()
    written, mixed = block.gates(post, 0), [block.gates(comb, i) for i in range(n)]
    pypto.set_vec_tile_shapes(*_mhc.stream_tile(n, hidden))
    old, new = (cast_to(block.load(tensor), FP32) for tensor in (streams, x))
    total = block.spread(new) * written
    for i in range(n):
        total = total + block.spread(part_of(old, 1, i, 1)) * mixed[i]
    pypto.assemble(cast_to(total, out.dtype), block.corner, out)


@functools.cache
def _kernel(dtype: pypto.DataType, n: int, hidden: int) -> Kernel:
    short, _, channels = _mhc.stream_tile(n, hidden)
    # A stream costs each tile two broadcasts, a product and a sum, and the task its gates' load.
    tiles = min(TILES_PER_TASK, TASK_OPERATIONS // (5 * (n + 1) + 10))
    across = largest_divisor(math.ceil(hidden / channels), tiles)
    long, span = short * (tiles // across), channels * across

    @pypto.frontend.jit(**jit_options())
    def mhc_post_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, 1, hidden], dtype),
        streams: pypto.Tensor([pypto.DYNAMIC, n, hidden], dtype),
        post: pypto.Tensor([pypto.DYNAMIC, n, 1], FP32),
        comb: pypto.Tensor([pypto.DYNAMIC, n * n, 1], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, n, hidden], dtype),
    ):
        _mhc.set_stream_options(n, hidden)
        tokens, inputs = streams.shape[0], [x, streams, post, comb]
        for start in pypto.loop(0, tokens // long * long, long):
            for channel in pypto.loop(0, hidden, span):
                _mix(_mhc.StreamBlock.of(streams, start, channel, [long, n, span]), inputs, out)
        for start in pypto.loop(tokens // long * long, tokens, short):
            for channel in pypto.loop(0, hidden, span):
                _mix(_mhc.StreamBlock.of(streams, start, channel, [short, n, span]), inputs, out)

    return mhc_post_kernel


def mhc_post(
    x: torch.Tensor, streams: torch.Tensor, post: torch.Tensor, comb: torch.Tensor
) -> torch.Tensor:
    dtype = pto_dtype(streams.dtype)
    operands = _mhc.post_operands(x, streams, post, comb)
    out = torch.empty_like(operands[1])
    launch(_kernel(dtype, *streams.shape[-2:]), *operands, out)
    return out.view(streams.shape)
