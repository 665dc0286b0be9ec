"""`profile`: the modelled cost of a kernel, or of all the launches that a function makes."""

import json
import os
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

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
    """The cost of launches run back to back on PyPTO's model of an Ascend 910B. Not measured."""

    #: The total modelled cycles. 1,800 cycles are a microsecond.
    cycles: int
    #: The number of tasks that the scheduler gave to cores.
    tasks: int
    #: The fraction of the cycles, from 0 to 1, for which the average core of each kind was busy.
    cube_utilisation: float
    vector_utilisation: float
    #: Tile operations in the largest task. CANN's compiler refuses a task with too many.
    largest_task: int = 0
    #: The most bytes of device memory that any launch needs for values passed between tasks. It
    #: leaves out a ``pypto.tensor`` of dynamic size.
    workspace: int = 0
    #: Loop iterations that the scheduler sets up. `cycles` underestimates what they cost.
    steps: int = 0
    #: The number of kernel launches.
    launches: int = 1


def profile(
    kernel: Kernel | Callable[..., object],
    *args: object,
    trace: str | os.PathLike[str] | None = None,
    timeline: str | os.PathLike[str] | None = None,
) -> Profile:
    """Compile kernels in full and return their cost on PyPTO's cost model. No argument is written.

    Args:
        kernel: A ``@pypto.frontend.jit`` kernel, for which one launch is modelled. Or an op or any
            other function, such as a training step: `profile` then calls `enable`, runs the
            function on the simulated device, and sums its launches, backward passes included. ATen
            ops are not counted, and an op that falls back to ATen gives a RuntimeWarning.
        *args: The arguments. A kernel takes CPU tensors. A function gets copies of the tensors on
            the simulated device.
        trace: A JSON file to write for https://ui.perfetto.dev, with cycles as the unit of time. By
            default none is written.
        timeline: A PNG, SVG or PDF file in which to draw each core's tasks. By default none is
            drawn.

    Raises:
        ValueError: If the function launches no PyPTO kernel.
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
    name: str, function: Callable[..., object], args: tuple[object, ...], trace: bool
) -> list[_Modelled]:
    """Also runs each launch, since later ones may depend on it. Repeats are modelled once."""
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


def _on_device(args: tuple[object, ...]) -> tuple[object, ...]:
    """Copies the tensors to the simulated device. A tensor that is passed twice is copied once."""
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


def _events_in_turn(schedules: tuple[Schedule, ...]) -> Iterator[dict[str, object]]:
    """Joins the launches' trace events on one time axis.

    Events without a timestamp name the cores, so only the first launch's are kept. Scheduler events
    that outlast their launch are dropped.
    """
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
