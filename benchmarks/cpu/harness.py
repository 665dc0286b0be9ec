"""The one way to measure each of time, growth and peak memory."""

import ctypes
import gc
import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

Run = Callable[[], object]
Setup = Callable[[], Mapping[str, Run]]
Measured = TypeVar("Measured")
OURS = "ours"
TENTHS = "ten calls on a tenth each"
THREADS = 2

_libc = ctypes.CDLL(None)
set_malloc = _libc.mallopt
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8  # <malloc.h>


class BusyMachineWarning(Warning):
    """Threads that wait for a core can make a time many times too long."""


@dataclass(frozen=True)
class Case:
    """One row of the table.

    `setup` builds the inputs and returns the contenders by name, one of them `OURS`. Each key of
    `targets` names a peer, or several joined by "|" for the best of them, and its value is how
    many times better we must be: 1 / 1.3 means "within 1.3x of it", and None only reports. The
    first is the row's main ratio. Peers that no key names are reported too.
    """

    name: str
    setup: Setup
    targets: Mapping[str, float | None] = field(default_factory=dict)
    rounds: int = 15
    memory: bool = False  # Whether the row compares `peak_bytes` instead of times.
    large: bool = False  # Whether to time it in a new process, since freed memory is kept.


def keep_freed_memory() -> None:
    """Makes malloc reuse what is freed, as tcmalloc and the allocators of accelerators do.

    Left alone, glibc gives large blocks back to the kernel, by thresholds that move with all that
    the process has freed so far. A contender with temporaries then pays for fresh pages in one run
    and not in the next. benchmarks/allocator.py shows the effect.
    """
    set_malloc(M_MMAP_MAX, 0)
    set_malloc(M_TRIM_THRESHOLD, -1)
    set_malloc(M_ARENA_MAX, 1)  # Other threads' arenas ignore the two above.


def seconds_a_call(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _others_seconds() -> float:
    """The CPU time that the machine has spent outside this process and its finished children."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def time_rounds(contenders: Mapping[str, Run], rounds: int) -> dict[str, list[float]]:
    """Seconds a call in each round. Contenders take turns, so that drift falls on all alike.

    A quick call is repeated for about 10 ms in each round.
    """
    keep_freed_memory()
    calls = {}
    for name, run in contenders.items():
        first = seconds_a_call(run, 1)  # Compiles, and faults pages in.
        once = seconds_a_call(run, 1) if first < 1 or rounds > 3 else first
        calls[name] = max(1, round(0.01 / (seconds_a_call(run, 20) if once < 1e-3 else once)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    start, others = time.perf_counter(), _others_seconds()
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(seconds_a_call(run, calls[name]))
    elapsed, others = time.perf_counter() - start, _others_seconds() - others
    if others > 0.1 * elapsed + 0.03:  # The kernel counts in hundredths of a second.
        message = f"other processes ran for {others:.2f} of {elapsed:.2f} s; measure again"
        warnings.warn(message, BusyMachineWarning, stacklevel=2)
    return times


def measure(contenders: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """The median of `time_rounds`."""
    return {name: statistics.median(t) for name, t in time_rounds(contenders, rounds).items()}


def growth(name: str, call: Callable[[int], Run], size: int, rounds: int = 5) -> Case:
    """`call(size)` against ten of `call(size // 10)`, which may be at most 1.25 times as fast.

    The ten have inputs of their own and keep their results, so both sides cover as much memory.
    """

    def setup() -> dict[str, Run]:
        tenths = [call(size // 10) for _ in range(10)]
        return {OURS: call(size), TENTHS: lambda: [run() for run in tenths]}

    return Case(name, setup, {TENTHS: 1 / 1.25}, rounds)


def _prepare_process() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)


def _in_a_new_process(function: Callable[[], Measured]) -> Measured:
    """`function` must pickle: a module's function, or a `partial` of one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_process) as process:
        return process.submit(function).result()


def time_case(case: Case) -> dict[str, list[float]]:
    timed = partial(_time_case_here, case)
    return _in_a_new_process(timed) if case.large else timed()


def _time_case_here(case: Case) -> dict[str, list[float]]:
    return time_rounds(case.setup(), case.rounds)


def peak_bytes(setup: Setup) -> dict[str, int]:
    """How far each contender's second call raises the resident memory, its results included.

    That counts every allocator, and not the inputs. It takes a new process, whose heap has no
    freed blocks to hide in.
    """
    return _in_a_new_process(partial(_peak_bytes_here, setup))


def _peak_bytes_here(setup: Setup) -> dict[str, int]:
    def high_water_mark() -> int:
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)

    set_malloc(M_MMAP_THRESHOLD, 64 << 10)  # A freed tensor leaves the process at once.
    peaks = {}
    for name, run in setup().items():
        run()
        gc.collect()
        _libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Lowers the mark to what is resident now.
        before = high_water_mark()
        run()
        peaks[name] = high_water_mark() - before
    return peaks


def inductor(function: Callable[..., object], *args: object) -> Run:
    """`function(*args)` under plain `torch.compile`, specialised to these shapes."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    return lambda: compiled(*args)
