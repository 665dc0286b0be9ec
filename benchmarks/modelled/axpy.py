"""axpy, against a copy of the same bytes."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, Copy, Sweep, WithConstants, tensor
from pypto_ops.kernels.pointwise import _pointwise
from pypto_ops.kernels.pointwise.axpy import axpy_

WIDTH = 1024


def axpy(tokens: int, *against: Any, masked: bool = False, tested: bool = False) -> Case:
    """The masked cases are in bf16, which makes them the ones with the most work per byte."""
    dtype = torch.bfloat16 if masked else torch.float32
    return Case(
        f"axpy_ {'masked, bf16' if masked else 'fp32'} [{tokens}, {WIDTH}]",
        axpy_,
        lambda: (
            tensor(tokens, WIDTH, dtype=dtype),
            tensor(tokens, WIDTH, dtype=dtype),
            2.0,
            tensor(tokens, WIDTH, dtype=torch.bool) if masked else None,
        ),
        against=[Copy.for_tokens(tokens, memory_bound=not masked), *against],
        tested=tested,
    )


CASES = [
    axpy(1),
    axpy(512, tested=True),
    axpy(8192, WithConstants("`combine_axis` on", _pointwise, {"COMBINE_AXIS": True})),
    axpy(512, masked=True, tested=True),
    axpy(8192, masked=True),
]

SWEEPS = [
    Sweep(
        _pointwise,
        {"TILE_ELEMENTS": [8192, 11264, 12288], "TILES_PER_TASK": [2, 4, 8]},
        [axpy(tokens) for tokens in (1, 512, 2048, 8192)],
    )
]
