"""mhc_pre on the NPU.

A block of tokens goes through four stages. Vector cores widen the streams and sum their squares;
cube cores multiply them with the weight, a chunk of the long axis each; vector cores turn the
products into gates, and collapse the streams. The norm is one factor per token, so it is applied
to the products. Those have the tokens on their last axis, which is the layout that Sinkhorn wants.
"""

import functools
import math
import operator
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.hyper_connections import _mhc, sinkhorn
from pypto_ops.kernels.shared.common import (
    FP32,
    MOST_STEPS_IN_FLIGHT,
    TaskChain,
    aligned,
    cast_to,
    check_matmul_row,
    jit_options,
    load_rows,
    own_task,
    part_of,
    power_of_two_within,
    pto_dtype,
    staged,
)
from pypto_ops.kernels.shared.copies import copy_rows, room_for
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.limits import TASK_OPERATIONS

# The tokens of a loop step. Those that are left over go in short steps, since they may be all.
LONG_STEP = 128
SHORT_STEP = 16
# Compile time grows with the tiles in a step, so very wide streams take fewer tokens.
STEP_ELEMENTS = 2**21
# Narrow streams need many steps in flight to occupy the cores.
# Each step in flight holds an fp32 copy of its streams, so their elements are limited.
ELEMENTS_IN_FLIGHT = 2**25
# A step's tokens are shared out over one vector task for this many elements of a token's streams.
WIDTH_PER_TASK = 1024
# Elements of a token's streams that one cube task multiplies.
CUBE_TASK_WIDTH = 4096
SQUARES_TILE_ELEMENTS = 8192

# What the operands of one load may fill of a cube core's 512 KB, and the depth of one product.
_CUBE_LOAD_BYTES = 400 * 1024
_CUBE_DEPTH = 128
# What collapsing one tile takes: a load, a broadcast, two casts, a product, a sum and a store.
_COLLAPSE_OPERATIONS = 7


@dataclass(frozen=True)
class _Tensors:
    flat: pypto.Tensor
    streams: pypto.Tensor
    weight: pypto.Tensor
    bias: pypto.Tensor
    scale: pypto.Tensor
    post: pypto.Tensor
    comb: pypto.Tensor
    collapsed: pypto.Tensor


