"""The library that does the interpreter's arithmetic. PyPTO ships it as source."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from pypto_ops._extras import require


def cached_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = f"pypto{metadata.version('pypto')}-torch{torch.__version__}-{platform.machine()}"
    return cache / "pypto_ops" / f"calculator-{key}.so"


def _compile(target: Path) -> None:
    from torch.utils.cpp_extension import include_paths, library_paths

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"PyPTO's interpreter needs a C++ compiler once, and '{compiler[0]}' was not found. "
            "Install g++, or name another in CXX."
        )
    pypto_lib = Path(require("pypto").__path__[0]) / "lib"
    command = [
        *compiler,
        *("-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-D__DEVICE__"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{pypto_lib}/calculator/include",
        *(f"-I{path}" for path in include_paths()),
        *map(str, sorted(pypto_lib.glob("calculator/src/*.cpp"))),
        *(f"-L{path}" for path in (pypto_lib, *library_paths())),
        *("-lc_sec", "-ltorch_cpu", "-lc10"),
        *("-o", str(target)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"could not build PyPTO's calculator library:\n{result.stderr[-4000:]}")


def build() -> Path:
    """Return the library's path, compiling it first (about a minute) if it is not cached."""
    from filelock import FileLock

    library = cached_path()
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                # Readers take no lock, so the library gets its name only once it is whole.
                partial = library.with_suffix(".partial")
                _compile(partial)
                partial.replace(library)
    return library


@functools.cache
def load() -> None:
    require("pypto")
    # PyPTO looks for its entry point among the process's global symbols.
    ctypes.CDLL(str(build()), mode=ctypes.RTLD_GLOBAL)
