"""The recorded counts, a JSON file per case file."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.modelled.harness.case import Case

FOLDER = Path(__file__).parent.parent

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
