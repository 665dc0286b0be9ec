"""How a command that needs the whole library starts, or refuses to."""

import importlib
import sys

import pypto_ops

# What loading the library, and reading a command's arguments, can raise.
REFUSALS = (ValueError, ImportError, OSError, RuntimeError)


def load_library() -> None:
    """The command line starts with the package left empty."""
    try:
        if not hasattr(pypto_ops, "ops"):
            importlib.reload(pypto_ops)
    except REFUSALS as error:
        raise ImportError(f"{error}\n`python -m pypto_ops doctor` names the cure.") from error


def refuse(command: str, reason: object) -> int:
    print(f"{command}: {reason}", file=sys.stderr)
    return 2
