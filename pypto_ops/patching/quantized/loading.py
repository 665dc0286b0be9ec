"""Makes transformers load quantised experts and FP8 layers without dequantising them.

For the duration of one load, the model's quantiser gets a subclass. That finds each layer's scheme
(`survey.py`), gives the modules their quantised parameters (`kept_experts.py`, `fp8.py`), and adds
the converters that fill them (`converters.py`). Either all such tensors of the checkpoint stay
quantised, or the quantiser does exactly what it would have done without us.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import HfQuantizer

from pypto_ops.ops.products._quantized import FP8
from pypto_ops.patching.quantized import formats, fp8, kept_experts
from pypto_ops.patching.quantized.checkpoint import Checkpoint
from pypto_ops.patching.quantized.converters import Joining, Splitting
from pypto_ops.patching.quantized.kept_experts import LAYOUT, MATRICES
from pypto_ops.patching.quantized.stored import OP
from pypto_ops.patching.quantized.survey import (
    Declined,
    Findings,
    Format,
    Survey,
    modules_of_experts,
    parts_of,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Called with the model and the reason, if its weights are left to transformers.
Tell = Callable[[nn.Module, str], None]


class _Load:
    """What one load has found out so far."""

    def __init__(self, format: Format, ops: Collection[str], tell: Tell, has_files: bool) -> None:
        self.format, self.ops, self.tell, self.has_files = format, ops, tell, has_files
        self.checkpoint = Checkpoint(())
        self.found = Findings({}, {})
        self.survey: Survey | None = None
        # The arguments of the quantiser's `validate_environment`, which is deferred.
        self.environment: dict[str, object] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> _Load:
        """transformers copies a conversion for each key, and with it the quantiser."""
        return self

    def find(self, model: PreTrainedModel, conversions: list[WeightTransform]) -> bool:
        """Tell whether anything stays quantised."""
        if not (self.format.keeps_linear_layers or modules_of_experts(model)):
            return False
        self.survey = Survey(model, conversions, self.format)
        try:
            found = self._survey(self.survey)
            if found.experts and "moe_experts" not in self.ops:
                return False
            _check_ranks(model, found)
        except Declined as why:
            if self.survey.needs_usual_converters():
                raise ValueError(
                    f"neither transformers nor pypto_ops can load this checkpoint's experts: {why}"
                ) from None
            self.tell(model, str(why))
            return False
        self.found = found
        return any(found)

    def _survey(self, survey: Survey) -> Findings:
        if not self.has_files:
            return survey.of_config()
        if not (headers := self.checkpoint.headers()):
            raise Declined("its weights do not come from safetensors files")
        return survey.of_checkpoint(headers)

    def prepare(self, model: PreTrainedModel) -> Joining:
        """Give the modules their parameters. Return the conversion that fills the experts'."""
        for path, (_, headers) in self.found.linears.items():
            fp8.prepare(model.get_submodule(path), headers)
        targets: dict[str, str] = {}
        keys = {}
        for path, both in self.found.experts.items():
            kept_experts.prepare(model.get_submodule(path), [each.projection for each in both])
            for matrix, (projection, layers) in zip(MATRICES, both, strict=True):
                for name in projection.headers:
                    stack = f"{path}.{matrix}_{name}"
                    keys[stack] = [[layer.keys.get(name, "") for layer in each] for each in layers]
                    stored = (layer for each in layers for layer in each if layer.keys)
                    targets |= {f"{layer.renamed}.{name}": stack for layer in stored}
        _plan_ranks(model, self.found)
        return Joining(targets, keys, self.checkpoint)

    def finish(self, model: PreTrainedModel) -> None:
        self.checkpoint.close()
        for path, (scheme, _) in self.found.linears.items():
            fp8.hold(model.get_submodule(path), scheme)
        stacks = []
        for path in self.found.experts:
            for name in vars(module := model.get_submodule(path))[LAYOUT].pieces:
                module._parameters[name].requires_grad_(False)
                stacks.append(f"{path}.{name}")
        if stacks:
            used = getattr(model, "_weight_conversions", None) or []
            model._weight_conversions = [*used, Splitting({name: name for name in stacks})]


