"""Runs linear layers whose weight is torchao's `Int8Tensor` on `quantized_linear`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS, takes
from pypto_ops.ops.products._quantized import MAX_INT8_SUM
from pypto_ops.patching.quantized.stored import OP as OP
from pypto_ops.patching.quantized.stored import Stored, why_not_a_layer
from pypto_ops.patching.rule import Rule

if TYPE_CHECKING:
    from torchao.quantization import Int8Tensor
    from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs


def is_torchao(weight: object) -> bool:
    """Dynamo cannot read the module of a plain tensor's class, so those are ruled out first."""
    return type(weight) not in PLAIN_TENSORS and type(weight).__module__.startswith("torchao.")


def _why_not_tensors(weight: Int8Tensor) -> str | None:
    levels, scale, zero_point = weight.qdata, weight.scale, weight.zero_point
    if levels.dtype != torch.int8 or scale.dtype not in FLOAT_DTYPES:
        return f"its weight is stored as {levels.dtype} with scales of {scale.dtype}"
    is_by_row = scale.shape[:-1] == levels.shape[:-1] and scale.shape[-1] > 0
    if scale.numel() == 1 or (is_by_row and scale.shape[-1] == 1):
        return None  # torchao reads zero points only where a row has several groups.
    if not is_by_row:
        return "its weight is quantised in blocks of several rows"
    if scale.shape[-1] * weight.block_size[-1] != levels.shape[-1]:
        return "its weight is quantised in groups that do not divide its rows evenly"
    if zero_point is not None and (zero_point.dtype, zero_point.shape) != (torch.int8, scale.shape):
        return f"its zero_point is {zero_point.dtype} of shape {list(zero_point.shape)}"
    return None


def _why_not_inputs(weight: Int8Tensor, inputs: QuantizeTensorToInt8Kwargs) -> str | None:
    granularity, static = type(inputs.granularity).__name__, weight.act_quant_scale
    if static is None:
        is_known = granularity == "PerRow"
    else:
        is_known = granularity == "PerTensor" and static.numel() == 1
        is_known = is_known and static.dtype in FLOAT_DTYPES
    if not is_known:
        return "its inputs are not quantised token by token, or with one static scale"
    is_shifted = static is not None and weight.act_quant_zero_point is not None
    if inputs.mapping_type.name != "SYMMETRIC" or inputs.reduce_range or is_shifted:
        return "its inputs are not quantised symmetrically over all of int8"
    if _has_groups(weight) or weight.shape[-1] > MAX_INT8_SUM:
        return f"int8 inputs need one scale a row, and at most {MAX_INT8_SUM} features"
    return None


def _has_groups(weight: Int8Tensor) -> bool:
    return bool(weight.scale.numel() != 1 and weight.scale.shape[-1] != 1)


def why_not_int8_tensor(weight: Int8Tensor) -> str | None:
    """Return why the op cannot take this weight, which may have a leading axis of experts."""
    if type(weight).__name__ != "Int8Tensor":
        return f"its weight is quantised as {type(weight).__name__}, not Int8Tensor"
    if weight.act_pre_scale is not None:
        return "its inputs are scaled before they are quantised"
    inputs = weight.act_quant_kwargs
    return _why_not_tensors(weight) or (None if inputs is None else _why_not_inputs(weight, inputs))


def operands(weight: Int8Tensor, bias: Tensor | None) -> Stored | None:
    """Return the operands with which `quantized_linear` equals `F.linear` here, or None."""
    if not is_torchao(weight) or why_not_int8_tensor(weight):
        return None
    zero_point = weight.zero_point if _has_groups(weight) else None
    rounds = weight.act_quant_kwargs is not None
    static = weight.act_quant_scale if rounds else None
    return Stored(weight.qdata, weight.scale, zero_point, bias, 8, rounds, static)


def product(x: Tensor, weight: Int8Tensor, bias: Tensor | None) -> Tensor | None:
    stored = operands(weight, bias) if takes(x) else None
    # Even under autocast, torchao gives its input's dtype.
    return None if stored is None else stored.product(x).to(x.dtype)


class Layers(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return is_torchao(module._parameters.get("weight"))

    def obstacle(self, module: nn.Module) -> str | None:
        return why_not_a_layer(module) or why_not_int8_tensor(module.weight)
