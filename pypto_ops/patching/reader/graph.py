"""Reads Python source as a graph of operations, without running it.

The graph does not depend on variable names, comments or the order of lines. Calls of small
functions and child modules are inlined, and each term records the facts that the reader assumed.
"""

import ast
import builtins
import copy
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType

from torch import Tensor, nn

from pypto_ops.formulas import terms
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.source import Unreadable

# Two more kinds of term. An "effect" is the result of code that may do anything. A "given" is an
# argument that is known not to be None.
EFFECT, GIVEN = "effect", "given"

OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul", ast.USub: "neg"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.Invert: "invert"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Is: "is_", ast.IsNot: "is_not", ast.Not: "not_"},
}
# The Tensor method behind each arithmetic operator. Comparisons are left out, because some releases
# of Dynamo cannot check the identity of their methods.
SPECIAL_METHODS = {
    name: f"__{name}__"
    for name in ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod", "matmul", "neg")
}
_HARMLESS = {
    "len",
    "int",
    "float",
    "bool",
    "min",
    "max",
    "range",
    "isinstance",
    "getattr",
    "hasattr",
}
_ACTIVE = ast.Call, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
_LITERALS = (int, float, str, bool, type(None))
_DEEPEST = 5


def _noted(term: Term, needs: Iterable[Fact], path: str | None = None) -> Term:
    term.needs, term.path = tuple(needs), path
    return term


def constant(value: object, needs: Iterable[Fact] = (), path: str | None = None) -> Term:
    has_literal = type(value) in _LITERALS and value == value and value not in (math.inf, -math.inf)
    return _noted(terms.known(value), needs, repr(value) if has_literal and not path else path)


def patched(module: nn.Module) -> Term:
    """Return the term for `self`, the module that is being patched."""
    return constant(module, (), "self")


def label_of(path: str) -> str:
    """Turn the path of a module into its name, as `named_modules` would give it."""
    return (
        path.replace(".__dict__['_modules']['", ".")
        .replace("']", "")
        .removeprefix("self")
        .lstrip(".")
    )


def _is_literal(term: Term) -> bool:
    return term.op == "known" and type(term.value) in _LITERALS


def _is_none(term: Term) -> Term | None:
    """Return whether a value is None, if that is known: of a tensor, a child or a setting."""
    if term.op in (GIVEN, "transpose"):
        return constant(False)
    value = term.value
    if term.op == "attribute" and term.path:
        value = vars(term.args[0].value).get(term.value, term)
    elif term.op != "known" or not term.path:
        return None
    if not (value is None or isinstance(value, (int, nn.Module))):
        return None
    breach = f"{term.path} {'is not' if value is None else 'is'} None"
    return constant(value is None, [Fact(breach, (), f"its {label_of(term.path)} was replaced")])


def _tensor_facts(name: str) -> list[Fact]:
    """The facts that a Tensor method is torch's. Users replace `float`, say, to stay in 16 bits."""
    if not source.is_torchs(getattr(Tensor, name)):
        return [guards.never(f"Tensor.{name} was replaced")]
    return [guards.member(Tensor, name)]


def _writes(name: str, term: Term, keywords: Mapping[str, Term], function: object = None) -> bool:
    """Tell whether a function or a method of torch writes to an argument."""
    if (name.endswith("_") and not name.endswith("__")) or "out" in keywords:
        return True
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return "inplace" in names and term.args[names.index("inplace")].value is not False


