"""Runs linear layers that compressed-tensors has quantised on `quantized_linear`.

That library gives each layer a forward that needs a dense weight, and gives the model a hook that
dequantises every weight on the first call. While the model is patched, we remove that hook and
replace those forwards. `unpatch` restores both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

from pypto_ops._extras import require
from pypto_ops.ops.products._quantized import FP8
from pypto_ops.patching import leaves
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.quantized import held
from pypto_ops.patching.quantized.scheme import Scheme
from pypto_ops.patching.quantized.stored import HELD, OP, why_not_a_layer
from pypto_ops.patching.rule import Rule

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from transformers import PreTrainedModel

    from pypto_ops.patching.interfaces import CompressedLinear

# The attributes that hold a layer's `_Library`, and the hook that was removed from a model.
_LIBRARY, _HOOK = "_pypto_compressed", "_pypto_decompress_hook"


def _is_compressed_tensors(module: nn.Module) -> TypeGuard[CompressedLinear]:
    return "quantization_scheme" in vars(module) and isinstance(module, nn.Linear | nn.Embedding)


def _block(weights: QuantizationArgs) -> tuple[int, int] | None:
    if weights.strategy == "block" and weights.type == "float":
        return weights.block_structure[0], weights.block_structure[1]
    if weights.strategy == "tensor" and weights.symmetric:
        return 0, 0
    if weights.strategy in ("channel", "group"):
        return 1, weights.group_size if weights.strategy == "group" else 0
    return None


def _why_not_inputs(inputs: QuantizationArgs, is_fp8: bool) -> str | None:
    if is_fp8:
        is_alike = (inputs.type, inputs.num_bits, inputs.symmetric) == ("float", 8, True)
        if not is_alike or (inputs.dynamic is not True and inputs.strategy != "tensor"):
            return "its weight is FP8, but its inputs are not quantised to plain FP8"
    elif (inputs.type, inputs.num_bits, inputs.symmetric) != ("int", 8, True):
        return "its inputs are not quantised to symmetric int8"
    elif (inputs.strategy, inputs.dynamic) not in (("token", True), ("tensor", False)):
        return "its inputs are not quantised token by token, or with one static scale"
    return None


def scheme_of(theirs: QuantizationScheme, is_packed: bool) -> Scheme | str:
    """Return our form of one of the library's schemes, or why the ops do not take it."""
    weights, inputs = theirs.weights, theirs.input_activations
    if weights is None:
        return "its weight is not quantised"
    kind = f"{weights.type}{weights.num_bits}"
    if kind not in ("int4", "int8", "float8"):
        return f"its weight is quantised to {kind}, not int4, int8 or float8"
    if (block := _block(weights)) is None:
        return f"its weight is quantised by {weights.strategy}, not by channel or group"
    if (is_fp8 := kind == "float8") and not weights.symmetric:
        return "its weight is FP8 with zero points"
    if getattr(weights, "scale_dtype", None) == torch.uint8:
        return "its scales are exponents, as in the MX formats"
    if theirs.output_activations is not None:
        return "its outputs are quantised"
    if inputs and (why := _why_not_inputs(inputs, is_fp8)):
        return why
    return Scheme(
        FP8 if is_fp8 else torch.int32 if is_packed else torch.int8,
        weights.num_bits if is_packed else 8,
        block,
        "weight_packed" if is_packed else "weight",
        "weight_scale",
        "" if weights.symmetric else "weight_zero_point",
        "input_scale" if inputs and not inputs.dynamic else "",
        quantize_input=inputs is not None and not is_fp8,
    )


def _taken(module: CompressedLinear) -> Scheme | str:
    """Return the layer's scheme, or why the op does not take the layer."""
    tensors = module._parameters
    scheme = scheme_of(module.quantization_scheme, "weight_packed" in tensors)
    if isinstance(found := why_not_a_layer(module) or scheme, str):
        return found
    if why := found.why_not_sizes(module.out_features, module.in_features):
        return why
    if module.quantization_status == "decompressed":
        return "compressed-tensors has dequantised its weight; patch before the model's first call"
    if module.quantization_status != "compressed":
        return "its weight is not compressed"
    if why := found.why_not(tensors, module.out_features, module.in_features):
        return why
    return found if _forwards(module) else "its forward was replaced on this instance"


