"""``axpy`` as the Ascend 950's one-instruction ``vf.axpy``.

Written against the ``pypto_pro`` of PyPTO's master branch, and never compiled: see
docs/ascend.md. Unlike the other kernels, it places its buffers and shares out its tiles.
"""

# pypto_pro takes the types of a vector function's parameters from its call.
# ruff: noqa: ANN001
# mypy: allow-untyped-defs

import functools

import pypto_pro.language as pl
import torch
from pypto_pro.language import Vf as vf
from pypto_pro.runtime.platform import get_platform_info

from pypto_ops.kernels.shared.common import check_size
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import Kernel, submit

REGISTER_BYTES = 256
# Three tiles, each double-buffered, take 96 KB of the vector buffer.
TILE_BYTES = 16384

_DTYPES = {torch.float32: pl.DT_FP32, torch.float16: pl.DT_FP16}


@functools.cache
def _kernel(torch_dtype: torch.dtype, masked: bool) -> Kernel:
    dtype = _DTYPES[torch_dtype]
    lanes = REGISTER_BYTES // torch_dtype.itemsize
    tile = TILE_BYTES // torch_dtype.itemsize

    # Both functions work on whole registers. Lanes past a ragged end are never stored to memory.
    @pl.vector_function
    def add_scaled(y_tile, x_tile, alpha, registers):
        every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=dtype)
        for i in pl.range(registers):
            source = vf.load_align(x_tile, i * lanes)
            # vf.axpy reads the register that it is assigned to.
            total = vf.load_align(y_tile, i * lanes)
            total = vf.axpy(source, alpha, every)
            vf.store_align(y_tile + i * lanes, total, every)

    @pl.vector_function
    def add_scaled_where(y_tile, x_tile, keep_tile, alpha, registers):
        every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=dtype)
        for i in pl.range(registers):
            flags = vf.load_align(keep_tile, i * lanes)
            kept = vf.ne(flags, 0.0, every)
            source = vf.load_align(x_tile, i * lanes)
            total = vf.load_align(y_tile, i * lanes)
            # The instruction zeroes the other lanes, and they are stored too.
            total = vf.axpy(source, alpha, kept)
            vf.store_align(y_tile + i * lanes, total, every)

    @pl.jit(arch="a5", auto_mutex=True, name=f"axpy_{torch_dtype.itemsize}_{int(masked)}")
    def axpy_kernel(
        y: pl.Tensor[[1, pl.DYNAMIC], dtype],
        x: pl.Tensor[[1, pl.DYNAMIC], dtype],
        keep: pl.Tensor[[1, pl.DYNAMIC], dtype],
        out: pl.Tensor[[1, pl.DYNAMIC], dtype],
        alpha: pl.DT_FP32,
    ):
        row = pl.TileType(
            shape=[1, tile], dtype=dtype, target_memory=pl.MemorySpace.Vec, valid_shape=[-1, -1]
        )
        y_tiles = pl.make_tile_group(type=row, addrs=0, mutex_ids=[0, 1])
        x_tiles = pl.make_tile_group(type=row, addrs=2 * TILE_BYTES, mutex_ids=[2, 3])
        keep_tiles = pl.make_tile_group(type=row, addrs=4 * TILE_BYTES, mutex_ids=[4, 5])
        with pl.section_vector():
            size = out.shape[1]
            for step in pl.range(pl.get_block_idx(), (size + tile - 1) // tile, pl.get_block_num()):
                start = step * tile
                valid = pl.min(size - start, tile)
                registers = (valid + lanes - 1) // lanes
                y_tile = y_tiles.next()
                x_tile = x_tiles.next()
                pl.set_validshape(y_tile, [1, valid])
                pl.set_validshape(x_tile, [1, valid])
                pl.load(y_tile, y, [0, start])
                pl.load(x_tile, x, [0, start])
                if masked:
                    keep_tile = keep_tiles.next()
                    pl.set_validshape(keep_tile, [1, valid])
                    pl.load(keep_tile, keep, [0, start])
                    add_scaled_where(y_tile, x_tile, keep_tile, alpha, registers)
                else:
                    add_scaled(y_tile, x_tile, alpha, registers)
                pl.store(out, y_tile, [0, start])

    return axpy_kernel


def axpy(
    y: torch.Tensor, x: torch.Tensor, alpha: float, mask: torch.Tensor | None, in_place: bool
) -> torch.Tensor:
    # Without a mask the kernel never reads `keep`, for which `x` then stands in.
    operands = torch.broadcast_tensors(y, x, *(() if mask is None else (mask.to(y.dtype),)))
    check_size(*operands)
    dense = [operand.contiguous() for operand in operands]
    out = dense[0] if in_place else torch.empty_like(dense[0])
    tensors = [tensor.view(1, -1) for tensor in (dense[0], dense[1], dense[-1], out)]
    cores = min(get_platform_info().vector_core_num, -(-out.nbytes // TILE_BYTES))
    on_cores = _kernel(y.dtype, mask is not None)[None, cores]
    submit(KernelCall(on_cores, tensors, {"alpha": float(alpha)}))
    return y.copy_(out) if in_place and not y.is_contiguous() else out
