"""The overheads that an NPU is assumed to add to the cycles of PyPTO's cost model.

None of these figures was measured by this project. On a card, `selftest` measures them.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

CYCLES_PER_US = 1800
LEAST_CYCLES = 6503
SMALLEST_LAUNCH_US = 50.0
STEP_US = 1.4
LAUNCH_US = SMALLEST_LAUNCH_US - LEAST_CYCLES / CYCLES_PER_US - STEP_US
SMALLEST_ATEN_US = 10.0
BYTES_PER_US = 24.0 * 32 * CYCLES_PER_US
FLOPS_PER_US = 290e6

# benchmarks/modelled/README.md shows these too. The repositories are on GitHub.
SOURCES = {
    "CYCLES_PER_US": "The clock of PyPTO's cost model.",
    "LEAST_CYCLES": "That model's cycles for a launch of one small task, in one step.",
    "SMALLEST_LAUNCH_US": "Such a launch on a card. A PyPTO ReLU takes 49.5 to 52.5 µs on a 910B "
    "until its size begins to count: `operators/relu/reports/final/final_comparison.md` in "
    "`BobbyWeng/cannbot-ascendc-vs-pypto`.",
    "STEP_US": "The vendor's test of the scheduler has 132 steps, and notes 172 to 196 µs for "
    "them, or 206 to 217 in another version: `python/tests/st/test_ctrl_cpu_perf.py` in "
    "`hicann/pypto`.",
    "LAUNCH_US": "What is left of the smallest launch once its cycles and its step are paid for.",
    "SMALLEST_ATEN_US": "torch's `relu`, `mul` and `add` take 9 to 10.1 µs on a 910B: "
    "`reports/final/final_comparison.md` in `BobbyWeng/cannbot-ascendc-vs-pypto`.",
    "BYTES_PER_US": "24 cores each move 32 bytes of device memory a cycle: `lib/configs/A2A3.ini` "
    "in PyPTO 0.2.0.",
    "FLOPS_PER_US": "The best 16-bit product in "
    "`docs/zh/tutorials/debug/matmul_performance_guide.md` of `hicann/pypto`.",
}


class AtenOp(NamedTuple):
    """The bytes that an ATen op reads and writes, and the FLOPs of its matrix products."""

    traffic: int = 0
    flops: int = 0

    @property
    def microseconds(self) -> float:
        """The host, the memory and the matrix unit work concurrently, so the slowest decides."""
        return max(SMALLEST_ATEN_US, self.traffic / BYTES_PER_US, self.flops / FLOPS_PER_US)


@dataclass(frozen=True)
class Bill:
    """Some work on an NPU. Bills add up, as in `sum(bills, Bill())`."""

    # PyPTO's launches, with the modelled cycles and the scheduler's steps of them all.
    launches: int = 0
    cycles: int = 0
    steps: int = 0
    aten: Counter[AtenOp] = field(default_factory=Counter)

    def __add__(self, other: "Bill") -> "Bill":
        return Bill(
            self.launches + other.launches,
            self.cycles + other.cycles,
            self.steps + other.steps,
            self.aten + other.aten,
        )

    @property
    def aten_microseconds(self) -> float:
        return sum(count * op.microseconds for op, count in self.aten.items())

    @property
    def microseconds(self) -> float:
        """The modelled time, if nothing overlaps."""
        kernels = self.launches * LAUNCH_US + self.cycles / CYCLES_PER_US + self.steps * STEP_US
        return kernels + self.aten_microseconds
