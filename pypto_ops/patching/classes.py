"""Makes the subclass that holds a patched module's methods. Each stock class has one.

The methods could not live anywhere else. On the stock class they would affect models that nobody
patched. On the instance, the `kernels` package deletes `forward` in `train()`, accelerate and
compressed-tensors wrap and rebind it, and `copy.copy` shares it.

The subclass goes below those of FSDP2 and parametrisations, which expect to be outermost. Its
methods are plain functions, because Dynamo does not trace a descriptor in place of `forward`. Its
metaclass forwards assignments to the stock class, so `type(module).forward = f` works as in stock.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source

T = TypeVar("T")

# The attribute in which a subclass of ours names its stock class.
_STOCK = "_pypto_stock"
_ABSENT = object()
_OWN_TO_A_CLASS = "__abstractmethods__", "__bases__", "__slotnames__", "_abc_impl"


def is_wrapper(cls: type) -> bool:
    """Tell whether FSDP2 or a parametrisation has put this class over its last base."""
    name = cls.__name__
    if not name.startswith(("FSDP", "Parametrized")):
        return False
    return name.removeprefix("FSDP").removeprefix("Parametrized") == cls.__bases__[-1].__name__


def declared_class(cls: type[T]) -> type[T]:
    """Return `cls` without the subclasses that we, FSDP2 and parametrisations have put on it."""
    if _STOCK in cls.__dict__:
        return getattr(cls, _STOCK)
    return declared_class(cls.__bases__[-1]) if is_wrapper(cls) else cls


def stock_class(module: object) -> type:
    """Return the class that `module` would have if it were not patched."""
    cls = type(module)
    return getattr(cls, _STOCK) if _STOCK in cls.__dict__ else cls


class Standing:
    """Tracks which stock function one of our methods replaces.

    Normally that is whichever function the stock class has now. If someone installs a wrapper that
    calls our method, the method is `pinned` to the old function, or the two would recurse forever.
    """

    def __init__(self, sub: type, name: str, make: Callable[[Standing], FunctionType]) -> None:
        self.sub, self.cls, self.name, self.make = sub, getattr(sub, _STOCK), name, make
        self.first = source.function_of(getattr(self.cls, name))
        self.last: Callable[..., object] = self.first
        self.pinned: Callable[..., object] | None = None
        inner = make(self)
        # torch.compile counts its compilations by code object, so each class gets its own.
        inner.__code__ = inner.__code__.replace()
        self.method = _outermost(self.first, inner)
        with contextlib.suppress(source.Unreadable):
            vars(inner)["__wrapped__"] = bottom = _likeness(self.first, self.method)
            source.STANDS_FOR[bottom] = self
        source.STANDS_FOR[self.method] = source.STANDS_FOR[inner] = self

    def function(self) -> Callable[..., object]:
        if self.pinned is None and (current := getattr(self.cls, self.name)) is not self.last:
            self.notice(current)
        return self.pinned or self.last

    def notice(self, current: Callable[..., object]) -> None:
        """Record a function that was assigned to the stock class. It may wrap this very method."""
        before, self.last = self.last, current
        if reaches(current, lambda function: _standing(function) is self):
            self.pinned = before
            _install(self.sub, self.name, self.make)


def _standing(function: object) -> Standing | None:
    return source.STANDS_FOR.get(function) if isinstance(function, FunctionType) else None


def _outermost(stock: FunctionType, method: FunctionType) -> FunctionType:
    """Give our method a copy of transformers' checkpointing wrapper, if `stock` is one. That
    wrapper acts only when it is itself the class's method."""
    cells = source.cells(stock)
    own = [name for name, cell in cells.items() if cell.cell_contents is stock]
    if not (own and (inner := source.inner_cells(stock))):
        return method
    values = dict.fromkeys((*inner, *own), method)
    wrapper = source.with_cells(stock, stock.__code__.replace(), values)
    for name in own:
        source.cells(wrapper)[name].cell_contents = wrapper
    functools.update_wrapper(wrapper, method)
    return wrapper


def _likeness(stock: FunctionType, method: FunctionType) -> FunctionType:
    """Return a function that calls `method`, but has the signature and the source of `stock`.

    Tools follow `__wrapped__` to inspect those, and accelerate also calls what it finds there.
    """
    inner = source.layers(stock)[-1]
    tree = copy.copy(source.definition(inner))
    given = tree.args
    if not (given.posonlyargs or given.args):
        raise source.Unreadable(f"{tree.name} has no named parameter for its module")
    first, *names = (each.arg for each in (*given.posonlyargs, *given.args))
    by_position = given.vararg or len(given.posonlyargs) > 1
    args = [first, *(name if by_position else f"{name}={name}" for name in names)]
    args += [f"*{given.vararg.arg}"] if given.vararg else []
    args += [f"{each.arg}={each.arg}" for each in given.kwonlyargs]
    args += [f"**{given.kwarg.arg}"] if given.kwarg else []
    tree.body = [source.statement(f"return _pypto_method({', '.join(args)})", tree.body[0])]
    likeness = source.rebuild(inner, tree, {"_pypto_method": method})
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(likeness, name, getattr(inner, name))
    return likeness


