"""Facts about this installation, gathered without assuming that any part of it works."""

import contextlib
import importlib
import os
import platform
import re
import shlex
import shutil
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

_PACKAGES = ("pypto_ops", "torch", "torch_npu", "pypto", "transformers")
FITTING_HEADERS = "v9.0.0 or later"
_DRIVER = Path("/usr/local/Ascend/driver")


@dataclass
class Machine:
    python: str
    platform: str
    packages: dict[str, str | None]
    compiler: str | None = None
    cann: str | None = None
    cann_version: str | None = None
    headers: str | None = None  # Where PyPTO looks for pto-isa.
    headers_state: str = "missing"  # Or "too old", or FITTING_HEADERS.
    driver: str | None = None
    built_for: str | None = None
    instruction_set: str | None = None
    devices: list[str] = field(default_factory=list)
    torch_error: str | None = None
    library_error: str | None = None
    npu_error: str | None = None


def survey() -> Machine:
    machine = Machine(
        platform.python_version(),
        platform.platform(),
        {name: _installed_version(name) for name in _PACKAGES},
        compiler=shutil.which(shlex.split(os.environ.get("CXX", "").strip() or "c++")[0]),
        driver=_version_in(_DRIVER),
    )
    machine.packages["pypto_ops"] = machine.packages["pypto_ops"] or "run from its source folder"
    cann = os.environ.get("ASCEND_HOME_PATH")
    if cann and Path(cann).is_dir():
        machine.cann, machine.cann_version = cann, _version_in(Path(cann, "opp"))
    if root := os.environ.get("PTO_TILE_LIB_CODE_PATH", machine.cann):
        machine.headers = str(Path(root, "include", "pto"))
        machine.headers_state = _state_of_headers(Path(machine.headers))
    with contextlib.suppress(ImportError):
        build = importlib.import_module("pypto_ops._build")
        machine.built_for = f"torch {build.torch_version}, by {build.compiler}"
    machine.torch_error = _import_error("torch")
    if not machine.torch_error:
        _survey_torch(machine)
    return machine


def _survey_torch(machine: Machine) -> None:
    import torch

    machine.devices = [f"cpu ({torch.get_num_threads()} threads)"]
    machine.library_error = _import_error("pypto_ops.core.native")
    if not machine.library_error:
        machine.instruction_set = torch.ops._pypto_ops.isa()
    if machine.packages["torch_npu"] and not hasattr(torch, "npu"):
        machine.npu_error = _import_error("torch_npu")
    if npu := getattr(torch, "npu", None):
        try:
            for index in range(npu.device_count()):
                machine.devices.append(f"npu:{index} ({npu.get_device_name(index)})")
        except RuntimeError as error:
            machine.npu_error = str(error)


def _import_error(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # A broken native library can raise anything.
        return str(error) or repr(error)
    return None


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _state_of_headers(folder: Path) -> str:
    """The headers have no version number, so look for an instruction that v9.0.0 added."""
    try:
        instructions = (folder / "common" / "pto_instr.hpp").read_bytes()
    except OSError:
        return "missing"
    return FITTING_HEADERS if b"TSUBVIEW" in instructions else "too old"


def _version_in(folder: Path) -> str | None:
    """Ascend's packages each keep a `version.info`."""
    try:
        found = re.search(r"^\s*Version=(\S+)", (folder / "version.info").read_text(), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None
