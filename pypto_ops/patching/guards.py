"""Checks that a patched layer makes on every call, since a model may change after patching.

They run while decoding and under torch.compile, so they are few, cheap and traceable.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

# The attribute in which a patched module keeps its `Patch`. Pickles hold this name.
PATCH_ATTRIBUTE = "_pypto_patch"

# Classes, each with the forward that it had when its formula was recognised.
Known = tuple[tuple[type, Callable[..., Any]], ...]


def hooked(module: nn.Module) -> bool:
    """Tell whether `module` has hooks of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def kernelized(module: nn.Module) -> bool:
    """Tell whether the `kernels` package replaced one of the functions that `module` calls."""
    if "_kernel_funcs" in module.__dict__:
        for function in module.__dict__["_kernel_funcs"].values():
            if "forward" in function.__dict__:
                return True
    return False


def is_known(module: nn.Module, known: Known) -> bool:
    """Tell whether `module`'s class is one of `known`, and unchanged."""
    for cls, forward in known:
        if type(module) is cls:
            return type(module).forward is forward
    return False


def overridden(module: nn.Module) -> bool:
    """Tell whether someone else set a forward on this instance."""
    if "forward" not in module.__dict__:
        return False
    owner = getattr(module.forward, "__self__", module)
    return owner is not module.__dict__.get(PATCH_ATTRIBUTE)


def can_bypass(module: nn.Module, known: Known) -> bool:
    """Tell whether calling `module` would compute a known formula and do nothing else."""
    return is_known(module, known) and not (
        hooked(module)
        or overridden(module)
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    )
