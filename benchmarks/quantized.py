"""Makes quantised models as users get them: written by the format's own library, then loaded.

Weights are rounded to the nearest level, with no calibration. `compressed(model, {"Linear":
"W4A16", "lm_head": "W8A8"})` has int4 layers and an int8 head.
"""

import copy
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, TorchAoConfig

# A preset such as "W8A8", "W8A16", "W4A16" or "W4A16_ASYM", or the fields of a scheme.
Scheme = str | Mapping[str, Any]


def _scheme(scheme: Scheme, target: str, group_size: int) -> QuantizationScheme:
    if not isinstance(scheme, str):
        return QuantizationScheme(targets=[target], **scheme)
    preset = preset_name_to_scheme(scheme, [target])
    if preset.weights.group_size:
        preset.weights.group_size = group_size
    return preset


def _fit_scales(layer: Any) -> None:
    groups = layer.weight.detach().view(*layer.weight_scale.shape, -1)
    bounds = groups.amin(-1), groups.amax(-1)
    scale, zero_point = calculate_qparams(*bounds, layer.quantization_scheme.weights)
    layer.weight_scale.data.copy_(scale)
    layer.weight_zero_point.data.copy_(zero_point)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(1 / 32)


def compress_(model: Any, schemes: Mapping[str, Scheme], group_size: int = 128) -> ModelCompressor:
    """Compresses `model` in place. `schemes` is by target: a class name, a layer's name, or `re:`
    and a pattern. The head stays dense unless it is named."""
    if "lm_head" in schemes:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    groups = {
        f"group_{index}": _scheme(scheme, target, group_size)
        for index, (target, scheme) in enumerate(schemes.items())
    }
    ignore = [] if "lm_head" in schemes else ["lm_head"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _fit_scales(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def save_compressed(
    model: Any, schemes: Mapping[str, Scheme], folder: str | os.PathLike[str], group_size: int = 128
) -> None:
    model = copy.deepcopy(model)
    compressor = compress_(model, schemes, group_size)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def compressed(model: Any, schemes: Mapping[str, Scheme], group_size: int = 128) -> Any:
    """`model` as `from_pretrained` loads its checkpoint. Patch it before its first forward."""
    with tempfile.TemporaryDirectory() as folder:
        save_compressed(model, schemes, folder, group_size)
        return AutoModelForCausalLM.from_pretrained(folder, dtype=model.dtype)


def with_torchao(model: Any, config: Any) -> Any:
    """`model` as `from_pretrained` quantises it with a config such as `Int8WeightOnlyConfig()`."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(
            folder, dtype=model.dtype, quantization_config=TorchAoConfig(config)
        )
