"""Whether a call still gets to a function, through the wrappers that other libraries have added."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from pypto_ops.patching.reader import source


def is_dispatcher(thing: Any) -> bool:
    """Tell whether this is transformers' object that brings tokens to a rank's experts."""
    return "experts_forward" in getattr(thing, "__dict__", ())


def _held(thing: Any, module: Any) -> Iterator[Any]:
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
        # The module's other methods. Any `forward` that it names is more likely a child's.
        methods = (name for name in names if name != "forward" and module is not None)
        yield from (inspect.getattr_static(type(module), name, None) for name in methods)
        if "super" in names and module is not None:
            yield from (getattr(base, thing.__name__, None) for base in type(module).__mro__[1:])
    elif is_dispatcher(thing):
        yield from vars(thing).values()
    elif not hasattr(thing, "_modules"):
        yield from (getattr(thing, name, None) for name in ("__wrapped__", "model_forward"))


def reached(start: Any, module: Any = None) -> Iterator[Any]:
    """Yield `start` and each callable that it holds. It may be a method of `module`."""
    waiting, seen = [start], set()
    while waiting:
        if id(thing := waiting.pop()) in seen or not callable(thing) or isinstance(thing, type):
            continue
        seen.add(id(thing))
        yield thing
        waiting += _held(thing, module)


def reaches(start: Any, is_wanted: Callable[[Any], bool], module: Any = None) -> bool:
    """Tell whether `start` is or holds a wanted function."""
    return any(isinstance(x, FunctionType) and is_wanted(x) for x in reached(start, module))
