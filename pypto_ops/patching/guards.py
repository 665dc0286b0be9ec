"""The assumptions that patched code relies on, and the check of them on every call.

A model may change at any time after `patch`. So each global, closure variable, method, table entry
and `__code__` that was read becomes a `Fact`, and an op runs only while a `Check` of its facts
passes. A check is one generated expression, which takes about 4 µs for a hundred facts.
torch.compile traces it like any other code, and recompiles when its result would change. The report
asks the same check for the first fact that fails.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as everywhere

from pypto_ops.patching.classes import declared_class, stock_class
from pypto_ops.patching.reader import source

T = TypeVar("T")


class Fact(NamedTuple):
    """A condition that was true when the code was read."""

    # An expression that is false while the fact holds. It may use `self`, the patched module, and
    # `{0}`, `{1}` and so on for the objects in `known`.
    breach: str
    known: tuple[object, ...]
    # What the report says if the fact fails. The value of `breach` replaces `{}`.
    reason: str


def _as_in_forward(failed: set[int], module: object, breach: object) -> object:
    """Make a check that failed in the forward pass fail again during the backward pass.

    Checkpointing recomputes a layer there and needs the same ops, although the hook or mode that
    made the check fail may be gone.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return breach
    if torch._C._current_graph_task_id() != -1:
        return breach or id(module) in failed
    (failed.add if breach else failed.discard)(id(module))
    return breach


def _has_float(thing: object) -> bool:
    if isinstance(thing, (tuple, list, dict)) and type(thing) in (tuple, list, dict):
        return any(map(_has_float, thing.values() if isinstance(thing, dict) else thing))
    return type(thing) is float


@functools.lru_cache(maxsize=1024)
def _bytecode(code: str) -> CodeType:
    return compile(code, "<string>", "exec")


def _compiled(facts: Iterable[Fact], remembers: bool = False) -> Callable[[object], object]:
    names: dict[int, str] = {}
    scope: dict[str, Any] = {"failed": set(), "as_in_forward": _as_in_forward}
    tests: dict[str, None] = {}
    # With `dynamic=True`, Dynamo restarts until it has specialised each float by its source name.
    # It renames a globals dict on each attempt, so objects that hold floats go in a closure.
    enclosed: dict[str, object] = {}
    for breach, known, _ in facts:
        place = enclosed if _has_float(known) else scope
        for thing in known:
            place[names.setdefault(id(thing), f"k{len(names)}")] = thing
        tests[f"({breach.format(*(names[id(thing)] for thing in known))})"] = None
    # An attribute that a fact names may have been deleted.
    code = f"""def make({", ".join(enclosed)}):
        def fails(self):
            try:
                breach = {" or ".join(tests) or False}
            except (AttributeError, KeyError, NameError):
                breach = "was replaced"
            if {remembers} and (breach or failed):
                return as_in_forward(failed, self, breach)
            return breach
        return fails
    """
    exec(_bytecode(code), scope)
    function: FunctionType = scope["make"](**enclosed)
    # torch.compile caches by code object, so no two checks may share one.
    function.__code__ = function.__code__.replace()
    return function


