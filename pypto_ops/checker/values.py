"""What the interpreter knows about a Python value."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pypto_ops.checker.source import Place, Source


class Value:
    """A value about which nothing is known; its subclasses know more."""


UNKNOWN = Value()


@dataclass(frozen=True)
class Constant(Value):
    value: object


class Counter(Value):
    """The variable of a loop over ``range``: some integer, known while tracing."""


@dataclass(frozen=True)
class Imported(Value):
    """A name from a module whose source the checker does not read, as a full dotted path."""

    name: str


@dataclass
class Items(Value):
    """A list or tuple: its known leading items, and whether there are no others."""

    items: list[Value]
    complete: bool = True


@dataclass(frozen=True)
class Slice(Value):
    whole: bool


@dataclass(frozen=True)
class Symbolic(Value):
    """A scalar that is known only when the kernel runs, and the quantities that it depends on."""

    origins: frozenset[object] = field(default_factory=lambda: frozenset([object()]))
    is_loop_index: bool = False


@dataclass(eq=False)
class Tensor(Value):
    """A tensor of the graph, or the annotation that declares one."""

    shape: Value = UNKNOWN
    missing: tuple[str, ...] = ()  # which of shape and dtype its declaration leaves out
    declared: bool = False  # made by pypto.tensor(...), so it starts uninitialised
    is_template: bool = False  # pypto.Tensor[...], which makes a new tensor for each parameter
    branch_depth: int = 0  # how many undecided branches enclose that declaration
    reshaped_from: Tensor | None = None  # by reshape(..., inplace=True)
    graph: int = -1  # the graph that computed it
    inputs: frozenset[Tensor] = frozenset()  # the tensors that graph read to compute it
    on_chip: bool = False  # a vector operation made it, or it is a view of such a result
    ragged: tuple[Symbolic, ...] = ()  # the run-time sizes in its valid shape
    padded_by: Place | None = None  # the concat that dropped its valid shape
    is_loaded_column: bool = False
    read: bool = False
    written: bool = False


@dataclass(eq=False)
class Loop(Value):
    """An iterator that opens a loop in the graph."""

    place: Place
    item: Value
    single: bool = False
    unrolled: bool = False
    holds_loop: bool = False
    needs_own_graph: bool = False


class Kind(enum.Enum):
    PLAIN = enum.auto()  # run by Python
    INLINED = enum.auto()  # @pypto.frontend.function, parsed by PyPTO
    ENTRY = enum.auto()  # @pypto.frontend.jit, parsed by PyPTO


@dataclass(eq=False)
class Scope(Value):
    """The variables of a module or of one call."""

    source: Source
    parent: Scope | None = None
    function: Closure | None = None
    variables: dict[str, Value] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)

    def find(self, name: str) -> Value | None:
        if name in self.variables:
            return self.variables[name]
        return self.parent.find(name) if self.parent else None


@dataclass(eq=False)
class Closure(Value):
    node: ast.FunctionDef
    closure: Scope
    kind: Kind = Kind.PLAIN


@dataclass
class Arguments:
    positional: list[Value]
    keywords: dict[str, Value]
    complete: bool = True  # false after a * or ** whose contents are unknown

    def get(self, position: int, keyword: str) -> Value | None:
        """The argument, or None if the call certainly does not give it."""
        if position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(keyword, None if self.complete else UNKNOWN)

    def all(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]


def is_builtin(value: Value | None) -> bool:
    return isinstance(value, Imported) and value.name.startswith("builtins.")


def flatten(values: Iterable[Value | None]) -> Iterator[Value]:
    for value in values:
        if isinstance(value, Items):
            yield from flatten(value.items)
        elif value is not None:
            yield value


def graph_tensors(values: Iterable[Value | None]) -> list[Tensor]:
    return [value for value in flatten(values) if isinstance(value, Tensor)]


def lose_track(values: Iterable[Value | None]) -> None:
    """These values escape to code that the checker cannot follow, which may read or write them."""
    for tensor in graph_tensors(values):
        tensor.read = tensor.written = True


def either(values: list[Value]) -> Value:
    """What is known about a value that is one of `values`."""
    if values and all(value == values[0] for value in values):
        return values[0]
    lose_track(values)
    tensors = [value for value in values if isinstance(value, Tensor) and value.on_chip]
    if values and len(tensors) == len(values):  # For example, from a conditional cast.
        return Tensor(on_chip=True, ragged=sum((tensor.ragged for tensor in tensors), ()))
    return UNKNOWN


def combine(operands: Iterable[Value], *, may_cancel: bool = False) -> Value:
    """The result of arithmetic on scalars that are not all constants."""
    origins = [value.origins for value in operands if isinstance(value, Symbolic)]
    if not origins or (may_cancel and len(origins) == 2 and origins[0] == origins[1]):
        return UNKNOWN
    return Symbolic(frozenset().union(*origins))
