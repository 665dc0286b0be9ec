"""Makes quantised models as users get them: written by the format's own library, then loaded.

Weights are rounded to the nearest level, with no calibration. `compressed(model, {"Linear":
"W4A16", "lm_head": "W8A8"})` has int4 layers and an int8 head. `save_compressed` and `save_fp8`
quantise a mixture's experts too; load their folders under `patch_on_load`.
"""

import copy
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, TorchAoConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from pypto_ops.patching.quantized.survey import USUAL_PARTS, modules_of_experts, parts_of

# A preset such as "W8A8", "W8A16", "W4A16" or "W4A16_ASYM", or the fields of a scheme.
Scheme = str | Mapping[str, Any]


def _scheme(scheme: Scheme, target: str, group_size: int) -> QuantizationScheme:
    if not isinstance(scheme, str):
        return QuantizationScheme(targets=[target], **scheme)
    preset = preset_name_to_scheme(scheme, [target])
    if preset.weights and preset.weights.type == "int" and preset.weights.group_size:
        preset.weights.group_size = group_size
    return preset


class SeparateExperts(nn.ModuleList):
    """Experts as quantisers see them, with a linear layer for each projection of each."""

    def __init__(self, stacked: Any, names: tuple[str, ...]) -> None:
        super().__init__()
        self.activate = stacked._apply_gate
        matrices = (stacked._parameters.pop(name).data for name in ("gate_up_proj", "down_proj"))
        for gate_up, down in zip(*matrices, strict=True):
            self.append(expert := nn.ModuleDict())
            for name, weight in zip(names, (*gate_up.chunk(2), down), strict=True):
                expert[name] = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
                expert[name].weight = nn.Parameter(weight.clone())

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for index, expert in enumerate(self):
            (gate, up, down), (tokens, slots) = expert.children(), torch.where(chosen == index)
            inner = self.activate(torch.cat([gate(x[tokens]), up(x[tokens])], -1))
            out = out.index_add(0, tokens, (down(inner) * weights[tokens, slots, None]).to(x.dtype))
        return out


def with_separate_experts(model: Any) -> Any:
    """A copy of `model` whose experts have the layers, and the names, of its checkpoints."""
    model = copy.deepcopy(model)
    names = tuple(name for each in get_model_conversion_mapping(model) for name in parts_of(each))
    for path, experts in modules_of_experts(model).items():
        if not experts.is_transposed:
            model.set_submodule(path, SeparateExperts(experts, names or USUAL_PARTS))
    return model


def _blocks(weight: Tensor, height: int, width: int) -> Tensor:
    """As `[rows of blocks, height, columns of blocks, width]`, filled up with zeros."""
    padded = F.pad(weight.detach(), (0, -weight.shape[1] % width, 0, -len(weight) % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def _fit_scales(layer: Any) -> None:
    weights = layer.quantization_scheme.weights
    for name, tensor in layer.named_parameters():
        if name.endswith("global_scale"):
            tensor.data.fill_(1)
    if weights.type == "codebook":
        layer.weight_codebook.data.copy_(torch.linspace(-1, 1, 2**weights.num_bits))
        layer.weight_scale.data.fill_(123)  # The exponent of 1/16.
        return
    if weights.strategy == "block":
        groups = _blocks(layer.weight, *weights.block_structure).transpose(1, 2).flatten(2)
    else:
        groups = layer.weight.detach().view(*layer.weight_scale.shape, -1)
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
    layer.weight_scale.data.copy_(scale)
    layer.weight_zero_point.data.copy_(zero_point)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(1 / 32)


def compress_(model: Any, schemes: Mapping[str, Scheme], group_size: int = 128) -> ModelCompressor:
    """Compresses `model` in place. `schemes` is by target: a class name, a layer's name, or `re:`
    and a pattern. The head stays dense unless it is named."""
    if "lm_head" in schemes:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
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
    model = with_separate_experts(model)
    compressor = compress_(model, schemes, group_size)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def save_fp8(
    model: Any, folder: str | os.PathLike[str], block: tuple[int, int] | None = (128, 128)
) -> Any:
    """Writes `model` as Qwen and DeepSeek publish theirs, or without `block` with a scale for each
    weight. Returns a dense model with the values that were written."""
    model = with_separate_experts(model)
    state, dense = model.state_dict(), ["lm_head"]
    for path, layer in model.named_modules():
        if type(layer) is nn.Linear and path not in dense:
            rows, columns = layer.weight.shape
            blocks = _blocks(layer.weight.float(), *block or (rows, columns))
            scale = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
            levels = (blocks / scale).to(torch.float8_e4m3fn)
            state[f"{path}.weight"], values = (
                each.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()
                for each in (levels, levels.float() * scale)
            )
            state[f"{path}.weight_scale_inv"] = scale[:, 0, :, 0] if block else scale.reshape(())
            layer.weight.data = values.to(layer.weight.dtype)
    scheme = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=dense)
    model.config.quantization_config = scheme
    model.save_pretrained(folder, state_dict=state)
    del model.config.quantization_config
    return model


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
