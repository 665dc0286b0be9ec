"""Run a command, and patch each model that transformers loads in it or in its Python children."""

import argparse
import json
import os
import re
import signal
import sys
from pathlib import Path

import pypto_ops
from pypto_ops.cli.startup import REFUSALS, load_library, refuse

# Python imports the `sitecustomize` in this folder, which reads the options from the variable.
_SITE = str(Path(pypto_ops.__file__).absolute().parent / "_site")
_VARIABLE = "PYPTO_OPS_RUN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--ops NAME...] [--fused-loss] [--strict] -- COMMAND..."
    parser.add_argument("--ops", nargs="+", metavar="NAME", help="patch with these ops, or `all`")
    parser.add_argument(
        "--fused-loss", action="store_true", help="compute a training loss without the logits"
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail if a layer of a model cannot be patched"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments"
    )


def _isolating_flag(command: list[str]) -> str | None:
    """Return the flag, if any, with which this command is a Python that skips our start-up file."""
    if not re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        return None
    words = iter(command[1:])
    for word in words:
        if not (match := re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", word)):
            break
        flags, with_value, value = match.groups()
        if found := re.search("[IES]", flags):
            return f"-{found[0]}"
        if with_value in ("c", "m"):
            break
        if with_value and not value:
            next(words, None)
    return None


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    options = {name: getattr(arguments, name) for name in ("ops", "strict", "fused_loss")}
    given = os.environ.get("PYTHONPATH")
    path = [entry for entry in given.split(os.pathsep) if entry != _SITE] if given else []
    ours = {"PYTHONPATH": os.pathsep.join([_SITE, *path]), _VARIABLE: json.dumps(options)}
    return {**os.environ, **ours}


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        return refuse("run", "give the COMMAND to run after --, as in: run -- python train.py")
    if flag := _isolating_flag(command):
        return refuse("run", f"Python's {flag} flag in COMMAND would leave its models unpatched")
    environment = _environment(arguments)  # Importing torch may add to our own.
    if arguments.ops:
        try:
            load_library()
            pypto_ops.patch_on_load(arguments.ops).close()
        except REFUSALS as error:
            return refuse("run", error)
    # Python ignores these for itself, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        # The command takes this process over, with its signals, its terminal and its exit status.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        refuse("run", f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
