"""Turns the recorded counts into the tables of the pages, and into an NPU's defaults."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.modelled.harness import records, wins
from benchmarks.modelled.harness.baselines import Copy
from benchmarks.modelled.harness.case import Baseline, Case, Charged
from benchmarks.modelled.harness.choice import Contest
from benchmarks.modelled.harness.headlines import HEADLINES
from benchmarks.modelled.harness.records import Record
from benchmarks.pages import DOCS, MODELLED_PAGE, filled
from pypto_ops import charges


def ratio(record: Record, baseline: Baseline) -> float:
    """Our cost over the baseline's. A ratio against a copy of the same bytes is at least 1.

    A kernel can beat the copy only because the model's cores do not share their bandwidth.
    """
    if isinstance(baseline, Charged):
        theirs = records.bill_in(record["bills"][baseline.name])
        return records.bill_in(record).microseconds / theirs.microseconds
    share: float = record["cycles"] / record["against"][baseline.name]
    return max(share, 1) if baseline.name.startswith(Copy.name) else share


def _cost(record: Record, baseline: Baseline) -> str:
    if not isinstance(baseline, Charged):
        return f"{record['against'][baseline.name]:,} cycles"
    bill = records.bill_in(record["bills"][baseline.name])
    return f"{bill.microseconds:,.0f} µs, {bill.launches + bill.aten.total():,} ops"


def rows(case: Case, record: Record) -> Iterator[str]:
    bill = records.bill_in(record)
    counts = bill.cycles, bill.launches, bill.steps, bill.aten.total(), round(bill.microseconds)
    ours = " | ".join([case.name, *(f"{count:,}" for count in counts)])
    if not case.against:
        yield f"| {ours} | | | | |"
    for baseline in case.against:
        share, target = ratio(record, baseline), ""
        if baseline.at_most is not None:
            verdict = "met" if share <= baseline.at_most else "**missed**"
            target = f"≤ {baseline.at_most:.3g}, {verdict}"
        yield f"| {ours} | {baseline.name} | {_cost(record, baseline)} | {share:.3g} | {target} |"
        ours = " | " * len(counts)


def recorded(topic: str) -> list[tuple[Case, Record]]:
    known = records.load(topic)
    return [(c, known[c.name]) for c in records.case_file(topic).CASES if c.name in known]


def _everything() -> list[tuple[Case, Record]]:
    return [pair for topic in records.topics() for pair in recorded(topic)]


def contests() -> list[tuple[Contest, float]]:
    """The cases behind the defaults, each with our time over stock's."""
    return [(c, ratio(record, c.rival)) for c, record in _everything() if isinstance(c, Contest)]


def tables() -> Iterator[str]:
    for topic in records.topics():
        if shown := [pair for pair in recorded(topic) if not isinstance(pair[0], Contest)]:
            yield from ("", f"### {topic}", "")
            ours = "Cycles | Launches | Steps | ATen ops | µs"
            yield f"| Case | {ours} | Against | Its cost | Ratio | Target |"
            yield "|---|--:|--:|--:|--:|--:|---|--:|--:|---|"
            for case, record in shown:
                yield from rows(case, record)


def headlines() -> Iterator[str]:
    every = {case.name: (case, record) for case, record in _everything()}
    yield "| Case | Ratio | Against | Notes |"
    yield "|---|--:|---|---|"
    for name, against, meaning in HEADLINES:
        case, record = every[name]
        (baseline,) = (each for each in case.against if each.name == against)
        yield f"| {name} | {ratio(record, baseline):.2g} | {against} | {meaning} |"


def summary_of_charges() -> Iterator[str]:
    gigahertz = charges.CYCLES_PER_US / 1000
    yield "| For each | Time |"
    yield "|---|---|"
    yield f"| PyPTO launch | {charges.LAUNCH_US:.3g} µs, plus its cycles at {gigahertz:g} GHz |"
    yield f"| Loop step of a kernel | {charges.STEP_US:g} µs in the scheduler |"
    smallest = f"{charges.SMALLEST_ATEN_US:g} µs"
    yield f"| ATen op | {smallest}, or longer if its memory traffic or its GEMM needs more |"


def constants() -> Iterator[str]:
    yield "| Constant | Value | Source |"
    yield "|---|--:|---|"
    for name, source in charges.SOURCES.items():
        value = f"{getattr(charges, name):,.1f}".removesuffix(".0")
        yield f"| `{name}` | {value} | {source} |"


def pages() -> dict[Path, str]:
    results = contests()
    parts = {
        DOCS / "cost-model.md": {"headlines": headlines(), "charges": summary_of_charges()},
        DOCS / "npu-defaults.md": {"summary": wins.summary(results)},
        MODELLED_PAGE: {
            "constants": constants(),
            "layers": wins.layers_table(results),
            "ops": wins.ops_table(results),
            "tables": tables(),
        },
    }
    texts = {page: filled(page, lines) for page, lines in parts.items()}
    return texts | {wins.MODULE: wins.module(results)}
