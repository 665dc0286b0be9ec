"""Reads straight-line Python as a graph of operations, without running it.

Names, comments and the order of lines leave no trace in the graph. `a + b`, `a.add(b)` and
`torch.add(a, b)` give one node, and small functions and child modules are read through.
"""

import ast
import inspect
import math
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from pypto_ops.patching import guards, source
from pypto_ops.patching.source import Unreadable


@dataclass(eq=False)
class Term:
    """The result of an operation of torch or Python, or else of one of these `op`s.

    "known" is the object `fact`, "attribute" has the name `fact`, "through" is a call that was read
    and returns `args[0]`, "either" is a pattern's choice, and "unknown" is anything else.
    """

    op: str
    args: tuple["Term", ...] = ()
    fact: Any = None
    # Code that gives the value in the function being patched.
    path: str | None = None
    # What reading assumed: for each path, a test in `{path}` and `{known}`, and what is known.
    needs: tuple[tuple[str, str, Any], ...] = ()


# Each lists only the arguments that formulas use. A call with any other is not understood.
_PARAMETERS = {
    "neg rsqrt sqrt square sigmoid tanh float": "input",
    "add sub mul div pow matmul type_as": "input, other",
    "to type": "input, dtype",
    "cat stack size unsqueeze": "input, dim",
    "chunk split transpose": "input, chunks, dim",
    "mean": "input, dim, keepdim",
    "flatten": "input, start_dim, end_dim=-1",
    "clamp": "input, min=None, max=None",
    "silu": "input, inplace=False",
    "gelu": "input, approximate='none'",
    "linear": "input, weight, bias=None",
    "rms_norm": "input, normalized_shape, weight=None, eps=None",
}
_SIGNATURES = {n: eval(f"lambda {v}: 0") for names, v in _PARAMETERS.items() for n in names.split()}
# By identity, so that a function which another library has put in torch's place is unknown.
_OWN = {"silu": nn.functional.silu, "rms_norm": nn.functional.rms_norm, "cat": torch.concat}
_OWN["sqrt"] = math.sqrt
_FUNCTIONS = {id(vars(m).get(name, m)): name for m in (torch, torch._C._nn) for name in _SIGNATURES}
_FUNCTIONS |= {id(function): name for name, function in _OWN.items()}
_OPERATORS = {"Mult": "mul", "MatMult": "matmul", "USub": "neg"}
BYPASS = "_pypto_guards.why_call({path}, {known}) is None"
_SAME = "{path} is {known}"


def literal(fact: Any) -> Term:
    has_literal = fact is None or type(fact) in (int, float, str, bool)
    return Term("known", (), fact, repr(fact) if has_literal else None)


def is_method(callee: Term) -> bool:
    """Tell whether `callee` is taken for a method of a tensor."""
    return callee.op == "attribute" and not callee.path and hasattr(torch.Tensor, callee.fact)


def _known(fact: Any, path: str | None, needs: Any = (), test: str = _SAME) -> Term:
    return Term("known", (), fact, path, (*needs, (path, test, fact)) if path else needs)


def _bind(function: Any, args: list[Term], keywords: dict[str, Term]) -> dict[str, Term]:
    bound = inspect.signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    return {k: v if isinstance(v, Term) else literal(v) for k, v in bound.arguments.items()}


