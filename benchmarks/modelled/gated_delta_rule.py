"""The gated delta rule, against the vendor's kernels and the same maths op by op."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, Copy, OpByOp, Published, Sweep, WithConstants, tensor
from pypto_ops.kernels.linear_attention import _delta_plan, _delta_step
from pypto_ops.kernels.linear_attention.gated_delta_rule import gated_delta_rule
from pypto_ops.kernels.linear_attention.gated_delta_rule_backward import gated_delta_rule_backward
from pypto_ops.ops.linear_attention.gated_delta_rule import reference

SIZE = 128
BF16 = torch.bfloat16


def case(
    tokens: int,
    heads: int,
    *against: Any,
    dtype: torch.dtype = torch.float32,
    backward: bool = False,
    tested: bool = False,
) -> Case:
    def arguments() -> tuple[Any, ...]:
        q, k, v, d_out = (tensor(1, tokens, heads, SIZE, dtype=dtype) for _ in range(4))
        g, beta = (tensor(1, tokens, heads) for _ in range(2))
        state, d_state = (tensor(1, heads, SIZE, SIZE) for _ in range(2))
        return *((d_out, d_state) if backward else ()), q, k, v, g, beta, state, True

    label = "backward " * backward + ("bf16" if dtype == BF16 else "fp32")
    name = f"gated_delta_rule {label} [1, {tokens}, {heads}, {SIZE}]"
    function = gated_delta_rule_backward if backward else gated_delta_rule
    return Case(name, function, arguments, against, tested)


def sample(at_most: float) -> Published:
    """The chunked kernel in PyPTO's repository, which is fp32."""
    return Published("the vendor's sample", 943_000, at_most)


AXIS_OFF = WithConstants("`combine_axis` off", _delta_step, {"COMBINE_AXIS": False})

CASES = [
    case(1, 16, OpByOp(reference), Copy(at_most=None), AXIS_OFF, tested=True),
    case(256, 1, dtype=BF16, tested=True),
    case(512, 16, sample(at_most=1 / 2), dtype=BF16),
    case(512, 16, sample(at_most=1 / 1.2)),
    case(8192, 1, dtype=BF16),
    case(256, 1, dtype=BF16, backward=True, tested=True),
    case(512, 16, dtype=BF16, backward=True),
]

SWEEPS = [
    Sweep(_delta_step, {"STEP_TILE_ELEMENTS": [4096, 8192, 16384]}, [case(1, 16)]),
    Sweep(_delta_plan, {"MOST_HEADS": [4, 8, 16]}, [case(512, 16, dtype=BF16)]),
]
