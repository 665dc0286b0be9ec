"""Measures on a real NPU the overheads and rates that `pypto_ops.charges` assumes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from pypto_ops import charges
from pypto_ops._extras import require
from pypto_ops.cli import trial
from pypto_ops.npu.launch import launch

# At these step counts the device, not the host, limits a launch's time.
_STEPS = 256, 1024
# The cycles that the cost model already counts for each additional step.
_CYCLES_A_STEP = 200
_ROW = 64
# Several times the size of an NPU's L2 cache.
_LARGE_BYTES = 512 << 20
_MATRIX = 8192


@dataclass(frozen=True)
class Charge:
    name: str  # In `pypto_ops.charges`.
    assumed: float
    measured: float | None = None
    why_not: str | None = None


def _microseconds(device: torch.device, *calls: Callable[[], object]) -> list[float]:
    return [1e3 * each for each in trial.milliseconds(calls, device)]


def _copies(device: torch.device, *steps: int) -> list[float]:
    require("pypto")
    from pypto_ops.cli.copy_kernel import row_copier

    kernel = row_copier(_ROW)
    pairs = [
        (torch.ones(n, _ROW, device=device), torch.zeros(n, _ROW, device=device)) for n in steps
    ]
    times = _microseconds(device, *(partial(launch, kernel, *pair) for pair in pairs))
    if not all(torch.equal(*pair) for pair in pairs):
        raise RuntimeError("the kernel that was timed did not copy its input")
    return times


def _smallest_launch(device: torch.device) -> float:
    return _copies(device, 1)[0]


def _step(device: torch.device) -> float:
    few, many = _copies(device, *_STEPS)
    return (many - few) / (_STEPS[1] - _STEPS[0]) - _CYCLES_A_STEP / charges.CYCLES_PER_US


def _smallest_aten_op(device: torch.device) -> float:
    x = torch.ones(_ROW, device=device)
    return _microseconds(device, partial(torch.add, x, x))[0]


def _bytes_per_us(device: torch.device) -> float:
    x = torch.ones(_LARGE_BYTES // 2, dtype=torch.bfloat16, device=device)
    return 2 * x.nbytes / _microseconds(device, partial(torch.neg, x, out=torch.empty_like(x)))[0]


def _flops_per_us(device: torch.device) -> float:
    x = torch.rand(_MATRIX, _MATRIX, dtype=torch.bfloat16).to(device)
    return 2 * _MATRIX**3 / _microseconds(device, partial(torch.nn.functional.linear, x, x))[0]


_PROBES = {
    "SMALLEST_LAUNCH_US": _smallest_launch,
    "STEP_US": _step,
    "SMALLEST_ATEN_US": _smallest_aten_op,
    "BYTES_PER_US": _bytes_per_us,
    "FLOPS_PER_US": _flops_per_us,
}


def _charge(name: str, target: trial.Target) -> Charge:
    assumed = getattr(charges, name)
    if target.simulated:
        return Charge(name, assumed, why_not="it needs a real NPU")
    try:
        return Charge(name, assumed, _PROBES[name](target.device))
    except Exception as error:  # For example, out of memory. The others can still be measured.
        return Charge(name, assumed, why_not=trial.first_line(error))


def measure(target: trial.Target) -> list[Charge]:
    return [_charge(name, target) for name in _PROBES]
