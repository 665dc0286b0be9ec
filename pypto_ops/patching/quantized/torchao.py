"""Linear layers whose weight is one of torchao's tensor subclasses."""

from typing import Any

from torch import Tensor, nn

from pypto_ops.formulas.operands import takes
from pypto_ops.ops._quantized import MAX_INT8_SUM
from pypto_ops.patching.quantized.stored import OP as OP
from pypto_ops.patching.quantized.stored import Stored, why_not_a_layer
from pypto_ops.patching.rule import Rule


def _is_torchao(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao.")


def _why_not_int8_tensor(weight: Any) -> str | None:
    if type(weight).__name__ != "Int8Tensor":
        return f"its weight is quantised as {type(weight).__name__}, not Int8Tensor"
    if weight.act_pre_scale is not None:
        return "its inputs are scaled before they are quantised"
    if weight.block_size[0] != 1 and weight.scale.numel() != 1:
        return "its weight is quantised in blocks of several rows"
    if (inputs := weight.act_quant_kwargs) is None:
        return None
    if weight.act_quant_scale is not None or type(inputs.granularity).__name__ != "PerRow":
        return "its inputs are not quantised token by token"
    if inputs.mapping_type.name != "SYMMETRIC" or inputs.reduce_range:
        return "its inputs are not quantised symmetrically over all of int8"
    if weight.scale.shape[1] != 1 or weight.shape[1] > MAX_INT8_SUM:
        return f"int8 inputs need one scale a row, and at most {MAX_INT8_SUM} features"
    return None


def operands(weight: Any, bias: Tensor | None) -> Stored | None:
    """Return what `F.linear` means with this weight, if `quantized_linear` computes that."""
    if not _is_torchao(weight) or _why_not_int8_tensor(weight):
        return None
    scale = weight.scale
    # torchao reads zero points only where a row has several groups.
    zero_point = weight.zero_point if scale.numel() > weight.shape[0] else None
    return Stored(weight.qdata, scale, zero_point, bias, 8, weight.act_quant_kwargs is not None)


def product(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    stored = operands(weight, bias) if takes(x) else None
    # Even under autocast, torchao gives its input's dtype.
    return None if stored is None else stored.product(x).to(x.dtype)


class Layers(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return _is_torchao(module._parameters.get("weight"))

    def obstacle(self, module: nn.Module) -> str | None:
        return why_not_a_layer(module) or _why_not_int8_tensor(module.weight)
