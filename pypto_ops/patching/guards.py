"""The facts that patched code relies on, and their check on every call.

A model may change at any time after `patch`. So whatever a rule has read, it notes as a `Fact`, and
its code runs only while a `Check` of them passes. A check is one generated expression: it is cheap,
and torch.compile follows it and recompiles when it would fail.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as everywhere

from pypto_ops.patching.classes import declared_class, stock_class
from pypto_ops.patching.reader import source


class Fact(NamedTuple):
    """Something that was true when code was read."""

    # An expression that is false while the fact holds. It may use `self`, the patched module, and
    # `{0}`, `{1}` and so on for the objects in `known`.
    breach: str
    known: tuple[Any, ...]
    # What the report says otherwise. The value of `breach` goes in the place of `{}`.
    reason: str


def _as_in_forward(failed: set[int], module: Any, breach: Any) -> Any:
    """Checkpointing repeats a layer in the backward pass, and needs the same ops there. So a check
    that failed in the forward pass fails again, though the hook or the mode may have gone."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return breach
    if torch._C._current_graph_task_id() != -1:
        return breach or id(module) in failed
    (failed.add if breach else failed.discard)(id(module))
    return breach


def _has_float(thing: Any) -> bool:
    if type(thing) in (tuple, list, dict):
        return any(map(_has_float, thing.values() if type(thing) is dict else thing))
    return type(thing) is float


@functools.lru_cache(maxsize=1024)
def _bytecode(code: str) -> CodeType:
    return compile(code, "<string>", "exec")


def _compiled(facts: Iterable[Fact], remembers: bool = False) -> Callable[[Any], Any]:
    names: dict[int, str] = {}
    scope: dict[str, Any] = {"failed": set(), "as_in_forward": _as_in_forward}
    tests: dict[str, None] = {}
    # With `dynamic=True` the compiler starts again until it knows each float by name. It names a
    # scope anew on each attempt, so what leads to a float is kept in a closure.
    enclosed: dict[str, Any] = {}
    for breach, known, _ in facts:
        place = enclosed if _has_float(known) else scope
        for thing in known:
            place[names.setdefault(id(thing), f"k{len(names)}")] = thing
        tests[f"({breach.format(*(names[id(thing)] for thing in known))})"] = None
    # What a fact speaks of may have been deleted.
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
    # torch.compile keeps its results on a code object, so no two checks may share one.
    function.__code__ = function.__code__.replace()
    return function


class Check:
    """A test of some facts. `fails(module)` is true once any of them has stopped holding."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self.facts = list({(f.breach, *map(id, f.known)): f for f in facts}.values())
        self.fails = _compiled(self.facts, remembers=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Check":
        return self

    @functools.cached_property
    def _now(self) -> Callable[[Any], Any]:
        return _compiled(self.facts)

    @functools.cached_property
    def _each(self) -> list[Callable[[Any], Any]]:
        return [_compiled([fact]) for fact in self.facts]

    def why(self, module: Any) -> str | None:
        """Return the reason of the first fact that does not hold, if there is one."""
        if torch.compiler.is_compiling():
            return "some of its code was replaced" if self.fails(module) else None
        if not self._now(module):
            return None
        found = zip(self.facts, self._each, strict=True)
        return next(fact.reason.replace("{}", str(x)) for fact, f in found if (x := f(module)))


# Each check that `proven` has made, with the objects whose ids are its key.
PROVEN: dict[tuple[int, ...], tuple[Check, Any]] = {}


def proven(prove: Callable[[Any], Iterable[Fact]], function: Any) -> Check:
    """Return a check of the facts from `prove(function)`, which is called once for each code.

    If that raises Unreadable, the check fails with its message.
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


def asks(why_not: Callable[..., str | None], *known: Any) -> Fact:
    """`why_not(module, *known)` returns None, and otherwise the reason."""
    arguments = "".join(f", {{{index + 1}}}" for index in range(len(known)))
    return Fact(f"{{0}}(self{arguments})", (why_not, *known), "{}")


def member(owner: Any, name: str) -> Fact:
    """A module or a class keeps this attribute."""
    reason = f"{owner.__name__}.{name} was replaced"
    return Fact(f"{{0}}.{name} is not {{1}}", (owner, getattr(owner, name)), reason)


def no_property(cls: type, *names: str) -> list[Fact]:
    """These attributes of an instance can be read from its own dicts."""
    bases = (base for base in cls.__mro__ if base not in nn.Module.__mro__)
    return [
        Fact(f"{name!r} in {{0}}.__dict__", (base,), f"{base.__name__}.{name} was replaced")
        for base in bases
        for name in names
    ]


# By the id of their cell. A check tests a fact only once if it always names the same objects.
_READERS: weakref.WeakValueDictionary[int, FunctionType] = weakref.WeakValueDictionary()


def _reader_of(cell: CellType) -> Callable[[], Any]:
    """torch.compile fails if it meets a cell both as an object and as a function's variable."""
    variable = None
    reader = FunctionType((lambda: variable).__code__, globals(), closure=(cell,))
    return _READERS.setdefault(id(cell), reader)


def outer_name(function: FunctionType, name: str) -> Fact:
    """A variable of a function's closure, or one of its globals, keeps its value."""
    reason, names = f"{name} was replaced", function.__globals__
    if cell := source.cells(function).get(name):
        return Fact("{0}() is not {1}", (_reader_of(cell), cell.cell_contents), reason)
    owner = sys.modules.get(names.get("__name__", ""))
    if getattr(owner, "__dict__", None) is names:
        return member(owner, name)._replace(reason=reason)
    return Fact(f"{{0}}[{name!r}] is not {{1}}", (names, names[name]), reason)


