"""A minimal kernel for measuring overheads: it copies one row in each loop step and task."""

import pypto

from pypto_ops.kernels.shared.common import jit_options, load_rows
from pypto_ops.npu.launch import Kernel


def row_copier(width: int) -> Kernel:
    @pypto.frontend.jit(**jit_options())
    def copy_kernel(
        source: pypto.Tensor([pypto.DYNAMIC, width], pypto.DT_FP32),
        target: pypto.Tensor([pypto.DYNAMIC, width], pypto.DT_FP32),
    ):
        pypto.set_vec_tile_shapes(1, width)
        for row in pypto.loop(source.shape[0]):
            pypto.assemble(load_rows(source, row, 1), [row, 0], target)

    return copy_kernel
