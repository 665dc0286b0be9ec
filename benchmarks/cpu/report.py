"""Turns the records into the tables of the README, the manual and this folder, and the chart."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks import pages
from benchmarks.cpu import _chart, _headlines, records
from benchmarks.cpu.harness import OURS
from benchmarks.cpu.records import Record

README, SUMMARY = pages.ROOT / "README.md", pages.DOCS / "performance.md"


def amount(record: Record, contender: str) -> str:
    value = record.median(contender)
    if record.memory:
        return f"{value / 1e9:.3g} GB" if value >= 1e9 else f"{value / 1e6:.3g} MB"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}"


def row(record: Record, mark: str = "") -> str:
    verdicts = []
    for peers, target in record.targets.items():
        if target is not None:
            peer = record.best(peers)
            short = 1 - record.ratio(peer) / target
            verdict = f"**missed by {max(short, 0.01):.0%}**" if short > 0 else "met"
            verdicts.append(f"{target:.3g}× {peer}: {verdict}")
    ranked = sorted(record.peers, key=record.ratio)
    ratios = [f"{record.ratio(peer):.3g}× {peer}" for peer in ranked]
    if ranked and (spread := record.spread(ranked[0])):
        ratios[0] += " ({:.3g} to {:.3g})".format(*spread)
    cells = record.name + mark, amount(record, OURS), ", ".join(ratios), "; ".join(verdicts)
    return f"| {' | '.join(cells)} |"


def headlines() -> Iterator[str]:
    yield "| Case | Ours | Times better | Than | Notes |"
    yield "|---|--:|--:|---|---|"
    for headline, record in _headlines.shown():
        cells = (
            headline.label,
            amount(record, OURS),
            headline.ratio(record),
            headline.against(record),
        )
        yield f"| {' | '.join(cells)} | {headline.meaning} |"


def brief_headlines() -> Iterator[str]:
    yield "| Case | Times better | Than |"
    yield "|---|--:|---|"
    for headline, record in _headlines.shown():
        yield f"| {headline.label} | {headline.ratio(record)} | {headline.against(record)} |"


def tables() -> dict[str, list[str]]:
    """Each topic's table, and the list of the set-ups that their rows come from."""
    every = {topic: records.load(topic).values() for topic in records.topics()}
    counts = Counter(record.machine for topic in every.values() for record in topic)
    marks = {
        machine: " " * bool(i) + "†" * i for i, (machine, _) in enumerate(counts.most_common())
    }
    header = ["| Case | Ours | Peer ÷ ours | Target |", "|---|--:|---|---|"]
    return {
        "machines": [f"-{mark or ' Unmarked'}: {machine}." for machine, mark in marks.items()],
        **{t: header + [row(r, marks[r.machine]) for r in found] for t, found in every.items()},
    }


def texts() -> dict[Path, str]:
    return {
        README: pages.filled(README, {"headlines": brief_headlines()}),
        SUMMARY: pages.filled(SUMMARY, {"headlines": headlines()}),
        pages.CPU_PAGE: pages.filled(pages.CPU_PAGE, tables()),
    }


def publish() -> None:
    pages.write(texts())
    _chart.save(_chart.draw(_headlines.shown()))