def entry(table: Any, key: str) -> list[Fact]:
    """A table keeps this entry. A dict's own class may make a new object from it at each lookup."""
    reason = f"the {key!r} entry of its {type(table).__name__} was replaced"
    if isinstance(table, dict):
        raw = dict.__getitem__(table, key)
        fact = Fact("dict.__getitem__({0}, {1}) is not {2}", (table, key, raw), reason)
    else:
        fact = Fact("{0}[{1}] is not {2}", (table, key, table[key]), reason)
    lookup = type(table).__getitem__
    is_python = isinstance(lookup, FunctionType)
    return [fact, member(type(table), "__getitem__"), *code(lookup)] if is_python else [fact]


def code(function: FunctionType) -> list[Fact]:
    """A function keeps its code and its defaults, which `%autoreload` replaces."""
    reason = f"the code of {function.__qualname__} was replaced"
    facts = [Fact("{0}.__code__ is not {1}", (function, function.__code__), reason)]
    if not source.is_torchs(function):
        for name in ("__defaults__", "__kwdefaults__"):
            if values := getattr(function, name):
                kept = dict(values) if isinstance(values, dict) else values
                facts.append(Fact(f"{{0}}.{name} != {{1}}", (function, kept), reason))
    return facts


def decorated(function: Any) -> list[Fact]:
    """A function and its decorators keep their code, and still call one another."""
    facts = []
    for layer in source.layers(function):
        facts += [*code(layer), *(outer_name(layer, name) for name in source.inner_cells(layer))]
    return facts


def method(cls: type, name: str) -> list[Fact]:
    return [member(cls, name), *decorated(getattr(cls, name))]


def own_method(path: str, label: str, cls: type, name: str) -> list[Fact]:
    """The module at `path` finds this method in its class."""
    reason = f"its {label}{name} was replaced"
    return [
        Fact(f"{name!r} in {path}.__dict__", (), f"{reason} on this instance"),
        Fact(f"{{0}}(type({path})) is not {{1}}", (declared_class, cls), reason),
        *method(cls, name),
    ]


def is_kernelized(module: Any) -> bool:
    """Tell whether the `kernels` package replaced one of the functions that `module` calls."""
    for function in module.__dict__["_kernel_funcs"].values():
        if "forward" in function.__dict__:
            return True
    return False


def why_called(
    m: Any, cls: type, is_idle: Callable[[Any], bool] | None = None, forward: Any = None
) -> str | None:
    """Return what calling a module would do beside the forward of `cls`, or `forward`, if anything.

    `is_idle` tells which forward hooks do not matter.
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
        if m._hf_hook.offload:
            return "is offloaded"
        own = m._old_forward
    is_own = getattr(own, "__func__", None) is (forward or type(m).forward) and own.__self__ is m
    return None if is_own else "has another forward"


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
    """Calling an instance of `cls` that has no hooks runs its present forward, and no more.

    `past` is a base whose own `__call__` is known to hand the call on.
    """
    own_call = f"{cls.__name__} has a __call__ of its own"
    tests = [Fact("{0}.__call__ is not {1}.__call__", (cls, past or nn.Module), own_call)]
    if past:
        inherited = "super({0}, {1}).__call__ is not {2}.__call__"
        tests += [Fact(inherited, (past, cls, nn.Module), own_call), *method(past, "__call__")]
    return [NO_GLOBAL_HOOKS, *tests, *method(cls, "forward")]


def bypassed(
    module: nn.Module, path: str | None, label: str, is_idle: Callable[[Any], bool] | None = None,
    past: type | None = None,
) -> list[Fact]:  # fmt: skip
    """The module at `path` need not be called. Without a path, it is `module` itself."""
    cls = declared_class(type(module))
    known = (why_called, cls, is_idle) if path else (why_called, cls, is_idle, module)
    test = Fact(f"{{0}}({path or '{3}'}, {{1}}, {{2}})", known, f"{label} {{}}")
    return [test, *plain_calls(cls, past)]


def unwrapped(function: Any) -> list[Fact]:
    """A function that the `kernels` package has turned into a module still runs that function."""
    if (inner := source.plain(function)) is function:
        return []
    held = outer_name(type(function).forward, "func")
    return [NOT_KERNELIZED, *bypassed(function, None, inner.__name__), held]


# These libraries' layers, hooks and wrappers write to no tensor that they have not made.
_QUIET: tuple[str, ...] = (
    "torch.",
    "peft.",
    "accelerate.",
    "compressed_tensors.",
    "torchao.",
    "pypto_ops.",
)
_QUIET += ("transformers.integrations.", "transformers.distributed.", "bitsandbytes.")


def _is_quiet(function: Any) -> bool:
    while type(function) is functools.partial:
        function = function.func
    if type(function) is MethodType:
        function = function.__func__
    return type(function) is FunctionType and function.__globals__["__name__"].startswith(_QUIET)


def is_quiet_class(cls: type) -> bool:
    return _is_quiet(declared_class(cls).forward)


def why_it_may_write(module: Any) -> str | None:
    """Return why a call of this module might write to a tensor that existed before, if it might."""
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
        # The parts of a LoRA adapter are told at a glance. `nn.Linear.forward` has its own fact.
        is_usual = cls is nn.Linear or cls is nn.ModuleDict or cls is nn.ParameterDict
        if not is_usual and (own.get("inplace") or not is_quiet_class(cls)):
            return "may write to a tensor"
        if own["_modules"]:
            waiting.extend(m._modules.values())
    return None


def _why_functions_differ() -> str | None:
    for index in range(torch._C._len_torch_function_stack()):
        cls = type(torch._C._get_function_stack_at(index))
        # torch's own set a default device, or trace.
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
