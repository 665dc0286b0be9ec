"""torch's own `Linear` and `RMSNorm`, which keep their class.

Tools such as `quantize_dynamic` look for exactly these classes. So `patch` only marks such a layer,
and its parent's rewritten code calls it through `call`.
"""

import ast
import functools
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
from pypto_ops.patching.reader.rewrite import Copy, Used, fused
from pypto_ops.patching.rule import Choice, Options, Rule

# The attribute in which a layer keeps its ops, and whether they were named. Pickles hold it.
MARK = "_pypto_ops"
# Marks the code that calls such layers. Unlike an op, it is not chosen or reported.
CALLS = "calls of torch's layers"

_OPS = {nn.Linear: ("linear", torchao.OP), nn.RMSNorm: ("rms_norm",)}
_SEQUENTIAL = nn.Sequential.forward if source.is_torchs(nn.Sequential.forward) else None
# Each by whether its op was named.
_PRODUCTS = {is_named: fused(LINEAR, is_named) for is_named in (False, True)}
_NORMS = {is_named: fused(BUILT_IN_RMS_NORM, is_named) for is_named in (False, True)}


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
    """Return the layer under PEFT's adapters, and under its wrapper of `modules_to_save`."""
    for name in ("base_layer", "original_module"):
        if (inner := module._modules.get(name)) is not None:
            return _base(inner)
    return module


def is_marked(module: Any) -> bool:
    return isinstance(module, nn.Module) and MARK in vars(_base(module))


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
        if not isinstance(m, nn.Module):
            return m(*args, **kwargs)
        if type(m) is nn.Sequential and len(args) == 1 and not kwargs and _is_plain_slice(m):
            (x,) = args
            for part in m:
                x = call(part, x)
            return x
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
        if not is_ordinary(args[0] if args else kwargs.get("input")):
            return m(*args, **kwargs)
        with _Redirect(layer):
            return m(*args, **kwargs)

    return call


def caller() -> Any:
    """Return a function that calls a module with some arguments, on our op if that is marked."""
    return _caller(stock_check(nn.Linear).fails, stock_check(nn.RMSNorm).fails)


def _is_plain_slice(m: nn.Sequential) -> bool:
    """A slice of a patched `nn.Sequential` is a stock one."""
    return nn.Sequential.forward is _SEQUENTIAL and _is_bare(m, nn.Sequential)


def _own(m: nn.Module, name: str) -> Any:
    """Return `getattr(m, name)`, without the detour through `Module.__getattr__` if possible."""
    is_plain = type(m) is nn.Linear and name in m._parameters and name not in m.__dict__
    return m._parameters[name] if is_plain else getattr(m, name)


def _is_bare(m: nn.Module, cls: type) -> bool:
    if cls.__call__ is not nn.Module.__call__ or m._compiled_call_impl is not None:
        return False
    return not (guards.why_called(m, cls) or guards.why_every_call_is_seen())


def call_forward(m: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `m.forward(...)`, which runs no hooks."""
    if not is_marked(m) or "quantization_scheme" in _base(m).__dict__:
        return m.forward(*args, **kwargs)
    with _Redirect(_base(m)):
        return m.forward(*args, **kwargs)


class _CallsOfBase(Rule):
    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), "base_layer")):
                return routed(copy, node)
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


def routed(copy: Copy, call: ast.Call) -> ast.Call:
    # The report must ask the checks that this code holds.
    copy.use([CALLS, *(Used(kind.__name__, (stock_check(kind),)) for kind in _OPS)])
    call.args, call.func = [call.func, *call.args], source.expression(copy.refer(caller()), call)
    return call


def why_not_redirected(layer: nn.Module) -> str | None:
    """Return why a call of the layer through `call` does not run our op, if it does not."""
    name = "linear" if isinstance(layer, nn.Linear) else "rms_norm"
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
