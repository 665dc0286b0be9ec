"""Finders for the formulas shared with `patch`: `pypto_ops.formulas`, and users' own ops."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, Proxy
from torch.fx.node import Argument, map_arg

from pypto_ops.compile.nodes import (
    SYMBOLIC,
    hint_of,
    is_plain,
    is_specialised,
    same_sizes,
    value_of,
)
from pypto_ops.compile.patterns import changes_only_dtype, downstream
from pypto_ops.compile.proposals import Expression, Finder, Proposal, fake_of
from pypto_ops.formulas import terms
from pypto_ops.formulas.formula import Formula, term_of_call, traced
from pypto_ops.formulas.table import FORMULAS
from pypto_ops.formulas.terms import Match, Term

# For each operation, which of its term's arguments are axes.
_AXES: dict[str, tuple[int, ...]] = {
    "mean": (1,),
    "sum": (1,),
    "cat": (1,),
    "chunk": (2,),
    "split": (2,),
    "softmax": (1,),
    "flatten": (1, 2),
    "stack": (1,),
    "unsqueeze": (1,),
    "transpose": (1, 2),
}
_COMPUTE: dict[str, Callable[..., object]] = {
    "floordiv": operator.floordiv,
    "neg": operator.neg,
    "sub": operator.sub,
    "subscript": operator.getitem,
}
# How many uses away from a shared operand to search for a formula's other results.
_FARTHEST = 4


def _either(*choices: Term) -> Term:
    return Term("either", choices)


class _Graph:
    """Converts a graph's nodes to terms, each when a pattern first reaches it.

    Dynamo has folded size and dtype computations to constants, and knows every rank. So the term
    for an axis or a slice can match each equivalent way of writing it.
    """

    def __init__(self) -> None:
        self.terms: dict[Node, Term] = {}

    def term(self, node: Node) -> Term:
        if node not in self.terms:
            value = value_of(node)
            if isinstance(value, (*SYMBOLIC, int, float, torch.Size)):
                self.terms[node] = terms.known(hint_of(value) if is_specialised(value) else value)
            else:
                self.terms[node] = _Lazy(self, node)
            self.terms[node].origin = node
        return self.terms[node]

    def call(self, node: Node) -> Term:
        home = getattr(node.target, "__module__", None) or "torch"
        is_known = home.split(".")[0] in ("torch", "_operator", "builtins")
        if node.op != "call_method" and not (node.op == "call_function" and is_known):
            return Term("unknown")
        if changes_only_dtype(node):
            source = self.term(node.all_input_nodes[0])
            return Term("to", (source, terms.known(value_of(node).dtype)))
        try:
            term = term_of_call(node, self.term)
        except (AttributeError, TypeError):
            return Term("unknown")
        subject = term.args[0] if term.args else term
        subject = subject.args[0] if subject.op == "tuple" and subject.args else subject
        if not isinstance(x := value_of(subject.origin), torch.Tensor):
            return term
        if term.op == "subscript":
            return Term(term.op, (term.args[0], _either(*_indices(x, term.args[1]))))
        rank, args = x.dim() + (term.op in ("stack", "unsqueeze")), list(term.args)
        places = [i for i in _AXES.get(term.op, ()) if i < len(args) and terms.is_number(args[i])]
        axes = [args[i].value % max(rank, 1) for i in places]
        for place, axis in zip(
            places, sorted(axes) if term.op == "transpose" else axes, strict=True
        ):
            args[place] = _either(terms.known(axis), terms.known(axis - rank))
        return Term(term.op, args, term.value)


def _indices(x: torch.Tensor, index: Term) -> Iterator[Term]:
    """Yield the index and, if it slices only the last axis, its equivalents with an ellipsis."""
    yield index
    *leading, last = index.args if index.op == "tuple" and index.args else (index,)
    whole = terms.span(*[terms.known(None)] * 3)
    is_each_whole = len(leading) == x.dim() - 1 and all(terms.is_same(p, whole) for p in leading)
    if last.op == "slice" and (is_each_whole or [part.value for part in leading] == [...]):
        start, stop, step = last.args
        reaches_end = stop.op == "known" and same_sizes([stop.value], x.shape[-1:])
        for end in (stop, terms.known(None))[: 1 + reaches_end]:
            yield Term("tuple", (terms.known(...), Term("slice", (start, end, step))))


class _Lazy(Term):
    def __init__(self, graph: _Graph, node: Node) -> None:
        self._graph, self.origin = graph, node

    @cached_property
    def _term(self) -> Term:
        return self._graph.call(self.origin)

    op = property(lambda self: self._term.op)
    args = property(lambda self: self._term.args)
    value = property(lambda self: self._term.value)


def _argument(term: Term) -> Argument:
    """Return the node or the literal that a term stands for."""
    if term.origin is not None and not (term.op == "known" and type(term.value) in (int, float)):
        return term.origin
    if term.op == "either":
        return _argument(term.args[0])
    return tuple(map(_argument, term.args)) if term.op == "tuple" else term.value


def _computed(term: Term, met: Mapping[Term, Term]) -> object:
    """Return a size or a dtype that a pattern computes from its operands."""
    if term in met or term.op == "known":
        return value_of(_argument(met[term])) if term in met else term.value
    args = [_computed(arg, met) for arg in term.args]
    return getattr(args[0], term.value) if term.op == "attribute" else _COMPUTE[term.op](*args)


def _agrees(match: Match) -> bool:
    """Tell whether the graph's constants are the sizes and dtypes that the pattern computes."""
    for wanted, found in match.computed:
        try:
            ours, theirs = _computed(wanted, match.met), found.value
        except (AttributeError, IndexError, KeyError, TypeError):
            return False
        if isinstance(ours, torch.SymFloat) and isinstance(theirs, torch.SymFloat):
            is_same = ours.node.expr == theirs.node.expr
        elif isinstance(ours, torch.SymInt) or isinstance(theirs, torch.SymInt):
            is_same = same_sizes([ours], [theirs])
        else:
            are_plain = all(isinstance(x, (int, float, torch.dtype)) for x in (ours, theirs))
            is_same = are_plain and ours == theirs
        if not is_same:
            return False
    return True


