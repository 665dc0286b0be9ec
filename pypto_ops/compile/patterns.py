"""A small backtracking pattern language over Dynamo graphs.

A pattern takes a graph argument and the match so far, and yields each way to extend that match.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from pypto_ops.compile.nodes import SYMBOLIC, parse, same_layout, value_of

_COMMUTATIVE = ("add", "mul")


@dataclass(frozen=True)
class Match:
    """The arguments that a pattern named, and the nodes that it would replace."""

    names: Mapping[str, Any] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()

    def __getitem__(self, name: str) -> Any:
        return self.names[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.names.get(name, default)

    def dtype(self, name: str) -> torch.dtype:
        tensor: torch.Tensor = value_of(self.names[name])
        return tensor.dtype


Pattern = Callable[[Any, Match], Iterator[Match]]


def same(a: Any, b: Any) -> bool:
    """Whether two graph arguments are one tensor, or equal numbers in every call."""
    m, n = value_of(a), value_of(b)
    if isinstance(m, SYMBOLIC) and isinstance(n, SYMBOLIC):
        return bool(m.node.expr == n.node.expr)
    return bool(a == b)


def named(name: str, pattern: Pattern) -> Pattern:
    """What `pattern` matches, under a name. Each use of one name must match the same thing."""

    def match_named(arg: Any, match: Match) -> Iterator[Match]:
        if name not in match.names:
            yield from pattern(arg, Match({**match.names, name: arg}, match.nodes))
        elif same(match[name], arg):
            yield from pattern(arg, match)

    return match_named


def where(accepts: Callable[[Any], bool]) -> Pattern:
    """An argument whose value passes a test."""
    return lambda arg, match: iter([match] if accepts(value_of(arg)) else [])


def anything(name: str) -> Pattern:
    return named(name, where(lambda value: True))


def tensor(name: str) -> Pattern:
    return named(name, where(lambda value: isinstance(value, torch.Tensor)))


def number(name: str) -> Pattern:
    return named(name, where(lambda value: isinstance(value, (int, float, *SYMBOLIC))))


def either(*patterns: Pattern) -> Pattern:
    return lambda arg, match: (found for pattern in patterns for found in pattern(arg, match))


def _match_all(patterns: Sequence[Any], args: Sequence[Any], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
    elif callable(patterns[0]):
        for found in patterns[0](args[0], match):
            yield from _match_all(patterns[1:], args[1:], found)
    elif patterns[0] == args[0]:
        yield from _match_all(patterns[1:], args[1:], match)


def call(name: str, *patterns: Any) -> Pattern:
    """A call of the operation `name`, whose arguments match patterns or equal literals."""

    def match_call(node: Any, match: Match) -> Iterator[Match]:
        args = parse(node, name)
        if args is None or len(args) != len(patterns):
            return
        match = Match(match.names, match.nodes | {node})
        yield from _match_all(patterns, args, match)
        if name in _COMMUTATIVE and args[0] is not args[1]:
            yield from _match_all(patterns, args[::-1], match)

    return match_call


def _changes_only_dtype(node: Any) -> bool:
    if parse(node, "cast") is None or not node.args:
        return False
    result, source = value_of(node), value_of(node.args[0])
    return (
        isinstance(result, torch.Tensor)
        and result.device == source.device
        and same_layout(result, source)
    )


def maybe_cast(pattern: Pattern) -> Pattern:
    """`pattern`, with or without a change of dtype after it. The rule must check the dtypes."""
    cast = call("cast", pattern)

    def match_cast(arg: Any, match: Match) -> Iterator[Match]:
        if _changes_only_dtype(arg):
            yield from cast(arg, match)
        yield from pattern(arg, match)

    return match_cast


@dataclass(frozen=True)
class Call:
    """A call to put in the graph. Its arguments are nodes, literals and other calls."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rewrite:
    """A rule's proposal: `call` replaces `nodes`, and returns the values of `results`."""

    call: Call
    nodes: frozenset[Node]
    results: tuple[Node, ...]


# A rule yields its proposals for a node, best first. The first that is safe is applied.
Rule = Callable[[Node], Iterator[Rewrite]]
