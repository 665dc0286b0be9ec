"""Walks and copies syntax trees. `patch` does much of both, and Python's own tools are slower."""

import ast
from ast import AST
from collections.abc import Iterator, Mapping
from typing import TypeVar


def children(node: AST) -> list[AST]:
    """As `ast.iter_child_nodes`, but without the `Load` and `Store` context nodes."""
    found = []
    for field in node._fields:
        part = getattr(node, field, None)
        if type(part) is list:
            found += [each for each in part if isinstance(each, AST)]
        elif field != "ctx" and isinstance(part, AST):
            found.append(part)
    return found


def walk(node: AST) -> Iterator[AST]:
    """Yield a node and all the `children` below it, in the order of `ast.walk`."""
    waiting = [node]
    for each in waiting:
        waiting += children(each)
        yield each


def _copied_part(part: object, instead: Mapping[ast.expr, ast.expr] | None) -> object:
    if type(part) is list:
        return [_copied_part(each, instead) for each in part]
    if instead and isinstance(part, ast.expr) and part in instead:
        return instead[part]
    return copied(part, instead) if isinstance(part, AST) else part


N = TypeVar("N", bound=AST)


def copied(tree: N, instead: Mapping[ast.expr, ast.expr] | None = None) -> N:
    """Return a copy of a tree, with the subexpressions that are keys of `instead` replaced."""
    copy = AST.__new__(type(tree))
    copy.__dict__ = {
        name: _copied_part(part, instead) if isinstance(part, (AST, list)) else part
        for name, part in vars(tree).items()
    }
    return copy
