"""Run a command, and patch every model that transformers loads in it."""

import argparse
import json
import os
import re
import signal
import sys
from pathlib import Path

import pypto_ops
from pypto_ops.cli.startup import REFUSALS, load_library, refuse

DETAILS = """\
example:
  python -m pypto_ops run --fused-loss -- torchrun --nproc-per-node 2 train.py

It calls pypto_ops.patch_on_load in the command and in every Python process
that the command starts. Each patched model prints one line on stderr. This
needs the `models` extra.

Nothing is installed. The command gets the variable PYPTO_OPS_RUN, and a folder
with a sitecustomize module at the front of PYTHONPATH. Your own sitecustomize
still runs. A process is not patched if it:
  - does not inherit both variables, as under ssh or after `PYTHONPATH=.` in a
    script (write `PYTHONPATH=$PYTHONPATH:.`, and use `run` on each machine);
  - is a Python started with -I, -E or -S;
  - is a Python of another environment, in which pypto_ops is not installed.

exit status:
  the command's own, since it replaces this process; 127 if it is not found,
  126 if it cannot be executed, and 2 for bad arguments
"""

# Python imports the `sitecustomize` in this folder, which reads the options from the variable.
_SITE = str(Path(pypto_ops.__file__).absolute().parent / "_site")
_VARIABLE = "PYPTO_OPS_RUN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--ops NAME...] [--fused-loss] [--strict] -- COMMAND..."
    parser.add_argument(
        "--ops",
        nargs="+",
        metavar="NAME",
        help="the ops to patch with, as for pypto_ops.patch, or `all` "
        "(default: the default ops for the model's device)",
    )
    parser.add_argument(
        "--fused-loss",
        action="store_true",
        help="compute the training loss without materialising the logits (default: off)",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail if a layer would be skipped, or if a process that uses transformers' models "
        "cannot import pypto_ops (default: report it and continue)",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments"
    )


def _isolating_flag(command: list[str]) -> str | None:
    """If the command is Python with a flag that skips our `sitecustomize`, return that flag."""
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
    environment = _environment(arguments)  # First, since importing torch may set more variables.
    if arguments.ops:
        try:
            load_library()
            pypto_ops.patch_on_load(arguments.ops).close()
        except REFUSALS as error:
            return refuse("run", error)
    # Python ignores these signals, and the command would inherit that setting.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        # The command replaces this process, so it gets its signals, terminal and exit status.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        refuse("run", f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
