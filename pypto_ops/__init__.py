"""PyTorch ops with PyPTO kernels for Ascend NPUs and tuned CPU kernels: `torch.ops.pypto.*`."""

from pypto_ops import _imports, _pypto_logging

_pypto_logging.keep_quiet()

# `check` needs no torch, and `doctor` must run when torch or the C++ library does not load.
if not _imports.is_starting_command_line():
    from pypto_ops import batching as batching
    from pypto_ops import nn as nn
    from pypto_ops import onnx as _onnx  # noqa: F401
    from pypto_ops import ops as ops
    from pypto_ops import sim as sim
    from pypto_ops.compile.explain import explain
    from pypto_ops.core import flops as _flops  # noqa: F401
    from pypto_ops.core.define import define_op
    from pypto_ops.npu import dispatch as _dispatch  # noqa: F401
    from pypto_ops.npu.entries import list_kernel
    from pypto_ops.npu.launch import launch
    from pypto_ops.npu.records import Unsupported, record
    from pypto_ops.override import override_aten
    from pypto_ops.patching.engine import patch, report, unpatch
    from pypto_ops.patching.on_load import patch_on_load
    from pypto_ops.patching.tuning import tune

__all__ = [
    "Unsupported",
    "define_op",
    "explain",
    "launch",
    "list_kernel",
    "override_aten",
    "patch",
    "patch_on_load",
    "record",
    "report",
    "tune",
    "unpatch",
]
