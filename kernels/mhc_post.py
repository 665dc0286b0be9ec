"""mhc_post on the NPU. The block's output is one more stream, and post one more row of comb."""

import functools
import math

import pypto
import torch

from pypto_ops.kernels import _mhc
from pypto_ops.kernels._common import (
    FP32,
    TASK_OPERATIONS,
    cast_to,
    fuse_into_one_task,
    jit_options,
    largest_divisor,
    part_of,
    pto_dtype,
)
from pypto_ops.npu.launch import Kernel, launch

# Fewer where there are many streams. The tokens that are left over go one tile's worth to a task.
TILES_PER_TASK = 8


def _mix(
    x: pypto.Tensor,
    streams: pypto.Tensor,
    post: pypto.Tensor,
    comb: pypto.Tensor,
    out: pypto.Tensor,
    corner: list[pypto.SymInt],
    shape: list[int],
) -> None:
    """One task's block of ``out``: each old stream is spread over the new ones, and weighted."""
    (start, _, channel), (count, n, span) = corner, shape
    tokens, _, hidden = streams.shape
    valid = [(tokens - start).min(count), n, (hidden - channel).min(span)]

    def gates(table: pypto.Tensor, row: int) -> pypto.Tensor:
        block = pypto.view(table, [count, n, 1], [start, row * n, 0], valid_shape=[valid[0], n, 1])
        return _mhc.shared_gates(block, count)

    def load(tensor: pypto.Tensor) -> pypto.Tensor:
        rows = tensor.shape[1]
        extent = [valid[0], rows, valid[2]]
        return cast_to(pypto.view(tensor, [count, rows, span], corner, valid_shape=extent), FP32)

    fuse_into_one_task()
    written, mixed = gates(post, 0), [gates(comb, i) for i in range(n)]
    pypto.set_vec_tile_shapes(*_mhc.stream_tile(n, hidden))

    def spread(stream: pypto.Tensor) -> pypto.Tensor:
        return stream if n == 1 else pypto.expand_clone(stream, shape, valid_shape=valid)

    old, total = load(streams), spread(load(x)) * written
    for i in range(n):
        total = total + spread(part_of(old, 1, i, 1)) * mixed[i]
    pypto.assemble(cast_to(total, out.dtype), corner, out)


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
        _mhc.set_options(n, hidden)
        tokens = streams.shape[0]
        for start in pypto.loop(0, tokens // long * long, long):
            for channel in pypto.loop(0, hidden, span):
                _mix(x, streams, post, comb, out, [start, 0, channel], [long, n, span])
        for start in pypto.loop(tokens // long * long, tokens, short):
            for channel in pypto.loop(0, hidden, span):
                _mix(x, streams, post, comb, out, [start, 0, channel], [short, n, span])

    return mhc_post_kernel


def mhc_post(
    x: torch.Tensor, streams: torch.Tensor, post: torch.Tensor, comb: torch.Tensor
) -> torch.Tensor:
    dtype = pto_dtype(streams.dtype)
    tokens = _mhc.as_tokens(streams)
    _, n, hidden = tokens.shape
    out = torch.empty_like(tokens)
    launch(
        _kernel(dtype, n, hidden),
        x.to(streams.dtype).contiguous().view(-1, 1, hidden),
        tokens,
        post.float().contiguous().view(-1, n, 1),
        comb.float().contiguous().view(-1, n * n, 1),
        out,
    )
    return out.view(streams.shape)
