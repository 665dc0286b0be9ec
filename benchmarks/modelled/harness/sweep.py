"""Trying other values for a kernel file's constants."""

import contextlib
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

from benchmarks.modelled.harness.case import Case


def _forget_kernels() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("pypto_ops.kernels."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


@contextlib.contextmanager
def overridden(module: ModuleType, constants: dict[str, Any]) -> Iterator[None]:
    """Within the block, kernels are built afresh with these values for ``module``'s constants."""
    try:
        with mock.patch.multiple(module, **constants):
            _forget_kernels()
            yield
    finally:
        _forget_kernels()


@dataclass(frozen=True)
class Sweep:
    """Every combination of ``constants``, ranked by the geometric mean of the cases' cycles."""

    module: ModuleType
    constants: dict[str, Sequence[Any]]
    cases: Sequence[Case]

    def run(self) -> None:
        print(f"{self.module.__name__}: {' | '.join(case.name for case in self.cases)}")
        current = {name: getattr(self.module, name) for name in self.constants}
        scores = {}
        for values in itertools.product(*self.constants.values()):
            setting = dict(zip(self.constants, values, strict=True))
            label = " ".join(f"{name}={value}" for name, value in setting.items())
            label += " (current)" * (setting == current)
            try:
                with overridden(self.module, setting):
                    counts = [case.cycles() for case in self.cases]
            except RuntimeError as error:  # Typically a tile that does not fit on chip.
                print(f"  {label}: refused: {' '.join(str(error).splitlines()[2:5])}", flush=True)
                continue
            scores[label] = statistics.geometric_mean(counts)
            print(f"  {label}: {' | '.join(f'{count:,}' for count in counts)}", flush=True)
        print(f"  best: {min(scores, key=scores.__getitem__, default=None)}")