def _widen(flat: pypto.Tensor, task_tokens: int) -> tuple[pypto.Tensor, pypto.Tensor]:
    """``flat`` in fp32, and each token's sum of squares as ``[1, tokens]``."""
    tokens, width = flat.shape
    pypto.set_vec_tile_shapes(
        task_tokens, min(aligned(width), SQUARES_TILE_ELEMENTS // task_tokens)
    )
    with own_task(1):
        wide = cast_to(flat, FP32)
        squares = pypto.sum(wide * wide, -1, keepdim=True)
    return wide, pypto.reshape(squares, [1, tokens], valid_shape=[1, flat.valid_shape[0]])


def _multiply(weight: pypto.Tensor, flat: pypto.Tensor) -> list[pypto.Tensor]:
    """The terms of ``weight @ flat.T``, each fp32 ``[rows, tokens]``."""
    (tokens, width), rows = flat.shape, weight.shape[0]
    side = aligned(rows)
    load = power_of_two_within(_CUBE_LOAD_BYTES // ((side + tokens) * pypto.bytes_of(flat.dtype)))
    pypto.set_cube_tile_shapes([side, side], [_CUBE_DEPTH, load], [tokens, tokens])
    terms = []
    for first in range(0, width, CUBE_TASK_WIDTH):
        size = min(CUBE_TASK_WIDTH, width - first)
        left = pypto.view(weight, [side, aligned(size)], [0, first], valid_shape=[rows, size])
        valid = [flat.valid_shape[0], size]
        right = pypto.view(flat, [tokens, aligned(size)], [0, first], valid_shape=valid)
        terms.append(pypto.matmul(left, right, FP32, b_trans=True))
    return terms


def _gates(
    io: _Tensors, terms: list[pypto.Tensor], squares: pypto.Tensor, constants: _mhc.Constants
) -> tuple[pypto.Tensor, pypto.Tensor, pypto.Tensor]:
    """pre and post as ``[tokens, n]``, and the logits of comb as ``[n * n, tokens]``."""
    _, n, hidden = io.streams.shape
    rows, tokens = n * (n + 2), squares.shape[1]
    pypto.set_vec_tile_shapes(aligned(rows), tokens)
    with own_task(2):
        rms = pypto.sqrt(squares / float(n * hidden) + constants.norm_eps)
        projected = part_of(functools.reduce(operator.add, terms), 0, 0, rows) / rms
        scale, bias = (_mhc.each_token(column, squares) for column in (io.scale, io.bias))
        pre, post, comb = _mhc.logits(projected, scale, bias, n)
        pre = _mhc.times_sigmoid(1.0, pre) + constants.eps
        post = _mhc.times_sigmoid(2.0, post)
        return pypto.transpose(pre, 0, 1), pypto.transpose(post, 0, 1), comb


def _collapse(streams: pypto.Tensor, pre: pypto.Tensor, task_tokens: int) -> pypto.Tensor:
    """The sum of the streams under fp32 gates ``[tokens, n]``, as ``[tokens, 1, hidden]``."""
    tokens, n, hidden = streams.shape
    tile_tokens, _, channels = _mhc.stream_tile(n, hidden)
    pre = pypto.reshape(pre, [tokens, n, 1], valid_shape=[pre.valid_shape[0], n, 1])
    tiles_down = TASK_OPERATIONS // (_COLLAPSE_OPERATIONS * math.ceil(hidden / channels))
    task_tokens = min(task_tokens, power_of_two_within(tiles_down) * tile_tokens)
    with own_task(3):
        gates = _mhc.shared_gates(pre, max(task_tokens, tile_tokens))
        pypto.set_vec_tile_shapes(tile_tokens, n, channels)
        return cast_to(pypto.sum(cast_to(streams, FP32) * gates, 1, keepdim=True), streams.dtype)


def _step(
    io: _Tensors, start: pypto.SymbolicScalar, tokens: int, constants: _mhc.Constants, whole: bool
) -> None:
    """``whole`` says that all of the step's ``tokens`` exist."""
    _, n, hidden = io.streams.shape
    task_tokens = power_of_two_within(max(1, min(tokens, tokens * WIDTH_PER_TASK // (n * hidden))))
    flat = load_rows(io.flat, start, tokens)
    wide, squares = _widen(flat, task_tokens)
    if flat.dtype != io.weight.dtype:
        operand = wide
    else:
        operand = flat if whole and n * hidden == aligned(n * hidden) else staged(flat)
    terms = _multiply(io.weight, operand)
    pre, post, comb = _gates(io, terms, squares, constants)
    pypto.assemble(post, [start, 0], io.post)
    collapsed = _collapse(load_rows(io.streams, start, tokens), pre, task_tokens)
    pypto.assemble(collapsed, [start, 0, 0], io.collapsed)
    comb = pypto.reshape(comb, [n, n, tokens], valid_shape=[n, n, flat.valid_shape[0]])
    comb = sinkhorn.normalise(comb, constants.num_iters, constants.eps, TaskChain(4))
    pypto.assemble(sinkhorn.to_tokens_first(comb, FP32), [start, 0], io.comb)


@functools.cache
def _kernel(
    dtype: pypto.DataType,
    weight_dtype: pypto.DataType,
    n: int,
    hidden: int,
    constants: _mhc.Constants,
) -> Kernel:
    rows, short = n * (n + 2), SHORT_STEP
    long = min(LONG_STEP, sinkhorn.BLOCK_ELEMENTS // n**2, STEP_ELEMENTS // (n * hidden))
    long = power_of_two_within(long)
    copies = 1 if n * hidden == aligned(n * hidden) else 2  # Ragged streams take twice the room.
    steps = min(ELEMENTS_IN_FLIGHT // (copies * long * n * hidden), MOST_STEPS_IN_FLIGHT)

    @pypto.frontend.jit(**jit_options(steps))
    def mhc_pre_kernel(
        flat: pypto.Tensor([pypto.DYNAMIC, n * hidden], dtype),
        streams: pypto.Tensor([pypto.DYNAMIC, n, hidden], dtype),
        weight: pypto.Tensor([rows, n * hidden], weight_dtype),
        weight_copy: pypto.Tensor([rows, n * hidden], weight_dtype),
        bias: pypto.Tensor([rows, 1], FP32),
        scale: pypto.Tensor([3, 1], FP32),
        post: pypto.Tensor([pypto.DYNAMIC, n], FP32),
        comb: pypto.Tensor([pypto.DYNAMIC, n * n], FP32),
        collapsed: pypto.Tensor([pypto.DYNAMIC, 1, hidden], dtype),
    ):
        _mhc.set_stream_options(n, hidden)
        copy_rows(weight, weight_copy, rows)
        io = _Tensors(flat, streams, weight_copy, bias, scale, post, comb, collapsed)
        tokens = streams.shape[0]
        for start in pypto.loop(0, tokens // long * long, long, submit_before_loop=True):
            _step(io, start, long, constants, whole=True)
        for start in pypto.loop(tokens // long * long, tokens, short):
            _step(io, start, short, constants, whole=False)

    return mhc_pre_kernel


def mhc_pre(
    streams: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    scale: torch.Tensor,
    num_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    dtype = pto_dtype(streams.dtype)
    sinkhorn.check_unrolled(num_iters)
    check_matmul_row(weight.shape[1])
    tokens = _mhc.as_tokens(streams)
    count, n, hidden = tokens.shape
    # Products of two 16-bit values are exact in fp32, so such a pair needs no widening.
    weight = weight if weight.dtype == streams.dtype else weight.float()
    post = tokens.new_empty(count, n, dtype=torch.float32)
    comb = tokens.new_empty(count, n * n, dtype=torch.float32)
    collapsed = tokens.new_empty(count, 1, hidden)
    launch(
        _kernel(
            dtype, pto_dtype(weight.dtype), n, hidden, _mhc.Constants(num_iters, eps, norm_eps)
        ),
        tokens.view(count, -1),
        tokens,
        weight.contiguous(),
        room_for(weight, aligned(1)),
        bias.float().contiguous().view(-1, 1),
        scale.float().contiguous().view(-1, 1),
        post,
        comb,
        collapsed,
    )
    leading = streams.shape[:-2]
    return post.view(*leading, n), comb.view(*leading, n, n), collapsed.view(*leading, hidden)
