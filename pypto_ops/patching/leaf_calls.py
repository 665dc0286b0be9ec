"""Finds where a module's code calls its marked layers (see `leaves.py`), and rewrites those calls
to go through `leaf_caller`."""

import ast
import inspect
from collections.abc import Iterator

from torch import nn

from pypto_ops.patching import leaf_caller, leaves
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Options, Rule

# The key of `Copy.notes` for layers that are passed to code which we do not read.
HANDED = "handed layers"

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_LISTS = "children", "named_children", "modules", "named_modules", "_modules", "get_submodule"


def _has_marked(module: object) -> bool:
    children = module.children() if isinstance(module, _CONTAINERS) else ()
    return leaves.is_marked(module) or any(map(_has_marked, children))


def _child(copy: Copy, node: ast.AST) -> tuple[str, nn.Module | None]:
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
    children: dict[str, nn.Module] = getattr(copy.module, "_modules", {})
    return {name for name, child in children.items() if _has_marked(child)}


def _indirect(copy: Copy) -> Iterator[str]:
    """Yield the layers and containers that a method may call by a variable, an index or a name."""
    for node in trees.walk(copy.tree):
        parts: list[ast.AST] = []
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
                parts = list(items)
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
    """Rewrites the calls, and lists their layers and containers in `copy.notes[leaves.CALLS]`."""

    def is_chosen(self, options: Options) -> bool:
        return True

    def edit(self, copy: Copy) -> None:
        if copy.module is None:
            return
        indirect, own = set(_indirect(copy)), source.own_names(copy.inner.__code__) - {"self"}
        called, handed = (copy.notes.setdefault(key, set()) for key in (leaves.CALLS, HANDED))
        for node in (node for node in trees.walk(copy.tree) if isinstance(node, ast.Call)):
            handed |= _handed(copy, node)
            callee = node.func
            owner = (
                callee.value
                if isinstance(callee, ast.Attribute) and callee.attr == "forward"
                else None
            )
            path, module = _child(copy, owner or callee)
            is_computed = isinstance(callee, (ast.Subscript, ast.Call)) or _is_property(
                copy, callee
            )
            if path and leaves.is_marked(module):
                called.add(path)
                if owner:
                    copy.use([leaves.CALLS])
                    node.args.insert(0, owner)
                    node.func = source.expression(copy.refer(leaf_caller.call_forward), callee)
                    continue
            elif indirect and (is_computed or getattr(callee, "id", None) in own):
                called |= indirect
            else:
                continue
            # Only flag the call for `swap`. Formulas are matched first, and need it as written.
            vars(node)["calls_leaf"] = True

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        if isinstance(node, ast.Call) and hasattr(node, "calls_leaf"):
            return leaf_caller.routed(copy, node)
        return None
