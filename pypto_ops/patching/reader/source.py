"""Converts a function to its syntax tree, and an edited tree back to a function.

It also sees through decorators, and tells which library a function comes from.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from pypto_ops.patching.reader import trees

if TYPE_CHECKING:
    from pypto_ops.patching.classes import Standing

# For each method of a patched class, the record of which stock function it replaces.
STANDS_FOR: WeakKeyDictionary[FunctionType, Standing] = WeakKeyDictionary()

N = TypeVar("N", bound=ast.AST)
T = TypeVar("T")


class Unreadable(Exception):
    """Code that cannot be followed. The message may go into a report."""


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *_nested_code(constant))


@functools.lru_cache(maxsize=64)
def _definitions(text: str, by_statement: bool) -> dict[CodeType, ast.FunctionDef]:
    try:
        tree = ast.parse(text)
        units = [ast.Module([line], []) for line in tree.body] if by_statement else [tree]
        modules = [compile(unit, "", "exec", dont_inherit=True) for unit in units]
    except (SyntaxError, ValueError):  # The file has changed since its import.
        return {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    nodes = {(f.name, min([f.lineno, *(d.lineno for d in f.decorator_list)])): f for f in functions}
    # Code objects compare by value, so a function whose text has changed matches nothing.
    codes = (code for module in modules for code in _nested_code(module))
    return {c: nodes[key] for c in codes if (key := (c.co_name, c.co_firstlineno)) in nodes}


@functools.cache
def _definition(code: CodeType, filename: str) -> ast.FunctionDef:
    for _ in range(2):
        text = "".join(linecache.getlines(filename))
        # A notebook compiles each statement of a cell alone, which gives other bytecode.
        for by_statement in (False, True):
            if node := _definitions(text, by_statement).get(code):
                return node
        linecache.checkcache(filename)  # The module may have been reloaded.
    raise LookupError


def definition(function: FunctionType) -> ast.FunctionDef:
    """Return the syntax tree of `function`. It is shared, so copy it before editing."""
    try:
        return _definition(function.__code__, function.__code__.co_filename)
    except (AttributeError, LookupError):
        name = getattr(function, "__qualname__", function)
        raise Unreadable(f"the source of {name} is missing or out of date") from None


def body(function: FunctionType) -> list[ast.stmt]:
    tree = definition(function)
    return tree.body[ast.get_docstring(tree) is not None :]


def home(thing: object) -> str:
    """Return the name of the module whose code `thing` runs, followed by a dot.

    It uses a function's globals, since `functools.wraps` copies `__module__`. For a function whose
    `__code__` was replaced by code from another file, the name is empty.
    """
    if isinstance(thing, (functools.partial, MethodType)):
        return home(thing.func if isinstance(thing, functools.partial) else thing.__func__)
    if isinstance(thing, functools._lru_cache_wrapper):
        return home(thing.__wrapped__)
    if isinstance(thing, FunctionType):
        names = thing.__globals__
        is_own = names.get("__file__") == thing.__code__.co_filename
        return f"{names.get('__name__') if is_own else ''}."
    if isinstance(thing, ModuleType):
        return f"{thing.__name__}."
    if isinstance(thing, BuiltinFunctionType):
        return f"{thing.__module__ or 'torch'}."
    cls = thing if isinstance(thing, type) else getattr(thing, "__objclass__", type(thing))
    return f"{cls.__module__}."


def is_torchs(thing: object) -> bool:
    """Tell whether `thing` is torch's, or one of torch_npu's equivalent replacements."""
    return home(thing).startswith(("torch.", "torch_npu."))


def is_library(function: object) -> bool:
    """Tell whether `function` is a library's, as opposed to a model's own code."""
    place = home(function)
    is_core = place.startswith("transformers.") and not place.startswith("transformers.models.")
    return is_core or place.startswith(("torch.", "torch_npu.", "pypto_ops.", "kernels.", "peft."))


def _closure(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def cells(function: FunctionType) -> dict[str, CellType]:
    """Return the variables of a function's closure that have been set."""
    return {name: cell for name, cell in _closure(function).items() if cell != CellType()}


def plain(function: T) -> T:
    """Return `function`, or the one that the `kernels` package has turned into this module."""
    forward = getattr(type(function), "forward", None)
    if isinstance(forward, FunctionType) and home(forward).startswith("kernels."):
        return cells(forward)["func"].cell_contents if "func" in cells(forward) else function
    return function


def stock(function: T) -> T | Callable[..., object]:
    """Return the stock function that one of our methods replaces. Anything else is returned as it
    is."""
    if isinstance(function, FunctionType) and function in STANDS_FOR:
        return STANDS_FOR[function].function()
    return function


def function_of(thing: object) -> FunctionType:
    """As `stock`, but raise Unreadable unless the result is a Python function."""
    if not isinstance(function := stock(thing), FunctionType):
        raise Unreadable(f"a {type(function).__name__} was found where a function was expected")
    return function


def inner_cells(function: object) -> list[str]:
    """Return the variables in which a decorator's wrapper holds the function that it wraps."""
    if not isinstance(function, FunctionType):
        return []
    held = {name: cell.cell_contents for name, cell in cells(function).items()}
    if hasattr(function, "__wrapped__"):
        return [name for name, value in held.items() if value is function.__wrapped__]
    # Some of the libraries' own decorators do not use `functools.wraps`.
    names = [name for name, value in held.items() if isinstance(value, FunctionType)]
    return names if len(names) == 1 and is_library(function) else []


