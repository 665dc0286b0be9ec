"""Liveness analysis: which variables the code after a statement may still read or modify.

A fused op does not produce a formula's intermediate values, so nothing else may need them.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from pypto_ops.patching.reader import source, trees


class Live(NamedTuple):
    """The variables that may be `read`. Those `shown` are used in more than arithmetic, so other
    code may get hold of their tensors."""

    read: frozenset[str] = frozenset()
    shown: frozenset[str] = frozenset()

    def join(self, other: "Live") -> "Live":
        return Live(self.read | other.read, self.shown | other.shown)


def _names(node: ast.AST, is_operand: bool = False) -> Iterator[tuple[str, bool]]:
    if isinstance(node, ast.Name):
        yield node.id, is_operand
    for part in [source.value_of(node)] if source.targets(node) else trees.children(node):
        is_added = isinstance(node, ast.AugAssign) and part is node.value
        yield from _names(part, is_added or isinstance(node, ast.BinOp))


def loads(node: ast.AST) -> Live:
    names = list(_names(node))
    shown = (name for name, is_operand in names if not is_operand)
    return Live(frozenset(name for name, _ in names), frozenset(shown))


def before(line: ast.stmt, after: Live) -> Live:
    """Return what is live before a statement."""
    if isinstance(line, ast.If):
        branches = [before_all(lines, after) for lines in (line.body, line.orelse)]
        return loads(line.test).join(branches[0]).join(branches[1])
    names = frozenset(source.targets(line))
    return loads(line).join(Live(after.read - names, after.shown - names))


def before_all(lines: list[ast.stmt], after: Live) -> Live:
    for line in reversed(lines):
        after = before(line, after)
    return after


def _holder(node: ast.AST) -> str | None:
    """Return the variable whose tensor an expression such as `x[0].view(-1)` may be a view of."""
    if isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        return _holder(node.func if isinstance(node, ast.Call) else node.value)
    return getattr(node, "id", None)


def overwritten(tree: ast.FunctionDef) -> set[str]:
    """Return the variables whose tensors a function may write to, under any of their names."""
    found, aliases = set(), []
    for node in trees.walk(tree):
        match node:
            case ast.AugAssign(target) | ast.Assign([ast.Subscript() as target]):
                found.add(_holder(target))
            case ast.Call(ast.Attribute(owner, name)) if name[-1] == "_" != name[-2:-1]:
                found.add(_holder(owner))
            case ast.Assign([ast.Name(name)], ast.Name(other)):
                aliases.append({name, other})
    for _ in aliases:
        found = found.union(*(pair for pair in aliases if pair & found))
    return {name for name in found if name not in (None, "self")}
