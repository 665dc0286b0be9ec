"""Causal depthwise convolution on the NPU: kernels for sequences, packed ones and one token.

Channels are the last axis of every tile, as they are in a model's memory.
"""

import functools
import math

import pypto
import torch

from pypto_ops.kernels.linear_attention import _conv
from pypto_ops.kernels.shared.common import (
    FP32,
    MOST_STEPS_IN_FLIGHT,
    aligned,
    as_rows,
    cast_to,
    check_size,
    dtypes_of,
    excess,
    from_columns,
    fuse_into_one_task,
    jit_options,
    no_combine_axis,
    on_chip,
    part_of,
    pto_dtype,
    shared,
    silu,
    to_columns,
    trimmed,
    widened,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.limits import TASK_OPERATIONS

# A loop step takes up to TILES_PER_STEP tiles of the same channels, and loads their weights once.
TILE_TOKENS = 64
TILE_CHANNELS = 128
TILES_PER_STEP = 8
# Elements of the state and the token in a step of the single-token kernel. They are so few
# that nothing is spilled, since PyPTO reloads a half-built `concat` from the wrong place.
STEP_ELEMENTS = 5120
# It moves the states of this many channels as one row. One channel's would not fill 32 bytes.
PACKED_CHANNELS = 16


def _convolve_tile(
    window: pypto.Tensor, weights: pypto.Tensor, taps: int, activate: bool, valid: pypto.SymInt
) -> pypto.Tensor:
    """``window`` is a tile of tokens, after the ``taps - 1`` that come before it."""

    def term(tap: int) -> pypto.Tensor:
        shape, extent = [TILE_TOKENS, window.shape[1]], [valid, window.valid_shape[1]]
        return window.view(shape, [tap, 0], valid_shape=extent)  # pypto: ignore[computed-view]

    # Only the interpreter uses that valid_shape. On chip each view runs to the window's end, which
    # is right for the last tap alone.
    total = _conv.convolve([term(tap) for tap in range(taps)], weights)
    return silu(total) if activate else total


@functools.cache
def _sequence_kernel(
    dtype: pypto.DataType, channels: int, taps: int, weight_rows: int, activate: bool
) -> Kernel:
    columns = min(TILE_CHANNELS, aligned(channels))
    # A tap is a broadcast, a product and a sum.
    tiles = min(TILES_PER_STEP, TASK_OPERATIONS // (3 * taps + 12))
    step, window_rows = tiles * TILE_TOKENS, TILE_TOKENS + taps - 1

    def convolve_step(
        first_window: tuple[pypto.Tensor, pypto.SymInt],
        x: pypto.Tensor,
        weights: pypto.Tensor,
        out: pypto.Tensor,
        row: pypto.SymInt,
        remaining: pypto.SymInt,
        channel: pypto.SymInt,
    ) -> None:
        """Writes up to ``remaining`` rows. ``first_window`` is a tensor and a row of it."""
        fuse_into_one_task()
        pypto.set_vec_tile_shapes(window_rows + 1, columns)
        width = (channels - channel).min(columns)
        weights = shared(
            _conv.ragged_view(weights, 0, channel, [weight_rows, columns], weight_rows, width)
        )
        for first in range(0, step, TILE_TOKENS):
            # A tile past the end moves nothing, but its offsets must still lie inside the tensors.
            valid = excess(remaining, first).min(TILE_TOKENS)
            loaded = valid + valid.min(1) * (taps - 1)
            start = (row + first).min(x.shape[0] - 1)
            source = (x, excess(start, taps - 1)) if first else first_window
            window = _conv.ragged_view(*source, channel, [window_rows, columns], loaded, width)
            result = _convolve_tile(widened(window), weights, taps, activate, valid)
            pypto.assemble(cast_to(result, dtype), [start, channel], out)

    @pypto.frontend.jit(**jit_options())
    def causal_conv1d_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        starts: pypto.Tensor([pypto.DYNAMIC, channels], FP32),
        weights: pypto.Tensor([weight_rows, channels], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
    ):
        no_combine_axis()
        batch = starts.shape[0] // window_rows
        tokens = x.shape[0] // batch
        for b in pypto.loop(batch):
            for channel in pypto.loop(0, channels, columns):
                for token in pypto.loop(0, tokens, step):
                    row, left = b * tokens + token, tokens - token
                    if pypto.is_loop_begin(token):
                        convolve_step(
                            (starts, b * window_rows), x, weights, out, row, left, channel
                        )
                    else:
                        convolve_step((x, row - (taps - 1)), x, weights, out, row, left, channel)

    return causal_conv1d_kernel


@functools.cache
def _packed_kernel(
    dtype: pypto.DataType, channels: int, taps: int, weight_rows: int, activate: bool
) -> Kernel:
    tiling = _conv.ConvTiling.of(channels, taps, TILE_TOKENS, TILE_CHANNELS, 3 * taps + 14)

    @pypto.frontend.jit(**jit_options())
    def packed_causal_conv1d_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        weights: pypto.Tensor([weight_rows, channels], FP32),
        table: pypto.Tensor([pypto.DYNAMIC, 3], pypto.DT_INT32),
        out: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
    ):
        no_combine_axis()
        for tile in tiling.packed(x, weights, table):
            total = _conv.convolve(tile.terms(x, tiling.tokens), tile.weights)
            tile.store(silu(total) if activate else total, out)

    return packed_causal_conv1d_kernel


def _load_packs(
    x: pypto.Tensor, row: pypto.SymInt, count: int, valid: pypto.SymInt, packed: int
) -> pypto.Tensor:
    """``count`` rows of ``packed`` channels, as fp32 ``[packed, entries of a channel, count]``."""
    width = x.shape[1]
    columns = to_columns(_conv.ragged_view(x, row, 0, [count, width], valid, width))
    channel = [packed, width // packed]
    return pypto.reshape(columns, [*channel, count], valid_shape=[*channel, valid])


def _store_packs(
    block: pypto.Tensor, row: pypto.SymInt, valid: pypto.SymInt, out: pypto.Tensor
) -> None:
    width = out.shape[1]
    columns = pypto.reshape(block, [width, block.shape[2]], valid_shape=[width, valid])
    pypto.assemble(from_columns(columns, out.dtype), [row, 0], out)


def advance_sequence(
    inputs: list[pypto.Tensor],
    outputs: list[pypto.Tensor],
    token: pypto.SymInt,
    sequence: pypto.SymInt,
    activate: bool,
) -> None:
    """Takes one sequence's state through one of all the batch's tokens.

    ``inputs`` are x, the state, the weight and the bias, and ``outputs`` the result and the next
    state, each with a row for a pack of channels.
    """
    (x, state, weight, bias), (out, next_state) = inputs, outputs
    packs, packed = weight.shape[0], x.shape[1]
    size, taps = state.shape[1] // packed, weight.shape[1] // packed
    count = STEP_ELEMENTS // (PACKED_CHANNELS * (size + 1)) // 16 * 16

    def advance(pack: pypto.SymInt) -> None:
        fuse_into_one_task()
        row, state_row = token * packs + pack, sequence * packs + pack
        valid = (packs - pack).min(count)
        newest = _load_packs(x, row, count, valid, packed)
        history = _load_packs(state, state_row, count, valid, packed)
        factors = _load_packs(weight, pack, count, valid, packed)
        shift = None if bias is None else _load_packs(bias, pack, count, valid, packed)
        pypto.set_vec_tile_shapes(packed, size + 1, count)
        window = trimmed(pypto.concat([history, newest], 1), [packed, size + 1, valid])
        terms = factors * part_of(window, 1, size + 1 - taps, taps)
        total = pypto.sum(terms, 1, keepdim=True)
        if shift is not None:
            total = total + shift
        # A view cannot be reshaped in place.
        kept = on_chip(part_of(window, 1, 1, size))
        _store_packs(silu(total) if activate else total, row, valid, out)
        _store_packs(kept, state_row, valid, next_state)

    for pack in pypto.loop(0, packs, count):
        advance(pack)


@functools.cache
def _step_kernel(
    dtype: pypto.DataType,
    state_dtype: pypto.DataType,
    weight_dtype: pypto.DataType,
    packed: int,
    size: int,
    taps: int,
    has_bias: bool,
    activate: bool,
) -> Kernel:
    @pypto.frontend.jit(**jit_options(MOST_STEPS_IN_FLIGHT))
    def causal_conv1d_update_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, packed], dtype),
        state: pypto.Tensor([pypto.DYNAMIC, packed * size], state_dtype),
        weight: pypto.Tensor([pypto.DYNAMIC, packed * taps], weight_dtype),
        bias: pypto.Tensor([pypto.DYNAMIC, packed], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, packed], dtype),
        next_state: pypto.Tensor([pypto.DYNAMIC, packed * size], state_dtype),
    ):
        no_combine_axis()
        inputs = [x, state, weight, bias if has_bias else None]
        for b in pypto.loop(x.shape[0] // weight.shape[0]):
            advance_sequence(inputs, [out, next_state], b, b, activate)

    return causal_conv1d_update_kernel


def _convolve(
    x: torch.Tensor,
    history: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activate: bool,
) -> torch.Tensor:
    batch, channels, tokens = x.shape
    taps = weight.shape[1]
    # The first tile reaches back before x, so it comes from a small copy that has its history.
    starts = x.new_zeros(batch, taps - 1 + TILE_TOKENS, channels, dtype=torch.float32)
    starts[:, taps - 1 : taps - 1 + tokens] = x.mT[:, :TILE_TOKENS]
    if history is not None:
        starts[:, : taps - 1] = history.mT
    weights, out = _conv.weight_rows(weight, bias), x.new_empty(batch, tokens, channels)
    kernel = _sequence_kernel(pto_dtype(x.dtype), channels, taps, len(weights), activate)
    launch(kernel, as_rows(x.mT), as_rows(starts), weights, as_rows(out))
    return out.mT


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    silu: bool,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    channels, taps = weight.shape
    _conv.check_supported(x, taps)
    if offsets is None:
        return _convolve(x, None, weight, bias, silu)
    table = _conv.tile_table(x, offsets, TILE_TOKENS)
    weights, out = _conv.weight_rows(weight, bias), x.new_empty(x.mT.shape)
    kernel = _packed_kernel(pto_dtype(x.dtype), channels, taps, len(weights), silu)
    launch(kernel, as_rows(x.mT), weights, table, as_rows(out))
    return out.mT


def causal_conv1d_update(
    x: torch.Tensor,
    state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    silu: bool,
) -> torch.Tensor:
    batch, channels, tokens = x.shape
    size, taps = state.shape[2], weight.shape[1]
    _conv.check_supported(x, max(size, taps))
    if tokens == 0:
        return torch.empty_like(x)
    if tokens > 1 or size == 0:
        out = _convolve(x, state[..., size - taps + 1 :], weight, bias, silu)
        newest = x[..., max(tokens - size, 0) :].to(state.dtype)
        state.copy_(torch.cat([state[..., tokens:], newest], 2))
        return out

    dtypes, packed = dtypes_of(x, state, weight), math.gcd(channels, PACKED_CHANNELS)
    kernel = _step_kernel(*dtypes, packed, size, taps, bias is not None, silu)
    check_size(state)
    dense, out = state.contiguous(), x.new_empty(batch, 1, channels)
    shift = x.new_empty(channels, dtype=torch.float32) if bias is None else bias.float()
    tensors = (x, 1), (dense, size), (weight, taps), (shift, 1), (out, 1), (dense, size)
    launch(kernel, *(tensor.contiguous().view(-1, packed * each) for tensor, each in tensors))
    if dense is not state:
        state.copy_(dense)
    return out.mT
