"""A kernel variant as PyPTO compiles it for an NPU: its control program and its tasks' C++."""

import errno
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pypto_ops._extras import require
from pypto_ops._versions import check_simulated_pypto
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _rules
from pypto_ops.sim._cache import cached, digest
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._fingerprint import fingerprint
from pypto_ops.sim._host_build import task_library
from pypto_ops.sim._worker import run_once

# Increase this when the output of `_generate` changes, to invalidate the cache.
_FORMAT = "1"


@dataclass(frozen=True)
class Program:
    name: str
    folder: Path

    @property
    def control(self) -> Path:
        return self.folder / "program.bin"

    @property
    def source(self) -> str:
        return (self.folder / "tasks.cpp").read_text()

    @property
    def largest_task(self) -> int:
        return _rules.largest_task(self.source)

    @cached_property
    def tasks(self) -> Path:
        return task_library(self.name, self.source)


def program_for(call: KernelCall) -> Program:
    """Raises `Refused` if a pass of PyPTO's compiler refuses the kernel, or it breaks a rule."""

    def save(folder: Path) -> None:
        control, source = generated or run_once(_generate, call, values=False)
        folder.mkdir()
        Program(call.kernel.__name__, folder).control.write_bytes(control)
        (folder / "tasks.cpp").write_text(source)

    check_simulated_pypto()
    generated = None
    if (name := fingerprint(call)) is None:
        generated = run_once(_generate, call, values=False)
        name = digest(generated[0].hex(), generated[1])
    program = Program(call.kernel.__name__, cached(f"programs/{digest(_FORMAT, name)}", save))
    _rules.check_source(call, program.source)
    return program


def _generate(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, object]
) -> tuple[bytes, str]:
    # PyPTO generates the tasks only if it finds CANN, so give it an empty one. This stage stops
    # before any of CANN's tools would run.
    Path("cann/include/pto").mkdir(parents=True)
    os.environ["ASCEND_HOME_PATH"] = str(Path("cann").absolute())
    require("pypto").pypto_impl.SetPassDefaultConfig("print_program", True)
    with compiled(kernel, buffers, constants, "CODEGEN_INSTRUCTION") as (_, folder):
        control = (folder / "program.tifwkbin").read_bytes()
        # PyPTO ignores failed writes, and truncated files must not be cached.
        if not control or not shutil.disk_usage(folder).free:
            raise OSError(errno.ENOSPC, "PyPTO could not write its files", str(folder))
        symbols = (folder / "kernel_aicpu" / "expression_0.h").read_text()
        positions = re.findall(r"^#define (?:ARG|INDEX|VALUE)_.*\n", symbols, re.MULTILINE)
        tasks = dict(_for_the_host(file.read_text()) for file in folder.glob("kernel_aicore/*.cpp"))
        source = "".join([*positions, *(tasks[name] for name in sorted(tasks))])
        return control, source


def _for_the_host(file: str) -> tuple[str, str]:
    """Extracts a generated file's function, and renames it to the hash that the scheduler uses."""
    (name,) = re.findall(r"^// funcHash: (\d+)", file, re.MULTILINE)
    (function,) = re.findall(r"\[aicore\] void \w+(\(.*\n}\n)", file, re.DOTALL)
    return name, f"{_rules.TASK_START}{name}{function}"
