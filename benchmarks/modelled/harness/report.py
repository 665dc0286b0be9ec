"""Turns the recorded counts into the tables of the manual."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.modelled.harness import records
from benchmarks.modelled.harness.baselines import Copy, OpByOp
from benchmarks.modelled.harness.case import Baseline, Case
from benchmarks.modelled.harness.headlines import HEADLINES
from benchmarks.modelled.harness.records import Record
from benchmarks.pages import DOCS, filled


def ratio(record: Record, baseline: Baseline) -> float:
    """Our cycles over the baseline's. No kernel is credited with beating a copy of its bytes.

    Only the model's unshared bandwidth lets one, and op by op is made of such copies too.
    """
    ours, theirs = record["cycles"], record["against"][baseline.name]
    if baseline.name.startswith(Copy.name):
        ours = max(ours, theirs)
    elif isinstance(baseline, OpByOp):
        ours = max(ours, record["against"].get(Copy.name, 0))
    return float(ours / theirs)


def rows(case: Case, record: Record) -> Iterator[str]:
    ours = f"{case.name} | {record['cycles']:,}"
    compared = [baseline for baseline in case.against if baseline.name in record["against"]]
    if not compared:
        yield f"| {ours} | | | | |"
    for baseline in compared:
        theirs, share, target = record["against"][baseline.name], ratio(record, baseline), ""
        if baseline.at_most is not None:
            verdict = "met" if share <= baseline.at_most else "**missed**"
            target = f"≤ {baseline.at_most:.3g}, {verdict}"
        yield f"| {ours} | {baseline.name} | {theirs:,} | {share:.3g} | {target} |"
        ours = " | "


def charged_rows(case: Case, record: Record) -> Iterator[str]:
    bill = records.bill_in(record)
    counts = f"{bill.launches} | {bill.steps:,} | {bill.aten.total()}"
    ours = f"{case.name} | {counts} | {bill.microseconds:,.0f}"
    if not record["bills"]:
        yield f"| {ours} | | | | |"
    for name, stored in record["bills"].items():
        theirs = records.bill_in(stored)
        counts = f"{theirs.launches + theirs.aten.total():,} | {theirs.microseconds:,.0f}"
        yield f"| {ours} | {name} | {counts} | {bill.microseconds / theirs.microseconds:.3g} |"
        ours = " | " * 4


def recorded(topic: str) -> list[tuple[Case, Record]]:
    known = records.load(topic)
    return [(c, known[c.name]) for c in records.case_file(topic).CASES if c.name in known]


def tables() -> Iterator[str]:
    for topic in records.topics():
        yield from ("", f"## {topic}", "")
        yield "| Case | Modelled cycles | Against | Its cycles | Ratio | Target |"
        yield "|---|--:|---|--:|--:|---|"
        for case, record in recorded(topic):
            yield from rows(case, record)
        yield ""
        yield "| Case | Launches | Steps | ATen ops | µs | Against | Its ops | Its µs | Ratio |"
        yield "|---|--:|--:|--:|--:|---|--:|--:|--:|"
        for case, record in recorded(topic):
            yield from charged_rows(case, record)


def headlines() -> Iterator[str]:
    every = {c.name: (c, record) for topic in records.topics() for c, record in recorded(topic)}
    yield "| Case | Ratio | Against | What it means |"
    yield "|---|--:|---|---|"
    for name, against, meaning in HEADLINES:
        case, record = every[name]
        (baseline,) = (each for each in case.against if each.name == against)
        yield f"| {name} | {ratio(record, baseline):.2g} | {against} | {meaning} |"


def pages() -> dict[Path, str]:
    summary, full = DOCS / "cost-model.md", DOCS / "cost-model-tables.md"
    return {
        summary: filled(summary, {"headlines": headlines()}),
        full: filled(full, {"tables": tables()}),
    }
