"""Has `generate` apply its temperature, top-k and top-p in one op."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from pypto_ops.patching.formulas import TAKEOVERS, Takeover
from pypto_ops.patching.guards import PLAN, takes
from pypto_ops.patching.plan import declared_class

_METHOD = "_get_logits_processor"
_WARPERS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper")


def _kind(processor: Any) -> int | None:
    """Its place among the op's three steps, if it is one of them."""
    module = sys.modules["transformers.generation.logits_process"]
    kinds = [getattr(module, name) for name in _WARPERS]
    removes = getattr(processor, "filter_value", -math.inf) == -math.inf
    return kinds.index(type(processor)) if type(processor) in kinds and removes else None


def _settings(run: list[Any]) -> dict[str, Any]:
    return {name: value for processor in run for name, value in vars(processor).items()}


def _extends(run: list[Any], processor: Any) -> bool:
    last, kind = _kind(run[-1]), _kind(processor)
    if last is None or kind is None or kind <= last:
        return False
    least = processor.min_tokens_to_keep
    return bool(_settings(run).get("min_tokens_to_keep", least) == least)


def _apply(run: list[Any], input_ids: Tensor, scores: Tensor) -> Tensor:
    settings = _settings(run)
    # In 16 bits, transformers rounds between the steps.
    if settings.keys() & {"top_k", "top_p"} and takes(scores) and scores.dtype == torch.float32:
        return torch.ops.pypto.filter_logits(
            scores,
            settings.get("temperature", 1.0),
            settings.get("top_k", 0),
            settings.get("top_p", 1.0),
            settings["min_tokens_to_keep"],
        )
    for processor in run:
        scores = processor(input_ids, scores)
    return scores


def _processors(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock list, whose members other code looks for and changes, with a faster call."""
    processors = getattr(declared_class(type(model)), _METHOD)(model, *args, **kwargs)
    stock, any_device = type(processors), vars(model)[PLAN].options.any_device

    class Filtered(stock):  # type: ignore[valid-type, misc]
        def __call__(self, input_ids: Tensor, scores: Tensor, **extras: Any) -> Tensor:
            if not (any_device or scores.is_cpu):
                return stock.__call__(self, input_ids, scores, **extras)
            runs: list[list[Any]] = []
            for processor in self:
                if runs and _extends(runs[-1], processor):
                    runs[-1].append(processor)
                else:
                    runs.append([processor])
            for run in runs:
                if _kind(run[0]) is None:
                    scores = stock(run)(input_ids, scores, **extras)
                else:
                    scores = _apply(run, input_ids, scores)
            return scores

    return Filtered(processors)


def _generates(module: Any) -> bool:
    return hasattr(type(module), _METHOD)


TAKEOVERS.append(Takeover("filter_logits", _generates, lambda _: None, _processors, method=_METHOD))
