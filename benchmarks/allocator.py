"""python -m benchmarks.allocator: shows why the CPU benchmarks make malloc keep freed memory.

It times one Sinkhorn shape in three states of glibc's allocator, and counts page faults.
"""

import resource

import torch

from benchmarks.cpu import sinkhorn
from benchmarks.cpu.harness import (
    M_MMAP_THRESHOLD,
    M_TRIM_THRESHOLD,
    OURS,
    THREADS,
    Run,
    keep_freed_memory,
    seconds_a_call,
    set_malloc,
)

CALLS = 40


def report(state: str, contenders: dict[str, Run]) -> None:
    seconds, faults = {}, {}
    for name, run in contenders.items():
        seconds_a_call(run, CALLS)  # Lets the heap settle.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds[name] = seconds_a_call(run, CALLS)
        faults[name] = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / CALLS
    cells = [f"{name} {seconds[name] * 1e3:.3g} ms, {faults[name]:.0f} faults" for name in seconds]
    print(f"{state}: {'; '.join(cells)}; {seconds['Inductor'] / seconds[OURS]:.3g}× Inductor")


def main() -> None:
    torch.set_num_threads(THREADS)
    contenders = sinkhorn.setup(8192, 4, torch.float32)
    # glibc starts both thresholds low, and raises them to the largest mapped block yet freed.
    for state, threshold in ("Thresholds as at start", 128 << 10), ("Raised", 32 << 20):
        set_malloc(M_MMAP_THRESHOLD, threshold)
        set_malloc(M_TRIM_THRESHOLD, threshold)
        report(state, contenders)
    keep_freed_memory()
    report("With freed memory kept", contenders)


if __name__ == "__main__":
    main()
