"""Builds and loads the arithmetic library of PyPTO's interpreter, which PyPTO ships as source."""

import ctypes
import functools
from pathlib import Path

import torch

from pypto_ops.sim._cache import cached, compile_cxx, pypto_libraries


def _compile(target: Path) -> None:
    from torch.utils.cpp_extension import include_paths, library_paths

    libraries = pypto_libraries()
    compile_cxx(
        "PyPTO's calculator library",
        *("-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-D__DEVICE__"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{libraries}/calculator/include",
        *(f"-I{path}" for path in include_paths()),
        *sorted(libraries.glob("calculator/src/*.cpp")),
        *(f"-L{path}" for path in (libraries, *library_paths())),
        *("-lc_sec", "-ltorch_cpu", "-lc10"),
        *("-o", target),
    )


def build() -> Path:
    """Return the library's path, compiling it first (about a minute) if it is not cached."""
    return cached(f"calculator-torch{torch.__version__}.so", _compile)


@functools.cache
def load() -> None:
    pypto_libraries()  # Importing pypto loads what the calculator links to.
    # PyPTO looks for its entry point among the process's global symbols.
    ctypes.CDLL(str(build()), mode=ctypes.RTLD_GLOBAL)
