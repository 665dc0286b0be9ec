"""Causal depthwise convolution on the NPU: a kernel for sequences, and one for a single token.

Channels are the last axis of every tile, as they are in a model's memory.
"""

import functools

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    dtypes_of,
    from_columns,
    fuse_into_one_task,
    jit_options,
    pto_dtype,
    rows_of,
    shared,
    silu,
    to_columns,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# A loop step takes TILES_PER_STEP tiles of the same channels, and loads their weights once.
TILE_TOKENS = 64
TILE_CHANNELS = 128
TILES_PER_STEP = 8
# Channels in a step of the single-token kernel.
STEP_CHANNELS = 512

# The taps are unrolled, reach back at most one tile, and a tile holds all of a channel's state.
MAX_TAPS = 16


def _check_fits(x: torch.Tensor, taps: int) -> None:
    pto_dtype(x.dtype)
    check_size(x)
    if taps > MAX_TAPS:
        raise Unsupported(f"the kernel takes at most {MAX_TAPS} taps or tokens of state")


def _weight_rows(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """An fp32 row for each tap, then one for the bias if there is one."""
    rows = weight.T if bias is None else torch.cat([weight.T, bias[None]])
    return rows.float().contiguous()


def _load(
    x: pypto.Tensor, row: pypto.SymInt, column: pypto.SymInt, shape: list[int], *valid: pypto.SymInt
) -> pypto.Tensor:
    return pypto.view(x, shape, [row, column], valid_shape=list(valid))


def _convolve_tile(
    window: pypto.Tensor,
    weights: pypto.Tensor,
    taps: int,
    activate: bool,
    valid: pypto.SymInt,
    width: pypto.SymInt,
) -> pypto.Tensor:
    """``window`` is a tile of tokens, after the ``taps - 1`` that come before it."""
    total = rows_of(window, 0, TILE_TOKENS, valid, width) * rows_of(weights, 0, 1, 1, width)
    for tap in range(1, taps):
        shifted = rows_of(window, tap, TILE_TOKENS, valid, width)
        total = total + shifted * rows_of(weights, tap, 1, 1, width)
    if weights.shape[0] > taps:
        total = total + rows_of(weights, taps, 1, 1, width)
    return silu(total) if activate else total


@functools.cache
def _sequence_kernel(
    dtype: pypto.DataType, channels: int, taps: int, weight_rows: int, activate: bool
) -> Kernel:
    columns = min(TILE_CHANNELS, aligned(channels))
    step, window_rows = TILES_PER_STEP * TILE_TOKENS, TILE_TOKENS + taps - 1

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
        weights = shared(_load(weights, 0, channel, [weight_rows, columns], weight_rows, width))
        for first in range(0, step, TILE_TOKENS):
            # A tile past the end moves nothing, but its offsets must still lie inside the tensors.
            valid = (remaining - first).max(0).min(TILE_TOKENS)
            loaded = valid + valid.min(1) * (taps - 1)
            start = (row + first).min(x.shape[0] - 1)
            source = (x, (start - (taps - 1)).max(0)) if first else first_window
            window = _load(*source, channel, [window_rows, columns], loaded, width)
            # Without an operation between, each tap's view would be a load of its own.
            window = window * 1.0 if window.dtype == FP32 else pypto.cast(window, FP32)
            result = _convolve_tile(window, weights, taps, activate, valid, width)
            pypto.assemble(cast_to(result, dtype), [start, channel], out)

    @pypto.frontend.jit(**jit_options())
    def causal_conv1d_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        starts: pypto.Tensor([pypto.DYNAMIC, channels], FP32),
        weights: pypto.Tensor([weight_rows, channels], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
    ):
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


def _load_columns(
    x: pypto.Tensor, row: pypto.SymInt, count: int, valid: pypto.SymInt
) -> pypto.Tensor:
    size = x.shape[1]
    return to_columns(pypto.view(x, [count, size], [row, 0], valid_shape=[valid, size]))


@functools.cache
def _step_kernel(
    dtype: pypto.DataType,
    state_dtype: pypto.DataType,
    weight_dtype: pypto.DataType,
    channels: int,
    size: int,
    taps: int,
    has_bias: bool,
    activate: bool,
) -> Kernel:
    columns = min(STEP_CHANNELS, aligned(channels))

    @pypto.frontend.jit(**jit_options())
    def causal_conv1d_update_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        state: pypto.Tensor([pypto.DYNAMIC, size], state_dtype),
        weight: pypto.Tensor([channels, taps], weight_dtype),
        bias: pypto.Tensor([1, channels], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        next_state: pypto.Tensor([pypto.DYNAMIC, size], state_dtype),
    ):
        for b in pypto.loop(x.shape[0]):
            for channel in pypto.loop(0, channels, columns):
                fuse_into_one_task()
                width = (channels - channel).min(columns)
                history = _load_columns(state, b * channels + channel, columns, width)
                factors = _load_columns(weight, channel, columns, width)
                pypto.set_vec_tile_shapes(size + 1, columns)
                token = pypto.view(x, [1, columns], [b, channel], valid_shape=[1, width])
                window = pypto.concat([history, cast_to(token, FP32)], 0)
                total = pypto.sum(
                    rows_of(window, size + 1 - taps, taps, taps, width) * factors, 0, keepdim=True
                )
                if has_bias:
                    total = total + pypto.view(
                        bias, [1, columns], [0, channel], valid_shape=[1, width]
                    )
                pypto.assemble(
                    cast_to(silu(total) if activate else total, dtype), [b, channel], out
                )
                shifted = from_columns(rows_of(window, 1, size, size, width), state_dtype)
                pypto.assemble(shifted, [b * channels + channel, 0], next_state)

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
    weights, out = _weight_rows(weight, bias), x.new_empty(batch, tokens, channels)
    kernel = _sequence_kernel(pto_dtype(x.dtype), channels, taps, len(weights), activate)
    launch(kernel, as_rows(x.mT), as_rows(starts), weights, as_rows(out))
    return out.mT


def causal_conv1d(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activate: bool
) -> torch.Tensor:
    _check_fits(x, weight.shape[1])
    return _convolve(x, None, weight, bias, activate)


def causal_conv1d_update(
    x: torch.Tensor,
    state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activate: bool,
) -> torch.Tensor:
    batch, channels, tokens = x.shape
    size, taps = state.shape[2], weight.shape[1]
    _check_fits(x, max(size, taps))
    if tokens == 0:
        return torch.empty_like(x)
    if tokens > 1 or size == 0:
        out = _convolve(x, state[..., size - taps + 1 :], weight, bias, activate)
        newest = x[..., max(tokens - size, 0) :].to(state.dtype)
        state.copy_(torch.cat([state[..., tokens:], newest], 2))
        return out

    dtypes = dtypes_of(x, state, weight)
    kernel = _step_kernel(*dtypes, channels, size, taps, bias is not None, activate)
    rows, out = as_rows(state), x.new_empty(batch, 1, channels)
    bias_row = x.new_empty(channels, dtype=torch.float32) if bias is None else bias.float()
    launch(kernel, as_rows(x.mT), rows, as_rows(weight), as_rows(bias_row), as_rows(out), rows)
    if not state.is_contiguous():
        state.copy_(rows.view(state.shape))
    return out.mT
