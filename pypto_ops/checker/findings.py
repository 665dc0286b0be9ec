"""The rules, each with its fix, and the findings that one run collects."""

import enum
import re
from dataclasses import dataclass
from pathlib import Path

from pypto_ops.checker.source import Place

_IGNORE = re.compile(r"#\s*pypto:\s*ignore\[([^\]]*)\]")


class Rule(enum.Enum):
    """A rule's value is its fix. docs/kernel-rules.md gives the reasons."""

    ONE_LAUNCH = "launch once, and loop over the data with pypto.loop inside the kernel"
    HOST_ALLOCATION = "allocate with torch.empty, torch.zeros or torch.full"
    ANNOTATION = "write pypto.Tensor([pypto.DYNAMIC, 128], pypto.DT_FP32), with your sizes and type"
    SHARED_ANNOTATION = "make the alias with square brackets: pypto.Tensor[[...], dtype]"
    POSTPONED_ANNOTATIONS = "remove 'from __future__ import annotations' and the quotes, if any"
    PARAMETER_ORDER = "put every tensor before the other parameters"
    NO_RETURN = "take the output as a parameter and write it with out[:] = ..."
    SYNTAX = "use plain parameters, assignments, for and if, or move it to an undecorated helper"
    WRITE_OUTPUT = "write it with out[:] = ..., out.move(...) or pypto.assemble(..., out)"
    DYNAMIC_LOOP = "loop over a dynamic axis with pypto.loop"
    SINGLE_LOOP = "remove pypto.loop(1) and keep its body"
    STATIC_SHAPE = "use a Python integer here, and put the run-time size in valid_shape"
    LOOP_INDEX = "pass the variable of the pypto.loop itself"
    RUNTIME_CONDITION = "wrap it in pypto.cond, or decorate with @pypto.frontend.function"
    READ_AND_ASSEMBLE = "assemble into another parameter; to work in place, pass a tensor as both"
    UNINITIALISED = "write it first, or create it with pypto.zeros or pypto.full"
    INPLACE_OUTPUT = "reshape the output in the host wrapper, or drop inplace=True"
    FINITE_SCALAR = "pass the value in a tensor, or select it with pypto.where"
    INNER_UNROLL = "keep unroll_list=[1] on every loop but the innermost"
    COMPUTED_VIEW = "set it on the loads, or multiply pypto.full(..., valid_shape=...) by the view"
    RAGGED_CONCAT = "assemble each piece separately"
    COMBINED_CAST = "cast the column on the host, or leave combine_axis off"

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


# PyPTO accepts these forms, and a kernel that has one can still be right.
_NOTED = {
    Rule.ONE_LAUNCH,
    Rule.SINGLE_LOOP,
    Rule.INNER_UNROLL,
    Rule.INPLACE_OUTPUT,
    Rule.COMPUTED_VIEW,
    Rule.COMBINED_CAST,
}


@dataclass(frozen=True)
class Finding:
    path: Path
    line: int
    rule: Rule
    problem: str
    is_note: bool  # A note is printed, but does not fail the check.

    def __str__(self) -> str:
        kind = "note: " if self.is_note else ""
        head = f"{self.path}:{self.line}: {kind}{self.rule.label}: {self.problem}"
        return f"{head}\n    fix: {self.rule.value}"


class Findings:
    def __init__(self) -> None:
        # Keyed by place and rule, because a helper is walked once for each call to it.
        self._found: dict[tuple[Path, int, str, bool], Finding] = {}

    def add(self, place: Place, rule: Rule, problem: str, *, is_note: bool = False) -> None:
        path, line = place.source.path, place.node.lineno
        ignored = _IGNORE.search(place.source.lines[line - 1])
        if not ignored or rule.label not in re.split(r"[\s,]+", ignored[1]):
            finding = Finding(path, line, rule, problem, is_note or rule in _NOTED)
            self._found.setdefault((path, line, rule.label, finding.is_note), finding)

    def in_order(self) -> list[Finding]:
        return [self._found[key] for key in sorted(self._found)]
