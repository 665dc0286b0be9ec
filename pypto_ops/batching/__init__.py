"""Rules for `torch.vmap` and DTensor. Both follow from the `axes` that an op declares."""

import importlib
from functools import partial

from pypto_ops._imports import after_import
from pypto_ops.core.op import for_each_op


def _register(rules: str) -> None:
    module = importlib.import_module(f"{__name__}.{rules}")
    for_each_op(lambda op: op.axes and not op.is_composite and module.register(op, op.axes))


_register("vmap")
after_import("torch.distributed.tensor", partial(_register, "dtensor"))
