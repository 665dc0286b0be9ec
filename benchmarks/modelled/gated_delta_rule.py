"""The gated delta rule, against the vendor's sample kernel and the same maths op by op."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, Copy, OpByOp, Published, Sweep, WithConstants, tensor
from pypto_ops.kernels import _delta_step, gated_delta_rule
from pypto_ops.ops.gated_delta_rule import reference

SIZE = 128


def case(
    tokens: int, heads: int, *against: Any, dtype: torch.dtype = torch.float32, tested: bool = False
) -> Case:
    def arguments() -> tuple[Any, ...]:
        sequences = (tensor(1, tokens, heads, SIZE, dtype=dtype) for _ in range(3))
        gates = (tensor(1, tokens, heads) for _ in range(2))
        return *sequences, *gates, tensor(1, heads, SIZE, SIZE), True

    label = "fp32" if dtype == torch.float32 else "bf16"
    name = f"gated_delta_rule {label} [1, {tokens}, {heads}, {SIZE}]"
    return Case(name, gated_delta_rule.gated_delta_rule, arguments, against, tested)


AXIS_OFF = WithConstants("`combine_axis` off", _delta_step, {"COMBINE_AXIS": False})

CASES = [
    case(1, 16, OpByOp(reference), Copy(at_most=None), AXIS_OFF, tested=True),
    case(256, 2, tested=True),
    case(512, 16, Published("the vendor's sample", 943_000, at_most=1 / 1.2)),
    case(512, 16, dtype=torch.bfloat16),
    case(8192, 1),
]

SWEEPS = [
    Sweep(_delta_step, {"STEP_TILE_ELEMENTS": [4096, 8192, 16384]}, [case(1, 16)]),
]
