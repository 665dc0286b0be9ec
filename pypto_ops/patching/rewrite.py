"""Makes a private copy of a function in which some known lines have a faster alternative.

Forward methods change between transformers releases, mostly in their arguments. Editing the
installed code, where a copy of one release's would go stale, keeps all that an edit does not name.
"""

import ast
import copy
import functools
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from pypto_ops.patching import source
from pypto_ops.patching.source import UnknownFormula

_Bindings = dict[str, ast.expr]


@dataclass(frozen=True)
class Edit:
    """Replace the code `find` by `use if when else find`.

    `find` is an expression or a run of statements, in which a word in capitals stands for any
    expression. If it is None, the function's whole result is replaced, and ARG1, ARG2 and so on are
    its parameters after `self`. `use` and `when` may also name the objects in `names`.
    """

    find: str | None
    use: str
    when: str = "True"
    names: tuple[tuple[str, Any], ...] = ()


def _is_wildcard(name: str) -> bool:
    return len(name) > 1 and name.isupper()


def _parse(code: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(code)).body


def _matches(pattern: Any, node: Any, bound: _Bindings) -> bool:
    if isinstance(pattern, ast.Name) and _is_wildcard(pattern.id):
        return source.canonical(bound.setdefault(pattern.id, node)) == source.canonical(node)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, ast.AST):
        return _matches(source.fields(pattern), source.fields(node), bound)
    if isinstance(pattern, (list, tuple)):
        return len(pattern) == len(node) and all(
            _matches(expected, found, bound) for expected, found in zip(pattern, node, strict=True)
        )
    return bool(pattern == node)


class _Substitute(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, ast.expr]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.deepcopy(self.values.get(node.id, node))


class _Editor(ast.NodeTransformer):
    """Applies one edit to a syntax tree, in place."""

    def __init__(self, edit: Edit, prefix: str, inserted: set[ast.AST]) -> None:
        self.edit = edit
        # What edits have added so far. It is not the function's own code, so no edit may change it.
        self.inserted = inserted
        # The prefix keeps the edit's objects apart from the function's own variables.
        self.names = {name: ast.Name(prefix + name, ast.Load()) for name, _ in edit.names}
        self.pattern = _parse(edit.find or "")
        self.applied = False

    def apply(self, function: ast.FunctionDef) -> bool:
        if self.edit.find is None:
            parameters = enumerate(function.args.args)
            bound: _Bindings = {f"ARG{i}": ast.Name(p.arg, ast.Load()) for i, p in parameters}
            function.body.insert(0, self._branch(f"return {self.edit.use}", bound, function, []))
        else:
            self.visit(function)
        return self.applied

    def _branch(self, use: str, bound: _Bindings, at: ast.AST, original: list[ast.stmt]) -> ast.If:
        test = ast.parse(self.edit.when, mode="eval").body
        branch = _Substitute({**bound, **self.names}).visit(ast.If(test, _parse(use), []))
        # Tracebacks and compiler messages then point at the line that was replaced.
        for node in ast.walk(branch):
            ast.copy_location(node, at)
            self.inserted.add(node)
        self.applied = True
        return ast.copy_location(ast.If(branch.test, branch.body, original), at)

    def _match(self, pattern: Any, node: Any) -> _Bindings | None:
        bound: _Bindings = {}
        if not _matches(pattern, node, bound):
            return None
        # What the guard reads is evaluated twice, which is only safe for a variable.
        twice = (value for name, value in bound.items() if name in self.edit.when)
        return bound if all(isinstance(value, ast.Name) for value in twice) else None

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if node in self.inserted:
            return node
        node = super().generic_visit(node)
        if not isinstance(self.pattern[0], ast.Expr):
            for name, block in ast.iter_fields(node):
                if name in ("body", "orelse") and isinstance(block, list):
                    self._edit_statements(block)
        elif not isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.expr):
            bound = self._match(self.pattern[0].value, node)
            if bound is not None:
                branch: Any = self._branch(self.edit.use, bound, node, [])
                return ast.copy_location(ast.IfExp(branch.test, branch.body[0].value, node), node)
        return node

    def _edit_statements(self, block: list[ast.stmt]) -> None:
        for start in reversed(range(len(block))):
            run = slice(start, start + len(self.pattern))
            bound = self._match(self.pattern, block[run])
            if bound is not None:
                block[run] = [self._branch(self.edit.use, bound, block[start], block[run])]


def _copy_of(function: FunctionType, code: CodeType, cells: Mapping[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    # The globals are the original's own, so later changes to its module reach the copy too.
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(result, function)
    del result.__wrapped__  # type: ignore[attr-defined]
    return result


def _compile(tree: ast.FunctionDef, original: FunctionType, names: dict[str, Any]) -> FunctionType:
    # Nesting the function in one that takes `names` makes them variables of its closure.
    module: Any = ast.parse(f"def enclosing({', '.join(names)}): pass")
    module.body[0].body = [tree]
    filename = original.__code__.co_filename
    compiled = compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)
    code = next(code for code in source.nested_code(compiled) if code.co_name == tree.name)
    return _copy_of(original, code, {name: CellType(value) for name, value in names.items()})


def _rewrap(wrapper: FunctionType, old: FunctionType, new: FunctionType) -> FunctionType:
    """Return a copy of a decorator's `wrapper` that calls `new` where the original calls `old`."""
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    swapped = {name: CellType(new) for name, cell in cells.items() if cell.cell_contents is old}
    if not swapped:
        raise UnknownFormula(f"{old.__qualname__} has an unknown decorator")
    return _copy_of(wrapper, wrapper.__code__, cells | swapped)


@functools.cache
def rewrite(function: FunctionType, edits: tuple[Edit, ...]) -> tuple[FunctionType, set[Edit]]:
    """Return a copy of `function`, decorators included, with `edits`; and those that applied."""
    *wrappers, inner = source.wrapping_chain(function)
    if inner.__closure__:
        raise UnknownFormula(f"{inner.__qualname__} uses variables from outside itself")
    tree = copy.deepcopy(source.definition(inner))
    names: dict[str, Any] = {}
    applied = set()
    inserted: set[ast.AST] = set()
    for index, edit in enumerate(edits):
        prefix = f"_pypto_{index}_"
        if _Editor(edit, prefix, inserted).apply(tree):
            applied.add(edit)
            names.update((prefix + name, value) for name, value in edit.names)
    if not applied:
        return function, applied
    old, new = inner, _compile(tree, inner, names)
    for wrapper in reversed(wrappers):
        old, new = wrapper, _rewrap(wrapper, old, new)
    return new, applied
