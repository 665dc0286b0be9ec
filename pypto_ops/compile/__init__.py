"""torch.compile support. All use of Dynamo's and Inductor's private API is in this package."""

from pypto_ops._imports import after_import
from pypto_ops.core.op import for_each_op


def _add_cache_key() -> None:
    from pypto_ops.compile import cache

    cache.register()


def _add_lowerings() -> None:
    from pypto_ops.compile import lowerings

    for_each_op(lowerings.register)


# Importing Inductor takes seconds, so wait until something else does.
after_import("torch._inductor.lowering", _add_cache_key)
after_import("torch._inductor.lowering", _add_lowerings)
