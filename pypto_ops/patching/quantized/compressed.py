"""Linear layers that compressed-tensors has quantised.

It gives each layer a forward of its own, which needs a dense weight, and gives the model a hook
that expands every weight at the first call. While the model is patched, that hook is set aside and
those forwards are ours.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pypto_ops._extras import require
from pypto_ops.formulas.operands import is_ordinary
from pypto_ops.ops._quantized import MAX_INT8_SUM, WORD_BITS, dequantize
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.quantized.dense_weight import READ_ONLY, DenseWeight
from pypto_ops.patching.quantized.stored import OP, Stored, by_row, why_not_a_layer
from pypto_ops.patching.rule import Rule

# Where a layer keeps its `_Held`, and a model the hook.
_HELD, _HOOK = "_pypto_compressed", "_pypto_decompress_hook"


def _is_compressed_tensors(module: Any) -> bool:
    return "quantization_scheme" in vars(module) and isinstance(module, nn.Linear | nn.Embedding)


def _why_not_weights(module: Any, weights: Any) -> str | None:
    if weights is None:
        return "only its activations are quantised"
    if weights.type != "int" or weights.num_bits not in (4, 8):
        return f"its weight is quantised to {weights.type}{weights.num_bits}, not int4 or int8"
    if weights.strategy not in ("channel", "group", *(("tensor",) if weights.symmetric else ())):
        return f"its weight is quantised by {weights.strategy}, not by channel or group"
    if "weight_g_idx" in module._parameters:
        return "its weight is quantised in groups of reordered columns"
    group = weights.group_size if weights.strategy == "group" else module.in_features
    if module.in_features % group or (_is_packed(module) and group * weights.num_bits % WORD_BITS):
        return "its weight is quantised in groups that are not whole"
    return None


def _why_not_inputs(module: Any, inputs: Any, weights: Any) -> str | None:
    if (inputs.type, inputs.num_bits, inputs.symmetric) != ("int", 8, True):
        return "its inputs are not quantised to symmetric int8"
    if inputs.strategy != "token" or inputs.dynamic is not True:
        return "its inputs are not quantised token by token"
    is_plain = weights.symmetric and weights.strategy != "group" and not _is_packed(module)
    if not is_plain or module.in_features > MAX_INT8_SUM:
        return f"int8 inputs need symmetric int8 rows of at most {MAX_INT8_SUM} features"
    return None


def _why_not_compressed(module: Any) -> str | None:
    scheme = module.quantization_scheme
    inputs = scheme.input_activations
    if why := why_not_a_layer(module) or _why_not_weights(module, scheme.weights):
        return why
    if scheme.output_activations is not None:
        return "its outputs are quantised"
    if why := inputs and _why_not_inputs(module, inputs, scheme.weights):
        return why
    if module.quantization_status == "decompressed":
        return "compressed-tensors has expanded its weight; patch before the model's first call"
    if not _holds_integers(module):
        return "its weight is not compressed"
    return None if _forwards(module) else "its forward was replaced on this instance"


def _is_packed(module: Any) -> bool:
    return "weight_packed" in module._parameters


def _holds_integers(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return _is_packed(module) if weight is None else weight.dtype == torch.int8


@dataclass
class _Held:
    """What a compressed layer needs while its library's forward is set aside."""

    forward: Callable[[Any, Tensor], Tensor]
    is_taken: bool
    bits: int
    quantize_input: bool
    on_load: RemovableHandle
    # The library's forward ends in `F.linear`, which ours does not call.
    check: Check
    # A copy of the layer that the library has expanded, and the tensors that it was made from.
    dense: Any = None
    source: Any = None


def _stored(module: Any, held: _Held) -> Stored:
    tensors = module._parameters
    return Stored(
        tensors["weight_packed" if _is_packed(module) else "weight"],
        tensors["weight_scale"],
        tensors.get("weight_zero_point"),
        module.bias,
        held.bits,
        held.quantize_input and module.__dict__.get("quantization_enabled", True),
    )


def _expanded(module: Any, held: _Held) -> Any:
    """Expand a copy, so that a checkpoint of the model stays wholly compressed."""
    tensors = [t for t in module._parameters.values() if t is not None]
    source = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors]
    if source != held.source:
        dense = object.__new__(declared_class(type(module)))
        vars(dense).update(vars(module), _parameters=dict(module._parameters))
        for name in ("weight", _HELD, leaves.MARK):
            vars(dense).pop(name, None)
        with torch.inference_mode(False):
            require("compressed_tensors.compressors").decompress_module(dense)
        if "bias" in module._parameters:
            dense.bias = module.bias
        held.dense, held.source = dense, source
    held.dense.quantization_enabled = getattr(module, "quantization_enabled", True)
    return held.dense


