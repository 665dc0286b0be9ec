"""Shows what the `pypto` backend does to a function."""

import linecache
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Finding:
    """One formula that the backend recognised."""

    rule: str
    file: str
    line: int
    reason: str | None
    """Why it was left as it is, or None if it was rewritten."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """The formulas that were rewritten, and those that were left. Prints as a list."""

    rewritten: tuple[Finding, ...]
    left: tuple[Finding, ...]

    def __repr__(self) -> str:
        lines = []
        for title, findings in (("Rewritten", self.rewritten), ("Left as it is", self.left)):
            if findings:
                lines.append(f"{title}:")
            for finding, count in Counter(findings).items():
                times = f" x{count}" if count > 1 else ""
                reason = f" ({finding.reason})" if finding.reason else ""
                lines.append(f"  {finding.rule}{times} at {finding.file}:{finding.line}{reason}")
                if source := linecache.getline(finding.file, finding.line).strip():
                    lines.append(f"      {source}")
        return "\n".join(lines) or "Nothing to rewrite."


def _innermost_frame(stack_trace: str) -> tuple[str, int]:
    frames = re.findall(r'^\s*File "(.*)", line (\d+)', stack_trace, re.MULTILINE)
    file, line = frames[-1] if frames else ("<unknown>", 0)
    return file, int(line)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Tells what `torch.compile(fn, backend="pypto")` rewrites for these arguments, and where.

    It calls `fn` once and generates no code. Like `torch._dynamo.explain`, it resets Dynamo, so
    functions that were already compiled are traced again at their next call.
    """
    from pypto_ops.compile.rewrite import rewrite  # Imports sympy, which is slow.

    if not callable(fn):
        raise TypeError(f"explain: fn must be a function or a module, got {type(fn).__name__}")
    findings: list[Finding] = []

    def collect(module: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        findings.extend(
            Finding(outcome.rule, *_innermost_frame(outcome.stack_trace), outcome.reason)
            for outcome in rewrite(module)
        )
        return module.forward

    # Without the resets, these traces would count towards fn's limit of recompiles.
    torch.compiler.reset()
    try:
        torch.compile(fn, backend=collect)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    findings.sort(key=lambda finding: (finding.file, finding.line))
    return Explanation(
        rewritten=tuple(finding for finding in findings if finding.reason is None),
        left=tuple(finding for finding in findings if finding.reason is not None),
    )
