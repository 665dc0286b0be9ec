#!/usr/bin/env python
"""Plants one fault at a time in kernels/, and counts those that `selftest --device sim` catches.

A mutant that passes the ops' samples is tried on witnesses: other sizes, layouts, scales and
special values, and a model's size. It is *missed* if it fails a witness that the unchanged kernels
pass, which proves that it changes a result. Otherwise it is *silent*. That proves nothing, so each
is printed to be read, and the score is given both with and without them.
"""

import argparse
import ast
import importlib
import inspect
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from pypto_ops import sim
from pypto_ops.core.op import Args, Op, map_tensors
from pypto_ops.testing.contract import checks, library_ops
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.maker import LAYOUTS, samples, workload
from pypto_ops.testing.values import KERNEL_DTYPES, check_call

KERNELS = Path(__file__).resolve().parents[1] / "kernels"
TARGET = 0.95
# A mutant's loop may never end.
SECONDS_A_CHECK = 600

Checks = Iterator[tuple[str, Callable[[], None]]]
Suite = Callable[[Op], Checks]


# Mutants

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
}
_METHODS = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum", "amax": "amin"}


@dataclass(frozen=True)
class Mutant:
    file: Path
    node: ast.expr
    replacement: str

    def __str__(self) -> str:
        old = ast.unparse(self.node)
        return f"{self.file.name}:{self.node.lineno}: {old:.70} -> {self.replacement:.70}"

    def source(self) -> bytes:
        lines, node = self.file.read_bytes().splitlines(keepends=True), self.node
        last = (node.end_lineno or node.lineno) - 1
        before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[last][node.end_col_offset :] + b"".join(lines[last + 1 :])
        return before + f"({self.replacement})".encode() + after


def _replacements(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            yield ast.BinOp(left, _OPERATORS[type(op)](), right)
            yield left
        case ast.BoolOp(op, values):
            yield ast.BoolOp(_OPERATORS[type(op)](), values)
        case ast.Compare(left, [op], right) if type(op) in _OPERATORS:
            yield ast.Compare(left, [_OPERATORS[type(op)]()], right)
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            yield operand
        case ast.IfExp(_, body, orelse):
            yield from (body, orelse)
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value) | float(value)):
            yield ast.Constant(value + 1)
        case ast.Call(ast.Attribute(owner, name), args, keywords) if name in _METHODS:
            yield ast.Call(ast.Attribute(owner, _METHODS[name]), args, keywords)
        case ast.Call(function, args, keywords) if any(k.arg == "valid_shape" for k in keywords):
            yield ast.Call(function, args, [k for k in keywords if k.arg != "valid_shape"])


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All but annotations and error messages."""
    yield node
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns", "exc"):
                yield from _nodes(child)


def mutants_of(file: Path) -> Iterator[Mutant]:
    for node in _nodes(ast.parse(file.read_bytes())):
        if isinstance(node, ast.expr):
            yield from (Mutant(file, node, ast.unparse(new)) for new in _replacements(node))


# Checks


def selftest(op: Op) -> Checks:
    for name, check in checks(op, "npu"):
        if name.startswith(("values", "gradients")):
            yield name, check


def _scaled(factor: float, tensor: torch.Tensor) -> torch.Tensor:
    return tensor * factor if tensor.is_floating_point() else tensor


def _spoilt(value: float, args: Args) -> Args:
    first = args[0].clone(memory_format=torch.contiguous_format)
    first.view(-1)[-1:] = value if first.is_floating_point() else 0
    return first, *args[1:]


def witnesses(op: Op) -> Checks:
    """Those that need no new compile come first."""
    for dtype in (dtype for dtype in KERNEL_DTYPES[:2] if dtype in op.dtypes):
        for index, args in enumerate(samples(op, dtype)):
            variants = {f"x {s}": map_tensors(partial(_scaled, s), args) for s in (1e-3, 30)}
            variants |= {layout.__name__: map_tensors(layout, args) for layout in LAYOUTS}
            variants |= {str(value): _spoilt(value, args) for value in (math.nan, -math.inf)}
            for name, variant in variants.items():
                yield f"{dtype} sample {index}, {name}", partial(check_call, op, variant, "npu")
    for seed, dtype in enumerate(op.dtypes[:2], start=1):
        for index, args in enumerate(samples(op, dtype, random.Random(seed), long=True)):
            yield f"seed {seed} sample {index}", partial(check_call, op, args, "npu")
            yield f"seed {seed} gradients {index}", partial(check_backward, op, args, "npu")
    yield "model size", lambda: check_call(op, workload(op)[0], "npu")


@cache
def _files_used_by(file: Path) -> frozenset[Path]:
    """A kernel file, and those that it imports."""
    names = [
        name
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("pypto_ops.kernels.")
        for name in (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    ]
    files = filter(Path.is_file, map(_file_of, names))
    return frozenset([file]).union(*map(_files_used_by, files))


def _file_of(module: str) -> Path:
    return KERNELS / f"{module.removeprefix('pypto_ops.kernels.').replace('.', '/')}.py"


def ops_using(file: Path) -> list[Op]:
    def uses(op: Op) -> bool:
        maker = op.samples.func if isinstance(op.samples, partial) else op.samples
        declaration = inspect.getsource(sys.modules[maker.__module__])
        wrappers = re.findall(r'host_wrapper\(\s*"([\w.]+)"', declaration)
        return any(file in _files_used_by(_file_of(name)) for name in wrappers)

    return list(filter(uses, library_ops()))


def _serve(folder: Path, op: Op, suite: Suite, skipped: set[str], pipe: Connection) -> None:
    """Sends each check's name as it starts, then False if it fails, and None at the end."""
    os.setpgid(0, 0)
    importlib.import_module("pypto_ops.kernels").__path__ = [str(folder)]
    sim.enable(engine="code")
    for name, check in suite(op):
        if name not in skipped:
            pipe.send(name)
            try:
                check()
            except Exception:
                pipe.send(False)
    pipe.send(None)


