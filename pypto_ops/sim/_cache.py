"""What the simulator builds once and keeps on disk, and the C++ compiler that builds it."""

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
    require("pypto")  # Which sets PYPTO_HOME if the home folder is read-only.
    home = Path(os.environ.get("PYPTO_HOME") or Path.home())
    root = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    return root.absolute() / "pypto_ops" / f"pypto{SIMULATED_PYPTO}-{platform.machine()}"


def cached(name: str, make: Make) -> Path:
    """The cache's file or folder of this name. One process calls ``make`` to write it.

    An entry that is damaged is made again. If the cache cannot be written to, the entry goes to a
    folder that lasts as long as the process.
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
    """Readers take no lock, so an entry gets its name only once it is whole."""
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
    """Of the names and contents of an entry's files, and whether they can be run."""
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
    """Run the C++ compiler. It reads ``source`` where the arguments name the file ``-``."""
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
        # Without folders and the long forms of types, a line has room for the error itself.
        lines = re.sub(r"(?m)^\S*/| \{aka .*?\}", "", result.stderr).splitlines()
        errors = [line[:400] for line in lines if "error" in line or "undefined" in line]
        raise BuildFailed("\n".join([f"could not build {what}:", *(errors or lines)[:5]]))
