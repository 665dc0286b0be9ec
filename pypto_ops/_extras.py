"""Imports of optional dependencies, with an error that names the extra to install."""

import importlib
import logging
import sys
from types import ModuleType

_EXTRAS = {"pypto": "sim", "matplotlib": "sim", "torch_npu": "npu", "transformers": "models"}
_PLACEHOLDER = logging.NullHandler()


def require(module: str) -> ModuleType:
    package = module.partition(".")[0]
    # Importing pypto turns on debug logging for the whole program, unless it finds a handler.
    if package == "pypto" and package not in sys.modules:
        logging.root.addHandler(_PLACEHOLDER)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}, which comes with the `{_EXTRAS[package]}` extra of pypto_ops: "
            f"pip install --no-build-isolation '.[{_EXTRAS[package]}]' in its source folder",
            name=package,
        ) from error
    finally:
        logging.root.removeHandler(_PLACEHOLDER)
