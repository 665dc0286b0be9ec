"""Choosing the engine that computes a launch's values."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal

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
    # Warn afterwards, so that a kernel that fails on both engines gives only the error.
    uses = run_graph(call)
    _warn_of_interpreter(call, reason)
    return uses


def _warn_of_interpreter(call: KernelCall, reason: str) -> None:
    warnings.warn(
        f"kernel '{call.kernel.__name__}' runs on PyPTO's graph interpreter, which checks no "
        f"hardware rules, because the code engine lacks one of its instructions:\n{reason}",
        RuntimeWarning,
        stacklevel=4,
    )


def run(
    kernel: Kernel,
    *args: object,
    engine: Engine | None = None,
    outputs: Sequence[str] | None = None,
) -> None:
    """Execute a PyPTO kernel on CPU tensors, writing its outputs in place. It needs no `enable`.

    Args:
        kernel: A ``@pypto.frontend.jit`` function. Its ``run_mode`` option is ignored.
        *args: The kernel's arguments. Tensors must be contiguous and non-empty, with the annotated
            shapes and dtypes.
        engine: ``"code"`` runs the C++ that PyPTO generates for an NPU, and checks it against the
            hardware's rules. ``"graph"`` runs PyPTO's interpreter, which skips the compiler's
            passes and checks no rules. The default, None, uses ``"code"``, but falls back to
            ``"graph"`` with a RuntimeWarning for a kernel with an instruction that ``"code"``
            lacks.
        outputs: The names of the parameters that the kernel must write in full. With the default,
            None, the only error is a likely output that is neither read nor written: a tensor that
            follows a write-only one, or the last tensor if nothing is written. ``[]`` turns the
            check off. The ``"graph"`` engine does not check outputs.

    Raises:
        RuntimeError: If PyPTO rejects the kernel or it breaks a hardware rule, in which case
            nothing is written; or if it leaves an output unwritten.
    """
    check_engine(engine)
    call = KernelCall.bind(kernel, args)
    places = None if outputs is None else _unwritten.places_of(call, outputs)
    uses = _compute(call, engine, program_for, interpret)
    written = [tensor for tensor, use in zip(call.tensors, uses, strict=True) if use.written]
    torch.autograd.graph.increment_version(written)
    _unwritten.check_run(call, uses, places)


class _DeviceQueue:
    """Runs the simulated device's launches. As on hardware, a process compiles a variant once."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self._programs: dict[Hashable, Program | Lacking] = {}  # Or its build error.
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
        """Inside the block, never fall back to the interpreter, and always check hardware rules."""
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
