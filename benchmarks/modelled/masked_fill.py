"""The fills, against a copy of the same bytes."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, Copy, Published, Sweep, WithConstants, tensor
from pypto_ops.kernels.pointwise import _pointwise
from pypto_ops.kernels.pointwise.masked_fill import masked_fill_, masked_fill_gt_

WIDTH = 1024


def fill(
    tokens: int, *against: Any, mask: tuple[int, ...] = (), bf16: bool = False, tested: bool = False
) -> Case:
    dtype = torch.bfloat16 if bf16 else torch.float32
    return Case(
        f"masked_fill_ {'bf16' if bf16 else 'fp32'} [{tokens}, {WIDTH}]"
        + (f", mask {list(mask)}" if mask else ""),
        masked_fill_,
        lambda: (
            tensor(tokens, WIDTH, dtype=dtype),
            tensor(*mask or (tokens, WIDTH), dtype=torch.bool),
            0.0,
        ),
        against=[Copy.for_tokens(tokens, memory_bound=not bf16), *against],
        tested=tested,
    )


def fill_gt(tokens: int, tested: bool = False) -> Case:
    return Case(
        f"masked_fill_gt_ fp32 [{tokens}, {WIDTH}]",
        masked_fill_gt_,
        lambda: (tensor(tokens, WIDTH), 1.0, 0.0),
        against=[Copy.for_tokens(tokens)],
        tested=tested,
    )


COMBINED = WithConstants("`combine_axis` on", _pointwise, {"COMBINE_AXIS": True})

CASES = [
    fill(1),
    fill(512, tested=True),
    fill(4096, Published("copy of x alone", 73_000, at_most=1.3)),
    fill(8192),
    fill(8192, bf16=True),
    fill(512, mask=(WIDTH,), tested=True),
    fill(8192, mask=(WIDTH,)),
    fill(8192, COMBINED, mask=(8192, 1)),
    fill_gt(1),
    fill_gt(512, tested=True),
    fill_gt(8192),
]

SWEEPS = [
    Sweep(
        _pointwise,
        {"TILE_ELEMENTS": [8192, 11264, 12288], "TILES_PER_TASK": [2, 4, 8]},
        [fill(tokens) for tokens in (1, 512, 2048, 8192)],
    ),
    Sweep(
        _pointwise,
        {"BROADCAST_COLUMNS": [256, 512, 1024]},
        [fill(tokens, mask=(WIDTH,)) for tokens in (512, 8192)],
    ),
]
