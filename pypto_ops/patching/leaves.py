"""torch's own `Linear` and `RMSNorm`, which keep their class.

Tools such as `quantize_dynamic` look for exactly these classes. So `patch` only marks such a layer,
and its parent's rewritten code calls it through `call`.
"""

import ast
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS, is_ordinary
from pypto_ops.formulas.table import BUILT_IN_RMS_NORM, LINEAR
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.quantized import torchao
from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.rewrite import Copy, fused
from pypto_ops.patching.rule import Choice, Options, Rule

# The attribute in which a layer keeps its ops, and whether they were named. Pickles hold it.
MARK = "_pypto_ops"
# Marks the code that calls such layers. Unlike an op, it is not chosen or reported.
CALLS = "calls of torch's layers"
# Under this key a copy notes the layers that it hands to other code.
HANDED = "handed layers"

_OPS = {nn.Linear: ("linear", torchao.OP), nn.RMSNorm: ("rms_norm",)}
_CONTAINERS = nn.ModuleList, nn.ModuleDict
_PRODUCTS = fused(LINEAR, False), fused(LINEAR, True)
_NORMS = fused(BUILT_IN_RMS_NORM, False), fused(BUILT_IN_RMS_NORM, True)


def kind_of(module: nn.Module) -> Any:
    """Return `nn.Linear` or `nn.RMSNorm` for a layer that has its forward from one of them."""
    for base in declared_class(type(module)).__mro__:
        if base in _OPS or "forward" in vars(base):
            return base if base in _OPS else None
    return None


def mark_for(module: nn.Module, options: Options) -> tuple[tuple[str, ...], bool] | None:
    ops = tuple(op for op in _OPS.get(kind_of(module), ()) if op in options.ops)
    return (ops, options.any_device) if ops else None


def stock_facts(kind: Any) -> list[Fact]:
    """The forward of `nn.Linear` or `nn.RMSNorm` is torch's, and so is what it calls."""
    if not source.is_torchs(kind.forward):
        raise source.Unreadable(f"{kind.__name__}.forward was replaced")
    # torch's code is followed only where it is a method, here of a module that is not known.
    facts = [guards.member(kind, "forward"), *followed(kind.forward, Term("unknown"))]
    return [*facts, *guards.no_property(kind, "weight", "bias")]


def stock_check(kind: Any) -> Check:
    return guards.proven(stock_facts, kind)


def is_adapter(module: Any) -> bool:
    """Tell whether `module` is one of PEFT's, which stands in the place of its `base_layer`."""
    return isinstance(module, nn.Module) and "base_layer" in module._modules


def _base(module: nn.Module) -> Any:
    while "base_layer" in module._modules:
        module = module._modules["base_layer"]  # type: ignore[assignment]
    return module