def _in_plans(path: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", path)


def _check_ranks(model: PreTrainedModel, found: Findings) -> None:
    """Allow only expert parallelism. Any other sharding would cut through quantisation blocks."""
    ranks = getattr(model.config, "distributed_config", None)
    if ranks is None or not any(found) or ranks.tp_size == ranks.dp_size == ranks.pp_size == 1:
        return
    names = (f"{_in_plans(path)}.{name}" for path in found.experts for name in MATRICES)
    is_by_expert = ranks.ep_size > 1 and not isinstance(ranks.ep_plan, dict)
    is_by_expert &= all((model.ep_plan or {}).get(name) == "grouped_gemm" for name in names)
    cuts_layers = found.linears and ranks.tp_plan != {}
    if not is_by_expert or cuts_layers or ranks.dp_size > 1 or ranks.pp_size > 1:
        raise Declined("it is split over ranks, and not by expert parallelism alone")


def _plan_ranks(model: PreTrainedModel, found: Findings) -> None:
    """Replace the matrices with their stacks in the model's expert-parallel plan."""
    plan, replaced = dict(model.ep_plan or {}), {}
    for path in found.experts:
        for stack in vars(model.get_submodule(path))[LAYOUT].pieces:
            matrix = next(name for name in MATRICES if stack.startswith(name))
            if style := plan.get(f"{_in_plans(path)}.{matrix}"):
                replaced[f"{_in_plans(path)}.{stack}"] = style
    if replaced:
        left = {_in_plans(name) for name, _ in (*model.named_modules(), *model.named_parameters())}
        # transformers applies the entries in turn, and the stacks must be split first.
        model._ep_plan = replaced | {name: style for name, style in plan.items() if name in left}


class _Keeping(HfQuantizer):
    """A mixin that comes before the quantiser's own class."""

    _pypto_load: _Load
    _pypto_stock: type[HfQuantizer]

    def preprocess_model(self, model: PreTrainedModel, **settings: Any) -> None:
        paths = list(map(str, settings.get("checkpoint_files") or ()))
        if all(path.endswith(".safetensors") for path in paths):
            self._pypto_load.checkpoint = Checkpoint(paths)
        super().preprocess_model(model, **settings)

    def _others(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        """Return the conversions for everything except the stacks. None of them dequantises
        experts."""
        raise NotImplementedError

    def _expanding(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        return super().update_weight_conversions(conversions, model)

    def update_weight_conversions(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        """Decide what stays quantised. No earlier step can map the checkpoint's names."""
        others = self._others(conversions, model)
        if self._pypto_load.find(model, others):
            return [self._pypto_load.prepare(model), *others]
        return self._expanding(conversions, model)

    def postprocess_model(self, model: PreTrainedModel, **settings: object) -> PreTrainedModel:
        self._pypto_load.finish(model)
        del self._pypto_load
        self.__class__ = self._pypto_stock
        return self.postprocess_model(model, **settings)


def _expands_experts(conversion: WeightTransform) -> bool:
    steps = {type(step).__name__ for step in getattr(conversion, "operations", ())}
    return steps >= {"CompressedTensorsDequantize", "MergeModulelist"}


class _CompressedTensors(_Keeping):
    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, **settings: object
    ) -> None:
        """The config has the checkpoint's names for layers, but the library compares them with
        the model's. A renamed layer would get the wrong form, and so random weights."""
        format = formats.CompressedTensors(self)
        survey = Survey(model, get_model_conversion_mapping(model), format)
        for layer, path in survey.renamed_layers(self._pypto_load.checkpoint.headers()):
            format.add_name(layer, path)
        super()._process_model_before_weight_loading(model, **settings)

    def _sparing(
        self,
        is_spared: Callable[[WeightTransform], object],
        conversions: list[WeightTransform],
        model: PreTrainedModel,
    ) -> list[WeightTransform]:
        rest = [each for each in conversions if not is_spared(each)]
        return [*filter(is_spared, conversions), *super()._expanding(rest, model)]

    def _others(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        return self._sparing(parts_of, conversions, model)

    def _expanding(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        """Keep dense experts away from transformers' dequantising step, which fails on them."""
        survey = self._pypto_load.survey
        return self._sparing(lambda each: survey and survey.is_dense(each), conversions, model)

    def postprocess_model(self, model: PreTrainedModel, **settings: object) -> PreTrainedModel:
        has_layers = any("quantization_scheme" in vars(module) for module in model.modules())
        if any(self._pypto_load.found) and not has_layers:
            # The hook would find nothing to dequantise, yet mark the config as decompressed.
            self.compressor.remove_decompression_hook(model)
        if used := getattr(model, "_weight_conversions", None):
            # On saving, the reverse of such a step would split dense rows into a weight and scales.
            model._weight_conversions = [each for each in used if not _expands_experts(each)]
        return super().postprocess_model(model, **settings)


def _renames_scales(conversion: WeightTransform) -> bool:
    return all(pattern.endswith(".weight_scale_inv") for pattern in conversion.target_patterns)


class _Fp8(_Keeping):
    """Without a GPU, the quantiser's first two steps commit to dequantising the model. So they are
    deferred until we know that this is needed."""

    def validate_environment(self, **settings: object) -> None:
        self._pypto_load.environment = settings

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        pass

    def get_load_operations(self) -> dict[str, type]:
        return super().get_load_operations() if self.quantization_config.dequantize else {}

    def _others(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        """The quantiser renames every `.scale` to `.weight_scale_inv`, for checkpoints that use
        that name. In any other it would hit ordinary parameters, such as that of Gemma 4's router,
        and `save_pretrained` would apply its reverse to the real scales."""
        others, headers = (
            super()._expanding(conversions, model),
            self._pypto_load.checkpoint.headers(),
        )
        weights = (key for key in headers if key.endswith(".weight") and headers[key].dtype == FP8)
        if any(f"{key}_scale_inv" not in headers for key in weights):
            return others
        return [each for each in others if each in conversions or not _renames_scales(each)]

    def _expanding(
        self, conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        super().validate_environment(**self._pypto_load.environment)
        with torch.device("meta"):
            super()._process_model_before_weight_loading(model)
        return super()._expanding(conversions, model)


@functools.cache
def _subclass(mixin: type, stock: type) -> type:
    return type(stock.__name__, (mixin, stock), {"_pypto_stock": stock})


def keep_quantised(
    quantizer: HfQuantizer, ops: Collection[str], tell: Tell, has_files: bool = True
) -> None:
    """Make a new quantiser keep weights quantised, if the `ops` for `patch` can run them.

    Without `has_files`, as in `preflight`, the config alone tells what is quantised.
    """
    config = quantizer.quantization_config
    if not quantizer.pre_quantized or getattr(config, "dequantize", True):
        return
    mixin: type
    format: Format
    if config.quant_method == "fp8" and OP in ops:
        mixin, format = _Fp8, formats.Fp8(quantizer)
    elif config.quant_method == "compressed-tensors" and config.is_quantized:
        mixin, format = _CompressedTensors, formats.CompressedTensors(quantizer)
    else:
        return
    quantizer._pypto_load = _Load(format, ops, tell, has_files)
    if not isinstance(quantizer, mixin):
        quantizer.__class__ = _subclass(mixin, quantizer.__class__)
