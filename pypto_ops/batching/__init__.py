"""Rules for `torch.vmap` and DTensor. Both follow from one table of each op's independent axes."""

import importlib

from pypto_ops._imports import after_import
from pypto_ops.batching import vmap

vmap.register()
after_import(
    "torch.distributed.tensor",
    lambda: importlib.import_module("pypto_ops.batching.dtensor").register(),
)
