"""A copy of a caller's matrix that many loop steps multiply, made once inside the launch.

A cube core loads whole tiles, and the caller's matrix may end where its storage does. `staged`
would copy it again in every step.
"""

import pypto
import torch

from pypto_ops.kernels.shared.common import aligned, empty_with_slack, load_rows, staged


def room_for(matrix: torch.Tensor, spare_rows: int) -> torch.Tensor:
    """A tensor for the copy. A load may pass its end by so many rows, and a row's padding."""
    return empty_with_slack(matrix, matrix.shape, spare_rows * matrix.shape[1] + aligned(1))


def copy_rows(source: pypto.Tensor, target: pypto.Tensor, step: int) -> None:
    """``step`` rows at a time. The next loop must wait for this one, with `submit_before_loop`."""
    for start in pypto.loop(0, source.shape[0], step):
        pypto.assemble(staged(load_rows(source, start, step)), [start, 0], target)