def failures(folder: Path, op: Op, suite: Suite, skipped: set[str]) -> Iterator[str]:
    """The checks that the kernels in ``folder`` fail. A crash or a hang ends the list."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_serve, args=(folder, op, suite, skipped, theirs))
    child.start()
    theirs.close()
    current = "start"
    try:
        while ours.poll(SECONDS_A_CHECK):
            if (message := ours.recv()) is None:
                return
            if message:
                current = message
            else:
                yield current
        yield current
    except EOFError:
        yield current
    finally:
        assert child.pid
        os.killpg(child.pid, signal.SIGKILL)
        child.join()


def judge(mutant: Mutant, ops: list[Op], unfit: dict[str, set[str]]) -> tuple[str, str]:
    """The verdict, and the check behind it. ``unfit`` collects witnesses that prove nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(
            KERNELS, Path(scratch, "kernels"), ignore=shutil.ignore_patterns("__pycache__")
        )
        (folder / mutant.file.relative_to(KERNELS)).write_bytes(mutant.source())
        for op in ops:
            for name in failures(folder, op, selftest, set()):
                return "caught", f"{op.name} {name}"
        for op in ops:
            if op.name not in unfit:
                unfit[op.name] = set(failures(KERNELS, op, witnesses, set()))
            for name in failures(folder, op, witnesses, unfit[op.name]):
                return "missed", f"{op.name} {name}"
    return "silent", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="of kernels/; default: all")
    parser.add_argument("--count", type=int, default=100, help="mutants to draw (default: 100)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # A thread pool does not survive a fork.

    # The Ascend 950's kernel is for a PyPTO that the simulator does not have.
    every_file = [file for file in sorted(KERNELS.glob("*/*.py")) if "950" not in file.name]
    files = [file.resolve() for file in options.files] or every_file
    if unknown := set(files) - set(every_file):
        parser.error(f"cannot mutate {', '.join(sorted(file.name for file in unknown))}")
    every = [mutant for file in files for mutant in mutants_of(file)]
    drawn = random.Random(options.seed).sample(every, min(options.count, len(every)))
    users = {file: ops_using(file) for file in {mutant.file for mutant in drawn}}
    for op in {op.name: op for ops in users.values() for op in ops}.values():
        for name in failures(KERNELS, op, selftest, set()):
            parser.exit(2, f"{op.name} {name} fails with no mutant\n")

    counts: Counter[str] = Counter()
    unfit: dict[str, set[str]] = {}
    for mutant in drawn:
        verdict, check = judge(mutant, users[mutant.file], unfit)
        counts[verdict] += 1
        print(f"{verdict}  {mutant}" + f"  [{check}]" * bool(check), flush=True)
    caught, changed = counts["caught"], counts["caught"] + counts["missed"]
    print(f"Of {len(every)} mutants, {len(drawn)} were drawn and {counts['silent']} are silent.")
    print(f"Caught {caught} of the {changed} known to change a result, and of {len(drawn)} in all.")
    return int(caught < TARGET * changed)


if __name__ == "__main__":
    sys.exit(main())
