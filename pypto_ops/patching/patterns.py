"""Turns a formula into a graph to look for and a function to call, and finds such a graph."""

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pypto_ops.patching import formulas, source
from pypto_ops.patching.graph import Reader, Term

_SHORTHANDS = {head.partition("(")[0]: (head, text) for head, text in formulas.SPELLINGS.items()}

# The value that each node of a pattern has met, and the values that the pattern has covered.
Binding = tuple[dict[Term, Term], tuple[Term, ...]]


class Options(NamedTuple):
    """What code is rewritten for."""

    ops: tuple[str, ...]
    # Whether the ops that are opt-in off the CPU were asked for.
    any_device: bool = False
    # Whether the code is known not to depend on the strides of attention's result.
    any_layout: bool = False


def _expand(text: str, names: dict[str, ast.expr], every_spelling: bool) -> Any:
    def edit(node: Any) -> Any:
        match node:
            case ast.Name(name):
                return names.get(name, node)
            case ast.NamedExpr(_, value):
                return value
            case ast.BoolOp(_, values):
                either = ast.Call(ast.Name("__either__"), values, [])
                return either if every_spelling else values[0]
            case ast.Call(ast.Name(name), args) if name in _SHORTHANDS:
                head, body = _SHORTHANDS[name]
                parameters = map(ast.unparse, source.expression(head).args)
                return _expand(body, dict(zip(parameters, args, strict=True)), every_spelling)
        return node

    return source.edited(source.expression(text), edit)


@functools.cache
def pattern(formula: formulas.Formula) -> tuple[Term, dict[str, Term]]:
    """Return the graph of a formula, and its operands by name."""
    reader: Any = Reader(vars(formulas), {})
    reader.read = functools.cache(reader.read)  # A shorthand's uses of an argument share a node.
    graph = reader.read(_expand(formula.maths, {}, every_spelling=True))
    for operand in reader.variables.values():
        operand.op = "operand"
    return graph, reader.variables


@functools.cache
def function(formula: formulas.Formula, options: Options) -> Callable[..., Any]:
    """Return what computes a formula from its operands: the op, or else plain PyTorch."""
    maths = ast.unparse(_expand(formula.maths, {}, every_spelling=False))
    code = f"lambda {', '.join(pattern(formula)[1])}: {formula.use} if {formula.when} else {maths}"
    return eval(f"lambda any_device: {code}", vars(formulas))(options.any_device)


def matches(wanted: Term, value: Term, found: Binding) -> Iterator[Binding]:
    """Yield each way to extend `found` so that `value` is what `wanted` describes."""
    met, covered = found
    a, b = wanted.fact, value.fact
    is_same = a is b or ({type(a), type(b)} <= {int, float, str} and a == b)
    if value is wanted:
        yield found
    elif wanted in met and wanted.op == "operand":
        yield from matches(met[wanted], value, found)
    elif wanted.op == "operand":
        yield met | {wanted: value}, covered
    elif wanted.op == "either":
        for spelling in wanted.args:
            yield from matches(spelling, value, found)
    elif value.op == "through":
        yield from matches(wanted, value.args[0], (met, (*covered, value)))
    elif wanted.op == value.op != "unknown" and is_same and len(wanted.args) == len(value.args):
        for args in (value.args, value.args[::-1])[: 1 + (value.op in ("add", "mul"))]:
            ways = [(met, (*covered, value))]
            for part, arg in zip(wanted.args, args, strict=True):
                ways = [longer for way in ways for longer in matches(part, arg, way)]
            yield from ways
