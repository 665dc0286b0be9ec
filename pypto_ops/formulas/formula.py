"""Defines `Formula`, and traces a formula's maths with torch.fx into a pattern of terms."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import fx

from pypto_ops.formulas import terms
from pypto_ops.formulas.terms import Named, Term

T = TypeVar("T")
Function = Callable[..., Any]
_FACTS = "shape", "dtype"


def either(*spellings: T) -> T:
    """Match any of several equivalent spellings. They must agree in dtype, but may round
    differently."""
    for each in spellings:
        if isinstance(each, fx.Proxy):
            proxy: Any = each.tracer.create_proxy("call_function", either, spellings, {})
            return proxy
    return spellings[0]


def spread(sizes: Sequence[int]) -> Sequence[int]:
    """`f(*spread(sizes))` stands for `f(*sizes)`, since a symbol cannot be unpacked."""
    return [sizes.starred()] if isinstance(sizes, fx.Proxy) else sizes


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_arg(self, a: object) -> Any:
        return a if isinstance(a, type) else super().create_arg(a)


def traced(function: Function, names: Sequence[str]) -> fx.Graph:
    """Return the operations that `function` applies to operands with these names."""
    graph = fx.Graph()
    tracer = _Tracer(graph)
    result = function(*(fx.Proxy(graph.placeholder(name), tracer) for name in names))
    graph.output(tracer.create_arg(result))
    return graph


def term_of_argument(arg: object, term_of_node: Callable[[fx.Node], Term]) -> Term:
    if isinstance(arg, fx.Node):
        return term_of_node(arg)
    if isinstance(arg, (tuple, list)):
        return Term("tuple", [term_of_argument(part, term_of_node) for part in arg])
    if isinstance(arg, slice):
        bounds = arg.start, arg.stop, arg.step
        return terms.span(*(term_of_argument(bound, term_of_node) for bound in bounds))
    return terms.known(arg)


def term_of_call(node: fx.Node, term_of_node: Callable[[fx.Node], Term]) -> Term:
    args = [term_of_argument(arg, term_of_node) for arg in node.args]
    keywords = {name: term_of_argument(arg, term_of_node) for name, arg in node.kwargs.items()}
    if node.op == "call_method":
        return terms.method_call(str(node.target), args, keywords)
    if node.target is getattr:
        return terms.attribute(args[0], args[1].value)
    if node.target is either:
        return Term("either", args)
    assert callable(node.target)
    return terms.function_call(node.target, args, keywords)


class Pattern(NamedTuple):
    """A formula's maths as a graph of terms."""

    root: Term
    operands: dict[str, Term]
    # An intermediate value that the formula also returns, such as the sum in `add_rms_norm`.
    shared: Term | None


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found = {node}
    for each in reversed(node.graph.nodes):
        found.update(each.all_input_nodes if each in found else ())
    return found - {node}


def pattern_of(maths: Function, names: Sequence[str] | None = None) -> Pattern:
    names = list(inspect.signature(maths).parameters) if names is None else names
    *nodes, output = traced(maths, names).nodes
    result, shared = output.args[0], None
    if isinstance(result, tuple) and len(result) == 2 and result[1] in _ancestors(result[0]):
        result, shared = result
    made: dict[fx.Node, Term] = {}
    for node in nodes:
        term = (
            Named("operand") if node.op == "placeholder" else term_of_call(node, made.__getitem__)
        )
        # Dynamo's graphs hold sizes as constants. To compare them, a match must record each value
        # whose size or dtype the formula reads.
        is_measured = any(user.target is getattr and user.args[1] in _FACTS for user in node.users)
        made[node] = (
            Named(term.op, term.args, term.value) if node is shared or is_measured else term
        )
    operands = dict(zip(names, made.values(), strict=False))
    return Pattern(term_of_argument(result, made.__getitem__), operands, shared and made[shared])


@dataclass(frozen=True, eq=False)
class Formula:
    """Code that computes `maths` may call `use` instead, if `when` accepts the operands.

    All three functions have the same parameters. `op` is the name by which users select it.
    """

    op: str
    maths: Function
    use: Function
    when: Function
    # The part of `when` that depends only on a module's own attributes, such as `eps`. Its
    # parameters are named like the operands. The report uses it to tell that every call will fall
    # back.
    settings: Function | None = None
    # The parameters' names, if `maths` takes `*operands`.
    names: tuple[str, ...] | None = None
    # Whether `maths` launches fewer kernels than the stock code for which the op's NPU default was
    # modelled. The op then saves less, so the policy treats it separately.
    is_short: bool = False

    @property
    def is_users(self) -> bool:
        """Whether it is the reference of an op from `define_op`."""
        return "::" in self.op

    @cached_property
    def pattern(self) -> Pattern:
        return pattern_of(self.maths, self.names)
