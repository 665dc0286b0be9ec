"""The recorded counts, a JSON file per case file, and the table that is made from them."""

import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.modelled.harness.case import Case

FOLDER = Path(__file__).parent.parent
PAGE = FOLDER.parent.parent / "docs" / "cost-model.md"

_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_HEADER = (
    "| Case | Modelled cycles | Against | Its cycles | Ratio | Target |\n|---|--:|---|--:|--:|---|"
)

# {"cycles": ours, "against": {baseline's name: its cycles}}
Record = dict[str, Any]


def topics() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[!_]*.py"))


def case_file(topic: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.modelled.{topic}")


def measure(case: Case) -> Record:
    against = {baseline.name: baseline.cycles(case) for baseline in case.against}
    return {"cycles": case.cycles(), "against": against}


def _path(topic: str) -> Path:
    return FOLDER / "recorded" / f"{topic}.json"


def load(topic: str) -> dict[str, Record]:
    return json.loads(_path(topic).read_text()) if _path(topic).exists() else {}


def save(topic: str, records: dict[str, Record]) -> None:
    """Keeps the cases that still exist, in their order."""
    kept = {
        case.name: records[case.name] for case in case_file(topic).CASES if case.name in records
    }
    _path(topic).write_text(json.dumps(kept, indent=1) + "\n")


def rows(case: Case, record: Record) -> Iterator[str]:
    ours = f"{case.name} | {record['cycles']:,}"
    compared = [baseline for baseline in case.against if baseline.name in record["against"]]
    if not compared:
        yield f"| {ours} | | | | |"
    for baseline in compared:
        theirs = record["against"][baseline.name]
        ratio, target = record["cycles"] / theirs, ""
        if baseline.at_most is not None:
            verdict = "met" if ratio <= baseline.at_most else "**missed**"
            target = f"≤ {baseline.at_most:.3g}, {verdict}"
        yield f"| {ours} | {baseline.name} | {theirs:,} | {ratio:.3g} | {target} |"
        ours = " | "


def page() -> str:
    """The manual's page, with its table made from the records."""
    lines = [_HEADER]
    for topic in topics():
        records = load(topic)
        for case in case_file(topic).CASES:
            if case.name in records:
                lines += rows(case, records[case.name])
    return _TABLE.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8"))