def layers(function: object) -> list[FunctionType]:
    """Return `function` and those under its decorators, the outermost first."""
    function = function_of(function)
    if names := inner_cells(function):
        return [function, *layers(cells(function)[names[0]].cell_contents)]
    if hasattr(function, "__wrapped__"):
        raise Unreadable(f"{function.__qualname__} has an unknown decorator")
    return [function]


@functools.cache
def own_names(code: CodeType) -> set[str]:
    """Return the variables of a function, and of the comprehensions and functions inside it."""
    codes = code, *_nested_code(code)
    return {name for each in codes for name in (*each.co_varnames, *each.co_cellvars)}


def self_name(function: FunctionType) -> str | None:
    """Return the name of a function's first parameter, unless that name is rebound or shadowed."""
    code = function.__code__
    return _name_if_fixed(definition(function), code.co_varnames[0]) if code.co_argcount else None


@functools.cache
def _name_if_fixed(tree: ast.FunctionDef, first: str) -> str | None:
    nodes = list(ast.walk(tree))
    given = [node.arg for node in nodes if isinstance(node, ast.arg)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    is_fixed = all(isinstance(name.ctx, ast.Load) for name in names if name.id == first)
    # A copy calls it `self`, so nothing else may have that name.
    is_free = first == "self" or "self" not in (*given, *(name.id for name in names))
    return first if is_fixed and is_free and given.count(first) == 1 else None


def parameters(function: Callable[..., object]) -> list[str]:
    """Return the names of the parameters that can be given by position."""
    found = inspect.signature(function).parameters.values()
    return [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]


def expression(text: str, at: ast.AST | None = None) -> ast.expr:
    """Parse an expression. Tracebacks will point at the node `at`."""
    node = ast.parse(text, mode="eval").body
    return node if at is None else edited(node, lambda part: ast.copy_location(part, at))


def statement(text: str, at: ast.AST) -> ast.stmt:
    return edited(ast.parse(text).body[0], lambda node: ast.copy_location(node, at))


def branch(test: str, body: list[ast.stmt], orelse: list[ast.stmt], at: ast.AST) -> ast.If:
    return ast.copy_location(ast.If(expression(test, at), body, orelse), at)


def edited(node: N, edit: Callable[[ast.AST], ast.AST]) -> N:
    """Apply `edit` to each node of a tree, the innermost first, and return the root.

    The result of `edit` replaces each node but the root, which it can only change in place.
    """
    _replaced(node, edit)
    return node


def _replaced(node: object, edit: Callable[[ast.AST], ast.AST]) -> object:
    if not isinstance(node, ast.AST):
        return node
    for field in node._fields:
        if isinstance(part := getattr(node, field, None), list):
            setattr(node, field, [_replaced(each, edit) for each in part])
        elif isinstance(part, ast.AST):
            setattr(node, field, _replaced(part, edit))
    return edit(node)


def root(node: ast.AST) -> str | None:
    """Return the name with which an expression such as `a.b.c` starts."""
    return root(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def names_in(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the variables that some code names, each as often as it does."""
    return [each.id for node in nodes for each in trees.walk(node) if isinstance(each, ast.Name)]


def targets(line: ast.AST) -> list[str]:
    """Return the variables that a statement sets, if that is all it does with its value."""
    match line:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return [name]
        case ast.Assign([ast.Tuple(names)]) if all(isinstance(name, ast.Name) for name in names):
            return list(map(ast.unparse, names))
    return []


def value_of(line: ast.AST) -> ast.expr:
    """Return the expression that a simple statement assigns, returns or evaluates."""
    if not isinstance(value := getattr(line, "value", None), ast.expr):
        raise Unreadable(f"`{ast.unparse(line)}` has no value")
    return value


def call_of(line: ast.AST) -> ast.Call:
    """As `value_of`, for a statement whose value is a call."""
    if not isinstance(call := value_of(line), ast.Call):
        raise Unreadable(f"`{ast.unparse(line)}` is not a call")
    return call


def unpacks(line: ast.AST) -> bool:
    return isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Tuple)


def rebuild(function: object, tree: ast.FunctionDef, names: dict[str, object]) -> FunctionType:
    """Return a copy of `function`, decorators included, whose code is `tree` and sees `names`."""
    function = function_of(function)
    closure = _closure(function)
    if held := inner_cells(function):
        inner = rebuild(closure[held[0]].cell_contents, tree, names)
        return with_cells(function, function.__code__.replace(), dict.fromkeys(held, inner))
    # Nesting the tree in a function that takes `names` makes them closure variables. The function's
    # own name must still refer to what it did before.
    declaration = "pass" if tree.name in closure else f"global {tree.name}"
    module = ast.parse(f"def enclosing({', '.join([*(closure | names)])}): {declaration}")
    enclosing = module.body[0]
    assert isinstance(enclosing, ast.FunctionDef)
    enclosing.body.append(tree)
    filename = function.__code__.co_filename
    compiled = compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)
    code = next(code for code in _nested_code(compiled) if code.co_name == tree.name)
    return with_cells(function, code, names)


def with_cells(
    function: FunctionType, code: CodeType, values: Mapping[str, object]
) -> FunctionType:
    """Return a function like this one, but with `code`, and these `values` in its closure.

    It shares the globals and the other variables, so later changes to them reach it too.
    """
    closure = _closure(function) | {name: CellType(value) for name, value in values.items()}
    used = tuple(closure[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, used)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
