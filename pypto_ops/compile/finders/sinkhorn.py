"""A Sinkhorn loop, which Dynamo has unrolled."""

import itertools
from collections.abc import Iterator

import torch
from torch.fx import Node
from torch.fx.node import Argument

from pypto_ops.compile.nodes import value_of
from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    call,
    captured,
    number,
    one_of,
    tensor,
)
from pypto_ops.compile.proposals import Proposal, propose

_SOFTMAX = call("softmax", tensor("x"), -1)


def _plus_eps(term: Pattern) -> Pattern:
    # The in-place form is safe too, since every value in the loop is a fresh tensor.
    return one_of(call("add", term, number("eps")), call("add_", term, number("eps")))


def _normalisation(axis: int, with_eps: bool) -> Pattern:
    total = call("sum", tensor("matrix"), axis, True)
    divisor = _plus_eps(total) if with_eps else total
    return one_of(*(call(name, tensor("matrix"), divisor) for name in ("div", "div_")))


def _next_step(matrix: Node, pattern: Pattern, eps: dict[str, Argument]) -> Match | None:
    start = Match({"matrix": matrix, **eps})
    step = captured("result", pattern)
    return next((match for user in matrix.users for match in step(user, start)), None)


def sinkhorn(node: Node) -> Iterator[Proposal]:
    """Walks forward from a softmax, through as many whole rounds as match the formula.

    The rewrite stops before a round that differs, or at a value that is also used elsewhere.
    """
    softmax = next(_SOFTMAX(node, Match()), None)
    if softmax is None or softmax.dtype("x") != value_of(node).dtype:
        return
    matrix, nodes = node, softmax.nodes
    eps: dict[str, Argument] = {}
    if shifted := _next_step(node, _plus_eps(tensor("matrix")), eps):
        matrix, nodes, eps = shifted["result"], nodes | shifted.nodes, {"eps": shifted["eps"]}

    proposals: list[Proposal] = []
    for axis in itertools.cycle((-2, -1)):
        step = _next_step(matrix, _normalisation(axis, with_eps=bool(eps)), eps)
        if step is None or (proposals and not step.nodes.issuperset(matrix.users)):
            break
        matrix, nodes = step["result"], nodes | step.nodes
        if axis == -2:
            args = (softmax["x"], len(proposals) + 1, eps.get("eps", 0.0))
            proposals.append(propose(torch.ops.pypto.sinkhorn.default, args, nodes, matrix))
    yield from reversed(proposals)
