"""Walks and copies syntax trees. `patch` does much of both, and Python's own tools are slower."""

from ast import AST
from collections.abc import Iterator, Mapping
from typing import Any


def children(node: AST) -> list[AST]:
    """As `ast.iter_child_nodes`, but without the marks that say if a name is read or written."""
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


def copied(tree: Any, instead: Mapping[AST, AST] | None = None) -> Any:
    """Return a copy of a tree, with the nodes that are keys of `instead` replaced."""
    if type(tree) is list:
        return [copied(part, instead) for part in tree]
    if not isinstance(tree, AST):
        return tree
    if instead and tree in instead:
        return instead[tree]
    copy = AST.__new__(type(tree))
    copy.__dict__ = {
        name: copied(part, instead) if isinstance(part, (AST, list)) else part
        for name, part in vars(tree).items()
    }
    return copy
