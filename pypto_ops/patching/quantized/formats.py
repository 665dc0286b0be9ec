"""Tells from a checkpoint's quantisation config which layers are quantised, and in what scheme.

There is one implementation of `survey.Format` for compressed-tensors, and one for `quant_method:
fp8`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from pypto_ops._extras import require
from pypto_ops.patching.quantized import compressed, fp8
from pypto_ops.patching.quantized.scheme import Header, Scheme
from pypto_ops.patching.quantized.survey import Layer

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.quantizers import HfQuantizer


class CompressedTensors:
    keeps_linear_layers = False

    def __init__(self, quantizer: HfQuantizer) -> None:
        self.config = quantizer.quantization_config.quantization_config
        groups = self.config.config_groups.values()
        self.schemes = {target: scheme for scheme in groups for target in scheme.targets}
        self.match = require("compressed_tensors.utils.match")
        # The library matches a layer by its class too.
        self.linear = nn.Linear(1, 1, device="meta")

    def _matches(self, layer: Layer, targets: Iterable[str]) -> list[str]:
        """Return the matching targets: names before classes, and the checkpoint's name first."""
        found = (self.match.match_targets(name, self.linear, targets) for name in layer[:2])
        both = [target for each in found for target in each]
        return sorted(both, key=("Linear", "Module").__contains__)

    def add_name(self, layer: Layer, path: str) -> None:
        """Make the config treat the model's `path` as it treats the checkpoint's `layer`."""
        moved = Layer(path, path, {}, {})
        if self._matches(layer, self.config.ignore):
            if not self._matches(moved, self.config.ignore):
                self.config.ignore.append(path)
        elif self.is_quantised(layer.headers):
            targets = self._matches(layer, self.schemes)
            if targets and targets[:1] != self._matches(moved, self.schemes)[:1]:
                self.schemes[targets[0]].targets.append(path)

    def is_quantised(self, headers: Mapping[str, Header]) -> bool:
        return "weight_scale" in headers or "weight_packed" in headers

    def scheme(self, layer: Layer) -> Scheme | str:
        if not (targets := self._matches(layer, self.schemes)):
            return "the config has no scheme for it"
        theirs = self.schemes[targets[0]]
        if layer.headers:
            return compressed.scheme_of(theirs, "weight_packed" in layer.headers)
        infer = require("compressed_tensors.compressors.format").infer_module_format
        is_packed = (theirs.format or infer(nn.Linear, theirs)) == "pack-quantized"
        return compressed.scheme_of(theirs, is_packed)

    def targets(self, model: PreTrainedModel, layer: Layer) -> bool:
        targets = self._matches(layer, self.schemes)
        is_meant = bool(targets) and self.schemes[targets[0]].weights is not None
        return is_meant and not self._matches(layer, self.config.ignore)

    def scale_dtype(self, model: PreTrainedModel) -> torch.dtype:
        dtype: torch.dtype = model.dtype
        return dtype


class Fp8:
    keeps_linear_layers = True

    def __init__(self, quantizer: HfQuantizer) -> None:
        self.quantizer, self.config = quantizer, quantizer.quantization_config
        self.skipped: list[str] | None = None

    def is_quantised(self, headers: Mapping[str, Header]) -> bool:
        """A dtype that is a string here is FP4, or the exponent format of MX scales."""
        return any(
            name.endswith("scale_inv") or str(header.dtype).startswith(("torch.float8", "F8", "F4"))
            for name, header in headers.items()
        )

    def scheme(self, layer: Layer) -> Scheme | str:
        if not layer.headers and getattr(self.config, "expert_dtype", "fp8") != "fp8":
            return f"the model's experts are {self.config.expert_dtype}"
        return fp8.scheme_of(self.config)

    def targets(self, model: PreTrainedModel, layer: Layer) -> bool:
        if self.skipped is None:
            given = self.config.modules_to_not_convert, model._keep_in_fp32_modules
            self.skipped = self.quantizer.get_modules_to_not_convert(model, *given)
        is_meant = require("transformers.quantizers.quantizers_utils").should_convert_module
        return all(is_meant(name, self.skipped) for name in layer[:2])

    def scale_dtype(self, model: PreTrainedModel) -> torch.dtype:
        return torch.float32
