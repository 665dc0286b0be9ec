"""A parsed file, and questions about syntax that several rules ask."""

import ast
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        with tokenize.open(path) as file:
            text = file.read()
        self.lines = text.split("\n")
        self.tree = ast.parse(text, str(path))

    def neighbour(self, module: str, *, relative: bool) -> Path | None:
        """The file of an imported module, if it lies in this file's folder or below it."""
        folder = self.path.parent
        parts = module.split(".")
        package = folder.resolve().name
        if not relative and package in parts[:-1]:
            parts = parts[parts.index(package) + 1 :]
        candidate = folder.joinpath(*parts[:-1], parts[-1] + ".py")
        return candidate if candidate.is_file() else None


@dataclass(frozen=True)
class Place:
    source: Source
    node: ast.stmt | ast.expr | ast.arg


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `node`, without the insides of the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from own_nodes(child)


def names_in(node: ast.AST, context: type[ast.expr_context] = ast.Load) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def parameters(function: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    args = function.args
    return [
        *args.posonlyargs,
        *args.args,
        *args.kwonlyargs,
        *filter(None, [args.vararg, args.kwarg]),
    ]


def is_read_after(name: str, statement: ast.stmt, function: ast.FunctionDef) -> bool:
    """Whether another statement of `function` can see what `statement` assigns to `name`."""
    inside = set(ast.walk(statement))
    # In a loop, the statements above this one also come after it.
    loops = [n for n in own_nodes(function) if isinstance(n, ast.For) and statement in ast.walk(n)]
    first_line = loops[0].lineno if loops else statement.lineno
    return any(
        isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)
        for n in ast.walk(function)
        if n not in inside and getattr(n, "lineno", 0) >= first_line
    )
