"""mhc_post on the NPU. The block's output is one more stream, and post one more row of comb."""

import functools
import math

import pypto
import torch

from pypto_ops.kernels import _mhc
from pypto_ops.kernels._common import (
    FP32,
    cast_to,
    fuse_into_one_task,
    jit_options,
    load_rows,
    pto_dtype,
)
from pypto_ops.npu.launch import Kernel, launch

# The tokens that are left over go one tile's worth to a task.
TILES_PER_TASK = 12
# The entries of comb that a task may hold. Each fills 32 bytes on chip.
MAX_TASK_GATES = 1024


def _mix(
    x: pypto.Tensor,
    streams: pypto.Tensor,
    post: pypto.Tensor,
    comb: pypto.Tensor,
    out: pypto.Tensor,
    start: pypto.SymbolicScalar,
    count: int,
) -> None:
    _, n, hidden = streams.shape
    tile = _mhc.stream_tile(n, hidden)
    fuse_into_one_task()
    gates = _mhc.split_gates(load_rows(comb, start, count), tile[0], count)
    gates += _mhc.split_gates(load_rows(post, start, count), tile[0], count)
    pypto.set_vec_tile_shapes(*tile)
    rows = _mhc.split_rows(cast_to(load_rows(streams, start, count), FP32))
    rows.append(cast_to(load_rows(x, start, count), FP32))
    for j in range(n):
        pypto.assemble(cast_to(_mhc.weighted_sum(rows, gates[j::n]), out.dtype), [start, j, 0], out)


@functools.cache
def _kernel(dtype: pypto.DataType, n: int, hidden: int) -> Kernel:
    short, _, channels = _mhc.stream_tile(n, hidden)
    groups = min(TILES_PER_TASK // math.ceil(hidden / channels), MAX_TASK_GATES // (short * n * n))
    long = short * max(groups, 1)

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
            _mix(x, streams, post, comb, out, start, long)
        for start in pypto.loop(tokens // long * long, tokens, short):
            _mix(x, streams, post, comb, out, start, short)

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
