"""A model as `from_pretrained` would leave it on an NPU, built from its config alone."""

from __future__ import annotations

import contextlib
import copy
import io
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pypto_ops._extras import require
from pypto_ops.patching.rules import OPS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.quantizers import HfQuantizer
_DENSE_INSTEAD = (
    "To check the dense model, give a folder whose config.json has no quantization_config"
)


class BadModel(ValueError):
    """The model cannot be checked, for a reason other than a kernel fault."""


def read_config(name: str) -> PreTrainedConfig:
    """The config of the text model, with the whole model's dtype and quantisation."""
    transformers = require("transformers")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise BadModel(f"{name} holds no config.json")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise BadModel(f"there is no folder {name}")
    try:
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers, the Hub client and configs raise many types.
        reason = str(error).strip()
        if "trust_remote_code" in reason:
            reason = "it needs the model's own code, which is never run here"
        raise BadModel(f"cannot read the config of {name}: {reason}") from error
    config = whole.get_text_config(decoder=True)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or whole.is_encoder_decoder:
        raise BadModel(f"{name} is a {whole.model_type} model, not a causal language model")
    config.dtype = config.dtype or whole.dtype or torch.bfloat16
    if scheme := getattr(whole, "quantization_config", None):
        # The scheme names layers by their paths in the whole model.
        text = re.sub(r'(?<=[".])language_model\.', "", json.dumps(scheme))
        config.quantization_config = json.loads(text)
    return config


def read_sampling(name: str) -> dict[str, float]:
    """The sampling settings from the model's generation config, or else typical ones."""
    with contextlib.suppress(OSError, ValueError):
        config = require("transformers").GenerationConfig.from_pretrained(name)
        if config.do_sample:
            settings = {key: getattr(config, key) for key in ("temperature", "top_k", "top_p")}
            return {key: value for key, value in settings.items() if value is not None}
    return {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


def build(config: PreTrainedConfig, is_stock: bool = False) -> PreTrainedModel:
    """Builds the model. Call it inside `hollow()`, where weights are zeros that take no memory.

    Quantised experts and FP8 weights stay quantised, as under `patch_on_load`. With `is_stock` they
    are dequantised, as transformers would do.
    """
    config = copy.deepcopy(config)
    quantizer = _quantizer(config, is_stock)
    with torch.device("meta"):
        model = require("transformers").AutoModelForCausalLM.from_config(
            config, dtype=config.dtype, trust_remote_code=False
        )
        _keep_in_fp32(model)
        if quantizer:
            with contextlib.redirect_stderr(io.StringIO()):  # It draws progress bars of its own.
                quantizer.preprocess_model(model, dtype=config.dtype)
            conversions = require("transformers.conversion_mapping")
            conversions.get_model_conversion_mapping(model, hf_quantizer=quantizer)
    model.to_empty(device="npu")
    model.tie_weights()
    if quantizer:
        _QUANTISED_WEIGHTS[quantizer.quantization_config.quant_method](model, quantizer)
        quantizer.postprocess_model(model)
    return model.eval()


def _keep_in_fp32(model: PreTrainedModel) -> None:
    for pattern, dtype in model._get_dtype_plan(model.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)


def _refuse(model: PreTrainedModel, why: str) -> None:
    raise BadModel(
        f"transformers would dequantise its weights under patch_on_load ({why}). {_DENSE_INSTEAD}"
    )


def _quantizer(config: PreTrainedConfig, is_stock: bool) -> HfQuantizer | None:
    if not (scheme := getattr(config, "quantization_config", None)):
        return None
    if (method := scheme.get("quant_method")) not in _QUANTISED_WEIGHTS:
        raise BadModel(
            f"its weights are quantised with {method!r}, and patch takes only "
            f"{', '.join(_QUANTISED_WEIGHTS)}. {_DENSE_INSTEAD}"
        )
    quantizers = require("transformers.quantizers")
    quantizer = quantizers.AutoHfQuantizer.from_config(scheme, pre_quantized=True)
    if not is_stock and hasattr(quantizer, "get_load_operations"):
        # Imported here, because it imports transformers.
        from pypto_ops.patching.quantized.loading import keep_quantised

        keep_quantised(quantizer, OPS, _refuse, has_files=False)
    quantizer.validate_environment(device_map=None, weights_only=True)
    return quantizer


def _compressed_tensors(model: PreTrainedModel, quantizer: HfQuantizer) -> None:
    """The layers are already in their stored form, except for the checkpoint's `weight_shape`."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and hasattr(layer, "weight_shape"):
            shape = torch.tensor([layer.out_features, layer.in_features])
            layer.get_parameter("weight_shape").data.copy_(shape)


def _torchao(model: PreTrainedModel, quantizer: HfQuantizer) -> None:
    """Quantises with torchao, to get the tensor subclasses that a checkpoint would contain."""
    quantization = require("torchao.quantization")
    scheme = quantizer.quantization_config.get_apply_tensor_subclass()

    def is_chosen(layer: torch.nn.Module, name: str) -> bool:
        has_weight = "weight" in layer._parameters
        return has_weight and quantizer.param_needs_quantization(model, f"{name}.weight")

    by_name = isinstance(scheme, quantization.FqnToConfig)
    quantization.quantize_(model, scheme, None if by_name else is_chosen)


_QUANTISED_WEIGHTS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda model, quantizer: None,
    "torchao": _torchao,
}
