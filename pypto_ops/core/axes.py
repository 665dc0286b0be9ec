"""The axes along which each op's work falls into independent parts.

`axes` describes the tensor arguments in order, then the results. Axes are aligned from the right.
One description serves all the tensors of a list.

    ...  any number of leading batch axes
    b    the one batch axis of an op of fixed rank, which comes first
    h    heads, of which some operands may have fewer, in even groups
    _    an axis that the op needs whole
    *    any number of axes that the op needs whole
    ()   no axes
    ~    before the axes: the operand broadcasts, so an axis may be absent or have size 1
    +    before the axes: the operand is added once, after a sum

Any other letter is an axis that may be split. A result is summed over the axes that it lacks.
"""

import re
from dataclasses import dataclass
from typing import Any

# A letter, or the place of a leading batch axis counted from the right: -1, -2 and so on.
Label = str | int
WHOLE = "_"

_OPERAND = re.compile(r"[~+]?(\*|\(\)|(\.\.\.|[a-z_])( [ac-z_])*)")


@dataclass(frozen=True)
class Axes:
    """The axes of one argument or result."""

    leading: bool
    named: tuple[str, ...]
    broadcasts: bool
    added_once: bool

    @classmethod
    def parse(cls, text: str) -> "Axes":
        if not _OPERAND.fullmatch(text):
            raise ValueError(f"axes: '{text}' does not describe a tensor")
        named = tuple(word for word in text.lstrip("~+").split() if word not in ("...", "()"))
        return cls("..." in text, named, text.startswith("~"), text.startswith("+"))

    @property
    def has_batch(self) -> bool:
        """False for what the whole batch shares, such as a weight."""
        return self.leading or "b" in self.named

    def labels(self, rank: int) -> list[Label]:
        """One for each axis of a tensor of this rank."""
        if self.named == ("*",):
            return [WHOLE] * rank
        extra = rank - len(self.named)
        return [*range(-extra, 0), *self.named[max(-extra, 0) :]]


@dataclass(frozen=True)
class Signature:
    arguments: dict[int, Axes]  # by position in the schema
    results: tuple[Axes, ...]


def parse_axes(text: str, schema: Any) -> Signature:
    """An in-place op lists no result."""
    positions = [i for i, formal in enumerate(schema.arguments) if "Tensor" in str(formal.type)]
    count = sum(not result.alias_info for result in schema.returns)
    left, arrow, right = text.partition("->")
    arguments, results = _parse_side(left), _parse_side(right)
    if not arrow or (len(arguments), len(results)) != (len(positions), count):
        raise ValueError(
            f"axes must describe {len(positions)} tensor arguments, then '->' and {count} results, "
            f"got '{text}'"
        )
    if len({axes.leading for axes in (*arguments, *results) if axes.has_batch}) > 1:
        raise ValueError(f"axes may have '...' or 'b' but not both, got '{text}'")
    return Signature(dict(zip(positions, arguments, strict=True)), results)


def _parse_side(side: str) -> tuple[Axes, ...]:
    return tuple(Axes.parse(" ".join(text.split())) for text in side.split(",") if text.strip())
