"""What the simulator builds once and keeps on disk, and the C++ compiler that builds it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from pypto_ops._extras import require
from pypto_ops._versions import SIMULATED_PYPTO
from pypto_ops.sim._errors import Refused


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def pypto_libraries() -> Path:
    return Path(require("pypto").__path__[0]) / "lib"


def _folder() -> Path:
    require("pypto")  # Which sets PYPTO_HOME if the home folder is read-only.
    home = Path(os.environ.get("PYPTO_HOME") or Path.home())
    root = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    return root.absolute() / "pypto_ops" / f"pypto{SIMULATED_PYPTO}-{platform.machine()}"


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The cache's file or folder of this name. One process calls ``make`` to write it."""
    from filelock import FileLock

    path = _folder() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name}.lock")):
        if not path.exists():
            # Readers take no lock, so an entry gets its name only once it is whole.
            scratch = path.with_name(f"{path.name}.partial")
            shutil.rmtree(scratch, ignore_errors=True)  # A killed process may have left it.
            scratch.mkdir()
            try:
                make(scratch / path.name)
                (scratch / path.name).replace(path)
            finally:
                shutil.rmtree(scratch)
    return path


def compile_cxx(what: str, *arguments: str | Path, source: str | None = None) -> None:
    """Run the C++ compiler. It reads ``source`` where the arguments name the file ``-``."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"The simulator needs a C++ compiler, and '{compiler[0]}' was not found. "
            "Install g++, or name another in CXX."
        )
    result = subprocess.run(
        [*compiler, *arguments], input=source, capture_output=True, text=True, check=False
    )
    if result.returncode:
        lines = result.stderr.splitlines()
        errors = [line[:400] for line in lines if "error" in line or "undefined" in line]
        raise Refused("\n".join([f"could not build {what}:", *(errors or lines)[:5]]))
