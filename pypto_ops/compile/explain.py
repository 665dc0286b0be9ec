"""Shows what the `pypto` backend does to a function."""

import linecache
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Occurrence:
    """One formula that the backend recognised."""

    rule: str
    """The name of the op that replaces it, as in `options["rewrites"]`."""
    file: str
    line: int
    """The line of the formula's last step."""
    reason: str | None
    """Why it was not rewritten, or None if it was."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """The formulas that were rewritten, and those that were left. Prints as a list."""

    rewritten: tuple[Occurrence, ...]
    left: tuple[Occurrence, ...]

    def __repr__(self) -> str:
        lines = []
        for title, occurrences in (("Rewritten", self.rewritten), ("Left as it is", self.left)):
            if occurrences:
                lines.append(f"{title}:")
            for occurrence, count in Counter(occurrences).items():
                times = f" x{count}" if count > 1 else ""
                reason = f" ({occurrence.reason})" if occurrence.reason else ""
                lines.append(
                    f"  {occurrence.rule}{times} at {occurrence.file}:{occurrence.line}{reason}"
                )
                if source := linecache.getline(occurrence.file, occurrence.line).strip():
                    lines.append(f"      {source}")
        return "\n".join(lines) or "Nothing to rewrite."


def _innermost_frame(stack_trace: str) -> tuple[str, int]:
    frames = re.findall(r'^\s*File "(.*)", line (\d+)', stack_trace, re.MULTILINE)
    file, line = frames[-1] if frames else ("<unknown>", 0)
    return file, int(line)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Report what `torch.compile(fn, backend="pypto")` rewrites for these arguments, and where.

    It calls `fn` once and generates no code. Like `torch._dynamo.explain`, it resets Dynamo, so
    functions that were already compiled are traced again at their next call.

    Args:
        fn: A function or a module.
        *args, **kwargs: The arguments to call it with.

    Returns:
        A printable `Explanation`. Its `rewritten` and `left` list the formulas that were found,
            each with `rule` (the op's name), `file`, `line` and `reason` (why it was left).
    """
    from pypto_ops.compile.rewrite import rewrite  # Imports sympy, which is slow.

    if not callable(fn):
        raise TypeError(f"explain: fn must be a function or a module, got {type(fn).__name__}")
    occurrences: list[Occurrence] = []

    def collect(
        module: torch.fx.GraphModule, example_inputs: Sequence[object]
    ) -> Callable[..., object]:
        occurrences.extend(
            Occurrence(decision.op, *_innermost_frame(decision.stack_trace), decision.reason)
            for decision in rewrite(module)
        )
        return module.forward

    # Without the resets, these traces would count towards fn's limit of recompiles.
    torch.compiler.reset()
    try:
        torch.compile(fn, backend=collect)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    occurrences.sort(key=lambda occurrence: (occurrence.file, occurrence.line))
    return Explanation(
        rewritten=tuple(occurrence for occurrence in occurrences if occurrence.reason is None),
        left=tuple(occurrence for occurrence in occurrences if occurrence.reason is not None),
    )
