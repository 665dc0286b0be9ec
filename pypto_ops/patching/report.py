"""The `Report` that `patch`, `tune` and `report` return."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    """One op on one module. `reason` says why it was skipped, and is None if it was not."""

    module: str
    op: str
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """The ops that a model now uses, and those that were skipped. It prints as a table."""

    patched: tuple[Entry, ...]
    skipped: tuple[Entry, ...]

    def __repr__(self) -> str:
        if not self.patched and not self.skipped:
            return "no layer of this model can use the chosen ops"
        # The repeated blocks of a model share a row.
        counts = Counter(
            (
                entry.op,
                re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.module) or "(model)",
                "patched" if entry.reason is None else f"skipped: {entry.reason}",
            )
            for entries in (self.patched, self.skipped)
            for entry in sorted(entries, key=lambda entry: entry.op)
        )
        rows = [("op", "module", "count", "result")]
        rows += [(op, name, str(count), result) for (op, name, result), count in counts.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
