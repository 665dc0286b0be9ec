"""Turns records into the rows of a table."""

from benchmarks.cpu.harness import OURS
from benchmarks.cpu.records import Record


def amount(record: Record, contender: str) -> str:
    value = record.median(contender)
    if record.memory:
        return f"{value / 1e9:.3g} GB" if value >= 1e9 else f"{value / 1e6:.3g} MB"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}"


def row(record: Record) -> str:
    verdicts = []
    for peers, target in record.targets.items():
        if target is not None:
            peer = record.best(peers)
            short = 1 - record.ratio(peer) / target
            verdict = f"**missed by {short:.0%}**" if short > 0 else "met"
            verdicts.append(f"{target:.3g}× {peer}: {verdict}")
    order = dict.fromkeys([*map(record.best, record.targets), *record.peers])
    ratios = ", ".join(f"{record.ratio(peer):.3g}× {peer}" for peer in order)
    return f"| {record.name} | {amount(record, OURS)} | {ratios} | {'; '.join(verdicts)} |"
