"""Choosing the engine that computes a launch's values."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, Literal

import torch

from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim._code import runner
from pypto_ops.sim._errors import Refused
from pypto_ops.sim._interpreter import KeptInterpreter, interpret
from pypto_ops.sim._program import Program, program_for

Engine = Literal["code", "graph"]


def check_engine(engine: object) -> None:
    if engine not in ("code", "graph", None):
        raise ValueError(f'engine must be "code", "graph" or None, got {engine!r}')


def _compute(
    call: KernelCall,
    engine: Engine | None,
    compile_code: Callable[[KernelCall], Program],
    run_graph: Callable[[KernelCall], list[torch.Tensor]],
) -> list[torch.Tensor]:
    """Returns the tensors that the kernel wrote to."""
    if engine == "graph":
        return run_graph(call)
    try:
        return runner.launch(call, compile_code(call)).written
    except Refused as refusal:
        if engine == "code":
            raise
        reason = str(refusal)
    # A kernel that neither engine takes gets its error alone.
    written = run_graph(call)
    warnings.warn(
        f"kernel '{call.kernel.__name__}' runs on PyPTO's graph interpreter, which misses overruns "
        f"and races, because its generated code cannot run here:\n{reason}",
        RuntimeWarning,
        stacklevel=3,
    )
    return written


def run(kernel: Kernel, *args: Any, engine: Engine | None = None) -> None:
    """Execute a ``@pypto.frontend.jit`` kernel on CPU tensors, writing its outputs in place.

    ``engine`` is ``"code"``, for the C++ that PyPTO generates for a card, or ``"graph"``, for
    PyPTO's interpreter. By default it is the first, or with a warning the second if that cannot
    take the kernel. The run mode that the kernel names is ignored, and `enable` is not needed.
    """
    check_engine(engine)
    written = _compute(KernelCall.bind(kernel, args), engine, program_for, interpret)
    torch.autograd.graph.increment_version(written)


class _DeviceQueue:
    """Runs the simulated device's launches. As on a card, a process compiles a variant once."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self._programs: dict[Hashable, Program | str] = {}  # Or why there is none.
        self._interpreter = KeptInterpreter()

    def launch(self, call: KernelCall) -> None:
        _compute(call, self.engine, self._program_for, self._interpreter)

    def _program_for(self, call: KernelCall) -> Program:
        if (variant := call.variant) not in self._programs:
            try:
                program = program_for(call)
                program.tasks  # noqa: B018 (builds them)
                self._programs[variant] = program
            except Refused as refusal:
                self._programs[variant] = str(refusal)
        if isinstance(found := self._programs[variant], str):
            raise Refused(found)
        return found


device_queue = _DeviceQueue()
