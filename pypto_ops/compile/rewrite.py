"""Applies the rules to a Dynamo graph, where they keep its meaning and are faster."""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, GraphModule, Node

from pypto_ops.compile.effects import Effects
from pypto_ops.compile.nodes import hint_of, is_plain, same_layout, value_of
from pypto_ops.compile.patterns import Call, Rewrite
from pypto_ops.compile.policy import why_slower
from pypto_ops.compile.rules import RULES

# Regions whose bodies run as ordinary graphs. Others, such as flex attention's score function,
# may hold only operations that their own code generator knows.
_ORDINARY_REGIONS = ("tag_activation_checkpoint", "invoke_subgraph")


@dataclass(frozen=True)
class Outcome:
    """What became of one match: `reason` says why it was left, and is None if it was rewritten."""

    rule: str
    stack_trace: str
    reason: str | None


def rewrite(module: GraphModule, forced: Collection[str] | None = None) -> list[Outcome]:
    """Rewrites `module` in place, by the rules in `forced`, or else by those that are faster."""
    outcomes = []
    for graph_module in _ordinary_graphs(module):
        effects = Effects(graph_module.graph)
        for name in RULES:
            if forced is None or name in forced:
                outcomes += _sweep(graph_module.graph, name, effects, by_speed=forced is None)
        graph_module.recompile()
    return outcomes


def _ordinary_graphs(module: GraphModule) -> Iterator[GraphModule]:
    yield module
    bodies = {
        node.args[0].target: None
        for node in module.graph.nodes
        if getattr(node.target, "__name__", None) in _ORDINARY_REGIONS
    }
    for body in bodies:
        yield from _ordinary_graphs(getattr(module, body))


def _sweep(graph: Graph, name: str, effects: Effects, by_speed: bool) -> list[Outcome]:
    outcomes = []
    reported: set[Node] = set()
    # Last node first, so that a whole formula is tried before the parts inside it.
    for node in reversed(graph.nodes):
        left: tuple[Rewrite, str] | None = None
        for proposal in RULES[name](node):
            if not _op_accepts(proposal):
                continue
            reason = _why_unsafe(proposal, effects)
            if reason is None and by_speed:
                reason = why_slower(name, proposal)
            if reason is None:
                outcomes.append(Outcome(name, _stack_trace(proposal), None))
                _apply(graph, proposal)
                left = None
                break
            left = left or (proposal, reason)
        if left is not None and reported.isdisjoint(left[0].nodes):
            reported |= left[0].nodes
            outcomes.append(Outcome(name, _stack_trace(left[0]), left[1]))
    return outcomes[::-1]


def _stack_trace(proposal: Rewrite) -> str:
    return max(proposal.results).stack_trace or ""


def _operands(call: Call) -> Iterator[Node]:
    for arg in call.args:
        if isinstance(arg, Call):
            yield from _operands(arg)
        elif isinstance(arg, Node):
            yield arg


def _evaluate(arg: Any) -> Any:
    """Runs a call on fake tensors."""
    if not isinstance(arg, Call):
        return hint_of(value_of(arg))
    first = value_of(next(_operands(arg)))
    with first.fake_mode, enable_python_dispatcher(), torch.no_grad():
        return arg.target(*map(_evaluate, arg.args), **arg.kwargs)


def _evaluate_results(proposal: Rewrite) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs each result of the op with the value that it replaces."""
    ours = _evaluate(proposal.call)
    theirs = [value_of(node) for node in proposal.results]
    return zip(ours if len(theirs) > 1 else [ours], theirs, strict=True)


def _op_accepts(proposal: Rewrite) -> bool:
    """Whether the op takes these operands, and returns the formula's dtype on its device."""
    if not all(is_plain(value_of(node)) for node in _operands(proposal.call)):
        return False
    try:
        pairs = _evaluate_results(proposal)
    except (RuntimeError, TypeError, ValueError):
        # The op's fake holds all its checks, so the rules need not repeat them.
        return False
    return all((a.dtype, a.device) == (b.dtype, b.device) for a, b in pairs)


def _why_unsafe(proposal: Rewrite, effects: Effects) -> str | None:
    nodes, last = proposal.nodes, max(proposal.results)
    operands = list(_operands(proposal.call))
    for node in nodes - {last}:
        outside = [user for user in node.users if user not in nodes]
        if node in proposal.results:
            outside = [user for user in outside if user < last]
        if outside or node in operands:
            return "an intermediate value is used elsewhere"
    if effects.interrupt(nodes):
        return "a write or a change of mode comes between its steps"
    if any(map(effects.is_reshaped, [*operands, *nodes])):
        return "a tensor's shape is changed in place"
    if value_of(last).requires_grad and any(
        effects.is_written_after(node, last) for node in (*operands, *proposal.results[1:])
    ):
        return "an operand that backward may need is overwritten later"
    if not all(same_layout(ours, theirs) for ours, theirs in _evaluate_results(proposal)):
        return "the op's result would have other strides"
    return None


def _emit(graph: Graph, call: Call, source: Node, value: Any) -> Node:
    args = tuple(
        _emit(graph, arg, source, _evaluate(arg)) if isinstance(arg, Call) else arg
        for arg in call.args
    )
    node = graph.call_function(call.target, args, dict(call.kwargs))
    node.meta = {**source.meta, "example_value": value}
    return node


def _apply(graph: Graph, proposal: Rewrite) -> None:
    last = max(proposal.results)
    values = tuple(value_of(node) for node in proposal.results)
    with graph.inserting_before(last):
        if len(values) == 1:
            replacements = [_emit(graph, proposal.call, last, values[0])]
        else:
            packed = _emit(graph, proposal.call, last, values)
            replacements = [
                _emit(graph, Call(operator.getitem, (packed, index)), last, value)
                for index, value in enumerate(values)
            ]
    for old, new in zip(proposal.results, replacements, strict=True):
        old.replace_all_uses_with(new)
    for node in sorted(proposal.nodes, reverse=True):
        graph.erase_node(node)
