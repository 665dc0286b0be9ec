"""The recorded counts, a JSON file per case file."""

import importlib
import json
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.modelled.harness.case import Case, Charged
from pypto_ops.charges import AtenOp, Bill

FOLDER = Path(__file__).parent.parent

# Our bill's fields, then "against": {baseline's name: its cycles} and "bills": {name: its bill}.
# A bill holds counts and no time, so the pages follow a change of `pypto_ops.charges`.
Record = dict[str, Any]


def topics() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[!_]*.py"))


def case_file(topic: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.modelled.{topic}")


def stored(bill: Bill) -> Record:
    aten = {f"{op.traffic} {op.flops}": count for op, count in sorted(bill.aten.items())}
    return vars(bill) | {"aten": aten}


def bill_in(record: Record) -> Bill:
    aten = Counter({AtenOp(*map(int, op.split())): n for op, n in record["aten"].items()})
    return Bill(record["launches"], record["cycles"], record["steps"], aten)


def measure(case: Case) -> Record:
    against = {b.name: b.cycles(case) for b in case.against if not isinstance(b, Charged)}
    bills = {b.name: stored(b.bill(case)) for b in case.against if isinstance(b, Charged)}
    return stored(case.bill()) | {"against": against, "bills": bills}


def _path(topic: str) -> Path:
    return FOLDER / "recorded" / f"{topic}.json"


def load(topic: str) -> dict[str, Record]:
    return json.loads(_path(topic).read_text()) if _path(topic).exists() else {}


def save(topic: str, records: dict[str, Record]) -> None:
    """Keeps the cases that still exist, in their order and each on a line."""
    kept = [case.name for case in case_file(topic).CASES if case.name in records]
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(records[name])}" for name in kept)
    _path(topic).write_text(f"{{\n{lines}\n}}\n")
