"""What a case file uses. It defines ``CASES``, and ``SWEEPS`` for its kernel's constants."""

from benchmarks.modelled.harness.baselines import Copy, OpByOp, Published, Rival, WithConstants
from benchmarks.modelled.harness.case import Case, bill_of, tensor
from benchmarks.modelled.harness.sweep import Sweep

__all__ = [
    "Case",
    "Copy",
    "OpByOp",
    "Published",
    "Rival",
    "Sweep",
    "WithConstants",
    "bill_of",
    "tensor",
]
