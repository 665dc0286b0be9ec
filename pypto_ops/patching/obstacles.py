"""Why one instance of a layer is left alone, though its class can be patched."""

import inspect
from types import MethodType

import torch
from torch import nn

from pypto_ops.patching import fused, guards
from pypto_ops.patching.rules import Rule
from pypto_ops.patching.state import Patch


def _is_foreign(module: nn.Module, name: str) -> bool:
    method = vars(module)[name]
    # Removing an accelerate hook leaves the class's own method on the instance.
    is_stock = method == MethodType(getattr(type(module), name), module)
    return not is_stock and not isinstance(getattr(method, "__self__", None), Patch)


def _replaced_method(module: nn.Module) -> str | None:
    for name in vars(module):
        if inspect.isfunction(getattr(type(module), name, None)) and _is_foreign(module, name):
            return f"its {name} was replaced on this instance"
    return "the kernels package replaced part of it" if guards.kernelized(module) else None


def _linear_obstacle(module: nn.Linear) -> str | None:
    if guards.hooked(module):
        return "it has hooks"
    weight = module.weight
    # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
    is_plain = type(weight) in fused.PLAIN_TENSORS or type(weight).__name__ == "DTensor"
    if not is_plain or weight.dtype not in fused.FLOAT_DTYPES:
        return f"its weight is quantised or special ({type(weight).__name__}, {weight.dtype})"
    return None if weight.layout == torch.strided else "its weight is sparse"


def _bypass_obstacle(name: str, child: nn.Module, known: guards.Known) -> str | None:
    if not guards.is_known(child, known):
        return f"its {name} is a {type(child).__name__}"
    if guards.hooked(child):
        return f"its {name} has hooks"
    return f"its {name} has another forward" if _replaced_method(child) else None


def obstacle(module: nn.Module, op: str, rule: Rule) -> str | None:
    """Return why `module` cannot use `op`, or None if it can."""
    reasons = [_replaced_method(module)]
    reasons += [_bypass_obstacle(name, getattr(module, name), rule.known) for name in rule.bypassed]
    if isinstance(module, nn.Linear):
        reasons.append(_linear_obstacle(module))
    if op == "attention":
        implementation = getattr(module.config, "_attn_implementation", None)
        if implementation != "sdpa":
            reasons.append(f"the model uses {implementation!r} attention, not 'sdpa'")
    if op in ("causal_conv1d", "gated_rms_norm"):
        activation = getattr(module, "activation", "silu")
        if activation not in fused.SILU_NAMES:
            reasons.append(f"its activation is {activation!r}")
    return next(filter(None, reasons), None)
