"""Marks torch's own `Linear` and `RMSNorm` layers, the leaves of a model, which keep their class.

Tools such as `quantize_dynamic` look for exactly these classes. So `patch` only sets an attribute
on such a layer, and its parent's rewritten code calls it through `leaf_caller`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.quantized import torchao
from pypto_ops.patching.quantized.stored import has_quantised_forward
from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.rule import Options

# The attribute that holds a layer's `Mark`. Pickles store it, so its name and form never change.
MARK = "_pypto_ops"
# Labels the code that calls such layers. Unlike an op, it is not selected or reported.
CALLS = "calls of torch's layers"
# The ops that a layer may use, and whether the user named them.
Mark = tuple[tuple[str, ...], bool]

# The op that runs a layer together with its LoRA adapter, which may be added after `patch`.
LORA = "lora_linear"

# The ops that each kind of layer may be marked with.
KINDS = {nn.Linear: ("linear", torchao.OP, LORA), nn.RMSNorm: ("rms_norm",)}


def kind_of(module: nn.Module) -> type[nn.Module] | None:
    """Return `nn.Linear` or `nn.RMSNorm` for a layer that has its forward from one of them."""
    for base in declared_class(type(module)).__mro__:
        if base in KINDS or "forward" in vars(base):
            return base if base in KINDS else None
    return None


def mark_for(module: nn.Module, options: Options) -> Mark | None:
    kind = kind_of(module)
    ops = tuple(op for op in KINDS[kind] if op in options.ops) if kind else ()
    return (ops, options.any_device) if ops else None


def stock_facts(kind: type[nn.Module]) -> list[Fact]:
    """The facts that the forward of `nn.Linear` or `nn.RMSNorm` and its callees are torch's."""
    if not source.is_torchs(kind.forward):
        raise source.Unreadable(f"{kind.__name__}.forward was replaced")
    # `followed` enters torch's code only for a method, so it is given a placeholder owner.
    facts = [guards.member(kind, "forward"), *followed(kind.forward, Term("unknown"))]
    return [*facts, *guards.no_property(kind, "weight", "bias")]


def stock_check(kind: type[nn.Module]) -> Check:
    return guards.proven(stock_facts, kind)


def is_adapter(module: object) -> bool:
    """Tell whether `module` is a PEFT adapter, which wraps a `base_layer`."""
    return isinstance(module, nn.Module) and "base_layer" in module._modules


def why_not_product(parent: nn.Module, name: str) -> str | None:
    layer = None if name in parent.__dict__ else parent._modules.get(name)
    why = "has an adapter" if is_adapter(layer) else guards.why_called(layer, nn.Linear)
    if why or layer is None:
        return why
    if has_quantised_forward(layer) or type(layer.weight) not in PLAIN_TENSORS:
        return "is quantised or sharded"
    return None if layer.bias is None else "has a bias"


def plain_product(name: str, why_not: Callable[..., str | None] = why_not_product) -> list[Fact]:
    """The facts that calling the child of this name only multiplies by its weight."""
    own = Fact(f"{{0}}(self, {name!r})", (why_not,), f"its {name} {{}}")
    return [own, *guards.plain_calls(nn.Linear), *stock_facts(nn.Linear)]


def base_of(module: nn.Module) -> nn.Module:
    """Return the layer under PEFT's adapters, and under its wrapper of `modules_to_save`."""
    for name in ("base_layer", "original_module"):
        if (inner := module._modules.get(name)) is not None:
            return base_of(inner)
    return module


def is_marked(module: object) -> bool:
    return isinstance(module, nn.Module) and MARK in vars(base_of(module))


def why_not_redirected(layer: nn.Module) -> str | None:
    """Return why a call of the layer by a patched parent does not run our op, if it does not."""
    name = "linear" if isinstance(layer, nn.Linear) else "rms_norm"
    if not reaches(layer.forward, lambda f: name in f.__code__.co_names, layer):
        return "its forward was replaced on this instance"
    return None


def why_not_weight(weight: Tensor, module: nn.Module) -> str | None:
    """Return why `linear` cannot take a module's own weight, if it cannot."""
    if has_quantised_forward(module) or weight.dtype not in FLOAT_DTYPES:
        return "its weight is quantised"
    if type(weight).__name__ == "DTensor":
        # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
        is_gathered = getattr(module, "_is_fsdp_managed_module", False)
        return None if is_gathered else "its weight is sharded"
    if type(weight) not in PLAIN_TENSORS:
        return f"its weight is quantised or special ({type(weight).__name__})"
    return None if weight.layout == torch.strided else "its weight is sparse"
