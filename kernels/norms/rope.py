"""The rotary embedding on the NPU. Its backward is the same kernel with the map transposed."""

import functools
from dataclasses import dataclass, replace

import pypto
import torch

from pypto_ops.kernels.norms import _heads
from pypto_ops.kernels.norms._heads import HeadAxis
from pypto_ops.kernels.norms._rows import RowBlock, Tiling
from pypto_ops.kernels.shared.common import FP32, cast_to, dtypes_of, jit_options
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.norms.rope import result_dtype

TILE_ELEMENTS = 12288
TILES_PER_TASK = 8
# Interleaved rotation takes many more operations, and their number grows with the channels.
INTERLEAVED_TILES_PER_TASK = 2
MAX_FUSED_CHANNELS = 512

Tensor = torch.Tensor


@dataclass(frozen=True)
class Rotation:
    heads: int
    width: int
    offset: int
    channels: int
    interleaved: bool
    transposed: bool


def _rotate_block(
    rotation: Rotation, block: RowBlock, inputs: list[pypto.Tensor], out: pypto.Tensor
) -> None:
    x, (cos, sin) = block.load(inputs[0]), map(block.load_table, inputs[1:3])
    pairs = inputs[3] if rotation.interleaved else None
    block.store_pieces(_heads.rotate(x, cos, sin, rotation.offset, pairs, rotation.transposed), out)


def _rotate_tiles(
    rotation: Rotation, block: RowBlock, inputs: list[pypto.Tensor], out: pypto.Tensor
) -> None:
    """Rotates interleaved pairs, and stores each tile of tokens and heads separately.

    Reshaping several tiles joins them on chip, as a `concat` would, which a spill corrupts.
    """
    x, pairs = inputs[0], inputs[3]
    tokens, heads, _ = pypto.get_vec_tile_shapes()
    for token in range(0, block.count, tokens):
        part = replace(block, start=block.start + token, count=tokens)
        cos, sin = map(part.load_table, inputs[1:3])
        valid = (x.shape[0] - part.start).min(tokens)
        for head in range(0, rotation.heads, heads):
            shape = [min(heads, rotation.heads - head), rotation.width]
            tile = pypto.view(
                x, [tokens, *shape], [part.start, head, 0], valid_shape=[valid, *shape]
            )
            pieces = _heads.rotate(
                cast_to(tile, FP32), cos, sin, rotation.offset, pairs, rotation.transposed
            )
            for first, piece in pieces.items():
                pypto.assemble(cast_to(piece, out.dtype), [part.start, head, first], out)


@functools.cache
def _kernel(rotation: Rotation, *dtypes: pypto.DataType) -> Kernel:
    x_dtype, cos_dtype, sin_dtype, out_dtype = dtypes
    heads, width, channels = rotation.heads, rotation.width, rotation.channels
    tiles = INTERLEAVED_TILES_PER_TASK if rotation.interleaved else TILES_PER_TASK
    rotate, tiling = _rotate_block, Tiling.of((heads, width), TILE_ELEMENTS, tiles)
    if rotation.interleaved and channels > MAX_FUSED_CHANNELS:
        tiling = replace(tiling, fused=False)
    elif rotation.interleaved:
        rotate, tiling = _rotate_tiles, Tiling.of((heads, width), _heads.TRANSPOSE_ELEMENTS, tiles)

    @pypto.frontend.jit(**jit_options())
    def rope_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, heads, width], x_dtype),
        cos: pypto.Tensor([pypto.DYNAMIC, 1, channels], cos_dtype),
        sin: pypto.Tensor([pypto.DYNAMIC, 1, channels], sin_dtype),
        pairs: pypto.Tensor([1, 2, 1], pypto.DT_BOOL),
        out: pypto.Tensor([pypto.DYNAMIC, heads, width], out_dtype),
    ):
        for block in tiling.blocks(x.shape[0]):
            rotate(rotation, block, [x, cos, sin, pairs], out)

    return rope_kernel


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int, *, transposed: bool = False
) -> Tensor:
    if cos.shape[-1] == 0:
        raise Unsupported("no channel is rotated, so the op is a copy")
    axis = HeadAxis.of(cos, x)
    folded = axis.fold(x)
    out = torch.empty_like(folded, dtype=result_dtype(x.dtype, cos, sin))
    inputs = folded, axis.fold_table(cos, x), axis.fold_table(sin, x)
    _, heads, width = folded.shape
    rotation = Rotation(heads, width, offset, cos.shape[-1], interleaved, transposed)
    launch(_kernel(rotation, *dtypes_of(*inputs, out)), *inputs, _heads.pair_mask(x.device), out)
    return axis.unfold(out, x)


def rope_backward(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int) -> Tensor:
    return rope(grad, cos, sin, interleaved, offset, transposed=True)
