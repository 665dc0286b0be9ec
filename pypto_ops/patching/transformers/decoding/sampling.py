"""Has `generate` apply its temperature, top-k and top-p in one op."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import takes
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.rule import Options, Rule, Wrapper

OP = "filter_logits"

_METHOD = "_get_logits_processor"
_WARPERS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper")


def _classes(*names: str) -> list[Any]:
    return [getattr(sys.modules["transformers.generation.logits_process"], name) for name in names]


def _kind(processor: Any) -> int | None:
    """Its place among the op's three steps, if it is one of them."""
    kinds = _classes(*_WARPERS)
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


def _filtered(processors: Any, check: Check, is_named: bool) -> Any:
    """The stock list, whose members other code looks for and changes, with a faster call."""
    stock = type(processors)

    class Filtered(stock):  # type: ignore[valid-type, misc]
        def __call__(self, input_ids: Tensor, scores: Tensor, **extras: Any) -> Tensor:
            if not (self and policy.uses(OP, scores, is_named)) or check.fails(None):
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


class Sampling(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return hasattr(type(module), _METHOD)

    def wrap(self, module: nn.Module, options: Options) -> Wrapper:
        (stock_list,), facts = _classes("LogitsProcessorList"), [guards.NO_FUNCTION_MODE]
        for cls in (stock_list, *_classes(*_WARPERS)):
            facts += [guards.member(cls, "__call__"), *guards.proven(followed, cls.__call__).facts]
        check = Check(facts)

        def call(function: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            processors = function(model, *args, **kwargs)
            is_stock = type(processors) is stock_list
            return _filtered(processors, check, options.any_device) if is_stock else processors

        return Wrapper(_METHOD, call, check)
