"""The one object that patching leaves on a module.

Pickles of patched models name this module, `Patch`, its constructor's arguments, the ops, and the
methods `forward` and `_apply_gate`. Later releases must open them, so none of these may change.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pypto_ops.patching import guards
from pypto_ops.patching.plan import make_plan


class Patch:
    """Runs a module's methods with `ops`; the module's attributes of those names point here."""

    def __init__(self, module: nn.Module, ops: tuple[str, ...], any_device: bool) -> None:
        # A strong reference would form a cycle, and `del model` would no longer free its weights.
        self.module: Callable[[], Any] = weakref.ref(module)
        self.any_device = any_device
        self.select(ops)

    def select(self, ops: tuple[str, ...]) -> None:
        """Use `ops` from now on. While a pickle loads, only the module's class is known."""
        self.ops = ops
        self.plan = make_plan(type(self.module()), ops, self.any_device)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # No code is stored: a copy checks the formulas of the transformers that loads it.
        return Patch, (self.module(), self.ops, self.any_device)

    def _method(self, module: nn.Module | None, name: str) -> Callable[..., Any]:
        if module is None:
            raise ReferenceError(
                f"this {name} belongs to a patched module that was deleted; keep that module, "
                "or copy it with copy.deepcopy and not copy.copy"
            )
        current: Callable[..., Any] = getattr(type(module), name)
        if guards.kernelized(module):
            return current
        plan = self.plan
        if type(module) is not plan.cls or current is not plan.methods[name].stock:
            # FSDP2 or a parametrisation swapped the class, or another library its method.
            if torch.compiler.is_compiling():
                return current
            self.select(self.ops)
        return self.plan.methods[name].patched

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the module's `forward`."""
        module = self.module()
        return self._method(module, "forward")(module, *args, **kwargs)

    def _apply_gate(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        return self._method(module, "_apply_gate")(module, *args, **kwargs)
