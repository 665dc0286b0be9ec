"""What a case can be compared with. ``at_most`` is the target for our cost over theirs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from benchmarks.modelled.harness.case import Case, bill_of, launches
from benchmarks.modelled.harness.copy_kernel import copy_cycles
from benchmarks.modelled.harness.sweep import overridden
from pypto_ops.charges import Bill
from pypto_ops.preflight.aten_ops import bytes_of


@dataclass(frozen=True)
class Copy:
    """A copy that moves as many bytes as the kernel's inputs and outputs hold."""

    at_most: float | None = None
    name: str = "copy"

    @staticmethod
    def for_tokens(tokens: int, *, memory_bound: bool = True) -> "Copy":
        """Has a target where bytes decide the time. On one token, the number of operands does."""
        return Copy(1.25 if memory_bound and tokens > 1 else None)

    def cycles(self, case: Case) -> int:
        calls = launches(case.function, case.arguments())
        return copy_cycles(sum(bytes_of(call.tensors) for call in calls))


@dataclass(frozen=True)
class OpByOp:
    """``reference`` on the case's arguments, with the charge for each ATen op that it calls."""

    reference: Callable[..., Any]
    at_most: float | None = 0.5
    name: str = "op by op"

    def bill(self, case: Case) -> Bill:
        return bill_of(self.reference, case.arguments)


@dataclass(frozen=True)
class Rival:
    """Another host wrapper, on the case's arguments."""

    name: str
    function: Callable[..., Any]
    at_most: float | None = None

    def cycles(self, case: Case) -> int:
        return replace(case, function=self.function).cycles()


@dataclass(frozen=True)
class WithConstants:
    """The case itself with other values for a module's constants, such as ``COMBINE_AXIS``."""

    name: str
    module: ModuleType
    constants: dict[str, Any]
    at_most: float | None = None

    def cycles(self, case: Case) -> int:
        with overridden(self.module, self.constants):
            return case.cycles()


@dataclass(frozen=True)
class Published:
    """A count from the same model for a kernel that is not in this repository."""

    name: str
    count: int
    at_most: float | None = None

    def cycles(self, case: Case) -> int:
        return self.count
