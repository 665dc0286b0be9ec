"""Measurements as data: a file in recorded/ for each topic, from which the pages are made."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.cpu.harness import OURS, Case, peak_bytes, time_case

FOLDER = Path(__file__).with_name("recorded")


@dataclass(frozen=True)
class Record:
    """A case's name and targets, with each contender's seconds or bytes in each round."""

    name: str
    targets: Mapping[str, float | None]
    memory: bool
    machine: str
    rounds: Mapping[str, Sequence[float]]

    @staticmethod
    def measure(case: Case) -> Record:
        rounds: Mapping[str, Sequence[float]]
        if case.memory:
            rounds = {name: [peak] for name, peak in peak_bytes(case.setup).items()}
        else:
            rounds = time_case(case)
        rounds = {name: [float(f"{x:.4g}") for x in values] for name, values in rounds.items()}
        return Record(case.name, case.targets, case.memory, machine(), rounds)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.rounds if name != OURS]

    def median(self, contender: str) -> float:
        return statistics.median(self.rounds[contender])

    def _ratios(self, peer: str) -> list[float]:
        """Round by round, so that both sides of each met the same load from the neighbours."""
        return [a / b for a, b in zip(self.rounds[peer], self.rounds[OURS], strict=True)]

    def ratio(self, peer: str) -> float:
        return statistics.median(self._ratios(peer))

    def spread(self, peer: str) -> tuple[float, float] | None:
        """Where the middle half of the rounds' ratios lie, if there are enough rounds."""
        if len(ratios := self._ratios(peer)) < 3:
            return None
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        return low, high

    def best(self, peers: str) -> str:
        """The strongest of some peers that "|" joins."""
        return min(peers.split("|"), key=self.ratio)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    processor = re.findall(r"model name\s*: (.*)", cpuinfo)[:1]
    # A virtual machine's name for its processor may leave out the generation.
    processor += [f"family {n}" for n in re.findall(r"cpu family\s*: (.*)", cpuinfo)[:1]]
    has_bf16 = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    vectors = f"{torch.backends.cpu.get_cpu_capability()} {'with' if has_bf16 else 'without'} bf16"
    software = [f"{name} {version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    return ", ".join([*processor, vectors, *software])


def topics() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.jsonl"))


def load(topic: str) -> dict[str, Record]:
    path = FOLDER / f"{topic}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return {record.name: record for record in (Record(**json.loads(line)) for line in lines)}


def store(topic: str, record: Record, names: Iterable[str]) -> None:
    """Adds or replaces a record. `names` are the topic's cases in order; others' records go."""
    known = load(topic) | {record.name: record}
    lines = [json.dumps(asdict(known[name]), ensure_ascii=False) for name in names if name in known]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{topic}.jsonl").write_text("\n".join(lines) + "\n")
