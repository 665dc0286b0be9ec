"""Turning a failure inside PyPTO into a message with its reason and the kernel's source line."""

import linecache
import re
import sysconfig
import traceback
from pathlib import Path
from typing import NamedTuple

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel

# The file in a worker's folder that receives PyPTO's output and logs.
CONSOLE = "console.txt"

_MAX_LINES = 8
_NATIVE_FRAME = re.compile(r".* \[0x[0-9a-f]+\]")
_LOGGED_ERROR = re.compile(r"^\[ERROR\].*?\[\S+:\d+\](?:\[[\w.]+\]:)*(.*)", re.MULTILINE)


class Refused(RuntimeError):
    """The kernel cannot be run. Nothing has been written."""


class BuildFailed(Refused):
    """The host's C++ compiler gave errors."""


class Lacking(Refused):
    """The kernel may be correct, but it uses an instruction that the code engine lacks."""


class Failure(NamedTuple):
    reason: str
    place: tuple[str, int] | None


CRASH = Failure("PyPTO crashed", None)


def _is_kernel_source(file: str) -> bool:
    others = (require("pypto").__path__[0], Path(__file__).parent)
    in_stdlib = Path(file).parent == Path(sysconfig.get_path("stdlib"))
    return not in_stdlib and not any(Path(file).is_relative_to(folder) for folder in others)


def first_cause(error: BaseException) -> Failure:
    """The innermost error. Unwinding a half-recorded graph raises further, misleading ones."""
    place = None
    while True:
        for frame, line in traceback.walk_tb(error.__traceback__):
            if _is_kernel_source(frame.f_code.co_filename):
                place = (frame.f_code.co_filename, line)
        # A parser error carries the offending AST node, which appears in no traceback frame.
        if parsed_line := getattr(getattr(error, "node", None), "lineno", None):
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if (diagnostics := getattr(frame.f_locals.get("self"), "diag", None)) is not None:
                    place = (diagnostics.source.source_name, parsed_line)
        cause = error.__cause__ or error.__context__
        if cause is None:
            return Failure(f"{type(error).__name__}: {error}", place)
        error = cause


def message(kernel: Kernel, failure: Failure, folder: Path) -> str:
    code = kernel._original_func.__code__
    file, line = failure.place or (code.co_filename, code.co_firstlineno)
    reason = [text for text in failure.reason.splitlines() if not _NATIVE_FRAME.match(text)]
    # A pass that fails raises only "Run pass failed", and logs why.
    console = (folder / CONSOLE).read_text(errors="replace") if folder.exists() else ""
    # Drop the errors from the cost model's plotting scripts, which `_cost_model` disables.
    console = re.sub(r".*python3:? .*\n", "", console)
    logged = _LOGGED_ERROR.findall(console)
    if failure == CRASH:
        lines = [text for text in console.splitlines() if not _NATIVE_FRAME.match(text)]
        logged += lines[-_MAX_LINES:]
    details = dict.fromkeys(text.strip() for text in reason[:_MAX_LINES] + logged[:_MAX_LINES])
    return "\n".join(
        [
            f"PyPTO could not run kernel '{kernel.__name__}'",
            f"{file}:{line}: {linecache.getline(file, line).strip()}",
            *filter(None, details),
        ]
    )
