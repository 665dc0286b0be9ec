"""Runs a PEFT LoRA layer and its base layer as one call of `lora_linear`.

The layer's forward is recognised by its digest. `leaf_caller` calls `product` where the patched
parent would call the layer, so the adapter may be added before or after `patch`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.core.native import native
from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS, takes
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.quantized.layers import quantised
from pypto_ops.patching.quantized.stored import by_row, has_quantised_forward
from pypto_ops.patching.reader import source
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers.upstream import digest_of

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

    from pypto_ops.patching.leaves import Mark

_OP = torch.ops.pypto.lora_linear.default
# The forward of `peft.tuners.lora.Linear` in PEFT 0.17, and from 0.18 on.
_DIGESTS = "a02c1924743c864d", "3ea886918b42156f"
# Methods that this forward calls. PEFT's own versions do not change the result.
_HELPERS = "_check_forward_args", "_cast_input_dtype"
# Our adapter GEMMs are in fp32. Above this rank, PEFT's are faster on a CPU with bf16 instructions.
_HIGHEST_RANK_IN_BF16 = 32


def is_lora(module: nn.Module) -> bool:
    return leaves.is_adapter(module) and "lora_A" in module._modules


def _why_not_parts(layer: LoraLayer) -> str | None:
    """Return why the op cannot replace this layer as it is configured now, or None."""
    if why := guards.why_called(layer, type(layer)):
        return f"it {why}"
    own, parts = layer.__dict__, layer._modules
    if layer._compiled_call_impl or "_hf_hook" in own or not own.keys().isdisjoint(_HELPERS):
        return "it has a wrapper"
    if layer.disable_adapters or layer.merged:
        return "its adapters are disabled or merged"
    if len(names := _active(layer)) != 1:
        return "it does not have exactly one active adapter"
    if names[0] in layer.lora_variant or not own.get("cast_input_dtype_enabled", True):
        return "it is a variant of LoRA, such as DoRA"
    for name in ("lora_A", "lora_B"):
        part = parts[name]._modules[names[0]]
        if why := guards.why_called(part, nn.Linear):
            return f"its {name} {why}"
        if part._parameters.get("bias") is not None or "weight" not in part._parameters:
            return f"its {name} has a bias or a special weight"
    dropout = parts["lora_dropout"]._modules[names[0]]
    is_dropout = type(dropout) is nn.Dropout and dropout.p < 1 and not dropout.inplace
    if why := guards.why_called(dropout, nn.Dropout if is_dropout else nn.Identity):
        return f"its lora_dropout {why}"
    if not isinstance(layer.scaling[names[0]], int | float):
        return "its scaling is not a number"
    if isinstance(base := quantised(parts["base_layer"]), str):
        return f"its base_layer {base}"
    return (
        "its base_layer has a static input scale" if base and base.input_scale is not None else None
    )


def _active(layer: LoraLayer) -> list[str]:
    own = layer._modules["lora_A"]._modules
    return [name for name in layer.active_adapters if name in own]


def _facts(cls: type[nn.Module]) -> list[Fact]:
    if digest_of(cls.forward) not in _DIGESTS or len(source.layers(cls.forward)) > 1:
        raise source.Unreadable("its forward is not a known form of PEFT's for a linear layer")
    facts = [guards.NO_FUNCTION_MODE, *guards.plain_calls(cls), *leaves.stock_facts(nn.Linear)]
    for name in _HELPERS:
        if not source.home(getattr(cls, name)).startswith("peft."):
            raise source.Unreadable(f"its {name} was replaced")
        facts += guards.method(cls, name)
    for owner, name in (nn.Dropout, "forward"), (nn.Identity, "forward"), (F, "dropout"):
        if not source.is_torchs(getattr(owner, name)):
            raise source.Unreadable(f"{owner.__name__}.{name} was replaced")
        facts.append(guards.member(owner, name))
    return [*facts, guards.asks(_why_not_parts)]


def why_not(layer: nn.Module) -> str | None:
    return guards.proven(_facts, type(layer)).why(layer)


def _dtype_of_product(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """Return the dtype of the base layer's result. For a quantised layer, `weight` is the stored
    one."""
    if x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype if weight.dtype == x.dtype or weight.dtype not in FLOAT_DTYPES else None


def _is_slower_on_cpu(weight: Tensor, a: Tensor) -> bool:
    """Tell whether it is faster to run PEFT's code, with only the base layer on our op."""
    if weight.dtype in FLOAT_DTYPES and weight.stride(-1) != 1:  # The op would copy it each time.
        return True
    if a.shape[0] <= _HIGHEST_RANK_IN_BF16:
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else a.dtype
    return dtype == torch.bfloat16 and "bf16_dots" in native.extensions()


def product(layer: LoraLayer, mark: Mark | None, x: object) -> Tensor | None:
    """Return `layer(x)`, or None if the layer must be called. `mark` is that of its base layer."""
    if not mark or leaves.LORA not in mark[0] or torch.compiler.is_compiling():
        return None
    if type(x) is not Tensor or not is_lora(layer) or not policy.uses(leaves.LORA, x, mark[1]):
        return None
    if guards.proven(_facts, type(layer)).fails(layer):
        return None
    (name,), parts = _active(layer), layer._modules
    a, b = (parts[part]._modules[name]._parameters["weight"] for part in ("lora_A", "lora_B"))
    base = parts["base_layer"]
    stored = quantised(base)
    assert not isinstance(stored, str)  # The check above has ruled that out.
    weight, bias = (stored.weight, stored.bias) if stored else (base.weight, base.bias)
    floats = [x, a, b, *([] if stored else [weight]), *([] if bias is None else [bias])]
    if not (all([type(each) in PLAIN_TENSORS for each in floats]) and takes(*floats)):
        return None
    if (dtype := _dtype_of_product(x, weight)) is None or not x.dim():
        return None
    if a.dtype != b.dtype or a.dtype not in (dtype, torch.promote_types(dtype, torch.float32)):
        return None
    if x.is_cpu and not mark[1] and _is_slower_on_cpu(weight, a):
        return None

    dropout, scaling, keep = parts["lora_dropout"]._modules[name], layer.scaling[name], None
    if dropout.training and (share := getattr(dropout, "p", 0)) and x.numel():
        if torch._C._are_functorch_transforms_active():  # vmap has its own rules for randomness.
            return None
        # The same random draws as `F.dropout` on the CPU, so a seed drops the same elements.
        keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - share)
        scaling = scaling / (1 - share)
    out: Tensor
    if not stored:
        out = _OP(x, weight, a, b, bias, scaling, keep)
        return out
    rest = by_row(stored.scale, weight), stored.zero_point, stored.bits, stored.quantize_input
    out = _OP(x, weight, a, b, bias, scaling, keep, *rest)
    # Even under autocast, torchao gives its input's dtype.
    return out if has_quantised_forward(base) else out.to(x.dtype)


class Lora(Rule):
    """Only names the op. It is recorded in each base layer's mark, since the adapter may come
    later."""

    op = leaves.LORA
