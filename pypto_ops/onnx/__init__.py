"""Under `torch.onnx.export`, each op becomes the ATen ops of its reference."""

import importlib

from pypto_ops._imports import after_import
from pypto_ops.core.op import for_each_op


def _register() -> None:
    for_each_op(importlib.import_module(f"{__name__}.expansion").register)


after_import("onnxscript", _register)  # The exporter imports it before it traces.