@dataclass
class Reader:
    """Reads code that has `variables` of its own, and finds other names in `scope`."""

    scope: dict[str, Any]
    variables: dict[str, Term]
    enters_children: bool = True
    callers: tuple["Reader", ...] = ()

    def assign(self, line: Any) -> None:
        """Follow an assignment to a variable, or to a tuple of them."""
        whole, names = self.read(line.value), source.targets(line)
        parts = [Term("subscript", (whole, literal(index))) for index in range(len(names))]
        if whole.op == "tuple" and len(whole.args) == len(names):
            parts = list(whole.args)
        is_one = isinstance(line, ast.AnnAssign) or isinstance(line.targets[0], ast.Name)
        self.variables |= zip(names, [whole] if is_one else parts, strict=True)

    def read(self, node: ast.AST) -> Term:
        """Return the value of an expression."""
        match node:
            case ast.Constant(fact):
                return literal(fact)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return literal(-number)
            case ast.Name(name) if name in self.scope and name not in self.variables:
                fact, outermost = self.scope[name], (*self.callers, self)[0].scope
                return _known(fact, name if outermost.get(name, self) is fact else None)
            case ast.Name(name):
                return self.variables.setdefault(name, Term("unknown"))
            case ast.Attribute(owner, name):
                return self._attribute(self.read(owner), name)
            case ast.BinOp(op=op) | ast.UnaryOp(op=op):
                parts = (self.read(part) for part in source.evaluated_parts(node))
                name = type(op).__name__
                return Term(_OPERATORS.get(name, name.lower()), tuple(parts))
            case ast.Subscript(whole, index):
                table, key = self.read(whole), self.read(index)
                if type(table.fact).__name__ == "ClassInstantier" and key.fact in table.fact:
                    return _known(table.fact[key.fact], None, key.needs)  # ACT2FN[self.activation]
                return Term("subscript", (table, key))
            case ast.Slice(lower, upper, step):
                bounds = (self.read(bound) if bound else literal(None) for bound in (upper, step))
                return Term("slice", (self.read(lower) if lower else literal(0), *bounds))
            case ast.Tuple(items) | ast.List(items) if ast.Starred not in map(type, items):
                return Term("tuple", tuple(map(self.read, items)))
            case ast.Call(ast.Name("__either__"), spellings):
                return Term("either", tuple(map(self.read, spellings)))
            case ast.Call(callee, given, named) if ast.Starred not in map(type, given):
                keywords: Any = {keyword.arg: self.read(keyword.value) for keyword in named}
                try:
                    return self._call(self.read(callee), list(map(self.read, given)), keywords)
                except (*source.UNREADABLE, TypeError):
                    pass
        if self.callers:
            raise Unreadable("it does more than compute")
        return Term("unknown")

    def _attribute(self, owner: Term, name: str) -> Term:
        holder, path, needs = owner.fact, owner.path and f"{owner.path}.{name}", owner.needs
        if isinstance(holder, ModuleType) and name in vars(holder):
            return _known(vars(holder)[name], path)
        if not isinstance(holder, nn.Module):
            return Term("attribute", (owner,), name)
        fact = inspect.getattr_static(holder, name, vars(holder).get("_modules", {}).get(name))
        if isinstance(fact, nn.Module) and self.enters_children and path:
            cls = guards.stock_class(fact)
            return Term("known", (), fact, path, (*needs, (path, BYPASS, (cls, cls.forward))))
        if isinstance(fact, FunctionType) and name not in vars(holder) and owner.path:
            need = path, f"{name!r} not in {owner.path}.__dict__", None
            return _known(MethodType(source.STOCK.get(fact, fact), owner), None, (*needs, need))
        if isinstance(fact, partial):
            return _known(fact, path, needs, "_pypto_guards.is_same_partial({path}, {known})")
        if inspect.isroutine(fact) or (isinstance(fact, (bool, str)) and name != "training"):
            return _known(fact, path, needs, "{path} == {known}" if type(fact) is str else _SAME)
        return Term("attribute", (owner,), name, path, needs)

    def _call(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        function = source.plain(callee.fact)
        if isinstance(function, partial) and not function.args:
            keywords = {k: literal(v) for k, v in function.keywords.items()} | keywords
            function = function.func
        name = _FUNCTIONS.get(id(function))
        if is_method(callee):
            name, args = callee.fact, [callee.args[0], *args]
        if name in _SIGNATURES:
            parts = tuple(_bind(_SIGNATURES[name], args, keywords).values())
            if name == "silu" and parts[1].fact is not False:
                raise Unreadable("it may write to its input")
            return Term(name, parts, needs=callee.needs)
        if isinstance(function, nn.Module) and type(function).__call__ is nn.Module.__call__:
            function = MethodType(guards.stock_class(function).forward, callee)
        if isinstance(function, MethodType) and isinstance(function.__self__, Term):
            args, function = [function.__self__, *args], function.__func__
        is_plain = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
        if is_plain and len(self.callers) < 5:
            variables, callers = _bind(function, args, keywords), (*self.callers, self)
            inside = Reader(source.scope(function), variables, self.enters_children, callers)
            for line in source.body(function):
                if isinstance(line, ast.Return) and line.value:
                    return Term("through", (inside.read(line.value),), needs=callee.needs)
                if not source.targets(line):
                    break
                inside.assign(line)
        raise Unreadable("it does more than compute")
