"""Reads the code that a layer really runs, so that nothing is assumed from a class's name."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

# The packages that define the stock layers and their decorators.
_STOCK_PACKAGES = ("torch", "transformers", "kernels")
# Fields of a syntax tree that do not change what a function computes.
_COSMETIC = {"ctx", "annotation", "returns", "type_comment", "kind", "decorator_list"}


class UnknownFormula(Exception):
    """A layer's code is not the code that an op replaces. The message goes into the report."""


class _File(NamedTuple):
    definitions: dict[CodeType, ast.FunctionDef]
    top_level_functions: frozenset[str]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of every function and class inside `code`, outermost first."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


@functools.cache
def _read(filename: str) -> _File:
    tree = ast.parse("".join(linecache.getlines(filename)))
    nodes = {
        (node.name, min([node.lineno] + [line.lineno for line in node.decorator_list])): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    # Code objects compare by value, so a file that changed since its import matches nothing.
    definitions = {
        code: nodes[code.co_name, code.co_firstlineno]
        for code in nested_code(compile(tree, filename, "exec", dont_inherit=True))
        if (code.co_name, code.co_firstlineno) in nodes
    }
    names = frozenset(node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return _File(definitions, names)


def definition(function: FunctionType) -> ast.FunctionDef:
    """Return the syntax tree of `function`. It is shared, so copy it before editing."""
    code = function.__code__
    node = _read(code.co_filename).definitions.get(code)
    if node is None:
        raise UnknownFormula(f"the source of {function.__qualname__} is missing or out of date")
    return node


def wrapping_chain(function: Any) -> list[FunctionType]:
    """Return the decorators' wrappers around `function`, and last the function itself."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        # The `kernels` package turns a function into a module, whose forward encloses it.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    if not isinstance(function, FunctionType):
        raise UnknownFormula(f"its code calls a {type(function).__name__}, not a stock function")
    package = function.__globals__.get("__name__", "")
    if package.partition(".")[0] not in _STOCK_PACKAGES:
        raise UnknownFormula(f"{function.__name__} was replaced by code from {package}")
    wrapped = getattr(function, "__wrapped__", None)
    return [function] if wrapped is None else [function, *wrapping_chain(wrapped)]


def unwrap(function: Any) -> FunctionType:
    """Return `function` without its stock decorators."""
    return wrapping_chain(function)[-1]


def fields(node: ast.AST) -> list[tuple[str, Any]]:
    """Return the fields that give `node` its meaning, alike on every Python version."""
    return [
        (name, value)
        for name, value in ast.iter_fields(node)
        if name not in _COSMETIC and value is not None and value != []
    ]


def canonical(node: Any) -> str:
    """Spell out a syntax tree without its layout, comments, docstrings and annotations."""
    if isinstance(node, list):
        return f"[{','.join(filter(None, map(canonical, node)))}]"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.AST):
        parts = (f"{name}={canonical(value)}" for name, value in fields(node))
        return f"{type(node).__name__}({','.join(parts)})"
    return repr(node)


@functools.cache
def _text(function: FunctionType) -> str:
    return canonical(definition(function))


def _text_with_helpers(function: Any, owner: type | None) -> Iterator[str]:
    function = unwrap(function)
    yield _text(function)
    in_file = _read(function.__code__.co_filename).top_level_functions
    for name in sorted(function.__code__.co_names):
        if name in in_file:
            yield from _text_with_helpers(function.__globals__[name], None)
        elif owner is not None and isinstance(vars(owner).get(name), FunctionType):
            yield from _text_with_helpers(vars(owner)[name], None)


def digest(function: Any, owner: type | None = None) -> str:
    """Identify a formula: `function`, with what it calls in its own file and in class `owner`."""
    return hashlib.sha256("".join(_text_with_helpers(function, owner)).encode()).hexdigest()[:16]
