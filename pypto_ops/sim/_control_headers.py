"""The standard headers of PyPTO's control programs, precompiled.

PyPTO runs ``g++`` on several small files for each variant, and most of that time goes to these
headers. Each file starts with ``stdint.h``, and g++ takes a precompiled header of that name if it
finds one that suits its version and flags. It reads the real headers otherwise.
"""

import contextlib
import os
import platform
from pathlib import Path

from pypto_ops.sim._cache import cached, compile_cxx, digest

_SOURCE = "#include <stdint.h>\n#include <atomic>\n#include <vector>\n"
# As PyPTO gives them.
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
    """The value of ``CPLUS_INCLUDE_PATH`` under which g++ finds them."""
    folders = [os.environ.get("CPLUS_INCLUDE_PATH")]
    # They only save time. If g++ does not work, PyPTO will say so.
    with contextlib.suppress(RuntimeError):
        folders.insert(0, str(cached(f"control-headers-{digest(_SOURCE, *_FLAGS)}", _make)))
    return os.pathsep.join(filter(None, folders))
