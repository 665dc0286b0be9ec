"""Puts a plan on a module, takes it off, and carries it through copies and pickles.

A patched module's class is a private subclass of its own, with the same name. The instance's
`forward` is left to other libraries, which wrap, rebind and delete it.

Pickles name this module, `restore` and `Patch`, so their arguments never change.
"""

import functools
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from pypto_ops.patching.guards import PLAN
from pypto_ops.patching.patterns import Options
from pypto_ops.patching.plan import Plan, declared_class, is_wrapper, plan_for
from pypto_ops.patching.source import STOCK


def _subclass(cls: Any, **members: Any) -> Any:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls)(cls.__name__, (cls,), names | members | {"_pypto_stock": cls})


def _with_base(cls: Any, base: Any) -> Any:
    """Return `base` under the wrappers of `cls`. Their libraries expect them to be outermost."""
    if not is_wrapper(cls):
        return base
    bases = *cls.__bases__[:-1], _with_base(cls.__bases__[-1], base)
    return type(cls)(cls.__name__, bases, {k: v for k, v in vars(cls).items() if k != "forward"})


def _change_class(module: nn.Module, base: Any, plan: Plan) -> None:
    module.__class__ = _with_base(type(module), base)
    # A wrapper, such as accelerate's, keeps the method that it wraps in an attribute.
    methods = {getattr(plan.stock, name): getattr(base, name) for name in plan.methods}
    for key, held in vars(module).items():
        old = held.__func__ if isinstance(held, MethodType) and held.__self__ is module else held
        if isinstance(old, FunctionType) and (new := methods.get(STOCK.get(old, old))):
            vars(module)[key] = new if old is held else MethodType(new, module)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    # No code is stored: a copy is read anew, with the transformers that loads it.
    state = dict(module.__getstate__())
    ops, any_device, _ = state.pop(PLAN).options if PLAN in state else Options(())
    return restore, (declared_class(type(module)), ops, any_device), state


def _attach(module: nn.Module, plan: Plan, is_on: bool) -> None:
    for attach in filter(None, (takeover.attach for takeover in plan.takeovers.values())):
        attach(module, is_on)


def install(module: nn.Module, plan: Plan) -> None:
    """Make an unpatched `module` follow `plan`."""
    if plan.methods and not plan.subclass:
        plan.subclass = _subclass(plan.stock, **plan.methods, __reduce_ex__=_reduce)
        for name in plan.methods:
            method = getattr(plan.subclass, name)  # `__init_subclass__` may have wrapped it.
            # torch.compile counts its compilations by code object, so each class gets its own.
            method.__code__, STOCK[method] = method.__code__.replace(), getattr(plan.stock, name)
    if plan.methods:
        _change_class(module, plan.subclass, plan)
        vars(module)[PLAN] = plan
        _attach(module, plan, True)


def remove(module: nn.Module) -> None:
    """Undo `install`. Without the plan, a method that some wrapper still holds runs as stock."""
    if plan := vars(module).pop(PLAN, None):
        _attach(module, plan, False)
        _change_class(module, declared_class(type(module)), plan)


@functools.cache
def _loading(cls: Any, options: Options) -> Any:
    """Return a subclass whose instances patch themselves once their attributes arrive."""

    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = cls
        module.__setstate__({k: v for k, v in state.items() if not isinstance(v, Patch)})
        install(module, plan_for(module, options))

    return _subclass(cls, __setstate__=set_state)


def restore(cls: Any, ops: tuple[str, ...], any_device: bool) -> nn.Module:
    return object.__new__(_loading(cls, Options(ops, any_device)))


class Patch:
    """What the pickles of release 0.1.0 hold, as a module's `_pypto_patch` and for its methods."""

    def __init__(self, module: Any, ops: tuple[str, ...], any_device: bool) -> None:
        self.forward = self._apply_gate = self
        cls: Any = type(module)
        module.__class__ = _loading(cls, Options(ops, any_device))
