"""Show versions and devices, and say how to fix a broken installation."""

import argparse
import os
from collections.abc import Iterator

from pypto_ops._versions import BUNDLED_PYPTO, FIRST_BUNDLING_CANN, SIMULATED_PYPTO, release
from pypto_ops.cli.machine import FITTING_HEADERS, Machine, survey

DETAILS = """\
It works even if torch does not import. It checks that:
  - torch imports, and is the version that the library was built for;
  - there is a C++ compiler;
  - the pypto version suits CANN or, without CANN, the simulator.

On a machine with torch_npu or an NPU driver, it also checks that:
  - CANN is installed and recent enough;
  - pypto and torch_npu are installed, and torch_npu matches torch;
  - the pto-isa headers are v9.0.0 or later. Like PyPTO, it looks for
    include/pto under PTO_TILE_LIB_CODE_PATH, or else ASCEND_HOME_PATH;
  - an NPU is visible.

exit status:
  0 if there is no problem, and 1 otherwise
"""

_OLDEST_CANN = (8, 5, 0)
_SET_UP_CANN = "install CANN 9.0 or later, then: source /usr/local/Ascend/ascend-toolkit/set_env.sh"
_FITTING = f"{SIMULATED_PYPTO} for the simulator or CANN up to 9.0; {BUNDLED_PYPTO} for CANN 9.1 on"
_INSTALL_NPU = "in the source folder of pypto_ops: pip install '.[npu]'"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: argparse.Namespace) -> int:
    # Without CANN, an installed torch_npu makes `import torch` itself fail.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    machine = survey()
    rows = {
        "python": f"{machine.python} on {machine.platform}",
        **{name: version or "not installed" for name, version in machine.packages.items()},
        "built for": machine.built_for or "not built",
        "instruction set": machine.instruction_set or "unknown",
        "C++ compiler": machine.compiler or "not found",
        "CANN": f"{machine.cann_version or 'found'} in {machine.cann}" if machine.cann else "none",
        "pto-isa": f"{machine.headers_state} in {machine.headers}" if machine.headers else "none",
        "supported pypto": _FITTING,
        "NPU driver": machine.driver or "none",
        "devices": ", ".join(machine.devices) or "none",
    }
    for label, value in rows.items():
        print(f"{label:<17}{value}")
    problems = list(diagnose(machine))
    for problem, fix in problems:
        print(f"\nproblem: {problem}\n    fix: {fix}")
    if not problems:
        print("\nNo problem found.")
    return 1 if problems else 0


def diagnose(machine: Machine) -> Iterator[tuple[str, str]]:
    """Yields each problem with its fix."""
    if machine.torch_error:
        yield f"torch does not import: {machine.torch_error}", "pip install --force-reinstall torch"
    elif machine.library_error:
        yield (
            f"the ops do not load: {machine.library_error.partition(' Rebuild')[0]}",
            "in the source folder: pip install --no-deps --force-reinstall .",
        )
    if not machine.compiler:
        yield (
            "there is no C++ compiler, which the simulator, torch.compile and a rebuild need",
            "install g++ 11 or later (apt install g++), or name another in CXX",
        )
    if machine.packages["torch_npu"] or machine.driver:
        yield from _diagnose_npu(machine)
    if pypto := machine.packages["pypto"]:
        yield from _diagnose_pypto(pypto, machine)


def _diagnose_pypto(pypto: str, machine: Machine) -> Iterator[tuple[str, str]]:
    install = f"pip install pypto=={SIMULATED_PYPTO}"
    if not machine.cann:
        if pypto != SIMULATED_PYPTO:
            yield f"the simulator does not run on pypto {pypto}", install
    elif release(pypto) not in map(release, (SIMULATED_PYPTO, BUNDLED_PYPTO)):
        yield f"the launcher does not support pypto {pypto}", f"use {_FITTING}"
    elif machine.cann_version:
        bundles = release(machine.cann_version) >= FIRST_BUNDLING_CANN
        if bundles != (release(pypto) == release(BUNDLED_PYPTO)):
            yield (
                f"pypto {pypto} does not work with CANN {machine.cann_version}",
                "pip uninstall pypto, so that Python finds CANN's own" if bundles else install,
            )


def _diagnose_npu(machine: Machine) -> Iterator[tuple[str, str]]:
    torch, torch_npu = machine.packages["torch"], machine.packages["torch_npu"]
    mismatched = bool(torch and torch_npu and release(torch) != release(torch_npu))
    if not machine.cann and torch_npu:
        yield (
            "CANN is missing (see ASCEND_HOME_PATH), so torch_npu breaks `import torch`",
            f"{_SET_UP_CANN}\n         or, with no NPU: export TORCH_DEVICE_BACKEND_AUTOLOAD=0",
        )
    elif not machine.cann:
        yield "there is an NPU driver, but CANN is missing", _SET_UP_CANN
    elif machine.cann_version and release(machine.cann_version) < _OLDEST_CANN:
        yield f"CANN {machine.cann_version} is too old for PyPTO", _SET_UP_CANN
    elif machine.headers_state != FITTING_HEADERS:
        yield (
            f"the pto-isa headers in {machine.headers} are {machine.headers_state}, so no kernel "
            "would compile",
            f"install CANN 9.0 or later, or set PTO_TILE_LIB_CODE_PATH to a clone of pto-isa "
            f"{FITTING_HEADERS}",
        )
    if mismatched:
        wanted = ".".join(map(str, release(str(torch))))
        yield (
            f"torch_npu {torch_npu} does not match torch {torch}",
            f"pip install 'torch_npu=={wanted}.*'",
        )
    for package in ("torch_npu", "pypto"):
        if not machine.packages[package]:
            yield f"the NPU kernels need {package}, which is not installed", _INSTALL_NPU
    if torch_npu and machine.cann and not mismatched and len(machine.devices) == 1:
        yield (
            f"torch_npu finds no device: {machine.npu_error or 'the device count is 0'}",
            "check the driver with `npu-smi info`, and that ASCEND_RT_VISIBLE_DEVICES hides none",
        )
