"""The code engine: a kernel's generated C++, run on the host under PyPTO's own scheduler."""

import os
import threading
from typing import NamedTuple

from pypto_ops.npu.call import KernelCall
from pypto_ops.sim._program import Program, program_for
from pypto_ops.sim._runner import Depth, Outcome, Runner


class _SharedRunner:
    """One runner for all threads of the process, restarted whenever it has exited."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._runner: Runner | None = None

    def launch(self, call: KernelCall, program: Program, depth: Depth = Depth.VALUES) -> Outcome:
        with self._lock:
            if self._runner is None or not self._runner.alive:
                self._runner = Runner()
            return self._runner.launch(call, program, depth)


runner = _SharedRunner()


class Demands(NamedTuple):
    """The resources that a launch needs. `Profile` describes the fields."""

    largest_task: int
    workspace: int
    steps: int


def _demands(call: KernelCall, depth: Depth) -> Demands:
    program = program_for(call)
    outcome = runner.launch(call, program, depth)
    return Demands(program.largest_task, outcome.workspace, outcome.steps)


def demands(call: KernelCall) -> Demands:
    """Compile in full and run only the control flow. No tensor is written."""
    return _demands(call, Depth.CONTROL)


def rehearse(call: KernelCall) -> Demands:
    """A dry run of every task of a launch, which raises if a hardware rule is broken.

    Only index tensors are read and written. All others read as zeros, their memory is never touched
    and matrix products are skipped, so a real model's sizes are cheap.
    """
    return _demands(call, Depth.RULES)
