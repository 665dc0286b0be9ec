"""The operands of `quantized_linear`, in one form for every quantisation library."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.patching.classes import declared_class

OP = "quantized_linear"
# Where a layer keeps its `held.Held`.
HELD = "_pypto_quantised"


def by_row(scale: Tensor, weight: Tensor) -> Tensor:
    """Expand a single scale to one per row. It is also detached: transformers loads scales as
    trainable parameters, but no library trains them."""
    scale = scale.detach() if torch.is_grad_enabled() and scale.requires_grad else scale
    return scale.expand(*weight.shape[:-1], 1) if scale.numel() == 1 else scale


class Stored(NamedTuple):
    """The arguments of `quantized_linear` after `x`, except that `scale` may be a single number."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None
    bits: int
    quantize_input: bool
    input_scale: Tensor | None

    def product(self, x: Tensor) -> Tensor:
        scale = by_row(self.scale, self.weight)
        out: Tensor = torch.ops.pypto.quantized_linear(x, self.weight, scale, *self[2:])
        return out


def has_quantised_forward(layer: nn.Module) -> bool:
    """Tell whether the layer has a forward from compressed-tensors, or one of ours."""
    return "quantization_scheme" in layer.__dict__ or HELD in layer.__dict__


def why_not_a_layer(module: nn.Module) -> str | None:
    if declared_class(type(module)).forward is not nn.Linear.forward:
        return f"it is a quantised {type(module).__name__}, not a plain linear layer"
    for weight in module.parameters(recurse=False):
        if type(weight).__name__ == "DTensor":
            return "its quantised weight is sharded"
        if weight.device.type not in ("cpu", "npu", "meta"):
            return f"it is on {weight.device.type}, for which we have no kernels"
    return None
