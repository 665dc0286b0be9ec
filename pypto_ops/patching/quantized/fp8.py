"""Runs the linear layers of a `quant_method: fp8` checkpoint on `quantized_linear`.

No library runs such layers without a GPU, so they keep our forward even after `unpatch`. Each call
then dequantises the weight.
"""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor, nn

from pypto_ops.ops.products._quantized import FP8
from pypto_ops.patching.quantized import casts, held
from pypto_ops.patching.quantized.scheme import Header, Scheme
from pypto_ops.patching.quantized.stored import HELD, OP, why_not_a_layer
from pypto_ops.patching.rule import Rule

if TYPE_CHECKING:
    from transformers import FineGrainedFP8Config


def scheme_of(config: FineGrainedFP8Config) -> Scheme:
    rows, columns = config.weight_block_size or (0, 0)
    static = "activation_scale" if config.activation_scheme == "static" else ""
    return Scheme(FP8, 8, (rows, columns), "weight", "weight_scale_inv", input_scale=static)


class _Binding:
    """Gives a layer our forward, and does so again while the layer is being unpickled.

    A pickle stores a bound method by name, and looks it up before the layer has its attributes.
    This object comes before `forward` among those attributes, so the lookup finds our forward.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        vars(layer).update(_pypto_binding=self, forward=MethodType(held.forward, layer))

    def __reduce__(self) -> tuple[object, ...]:
        return _Binding, (self.layer,)


def prepare(layer: nn.Linear, headers: dict[str, Header]) -> None:
    """Give a layer on the meta device the checkpoint's parameters and our forward. The forward must
    be in place before a `device_map` wraps it."""
    vars(layer)[casts.DTYPE] = layer.weight.dtype
    _Binding(layer)
    for name, header in headers.items():
        layer.register_parameter(name, nn.Parameter(header.empty("meta"), requires_grad=False))


def _expanding(layer: nn.Linear, input: Tensor) -> Tensor:
    held.check_intact(layer)
    return F.linear(input, held.dense_weight(layer, True), layer.bias)


def _show_dense(layer: nn.Linear, *_: object) -> None:
    held.show_dense(layer)


def hold(layer: nn.Linear, scheme: Scheme) -> None:
    """Finish setting up a layer, once its parameters are loaded."""
    for name, tensor in layer.named_parameters(recurse=False):
        tensor.requires_grad_(tensor.requires_grad and name == "bias")
    held.hold(layer, scheme, _expanding, _show_dense)


class Layers(Rule[nn.Linear]):
    op, needs_no_parent = OP, True

    def concerns(self, module: nn.Module) -> bool:
        return HELD in vars(module) and "quantization_scheme" not in vars(module)

    def obstacle(self, module: nn.Linear) -> str | None:
        own = vars(module)[HELD]
        sizes = module.out_features, module.in_features
        why: str | None = own.scheme.why_not(module._parameters, *sizes) or own.check.why(None)
        return why_not_a_layer(module) or why
