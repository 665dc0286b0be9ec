"""A small backtracking pattern language over Dynamo graphs.

A pattern takes a graph argument and the match so far, and yields each way to extend that match.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import Argument

from pypto_ops.compile.nodes import SYMBOLIC, parse, same_layout, value_of
from pypto_ops.compile.proposals import Finder
from pypto_ops.core.op import OPS

_COMMUTATIVE = ("add", "mul")


@dataclass(frozen=True)
class Match:
    """The arguments that a pattern captured, and the nodes that it would replace."""

    names: Mapping[str, Any] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()

    def __getitem__(self, name: str) -> Any:
        return self.names[name]

    def get(self, name: str, default: Argument = None) -> Any:
        return self.names.get(name, default)

    def dtype(self, name: str) -> torch.dtype:
        tensor: torch.Tensor = value_of(self.names[name])
        return tensor.dtype


Pattern = Callable[[Argument, Match], Iterator[Match]]


def same(a: Argument, b: Argument) -> bool:
    """Whether two graph arguments are one tensor, or equal numbers in every call."""
    m, n = value_of(a), value_of(b)
    if isinstance(m, SYMBOLIC) and isinstance(n, SYMBOLIC):
        return bool(m.node.expr == n.node.expr)
    return bool(a == b)


def captured(name: str, pattern: Pattern) -> Pattern:
    """What `pattern` matches, under a name. Each use of one name must match the same thing."""

    def match_captured(arg: Argument, match: Match) -> Iterator[Match]:
        if name not in match.names:
            yield from pattern(arg, Match({**match.names, name: arg}, match.nodes))
        elif same(match[name], arg):
            yield from pattern(arg, match)

    return match_captured


def where(accepts: Callable[[object], bool]) -> Pattern:
    """An argument whose value passes a test."""
    return lambda arg, match: iter([match] if accepts(value_of(arg)) else [])


def anything(name: str) -> Pattern:
    return captured(name, where(lambda value: True))


def tensor(name: str) -> Pattern:
    return captured(name, where(lambda value: isinstance(value, torch.Tensor)))


def number(name: str) -> Pattern:
    return captured(name, where(lambda value: isinstance(value, (int, float, *SYMBOLIC))))


def one_of(*patterns: Pattern) -> Pattern:
    return lambda arg, match: (found for pattern in patterns for found in pattern(arg, match))


def _match_all(
    patterns: Sequence[Pattern | Argument], args: Sequence[Argument], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
    elif callable(patterns[0]):
        for found in patterns[0](args[0], match):
            yield from _match_all(patterns[1:], args[1:], found)
    elif patterns[0] == args[0]:
        yield from _match_all(patterns[1:], args[1:], match)


def call(name: str, *patterns: Pattern | Argument) -> Pattern:
    """A call of the operation `name`, whose arguments match patterns or equal literals."""

    def match_call(node: Argument, match: Match) -> Iterator[Match]:
        args = parse(node, name)
        if not isinstance(node, Node) or args is None or len(args) != len(patterns):
            return
        match = Match(match.names, match.nodes | {node})
        yield from _match_all(patterns, args, match)
        if name in _COMMUTATIVE and args[0] is not args[1]:
            yield from _match_all(patterns, args[::-1], match)

    return match_call


def changes_only_dtype(node: Argument) -> bool:
    if not isinstance(node, Node) or parse(node, "cast") is None or not node.args:
        return False
    result, source = value_of(node), value_of(node.args[0])
    return (
        isinstance(result, torch.Tensor)
        and result.device == source.device
        and same_layout(result, source)
    )


def changed_dtype(pattern: Pattern) -> Pattern:
    """`pattern` followed by a cast, which may be a no-op."""
    cast = call("cast", pattern)
    return lambda arg, match: cast(arg, match) if changes_only_dtype(arg) else iter(())


def maybe_cast(pattern: Pattern) -> Pattern:
    """`pattern`, optionally followed by a cast. The finder must check the dtypes."""
    return one_of(changed_dtype(pattern), pattern)


def reshaped(pattern: Pattern) -> Pattern:
    """`pattern` followed by a reshape, view or flatten. The finder must check the shapes."""
    any_axis = where(lambda axis: True)
    forms = one_of(call("reshape", pattern), call("flatten", pattern, any_axis, any_axis))

    def match_reshaped(arg: Argument, match: Match) -> Iterator[Match]:
        if not isinstance(arg, Node):
            return
        for found in forms(arg, match):
            if value_of(arg).dtype == value_of(arg.all_input_nodes[0]).dtype:  # Not `view(dtype)`.
                yield found

    return match_reshaped


def transposed(pattern: Pattern) -> Pattern:
    """`pattern` with its last two axes swapped."""
    return call("transpose", pattern, -2, -1)


def formula(finder: Finder, *patterns: Pattern | Argument) -> Pattern:
    """A formula that `finder` finds, or a direct call of its op, whose arguments match."""

    def match_formula(node: Argument, match: Match) -> Iterator[Match]:
        if not isinstance(node, Node):
            return
        op = OPS[getattr(torch.ops.pypto, finder.__name__).default]
        if node.target in (op.overload, op.overload.overloadpacket) and not node.kwargs:
            # Autocast casts this call's operands down, which it would not do for the enclosing op.
            is_lowered = op.autocast and value_of(node).dtype != value_of(node.args[0]).dtype
            calls = [] if is_lowered else [(node.args, frozenset([node]))]
        else:
            calls = [(proposal.call.args, proposal.steps) for proposal in finder(node)]
        for args, steps in calls:
            extended = Match(match.names, match.nodes | steps)
            yield from _match_all(patterns, op.with_defaults(args), extended)

    return match_formula


def downstream(node: Node, distance: int) -> list[Node]:
    """The nodes exactly `distance` uses after `node`: candidates for a formula's other results."""
    nodes = {node}
    for _ in range(distance):
        nodes = {user for each in nodes for user in each.users}
    return sorted(nodes, reverse=True)
