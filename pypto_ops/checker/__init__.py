"""Finds faults in PyPTO kernels from their source, which it never imports or runs.

``interpreter`` walks the source the way PyPTO traces it, through helpers, factories and aliases. A
value that it cannot infer is ``UNKNOWN``, on which no rule fires. An *entry* is a
``@pypto.frontend.jit`` function. The rules are in ``signature`` (an entry's parameters and syntax),
``graph`` and ``extents`` (what it computes), and ``host`` (the code that launches it).
"""

import ast
from pathlib import Path

from pypto_ops.checker.findings import Finding, Findings
from pypto_ops.checker.host import check_host_function
from pypto_ops.checker.interpreter import Interpreter


def check_file(path: Path) -> list[Finding]:
    """The findings for the kernels in `path`, including those in helper modules that it imports."""
    findings = Findings()
    interpreter = Interpreter(findings)
    source = interpreter.run(path)
    for node in ast.walk(source.tree):
        if isinstance(node, ast.FunctionDef) and node not in interpreter.traced:
            check_host_function(source, node, interpreter.callees, findings)
    return findings.in_order()