class Reader:
    """Reads the code of `function`, whose variables have the values in `variables`.

    Without a function, it can still follow the attributes and calls of terms that it is given.
    """

    def __init__(self, function: FunctionType | None, variables: Mapping[str, Term]) -> None:
        if function:
            self.function = function
        self.variables = dict(variables)
        self.own = source.own_names(function.__code__) if function else set()
        self.depth = 0
        # Every term that has been read, in this function and in those that it calls.
        self.seen: list[Term] = []

    def assign(self, line: ast.stmt) -> None:
        """Follow an assignment to a variable, or to a tuple of them."""
        whole, names = self.read(source.value_of(line)), source.targets(line)
        if not source.unpacks(line):
            parts = [whole]
        elif whole.op == "tuple" and len(whole.args) == len(names):
            parts = list(whole.args)
        else:
            parts = [Term("subscript", (whole, constant(index))) for index in range(len(names))]
        self.variables |= zip(names, parts, strict=True)

    def result(self, lines: list[ast.stmt]) -> Term | None:
        """Follow statements that have no side effects, and return the value that they return."""
        for line in lines:
            if isinstance(line, ast.Return) and line.value:
                return self.read(line.value)
            if source.targets(line):
                self.assign(line)
            elif not isinstance(line, ast.If):
                raise Unreadable(f"{self.function.__qualname__} may have side effects")
            elif (result := self._branch(line)) is not None:
                return result
        return None

    def _branch(self, line: ast.If) -> Term | None:
        test = self.read(line.test)
        if _is_literal(test):
            return self.result(line.body if test.value else line.orelse)
        before, after = self.variables, []
        for lines in (line.body, line.orelse):
            self.variables = dict(before)
            if self.result(lines) is not None:
                raise Unreadable(f"{self.function.__qualname__} returns from a branch")
            after.append(self.variables)
        for name in after[0].keys() | after[1].keys():
            yes, no = (each.get(name, Term("unknown")) for each in after)
            self.variables[name] = yes if yes is no else _choice(test, yes, no)
        return None

    def read(self, node: ast.AST) -> Term:
        """Return the value of an expression."""
        self.seen.append(term := self._read(node))
        return term

    def _read(self, node: ast.AST) -> Term:
        match node:
            case ast.Constant(value):
                return constant(value)
            case ast.Name(name):
                return self.name(name)
            case ast.Attribute(owner, name):
                return self.attribute(self.read(owner), name)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in OPERATORS
            ):
                return self._operator(OPERATORS[type(op)], self.read(left), self.read(right))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return self._operator(OPERATORS[type(op)], self.read(operand))
            case ast.IfExp(condition, yes, no):
                test = self.read(condition)
                if not _is_literal(test):
                    return _choice(test, self.read(yes), self.read(no))
                return _noted(Term("through", [self.read(yes if test.value else no)]), test.needs)
            case ast.Subscript(whole, index):
                return self._subscript(self.read(whole), self.read(index))
            case ast.Slice(lower, upper, step):
                bounds = (self.read(b) if b else constant(None) for b in (lower, upper, step))
                return terms.span(*bounds)
            case ast.Starred(value):
                return Term("starred", [self.read(value)])
            case ast.Tuple(items) | ast.List(items):
                return Term("tuple", [self.read(item) for item in items])
            case ast.Call(callee, given, named):
                called, args = self.read(callee), [self.read(arg) for arg in given]
                keywords = {each.arg or "**": self.read(each.value) for each in named}
                term = self.call(called, args, keywords)
                term.origin = called
                return term
        is_active = any(isinstance(part, _ACTIVE) for part in ast.walk(node))
        return Term(EFFECT if is_active else "unknown")

    def name(self, name: str) -> Term:
        if name not in self.variables and name not in self.own:
            cells, names = source.cells(self.function), self.function.__globals__
            is_free = name in self.function.__code__.co_freevars
            if name in (cells if is_free else names):
                value = cells[name].cell_contents if is_free else names[name]
                return constant(value, [guards.outer_name(self.function, name)])
            if name in _HARMLESS or name in ("tuple", "super"):
                return constant(getattr(builtins, name))
        return self.variables.setdefault(name, Term("unknown"))

    def _operator(self, name: str, *args: Term) -> Term:
        needs = [fact for arg in args for fact in arg.needs]
        if all(map(_is_literal, args)):
            try:
                return constant(getattr(operator, name)(*(arg.value for arg in args)), needs)
            except (ArithmeticError, TypeError):
                return Term("unknown")
        if name in ("is_", "is_not") and args[1].path == "None" and (answer := _is_none(args[0])):
            return constant(answer.value == (name == "is_"), (*needs, *answer.needs))
        facts = _tensor_facts(SPECIAL_METHODS[name]) if name in SPECIAL_METHODS else []
        return _noted(terms.operation(name, args), facts)

    def _subscript(self, table: Term, key: Term) -> Term:
        is_entry = table.op == key.op == "known" and isinstance(table.value, dict)
        if is_entry and isinstance(key.value, str) and key.value in table.value:
            lookup = type(table.value).__getitem__
            if not isinstance(lookup, FunctionType) or source.is_library(lookup):
                needs = *table.needs, *key.needs, *guards.entry(table.value, key.value)
                return constant(table.value[key.value], needs)
        return Term("subscript", (table, key))

    def attribute(self, owner: Term, name: str) -> Term:
        holder = owner.value if owner.op == "known" else None
        if isinstance(holder, ModuleType) and name in vars(holder):
            return constant(vars(holder)[name], (*owner.needs, guards.member(holder, name)))
        if not isinstance(holder, nn.Module):
            return terms.attribute(owner, name)
        if not owner.path:
            # A module that is not a child: a global, which may change, or one that a table such as
            # ACT2FN has just made, whose attributes are fixed.
            value = vars(holder).get(name)
            is_new = isinstance(value, (str, bool, partial)) or inspect.isroutine(value)
            is_fixed = is_new and any("dict.__getitem__" in fact.breach for fact in owner.needs)
            return constant(value, owner.needs) if is_fixed else Term("attribute", (owner,), name)
        return self._of_module(owner, holder, name)

    def _of_module(self, owner: Term, module: nn.Module, name: str) -> Term:
        cls, path = declared_class(type(module)), f"{owner.path}.{name}"
        label, own = label_of(path), vars(module)
        reason = f"its {label} was replaced"
        value = own[name] if name in own else inspect.getattr_static(cls, name, None)
        if value is None and isinstance(child := module._modules.get(name), nn.Module):
            fact = Fact(f"{name!r} in {owner.path}.__dict__", (), reason)
            return constant(
                child, (*owner.needs, fact), f"{owner.path}.__dict__['_modules'][{name!r}]"
            )
        if isinstance(value, FunctionType) and name not in own:
            try:
                facts = guards.own_method(str(owner.path), label[: -len(name)], cls, name)
            except Unreadable:
                return Term("unknown")
            return constant(MethodType(source.stock(value), owner), (*owner.needs, *facts))
        if isinstance(value, str):
            return constant(value, (*owner.needs, Fact(f"{path} != {{0}}", (value,), reason)), path)
        is_flag = isinstance(value, bool) and name != "training"
        if is_flag or (name in own and (isinstance(value, partial) or inspect.isroutine(value))):
            fact = Fact(f"{path} is not {{0}}", (value,), reason)
            if isinstance(value, partial):  # A copy of a module has a copy of its partials.
                known = is_same_partial, value.func, value.args, dict(value.keywords)
                fact = Fact(f"not {{0}}({path}, {{1}}, {{2}}, {{3}})", known, reason)
            return constant(value, (*owner.needs, fact), path)
        return _noted(Term("attribute", (owner,), name), owner.needs, path)

    def call(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        """Return the value of a call, which is an effect unless it is known to have no side
        effects."""
        start = len(self.seen)
        try:
            return self._call(callee, args, keywords)
        except (Unreadable, TypeError):
            del self.seen[start:]
            return Term(EFFECT)

    def _call(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        if callee.op == "attribute" and not callee.path and hasattr(Tensor, callee.value):
            term = terms.method_call(callee.value, [callee.args[0], *args], keywords)
            is_write = _writes(callee.value, term, keywords)
            return Term(EFFECT) if is_write else _noted(term, _tensor_facts(callee.value))
        if callee.op != "known":
            return Term(EFFECT)
        function, needs = callee.value, list(callee.needs)
        if isinstance(function, partial) and not function.args:
            keywords = {k: constant(v) for k, v in function.keywords.items()} | keywords
            function = function.func
        needs += guards.unwrapped(function)
        if isinstance(function := source.plain(function), nn.Module):
            label = f"its {label_of(callee.path)}" if callee.path else type(function).__name__
            needs += guards.bypassed(function, callee.path, label)
            function = MethodType(declared_class(type(function)).forward, callee)
        if isinstance(function, MethodType) and isinstance(function.__self__, Term):
            return self._through(function.__func__, [function.__self__, *args], keywords, needs)
        if source.is_torchs(function) and inspect.isroutine(function):
            term = terms.function_call(function, args, keywords)
            needs += guards.code(function) if isinstance(function, FunctionType) else []
            is_write = _writes(function.__name__, term, keywords, function)
            return Term(EFFECT) if is_write else _noted(term, needs)
        if source.home(function) in ("math.", "builtins.") and not isinstance(function, MethodType):
            name = getattr(function, "__name__", "")
            if source.home(function) == "math." and all(map(terms.is_number, args)):
                return self._folded(function, args, needs)
            is_harmless = source.home(function) == "math." or name in _HARMLESS
            return Term(f"python.{name}", args) if is_harmless else Term(EFFECT)
        return self._through(function, args, keywords, needs)

    def _folded(self, function: Callable[..., object], args: list[Term], needs: list[Fact]) -> Term:
        try:
            value = function(*(arg.value for arg in args))
        except (ArithmeticError, ValueError):
            return Term("unknown")
        return constant(value, (*needs, *(fact for arg in args for fact in arg.needs)))

    def _through(
        self, function: object, args: list[Term], keywords: dict[str, Term], needs: list[Fact]
    ) -> Term:
        is_spread = "**" in keywords or any(arg.op == "starred" for arg in args)
        if is_spread or len(layers := source.layers(function)) > 1 or self.depth == _DEEPEST:
            return Term(EFFECT)
        function = layers[0]
        bound = inspect.signature(function).bind(*args, **keywords)
        bound.apply_defaults()
        inside, start = copy.copy(self), len(self.seen)
        inside.function, inside.own = function, source.own_names(function.__code__)
        inside.variables = {
            name: value if isinstance(value, Term) else constant(value)
            for name, value in bound.arguments.items()
        }
        inside.depth += 1
        result = inside.result(source.body(function))
        # The caller evaluates the arguments anyway, so only the facts of constant ones are needed.
        given = {term for term in bound.arguments.values() if isinstance(term, Term)}
        read = [term for term in self.seen[start:] if term not in given or term.op == "known"]
        if result is None or any(term.op == EFFECT for term in read):
            raise Unreadable(f"{function.__qualname__} may have side effects")
        needs = [*needs, *guards.code(function), *(fact for term in read for fact in term.needs)]
        return _noted(Term("through", [result]), needs)


def _choice(test: Term, yes: Term, no: Term) -> Term:
    if test.op == "not_":
        return _choice(test.args[0], no, yes)
    return Term(EFFECT if EFFECT in (test.op, yes.op, no.op) else "choose", (test, yes, no))


def is_same_partial(
    found: object, function: object, args: object, keywords: dict[str, object]
) -> bool:
    if not (type(found) is partial and found.func is function):
        return False
    return found.args == args and found.keywords == keywords