def _matches(formula: Formula, graph: _Graph, node: Node) -> Iterator[tuple[Match, list[Node]]]:
    """Yield each match whose last result is `node`, with the nodes of all its results."""
    root, _, shared = formula.pattern
    *others, last = root.args if root.op == "tuple" else (root,)

    def extended(
        match: Match, nodes: list[Node], rest: Sequence[Term]
    ) -> Iterator[tuple[Match, list[Node]]]:
        if not rest:
            yield match, [*nodes, node, *([match.met[shared].origin] if shared else [])]
            return
        given = [term.origin for term in match.met.values() if term.origin is not None]
        near = {
            n for each in given for far in range(1, _FARTHEST + 1) for n in downstream(each, far)
        }
        for other in sorted((n for n in near if n < node and n not in nodes), reverse=True):
            for longer in terms.matches(rest[0], graph.term(other), match):
                yield from extended(longer, [*nodes, other], rest[1:])

    for match in terms.matches(last, graph.term(node), Match({})):
        yield from (found for found in extended(match, [], others) if _agrees(found[0]))


def _proposal(
    formula: Formula, args: list[Argument], steps: frozenset[Node], results: list[Node]
) -> Proposal:
    """Trace `formula.use`, with proxies for the nodes among `args` and literals as they are."""
    places = [place for place, arg in enumerate(args) if isinstance(arg, Node)]

    def use(*symbols: Proxy) -> object:
        given = dict(zip(places, symbols, strict=True))
        return formula.use(*(given.get(place, arg) for place, arg in enumerate(args)))

    *nodes, output = traced(use, [f"operand{place}" for place in places]).nodes
    made: dict[Node, Any] = {node: args[place] for node, place in zip(nodes, places, strict=False)}
    for node in nodes[len(places) :]:
        made[node] = Expression(node.target, map_arg(node.args, made.__getitem__), node.kwargs)
    (call,) = (made[node] for node in nodes if isinstance(node.target, OpOverload))
    new = map_arg(output.args[0], made.__getitem__)
    pairs = zip(results, new if isinstance(new, tuple) else (new,), strict=True)
    return Proposal(call, steps, dict(pairs))


def finder_of(name: str, formulas: Sequence[Formula] | None = None) -> Finder:
    """Return a finder for `formulas`, which default to those in `FORMULAS` for this op."""
    chosen = [each for each in FORMULAS if each.op == name] if formulas is None else formulas

    def find(node: Node) -> Iterator[Proposal]:
        graph = _Graph()
        for formula in chosen if isinstance(value_of(node), torch.Tensor) else ():
            for match, results in _matches(formula, graph, node):
                args = [_argument(match.met[each]) for each in formula.pattern.operands.values()]
                if not all(is_plain(value_of(arg)) for arg in args if isinstance(arg, Node)):
                    continue
                if formula.when(*map(fake_of, args)):
                    steps, repeated = (
                        frozenset(each.origin for each in found if isinstance(each, _Lazy))
                        for found in (match.covered, match.repeated)
                    )
                    yield replace(_proposal(formula, args, steps, results), repeated=repeated)

    find.__name__ = name
    return find


qk_norm_rope, rope = finder_of("qk_norm_rope"), finder_of("rope")
rms_norm, swiglu = finder_of("rms_norm"), finder_of("swiglu")
