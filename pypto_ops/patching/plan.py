"""Builds a module's plan: the methods that it runs once it is patched.

Modules with the same structure, such as a model's decoder layers, share one plan.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from pypto_ops.formulas.operands import is_ordinary
from pypto_ops.patching import guards, leaf_caller, leaves
from pypto_ops.patching.classes import Standing, declared_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy, Used
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import PLAN, Choice, Replacement, Wrapper

# Of torch's own classes, only those in these files call child layers in code that we can read.
_TORCH_PARENTS = "torch.nn.modules.container", "torch.nn.modules.transformer"


class Method(NamedTuple):
    """What runs in place of the function that was `read`, unless its check `fails`.

    `whole` is a rule's replacement for the forward, and `function` is the rewritten copy, which
    runs if `whole` declines. `wrapper` runs around either.
    """

    read: object
    fails: Callable[[nn.Module], object]
    whole: Callable[..., object] | None
    function: Callable[..., object]
    wrapper: Callable[..., object] | None


class Place(NamedTuple):
    """One use of an op in a method. `read` is None for a wrapper, which works with any function."""

    method: str
    read: object
    used: Used


class Plan:
    """The methods of modules like `module`, and the places in them where ops run."""

    def __init__(self, module: nn.Module, choice: Choice) -> None:
        self.stock, self.choice = declared_class(type(module)), choice
        self.options = choice.options
        self.methods: dict[str, Method] = {}
        self.places: list[Place] = []
        self.notes: dict[str, dict[str, set[str]]] = {}
        self.attachments: list[Callable[[nn.Module, bool], None]] = []
        # Why each rule failed, by its op, and why the module's forward could not be read.
        self.failures: dict[str, Unreadable] = {}
        self.unreadable: str | None = None
        if _can_be_subclassed(module):
            self.unreadable = _why_no_subclass(self.stock)
            if self.unreadable is None:
                self._add_methods(module)

    def _add_methods(self, module: nn.Module) -> None:
        whole: tuple[str, Replacement] | None = None
        wrappers: dict[str, tuple[str, Wrapper]] = {}
        for rule in (rule for rule in self.choice.rules if rule.concerns(module)):
            try:
                if not whole and (replacement := rule.replace(module, self.options)):
                    whole = rule.op, replacement
                if wrapper := rule.wrap(module, self.options):
                    wrappers[wrapper.method] = rule.op, wrapper
            except Unreadable as error:
                self.failures[rule.op] = error.with_traceback(None)
            self.attachments += filter(None, [rule.attachment(module)])
        for name in dict.fromkeys((*_own_methods(self.stock), *wrappers)):
            if isinstance(inspect.getattr_static(self.stock, name, None), FunctionType):
                self._add(name, module, whole if name == "forward" else None, wrappers.get(name))

    def _add(
        self, name: str, module: nn.Module, whole: tuple[str, Replacement] | None,
        wrapper: tuple[str, Wrapper] | None,
    ) -> None:  # fmt: skip
        function = read = source.stock(getattr(self.stock, name))
        uses, facts = [Used(whole[0], (whole[1].check,))] if whole else [], []
        try:
            if name in _own_methods(self.stock):
                copy = Copy(read, self.choice, module)
                function, facts, self.notes[name] = copy.function, copy.facts, copy.notes
                uses += copy.uses
                self.failures |= copy.failures
        except Unreadable as error:
            self.unreadable = str(error) if name == "forward" else self.unreadable
        if not (uses or wrapper):
            return
        check = Check([guards.NO_FUNCTION_MODE, *facts])
        self.places += (Place(name, read, Used(op, (check, *checks))) for op, checks in uses)
        if wrapper:
            self.places.append(Place(name, None, Used(wrapper[0], (wrapper[1].check,))))
        calls = whole and whole[1].forward, function, wrapper and wrapper[1].call
        self.methods[name] = Method(read, check.fails, *calls)

    def why_not_reached(self, module: nn.Module, place: Place) -> str | None:
        """Return why a call of the module's method does not get to `place`, if it does not."""
        name, is_installed = place.method, vars(module).get(PLAN) is self

        def is_wanted(function: FunctionType) -> bool:
            if not is_installed:
                return place.read in (None, source.stock(function))
            return function in source.STANDS_FOR and place.read in (None, source.stock(function))

        if not reaches(getattr(module, name), is_wanted, module):
            is_own = name in vars(module)
            return f"its {name} was replaced on {'this instance' if is_own else 'its class'}"
        if place.read is not None and not _is_called(module, name):
            return f"none of its code calls its {name}"
        return next(filter(None, (check.why(module) for check in place.used.checks)), None)

    def reasons(self, module: nn.Module, op: str) -> list[str | None]:
        """Return, for each place of `op`, why it does not run there now, or None if it does."""
        return [self.why_not_reached(module, p) for p in self.places if p.used.op == op]

    def __deepcopy__(self, memo: dict[int, object]) -> Plan:
        return self


