"""Imports of optional dependencies, with an error that names the extra to install."""

import importlib
from types import ModuleType

_EXTRAS = {"pypto": "sim", "matplotlib": "sim", "torch_npu": "npu", "transformers": "models"}


def require(module: str) -> ModuleType:
    package = module.partition(".")[0]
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