def _product(mark: Any, x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if type(weight) in PLAIN_TENSORS:
        return _PRODUCTS[mark[1]](x, weight, bias) if "linear" in mark[0] else None
    return torchao.product(x, weight, bias) if torchao.OP in mark[0] else None


class _Redirect(torch.overrides.TorchFunctionMode):
    """While a layer runs under its hooks, wrappers or adapter, its own function is our op."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.mark = layer.__dict__[MARK]
        is_linear = isinstance(layer, nn.Linear)
        self.function = nn.functional.linear if is_linear else nn.functional.rms_norm
        self.shape = (layer.out_features, layer.in_features) if is_linear else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = None, kwargs or {}
        if func is self.function and self.shape is None:
            result = _NORMS[self.mark[1]](*args, kwargs["weight"], kwargs["eps"])
        elif func is self.function and not kwargs and args[1].shape == self.shape:
            result = _product(self.mark, *args)
        return func(*args, **kwargs) if result is None else result


@functools.lru_cache(maxsize=1)
def _caller(linear_fails: Any, norm_fails: Any) -> Any:
    def call(m: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(m, nn.Module)):
            return m(*args, **kwargs)
        layer = m if MARK in m.__dict__ else _base(m)
        if (mark := layer.__dict__.get(MARK)) is None or "quantization_scheme" in layer.__dict__:
            return m(*args, **kwargs)
        is_linear, cls = isinstance(layer, nn.Linear), type(m)
        if layer is not m:
            # An adapter's hook from a `device_map` moves inputs that its own matrices may need.
            is_plain = "_hf_hook" not in m.__dict__ and not torch.compiler.is_compiling()
            if is_plain and _is_bare(m, cls) and (forward := _adapters_forward(cls)):
                return forward(m, *args, **kwargs)
        if (linear_fails if is_linear else norm_fails)(None):
            return m(*args, **kwargs)
        is_stock = cls.forward is (nn.Linear if is_linear else nn.RMSNorm).forward
        if is_stock and len(args) == 1 and not kwargs and _is_bare(m, cls):
            if is_linear:
                result = _product(mark, args[0], _own(m, "weight"), _own(m, "bias"))
            else:
                result = _NORMS[mark[1]](args[0], m.normalized_shape, _own(m, "weight"), m.eps)
            return m(*args) if result is None else result
        if not is_ordinary(args[0]):
            return m(*args, **kwargs)
        with _Redirect(layer):
            return m(*args, **kwargs)

    return call


def caller() -> Any:
    """Return a function that calls a module with some arguments, on our op if that is marked."""
    return _caller(stock_check(nn.Linear).fails, stock_check(nn.RMSNorm).fails)


def _own(m: nn.Module, name: str) -> Any:
    """Return `getattr(m, name)`, without the detour through `Module.__getattr__` if possible."""
    is_plain = type(m) is nn.Linear and name in m._parameters and name not in m.__dict__
    return m._parameters[name] if is_plain else getattr(m, name)


def _is_bare(m: nn.Module, cls: type) -> bool:
    if cls.__call__ is not nn.Module.__call__ or m._compiled_call_impl is not None:
        return False
    return not (guards.why_called(m, cls) or guards.why_every_call_is_seen())


class _CallsOfBase(Rule):
    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), "base_layer")):
                return _routed(copy, node)
        return None


_ADAPTERS: dict[Any, Any] = {}


def _adapters_forward(cls: Any) -> Any:
    """Return a copy of an adapter's forward, made at first sight, since PEFT may come later.

    It is only faster than `_Redirect`, so None will do.
    """
    if (key := (cls.forward, cls)) not in _ADAPTERS:
        try:
            copy = Copy(cls.forward, Choice(Options(()), [_CallsOfBase()], []))
            _ADAPTERS[key] = copy.function if copy.uses else None, Check(copy.facts).fails
        except source.Unreadable:
            _ADAPTERS[key] = None, bool
    forward, fails = _ADAPTERS[key]
    return None if fails(None) else forward


def forget() -> None:
    _ADAPTERS.clear()


def _routed(copy: Copy, call: ast.Call) -> ast.Call:
    copy.use([CALLS])
    call.args, call.func = [call.func, *call.args], source.expression(copy.refer(caller()), call)
    return call


def _is_marked(module: Any) -> bool:
    return isinstance(module, nn.Module) and MARK in vars(_base(module))


def _holds_marked(module: Any) -> bool:
    children = module.children() if isinstance(module, _CONTAINERS) else ()
    return any(_is_marked(child) or _holds_marked(child) for child in children)


def _child(copy: Copy, node: ast.AST) -> tuple[str, Any]:
    """Return the name and the module for code such as `self.a.b`, or else no module."""
    match node:
        case ast.Name("self"):
            return "", copy.module
        case ast.Attribute(owner, name):
            path, parent = _child(copy, owner)
            return f"{path}.{name}".lstrip("."), getattr(parent, "_modules", {}).get(name)
    return "", None


def _indirect(copy: Copy) -> Iterator[str]:
    """Yield the layers and containers that a method may call through a variable or an index."""
    for node in ast.walk(copy.tree):
        match node:
            case ast.For(iter=held) | ast.comprehension(iter=held):
                # Such as `self.layers[:n]`, `enumerate(self.layers)` or `self.layers.items()`.
                parts = list(ast.walk(held))
                is_own = ast.unparse(held) in ("self", "enumerate(self)")
                if is_own and any(map(_is_marked, copy.module.children())):  # type: ignore[union-attr]
                    yield ""
            case ast.Subscript(held) | ast.Assign(value=held):
                parts = [held.body, held.orelse] if isinstance(held, ast.IfExp) else [held]
            case _:
                continue
        for path, module in (_child(copy, part) for part in parts):
            if path and (_is_marked(module) or _holds_marked(module)):
                yield path


class Calls(Rule):
    """Sends a module's calls of its marked layers through `call`."""

    def is_chosen(self, options: Options) -> bool:
        return True

    def edit(self, copy: Copy) -> None:
        if copy.module is None:
            return
        indirect = set(_indirect(copy))
        called, handed = set[str](), set[str]()
        own = source.own_names(copy.inner.__code__)
        for node in ast.walk(copy.tree):
            if isinstance(node, ast.Call):
                given = *node.args, *(each.value for each in node.keywords)
                handed.update(_child(copy, arg)[0] for arg in given)
                path, module = _child(copy, node.func)
                is_variable = isinstance(node.func, ast.Name) and node.func.id in own - {"self"}
                if path and _is_marked(module):
                    called.add(path)
                elif indirect and (is_variable or isinstance(node.func, ast.Subscript)):
                    called |= indirect
                else:
                    continue
                node.calls_leaf = True  # type: ignore[attr-defined]
        copy.notes.setdefault(CALLS, set()).update(called)
        copy.notes[HANDED] = handed

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        is_wanted = isinstance(node, ast.Call) and hasattr(node, "calls_leaf")
        return _routed(copy, node) if is_wanted else None  # type: ignore[arg-type]


def why_not_redirected(layer: nn.Module) -> str | None:
    """Return why a call of the layer through `call` does not run our op, if it does not."""
    kind = nn.Linear if isinstance(layer, nn.Linear) else nn.RMSNorm
    if why := stock_check(kind).why(None):
        return why
    name = "linear" if kind is nn.Linear else "rms_norm"
    if not reaches(layer.forward, lambda f: name in f.__code__.co_names, layer):
        return "its forward was replaced on this instance"
    return None


def why_not_weight(weight: Tensor, module: nn.Module) -> str | None:
    """Return why `linear` cannot take a module's own weight, if it cannot."""
    if "quantization_scheme" in vars(module) or weight.dtype not in FLOAT_DTYPES:
        return "its weight is quantised"
    if type(weight).__name__ == "DTensor":
        # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
        is_gathered = getattr(module, "_is_fsdp_managed_module", False)
        return None if is_gathered else "its weight is sharded"
    if type(weight) not in PLAIN_TENSORS:
        return f"its weight is quantised or special ({type(weight).__name__})"
    return None if weight.layout == torch.strided else "its weight is sparse"
