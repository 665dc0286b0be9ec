"""Collects the facts for a function that an op replaces as a whole.

The function is no longer called, so a change to anything that its code refers to must turn the op
off. `followed` walks those references recursively.
"""

import ast
import functools
import inspect
from collections.abc import Collection
from types import FunctionType, MethodType, ModuleType

from torch import Tensor, nn

from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.graph import OPERATORS, SPECIAL_METHODS, Reader, label_of
from pypto_ops.patching.reader.source import Unreadable

_TENSOR_NAMES = frozenset(dir(Tensor))
_LIBRARIES = ("torch.", "torch_npu.", "transformers.", "kernels.", "math.", "builtins.")
# These decorators leave a result as it is, unlike `torch.autocast` or `torch.no_grad`.
_DECORATORS = ("transformers.", "kernels.", "torch._dynamo.", "torch._compile.")
# Logging and tests of the environment, which do not affect a result.
_ASIDES = ("transformers.utils.", "logging.", "warnings.", "os.", "inspect.", "kernels.")


def _is_namesake(function: object, name: str) -> bool:
    """Tell whether a torch function is found under its own name, and so was not swapped for
    another."""
    own = getattr(function, "__name__", name)
    return own in (name, f"linalg_{name}", f"special_{name}") or not inspect.isroutine(function)


class _Follower:
    def __init__(self, but: Collection[str], vouched: object) -> None:
        self.but, self.vouched = but, vouched
        self.facts: list[Fact] = []
        self.done: set[tuple[int, str | None]] = set()

    def callable(self, thing: object, owner: Term | None = None) -> None:
        """Follow a function, or a method of the module `owner`."""
        if isinstance(thing, functools.partial):
            return self.callable(thing.func)
        if isinstance(thing, MethodType):
            bound = thing.__self__
            return self.callable(thing.__func__, bound if isinstance(bound, Term) else None)
        if source.plain(thing) is not thing:
            self.facts += guards.unwrapped(thing)
            return self.callable(source.plain(thing))
        key = id(thing), owner.path if owner else None
        if not isinstance(thing, FunctionType) or key in self.done:
            return None
        self.done.add(key)
        if owner is None and source.is_torchs(thing) and source.is_torchs(inspect.unwrap(thing)):
            self.facts += guards.code(thing)
            return None
        *wrappers, inner = layers = source.layers(thing)
        is_stock = inner is self.vouched or source.home(inner).startswith(_LIBRARIES)
        if not (is_stock and all(source.home(f).startswith(_DECORATORS) for f in wrappers)):
            raise Unreadable(f"{inner.__qualname__} was replaced")
        self.facts += guards.decorated(thing)
        if not source.home(layers[-1]).startswith(_ASIDES):
            self.body(layers[-1], owner)
        return None

    def body(self, function: FunctionType, owner: Term | None) -> None:
        first = source.self_name(function)
        reader = Reader(function, {first: owner} if owner and first else {})
        for node in (node for line in source.body(function) for node in trees.walk(line)):
            if isinstance(node, ast.Attribute) and not node.attr.startswith("_"):
                self.tensor_method(node.attr)
            if special := SPECIAL_METHODS.get(OPERATORS.get(type(node), "")):
                self.tensor_method(special)
            name = getattr(node, "attr", getattr(node, "id", None))
            if source.root(node) and name not in self.but:
                self.term(reader.read(node), str(name))

    def tensor_method(self, name: str) -> None:
        if name in _TENSOR_NAMES and inspect.isroutine(method := getattr(Tensor, name)):
            if not source.is_torchs(method):
                raise Unreadable(f"Tensor.{name} was replaced")
            self.facts.append(guards.member(Tensor, name))

    def term(self, term: Term, name: str) -> None:
        value = term.value
        if term.op != "known" or term.path == "self" or source.home(value).startswith(_ASIDES):
            return
        self.facts += term.needs
        if isinstance(value, nn.Module) and term.path:
            self.facts += guards.bypassed(value, term.path, f"its {label_of(term.path)}")
            self.callable(declared_class(type(value)).forward, term)
        elif callable(value) and not isinstance(value, (type, ModuleType)):
            is_swapped = source.is_torchs(value) and not term.path and not _is_namesake(value, name)
            if is_swapped or not source.home(source.plain(value)).startswith(_LIBRARIES):
                raise Unreadable(f"{name} was replaced")
            self.callable(value)


def followed(
    function: object, owner: Term | None = None, but: Collection[str] = (), is_known: bool = False
) -> list[Fact]:
    """Return the facts under which `function` still computes what its library wrote.

    They cover every function, global and closure variable that it names, recursively. For a method
    of `owner`, they also cover that module's methods, flags and children. The names in `but` are
    left to the caller. Raises Unreadable if any of it is not library code. With `is_known`, the
    caller has recognised the function itself, so that may be defined in any file.
    """
    follower = _Follower(but, source.layers(source.plain(function))[-1] if is_known else None)
    follower.callable(function, owner)
    if not follower.facts:
        raise Unreadable(f"a {type(function).__name__} was found where a function was expected")
    return follower.facts