class Check:
    """A test of some facts. `fails(module)` is true once any of them has stopped holding."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self.facts = list({(f.breach, *map(id, f.known)): f for f in facts}.values())
        self.fails = _compiled(self.facts, remembers=True)

    def __deepcopy__(self, memo: dict[int, object]) -> "Check":
        return self

    @functools.cached_property
    def _now(self) -> Callable[[object], object]:
        return _compiled(self.facts)

    @functools.cached_property
    def _each(self) -> list[Callable[[object], object]]:
        return [_compiled([fact]) for fact in self.facts]

    def why(self, module: object) -> str | None:
        """Return the reason of the first fact that does not hold, if there is one."""
        if torch.compiler.is_compiling():
            return "some of its code was replaced" if self.fails(module) else None
        if not self._now(module):
            return None
        found = zip(self.facts, self._each, strict=True)
        return next(fact.reason.replace("{}", str(x)) for fact, f in found if (x := f(module)))


# Each check that `proven` has made. The entry keeps alive the objects whose ids are its key.
PROVEN: dict[tuple[int, ...], tuple[Check, object]] = {}


def proven(prove: Callable[[T], Iterable[Fact]], function: T) -> Check:
    """Return a check of the facts from `prove(function)`, cached for each function and code object.

    If `prove` raises Unreadable, the check always fails, with that message as its reason.
    """
    its_code = getattr(function, "__code__", None)
    if (found := PROVEN.get(key := (id(prove), id(function), id(its_code)))) is None:
        try:
            facts = list(prove(function))
        except source.Unreadable as error:
            facts = [never(str(error))]
        found = PROVEN[key] = Check(facts), (prove, function, its_code)
    return found[0]


def never(reason: str) -> Fact:
    return Fact("True", (), reason)


def asks(why_not: Callable[..., str | None], *known: object) -> Fact:
    """The fact that `why_not(module, *known)` returns None. Anything else is the reason."""
    arguments = "".join(f", {{{index + 1}}}" for index in range(len(known)))
    return Fact(f"{{0}}(self{arguments})", (why_not, *known), "{}")


def member(owner: type | ModuleType, name: str) -> Fact:
    """The fact that a Python module or a class keeps this attribute."""
    reason = f"{owner.__name__}.{name} was replaced"
    return Fact(f"{{0}}.{name} is not {{1}}", (owner, getattr(owner, name)), reason)


def no_property(cls: type, *names: str) -> list[Fact]:
    """The facts that no class shadows these attributes, so an instance's own dicts hold them."""
    bases = (base for base in cls.__mro__ if base not in nn.Module.__mro__)
    return [
        Fact(f"{name!r} in {{0}}.__dict__", (base,), f"{base.__name__}.{name} was replaced")
        for base in bases
        for name in names
    ]


# By the id of their cell. Reusing a reader lets a check recognise duplicate facts.
_READERS: weakref.WeakValueDictionary[int, FunctionType] = weakref.WeakValueDictionary()


def _reader_of(cell: CellType) -> Callable[[], object]:
    """Return a function that reads a cell. torch.compile fails if it sees one cell both as an
    object and as a closure variable."""
    variable = None
    reader = FunctionType((lambda: variable).__code__, globals(), closure=(cell,))
    return _READERS.setdefault(id(cell), reader)


def outer_name(function: FunctionType, name: str) -> Fact:
    """The fact that a closure variable or a global of `function` keeps its value."""
    reason, names = f"{name} was replaced", function.__globals__
    if cell := source.cells(function).get(name):
        return Fact("{0}() is not {1}", (_reader_of(cell), cell.cell_contents), reason)
    owner = sys.modules.get(names.get("__name__", ""))
    if owner and getattr(owner, "__dict__", None) is names:
        return member(owner, name)._replace(reason=reason)
    return Fact(f"{{0}}[{name!r}] is not {{1}}", (names, names[name]), reason)


def entry(table: Mapping[str, object], key: str) -> list[Fact]:
    """The facts that a table keeps this entry.

    A dict subclass may make a new object at each lookup, so the stored value is compared.
    """
    reason = f"the {key!r} entry of its {type(table).__name__} was replaced"
    if isinstance(table, dict):
        raw = dict.__getitem__(table, key)
        fact = Fact("dict.__getitem__({0}, {1}) is not {2}", (table, key, raw), reason)
    else:
        fact = Fact("{0}[{1}] is not {2}", (table, key, table[key]), reason)
    if not isinstance(lookup := type(table).__getitem__, FunctionType):
        return [fact]
    return [fact, member(type(table), "__getitem__"), *code(lookup)]


