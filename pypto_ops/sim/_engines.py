"""Choosing the engine that computes a launch's values."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

import torch

from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _tiles, _unwritten
from pypto_ops.sim._call import Use
from pypto_ops.sim._code import rehearse, runner
from pypto_ops.sim._errors import Lacking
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
    run_graph: Callable[[KernelCall], list[Use]],
) -> list[Use]:
    _tiles.collect(call)
    if engine == "graph":
        return run_graph(call)
    try:
        return runner.launch(call, compile_code(call)).uses
    except Lacking as refusal:
        if engine == "code":
            raise
        reason = str(refusal)
    # A kernel that neither engine takes gets its error alone.
    uses = run_graph(call)
    _warn_of_interpreter(call, reason)
    return uses


def _warn_of_interpreter(call: KernelCall, reason: str) -> None:
    warnings.warn(
        f"kernel '{call.kernel.__name__}' runs on PyPTO's graph interpreter, which checks none of "
        f"a card's rules, because the code engine lacks one of its instructions:\n{reason}",
        RuntimeWarning,
        stacklevel=4,
    )


def run(
    kernel: Kernel, *args: Any, engine: Engine | None = None, outputs: Sequence[str] | None = None
) -> None:
    """Execute a ``@pypto.frontend.jit`` kernel on CPU tensors, writing its outputs in place.

    ``engine`` is ``"code"``, for the C++ that PyPTO generates for a card, or ``"graph"``, for
    PyPTO's interpreter. By default it is the first. Only a kernel with an instruction that the
    first lacks goes to the second, with a warning. The run mode that the kernel names is ignored,
    and `enable` is not needed.

    ``outputs`` names the parameters that the kernel must write in full. By default, it is only an
    error that it never touches a tensor which stands where an output would.
    """
    check_engine(engine)
    call = KernelCall.bind(kernel, args)
    places = None if outputs is None else _unwritten.places_of(call, outputs)
    uses = _compute(call, engine, program_for, interpret)
    written = [tensor for tensor, use in zip(call.tensors, uses, strict=True) if use.written]
    torch.autograd.graph.increment_version(written)
    _unwritten.check_run(call, uses, places)


class _DeviceQueue:
    """Runs the simulated device's launches. As on a card, a process compiles a variant once."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self._programs: dict[Hashable, Program | Lacking] = {}  # Or why there is none.
        self._strict = False
        self._interpreter = KeptInterpreter()

    def launch(self, call: KernelCall) -> None:
        engine = self.engine or ("code" if self._strict else None)
        if self._strict and engine == "graph":
            try:
                rehearse(call)
            except Lacking as refusal:
                _warn_of_interpreter(call, str(refusal))
        _unwritten.note_launch(call, _compute(call, engine, self._program_for, self._interpreter))

    @contextlib.contextmanager
    def strict(self) -> Iterator[None]:
        """Inside the block, the interpreter runs only if it was chosen, and hides no fault."""
        outer, self._strict = self._strict, True
        try:
            yield
        finally:
            self._strict = outer

    def _program_for(self, call: KernelCall) -> Program:
        if (variant := call.variant) not in self._programs:
            try:
                program = program_for(call)
                program.tasks  # noqa: B018 (builds them)
                self._programs[variant] = program
            except Lacking as refusal:
                self._programs[variant] = Lacking(*refusal.args)
        if isinstance(found := self._programs[variant], Lacking):
            raise Lacking(*found.args)
        return found


device_queue = _DeviceQueue()