@dataclass
class _Library:
    """Holds the library's forward for a layer while ours replaces it."""

    forward: Callable[[CompressedLinear, Tensor], Tensor]
    # A dequantised copy of the layer, and the addresses and versions that it was made from.
    dense: CompressedLinear | None = None
    source: object = None


def _expanded(module: CompressedLinear) -> CompressedLinear:
    """Return a dequantised copy of the layer. The original stays compressed, as must its
    checkpoint."""
    library = vars(module)[_LIBRARY]
    tensors = [t for t in module._parameters.values() if t is not None]
    source = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors]
    if source != library.source:
        dense = object.__new__(declared_class(type(module)))
        vars(dense).update(vars(module), _parameters=dict(module._parameters))
        for name in ("weight", "_apply", HELD, _LIBRARY, leaves.MARK):
            vars(dense).pop(name, None)
        with torch.inference_mode(False):
            require("compressed_tensors.compressors").decompress_module(dense)
        if "bias" in module._parameters:
            dense.bias = module.bias
        library.dense, library.source = dense, source
    library.dense.quantization_enabled = getattr(module, "quantization_enabled", True)
    return library.dense


@torch._disable_dynamo  # `torch.compiler.disable` would import the compiler now.
def _through_library(module: CompressedLinear, input: Tensor) -> Tensor:
    library: _Library = vars(module)[_LIBRARY]
    if module.quantization_status != "compressed":
        return library.forward(module, input)
    held.check_intact(module)
    return library.forward(_expanded(module), input)


def _dense_weight(module: CompressedLinear, values: bool) -> Tensor:
    if vars(module)[HELD].scheme:
        return held.dense_weight(module, values)
    weight: Tensor = _expanded(module).weight
    return weight.detach()


def _forwards(module: nn.Module) -> dict[str, Callable[..., Tensor]]:
    """Return the library's forward, or our replacement, keyed by the attribute that holds it. Under
    a `device_map`, that is the attribute which accelerate's wrapper calls."""
    methods = {k: v.__func__ for k, v in vars(module).items() if isinstance(v, MethodType)}
    return {
        name: function
        for name, function in methods.items()
        if function is held.forward or function.__code__.co_name == "quantized_forward"
    }


def _show_dense(layer: CompressedLinear, *_: object) -> None:
    if layer.quantization_status == "compressed":
        held.show_dense(layer, _dense_weight)


def _hold(layer: CompressedLinear) -> None:
    for name, function in _forwards(layer).items():
        if function is not held.forward:
            scheme = None if isinstance(found := _taken(layer), str) else found
            held.hold(layer, scheme, _through_library, _show_dense)
            vars(layer).update(
                {_LIBRARY: _Library(function), name: MethodType(held.forward, layer)}
            )


def _release(layer: CompressedLinear) -> None:
    if library := vars(layer).pop(_LIBRARY, None):
        vars(layer).update(dict.fromkeys(_forwards(layer), MethodType(library.forward, layer)))
        held.release(layer)


def _has_compressed_layers(model: nn.Module) -> bool:
    if "ct_decompress_hook" not in vars(model):
        return False
    return any(_is_compressed_tensors(m) and isinstance(_taken(m), Scheme) for m in model.modules())


def _keep_compressed(model: PreTrainedModel, is_on: bool) -> None:
    for layer in filter(_is_compressed_tensors, model.modules()):
        (_hold if is_on else _release)(layer)
    hooks, handle = model._forward_pre_hooks, vars(model).get("ct_decompress_hook")
    if is_on and handle.id in hooks:
        vars(model)[_HOOK] = hooks.pop(handle.id)
    elif not is_on and (hook := vars(model).pop(_HOOK, None)) and handle:
        hooks[handle.id] = hook
        hooks.move_to_end(handle.id, last=False)


class Layers(Rule["CompressedLinear"]):
    op, needs_no_parent = OP, True

    def concerns(self, module: nn.Module) -> bool:
        return _is_compressed_tensors(module)

    def obstacle(self, module: CompressedLinear) -> str | None:
        if isinstance(why := _taken(module), str):
            return why
        own: held.Held | None = vars(module).get(HELD)
        return own.check.why(None) if own else "the model that holds it is not patched; call patch"


class Model(Rule):
    """Installs our forward on all of a model's quantised layers, even the skipped ones."""

    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return _has_compressed_layers(module)

    def why_absent(self, module: nn.Module) -> None:
        return None

    def attachment(self, module: nn.Module) -> Callable[[nn.Module, bool], None]:
        return _keep_compressed
