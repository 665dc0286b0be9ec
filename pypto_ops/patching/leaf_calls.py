"""Finds where a module calls its marked layers, and sends those calls through `leaves`."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from pypto_ops.patching import leaf_caller, leaves
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Options, Rule

# Under this key a copy notes the layers that it hands to code which we do not follow.
HANDED = "handed layers"

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_LISTS = "children", "named_children", "modules", "named_modules", "_modules", "get_submodule"


def _has_marked(module: Any) -> bool:
    children = module.children() if isinstance(module, _CONTAINERS) else ()
    return leaves.is_marked(module) or any(map(_has_marked, children))


def _child(copy: Copy, node: ast.AST) -> tuple[str, Any]:
    """Return the name and the module for code such as `self.a.b`, or else no module."""
    match node:
        case ast.Name("self"):
            return "", copy.module
        case ast.Attribute(owner, name):
            path, parent = _child(copy, owner)
            return f"{path}.{name}".lstrip("."), getattr(parent, "_modules", {}).get(name)
    return "", None


def _is_property(copy: Copy, node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return isinstance(inspect.getattr_static(copy.module, name, None), property)
    return False


def _all_children(copy: Copy) -> set[str]:
    children: Any = getattr(copy.module, "_modules", {})
    return {name for name, child in children.items() if _has_marked(child)}


def _indirect(copy: Copy) -> Iterator[str]:
    """Yield the layers and containers that a method may call by a variable, an index or a name."""
    for node in trees.walk(copy.tree):
        parts: list[Any] = []
        match node:
            case ast.Call(ast.Name("getattr"), [ast.Name("self"), *_]):
                yield from _all_children(copy)
            case ast.Attribute(ast.Name("self"), name) if name in _LISTS:
                yield from _all_children(copy)
            case ast.Call(callee) if _is_property(copy, callee):
                yield from _all_children(copy)
            case ast.For(iter=held) | ast.comprehension(iter=held):
                # Such as `self.layers[:n]`, `enumerate(self.layers)` or `self.layers.items()`.
                parts = list(trees.walk(held))
                if ast.unparse(held) in ("self", "enumerate(self)"):
                    yield from _all_children(copy)
            case ast.List(items) | ast.Tuple(items):
                parts = items
            case ast.Subscript(held) | ast.Assign(value=held):
                parts = [held.body, held.orelse] if isinstance(held, ast.IfExp) else [held]
        for path, module in (_child(copy, part) for part in parts):
            if path and _has_marked(module):
                yield path


def _handed(copy: Copy, call: ast.Call) -> set[str]:
    given = {_child(copy, arg) for arg in (*call.args, *(each.value for each in call.keywords))}
    callee = copy.read(call.func).value
    is_users = inspect.isfunction(callee) and not source.is_library(callee)
    has_self = is_users and ("", copy.module) in given
    return {path for path, _ in given} | (_all_children(copy) if has_self else set())


class Calls(Rule):
    """A copy notes under `leaves.CALLS` the layers and containers whose calls it has found."""

    def is_chosen(self, options: Options) -> bool:
        return True

    def edit(self, copy: Copy) -> None:
        if copy.module is None:
            return
        indirect, own = set(_indirect(copy)), source.own_names(copy.inner.__code__) - {"self"}
        called, handed = (copy.notes.setdefault(key, set()) for key in (leaves.CALLS, HANDED))
        node: Any
        for node in (node for node in trees.walk(copy.tree) if isinstance(node, ast.Call)):
            handed |= _handed(copy, node)
            callee = node.func
            is_forward = isinstance(callee, ast.Attribute) and callee.attr == "forward"
            path, module = _child(copy, callee.value if is_forward else callee)
            is_computed = isinstance(callee, (ast.Subscript, ast.Call)) or _is_property(
                copy, callee
            )
            if path and leaves.is_marked(module):
                called.add(path)
                if is_forward:
                    copy.use([leaves.CALLS])
                    node.args.insert(0, callee.value)
                    node.func = source.expression(copy.refer(leaf_caller.call_forward), callee)
                    continue
            elif indirect and (is_computed or getattr(callee, "id", None) in own):
                called |= indirect
            else:
                continue
            # Formulas are looked for first, and must still find the call as it was written.
            node.calls_leaf = True

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        if isinstance(node, ast.Call) and hasattr(node, "calls_leaf"):
            return leaf_caller.routed(copy, node)
        return None
