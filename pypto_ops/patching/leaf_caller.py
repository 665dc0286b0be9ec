"""The function through which a patched parent calls an `nn.Linear`, an `nn.RMSNorm`, or a PEFT
adapter that wraps one.

A plain layer is replaced by our op. A layer with hooks or a wrapper is still called, under a
`TorchFunctionMode` that turns its `F.linear` or `F.rms_norm` into our op.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import PLAIN_TENSORS, is_ordinary
from pypto_ops.formulas.table import BUILT_IN_RMS_NORM, LINEAR
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check
from pypto_ops.patching.leaves import CALLS, KINDS, MARK, base_of, is_marked, stock_check
from pypto_ops.patching.quantized import torchao
from pypto_ops.patching.quantized.stored import has_quantised_forward
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy, Used, fused
from pypto_ops.patching.rule import Choice, Options, Rule
from pypto_ops.patching.training import lora

if TYPE_CHECKING:
    from pypto_ops.patching.leaves import Mark

_SEQUENTIAL = nn.Sequential.forward if source.is_torchs(nn.Sequential.forward) else None
# The key tells whether the user named the op.
_PRODUCTS = {is_named: fused(LINEAR, is_named) for is_named in (False, True)}
_NORMS = {is_named: fused(BUILT_IN_RMS_NORM, is_named) for is_named in (False, True)}


def _product(mark: Mark, x: Tensor, weight: object, bias: Tensor | None = None) -> Tensor | None:
    if type(weight) in PLAIN_TENSORS:
        return _PRODUCTS[mark[1]](x, weight, bias) if "linear" in mark[0] else None
    return torchao.product(x, weight, bias) if torchao.OP in mark[0] else None


class _Redirect(torch.overrides.TorchFunctionMode):
    """Turns the layer's own `F.linear` or `F.rms_norm` into our op, while its hooks and wrappers
    run."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.mark = layer.__dict__[MARK]
        is_linear = isinstance(layer, nn.Linear)
        self.function: object = nn.functional.linear if is_linear else nn.functional.rms_norm
        self.shape = (
            (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else None
        )

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result, kwargs = None, kwargs or {}
        if func is self.function and self.shape is None:
            result = _NORMS[self.mark[1]](*args, kwargs["weight"], kwargs["eps"])
        elif func is self.function and not kwargs and args[1].shape == self.shape:
            result = _product(self.mark, *args)
        return func(*args, **kwargs) if result is None else result


@functools.lru_cache(maxsize=1)
def _caller(
    linear_fails: Callable[[None], object], norm_fails: Callable[[None], object]
) -> Callable[..., object]:
    def call(m: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if not isinstance(m, nn.Module):
            return m(*args, **kwargs)
        if type(m) is nn.Sequential and len(args) == 1 and not kwargs and _is_plain_slice(m):
            (x,) = args
            for part in m:
                x = call(part, x)
            return x
        layer = m if MARK in m.__dict__ else base_of(m)
        mark = layer.__dict__.get(MARK)
        may_fuse = layer is not m and len(args) == 1 and not kwargs
        if may_fuse and (result := lora.product(m, mark, args[0])) is not None:
            return result
        if mark is None or has_quantised_forward(layer):
            return m(*args, **kwargs)
        is_linear, cls = isinstance(layer, nn.Linear), type(m)
        if layer is not m:
            # A `device_map` hook on the adapter moves inputs that the adapter's matrices may need.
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


def caller() -> Callable[..., object]:
    """Return `call(module, *args, **kwargs)`, which uses our op if the module is marked."""
    return _caller(stock_check(nn.Linear).fails, stock_check(nn.RMSNorm).fails)


def _is_plain_slice(m: nn.Sequential) -> bool:
    """Slicing a patched `nn.Sequential` gives an unpatched one, whose layers `call` must run
    itself."""
    return nn.Sequential.forward is _SEQUENTIAL and _is_bare(m, nn.Sequential)


def _own(m: nn.Module, name: str) -> Tensor | None:
    """Return `getattr(m, name)`, without the detour through `Module.__getattr__` if possible."""
    is_plain = type(m) is nn.Linear and name in m._parameters and name not in m.__dict__
    return m._parameters[name] if is_plain else getattr(m, name)


def _is_bare(m: nn.Module, cls: type) -> bool:
    if cls.__call__ is not nn.Module.__call__ or m._compiled_call_impl is not None:
        return False
    return not (guards.why_called(m, cls) or guards.why_every_call_is_seen())


def call_forward(m: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Replace `m.forward(...)`, which runs no hooks."""
    if not is_marked(m) or has_quantised_forward(base_of(m)):
        return m.forward(*args, **kwargs)
    with _Redirect(base_of(m)):
        return m.forward(*args, **kwargs)


class _CallsOfBase(Rule):
    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), "base_layer")):
                return routed(copy, node)
        return None


_ADAPTERS: dict[
    tuple[object, type], tuple[Callable[..., object] | None, Callable[[None], object]]
] = {}


def _adapters_forward(cls: type[nn.Module]) -> Callable[..., object] | None:
    """Return a copy of an adapter's forward that calls its base layer through `caller`.

    It is made on first use, since PEFT may be applied after `patch`. With None, the caller falls
    back to `_Redirect`, which is only slower.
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
    # Record the checks that `caller` uses, so that the report asks the same ones.
    copy.use([CALLS, *(Used(kind.__name__, (stock_check(kind),)) for kind in KINDS)])
    call.args, call.func = [call.func, *call.args], source.expression(copy.refer(caller()), call)
    return call
