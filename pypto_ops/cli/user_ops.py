"""The `--import` flag, which loads a user's own ops for a command."""

import argparse
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pypto_ops.core.op import Op


def add_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help=f"import this module or .py file, and {purpose} the ops that it defines with "
        "pypto_ops.define_op; may be repeated (default: none)",
    )


def load(names: list[str]) -> list["Op"]:
    """Imports the modules, and returns the ops that they define or hold in a global variable."""
    from pypto_ops.core.op import OPS, Op

    found: list[Op] = []
    for name in names:
        known = set(OPS)
        held = [value for value in vars(_import(name)).values() if isinstance(value, Op)]
        ops = [op for overload, op in OPS.items() if overload not in known]
        ops += [op for op in held if op.overload.namespace != "pypto"]
        if not ops:
            raise ValueError(f"--import {name}: it defines no op with pypto_ops.define_op")
        found += ops
    return list(dict.fromkeys(found))


def _import(name: str) -> ModuleType:
    file = Path(name).resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise ValueError(f"--import {name}: there is no such file")
    if file:
        sys.path.insert(0, str(file.parent))  # As for a script, so that it can import its siblings.
    try:
        module = importlib.import_module(file.stem if file else name)
    except (Exception, SystemExit) as error:  # The module is the user's code.
        raise ValueError(f"--import {name}: {_account(error)}") from error
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise ValueError(f"--import {name}: another module is named {file.stem}; rename the file")
    return module


def _account(error: BaseException) -> str:
    """The error, with the line of module-level code that raised it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f"\n{frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