def _install(sub: type, name: str, make: Callable[[Standing], FunctionType]) -> None:
    if isinstance(inspect.getattr_static(getattr(sub, _STOCK), name, None), FunctionType):
        type.__setattr__(sub, name, Standing(sub, name, make).method)
    elif name in vars(sub):
        type.__delattr__(sub, name)


def add_method(sub: type, name: str, make: Callable[[Standing], FunctionType]) -> None:
    """Give `sub` the method that `make` returns, unless it has one for the same function."""
    old = _standing(vars(sub).get(name))
    if old is None or old.function() is not old.first:
        _install(sub, name, make)


# The values that assignments through a subclass have replaced, by stock class and name.
_REPLACED: dict[tuple[type, str], list[object]] = {}


def _assign(sub: type, name: str, value: object) -> None:
    """Do what the assignment would if the module's class were the stock one."""
    cls, old, new = getattr(sub, _STOCK), _standing(vars(sub).get(name)), _standing(value)
    if old is None:
        _REPLACED.setdefault((cls, name), []).append(vars(cls).get(name, _ABSENT))
    else:
        old.pinned = old.function()
    setattr(cls, name, source.stock(value))
    if new is not None and (new.sub, new.name) == (sub, name) and new.method is value:
        new.last, new.pinned = new.function(), None
        type.__setattr__(sub, name, value)
    elif old is not None:
        _install(sub, name, old.make)


@functools.cache
def _metaclass(base: Any) -> type:
    """Return a metaclass that forwards calls, assignments and type tests to the stock class."""

    class StandsForStock(base):
        def __call__(sub, *args: object, **kwargs: object) -> object:
            if _STOCK in sub.__dict__:
                return sub._pypto_stock(*args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __setattr__(sub, name: str, value: object) -> None:
            cls = vars(sub).get(_STOCK)
            if cls is None or name in _OWN_TO_A_CLASS:
                super().__setattr__(name, value)
            else:
                _assign(sub, name, value)

        def __delattr__(sub, name: str) -> None:
            cls = vars(sub).get(_STOCK)
            if cls is None:
                super().__delattr__(name)
            else:
                # `mock.patch` deletes what it took to be inherited, and means the old value.
                old = _REPLACED[cls, name].pop() if _REPLACED.get((cls, name)) else _ABSENT
                delattr(cls, name) if old is _ABSENT else setattr(cls, name, old)

        def __instancecheck__(sub, instance: object) -> bool:
            cls = sub.__dict__.get(_STOCK)
            return super().__instancecheck__(instance) if cls is None else isinstance(instance, cls)

        def __subclasscheck__(sub, other: type) -> bool:
            if (cls := sub.__dict__.get(_STOCK)) is None:
                return super().__subclasscheck__(other)
            return cls in other.__mro__

        def __eq__(sub, other: object) -> bool:
            return sub is other or vars(sub).get(_STOCK, _ABSENT) is other

        # Other libraries cache a wrapper class for each class, so ours needs its own hash.
        __hash__ = base.__hash__

    def reduce(sub: Any) -> Any:
        """A pickle of the subclass itself holds the stock class."""
        is_ours = _STOCK in vars(sub)
        return (operator.getitem, ((getattr(sub, _STOCK),), 0)) if is_ours else sub.__qualname__

    copyreg.pickle(StandsForStock, reduce)
    StandsForStock._pypto_metaclass = True
    return StandsForStock


def derived(
    cls: type[T], members: dict[str, object], metaclass: type[type] | None = None
) -> type[T]:
    """Return a subclass with the name of `cls`, without calling its `__init_subclass__`. That may
    register the class, want arguments, or wrap its forward."""
    members = {
        key: getattr(cls, key) for key in ("__module__", "__qualname__", "__doc__")
    } | members
    try:
        sub = type.__new__(metaclass or type(cls), cls.__name__, (nn.Module,), members)
        sub.__bases__ = (cls,)
    except TypeError:  # The instances of `cls` have slots.
        return (metaclass or type(cls))(cls.__name__, (cls,), members)
    return sub


@functools.cache
def subclass(cls: type[T], reduce: Callable[..., object]) -> type[T]:
    """Return our subclass of `cls`, whose instances are pickled by `reduce`."""
    meta: type[type] = type(cls)
    meta = meta if hasattr(meta, "_pypto_metaclass") else _metaclass(meta)
    return derived(cls, {"__reduce_ex__": reduce, _STOCK: cls}, meta)


# FSDP2's wrapper classes, by their bases and the forward that they wrap.
_SHARDED: dict[tuple[object, ...], type] = {}


def with_base(cls: type[nn.Module], base: type[nn.Module]) -> type[nn.Module]:
    """Return `base` with the wrapper classes of `cls` on top, where their libraries expect them."""
    if not is_wrapper(cls):
        return base
    inner: type[nn.Module] = cls.__bases__[-1]
    bases = *cls.__bases__[:-1], (new := with_base(inner, base))
    members = {name: value for name, value in vars(cls).items() if name != "forward"}
    if not cls.__name__.startswith("FSDP"):  # A parametrised class belongs to one instance.
        return type(cls.__name__, bases, members)
    _SHARDED.setdefault((*cls.__bases__, inner.forward), cls)
    if (key := (*bases, new.forward)) not in _SHARDED:
        _SHARDED[key] = type(cls.__name__, bases, members)
    return _SHARDED[key]
