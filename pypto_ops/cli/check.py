"""Find faults in PyPTO kernels from their source, without running it."""

import argparse
import sys
import textwrap
from pathlib import Path

from pypto_ops.checker import check_file
from pypto_ops.checker.findings import Finding, Rule

_RULES = ", ".join(rule.label for rule in Rule)
DETAILS = f"""\
A finding is code that PyPTO rejects or that gives a wrong result. A note is
code that PyPTO accepts and that may be correct. To silence either on one line,
end the line with `# pypto: ignore[RULE]`. A file that cannot be read is
reported, and the others are still checked. Neither torch nor pypto is needed.

rules (explained in docs/kernel-rules.md):
{textwrap.fill(_RULES, 79, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)}

exit status:
  0 if there are only notes or nothing, 1 if there is a finding, and 2 if a
  file cannot be read
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="a Python file, or a folder to search recursively",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=[rule.label for rule in Rule],
        metavar="RULE",
        help="drop this rule's findings and notes; may be repeated (default: none)",
    )


def run(arguments: argparse.Namespace) -> int:
    findings: dict[Finding, None] = {}  # An ordered set, since files may share a helper.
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
