"""A case, and counting the cycles of the kernels that it launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pypto_ops import sim
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import capture


class Baseline(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def at_most(self) -> float | None:
        """The target for our cycles divided by the baseline's."""

    def cycles(self, case: "Case") -> int: ...


@dataclass(frozen=True)
class Case:
    name: str
    #: A host wrapper or an op. Its PyPTO launches are added up; ATen's are not modelled.
    function: Callable[..., Any]
    #: Makes the arguments, with `tensor`.
    arguments: Callable[[], Sequence[Any]]
    against: Sequence[Baseline] = ()
    #: Whether the tests hold this case to its recorded count. Give each kernel one cheap case.
    tested: bool = False

    def cycles(self) -> int:
        return sum(map(cycles_of, launches(self.function, self.arguments())))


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


def cycles_of(call: KernelCall) -> int:
    return sim.profile(call.kernel, *call.tensors, *call.constants.values()).cycles