@torch._disable_dynamo  # `torch.compiler.disable` would import the compiler now.
def _through_library(module: Any, held: _Held, input: Tensor) -> Tensor:
    is_compressed = module.quantization_status == "compressed"
    if is_compressed and held.is_taken and not _holds_integers(module):
        raise RuntimeError(f"a dense weight was assigned to a quantised layer, but {READ_ONLY}")
    return held.forward(_expanded(module, held) if is_compressed else module, input)


def _dense_weight(module: Any, values: bool) -> Tensor:
    held = module.__dict__[_HELD]
    if not held.is_taken:
        return _expanded(module, held).weight.detach()
    weight, scale, zero_point, _, bits, _ = _stored(module, held)
    if not values:
        return scale.detach().new_empty(()).expand(module.out_features, module.in_features)
    return dequantize(weight, by_row(scale.detach(), weight), zero_point, bits, scale.dtype)


def _is_ours(layer: Any, held: _Held) -> bool:
    is_marked = OP in layer.__dict__.get(leaves.MARK, ((),))[0]
    return held.is_taken and is_marked and _holds_integers(layer)


def _forward(self: Any, input: Tensor) -> Tensor:
    held = self.__dict__[_HELD]
    if _is_ours(self, held) and is_ordinary(input) and not held.check.fails(None):
        return _stored(self, held).product(input)
    return _through_library(self, held, input)


def _forwards(module: Any) -> dict[str, Any]:
    """Return the library's forward, or ours in its place, by the attributes that hold it. Under a
    `device_map` that is the one which accelerate's wrapper calls."""
    methods = {k: v.__func__ for k, v in vars(module).items() if isinstance(v, MethodType)}
    return {
        name: function
        for name, function in methods.items()
        if function is _forward or function.__code__.co_name == "quantized_forward"
    }


def _show_dense(layer: Any, *_: Any) -> None:
    """Hide the parameter from attribute access alone. Assigning to it undoes this."""
    # accelerate fetches an offloaded parameter in the dtype that the attribute has.
    is_offloaded = not _is_packed(layer) and layer._parameters["weight"].is_meta
    if layer.quantization_status == "compressed" and not is_offloaded:
        vars(layer)["weight"] = DenseWeight.of(layer, _dense_weight)


def _facts(kind: type) -> list[Fact]:
    return [guards.NO_FUNCTION_MODE, *leaves.stock_facts(kind)]


def _hold(layer: Any) -> None:
    for name, function in _forwards(layer).items():
        if function is not _forward:
            scheme, is_taken = layer.quantization_scheme, not _why_not_compressed(layer)
            bits = scheme.weights.num_bits if _is_packed(layer) else 8
            on_load = layer.register_load_state_dict_post_hook(_show_dense)
            check = guards.proven(_facts, nn.Linear)
            held = _Held(function, is_taken, bits, bool(scheme.input_activations), on_load, check)
            vars(layer).update({_HELD: held, name: MethodType(_forward, layer)})
            _show_dense(layer)


def _release(layer: Any) -> None:
    if held := vars(layer).pop(_HELD, None):
        vars(layer).update(dict.fromkeys(_forwards(layer), MethodType(held.forward, layer)))
        vars(layer).pop("weight", None)
        held.on_load.remove()


def _has_compressed_layers(model: Any) -> bool:
    if "ct_decompress_hook" not in vars(model):
        return False
    return any(_is_compressed_tensors(m) and not _why_not_compressed(m) for m in model.modules())


def _keep_compressed(model: Any, is_on: bool) -> None:
    for layer in filter(_is_compressed_tensors, model.modules()):
        (_hold if is_on else _release)(layer)
    hooks, handle = model._forward_pre_hooks, vars(model).get("ct_decompress_hook")
    if is_on and handle.id in hooks:
        vars(model)[_HOOK] = hooks.pop(handle.id)
    elif not is_on and (hook := vars(model).pop(_HOOK, None)) and handle:
        hooks[handle.id] = hook
        hooks.move_to_end(handle.id, last=False)


def operands(layer: Any) -> Stored | None:
    """Return what a call of the layer would give `quantized_linear`, if it would do no more."""
    if (held := layer.__dict__.get(_HELD)) is None or not _is_ours(layer, held):
        return None
    is_bare = guards.why_called(layer, nn.Linear, forward=_forward) is None
    return _stored(layer, held) if is_bare else None


class Layers(Rule):
    op, needs_no_parent = OP, True

    def concerns(self, module: nn.Module) -> bool:
        return _is_compressed_tensors(module)

    def obstacle(self, module: nn.Module) -> str | None:
        if why := _why_not_compressed(module):
            return why
        if (held := vars(module).get(_HELD)) is None:
            return "the model that holds it is not patched; call patch"
        return held.check.why(None)


class Model(Rule):
    """The model does the work for its layers, including those that are skipped."""

    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return _has_compressed_layers(module)

    def why_absent(self, module: nn.Module) -> None:
        return None

    def attachment(self, module: nn.Module) -> Callable[[nn.Module, bool], None]:
        return _keep_compressed
