"""The one subclass that a stock class has, in which a patched module finds our methods.

No stock class changes, so a model that nobody patched is never affected. An instance's `forward`
is left to other libraries, which wrap, rebind and delete it.
"""

import contextlib
import copy
import copyreg
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source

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


def declared_class(cls: Any) -> Any:
    """Return `cls` without the subclasses that we, FSDP2 and parametrisations have put on it."""
    if _STOCK in cls.__dict__:
        return cls._pypto_stock
    return declared_class(cls.__bases__[-1]) if is_wrapper(cls) else cls


def stock_class(module: Any) -> Any:
    """Return the class that `module` would have if it were not patched."""
    cls = type(module)
    return cls._pypto_stock if _STOCK in cls.__dict__ else cls


class Standing:
    """Which function one of our methods stands for.

    While it is its subclass's method, that is whichever the stock class has. Once another has taken
    its place it is `pinned`, since that one may call it.
    """

    def __init__(self, sub: Any, name: str, make: Callable[["Standing"], Any]) -> None:
        self.sub, self.cls, self.name, self.make = sub, sub._pypto_stock, name, make
        self.first = self.last = source.stock(getattr(self.cls, name))
        self.pinned: Any = None
        inner = make(self)
        # torch.compile counts its compilations by code object, so each class gets its own.
        inner.__code__ = inner.__code__.replace()
        self.method = _outermost(self.first, inner)
        with contextlib.suppress(source.Unreadable):
            vars(inner)["__wrapped__"] = bottom = _likeness(self.first, self.method)
            source.STANDS_FOR[bottom] = self
        source.STANDS_FOR[self.method] = source.STANDS_FOR[inner] = self

    def function(self) -> Any:
        if self.pinned is None and (current := getattr(self.cls, self.name)) is not self.last:
            self.notice(current)
        return self.pinned or self.last

    def notice(self, current: Any) -> None:
        """Note a function that was put on the stock class. It may wrap this very method."""
        before, self.last = self.last, current
        if reaches(current, lambda function: _standing(function) is self):
            self.pinned = before
            _install(self.sub, self.name, self.make)


def _standing(function: Any) -> Standing | None:
    return source.STANDS_FOR.get(function) if isinstance(function, FunctionType) else None


def _outermost(stock: FunctionType, method: FunctionType) -> FunctionType:
    """transformers checkpoints a layer in a wrapper that acts only if it finds itself to be the
    class's method. So ours gets a copy of that wrapper."""
    cells = source.cells(stock)
    own = [name for name, cell in cells.items() if cell.cell_contents is stock]
    if not (own and (inner := source.inner_cells(stock))):
        return method
    values = dict.fromkeys((*inner, *own), method)
    wrapper = source.with_cells(stock, stock.__code__.replace(), values)
    for name in own:
        source.cells(wrapper)[name].cell_contents = wrapper
    return functools.update_wrapper(wrapper, method)  # type: ignore[return-value]


def _likeness(stock: FunctionType, method: FunctionType) -> FunctionType:
    """Return a function that calls `method`, and has the parameters and the source of `stock`.

    Tools unwrap a method to read these. accelerate also goes on to call what it has unwrapped.
    """
    inner = source.layers(stock)[-1]
    tree = copy.copy(source.definition(inner))
    given = tree.args
    if not (given.posonlyargs or given.args):
        raise source.Unreadable(f"{tree.name} does not name its module")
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


def _install(sub: Any, name: str, make: Callable[[Standing], Any]) -> None:
    if isinstance(inspect.getattr_static(sub._pypto_stock, name, None), FunctionType):
        type.__setattr__(sub, name, Standing(sub, name, make).method)
    elif name in vars(sub):
        type.__delattr__(sub, name)


def add_method(sub: Any, name: str, make: Callable[[Standing], Any]) -> None:
    """Give `sub` the method that `make` returns, unless it has one for the same function."""
    old = _standing(vars(sub).get(name))
    if old is None or old.function() is not old.first:
        _install(sub, name, make)


# What assignments through a subclass have replaced, by the stock class and the name.
_REPLACED: dict[tuple[type, str], list[Any]] = {}


def _assign(sub: Any, name: str, value: Any) -> None:
    """Do what the assignment would if the module's class were the stock one."""
    cls, old, new = sub._pypto_stock, _standing(vars(sub).get(name)), _standing(value)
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
def _metaclass(base: Any) -> Any:
    """Return a metaclass under which code that holds our subclass deals with the stock class."""

    class StandsForStock(base):
        def __call__(sub, *args: Any, **kwargs: Any) -> Any:
            if _STOCK in sub.__dict__:
                return sub._pypto_stock(*args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __setattr__(sub, name: str, value: Any) -> None:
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

        # Other libraries keep a class of their own for each class, and must tell ours apart.
        __hash__ = base.__hash__

    def reduce(sub: Any) -> Any:
        """A pickle of the subclass itself holds the stock class."""
        is_ours = _STOCK in vars(sub)
        return (operator.getitem, ((sub._pypto_stock,), 0)) if is_ours else sub.__qualname__

    copyreg.pickle(StandsForStock, reduce)
    StandsForStock._pypto_metaclass = True
    return StandsForStock


def derived(cls: Any, members: dict[str, Any], metaclass: Any = None) -> Any:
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
def subclass(cls: Any, reduce: Callable[..., Any]) -> Any:
    """Return our subclass of `cls`, whose instances are pickled by `reduce`."""
    meta: Any = type(cls)
    meta = meta if hasattr(meta, "_pypto_metaclass") else _metaclass(meta)
    return derived(cls, {"__reduce_ex__": reduce, _STOCK: cls}, meta)


# FSDP2's classes, by their bases and the forward that they were made over.
_SHARDED: dict[tuple[Any, ...], type] = {}


def with_base(cls: Any, base: Any) -> Any:
    """Return `base` under the wrappers of `cls`. Their libraries expect them to be outermost."""
    if not is_wrapper(cls):
        return base
    bases = *cls.__bases__[:-1], with_base(cls.__bases__[-1], base)
    members = {name: value for name, value in vars(cls).items() if name != "forward"}
    if not cls.__name__.startswith("FSDP"):  # A parametrised class belongs to one instance.
        return type(cls.__name__, bases, members)
    _SHARDED.setdefault((*cls.__bases__, cls.__bases__[-1].forward), cls)
    if (key := (*bases, bases[-1].forward)) not in _SHARDED:
        _SHARDED[key] = type(cls.__name__, bases, members)
    return _SHARDED[key]
