"""linear with the weight of Qwen3-0.6B's MLP. The kernel leaves more than 256 rows to ATen."""

import torch

from benchmarks.modelled.harness import Case, Copy, Sweep, tensor
from pypto_ops.kernels.products import linear


def case(rows: int, features: int = 3072, size: int = 1024, tested: bool = False) -> Case:
    return Case(
        f"linear bf16 [{rows}, {size}] to {features}",
        linear.linear,
        lambda: (*(tensor(n, size, dtype=torch.bfloat16) for n in (rows, features)), None),
        against=[Copy()],
        tested=tested,
    )


CASES = [case(1, tested=True), case(1, 1024, 3072), case(linear.MAX_ROWS)]
SWEEPS = [Sweep(linear, {"WEIGHT_BYTES": [128 << 10, 256 << 10, 512 << 10]}, CASES[:2])]
