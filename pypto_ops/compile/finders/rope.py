"""Rotary embedding: `x * cos + rotate(x) * sin`, alone or after a norm."""

from collections.abc import Iterator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pypto_ops.compile.finders.norm import rms_norm
from pypto_ops.compile.nodes import slices_last_axis, value_of
from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    anything,
    call,
    captured,
    downstream,
    formula,
    maybe_cast,
    number,
    one_of,
    tensor,
)
from pypto_ops.compile.proposals import Proposal, method, propose

_X = tensor("x")


def _rotation(rotated: Pattern) -> Pattern:
    return call(
        "add",
        call("mul", captured("turned", maybe_cast(rotated)), tensor("sin")),
        call("mul", captured("straight", maybe_cast(_X)), tensor("cos")),
    )


_FIRST = call("getitem", _X, anything("first"))
_SECOND = call("getitem", _X, anything("second"))
_CHUNKS = call("chunk", _X, 2, -1)

_SLICED_HALVES = _rotation(call("cat", call("neg", _SECOND), _FIRST, -1))
_CHUNKED_HALVES = _rotation(
    call("cat", call("neg", call("getitem", _CHUNKS, 1)), call("getitem", _CHUNKS, 0), -1)
)
_PAIRS = _rotation(call("flatten", call("stack", call("neg", _SECOND), _FIRST, -1), -2, -1))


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
            if slices_last_axis(x, match["first"], *first) and slices_last_axis(
                x, match["second"], *second
            ):
                yield match, interleaved


def rope(node: Node) -> Iterator[Proposal]:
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
            yield propose(torch.ops.pypto.rope.default, args, match.nodes, node)


def _normed_and_rotated(name: str) -> Pattern:
    """transformers moves the heads' axis between the two steps."""
    norm = formula(
        rms_norm, tensor(name), tensor(f"{name}_weight"), number("eps"), anything("style")
    )
    moved = captured(f"{name} moved", call("transpose", norm, -3, -2))
    return formula(rope, one_of(moved, norm), tensor("cos"), tensor("sin"), False, 0)


_QUERIES, _KEYS = _normed_and_rotated("q"), _normed_and_rotated("k")


def qk_norm_rope(node: Node) -> Iterator[Proposal]:
    """Starts from the keys, and looks among the readers of their table for the queries."""
    for keys in _KEYS(node, Match()):
        for queries in (other for other in downstream(keys["cos"], 2) if other < node):
            for match in _QUERIES(queries, keys):
                q, k = (
                    method("transpose", match[name], -3, -2)
                    if match.get(f"{name} moved")
                    else match[name]
                    for name in ("q", "k")
                )
                rest = (
                    match[name] for name in ("q_weight", "k_weight", "cos", "sin", "eps", "style")
                )
                op = torch.ops.pypto.qk_norm_rope.default
                yield propose(op, (q, k, *rest), match.nodes, queries, node)
                return
