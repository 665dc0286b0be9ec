"""A parsed file, and questions about syntax that several rules ask."""

import ast
import os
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

    def neighbour(self, module: str, level: int = 0) -> Path | None:
        """The file of an imported module, if it is beside this file or in a package around it.

        `level` is the number of leading dots in a relative import.
        """
        parts = module.split(".")
        # Each candidate is a number of folders to go up, and the module's path from there.
        candidates = [(max(level - 1, 0), parts)]
        if not level:
            enclosing = self.path.parent.resolve().parts[::-1]
            candidates[:0] = [
                (enclosing.index(package), parts[index + 1 :])
                for index, package in enumerate(parts[:-1])
                if package in enclosing
            ]
        for up, (*folders, name) in candidates:
            file = self.path.parent.joinpath(*[".."] * up, *folders, f"{name}.py")
            if (file := Path(os.path.normpath(file))).is_file():
                return file
        return None


@dataclass(frozen=True)
class Place:
    source: Source
    node: ast.stmt | ast.expr | ast.arg


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The descendants of `node`, except those inside nested functions and classes."""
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
