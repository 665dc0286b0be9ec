"""Rules for `torch.vmap` and DTensor. Both follow from one table of each op's independent axes."""

import importlib
from functools import partial

import pypto_ops.ops  # noqa: F401
from pypto_ops._imports import after_import
from pypto_ops.core.op import OPS

_OPS = [op for op in OPS.values() if op.overload.namespace == "pypto"]


def _register(rules: str) -> None:
    module = importlib.import_module(f"{__name__}.{rules}")
    for op in _OPS:
        module.register(op)


_register("vmap")
after_import("torch.distributed.tensor", partial(_register, "dtensor"))
