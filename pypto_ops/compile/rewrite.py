"""Replaces formulas in a Dynamo graph by our ops, where that is both safe and faster."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, GraphModule, Node

from pypto_ops.compile.effects import Effects
from pypto_ops.compile.finders import FINDERS
from pypto_ops.compile.gains import why_slower
from pypto_ops.compile.nodes import is_plain, same_layout, same_sizes, value_of
from pypto_ops.compile.proposals import Finder, Proposal

# Higher-order ops whose bodies run as ordinary graphs. Other bodies, such as flex attention's score
# function, may contain only ops that their own code generator supports.
_ORDINARY_REGIONS = ("tag_activation_checkpoint", "invoke_subgraph")

_OTHER_STRIDES = "the op's result would have different strides"


@dataclass(frozen=True)
class Decision:
    """The outcome for one formula. `reason` says why it was not rewritten, or is None."""

    op: str
    stack_trace: str
    reason: str | None


def rewrite(module: GraphModule, forced: Mapping[str, Finder] | None = None) -> list[Decision]:
    """Rewrites `module` in place: with the `forced` finders, or else wherever it is faster."""
    decisions = []
    for graph_module in _ordinary_graphs(module):
        effects = Effects(graph_module.graph)
        for op, finder in (FINDERS if forced is None else forced).items():
            decisions += _sweep(graph_module.graph, op, finder, effects, by_speed=forced is None)
        graph_module.recompile()
    return decisions


def _ordinary_graphs(module: GraphModule) -> Iterator[GraphModule]:
    yield module
    bodies = {
        node.args[0].target: None
        for node in module.graph.nodes
        if getattr(node.target, "__name__", None) in _ORDINARY_REGIONS
    }
    for body in bodies:
        yield from _ordinary_graphs(getattr(module, body))


def _sweep(
    graph: Graph, op: str, finder: Finder, effects: Effects, by_speed: bool
) -> list[Decision]:
    decisions = []
    reported: set[Node] = set()
    # Last node first, so that a whole formula is tried before the parts inside it.
    for node in reversed(graph.nodes):
        left: tuple[Proposal, str] | None = None
        for proposal in map(_with_queries, filter(_op_accepts, finder(node))):
            reason = _why_unsafe(proposal, effects)
            if reason is None and by_speed:
                reason = why_slower(op, proposal)
            if reason is None:
                decisions.append(Decision(op, proposal.last.stack_trace or "", None))
                proposal.apply(graph)
                left = None
                break
            if left is None or left[1] == _OTHER_STRIDES:  # A later proposal may copy the result.
                left = proposal, reason
        if left is not None and reported.isdisjoint(left[0].steps):
            reported |= left[0].steps
            decisions.append(Decision(op, left[0].last.stack_trace or "", left[1]))
    return decisions[::-1]


def _op_accepts(proposal: Proposal) -> bool:
    """Whether the op takes these operands, and returns the formula's shapes, dtypes and device."""
    if not all(is_plain(value_of(node)) for node in proposal.call.operands()):
        return False
    try:
        pairs = [(new.value, value_of(old)) for old, new in proposal.results.items()]
    except (IndexError, RuntimeError, TypeError, ValueError):
        # The op's fake makes all its argument checks, so the finders need not repeat them.
        return False
    return all(
        (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
        and same_sizes(ours.shape, theirs.shape)
        for ours, theirs in pairs
    )


def _with_queries(proposal: Proposal) -> Proposal:
    """Adds to the steps any node that reads a step's sizes or attributes only for other steps."""

    def serving(node: Node) -> set[Node] | None:
        """The node and the size arithmetic after it, or None if that is used outside the steps."""
        if node in proposal.steps:
            return set()
        if node.target is getattr and not node.users:  # Dynamo leaves `x.is_cpu` in the graph.
            return {node}
        if not isinstance(value_of(node), (torch.Size, torch.SymInt)):
            return None
        found = [serving(user) for user in node.users]
        return None if None in found else {node}.union(*filter(None, found))

    inner = proposal.steps - proposal.results.keys()
    users = (user for step in inner for user in step.users if user < proposal.last)
    return replace(proposal, steps=proposal.steps.union(*filter(None, map(serving, users))))


def _why_unsafe(proposal: Proposal, effects: Effects) -> str | None:
    steps, last = proposal.steps, proposal.last
    operands = list(proposal.call.operands())
    for node in steps - {last}:
        outside = [user for user in node.users if user not in steps]
        if node in proposal.results:
            outside = [user for user in outside if user < last]
        if outside or node in operands:
            return "an intermediate value is used elsewhere"
    for node in proposal.results:
        # As an output of the op, it would miss the gradient that flows through the later steps.
        is_inside = not steps.isdisjoint(node.users) and value_of(node).requires_grad
        if is_inside and any(user.op == "output" for user in node.users):
            return "an intermediate value is returned and needs its gradient"
    if effects.interrupt(steps | proposal.repeated):
        return "an in-place write or a grad or autocast mode switch comes between its steps"
    if any(map(effects.is_reshaped, [*operands, *steps])):
        return "a tensor's shape is changed in place"
    if any(value_of(node).requires_grad for node in proposal.results) and any(
        effects.is_written_after(node, last) for node in operands
    ):
        return "an operand that backward may need is overwritten later"
    if not all(same_layout(new.value, value_of(old)) for old, new in proposal.results.items()):
        return _OTHER_STRIDES
    return None
