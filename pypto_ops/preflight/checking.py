"""Compiles each kernel variant and checks its launches against the hardware rules."""

import os
import re
import threading
from collections.abc import Container, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from pypto_ops.charges import Bill
from pypto_ops.npu.call import KernelCall
from pypto_ops.preflight.tracing import Launch
from pypto_ops.sim import _host_build
from pypto_ops.sim._code import demands
from pypto_ops.sim._errors import Refused
from pypto_ops.sim._estimate import Rehearser, Task, launch_cycles, task_cycles
from pypto_ops.sim._program import Program, program_for

# Each thread needs the memory of one compiler and one runner.
_MOST_THREADS = 4


class Verdict(NamedTuple):
    bill: Bill | None = None
    fault: str | None = None
    untimed: str | None = None  # Why the cost model gave no cycles.


def bill_of_launch(call: KernelCall, program: Program, tasks: list[Task]) -> Bill:
    return Bill(1, launch_cycles(tasks, task_cycles(call, program)), demands(call).steps)


def by_variant(launches: Iterable[Launch]) -> list[list[Launch]]:
    groups: dict[Hashable, list[Launch]] = {}
    for launch in launches:
        groups.setdefault(launch.call.variant, []).append(launch)
    return list(groups.values())


def check(
    variants: list[list[Launch]], timed: Container[Launch]
) -> Iterator[dict[Launch, Verdict]]:
    """Yields the verdicts for each variant's launches. Only those in `timed` get a bill."""
    # Build these first, so that a failure is not reported as a kernel's fault.
    _host_build.runner()
    _host_build.timer()
    checker = _Checker(timed)
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        for done in as_completed([pool.submit(checker.check, each) for each in variants]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


class _Checker(threading.local):
    """Each thread has its own runner, which is restarted after a fault."""

    def __init__(self, timed: Container[Launch]) -> None:
        self._timed = timed
        self._runner: Rehearser | None = None

    def check(self, launches: list[Launch]) -> dict[Launch, Verdict]:
        try:
            program = program_for(launches[0].call)
            program.tasks  # noqa: B018 (builds them)
        except Refused as error:  # Other errors, such as a missing compiler, are not kernel faults.
            return dict.fromkeys(launches, Verdict(fault=str(error)))
        return {launch: self._rehearse(launch, program) for launch in launches}

    def _rehearse(self, launch: Launch, program: Program) -> Verdict:
        if self._runner is None or not self._runner.alive:
            self._runner = Rehearser()
        try:
            tasks = self._runner.rehearse(launch.call, program)
        except RuntimeError as error:
            return Verdict(fault=str(error))
        if launch not in self._timed:
            return Verdict()
        try:
            return Verdict(bill_of_launch(launch.call, program, tasks))
        except RuntimeError as error:  # A limit of the cost model, not a kernel fault.
            lacking = re.search(r"No pipe type .* opcode=(\w+)", str(error))
            reason = f"lacks {lacking[1]}" if lacking else "fails on its kernel"
            return Verdict(untimed=f"PyPTO's cost model {reason}")
