"""torch.compile support. All contact with Dynamo's and Inductor's private API is in here."""

from pypto_ops._imports import after_import


def _extend_inductor() -> None:
    from pypto_ops.compile import cache, lowerings, scheduling

    lowerings.register()
    scheduling.register()
    cache.register()


# Importing Inductor takes seconds, so wait until something else does.
after_import("torch._inductor.lowering", _extend_inductor)
