"""Imports of optional dependencies, with an error that names the extra to install."""

import importlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

_EXTRAS = {"pypto": "sim", "matplotlib": "sim", "torch_npu": "npu", "transformers": "models"}


def require(module: str) -> ModuleType:
    package = module.partition(".")[0]
    is_first = package == "pypto" and package not in sys.modules
    if is_first and not os.environ.get("PYPTO_HOME") and not _home_takes_pypto():
        os.environ["PYPTO_HOME"] = str(spare_home())
        os.environ.setdefault("ASCEND_PROCESS_LOG_PATH", str(spare_home()))  # Else ~/ascend.
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}, which comes with the `{_EXTRAS[package]}` extra of pypto_ops: "
            f"pip install '.[{_EXTRAS[package]}]' in its source folder",
            name=package,
        ) from error


def _home_takes_pypto() -> bool:
    """Importing pypto makes a folder in ``~/.pypto/run``, and aborts the process if it cannot."""
    runs = Path(f"{os.environ.get('HOME', '')}/.pypto/run")
    nearest = next(path for path in (runs, *runs.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def spare_home() -> Path:
    """A folder for files whose usual folder is read-only. It lasts until the process ends."""
    return Path(_temporary_folder().name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pypto-", ignore_cleanup_errors=True)
