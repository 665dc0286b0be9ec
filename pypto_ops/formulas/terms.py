"""A graph of operations in canonical form, and the matching of a pattern against it.

`a + b`, `a.add(b)` and `torch.add(a, other=b)` give the same term, whether they come from a
function's source, from a Dynamo graph or from a formula.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from pypto_ops.patching.guards import Fact


class Term:
    """The result of an operation of torch or Python, or else of one of these `op`s.

    | op        | meaning                                                    |
    |-----------|------------------------------------------------------------|
    | known     | the object `value`                                         |
    | attribute | the attribute named `value` of `args[0]`                   |
    | keyword   | `args[0]`, passed under the name `value`                   |
    | through   | a call that was read, and returns `args[0]`                |
    | either    | any one of `args`                                          |
    | operand   | in a pattern, any value, but the same wherever it appears  |
    | unknown   | a value that equals no other                               |
    """

    args: tuple[Term, ...]
    # These two are set for a term that was read from source: an expression that gives its value in
    # the function being read, and the facts that the reader assumed.
    path: str | None = None
    needs: tuple[Fact, ...] = ()
    # The term of the callee that returned this value, or its node in a Dynamo graph.
    origin: Any = None

    def __init__(self, op: str, args: Sequence[Term] = (), value: Any = None) -> None:
        self.op, self.args, self.value = op, tuple(args), value


def known(value: object) -> Term:
    return Term("known", (), value)


def _term(part: object) -> Term:
    if isinstance(part, tuple):
        return Term("tuple", tuple(map(_term, part)))
    return part if isinstance(part, Term) else known(part)


def attribute(owner: Term, name: str) -> Term:
    if name == "mT":
        return operation("transpose", [owner, known(-2), known(-1)])
    return Term("attribute", (owner,), name)


def span(start: Term, stop: Term, step: Term) -> Term:
    """Return a slice, with its default start and step in canonical form."""
    start = known(0) if start.op == "known" and start.value is None else start
    return Term("slice", (start, stop, known(None) if is_number(step, 1) else step))


def is_number(term: Term, *values: float) -> bool:
    """Tell whether `term` is a known number, and one of `values` if any are given."""
    is_any = term.op == "known" and type(term.value) in (int, float)
    return is_any and (not values or term.value in values)


def _single(axes: object) -> object:
    return (
        axes.args[0]
        if isinstance(axes, Term) and (axes.op, len(axes.args)) == ("tuple", 1)
        else axes
    )


def _size(input: Term, dim: Term | None = None) -> tuple[object, ...]:
    return ("subscript", attribute(input, "shape"), dim) if dim else ("shape", input)


def _reshape(input: Term, *sizes: Term) -> tuple[object, ...]:
    return "reshape", input, sizes[0] if len(sizes) == 1 and sizes[0].op == "tuple" else sizes


def _transpose(input: Term, dim0: Term, dim1: Term) -> tuple[object, ...]:
    is_reversed = is_number(dim0) and is_number(dim1) and dim0.value > dim1.value
    return ("transpose", input, dim1, dim0) if is_reversed else ("transpose", input, dim0, dim1)


def _binary(name: str) -> Callable[..., tuple[object, ...]]:
    return lambda input, other: (name, input, other)


def _reduction(name: str) -> Callable[..., tuple[object, ...]]:
    return lambda input, dim=None, keepdim=False: (name, input, _single(dim), keepdim)


# For each operation with several spellings, its canonical name and argument order.
_FORMS: dict[str, Callable[..., tuple[object, ...]]] = {
    **{name: _binary(name) for name in ("add", "sub", "mul", "div", "matmul")},
    **{name: _reduction(name) for name in ("mean", "sum", "amax", "amin")},
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("cat", "concat"), lambda tensors, dim=0: ("cat", tensors, dim)),
    **dict.fromkeys(("to", "type"), lambda input, dtype: ("to", input, dtype)),
    "type_as": lambda input, other: ("to", input, attribute(other, "dtype")),
    "float": lambda input: ("to", input, torch.float32),
    "truediv": _binary("div"),
    "getitem": _binary("subscript"),
    "pow": lambda input, exponent: ("pow", input, exponent),
    "square": lambda input: ("pow", input, 2),
    "size": _size,
    "transpose": _transpose,
    "stack": lambda tensors, dim=0: ("stack", tensors, dim),
    "unsqueeze": lambda input, dim: ("unsqueeze", input, dim),
    "chunk": lambda input, chunks, dim=0: ("chunk", input, chunks, dim),
    "split": lambda input, split_size, dim=0: ("split", input, split_size, dim),
    "flatten": lambda input, start_dim=0, end_dim=-1: ("flatten", input, start_dim, end_dim),
    "clamp": lambda input, min=None, max=None: ("clamp", input, min, max),
    "softmax": lambda input, dim, _stacklevel=3, dtype=None: ("softmax", input, dim, dtype),
    "silu": lambda input, inplace=False: ("silu", input, inplace),
    "gelu": lambda input, approximate="none": ("gelu", input, approximate),
    "linear": lambda input, weight, bias=None: ("linear", input, weight, bias),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        ("rms_norm", input, normalized_shape, weight, eps)
    ),
}
# These functions of `torch.nn.functional` mean what torch's function or method of that name does.
_ALIKE = {"sigmoid", "tanh", "softmax", "silu", "rms_norm"}


def operation(name: str, args: Sequence[Term], keywords: Mapping[str, Term] | None = None) -> Term:
    """Return the term for an operator, a tensor's method or a function of torch, by its name."""
    keywords = keywords or {}
    if name in _FORMS:
        with contextlib.suppress(TypeError):
            op, *parts = _FORMS[name](*args, **keywords)
            ordered = tuple(map(_term, parts))
            return attribute(ordered[0], "shape") if op == "shape" else Term(str(op), ordered)
    named = (Term("keyword", (keywords[key],), key) for key in sorted(keywords))
    return Term(name, (*args, *named))


