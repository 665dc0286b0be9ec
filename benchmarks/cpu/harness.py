"""Times contenders in turn, so that drift in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

Run = Callable[[], object]
OURS = "ours"


@dataclass(frozen=True)
class Case:
    """One row of the table.

    `setup` builds the inputs and returns the contenders by name, one of them `OURS`. Each key of
    `targets` names a peer, or several joined by "|" for the fastest of them, and its value is how
    many times faster we must be: 1 / 1.3 means "within 1.3x of it", and None only reports. The
    first is the row's main ratio. Peers that no key names are reported too.
    """

    name: str
    setup: Callable[[], Mapping[str, Run]]
    targets: Mapping[str, float | None] = field(default_factory=dict)
    rounds: int = 15
    headline: bool = False  # Whether the README's chart shows it.


def measure(contenders: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Median seconds a call. A quick call is repeated for about 10 ms in each round."""

    def seconds(run: Run, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, run in contenders.items():
        first = seconds(run, 1)  # Compiles, and faults pages in.
        once = seconds(run, 1) if first < 1 or rounds > 3 else first
        calls[name] = max(1, round(0.01 / (seconds(run, 20) if once < 1e-3 else once)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(seconds(run, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def inductor(function: Callable[..., object], *args: object) -> Run:
    """`function(*args)` under plain `torch.compile`, specialised to these shapes."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    return lambda: compiled(*args)
