"""Counting a kernel's cycles with PyPTO's cost model."""

import json
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _timeline
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._code import demands
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._timeline import Core
from pypto_ops.sim._worker import run_once

_CORE_KINDS = {"AIC": "cube", "AIV": "vector"}


@dataclass(frozen=True)
class Profile:
    """One launch on PyPTO's model of an Ascend 910B. Nothing in it is measured."""

    cycles: int
    tasks: int
    #: The share of the launch, from 0 to 1, that the average core of each kind spent on tasks.
    cube_utilisation: float
    vector_utilisation: float
    #: Tile operations in the largest task. CANN's compiler refuses a task with too many.
    largest_task: int = 0
    #: Bytes of device memory that PyPTO asks for, for values on their way between tasks.
    workspace: int = 0
    #: Loop bodies that the scheduler sets up. The model charges too little for them.
    steps: int = 0


def _simulate(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, Any], *, trace: bool
) -> tuple[int, list[Core], bytes]:
    with compiled(kernel, buffers, constants, "ALL_COMPLETE") as (data, folder):
        # The model ends by running plotting scripts with `python3`, which take longer than it does.
        os.putenv("PATH", str(folder))
        if refusal := require("pypto").pypto_impl.CostModelRunOnceDataFromHost(data, []):
            raise RuntimeError(refusal)
        results = folder / "CostModelSimulationOutput"
        report = (results / "_simulate.stat.report.txt").read_text()
        cycles = int(re.findall(r"Total Cycles\.*: *(\d+)", report)[0])
        cores = [
            Core(kind, [(task["execStart"], task["execEnd"]) for task in core["tasks"]])
            for core in json.loads((results / "_simulate.swim.json").read_bytes())
            if (kind := _CORE_KINDS.get(core["coreType"]))
        ]
        # The name is PyPTO's spelling.
        events = (results / "_simulate.pefetto.trace.json").read_bytes() if trace else b""
        return cycles, cores, events


def _utilisation(cores: list[Core], kind: str, cycles: int) -> float:
    busy = [sum(end - start for start, end in core.tasks) for core in cores if core.kind == kind]
    return sum(busy) / (len(busy) * cycles)


def profile(
    kernel: Kernel,
    *args: Any,
    trace: str | os.PathLike[str] | None = None,
    timeline: str | os.PathLike[str] | None = None,
) -> Profile:
    """Compile a ``@pypto.frontend.jit`` kernel in full and model one launch on CPU tensors.

    No tensor is written. ``trace`` names a JSON file to save for https://ui.perfetto.dev, and
    ``timeline`` a picture (PNG, SVG or PDF) of each core's tasks.
    """
    call = KernelCall.bind(kernel, args)
    cycles, cores, events = run_once(
        partial(_simulate, trace=trace is not None), call, values=False
    )
    if trace is not None:
        Path(trace).write_bytes(events)
    if timeline is not None:
        _timeline.draw(kernel.__name__, cycles, cores, Path(timeline))
    return Profile(
        cycles=cycles,
        tasks=sum(len(core.tasks) for core in cores),
        cube_utilisation=_utilisation(cores, "cube", cycles),
        vector_utilisation=_utilisation(cores, "vector", cycles),
        **demands(call)._asdict(),
    )
