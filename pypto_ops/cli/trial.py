"""What `selftest` does to one op on one device."""

import re
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from pypto_ops import sim
from pypto_ops.cli.fused_ops import FUSED_OPS, FusedOp
from pypto_ops.core.op import Op
from pypto_ops.npu.launch import is_simulated
from pypto_ops.npu.records import record
from pypto_ops.testing.contract import checks, library_ops
from pypto_ops.testing.guard_bands import guard_bands
from pypto_ops.testing.maker import copy_to, workload
from pypto_ops.testing.values import check_call, describe, effects

_ROUNDS = 5
_SECONDS_A_ROUND = 0.02


@dataclass(frozen=True)
class Target:
    device: torch.device
    description: str
    simulated: bool = False


@dataclass(frozen=True)
class Timing:
    arguments: str
    ours_ms: float
    stock_ms: float
    fallback: str | None
    first_call_ms: float
    fused_op: str | None = None  # torch_npu's fused op, on a real NPU.
    fused_ms: float | None = None
    fused_error: str | None = None


@dataclass(frozen=True)
class Modelled:
    """The cost model's result for the call that would be timed on a real device."""

    arguments: str
    launches: int | None = None
    cycles: int | None = None
    why_not: str | None = None


Step = Callable[[], Timing | Modelled | None]


@dataclass
class OpReport:
    op: str
    passed: int = 0
    failures: dict[str, dict[str, str]] = field(default_factory=dict)
    timing: Timing | None = None
    modelled: Modelled | None = None

    def run(self, name: str, step: Step) -> None:
        try:
            found = step()
        except Exception as error:  # One broken op must not hide the state of the others.
            self.failures[name] = {"error": str(error), "traceback": traceback.format_exc()}
        else:
            self.passed += 1
            if isinstance(found, Timing):
                self.timing = found
            elif found:
                self.modelled = found


def label(op: Op) -> str:
    return op.overload.name().removeprefix("pypto::")


def choose_ops(names: list[str] | None, own: Sequence[Op] = ()) -> list[Op]:
    """The ops in `names`. The default is the user's `own` ops if any, or else the library's.

    An op without samples, such as a backward op, is checked only through the ops that call it.
    """
    sampled = [op for op in own if op.samples]
    if own and not sampled:
        raise ValueError(f"--import: give samples to define_op for {', '.join(map(label, own))}")
    ops = {label(op): op for op in (*library_ops(), *sampled)}
    known = {op.name: op for op in sampled} | ops
    if unknown := [name for name in names or () if name not in known]:
        raise ValueError(f"--ops: there is no op {unknown[0]}; choose from {', '.join(ops)}")
    return list(dict.fromkeys(known[name] for name in names or ())) or sampled or [*ops.values()]


def choose_device(name: str | None) -> Target:
    npu = getattr(torch, "npu", None)
    count = npu.device_count() if npu and not is_simulated() else 0
    name = name or ("npu" if count else "cpu")
    if name == "cpu":
        threads, isa = torch.get_num_threads(), torch.ops._pypto_ops.isa()
        return Target(torch.device("cpu"), f"cpu: {isa}, threads: {threads}")
    if name == "sim":
        sim.enable(engine="code")
        description = (
            "simulated NPU: the kernels' generated code runs on the host, so nothing is timed"
        )
        return Target(torch.device("npu", 0), description, simulated=True)
    if not (parsed := re.fullmatch(r"npu(?::(\d+))?", name)):
        raise ValueError(f"--device must be cpu, npu, npu:N or sim, got {name}")
    index = int(parsed[1] or 0)
    if npu is None or index >= count:
        raise ValueError(
            f"--device {name}: there are {count} NPUs. "
            "Run `python -m pypto_ops doctor`, or use --device sim"
        )
    return Target(torch.device("npu", index), f"npu:{index}: {npu.get_device_name(index)}")


def plan(op: Op, target: Target, is_own: bool = False) -> list[tuple[str, Step]]:
    """The steps for one op: a call at a model's size, then the device-dependent contract checks.

    A user's own op gets every check of the contract, since the library's tests do not cover it.
    """
    steps: list[tuple[str, Step]] = [
        (name, check if target.simulated else partial(_between_bands, check))
        for name, check in checks(op, target.device)
        if is_own or name.startswith(("values", "gradients", "errors"))
    ]
    if target.simulated:
        return [*steps, ("model size", partial(_check_and_model, op))] if is_own else steps
    # This goes first, so that `first_call_ms` includes the compile that a sample might trigger.
    return [("model size", partial(_check_and_time, op, target.device)), *steps]


def _between_bands(check: Callable[[], None]) -> None:
    with guard_bands():
        check()


def _check_and_model(op: Op) -> Modelled:
    args = workload(op)[0]
    check_call(op, args, "npu")
    try:
        profile = sim.profile(op, *args)
    except (RuntimeError, ValueError) as error:  # A limit of the cost model, not a failure.
        return Modelled(describe(args), why_not=first_line(error))
    return Modelled(describe(args), profile.launches, profile.cycles)


def _check_and_time(op: Op, device: torch.device) -> Timing:
    args, stock = workload(op)
    first_args = copy_to(args, device)
    with record() as calls, guard_bands():
        start = time.perf_counter()
        result = effects(op, op, first_args)[0]
        first_call_ms = (time.perf_counter() - start) * 1e3
        check_call(op, args, device)
    rivals: list[Callable[[], object]] = [partial(f, *copy_to(args, device)) for f in (op, stock)]
    fused, fused_error = _fused_op(op, device), None
    if fused:
        try:
            rivals.append(fused.checked_call(copy_to(args, device), result))
        except Exception as error:  # This torch_npu or CANN lacks the op. Ours still passes.
            fused_error = first_line(error)
    ours_ms, stock_ms, *fused_ms = milliseconds(rivals, device)
    return Timing(
        describe(args),
        ours_ms,
        stock_ms,
        fallback=next((call.fallback for call in calls if call.fallback), None),
        first_call_ms=first_call_ms,
        fused_op=fused.name if fused else None,
        fused_ms=fused_ms[0] if fused_ms else None,
        fused_error=fused_error,
    )


def _fused_op(op: Op, device: torch.device) -> FusedOp | None:
    if device.type != "npu" or label(op) not in FUSED_OPS:
        return None
    fused = FUSED_OPS[label(op)]
    return fused if fused.chip in torch.get_device_module(device).get_device_name(device) else None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def milliseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each call's median time. Rounds are interleaved, so that changes in load affect all alike."""
    rounds = [[_time(call, device) for call in calls] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _time(call: Callable[[], object], device: torch.device) -> float:
    """Milliseconds per call, after one warm-up call."""
    synchronize = partial(torch.get_device_module(device).synchronize, device)
    call()
    synchronize()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < _SECONDS_A_ROUND:
        call()
        calls += 1
    synchronize()
    return (time.perf_counter() - start) / calls * 1e3
