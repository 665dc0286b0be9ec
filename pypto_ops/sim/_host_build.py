"""Building the code engine, and a kernel's generated code, for the host.

Both need PyPTO's headers, so neither can be built when this package is installed.
"""

import functools
import os
import re
import shutil
from pathlib import Path

from pypto_ops.sim._cache import cached, compile_cxx, digest, pypto_libraries
from pypto_ops.sim._errors import BuildFailed, Lacking, Refused

_SOURCES = Path(__file__).parent / "engine"

# A task only calls the engine's instructions, so optimising it gains nothing. PyPTO's headers are
# written for another compiler, hence -fpermissive. The sanitizer's instrumentation reports scalar
# loads and stores to runner/scalar.cpp.
_TASK_FLAGS = (
    *("-std=c++17", "-O0", "-w", "-fpermissive", "-fPIC", "-fno-exceptions", "-pipe"),
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
)
_RUNNER_FLAGS = (
    *("-std=c++20", "-O3", "-pthread"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-rdynamic"),
    "-D_GLIBCXX_USE_CXX11_ABI=0",  # As PyPTO's wheel was built.
)
# PyPTO's libraries do not declare their dependencies, so all are linked explicitly.
_RUNTIME = (
    *("utils", "cann_host_runtime", "platform", "interface", "codegen", "compiler"),
    *("runtime_stub", "simulation", "simulation_ca"),
)
_BROKEN_CONDITION = re.compile(r"error: static.assert.*?(a card's compiler refuses [^\n\"]*)")
# Compiler errors that mean the engine lacks an instruction, a tile method or a tile operation.
_MISSING = re.compile(
    r"the code engine lacks|(no|not a) member|deleted function"
    r"|'T\w+' (was not|has not been) declared|undeclared identifier 'T"
)


@functools.cache
def _version(folder: str) -> str:
    files = [*_SOURCES.glob("*.h"), *(_SOURCES / folder).rglob("*.*")]
    return digest(*_TASK_FLAGS, *_RUNNER_FLAGS, *(file.read_text() for file in sorted(files)))


def runner() -> Path:
    """The program that runs launches."""
    return _program("runner")


def timer() -> Path:
    """The program that gives a task graph to PyPTO's cost model."""
    return _program("timing")


def environment(scratch: Path) -> dict[str, str]:
    """Makes `runner` or `timer` find PyPTO's libraries, and log to stdout instead of a file."""
    paths = filter(None, [str(pypto_libraries()), os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(paths),
        "ASCEND_SLOG_PRINT_TO_STDOUT": "1",
        "PYPTO_HOME": str(scratch),
    }


def _program(folder: str) -> Path:
    def make(target: Path) -> None:
        libraries, files = pypto_libraries(), sorted((_SOURCES / folder).glob("*.cpp"))
        compile_cxx(
            "the code engine",
            *_RUNNER_FLAGS,
            *(f"-I{path}" for path in (_SOURCES, libraries / "include")),
            *("-x", "c++", "-", f"-L{libraries}", "-Wl,--no-as-needed,--allow-shlib-undefined"),
            *(f"-ltile_fwk_{name}" for name in _RUNTIME),
            *("-lc_sec", "-ldl", "-o", target),
            source="".join(f'#include "{file}"\n' for file in files),
        )

    return cached(f"{folder}-{_version(folder)}", make)


def _include_flags(headers: Path) -> list[str]:
    pypto = headers / "pypto"
    return [f"-I{path}" for path in (headers, pypto, pypto / "tilefwk", pypto / "tileop", _SOURCES)]


def _task_headers() -> Path:
    """Our headers and PyPTO's, precompiled, with the device compiler's `[aicore]` marks removed."""

    def make(folder: Path) -> None:
        shutil.copytree(_SOURCES / "task", folder, copy_function=shutil.copyfile)
        theirs = pypto_libraries() / "include"
        for header in theirs.rglob("*.h"):
            copy = folder / "pypto" / header.relative_to(theirs)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(re.sub(rb"\[(host, *)?aicore\]", b"", header.read_bytes()))
        flags = (*_TASK_FLAGS, *_include_flags(folder), "-x", "c++-header")
        compile_cxx("PyPTO's headers", *flags, folder / "task.h", "-o", folder / "task.h.gch")

    return cached(f"headers-{_version('task')}", make)


def task_library(name: str, source: str) -> Path:
    """Builds the generated tasks of the kernel `name` into a shared library for the runner."""

    def make(target: Path) -> None:
        flags = [*_TASK_FLAGS, *_include_flags(_task_headers()), "-fmax-errors=5", "-shared", "-s"]
        try:
            compile_cxx(
                f"the generated code of kernel '{name}' for the host",
                *flags,
                *("-nostdlib", "-Wl,-Bsymbolic", "-x", "c++", "-", "-o", target),
                source=f'#include "task.h"\n{source}',
            )
        except BuildFailed as failure:
            if broken := _BROKEN_CONDITION.search(str(failure)):
                raise Refused(f"kernel '{name}': refused instruction: {broken[1]}") from None
            if _MISSING.search(str(failure)):
                raise Lacking(str(failure)) from None
            raise

    return cached(f"tasks/{digest(_version('task'), source)}.so", make)