def _can_be_subclassed(module: nn.Module) -> bool:
    place = declared_class(type(module)).__module__
    is_torchs = place.startswith("torch.") and place not in _TORCH_PARENTS
    is_generated = isinstance(module, (fx.GraphModule, torch.jit.ScriptModule))
    return not (is_torchs or is_generated or leaves.kind_of(module))


def _own_functions(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """Yield the methods that are the model's own code and not a library's."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, FunctionType) and name != "__init__":
                is_parents = base.__module__ == _TORCH_PARENTS[1]
                if (
                    is_parents
                    or name == "_apply_gate"
                    or not source.is_library(source.stock(member))
                ):
                    yield name, member


def _own_methods(cls: type) -> list[str]:
    """`_init_weights` is left out: it is long, and computes none of a model's results."""
    names = (name for name, _ in _own_functions(cls) if name != "_init_weights")
    return ["forward", *(name for name in names if not name.startswith("__") or name == "__call__")]


def _why_no_subclass(cls: type) -> str | None:
    """Refuse a class that calls `super(type(self), self)`, which recurses in any subclass."""
    for name, function in _own_functions(cls):
        names = set(inspect.unwrap(function).__code__.co_names)
        if "super" in names and names & {"type", "__class__"} and _asks_own_type(function):
            return f"its {name} calls super(type(self), self)"
    return None


def _asks_own_type(function: FunctionType) -> bool:
    try:
        tree = source.definition(source.layers(function)[-1])
    except Unreadable:
        return True
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    supers = (call for call in calls if getattr(call.func, "id", "") == "super")
    return any(not isinstance(call.args[0], ast.Name) for call in supers)


def _is_called(module: nn.Module, name: str) -> bool:
    """Anyone may call a public method, and transformers calls `_apply_gate` from outside."""
    if not name.startswith("_") or name in ("_apply_gate", "__call__"):
        return True
    public = (
        each
        for each in _own_methods(declared_class(type(module)))
        if each[0] != "_" or each == "__call__"
    )
    methods = (inspect.getattr_static(module, each) for each in public)
    return any(
        reaches(each, lambda f: name in (f.__name__, *f.__code__.co_names), module)
        for each in methods
    )


def method_for(standing: Standing) -> FunctionType:
    """Return the method for our subclass. It finds the plan on each instance."""
    cls, name = standing.cls, standing.name

    @functools.wraps(standing.first)
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        if (stock := standing.pinned) is None:
            stock = getattr(cls, name)
            if stock is not standing.last and not torch.compiler.is_compiling():
                standing.notice(stock)
                if PLAN not in self.__dict__:  # Then the new function has called this method.
                    stock = standing.function()
        plan = self.__dict__.get(PLAN)
        if plan is None or plan.stock is not cls or name not in plan.methods:
            return stock(self, *args, **kwargs)
        read, fails, whole, function, wrapper = plan.methods[name]
        first = args[0] if args else next(iter(kwargs.values()), None)
        is_foreign = not is_ordinary(first) and isinstance(first, (Tensor, fx.Proxy))
        if is_foreign or read is not stock or fails(self):
            function = stock
        elif whole is not None and (result := whole(self, *args, **kwargs)) is not NotImplemented:
            return result
        if wrapper is None or is_foreign:
            return function(self, *args, **kwargs)
        return wrapper(function, self, *args, **kwargs)

    vars(method)["__signature__"] = inspect.signature(standing.first)
    assert isinstance(method, FunctionType)
    return method


_PLANS: dict[tuple[object, ...], Plan] = {}


def forget() -> None:
    """Clear the caches, so that all code is read again. Existing plans stay safe, since their facts
    are checked on every call."""
    _PLANS.clear()
    guards.PROVEN.clear()
    leaf_caller.forget()


def _outline(module: nn.Module) -> tuple[object, ...]:
    """Return what a plan depends on in one module, apart from its children."""
    cls, attributes = declared_class(type(module)), vars(module)
    settings = (
        (name, getattr(value, "func", value))
        for name, value in attributes.items()
        if name[0] != "_" and name not in ("training", "forward")
        if value is None or isinstance(value, (str, bool, FunctionType, functools.partial))
    )
    code = id(getattr(cls.forward, "__code__", None))
    return cls, code, attributes.get(leaves.MARK), *module._modules, *settings


def plan_for(module: nn.Module, choice: Choice) -> Plan:
    """Return the plan for `module`. Its facts catch any difference that the cache key misses."""
    concerned = tuple(rule for rule in choice.rules if rule.concerns(module))
    outlines = (_outline(part) for _, part in module.named_modules(remove_duplicate=False))
    if (key := (choice.options, len(choice.formulas), concerned, *outlines)) not in _PLANS:
        _PLANS[key] = Plan(module, choice)
    return _PLANS[key]
