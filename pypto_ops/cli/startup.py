"""Loads the library for the commands that need it, and reports errors that stop a command."""

import importlib
import sys

import pypto_ops

# What loading the library, and reading a command's arguments, can raise.
REFUSALS = (ValueError, ImportError, OSError, RuntimeError)


def load_library() -> None:
    """Completes the package's import, which `python -m pypto_ops` skips at start-up."""
    try:
        if not hasattr(pypto_ops, "ops"):
            importlib.reload(pypto_ops)
    except REFUSALS as error:
        raise ImportError(f"{error}\n`python -m pypto_ops doctor` says how to fix this.") from error


def refuse(command: str, reason: object) -> int:
    print(f"{command}: {reason}", file=sys.stderr)
    return 2
