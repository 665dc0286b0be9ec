"""A finder's proposal: the nodes to remove from a graph, and the calls that replace them."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import Argument, Target, map_aggregate

from pypto_ops.compile.nodes import hint_of, invoke, value_of


@dataclass(frozen=True, eq=False)
class Expression:
    """A call that is not in the graph yet. `target` is a function, or a method's name.

    Its arguments are nodes, literals and other expressions.
    """

    target: Target
    args: tuple[Any, ...]
    kwargs: Mapping[str, Argument] = field(default_factory=dict)

    def operands(self) -> Iterator[Node]:
        """The nodes that it reads, through other expressions too."""
        leaves: list[object] = []
        map_aggregate(self.args, leaves.append)
        for leaf in leaves:
            if isinstance(leaf, Expression):
                yield from leaf.operands()
            elif isinstance(leaf, Node):
                yield leaf

    @cached_property
    def value(self) -> Any:
        """Its result on fake tensors."""
        args = map_aggregate(self.args, fake_of)
        tensor = value_of(next(self.operands()))
        with tensor.fake_mode, enable_python_dispatcher(), torch.no_grad():
            return invoke(self.target, args, self.kwargs)


Operand: TypeAlias = "Argument | Expression | tuple[Operand, ...]"


def fake_of(arg: object) -> Any:
    """The value of an expression's argument. A symbolic float is read without a guard."""
    value = arg.value if isinstance(arg, Expression) else value_of(arg)
    return hint_of(value) if isinstance(value, torch.SymFloat) else value


def method(name: str, *args: Operand) -> Expression:
    return Expression(name, args)


def cast(arg: Operand, dtype: torch.dtype) -> Operand:
    """`arg` in this dtype, if it is a floating tensor."""
    value = fake_of(arg)
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != dtype:
        return method("to", arg, dtype)
    return arg


@dataclass(frozen=True)
class Proposal:
    """Replaces the nodes in `steps` by `call`, a call of one of our ops.

    `results` maps each step that the rest of the graph may read to its replacement.
    """

    call: Expression
    steps: frozenset[Node]
    results: Mapping[Node, Expression]
    # Nodes that stay in the graph, but whose computation some steps duplicate.
    repeated: frozenset[Node] = frozenset()

    @property
    def last(self) -> Node:
        """The node before which the call is inserted."""
        return max(self.results)

    def apply(self, graph: Graph) -> None:
        last, emitted = self.last, {}

        def emit(arg: Operand) -> Any:
            if not isinstance(arg, Expression):
                return arg
            if isinstance(arg.value, (int, torch.dtype)):  # A static size, or a dtype.
                return arg.value
            if arg not in emitted:
                kind = "call_method" if isinstance(arg.target, str) else "call_function"
                args = map_aggregate(arg.args, emit)
                emitted[arg] = graph.create_node(kind, arg.target, args, dict(arg.kwargs))
                emitted[arg].meta = {**last.meta, "example_value": arg.value}
            return emitted[arg]

        with graph.inserting_before(last):
            replacements = {old: emit(new) for old, new in self.results.items()}
        for old, new in replacements.items():
            new.meta["example_value"] = value_of(old)
            old.replace_all_uses_with(new)
        for node in sorted(self.steps, reverse=True):
            graph.erase_node(node)


# Yields the ways to replace one op's formula at a node, best first. Its `__name__` is the op's.
Finder = Callable[[Node], Iterator[Proposal]]


def propose(
    op: OpOverload, args: tuple[Operand, ...], steps: frozenset[Node], *results: Node
) -> Proposal:
    """A proposal in which the op's outputs replace `results` directly."""
    call = Expression(op, args)
    if len(results) == 1:
        return Proposal(call, steps, {results[0]: call})
    items = {node: Expression(operator.getitem, (call, i)) for i, node in enumerate(results)}
    return Proposal(call, steps, items)
