"""Modelled cycles for launches that are too large for `profile`.

PyPTO's cost model steps through every instruction of every task, which takes minutes and gigabytes
for a large model's head. Here it times each kind of task once, and the launch's own task graph is
then scheduled with those times, at the model's charges for handing tasks out.
"""

import ctypes
import heapq
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim._cache import cached, pypto_libraries
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._program import Program
from pypto_ops.sim._runner import Depth, Runner
from pypto_ops.sim._worker import run_once

# The model's Ascend 910B has six schedulers. Each serves eight vector and four cube cores, which
# the task graph calls kinds 0 and 1. A task of another kind only joins dependencies.
_SCHEDULERS = 6
_CORES = (0,) * 8 + (1,) * 4
# A scheduler's cycles to poll a core, to tell a finished task's successor, and to hand out a task.
_POLL, _RESOLVE, _DISPATCH = 240, 390, 200
# The model's clock has reached this when its first task can start.
_START = 544
# The cost model's mode in which it runs each kind of task once.
_EACH_TASK_ONCE = 2


class Task(NamedTuple):
    batch: int
    number: int
    function: str
    kind: int
    successors: list[int]


# A scheduler's busy cores, each with the time at which its task ends.
Cores = dict[int, tuple[int, Task]]


class Rehearser(Runner):
    """A runner that also gives the task graph of what it has run."""

    def rehearse(self, call: KernelCall, program: Program) -> list[Task]:
        """Raises RuntimeError if a task breaks a card's rule."""
        if not self.launch(call, program, Depth.RULES).tasks:
            return []
        lines = (self._folder / "dyn_topo.txt").read_text().splitlines()
        rows = ([*filter(None, line.split(","))] for line in lines if line[:1].isdigit())
        return [Task(int(r[0]), int(r[1]), r[6], int(r[7]), [*map(int, r[9:])]) for r in rows]


def _model_each_task_once() -> None:
    """PyPTO reads these settings only from its file, so it is made to read a changed copy."""
    settings = json.loads((pypto_libraries() / "configs/tile_fwk_config.json").read_bytes())
    settings["global"]["platform"]["enable_cost_model"] = True
    settings["global"]["simulation"] |= {"sim_mode": _EACH_TASK_ONCE, "draw_function_graph": False}
    Path("settings.json").write_text(json.dumps(settings))
    os.putenv("TILEFWK_CONFIG_PATH", "settings.json")
    interface = ctypes.CDLL(str(pypto_libraries() / "libtile_fwk_interface.so"))
    instance = interface["_ZN3npu8tile_fwk13ConfigManager8InstanceEv"]
    instance.restype = ctypes.c_void_p
    interface["_ZN3npu8tile_fwk13ConfigManager10InitializeEv"](ctypes.c_void_p(instance()))
    simulation = ctypes.CDLL(str(pypto_libraries() / "libtile_fwk_simulation.so"))
    simulation.ExecuteSimulation(None, None)  # This mode reads neither argument.


def _time_tasks(kernel: Kernel, buffers: list[Buffer], constants: dict[str, Any]) -> dict[str, int]:
    with compiled(kernel, buffers, constants, "ALL_COMPLETE") as (_, folder):
        _model_each_task_once()
        (times,) = folder.glob("CostModelSimulationOutput/*leafFuncs.executetime.json")
        return {str(f["FuncHash"]): f["TotalCycles"] for f in json.loads(times.read_bytes())}


def task_cycles(call: KernelCall, program: Program) -> dict[str, int]:
    """The modelled cycles of each of a program's functions."""

    def save(file: Path) -> None:
        file.write_text(json.dumps(run_once(_time_tasks, call, values=False)))

    cycles: dict[str, int] = json.loads(cached(f"cycles/{program.folder.name}", save).read_bytes())
    return cycles


def launch_cycles(tasks: Iterable[Task], cycles: Mapping[str, int]) -> int:
    """A batch of tasks starts when the one before it has ended."""
    batches = itertools.groupby(tasks, key=lambda task: task.batch)
    return _START + sum(_Schedule(list(batch), cycles).length() for _, batch in batches)


class _Schedule:
    """Each scheduler goes round: it polls its cores, and then hands ready tasks to them."""

    def __init__(self, tasks: list[Task], cycles: Mapping[str, int]) -> None:
        self._cycles = cycles
        self._tasks = {task.number: task for task in tasks}
        self._awaited = Counter(number for task in tasks for number in task.successors)
        self._left = len(tasks)
        # For each kind of core, a heap of the times from which tasks are ready, with their numbers.
        self._ready: dict[int, list[tuple[int, int]]] = {kind: [] for kind in _CORES}
        for task in [task for task in tasks if not self._awaited[task.number]]:
            self._release(task, 0)

    def length(self) -> int:
        cores: list[Cores] = [{} for _ in range(_SCHEDULERS)]
        rounds, now = [(0, scheduler) for scheduler in range(_SCHEDULERS)], 0
        while self._left:
            now, scheduler = heapq.heappop(rounds)
            end = self._dispatch(cores[scheduler], self._poll(cores[scheduler], now))
            heapq.heappush(rounds, (end, scheduler))
        return now

    def _release(self, task: Task, now: int) -> None:
        if task.kind in self._ready:
            heapq.heappush(self._ready[task.kind], (now, task.number))
        else:
            self._finish(task, now)

    def _finish(self, task: Task, now: int) -> int:
        self._left -= 1
        for number in task.successors:
            now += _RESOLVE
            self._awaited[number] -= 1
            if not self._awaited[number]:
                self._release(self._tasks[number], now)
        return now

    def _poll(self, cores: Cores, start: int) -> int:
        now = start
        for core in range(len(_CORES)):
            now += _POLL
            if core in cores and cores[core][0] <= start:
                now = self._finish(cores.pop(core)[1], now)
        return now

    def _dispatch(self, cores: Cores, now: int) -> int:
        for core, kind in enumerate(_CORES):
            ready = self._ready[kind]
            if core not in cores and ready and ready[0][0] <= now:
                task = self._tasks[heapq.heappop(ready)[1]]
                now += _DISPATCH
                cores[core] = now + self._cycles[task.function], task
        return now
