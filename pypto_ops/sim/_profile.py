"""`profile`: the modelled cost of a kernel, or of all the launches that a function makes."""

import json
import os
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pypto_ops.npu.call import Kernel, KernelCall, is_kernel
from pypto_ops.npu.launch import execute, intercept
from pypto_ops.npu.records import record
from pypto_ops.sim import _timeline
from pypto_ops.sim._call import is_needed, memory_of
from pypto_ops.sim._code import Demands, demands
from pypto_ops.sim._cost_model import Schedule, schedule
from pypto_ops.sim._device import enable
from pypto_ops.sim._timeline import Core

_Modelled = tuple[Schedule, Demands]


@dataclass(frozen=True)
class Profile:
    """Launches in turn on PyPTO's model of an Ascend 910B. Nothing in it is measured."""

    cycles: int
    tasks: int
    #: The share of the cycles, from 0 to 1, that the average core of each kind spent on tasks.
    cube_utilisation: float
    vector_utilisation: float
    #: Tile operations in the largest task. CANN's compiler refuses a task with too many.
    largest_task: int = 0
    #: The most bytes of device memory that a launch needs for values on their way between tasks.
    workspace: int = 0
    #: Loop bodies that the scheduler sets up. The model charges too little for them.
    steps: int = 0
    launches: int = 1


def profile(
    kernel: Kernel | Callable[..., Any],
    *args: Any,
    trace: str | os.PathLike[str] | None = None,
    timeline: str | os.PathLike[str] | None = None,
) -> Profile:
    """Compile a ``@pypto.frontend.jit`` kernel in full and model one launch on CPU tensors.

    Given an op or any other function, call it on the simulated device, with copies of the tensors
    in ``args``, and sum its launches. This enables that device.

    No argument is written. ``trace`` names a JSON file to save for https://ui.perfetto.dev, and
    ``timeline`` a picture (PNG, SVG or PDF) of each core's tasks.
    """
    if not callable(kernel):
        raise TypeError(f"kernel must be a kernel, an op or a function, got {kernel!r}")
    name = getattr(kernel, "__name__", None) or getattr(kernel, "name", type(kernel).__name__)
    if is_kernel(kernel):
        modelled = [_model(KernelCall.bind(kernel, args), trace is not None)]
    else:
        modelled = _model_call(name, kernel, args, trace is not None)
    schedules, asked = zip(*modelled, strict=True)
    cycles, cores = sum(each.cycles for each in schedules), _cores_in_turn(schedules)
    if trace is not None:
        Path(trace).write_text(json.dumps({"traceEvents": list(_events_in_turn(schedules))}))
    if timeline is not None:
        _timeline.draw(name, cycles, cores, Path(timeline))
    return Profile(
        cycles=cycles,
        tasks=sum(len(core.tasks) for core in cores),
        cube_utilisation=_utilisation(cores, "cube", cycles),
        vector_utilisation=_utilisation(cores, "vector", cycles),
        largest_task=max(each.largest_task for each in asked),
        workspace=max(each.workspace for each in asked),
        steps=sum(each.steps for each in asked),
        launches=len(modelled),
    )


def _model(call: KernelCall, trace: bool) -> _Modelled:
    return schedule(call, trace=trace), demands(call)


def _model_call(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], trace: bool
) -> list[_Modelled]:
    """Each launch also runs, since its results may steer the next. Like ones are modelled once."""
    enable()
    known: dict[Hashable, _Modelled] = {}
    modelled = []

    def take(call: KernelCall) -> None:
        indices = [zlib.crc32(memory_of(t)) for t in call.tensors if is_needed(call, t, False)]
        if (key := (call.variant, *(t.shape for t in call.tensors), *indices)) not in known:
            known[key] = _model(call, trace)
        modelled.append(known[key])
        execute(call)

    copies = _on_device(args)
    with intercept(take), record() as calls:
        function(*copies)
    fallbacks = "; ".join(dict.fromkeys(f"{c.op}: {c.fallback}" for c in calls if c.fallback))
    if not modelled:
        raise ValueError(f"{name} launched no PyPTO kernel{fallbacks and f' ({fallbacks})'}")
    if fallbacks:
        message = f"the profile of {name} leaves out calls that ran ATen ({fallbacks})"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return modelled


def _on_device(args: tuple[Any, ...]) -> Any:
    """A tensor that is given twice is copied once."""
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            moved = tensor.detach().to("npu" if tensor.is_cpu else tensor.device, copy=True)
            copies[id(tensor)] = moved.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copy, args)


def _cores_in_turn(schedules: tuple[Schedule, ...]) -> list[Core]:
    cores, offset = [Core(core.kind, []) for core in schedules[0].cores], 0
    for each in schedules:
        for whole, part in zip(cores, each.cores, strict=True):
            whole.tasks.extend((start + offset, end + offset) for start, end in part.tasks)
        offset += each.cycles
    return cores


def _events_in_turn(schedules: tuple[Schedule, ...]) -> Iterator[dict[str, Any]]:
    """Events without a time name the cores. The scheduler's go on after a launch has ended."""
    offset = first_id = 0
    for index, each in enumerate(schedules):
        events = json.loads(each.trace)["traceEvents"]
        shifts = {"ts": offset, "id": first_id}
        for event in events:
            if event["ts"] + event.get("dur", 0) <= each.cycles if "ts" in event else index == 0:
                yield event | {key: event[key] + by for key, by in shifts.items() if key in event}
        offset += each.cycles
        first_id += 1 + max(event.get("id", 0) for event in events)


def _utilisation(cores: list[Core], kind: str, cycles: int) -> float:
    busy = [sum(end - start for start, end in core.tasks) for core in cores if core.kind == kind]
    return sum(busy) / (len(busy) * cycles)
