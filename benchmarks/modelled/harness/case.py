"""A case, and counting the cycles of the kernels that it launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from pypto_ops import sim
from pypto_ops.charges import Bill
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import capture
from pypto_ops.preflight.aten_ops import aten_ops
from pypto_ops.preflight.checking import bill_of_launch
from pypto_ops.sim._estimate import Rehearser
from pypto_ops.sim._hollow import hollow
from pypto_ops.sim._program import program_for


class _Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def at_most(self) -> float | None:
        """The target for our cost divided by the baseline's."""


@runtime_checkable
class Charged(_Named, Protocol):
    """Other launches for the same work. They are compared after a card's charges."""

    def bill(self, case: "Case") -> Bill: ...


class OneKernel(_Named, Protocol):
    """Another kernel in the place of ours. Only their cycles are compared."""

    def cycles(self, case: "Case") -> int: ...


Baseline = Charged | OneKernel


@dataclass(frozen=True)
class Case:
    name: str
    #: A host wrapper or an op. Its ATen ops are in its bill, but not in its cycles.
    function: Callable[..., Any]
    #: Makes the arguments, with `tensor`.
    arguments: Callable[[], Sequence[Any]]
    against: Sequence[Baseline] = ()
    #: Whether the tests hold this case to its recorded count. Give each kernel one cheap case.
    tested: bool = False

    def cycles(self) -> int:
        return self.bill().cycles

    def bill(self) -> Bill:
        return bill_of(self.function, self.arguments)


def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An uninitialised tensor on the NPU. The model reads only int32 values."""
    if not hasattr(torch, "npu"):
        sim.enable()
    return torch.empty(shape, dtype=dtype, device="npu")


def launches(function: Callable[..., Any], arguments: Sequence[Any]) -> list[KernelCall]:
    with capture() as calls:
        function(*arguments)
    if not calls:
        raise ValueError(f"{function} launched no PyPTO kernel")
    return calls


def profiled(call: KernelCall) -> Bill:
    profile = sim.profile(call.kernel, *call.tensors, *call.constants.values())
    return Bill(1, profile.cycles, profile.steps)


def estimated(call: KernelCall) -> Bill:
    """As `preflight` models a launch, which takes seconds where `profiled` would take minutes."""
    program = program_for(call)
    return bill_of_launch(call, program, Rehearser().rehearse(call, program))


def bill_of(
    function: Callable[..., Any],
    arguments: Callable[[], Sequence[Any]] = tuple,
    model: Callable[[KernelCall], Bill] = profiled,
) -> Bill:
    """The launches and the ATen ops of one call. Those that make its arguments do not count."""
    with hollow():
        with capture():
            function(*arguments())  # A host wrapper makes its constants at the first call.
        made = arguments()
        with capture() as calls, aten_ops() as aten:
            function(*made)
    return sum(map(model, calls), Bill(aten=aten))