def code(function: FunctionType) -> list[Fact]:
    """The facts that a function keeps its code and its defaults, which `%autoreload` replaces."""
    reason = f"the code of {function.__qualname__} was replaced"
    facts = [Fact("{0}.__code__ is not {1}", (function, function.__code__), reason)]
    if not source.is_torchs(function):
        for name in ("__defaults__", "__kwdefaults__"):
            if values := getattr(function, name):
                kept = dict(values) if isinstance(values, dict) else values
                facts.append(Fact(f"{{0}}.{name} != {{1}}", (function, kept), reason))
    return facts


def decorated(function: object) -> list[Fact]:
    """The facts that a function and its decorators keep their code, and still call one another."""
    facts = []
    for layer in source.layers(function):
        facts += [*code(layer), *(outer_name(layer, name) for name in source.inner_cells(layer))]
    return facts


def method(cls: type, name: str) -> list[Fact]:
    return [member(cls, name), *decorated(getattr(cls, name))]


def own_method(path: str, label: str, cls: type, name: str) -> list[Fact]:
    """The facts that the module at `path` gets this method from its class."""
    reason = f"its {label}{name} was replaced"
    return [
        Fact(f"{name!r} in {path}.__dict__", (), f"{reason} on this instance"),
        Fact(f"{{0}}(type({path})) is not {{1}}", (declared_class, cls), reason),
        *method(cls, name),
    ]


def is_kernelized(module: nn.Module) -> bool:
    """Tell whether the `kernels` package replaced one of the functions that `module` calls."""
    for function in module.__dict__["_kernel_funcs"].values():
        if "forward" in function.__dict__:
            return True
    return False


def why_called(
    m: nn.Module | None,
    cls: type,
    is_idle: Callable[[object], bool] | None = None,
    forward: object = None,
) -> str | None:
    """Return why calling `m` would do more than run `forward` (by default that of `cls`), or None.

    `is_idle` tells which forward hooks can be ignored.
    """
    if m is None:
        return "was replaced"
    attributes = m.__dict__  # Faster than a module's own lookup of attributes.
    if attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
        hooks = *m._forward_hooks.values(), *m._forward_pre_hooks.values()
        if is_idle is None or not all([is_idle(hook) for hook in hooks]):
            return "has hooks"
    if attributes["_backward_hooks"] or attributes["_backward_pre_hooks"]:
        return "has hooks"
    if type(m) is not cls and stock_class(m) is not cls:
        return "was replaced"
    if "_kernel_funcs" in attributes and is_kernelized(m):
        return "has a kernel from the Hub"
    if (own := attributes.get("forward")) is None and forward is None:
        return None
    # The hook of a `device_map` only moves the inputs, unless it also fetches the weights.
    hook = attributes.get("_hf_hook")
    if type(hook).__name__ == "AlignDevicesHook" and type(own) is functools.partial:
        if attributes["_hf_hook"].offload:
            return "is offloaded"
        own = attributes["_old_forward"]
    is_own = getattr(own, "__func__", None) is (forward or type(m).forward)
    return None if is_own and getattr(own, "__self__", None) is m else "has another forward"


def why_every_call_is_seen() -> str | None:
    forward = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    if forward or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks:
        return "every module has hooks"
    if nn.Module.__call__ is _CALL and nn.Module._call_impl is _CALL_IMPL:
        return None
    # Without Dynamo, torch.export wraps these to note which module each operation is in.
    is_exporting = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    return None if is_exporting else "Module.__call__ was replaced"


_CALL, _CALL_IMPL = (
    f if source.is_torchs(f) else None for f in (nn.Module._wrapped_call_impl, nn.Module._call_impl)
)
NO_GLOBAL_HOOKS = Fact("{0}()", (why_every_call_is_seen,), "{}")


