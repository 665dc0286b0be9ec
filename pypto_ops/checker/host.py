"""Rules on a host wrapper: a function that launches a kernel on its tensor arguments."""

import ast
import re

from pypto_ops.checker.findings import Findings, Rule
from pypto_ops.checker.source import Place, Source, names_in, own_nodes, parameters
from pypto_ops.checker.values import Closure, Imported, Kind, Value

_GRAPH_CONSTRUCTORS = [Imported(f"pypto.{name}") for name in ("zeros", "ones", "full")]
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def check_host_function(
    source: Source, function: ast.FunctionDef, callees: dict[ast.Call, Value], findings: Findings
) -> None:
    calls = [node for node in own_nodes(function) if isinstance(node, ast.Call)]
    launches = [call for call in calls if _is_launch(callees.get(call))]
    if not launches:
        return
    for call in calls:
        if callees.get(call) in _GRAPH_CONSTRUCTORS:
            problem = (
                f"{ast.unparse(call.func)} is a graph operation, and has no meaning on the host"
            )
            findings.add(Place(source, call), Rule.HOST_ALLOCATION, problem)
    # A test, a benchmark, a model or a demo that makes its own inputs may launch many times.
    compares = any(re.search("assert|allclose", ast.unparse(call.func)) for call in calls)
    is_model = function.name == "forward" and "self" in (p.arg for p in parameters(function))
    if compares or is_model or function.name.startswith(("test", "bench")):
        return
    given = _names_from_parameters(function, callees)
    on_given = {c for c in launches if any(names_in(argument) & given for argument in c.args)}
    _LaunchCounter(source, on_given, findings).count(function.body, launched=False)


def _is_launch(callee: Value | None) -> bool:
    if isinstance(callee, Imported):
        return callee.name.startswith("pypto_ops.") and callee.name.endswith(".launch")
    return isinstance(callee, Closure) and callee.kind is Kind.ENTRY


def _names_from_parameters(function: ast.FunctionDef, callees: dict[ast.Call, Value]) -> set[str]:
    """The parameters, and the variables computed from them other than by a torch constructor."""
    given = {parameter.arg for parameter in parameters(function)}
    for node in own_nodes(function):
        if isinstance(node, ast.Assign) and not _constructs_tensor(node.value, callees):
            value = node.value
        elif isinstance(node, ast.For | ast.comprehension):
            value = node.iter
        else:
            continue
        if names_in(value) & given:
            given |= names_in(node if isinstance(node, ast.Assign) else node.target, ast.Store)
    return given


def _constructs_tensor(value: ast.expr, callees: dict[ast.Call, Value]) -> bool:
    prefixes = ("rand", "empty", "zeros", "ones", "full", "arange", "tensor")
    return any(
        isinstance(callee := callees.get(node), Imported)
        and callee.name.startswith(tuple(f"torch.{prefix}" for prefix in prefixes))
        for node in ast.walk(value)
        if isinstance(node, ast.Call)
    )


class _LaunchCounter:
    def __init__(self, source: Source, launches: set[ast.Call], findings: Findings) -> None:
        self._source, self._launches, self._findings = source, launches, findings

    def count(self, block: list[ast.stmt], *, launched: bool) -> bool:
        """Whether a launch may have happened on a path that reaches the end of `block`."""
        for statement in block:
            match statement:
                case ast.If(_, body, orelse):
                    launched = any([self.count(side, launched=launched) for side in (body, orelse)])
                case ast.Match(cases=cases):
                    launched |= any([self.count(case.body, launched=launched) for case in cases])
                case ast.With(body=body) | ast.Try(body=body):
                    launched = self.count(body, launched=launched)
                case ast.For(_, iterable, body) if ast.unparse(iterable) == "range(1)":
                    launched = self.count(body, launched=launched)
                case ast.For(body=body) | ast.While(body=body):
                    if self.count(body, launched=False):
                        self._report(statement, "a Python loop launches the kernel")
                case ast.FunctionDef() | ast.ClassDef():
                    pass
                case _:
                    launched = self._count_simple(statement, launched=launched)
            if isinstance(statement, ast.Return | ast.Raise | ast.Break):
                return False
        return launched

    def _count_simple(self, statement: ast.stmt, *, launched: bool) -> bool:
        if self._launches.isdisjoint(ast.walk(statement)):
            return launched
        for node in ast.walk(statement):
            if isinstance(node, _COMPREHENSIONS) and not self._launches.isdisjoint(ast.walk(node)):
                self._report(statement, "a comprehension launches the kernel")
        if launched:
            self._report(statement, "this is the wrapper's second launch")
        return True

    def _report(self, statement: ast.stmt, problem: str) -> None:
        self._findings.add(Place(self._source, statement), Rule.ONE_LAUNCH, problem)
