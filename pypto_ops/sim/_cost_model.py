"""Counting a kernel's cycles with PyPTO's cost model."""

import json
import os
import re
from functools import partial
from typing import NamedTuple

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._timeline import Core
from pypto_ops.sim._worker import run_once

_CORE_KINDS = {"AIC": "cube", "AIV": "vector"}


class Schedule(NamedTuple):
    """When each core was busy in one launch."""

    cycles: int
    cores: list[Core]
    trace: bytes  # For Perfetto, if it was asked for.


def _simulate(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, object], *, trace: bool
) -> Schedule:
    with compiled(kernel, buffers, constants, "ALL_COMPLETE") as (data, folder):
        # Hide `python3`, or the cost model ends by running plotting scripts that outlast the
        # simulation.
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
        # "pefetto" is PyPTO's spelling.
        events = (results / "_simulate.pefetto.trace.json").read_bytes() if trace else b""
        return Schedule(cycles, cores, events)


def schedule(call: KernelCall, *, trace: bool) -> Schedule:
    """Compiles the kernel in full. No tensor is written."""
    return run_once(partial(_simulate, trace=trace), call, values=False)
