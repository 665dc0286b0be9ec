"""Finds out whether a call still reaches a function through the wrappers of other libraries.

It searches what each wrapper refers to, such as its closure, and runs nothing.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType

from torch import nn

from pypto_ops.patching.reader import source


def is_dispatcher(thing: object) -> bool:
    """Tell whether this is transformers' dispatcher, which sends tokens to each rank's experts."""
    return "experts_forward" in getattr(thing, "__dict__", ())


def _held(thing: object, module: nn.Module | None) -> Iterator[object]:
    if isinstance(thing, MethodType):
        yield thing.__func__
    elif isinstance(thing, functools.partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif source.stock(thing) is not thing:
        yield source.stock(thing)
    elif isinstance(thing, FunctionType):
        names = thing.__code__.co_names
        yield from (cell.cell_contents for cell in source.cells(thing).values())
        yield from (*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values())
        yield from (thing.__globals__.get(name) for name in names if not source.is_library(thing))
        yield from (vars(module).get(name) for name in names if module is not None)
        # The module's methods. `forward` more likely belongs to a child, except after `type(self)`.
        methods = (n for n in names if (n != "forward" or "type" in names) and module is not None)
        yield from (inspect.getattr_static(type(module), name, None) for name in methods)
        if "super" in names and module is not None:
            yield from (getattr(base, thing.__name__, None) for base in type(module).__mro__[1:])
    elif is_dispatcher(thing):
        yield from vars(thing).values()
    elif not hasattr(thing, "_modules"):
        yield from (getattr(thing, name, None) for name in ("__wrapped__", "model_forward"))


def reached(start: object, module: nn.Module | None = None) -> Iterator[object]:
    """Yield `start` and each callable that it refers to. `start` may be a method of `module`."""
    waiting, seen = [start], set()
    while waiting:
        if id(thing := waiting.pop()) in seen or not callable(thing) or isinstance(thing, type):
            continue
        seen.add(id(thing))
        yield thing
        waiting += _held(thing, module)


def reaches(
    start: object, is_wanted: Callable[[FunctionType], bool], module: nn.Module | None = None
) -> bool:
    """Tell whether `start` is, or refers to, a function for which `is_wanted` is true."""
    return any(isinstance(x, FunctionType) and is_wanted(x) for x in reached(start, module))
