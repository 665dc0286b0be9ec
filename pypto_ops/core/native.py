"""Loads the C++ library, after checking that it was built for this torch."""

from pathlib import Path

import torch

from pypto_ops._imports import after_import

_REBUILD = "Rebuild it from its source folder: pip install --no-deps --force-reinstall ."

try:
    import pypto_ops._build as build
except ModuleNotFoundError as error:
    raise ImportError(f"pypto_ops has not been built for this Python. {_REBUILD}") from error

# The CPU and CUDA builds of one release, 2.13.0+cpu and 2.13.0+cu130, share their C++ interface.
if build.torch_version.partition("+")[0] != torch.__version__.partition("+")[0]:
    raise ImportError(
        f"pypto_ops was built for torch {build.torch_version}, "
        f"but torch {torch.__version__} is installed. {_REBUILD}"
    )

torch.ops.load_library(str(Path(build.__file__).with_name("libpypto_ops.so")))

# Otherwise an AOTInductor package that is loaded later would abort the process. csrc/symbols.h says
# why.
after_import("pypto", lambda: build.hide_standard_templates("libtile_fwk_"))

# Private entry points: those of processor.cpp and dispatch.cpp in csrc/ops, and hooks for tests.
native = torch.ops._pypto_ops
