"""A kernel's cache key: a hash of everything that affects its compile, found without tracing it.

The key covers the kernel's code and every function, class and value that the code can reach through
globals, closures and module attributes. PyPTO, torch, NumPy and the standard library are hashed by
name only, and a file that the kernel reads while it is traced is not covered. A kernel that reaches
something unhashable, such as a torch tensor, a lock or a user module imported inside a function,
has no key and is compiled again by every `run`.
"""

import dis
import functools
import inspect
import os
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, UnionType

import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim._cache import digest

_LIBRARIES = {"pypto", "torch", "numpy", *sys.stdlib_module_names}
_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes)
_OPTIONS = ("_codegen_options", "_pass_options", "_runtime_options")


def fingerprint(call: KernelCall) -> str | None:
    """Equal for calls that compile to one program. None if a value's contents cannot be read."""
    walk = _Walk()
    try:
        walk.add([call.kernel, call.constants, call.variant[2:]])
        walk.add_module_attributes()
    except Exception:  # An object that cannot be pickled may raise any exception.
        return None
    return digest(sys.version, repr(require("pypto").get_current_scope()), *walk.words)


def _is_library(module: str | None) -> bool:
    """`pypto_ops.npu` counts as a library: it holds mutable state, but never affects a graph."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES or name.startswith("pypto_ops.npu.")


class _Walk:
    def __init__(self) -> None:
        self.words: list[str] = []
        self._pypto = require("pypto")
        # Holds each object, so that its id is not reused.
        self._seen: dict[int, tuple[int, object]] = {}
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._strings: set[str] = set()

    def add(self, value: object) -> None:
        if type(value) in _LITERALS:
            self.words.append(repr(value))
            if type(value) is str:
                self._strings.add(value)
        elif type(value) is tuple or type(value) is list:
            self._add_all(type(value).__name__, value)
        elif id(value) in self._seen:
            self.words.append(f"#{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_all(type(value).__name__, self._parts(value))

    def add_module_attributes(self) -> None:
        """Hashes only those attributes of each module that the code seen so far names."""
        done: set[tuple[int, str]] = set()
        while left := sorted(
            {(i, name) for i, m in enumerate(self._modules) for name in self._named_in(m)} - done
        ):
            done.update(left)
            self.add([(name, vars(self._modules[i])[name]) for i, name in left])

    def _named_in(self, module: ModuleType) -> set[str]:
        by_string = self._names & {"getattr", "vars"} and not _is_library(module.__name__)
        return (self._names | self._strings if by_string else self._names) & {*vars(module)}

    def _add_all(self, kind: str, parts: Iterable[object]) -> None:
        self.words.append(f"{kind}(")
        for part in parts:
            self.add(part)
        self.words.append(")")

    def _parts(self, value: object) -> Iterable[object]:
        pypto = self._pypto
        match value:
            case ModuleType():
                self._modules.append(value)
                return [value.__name__]
            case FunctionType() if value is os.getenv:
                return [os.environ]
            case FunctionType():
                return self._function(value)
            case CodeType():
                variables = value.co_varnames, value.co_freevars, value.co_argcount
                return value.co_code, value.co_consts, value.co_names, variables
            case type() if _is_library(value.__module__):
                return value.__module__, value.__qualname__
            case type():
                members = [m for m in vars(value).items() if m[0] != "_abc_impl"]
                return value.__bases__, [
                    m for m in members if not m[0].startswith("__") or callable(m[1])
                ]
            case UnionType():
                return value.__args__
            case BuiltinFunctionType(__self__=dict() | list() | tuple() | set() as container):
                return container, value.__name__
            case BuiltinFunctionType():
                return value.__module__, value.__qualname__
            case property():
                return [value.fget]
            case functools.cached_property():
                return [value.func]
            case set() | frozenset():
                return sorted(value, key=repr)
            case dict():
                return value.items()
            case pypto.frontend.parser.entry.JitCallableWrapper():
                return self._parsed(value._original_func, value._captured_locals or {}), [
                    getattr(value, options) for options in _OPTIONS
                ]
            case pypto.frontend.parser.parser.NestedFunctionMarker():
                return self._parsed(value._original_func, {})
            case pypto.Tensor():
                return [str(size) for size in value.shape], value.status_dtype, value.format
            case pypto.Element():
                return value.dtype, value.value
            case pypto.SymbolicScalar():
                return [str(value)]
            case torch.Tensor():
                raise TypeError("hashing a tensor's contents would take too long")
            case _ if inspect.ismethoddescriptor(value) and hasattr(value, "__func__"):
                return [value.__func__]
            case _ if hasattr(value, "__wrapped__"):
                return [value.__wrapped__]
            case _:  # What pickle would save. This raises TypeError for an opaque object.
                reduced = value.__reduce_ex__(4)
                if isinstance(reduced, str):
                    return [reduced]
                return *reduced[:3], *(list(items or ()) for items in reduced[3:5])

    def _function(self, function: FunctionType) -> Iterable[object]:
        closure = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        if _is_library(function.__globals__.get("__name__")):
            return function.__module__, function.__qualname__, closure
        names = _names_in(function.__code__)
        self._names |= names
        scope = {
            name: function.__globals__[name] for name in sorted(names & {*function.__globals__})
        }
        scope |= {f".{k}": v for k, v in vars(function).items() if not k.startswith("__")}
        scope |= {f"import {m.__name__}": m for m in _imports_in(function.__code__)}
        return function.__code__, closure, function.__defaults__, function.__kwdefaults__, scope

    def _parsed(self, function: FunctionType, local_scope: dict[str, object]) -> Iterable[object]:
        """PyPTO runs this function from source, with the locals of the frame that defined it."""
        names = sorted(_names_in(function.__code__) & {*local_scope})
        scope = {name: local_scope[name] for name in names}
        # If a local has been rebound since, as in a loop, PyPTO still uses the earlier value.
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in sorted({*cells} & {*local_scope}):
            if not _is_filled(cells[name]) or cells[name].cell_contents is not local_scope[name]:
                scope[name] = local_scope[name]
        return function, inspect.getsource(function), function.__annotations__, scope


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _imports_in(code: CodeType) -> Iterable[ModuleType]:
    """The libraries that the code imports at run time. Raises TypeError for any other module."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        for name in (i.argval for i in dis.get_instructions(code) if i.opname == "IMPORT_NAME"):
            if not _is_library(name):
                raise TypeError(f"{name} is imported only when the kernel is traced")
            yield sys.modules[name]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports_in(constant)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names}.union(*inner)
