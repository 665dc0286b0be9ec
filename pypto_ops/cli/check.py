"""Find faults in PyPTO kernels from their source, without running it."""

import argparse
import sys
from pathlib import Path

from pypto_ops.checker import check_file
from pypto_ops.checker.findings import Finding, Rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="FILE", help="a Python file, or a folder of them"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=[rule.label for rule in Rule],
        metavar="RULE",
        help="report nothing under this rule; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    findings: dict[Finding, None] = {}  # in order, and once though several files share a helper
    checked = 0
    problems = []
    for path in arguments.paths:
        files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
        if not files:
            problems.append(f"{path}: holds no Python file")
        for file in files:
            try:
                findings.update(dict.fromkeys(check_file(file)))
                checked += 1
            except SyntaxError as error:
                problems.append(f"{error.filename or file}:{error.lineno or 1}: {error.msg}")
            except OSError as error:
                problems.append(f"{error.filename}: {error.strerror}")
            except (ValueError, RecursionError) as error:
                problems.append(f"{file}: cannot be read as Python: {error}")
    shown = [finding for finding in findings if finding.rule.label not in arguments.ignore]
    for finding in shown:
        print(finding)
    for problem in problems:
        print(problem, file=sys.stderr)
    notes = sum(finding.is_note for finding in shown)
    faults = len(shown) - notes
    and_notes = f" and {_count(notes, 'note')}" if notes else ""
    print(f"{_count(faults, 'finding')}{and_notes} in {_count(checked, 'file')}")
    return 2 if problems else 1 if faults else 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
