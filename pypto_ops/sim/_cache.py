"""The simulator's on-disk build cache, and the call to the C++ compiler."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import zlib
from collections.abc import Callable
from pathlib import Path

from pypto_ops._extras import require, spare_home
from pypto_ops._versions import SIMULATED_PYPTO
from pypto_ops.sim._errors import BuildFailed

Make = Callable[[Path], object]


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def pypto_libraries() -> Path:
    return Path(require("pypto").__path__[0]) / "lib"


def _folder() -> Path:
    require("pypto")  # This sets PYPTO_HOME if the home folder is read-only.
    home = Path(os.environ.get("PYPTO_HOME") or Path.home())
    root = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    return root.absolute() / "pypto_ops" / f"pypto{SIMULATED_PYPTO}-{platform.machine()}"


def cached(name: str, make: Make) -> Path:
    """Returns the path of a cache entry. If it is missing, one process calls ``make`` to write it.

    A damaged entry is rebuilt. If the cache is read-only, existing entries are still used, and new
    ones go to a temporary folder that lasts as long as the process.
    """
    from filelock import FileLock

    path = _folder() / name
    if _is_whole(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _beside(path, "lock").touch()
    except OSError:
        path = spare_home() / "cache" / name
        path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_beside(path, "lock")):
        if not _is_whole(path):
            _write(path, make)
    return path


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _write(path: Path, make: Make) -> None:
    """Readers take no lock, so the entry is built elsewhere and renamed once it is complete."""
    scratch = _beside(path, "partial")
    shutil.rmtree(scratch, ignore_errors=True)  # A killed process may have left it.
    scratch.mkdir()
    try:
        make(scratch / path.name)
        with contextlib.suppress(FileNotFoundError):
            path.replace(scratch / "damaged")
        _beside(path, "sum").write_bytes(_checksum(scratch / path.name))
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch)


def _is_whole(path: Path) -> bool:
    try:
        return _beside(path, "sum").read_bytes() == _checksum(path)
    except OSError:
        return False


def _checksum(path: Path) -> bytes:
    """A checksum of the names, contents and executable bits of an entry's files."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    parts = []
    for file in files:
        status = file.stat()
        contents = _crc(file, status.st_ino, status.st_size, status.st_ctime_ns)
        parts.append(f"{file.relative_to(path)} {contents} {status.st_mode & 0o100}")
    return digest(*parts).encode()


@functools.lru_cache(maxsize=1024)
def _crc(file: Path, *version: int) -> int:
    return zlib.crc32(file.read_bytes())


def compile_cxx(
    what: str, *arguments: str | Path, source: str | None = None, command: str | None = None
) -> None:
    """Runs the C++ compiler. ``source`` is its stdin, which the argument ``-`` reads."""
    compiler = shlex.split(command or os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"The simulator needs a C++ compiler, and '{compiler[0]}' was not found. "
            "Install g++, or name another in CXX."
        )
    result = subprocess.run(
        [*compiler, *arguments],
        input=source,
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, "LC_ALL": "C"},
    )
    if result.returncode:
        # Drop directories and expanded type names, so that truncation keeps the error itself.
        lines = re.sub(r"(?m)^\S*/| \{aka .*?\}", "", result.stderr).splitlines()
        errors = [line[:400] for line in lines if "error" in line or "undefined" in line]
        raise BuildFailed("\n".join([f"could not build {what}:", *(errors or lines)[:5]]))
