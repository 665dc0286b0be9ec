"""Installs a plan on a module, removes it, and carries it through copies and pickles.

Pickles hold no code: a module is patched again as it is loaded, with the transformers that is
installed then. They name `restore` (or `Patch`, in format 1), the attribute `leaves.MARK`, and the
ops; the fused loss is stored as one more op. Old pickles must keep loading, so this module's path,
those names and their arguments never change.

A model with FP8 layers or quantised experts also pickles some classes and functions of
`quantized/` by name (format 3). Those keep their names and fields too. tests/patching/data has a
pickle of each format.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType

from torch import nn

from pypto_ops.patching import classes, leaves, rules
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.plan import Plan, method_for, plan_for
from pypto_ops.patching.reach import is_dispatcher, reached
from pypto_ops.patching.reader import source
from pypto_ops.patching.rule import PLAN, Options

# What a patched module holds: a plan, or the mark of one of torch's layers.
Held = Plan | leaves.Mark


def _change_class(module: nn.Module, base: type[nn.Module], plan: Plan) -> None:
    """Change the module's class, and rebind the methods that wrappers on the instance have saved.

    accelerate's hooks save the method in an attribute, TRL's in a closure, and expert parallelism
    in a dispatcher object.
    """
    module.__class__ = classes.with_base(type(module), base)
    methods = {getattr(plan.stock, name): getattr(base, name) for name in plan.methods}

    of_classes = [vars(cls).get(name) for cls in type(module).__mro__ for name in plan.methods]

    def rebound(held: object) -> object:
        if isinstance(held, MethodType) and held.__self__ is module:
            new = (
                methods.get(source.stock(held.__func__))
                if isinstance(held.__func__, FunctionType)
                else None
            )
            return MethodType(new, module) if new else held
        if isinstance(held, FunctionType):
            return methods.get(source.stock(held), held)
        return held

    def rebind_attributes(holder: object) -> None:
        vars(holder).update({key: rebound(held) for key, held in vars(holder).items()})

    rebind_attributes(module)
    for name in plan.methods.keys() & vars(module).keys():
        for each in reached(vars(module)[name], module):
            if is_dispatcher(each):
                rebind_attributes(each)
            elif type(each) is FunctionType and not (
                each in of_classes or each in source.STANDS_FOR
            ):
                for cell in source.cells(each).values():
                    cell.cell_contents = rebound(cell.cell_contents)
                rebind_attributes(each)


def _inherited_reduce(cls: type) -> Callable[[nn.Module, int], object]:
    """Return the `__reduce_ex__` that ours overrides. Ours may appear more than once in the MRO."""
    found = [vars(base)["__reduce_ex__"] for base in cls.__mro__ if "__reduce_ex__" in vars(base)]
    return next(each for each in found[found.index(_reduce) :] if each is not _reduce)


def _reduce(module: nn.Module, protocol: int) -> object:
    # The plan is left out, and is rebuilt when the copy is loaded.
    cls, plan = declared_class(type(module)), vars(module).get(PLAN)
    bare = object.__new__(cls)
    vars(bare).update({name: value for name, value in vars(module).items() if name != PLAN})
    # A class with its own pickling keeps it, so its copies are not patched.
    inherited = _inherited_reduce(type(module))
    if cls.__reduce__ is not object.__reduce__ or inherited is not object.__reduce_ex__:
        return inherited(bare, protocol)
    if not isinstance(state := module.__getstate__(), dict):
        return object.__new__, (cls,), bare.__getstate__()
    state = {name: value for name, value in state.items() if name != PLAN}
    return restore, (cls, *(plan.options if plan else Options(()))), state


def install(module: nn.Module, held: Held) -> None:
    """Give an unpatched module its plan or its mark."""
    if not isinstance(held, Plan):
        vars(module)[leaves.MARK] = held
        return
    stock: type = held.stock
    subclass = classes.subclass(stock, _reduce)
    for name in held.methods:
        classes.add_method(subclass, name, method_for)
    _change_class(module, subclass, held)
    vars(module)[PLAN] = held
    for attach in held.attachments:
        attach(module, True)


def remove(module: nn.Module) -> None:
    """Undo `install`. Without the plan, a method that some wrapper still holds runs as stock."""
    vars(module).pop(leaves.MARK, None)
    if plan := vars(module).pop(PLAN, None):
        for attach in plan.attachments:
            attach(module, False)
        _change_class(module, declared_class(type(module)), plan)


def snapshot(model: nn.Module) -> dict[nn.Module, Held]:
    found = ((m, vars(m).get(PLAN) or vars(m).get(leaves.MARK)) for m in model.modules())
    return {module: held for module, held in found if held}


def put_back(model: nn.Module, earlier: dict[nn.Module, Held]) -> None:
    """Make `model` what it was when `snapshot` gave `earlier`."""
    for module in model.modules():
        remove(module)
    for module, held in reversed(earlier.items()):
        install(module, held)


def has_work(plan: Plan) -> bool:
    return bool(plan.methods or plan.attachments)


def _adopt(module: nn.Module, options: Options) -> bool:
    """Patch the descendants of `module` that contain patched modules, and tell whether any do.

    Pickles of formats 1 and 2 store no options for a module that only calls torch's layers or looks
    for packed documents.
    """
    found = False
    for child in module.children():
        if PLAN in vars(child) or leaves.MARK in vars(child):
            found = True
        elif _adopt(child, options):
            found = True
            plan = plan_for(child, rules.choose(options))
            if has_work(plan) and not leaves.is_adapter(child):
                install(child, plan)
    return found


@functools.cache
def _loading(cls: type[nn.Module], options: Options) -> type[nn.Module]:
    """Return a subclass whose instances patch themselves once their state is restored."""

    def set_state(module: nn.Module, state: dict[str, object]) -> None:
        module.__class__ = cls
        module.__setstate__({k: v for k, v in state.items() if not isinstance(v, Patch)})
        if not leaves.kind_of(module):
            _adopt(module, options)
            install(module, plan_for(module, rules.choose(options)))
        elif mark := leaves.mark_for(module, options):
            install(module, mark)

    return classes.derived(cls, {"__setstate__": set_state})


def restore(cls: type, ops: tuple[str, ...], any_device: bool) -> nn.Module:
    return object.__new__(_loading(cls, Options(ops, any_device)))


class Patch:
    """What the pickles of format 1 hold, as a module's `_pypto_patch` and for its methods."""

    def __init__(self, module: nn.Module, ops: tuple[str, ...], any_device: bool) -> None:
        self.forward = self._apply_gate = self
        cls: type = type(module)
        module.__class__ = _loading(cls, Options(ops, any_device))