def method_call(name: str, args: Sequence[Term], keywords: Mapping[str, Term]) -> Term:
    if name == "where" and len(args) == 3:  # The function takes the condition first.
        args = args[1], args[0], args[2]
    return operation(name, args, keywords)


def function_call(
    function: Callable[..., object], args: Sequence[Term], keywords: Mapping[str, Term]
) -> Term:
    """Return the term for a call of a function of torch or of `operator`."""
    name = function.__name__
    if inspect.isfunction(function):
        bound = inspect.signature(function).bind(*args, **keywords)
        bound.apply_defaults()
        args = list(map(_term, bound.args))
        keywords = {key: _term(value) for key, value in bound.kwargs.items()}
        if function.__module__ == "torch.nn.functional" and name not in _ALIKE:
            name = f"F.{name}"
    return operation(name, args, keywords)


class Match(NamedTuple):
    """The state of a match in progress."""

    # The value that each named term of the pattern has matched.
    met: Mapping[Term, Term]
    # The values that the pattern computes, and so replaces.
    covered: tuple[Term, ...] = ()
    # Sizes and dtypes that the pattern computes, each with the constant that it has matched.
    computed: tuple[tuple[Term, Term], ...] = ()
    # Arithmetic that the matched code evaluates twice. Both results are equal only if no tensor is
    # modified in between.
    repeated: tuple[Term, ...] = ()


class Named(Term):
    """A pattern term whose match is recorded: an operand, or a value that is needed again."""


# In-place writes to a tensor do not change the results of these operations.
_TIMELESS = ("attribute", "subscript", "slice", "tuple", "floordiv")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "to")
_SIZES = ("attribute", "subscript", "floordiv", "neg", "sub")


def _repeats(a: Term, b: Term) -> list[tuple[Term, Term]] | None:
    """Return the arithmetic that `a` and `b` both evaluate, or None if they are not the same
    expression."""
    if a is b:
        return []
    if (a.op, a.path, len(a.args)) != (b.op, b.path, len(b.args)):
        return None
    if a.op not in ("known", *_TIMELESS, *_ARITHMETIC) or not _has_same_value(a, b):
        return None
    found = [(a, b)] if a.op in _ARITHMETIC else []
    for parts in map(_repeats, a.args, b.args):
        if parts is None:
            return None
        found += parts
    return found


def is_same(a: Term, b: Term) -> bool:
    """Tell whether two terms of one program are certain to have the same value."""
    return _repeats(a, b) == []


def _has_same_value(a: Term, b: Term) -> bool:
    x, y = a.value, b.value
    return x is y or ({type(x), type(y)} <= {int, float, str} and x == y)


@functools.lru_cache(maxsize=1024)
def _outermost_ops(wanted: Term) -> set[str]:
    return set().union(*map(_outermost_ops, wanted.args)) if wanted.op == "either" else {wanted.op}


def may_match(wanted: Term, value: Term) -> bool:
    """A quick filter. It is true for every value that `matches` would accept."""
    ops = _outermost_ops(wanted)
    return value.op in ops or value.op in ("through", "either", "known") or "operand" in ops


def matches(wanted: Term, value: Term, found: Match) -> Iterator[Match]:
    """Yield each way to extend `found` so that `value` is what `wanted` describes."""
    if not isinstance(wanted, Named):
        yield from _matches_form(wanted, value, found)
    elif wanted not in found.met:
        found = found._replace(met={**found.met, wanted: value})
        yield from [found] if wanted.op == "operand" else _matches_form(wanted, value, found)
    elif (pairs := _repeats(found.met[wanted], value)) is not None:
        covered, repeated = (*found.covered, *(b for _, b in pairs)), (a for a, _ in pairs)
        yield found._replace(covered=covered, repeated=(*found.repeated, *repeated))


def _matches_form(wanted: Term, value: Term, found: Match) -> Iterator[Match]:
    if wanted.op == "either":
        for spelling in wanted.args:
            yield from matches(spelling, value, found)
    elif value.op in ("through", "either"):
        for inner in value.args:
            yield from _matches_form(wanted, inner, found._replace(covered=(*found.covered, value)))
    elif value.op == "known" and wanted.op in _SIZES:
        computed = (*found.computed, (wanted, value))
        yield found._replace(covered=(*found.covered, value), computed=computed)
    elif wanted.op == value.op != "unknown" and _has_same_value(wanted, value):
        if len(wanted.args) != len(value.args):
            return
        commutes = value.op in ("add", "mul") and len(value.args) == 2
        for args in (value.args, value.args[::-1])[: 1 + commutes]:
            ways = [found._replace(covered=(*found.covered, value))]
            for part, arg in zip(wanted.args, args, strict=True):
                ways = [longer for way in ways for longer in matches(part, arg, way)]
            yield from ways
