"""`masked_fill`, `masked_fill_gt` and `axpy`."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    call,
    captured,
    one_of,
    tensor,
    where,
)
from pypto_ops.compile.proposals import Expression, Proposal, propose


def _constant(name: str) -> Pattern:
    """A number that is constant in the graph.

    An op would specialise on a number that varies between calls, such as a learning rate, and each
    new value would then cause a recompile.
    """
    return captured(name, where(lambda value: isinstance(value, (int, float))))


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