def plain_calls(cls: type, past: type | None = None) -> list[Fact]:
    """The facts that calling an instance of `cls` without hooks only runs its current forward.

    `past` is a base class whose own `__call__` is known to do nothing but pass the call on.
    """
    own_call = f"{cls.__name__} has a __call__ of its own"
    tests = [Fact("{0}.__call__ is not {1}.__call__", (cls, past or nn.Module), own_call)]
    if past:
        inherited = "super({0}, {1}).__call__ is not {2}.__call__"
        tests += [Fact(inherited, (past, cls, nn.Module), own_call), *method(past, "__call__")]
    return [NO_GLOBAL_HOOKS, *tests, *method(cls, "forward")]


def bypassed(
    module: nn.Module, path: str | None, label: str,
    is_idle: Callable[[object], bool] | None = None, past: type | None = None,
) -> list[Fact]:  # fmt: skip
    """The facts under which the module at `path` need not be called. Without a path, they are about
    `module` itself."""
    cls = declared_class(type(module))
    known = (why_called, cls, is_idle) if path else (why_called, cls, is_idle, module)
    test = Fact(f"{{0}}({path or '{3}'}, {{1}}, {{2}})", known, f"{label} {{}}")
    return [test, *plain_calls(cls, past)]


def unwrapped(function: object) -> list[Fact]:
    """The facts that a function which the `kernels` package has wrapped in a module still runs."""
    if source.plain(function) is function or not isinstance(function, nn.Module):
        return []
    held = outer_name(forward := source.function_of(type(function).forward), "func")
    name = source.cells(forward)["func"].cell_contents.__name__
    return [NOT_KERNELIZED, *bypassed(function, None, name), held]


# The layers, hooks and wrappers of these libraries never modify a tensor that they are given.
_QUIET: tuple[str, ...] = (
    "torch.",
    "peft.",
    "accelerate.",
    "compressed_tensors.",
    "torchao.",
    "pypto_ops.",
)
_QUIET += ("transformers.integrations.", "transformers.distributed.", "bitsandbytes.")


def _is_quiet(function: object) -> bool:
    while type(function) is functools.partial:
        function = function.func
    if type(function) is MethodType:
        function = function.__func__
    return type(function) is FunctionType and function.__globals__["__name__"].startswith(_QUIET)


def is_quiet_class(cls: type[nn.Module]) -> bool:
    return _is_quiet(declared_class(cls).forward)


def why_it_may_write(module: nn.Module | None) -> str | None:
    """Return why a call of this module might modify an existing tensor, or None."""
    waiting = [module]
    while waiting:
        if (m := waiting.pop()) is None:
            continue
        own, cls = m.__dict__, type(m)
        if own["_forward_hooks"] or own["_forward_pre_hooks"]:
            hooks = *m._forward_hooks.values(), *m._forward_pre_hooks.values()
            if not all([_is_quiet(hook) for hook in hooks]):
                return "has hooks"
        if "forward" in own:
            for held in (own["forward"], own.get("_old_forward", own["forward"])):
                if getattr(held, "__func__", None) is not cls.forward and not _is_quiet(held):
                    return "has another forward"
        # A shortcut for the parts of a LoRA adapter. `nn.Linear.forward` has its own fact.
        is_usual = cls is nn.Linear or cls is nn.ModuleDict or cls is nn.ParameterDict
        if not is_usual and (own.get("inplace") or not is_quiet_class(cls)):
            return "may write to a tensor"
        if own["_modules"]:
            waiting.extend(m._modules.values())
    return None


def _why_functions_differ() -> str | None:
    for index in range(torch._C._len_torch_function_stack()):
        cls = type(torch._C._get_function_stack_at(index))
        # torch's own modes only set a default device or trace.
        if not cls.__module__.startswith(("torch.", "pypto_ops.")):
            return f"the TorchFunctionMode {cls.__name__} is active"
    return None


NO_FUNCTION_MODE = Fact(
    "{0}() and {1}()", (torch._C._len_torch_function_stack, _why_functions_differ), "{}"
)
NOT_KERNELIZED = Fact(
    "self is not None and '_kernel_funcs' in self.__dict__ and {0}(self)",
    (is_kernelized,),
    "the kernels package replaced part of it",
)
