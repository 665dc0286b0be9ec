"""Builds the C++ libraries with CMake and ninja, against the torch that is installed."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from torch.utils.cpp_extension import include_paths, library_paths


class CMakeBuild(build_ext):
    """Installs everything that CMake builds beside the package's Python files."""

    def run(self) -> None:
        source = Path(__file__).resolve().parent
        package = (
            source if self.inplace or self.editable_mode else Path(self.build_lib)
        ) / "pypto_ops"
        build = source / "build" / f"{sys.implementation.cache_tag}-torch{torch.__version__}"
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "TORCH_INCLUDE_DIRS": ";".join(include_paths()),
            "TORCH_LIBRARY_DIRS": ";".join(library_paths()),
            "TORCH_VERSION": torch.__version__,
            "PYTHON_INCLUDE_DIR": sysconfig.get_path("include"),
            "PYTHON_MODULE_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
            "PYBIND11_INCLUDE_DIR": pybind11.get_include(),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        defines += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", "-S", source, "-B", build, "-GNinja", *defines], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", package.resolve()], check=True)


setup(ext_modules=[Extension("pypto_ops._build", [])], cmdclass={"build_ext": CMakeBuild})
