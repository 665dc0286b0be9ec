"""Rotary embedding: `x * cos + rotate(x) * sin`, half-split or interleaved."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pypto_ops.compile.nodes import value_of
from pypto_ops.compile.patterns import (
    Call,
    Match,
    Pattern,
    Rewrite,
    anything,
    call,
    maybe_cast,
    named,
    tensor,
)

_X = tensor("x")


def _rotation(rotated: Pattern) -> Pattern:
    return call(
        "add",
        call("mul", named("turned", maybe_cast(rotated)), tensor("sin")),
        call("mul", named("straight", maybe_cast(_X)), tensor("cos")),
    )


_FIRST = call("getitem", _X, anything("first"))
_SECOND = call("getitem", _X, anything("second"))
_CHUNKS = call("chunk", _X, 2, -1)

_SLICED_HALVES = _rotation(call("cat", call("neg", _SECOND), _FIRST, -1))
_CHUNKED_HALVES = _rotation(
    call("cat", call("neg", call("getitem", _CHUNKS, 1)), call("getitem", _CHUNKS, 0), -1)
)
_PAIRS = _rotation(call("flatten", call("stack", call("neg", _SECOND), _FIRST, -1), -2, -1))


def _selects(x: torch.Tensor, index: Any, start: Any, stop: Any, step: int) -> bool:
    """Whether `x[index]` is `x[..., start:stop:step]`."""
    *leading, last = index if isinstance(index, tuple) else (index,)
    if not isinstance(last, slice) or leading not in ([...], [slice(None)] * (x.dim() - 1)):
        return False
    bounds = (last.start, 0, start), (last.stop, x.shape[-1], stop), (last.step, 1, step)
    for given, default, wanted in bounds:
        bound = default if given is None else value_of(given)
        if not isinstance(bound, (int, torch.SymInt)) or not statically_known_true(bound == wanted):
            return False
    return True


def _matches(node: Node) -> Iterator[tuple[Match, bool]]:
    """Each match, and whether it is interleaved."""
    for match in _CHUNKED_HALVES(node, Match()):
        yield match, False
    for pattern, interleaved in ((_SLICED_HALVES, False), (_PAIRS, True)):
        for match in pattern(node, Match()):
            x = value_of(match["x"])
            width = x.shape[-1]
            if interleaved:
                first, second = (0, width, 2), (1, width, 2)
            else:
                first, second = (0, width // 2, 1), (width // 2, width, 1)
            if _selects(x, match["first"], *first) and _selects(x, match["second"], *second):
                yield match, interleaved


def rope(node: Node) -> Iterator[Rewrite]:
    for match, interleaved in _matches(node):
        x, cos, sin = (value_of(match[name]) for name in ("x", "cos", "sin"))
        if {match.dtype("turned"), match.dtype("straight")} - {x.dtype, value_of(node).dtype}:
            continue
        # A narrower table would broadcast in the formula, but select channels in the op.
        if all(
            table.dim() > 0 and statically_known_true(table.shape[-1] == x.shape[-1])
            for table in (cos, sin)
        ):
            args = (match["x"], match["cos"], match["sin"], interleaved)
            yield Rewrite(Call(torch.ops.pypto.rope.default, args), match.nodes, (node,))
