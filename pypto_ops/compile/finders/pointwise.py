"""SwiGLU, GEGLU, the fills and axpy."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.nodes import value_of
from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    anything,
    call,
    captured,
    number,
    one_of,
    tensor,
    where,
)
from pypto_ops.compile.proposals import Expression, Proposal, propose


def _constant(name: str) -> Pattern:
    """A number fixed in the graph. An op would specialise on one that varies between calls,
    such as a learning rate, and each new value would then cost a compile."""
    return captured(name, where(lambda value: isinstance(value, (int, float))))


def silu(gate: Pattern) -> Pattern:
    gate = captured("activated", gate)
    return one_of(call("silu", gate, False), call("mul", gate, call("sigmoid", gate)))


def _gated(gate: Pattern, up: Pattern) -> Pattern:
    return call("mul", silu(gate), up)


_SWIGLU = _gated(tensor("gate"), tensor("up"))
_CLAMPED_SWIGLU = _gated(
    call("clamp", tensor("gate"), None, number("limit")),
    call("clamp", tensor("up"), number("lower"), number("limit")),
)
_GEGLU = call("mul", call("gelu", tensor("gate"), anything("approximate")), tensor("up"))

_ABOVE = one_of(
    call("gt", tensor("self"), _constant("threshold")),
    call("lt", _constant("threshold"), tensor("self")),
)
_FILL_ABOVE = call("masked_fill", tensor("self"), _ABOVE, _constant("value"))
_FILL_ABOVE_IN_PLACE = call("masked_fill_", tensor("self"), _ABOVE, _constant("value"))
_FILLS = {
    name: call(name, tensor("self"), tensor("mask"), one_of(_constant("value"), tensor("value")))
    for name in ("masked_fill", "masked_fill_")
}

_SCALED = captured("scaled", call("mul", _constant("alpha"), tensor("x")))
_AXPY_FORMS = tuple(
    (call(name, tensor("y"), _SCALED), op, sign)
    for name, op, sign in (
        ("add", "axpy", 1),
        ("add_", "axpy_", 1),
        ("sub", "axpy", -1),
        ("sub_", "axpy_", -1),
    )
)


def _is_symmetric(match: Match) -> bool:
    lower, limit = value_of(match["lower"]), value_of(match["limit"])
    if isinstance(lower, torch.SymFloat) and isinstance(limit, torch.SymFloat):
        return bool(lower.node.expr == -limit.node.expr)
    return isinstance(lower, (int, float)) and isinstance(limit, (int, float)) and lower == -limit


def swiglu(node: Node) -> Iterator[Proposal]:
    clamped = filter(_is_symmetric, _CLAMPED_SWIGLU(node, Match()))
    for match in (*clamped, *_SWIGLU(node, Match())):
        if match.dtype("gate") == match.dtype("up"):
            args = (match["gate"], match["up"], match.get("limit"))
            yield propose(torch.ops.pypto.swiglu.default, args, match.nodes, node)


def geglu(node: Node) -> Iterator[Proposal]:
    for match in _GEGLU(node, Match()):
        if match.dtype("gate") == match.dtype("up"):
            args = (match["gate"], match["up"], match["approximate"])
            yield propose(torch.ops.pypto.geglu.default, args, match.nodes, node)


def masked_fill_gt(node: Node) -> Iterator[Proposal]:
    def proposal(match: Match, target: Node | Expression) -> Proposal:
        args = (target, match["threshold"], match["value"])
        return propose(torch.ops.pypto.masked_fill_gt_.default, args, match.nodes, node)

    for match in _FILL_ABOVE_IN_PLACE(node, Match()):
        yield proposal(match, match["self"])
    for match in _FILL_ABOVE(node, Match()):
        contiguous = {"memory_format": torch.contiguous_format}
        yield proposal(match, Expression(torch.clone, (match["self"],), contiguous))


def masked_fill(node: Node) -> Iterator[Proposal]:
    for name, pattern in _FILLS.items():
        for match in pattern(node, Match()):
            packet = getattr(torch.ops.pypto, name)
            op = packet.Tensor if isinstance(match["value"], Node) else packet.default
            args = (match["self"], match["mask"], match["value"])
            yield propose(op, args, match.nodes, node)


def axpy(node: Node) -> Iterator[Proposal]:
    for pattern, name, sign in _AXPY_FORMS:
        for match in pattern(node, Match()):
            if match.dtype("y") == match.dtype("x") == match.dtype("scaled"):
                args = (match["y"], match["x"], sign * match["alpha"])
                op = getattr(torch.ops.pypto, name).default
                yield propose(op, args, match.nodes, node)
