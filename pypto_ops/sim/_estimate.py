"""Modelled cycles for launches that are too large for `profile`.

`profile` makes PyPTO's cost model trace every instruction of every task, which takes minutes and
gigabytes for a large model's LM head. Here the cost model runs twice without tracing: first to time
each distinct task function, then to schedule the launch's task graph with those times.
"""

import ctypes
import itertools
import json
import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _host_build
from pypto_ops.sim._cache import cached, digest, pypto_libraries
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._program import Program
from pypto_ops.sim._runner import Depth, Runner
from pypto_ops.sim._worker import run_once

# Core types in a task graph: vector and cube. Any other task is a hub, which only joins
# dependencies.
_CORES = {0: "AIV", 1: "AIC"}
# The cost model's mode that runs each task function once.
_EACH_TASK_ONCE = 2


class Task(NamedTuple):
    batch: int
    number: int
    function: str
    kind: int
    successors: list[int]


class Rehearser(Runner):
    """A runner for rehearsals: dry runs that check the hardware rules but compute no values."""

    def rehearse(self, call: KernelCall, program: Program) -> list[Task]:
        """Returns the launch's task graph. Raises RuntimeError if a task breaks a hardware rule."""
        if not self.launch(call, program, Depth.RULES).tasks:
            return []
        lines = (self._folder / "dyn_topo.txt").read_text().splitlines()
        rows = ([*filter(None, line.split(","))] for line in lines if line[:1].isdigit())
        return [Task(int(r[0]), int(r[1]), r[6], int(r[7]), [*map(int, r[9:])]) for r in rows]


def _model_each_task_once() -> None:
    """PyPTO reads these settings only from its config file, so point it at an edited copy."""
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


def _time_tasks(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, object]
) -> dict[str, int]:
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
    """The sum over the launch's batches of tasks, which the cost model runs one after another."""
    batches = itertools.groupby(tasks, key=lambda task: task.batch)
    graphs = Counter(_graph(list(batch), cycles) for _, batch in batches)
    return sum(count * _batch_cycles(graph) for graph, count in graphs.items())


def _graph(tasks: list[Task], cycles: Mapping[str, int]) -> str:
    """The tasks as the cost model's JSON for fixed-duration tasks. A repeated edge counts once."""
    awaited = Counter(number for task in tasks for number in set(task.successors))
    return json.dumps(
        [
            {
                "taskId": task.number,
                "funcName": task.function,
                "coreType": _CORES.get(task.kind, "HUB"),
                "execTime": cycles.get(task.function, 0),
                "successors": task.successors,
                "remainingPredecessors": awaited[task.number],
            }
            for task in tasks
        ]
    )


def _batch_cycles(graph: str) -> int:
    def save(file: Path) -> None:
        (file.parent / "graph.json").write_text(graph)
        command = [_host_build.timer(), Path("graph.json"), file]
        environment = _host_build.environment(file.parent)
        if subprocess.run(
            command, cwd=file.parent, env=environment, capture_output=True
        ).returncode:
            raise RuntimeError("PyPTO's cost model failed on the launch's task graph")

    return int(cached(f"cycles/{digest(graph)}", save).read_text())
