"""From a function to its syntax tree, and from an edited tree back to a function."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

# For each method of a patched class, the one that it stands in for.
STOCK: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Unreadable(Exception):
    """Code that cannot be followed. The message may go into a report."""


# A file may have become invalid since its import, and a closure's variable may not be set yet.
UNREADABLE = Unreadable, SyntaxError, ValueError


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *_nested_code(constant))


@functools.cache
def _definitions(filename: str, by_statement: bool) -> dict[CodeType, ast.FunctionDef]:
    tree = ast.parse("".join(linecache.getlines(filename)))
    units = [ast.Module([line], []) for line in tree.body] if by_statement else [tree]
    functions: Any = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    nodes = {(f.name, min(line.lineno for line in (f, *f.decorator_list))): f for f in functions}
    # Code objects compare by value, so a file that changed since its import matches nothing.
    codes = (
        c for u in units for c in _nested_code(compile(u, filename, "exec", dont_inherit=True))
    )
    return {c: nodes[key] for c in codes if (key := (c.co_name, c.co_firstlineno)) in nodes}


def definition(function: Any) -> ast.FunctionDef:
    """Return the syntax tree of `function`. It is shared, so copy it before editing."""
    # A notebook compiles each statement of a cell alone, which gives other bytecode.
    for by_statement in (False, True) if isinstance(function, FunctionType) else ():
        code = function.__code__
        if node := _definitions(code.co_filename, by_statement).get(code):
            return node
    raise Unreadable(
        f"the source of {getattr(function, '__qualname__', function)} is missing or out of date"
    )


def body(function: FunctionType) -> list[Any]:
    tree = definition(function)
    return tree.body[ast.get_docstring(tree) is not None :]


def plain(function: Any) -> Any:
    """Return `function`, or the one that the `kernels` package has turned into this module."""
    if type(function).__name__ == "Func" and hasattr(function, "kernel_layer_name"):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def syntax_digest(function: Any) -> str:
    """Identify a function by its syntax, apart from comments and the names of its variables."""
    variables = {name: index for index, name in enumerate(function.__code__.co_varnames)}

    def spelled(node: Any) -> Any:
        if isinstance(node, ast.Name):
            return "Name", variables.get(node.id, node.id)
        if isinstance(node, ast.AST):
            # Python adds fields from time to time, which are empty in older code.
            parts = [(k, spelled(v)) for k, v in ast.iter_fields(node) if v not in (None, [])]
            return type(node).__name__, sorted(parts)
        return list(map(spelled, node)) if isinstance(node, list) else node

    words = spelled(body(function))
    return hashlib.sha256(repr(words).encode()).hexdigest()[:16]


def is_foreign(function: Any, homes: tuple[str, ...] = ("transformers.",)) -> bool:
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith(homes)


@functools.lru_cache(maxsize=1024)
def stock_digest(function: Any) -> str | None:
    """Return `syntax_digest` of what lies under transformers' own decorators, if it is readable."""
    inner = inspect.unwrap(
        plain(function), stop=lambda f: is_foreign(f, ("transformers.", "kernels."))
    )
    try:
        definition(inner)
    except Unreadable:
        return None
    return syntax_digest(inner)


def forward_digest(module: Any) -> str | None:
    """Return the digest of the forward that `module` has when it is not patched."""
    return stock_digest(STOCK.get(type(module).forward, type(module).forward))


def is_helper(function: Any) -> bool:
    """Tell whether `function` is a model's own code, as opposed to a library's."""
    home = (
        function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else "torch."
    )
    is_library = (
        home.startswith(("torch.", "transformers.", "pypto_ops.")) and ".models." not in home
    )
    return not is_library


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def scope(function: FunctionType) -> dict[str, Any]:
    """Return what the names from outside `function` mean in it."""
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    names = function.__globals__ | {name: c.cell_contents for name, c in cells(function).items()}
    return {name: value for name, value in names.items() if name not in own}


def expression(text: str) -> Any:
    return ast.parse(text, mode="eval").body


def statement(text: str, at: ast.AST) -> ast.stmt:
    """Parse `text`. Tracebacks will point at the line that it stands for."""
    return edited(ast.parse(text).body[0], lambda node: ast.copy_location(node, at))


def edited(node: Any, edit: Callable[[Any], Any]) -> Any:
    """Put `edit(part)` in the place of each part of a tree, the innermost first."""
    for field, part in ast.iter_fields(node) if isinstance(node, ast.AST) else ():
        is_list = isinstance(part, list)
        setattr(node, field, [edited(p, edit) for p in part] if is_list else edited(part, edit))
    return edit(node) if isinstance(node, ast.AST) else node


def evaluated_parts(node: ast.AST) -> list[ast.expr]:
    """Return the expressions that `node` evaluates, if it always evaluates all, in this order."""
    eager = ast.Call, ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple
    parts = ast.iter_child_nodes(node) if isinstance(node, (*eager, ast.List)) else ()
    inner = (part.value if isinstance(part, (ast.Starred, ast.keyword)) else part for part in parts)
    return [part for part in inner if isinstance(part, ast.expr)]


def root(node: Any) -> str | None:
    """Return the name with which an expression such as `a.b.c` starts."""
    return root(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def targets(line: ast.AST) -> list[str]:
    """Return the variables that a statement sets, if that is all it does with its value."""
    match line:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return [name]
        case ast.Assign([ast.Tuple(names)]) if all(isinstance(name, ast.Name) for name in names):
            return list(map(ast.unparse, names))
    return []


def loads(node: Any, but: Any = ()) -> set[str]:
    """Return the variables that code may read, apart from the statements in `but`."""
    if isinstance(node, ast.Name) or node in but:
        return {node.id} if isinstance(node, ast.Name) else set()
    parts = [node.value] if targets(node) else ast.iter_child_nodes(node)
    return set().union(*(loads(part, but) for part in parts))


def rebuild(function: Any, tree: ast.FunctionDef, names: dict[str, Any]) -> FunctionType:
    """Return a copy of `function`, decorators included, whose code is `tree` and sees `names`."""
    closure = cells(function) if isinstance(function, FunctionType) else {}
    if old := getattr(function, "__wrapped__", None):
        new = CellType(rebuild(old, tree, names))
        added = {name: new for name, cell in closure.items() if cell.cell_contents is old}
        if not added:
            raise Unreadable(f"{old.__qualname__} has an unknown decorator")
        code = function.__code__.replace()
    else:
        added = {name: CellType(value) for name, value in names.items()}
        # Nesting the tree in a function that takes the names makes them variables of its closure.
        module: Any = ast.parse(f"def enclosing({', '.join(closure | added)}): pass")
        module.body[0].body = [tree]
        filename = function.__code__.co_filename
        compiled = compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)
        code = next(code for code in _nested_code(compiled) if code.co_name == tree.name)
    used = tuple((closure | added)[name] for name in code.co_freevars)
    # The globals are the original's own, so later changes to its module reach the copy too.
    result = FunctionType(code, function.__globals__, None, function.__defaults__, used)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
