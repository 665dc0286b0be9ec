"""Finds faults in PyPTO kernels from their source, which it never imports or runs.

``interpreter`` walks the source the way PyPTO traces it, through helpers, factories and aliases.
Whatever it cannot work out is ``UNKNOWN``, and no rule fires on that. The rules themselves are in
``signature`` (the entry's form), ``graph`` (what the entry computes) and ``host`` (its wrapper).
"""

import ast
from pathlib import Path

from pypto_ops.checker.findings import Finding, Findings
from pypto_ops.checker.host import check_host_function
from pypto_ops.checker.interpreter import Interpreter


def check_file(path: Path) -> list[Finding]:
    """The findings for the kernels in `path`, some of which may lie in helper files beside it."""
    findings = Findings()
    interpreter = Interpreter(findings)
    source = interpreter.run(path)
    for node in ast.walk(source.tree):
        if isinstance(node, ast.FunctionDef) and node not in interpreter.traced:
            check_host_function(source, node, interpreter.callees, findings)
    return findings.in_order()
