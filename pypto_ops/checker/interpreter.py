"""An abstract interpreter for Python. It walks each loop body once, and both sides of a branch."""

import ast
import builtins
import contextlib
import math
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pypto_ops.checker.findings import Findings, Rule
from pypto_ops.checker.graph import Trace
from pypto_ops.checker.signature import TENSOR_TYPES, check_parameters, check_parsed_form
from pypto_ops.checker.source import Place, Source, is_read_after, names_in, own_nodes, parameters
from pypto_ops.checker.values import (
    UNKNOWN,
    Arguments,
    Closure,
    Constant,
    Counter,
    Imported,
    Items,
    Kind,
    Loop,
    Scope,
    Slice,
    Symbolic,
    Tensor,
    Value,
    combine,
    either,
    flatten,
    graph_tensors,
    is_builtin,
    lose_track,
)

_DECORATORS = {
    "pypto.jit": Kind.ENTRY,
    "pypto.frontend.jit": Kind.ENTRY,
    "pypto.frontend.parser.jit": Kind.ENTRY,
    "pypto.frontend.function": Kind.INLINED,
    "pypto.frontend.parser.function": Kind.INLINED,
}
# Modules that the rules know by name, and whose source is therefore never followed.
_LIBRARY = re.compile(r"pypto\b|pypto_ops\b(?!\.kernels\.)")
_SPECIAL_FLOATS = {
    f"{module}.{name}": getattr(math, name)
    for module in ("math", "torch", "numpy")
    for name in ("inf", "nan")
}
_COMPARISONS: dict[type, Callable[[object, object], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
# Without a limit, nested helpers that each call the next twice would take exponential time.
_MAX_CALLS_OF_A_HELPER = 64


class Interpreter:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.callees: dict[ast.Call, Value] = {}
        self.traced: set[ast.FunctionDef] = set()  # functions that run while an entry is traced
        self._trace = Trace(findings)
        self._in_entry = False
        self._modules: dict[Path, Scope] = {}
        self._defined: list[Closure] = []
        self._stack: list[ast.FunctionDef] = []
        self._calls: dict[ast.FunctionDef, int] = {}

    def run(self, path: Path) -> Source:
        """Walks the file's top level, then each function in it with unknown arguments."""
        source = self._load(path).source
        walked: set[ast.FunctionDef] = set()
        while self._defined:
            # Entries go last, since host code may be what applies `jit` to a function.
            function = min(self._defined, key=lambda f: f.kind is Kind.ENTRY)
            self._defined.remove(function)
            if function.closure.source is not source:
                continue
            self._trace, self._calls = Trace(self.findings), {}
            if function.kind is not Kind.PLAIN:
                check_parsed_form(function, self.findings)
            if function.kind is Kind.ENTRY:
                self._trace_entry(function)
            elif function.node not in walked:
                self._call_function(function, Arguments([], {}, complete=False))
            walked.add(function.node)
        return source

    def _trace_entry(self, entry: Closure) -> None:
        source = entry.closure.source
        annotations = {
            parameter.arg: self._evaluate(parameter.annotation, entry.closure)
            for parameter in entry.node.args.args
            if parameter.annotation
        }
        check_parameters(entry, annotations, self.findings)
        arguments = Arguments([], {}, complete=False)
        for parameter in entry.node.args.args:
            annotation = annotations.get(parameter.arg)
            if isinstance(annotation, Tensor):
                tensor = self._trace.add_parameter(annotation, Place(source, parameter))
                arguments.keywords[parameter.arg] = tensor
            elif not is_builtin(annotation):
                self._trace.may_have_more_tensors = True
        self._in_entry = True
        self._call_function(entry, arguments)
        self._in_entry = False
        self._trace.finish(Place(source, entry.node))

    # Modules

    def _load(self, path: Path) -> Scope:
        key = path.resolve()
        if key not in self._modules:
            scope = self._modules[key] = Scope(Source(path))
            self._run_block(scope.source.tree.body, scope)
        return self._modules[key]

    def _import(self, name: str, scope: Scope, level: int = 0) -> Value:
        path = scope.source.neighbour(name, level)
        if path and not _LIBRARY.match(name):
            return self._load(path)
        return Imported("." * level + name)

    def _import_from(self, statement: ast.ImportFrom, scope: Scope) -> None:
        module = self._import(statement.module or "", scope, statement.level)
        for alias in statement.names:
            if isinstance(module, Scope) and alias.name == "*":
                scope.variables.update(module.variables)
                continue
            full_name = ".".join(filter(None, [statement.module, alias.name]))
            if alias.name == "*":
                value = module if module == Imported("pypto") else scope.variables.get("*", UNKNOWN)
            elif scope.source.neighbour(full_name, statement.level):
                value = self._import(full_name, scope, statement.level)
            else:
                value = _attribute(module, alias.name)
            scope.variables[alias.asname or alias.name] = value

    # Statements

    def _run_block(self, block: list[ast.stmt], scope: Scope) -> bool:
        """Returns whether control reaches the end of the block."""
        return all(self._run(statement, scope) for statement in block)

    def _run(self, statement: ast.stmt, scope: Scope) -> bool:
        match statement:
            case ast.Import(aliases):
                for alias in aliases:
                    name = alias.name if alias.asname else alias.name.split(".")[0]
                    scope.variables[alias.asname or name] = self._import(name, scope)
            case ast.ImportFrom():
                self._import_from(statement, scope)
            case ast.FunctionDef():
                self._define(statement, scope)
            case ast.ClassDef(name=name, body=body):
                self._run_block(body, Scope(scope.source, scope))
                scope.variables[name] = UNKNOWN
            case ast.Assign(targets, expression):
                value = self._evaluate(expression, scope)
                for target in targets:
                    self._assign(target, value, scope, statement)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self._assign(target, self._evaluate(expression, scope), scope, statement)
            case ast.AugAssign(target, op, expression):
                operation = ast.copy_location(ast.BinOp(target, op, expression), statement)
                self._assign(target, self._evaluate(operation, scope), scope, statement)
            case ast.Return(expression):
                scope.results.append(self._evaluate(expression, scope))
                return False
            case ast.Raise() | ast.Break() | ast.Continue():
                return False
            case ast.If():
                return self._run_if(statement, scope)
            case ast.For(target, iterable, body, orelse):
                with self._iterate(target, iterable, scope, names_in(statement, ast.Store)):
                    self._run_block(body, scope)
                self._run_block(orelse, scope)
            case ast.While(test, body):
                self._forget(names_in(statement, ast.Store), scope)
                self._run_alternatives([[ast.Expr(test), *body], []], scope)
            case ast.With(items, body):
                for item in items:
                    self._evaluate(item.context_expr, scope)
                    if item.optional_vars:
                        self._assign(item.optional_vars, UNKNOWN, scope)
                return self._run_block(body, scope)
            case ast.Try(body, _, orelse, finalbody):
                self._run_block([*body, *orelse], scope)
                self._run_block(finalbody, scope)
            case ast.Match(cases=cases):
                self._run_alternatives([[], *(case.body for case in cases)], scope)
            case ast.Expr(expression):
                self._evaluate(expression, scope)
        return True

    def _define(self, node: ast.FunctionDef, scope: Scope) -> None:
        function = Closure(node, scope)
        self._defined.append(function)
        for expression in node.decorator_list:
            # Any other decorator, such as a cache, is assumed not to change what the function does.
            self._call(self._evaluate(expression, scope), Arguments([function], {}), node, scope)
        scope.variables[node.name] = function

    def _assign(
        self, target: ast.expr, value: Value, scope: Scope, statement: ast.stmt | None = None
    ) -> None:
        match target:
            case ast.Name(name):
                if statement:
                    self._note_rebinding(name, value, scope, statement)
                scope.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                items = value.items if isinstance(value, Items) and value.complete else []
                if len(items) != len(targets):
                    lose_track(items)
                    items = [UNKNOWN] * len(targets)
                for each_target, item in zip(targets, items, strict=True):
                    self._assign(each_target, item, scope, statement)
            case ast.Starred(inner):
                lose_track([value])
                self._assign(inner, UNKNOWN, scope)
            case ast.Subscript(container, index):
                owner = self._evaluate(container, scope)
                keys = self._keys(index, scope)
                self._trace.set_item(owner, keys, value, Place(scope.source, target))
                _forget_items(owner)
            case ast.Attribute():
                lose_track([value])

    def _note_rebinding(self, name: str, value: Value, scope: Scope, statement: ast.stmt) -> None:
        old, function = scope.variables.get(name), scope.function
        if not (function and isinstance(old, Tensor) and old in self._trace.parameters):
            return
        if value is old or name not in (p.arg for p in parameters(function.node)):
            return
        is_used = is_read_after(name, statement, function.node)
        # A helper may replace an argument that this one call does not need.
        if function.kind is Kind.ENTRY or not is_used:
            self._trace.rebind(old, name, Place(scope.source, statement), result_is_used=is_used)

    def _run_if(self, statement: ast.If, scope: Scope) -> bool:
        parsed = scope.function is not None and scope.function.kind is not Kind.PLAIN
        taken = self._decide(statement.test, scope, symbolic_allowed=parsed)
        if taken is None:
            return self._run_alternatives([statement.body, statement.orelse], scope)
        return self._run_block(statement.body if taken else statement.orelse, scope)

    def _decide(self, test: ast.expr, scope: Scope, *, symbolic_allowed: bool) -> bool | None:
        """The truth of `test`, or None if that is not known."""
        if any(word in ast.unparse(test) for word in ("isinstance(", "is_concrete(", "type(")):
            # The code dispatches on a value's type, so do not assume that type in either branch.
            self._forget(names_in(test), scope)
        value = self._evaluate(test, scope)
        if isinstance(value, Symbolic) and not symbolic_allowed:
            problem = "Python cannot branch on a value that is known only at run time"
            self.findings.add(Place(scope.source, test), Rule.RUNTIME_CONDITION, problem)
        # A global may be changed from outside, so both of its settings are checked.
        is_local = scope.function and names_in(test) <= scope.variables.keys()
        return bool(value.value) if isinstance(value, Constant) and is_local else None

    def _run_alternatives(self, blocks: list[list[ast.stmt]], scope: Scope) -> bool:
        before, outcomes = scope.variables, []
        for block in blocks:
            scope.variables = dict(before)
            with self._trace.branch():
                if self._run_block(block, scope):
                    outcomes.append(scope.variables)
        names = {name for outcome in outcomes for name in outcome}
        scope.variables = {n: either([o[n] for o in outcomes if n in o]) for n in names} or before
        return bool(outcomes)

    @contextlib.contextmanager
    def _iterate(
        self, target: ast.expr, iterable: ast.expr, scope: Scope, assigned: set[str]
    ) -> Iterator[None]:
        iterator = self._evaluate(iterable, scope)
        if isinstance(iterator, Loop):
            self._assign(target, iterator.item, scope)
            with self._trace.inside(iterator):
                yield
            return
        # This is a Python loop, and a later iteration sees what an earlier one assigned.
        self._forget({n for n in assigned if isinstance(scope.variables.get(n), Constant)}, scope)
        lose_track([iterator])
        self._assign(target, UNKNOWN, scope)
        if isinstance(target, ast.Name) and iterator == Imported("builtins.range"):
            scope.variables[target.id] = Counter()
        yield

    def _forget(self, names: set[str], scope: Scope) -> None:
        for name in names & scope.variables.keys():
            lose_track([scope.variables[name]])
            scope.variables[name] = UNKNOWN

    # Expressions

    def _evaluate(self, node: ast.expr | None, scope: Scope) -> Value:
        match node:
            case None:
                return Constant(None)
            case ast.Constant(value):
                return Constant(value)
            case ast.Name(name):
                return _look_up(name, scope)
            case ast.Attribute(owner, name):
                return _attribute(self._evaluate(owner, scope), name)
            case ast.Tuple(elements) | ast.List(elements):
                return self._evaluate_items(elements, scope)
            case ast.Subscript():
                return self._subscript(node, scope)
            case ast.Call():
                return self._evaluate_call(node, scope)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                operands = [self._evaluate(left, scope), self._evaluate(right, scope)]
                return self._operate(op, operands, Place(scope.source, node))
            case ast.UnaryOp(op, operand):
                return self._operate(
                    op, [self._evaluate(operand, scope)], Place(scope.source, node)
                )
            case ast.IfExp(test, body, orelse):
                taken = self._decide(test, scope, symbolic_allowed=False)
                sides = [body, orelse] if taken is None else [body if taken else orelse]
                with self._trace.branch():
                    return either([self._evaluate(side, scope) for side in sides])
            case ast.NamedExpr(target, expression):
                result = scope.variables[target.id] = self._evaluate(expression, scope)
                return result
            case ast.Yield(expression):
                self._yield(self._evaluate(expression, scope), Place(scope.source, node), scope)
                return UNKNOWN
            case ast.YieldFrom(expression):
                scope.results.append(self._evaluate(expression, scope))
                return UNKNOWN
        self._evaluate_parts(node, scope)
        return UNKNOWN

    def _evaluate_parts(self, node: ast.expr, scope: Scope) -> None:
        """For lambdas, comprehensions, dicts and the like, whose results are not modelled."""
        inner = Scope(scope.source, scope)
        own_names = names_in(node, ast.Store)
        if isinstance(node, ast.Lambda):
            own_names |= {parameter.arg for parameter in parameters(node)}
        inner.variables = dict.fromkeys(own_names, UNKNOWN)
        lose_track(scope.find(name) for name in names_in(node) - own_names)
        for child in ast.iter_child_nodes(node):
            part = child.iter if isinstance(child, ast.comprehension) else child
            if isinstance(part, ast.expr):
                self._evaluate(part, inner)

    def _evaluate_items(self, elements: list[ast.expr], scope: Scope) -> Items:
        result = Items([])
        for element in elements:
            if isinstance(element, ast.Starred):
                result = _concatenate(result, self._evaluate(element.value, scope))
            else:
                result = _concatenate(result, Items([self._evaluate(element, scope)]))
        return result

    def _keys(self, index: ast.expr, scope: Scope) -> list[Value]:
        if isinstance(index, ast.Tuple):
            return [key for element in index.elts for key in self._keys(element, scope)]
        if isinstance(index, ast.Slice):
            bounds = [self._evaluate(b, scope) for b in (index.lower, index.upper, index.step) if b]
            lose_track(bounds)
            return [Slice(whole=not bounds)]
        return [self._evaluate(index, scope)]

    def _subscript(self, node: ast.Subscript, scope: Scope) -> Value:
        owner, keys = self._evaluate(node.value, scope), self._keys(node.slice, scope)
        match owner, keys:
            case Tensor() as tensor, _:
                return self._trace.get_item(tensor, keys, Place(scope.source, node))
            case Items(items, complete), [Constant(int(index))] if (
                -len(items) * complete <= index < len(items)
            ):
                return items[index]
            case _, [shape, *rest] if owner in TENSOR_TYPES:
                template = self._trace.declare(shape, rest[0] if rest else None)
                template.is_template = True
                return template
        lose_track([owner])
        return UNKNOWN

    def _operate(self, op: ast.AST, operands: list[Value], place: Place) -> Value:
        match op, operands:
            case ast.USub(), [Constant(int(number) | float(number))]:
                return Constant(-number)
            case ast.Not(), [Constant(value)]:
                return Constant(not value)
            case _, [Constant(left), Constant(right)] if type(op) in _COMPARISONS:
                return Constant(_COMPARISONS[type(op)](left, right))
            case ast.Is() | ast.IsNot() | ast.In() | ast.NotIn(), _:
                return UNKNOWN
            case ast.Add(), [Items() as left, right]:
                return _concatenate(left, right)
        if any(isinstance(operand, Items) for operand in operands):
            lose_track(operands)
            return UNKNOWN
        if not graph_tensors(operands):
            # An unknown operand may be a tensor, and then so is the result.
            is_tensor = UNKNOWN in operands and isinstance(op, ast.cmpop)
            return UNKNOWN if is_tensor else combine(operands, may_cancel=isinstance(op, ast.Sub))
        if isinstance(op, ast.Add | ast.Sub | ast.Mult | ast.Div):
            self._trace.check_finite(operands, place)
        return self._trace.compute(operands, place)

    def _yield(self, item: Value, place: Place, scope: Scope) -> None:
        """A generator that yields inside a pypto.loop puts its caller's body in that loop."""
        if self._trace.in_loop:
            scope.results.append(Loop(place, item))
        else:
            lose_track([item])

    # Calls

    def _evaluate_call(self, node: ast.Call, scope: Scope) -> Value:
        positional = self._evaluate_items(node.args, scope)
        arguments = Arguments(positional.items, {}, positional.complete)
        for keyword in node.keywords:
            value = self._evaluate(keyword.value, scope)
            if keyword.arg:
                arguments.keywords[keyword.arg] = value
            else:
                arguments.complete = False
        if isinstance(node.func, ast.Attribute):
            owner, name = self._evaluate(node.func.value, scope), node.func.attr
            if isinstance(owner, Tensor):
                return self._trace.call_method(owner, name, arguments, Place(scope.source, node))
            if name in ("min", "max") and not isinstance(owner, Imported | Scope):
                return combine([owner, *arguments.all()])
            _forget_items(owner)
            callee = _attribute(owner, name)
        else:
            callee = self._evaluate(node.func, scope)
        if self.callees.get(node, UNKNOWN) is UNKNOWN:
            self.callees[node] = callee
        return self._call(callee, arguments, node, scope)

    def _call(
        self, callee: Value, arguments: Arguments, node: ast.expr | ast.stmt, scope: Scope
    ) -> Value:
        place = Place(scope.source, node)
        match callee, arguments.positional:
            case Closure(kind=Kind.PLAIN | Kind.INLINED) as function, _:
                return self._call_function(function, arguments)
            case Imported(name), [Closure() as function] if name in _DECORATORS:
                function.kind = _DECORATORS[name]
                if function not in self._defined:
                    self._defined.append(function)
                return function
            case Imported(name), [] if name in _DECORATORS:
                return callee
            case Imported(name), [_] if name in _DECORATORS:
                return UNKNOWN
            case Imported("functools.partial"), [Imported(name) as jit] if name in _DECORATORS:
                return jit
            case Imported(name), _ if name.startswith("pypto."):
                return self._trace.call(name.removeprefix("pypto."), arguments, place)
            case Imported("builtins.float"), [Constant("inf" | "+inf" | "-inf" | "nan" as text)]:
                return Constant(float(text))
            case Imported("builtins.list" | "builtins.tuple"), [Items(items, complete)]:
                return Items(list(items), complete)
            case Imported("builtins.range"), bounds:
                if any(isinstance(bound, Symbolic) for bound in bounds):
                    problem = "range() is given a count that is known only at run time"
                    self.findings.add(place, Rule.DYNAMIC_LOOP, problem)
                    self._trace.has_unseen_code = True
                return callee
        return self._call_unseen(callee, arguments)

    def _call_unseen(self, callee: Value, arguments: Arguments) -> Value:
        lose_track(arguments.all())
        only_constants = all(isinstance(a, Constant) for a in flatten(arguments.all()))
        if not (is_builtin(callee) or only_constants):
            self._trace.has_unseen_code = True
        return UNKNOWN

    def _call_function(self, function: Closure, arguments: Arguments) -> Value:
        node = function.node
        self._calls[node] = self._calls.get(node, 0) + 1
        if node in self._stack or self._calls[node] > _MAX_CALLS_OF_A_HELPER:
            return self._call_unseen(function, arguments)
        if self._in_entry:
            self.traced.add(node)
        scope = Scope(function.closure.source, function.closure, function)
        scope.variables = self._bind(function, arguments)
        self._stack.append(node)
        self._run_block(node.body, scope)
        self._stack.pop()
        if any(isinstance(n, ast.Global | ast.Nonlocal) for n in own_nodes(node)):
            lose_track(scope.variables.values())
            self._forget(names_in(node, ast.Store), function.closure)
        return either(scope.results)

    def _bind(self, function: Closure, arguments: Arguments) -> dict[str, Value]:
        args = function.node.args
        variables = {parameter.arg: UNKNOWN for parameter in parameters(function.node)}
        names = [parameter.arg for parameter in (*args.posonlyargs, *args.args)]
        if arguments.complete:
            for name, default in zip(reversed(names), reversed(args.defaults), strict=False):
                variables[name] = self._evaluate(default, function.closure)
        variables.update(zip(names, arguments.positional, strict=False))
        if args.vararg:
            variables[args.vararg.arg] = Items(
                arguments.positional[len(names) :], arguments.complete
            )
        for name, value in arguments.keywords.items():
            if name in variables:
                variables[name] = value
            else:
                lose_track([value])
        return variables


def _look_up(name: str, scope: Scope) -> Value:
    value = scope.find(name)
    if value is not None:
        return value
    if hasattr(builtins, name):
        return Imported(f"builtins.{name}")
    return _attribute(scope.find("*") or UNKNOWN, name)


def _attribute(owner: Value, name: str) -> Value:
    match owner:
        case Imported(module) if f"{module}.{name}" in _SPECIAL_FLOATS:
            return Constant(_SPECIAL_FLOATS[f"{module}.{name}"])
        case Imported(module):
            return Imported(f"{module}.{name}")
        case Scope(variables=variables):
            return variables.get(name, UNKNOWN)
        case Tensor(shape=Items(sizes, complete)) if name == "shape":
            return Items(list(sizes), complete)
        case Tensor() if name in ("move", "assemble"):
            lose_track([owner])
    return UNKNOWN


def _concatenate(left: Items, right: Value) -> Items:
    if left.complete and isinstance(right, Items):
        return Items(left.items + right.items, right.complete)
    lose_track([right])
    return Items(list(left.items), complete=False)


def _forget_items(value: Value) -> None:
    """Forgets the items of a list that is being mutated."""
    if isinstance(value, Items):
        lose_track([value])
        value.items, value.complete = [], False
