"""Builds the C++ libraries with CMake and ninja, for the torch that the user has installed.

The package then requires exactly that torch, so an installer has no reason to change it.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from setuptools import Extension, setup
from setuptools import __version__ as setuptools_version
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
VERSIONS = runpy.run_path(str(SOURCE / "pypto_ops" / "_versions.py"))
SUPPORTED_TORCH = VERSIONS["SUPPORTED_TORCH"]
release = VERSIONS["release"]

TOOLS = "'setuptools>=77' cmake ninja pybind11"
# Importing torch would take seconds, and fails beside a torch_npu that has no CANN.
PROBE = """
from importlib import metadata, util
print(metadata.version("torch"), util.find_spec("torch").origin)
"""


class Torch(NamedTuple):
    version: str
    folder: Path


def stop(problem: str) -> NoReturn:
    sys.exit(f"\npypto_ops cannot be built: {problem}\n")


def installed_torch() -> Torch:
    # pip isolates a build through PYTHONPATH, so -E shows the environment that it installs into.
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", PROBE], capture_output=True, text=True
        )
        if probe.returncode == 0:
            version, _, origin = probe.stdout.splitlines()[-1].partition(" ")
            return Torch(version, Path(origin).parent)
    stop(
        "it is compiled for the torch that you have, and this build sees none.\n"
        "If you have no torch yet, install the build that suits your machine:\n"
        f"    {installer()} install '{SUPPORTED_TORCH}'\n"
        "If you have one, the installer hides it. Build without isolation:\n"
        f"    {installer()} install {TOOLS}\n"
        f"    {installer()} install --no-build-isolation ."
    )


def installer() -> str:
    """An environment that uv made, for the user or for this build, has no pip."""
    settings = Path(sys.prefix, "pyvenv.cfg")
    return "uv pip" if settings.exists() and "\nuv = " in settings.read_text() else "pip"


def check_torch(torch: Torch) -> None:
    if not VERSIONS["OLDEST_TORCH"] <= release(torch.version)[:2] <= VERSIONS["NEWEST_TORCH"]:
        stop(
            f"it needs {SUPPORTED_TORCH}, and you have {torch.version}. To replace yours:\n"
            f"    {installer()} install '{SUPPORTED_TORCH}'"
        )


def check_tools() -> None:
    if sys.platform != "linux":
        stop("it runs on Linux only.")
    programs = shutil.which("cmake") and shutil.which("ninja")
    if not (programs and find_spec("pybind11") and release(setuptools_version) >= (77,)):
        stop(
            "a build without isolation needs its tools installed, and on PATH:\n"
            f"    {installer()} install {TOOLS}"
        )
    if not shutil.which(shlex.split(os.environ.get("CXX", "").strip() or "c++")[0]):
        stop("it needs g++ 11 or later. Name yours in CXX, or:\n    apt install g++")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        stop("it needs Python's headers:\n    apt install python3-dev")


def requirements(torch: Torch | None) -> dict[str, Any]:
    """Of a build for `torch`, or else of the source, which suits every supported torch."""
    simulated, bundled = VERSIONS["SIMULATED_PYPTO"], VERSIONS["BUNDLED_PYPTO"]
    needed, npu = SUPPORTED_TORCH, ["torch_npu"]
    if torch:
        # The CPU and CUDA builds of one release share their C++ interface.
        needed = f"torch=={torch.version.partition('+')[0]}"
        # Each torch_npu pins a torch, and some pin its CPU build, which `needed` would let in.
        # `===` would keep it out too, but pip 23 cannot parse that in an extra.
        same = f"=={torch.version}" if "+" in torch.version else f"!={torch.version}+cpu"
        paired = ".".join(map(str, release(torch.version)))
        npu = [f"torch_npu=={paired}.*", f"torch{same}"]
    extras = {
        "sim": [f"pypto=={simulated}", "matplotlib"],
        "npu": [f"pypto>={simulated},<={bundled}", *npu],
        "models": ["transformers>=5.6"],
    }
    return {"install_requires": [needed], "extras_require": extras}


class CMakeBuild(build_ext):
    """Installs everything that CMake builds beside the package's Python files."""

    def run(self) -> None:
        import pybind11

        assert TORCH
        root = SOURCE if self.inplace or self.editable_mode else Path(self.build_lib)
        version = runpy.run_path(str(TORCH.folder / "version.py"))["__version__"]
        build = SOURCE / "build" / f"{sys.implementation.cache_tag}-torch{version}"
        headers = TORCH.folder / "include"
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            # CMake would remember the ninja of an isolated build, which is gone by the next.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "TORCH_INCLUDE_DIRS": f"{headers};{headers / 'torch/csrc/api/include'}",
            "TORCH_LIBRARY_DIRS": TORCH.folder / "lib",
            "TORCH_VERSION": version,
            "PYTHON_INCLUDE_DIR": sysconfig.get_path("include"),
            "PYTHON_MODULE_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
            "PYBIND11_INCLUDE_DIR": pybind11.get_include(),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        defines += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        package = (root / "pypto_ops").resolve()
        subprocess.run(["cmake", "-S", SOURCE, "-B", build, "-GNinja", *defines], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", package], check=True)


# These commands only describe or pack the source. Every other stops here, before an installer has
# resolved or downloaded a dependency.
TORCH = None if {"egg_info", "sdist"} & set(sys.argv) else installed_torch()
if TORCH:
    check_torch(TORCH)
    check_tools()

setup(
    ext_modules=[Extension("pypto_ops._build", [])],
    cmdclass={"build_ext": CMakeBuild},
    **requirements(TORCH),
)
