"""Precompiled standard headers, which speed up PyPTO's build of a control program.

PyPTO runs ``g++`` on several small files for each kernel variant, and most of that time goes to
these headers. Each file includes ``stdint.h`` first. g++ uses a precompiled header of that name if
it matches the compiler's version and flags, and otherwise reads the real headers.
"""

import contextlib
import os
import platform
from pathlib import Path

from pypto_ops.sim._cache import cached, compile_cxx, digest

_SOURCE = "#include <stdint.h>\n#include <atomic>\n#include <vector>\n"
# These must match the flags that PyPTO passes.
_FLAGS = (
    *("-fPIC", "-fno-stack-protector", "-O2"),
    *(("-mno-sse2", "-mno-sse") if platform.machine() == "x86_64" else ("-mgeneral-regs-only",)),
)


def _make(folder: Path) -> None:
    folder.mkdir()
    (source := folder.with_name("standard.h")).write_text(_SOURCE)
    target = folder / "stdint.h.gch"
    compile_cxx("the standard headers", *_FLAGS, source, "-o", target, command="g++")
    (folder / "stdint.h").write_text("#include_next <stdint.h>\n")


def include_path() -> str:
    """The value of ``CPLUS_INCLUDE_PATH`` with which g++ finds the precompiled headers."""
    folders = [os.environ.get("CPLUS_INCLUDE_PATH")]
    # The headers only save time. If g++ does not work, PyPTO reports that itself.
    with contextlib.suppress(RuntimeError):
        folders.insert(0, str(cached(f"control-headers-{digest(_SOURCE, *_FLAGS)}", _make)))
    return os.pathsep.join(filter(None, folders))
