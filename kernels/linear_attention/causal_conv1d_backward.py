"""The causal convolution's backward on the NPU.

A token's gradient comes from the ``taps - 1`` results after it too, so a tile computes SiLU's
derivative at those again. Each tile stores its share of the weight's gradient: one total would
serialise them.
"""

import functools

import pypto
import torch

from pypto_ops.kernels.linear_attention import _conv
from pypto_ops.kernels.linear_attention._conv import ConvTile, ConvTiling
from pypto_ops.kernels.shared.common import (
    FP32,
    as_rows,
    check_size,
    jit_options,
    no_combine_axis,
    part_of,
    pto_dtype,
    sigmoid_divisor,
)
from pypto_ops.npu.launch import Kernel, launch

TILE_TOKENS = 48
TILE_CHANNELS = 128


def _backward_tile(
    tile: ConvTile,
    tiling: ConvTiling,
    activate: bool,
    grad: pypto.Tensor,
    x: pypto.Tensor,
    grad_x: pypto.Tensor,
    sums: pypto.Tensor,
) -> None:
    taps, tokens = tiling.taps, tiling.tokens
    terms, grads = tile.terms(x, tokens + taps - 1), tile.load(grad, tokens + taps - 1)
    if activate:
        total = _conv.convolve(terms, tile.weights)
        divisor = sigmoid_divisor(total)
        grads = grads / divisor * (total - total / divisor + 1.0)
    own = part_of(grads, 0, 0, tokens)
    for row, term in enumerate([*(own * part_of(term, 0, 0, tokens) for term in terms), own]):
        share = pypto.sum(term, 0, keepdim=True)
        pypto.assemble(share, [tile.index * (taps + 1) + row, tile.channel], sums)
    padded = pypto.fillpad(grads)
    later = [_conv.shifted(padded, ahead, own) for ahead in range(taps - 1, 0, -1)]
    tile.store(_conv.weighted_sum([*later, own], tile.weights), grad_x)


@functools.cache
def _kernel(
    dtype: pypto.DataType, channels: int, taps: int, weight_rows: int, activate: bool, packed: bool
) -> Kernel:
    # A tap is a broadcast, a product and a sum, twice; then a product, a sum and a store.
    tiling = ConvTiling.of(channels, taps, TILE_TOKENS, TILE_CHANNELS, 9 * taps + 24)

    @pypto.frontend.jit(**jit_options())
    def causal_conv1d_backward_kernel(
        grad: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        x: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        weights: pypto.Tensor([weight_rows, channels], FP32),
        table: pypto.Tensor([pypto.DYNAMIC, 3], pypto.DT_INT32),
        grad_x: pypto.Tensor([pypto.DYNAMIC, channels], dtype),
        sums: pypto.Tensor([pypto.DYNAMIC, channels], FP32),
    ):
        no_combine_axis()
        for tile in (
            tiling.packed(x, weights, table)
            if packed
            else tiling.unpacked(x, weights, table.shape[0])
        ):
            _backward_tile(tile, tiling, activate, grad, x, grad_x, sums)

    return causal_conv1d_backward_kernel


def causal_conv1d_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    silu: bool,
    offsets: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    batch, channels, tokens = x.shape
    taps = weight.shape[1]
    _conv.check_supported(x, taps)
    if offsets is None:  # The kernel reads only the table's length.
        table, tiles = x.new_empty(batch, 3, dtype=torch.int32), batch * -(-tokens // TILE_TOKENS)
    else:
        table = _conv.tile_table(x, offsets, TILE_TOKENS)
        tiles = len(table)
    check_size(x.new_empty(()).expand(tiles, taps + 1, channels))
    grad_x = x.new_empty(batch, tokens, channels)
    sums = x.new_empty(tiles, taps + 1, channels, dtype=torch.float32)
    if tiles:
        weights, packed = _conv.weight_rows(weight, bias), offsets is not None
        kernel = _kernel(pto_dtype(x.dtype), channels, taps, len(weights), silu, packed)
        rows = as_rows(grad.mT), as_rows(x.mT)
        launch(kernel, *rows, weights, table, as_rows(grad_x), as_rows(sums))
    totals = sums.sum(0)
    return grad_x.mT, weight.new_empty(weight.shape).copy_(totals[:taps].T), totals[taps]
