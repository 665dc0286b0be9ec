"""Makes `generate` apply temperature, top-k and top-p in one call of `filter_logits`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import takes
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.rule import Options, Rule, Wrapper

if TYPE_CHECKING:
    from transformers import LogitsProcessor, LogitsProcessorList

OP = "filter_logits"

_METHOD = "_get_logits_processor"
_WARPERS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper")


def _classes(*names: str) -> list[type[LogitsProcessor]]:
    return [getattr(sys.modules["transformers.generation.logits_process"], name) for name in names]


def _kind(processor: LogitsProcessor) -> int | None:
    """Return the index of the op's step that `processor` performs, or None."""
    kinds = _classes(*_WARPERS)
    removes = getattr(processor, "filter_value", -math.inf) == -math.inf
    return kinds.index(type(processor)) if type(processor) in kinds and removes else None


def _settings(run: list[LogitsProcessor]) -> dict[str, Any]:
    return {name: value for processor in run for name, value in vars(processor).items()}


def _extends(run: list[LogitsProcessor], processor: LogitsProcessor) -> bool:
    last, kind = _kind(run[-1]), _kind(processor)
    if last is None or kind is None or kind <= last:
        return False
    least = processor.min_tokens_to_keep
    return bool(_settings(run).get("min_tokens_to_keep", least) == least)


def _apply(run: list[LogitsProcessor], input_ids: Tensor, scores: Tensor) -> Tensor:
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


def _filtered(processors: LogitsProcessorList, check: Check, is_named: bool) -> LogitsProcessorList:
    """Return the list as a subclass with a faster call. It keeps the same processors, because other
    code looks for them and changes them."""
    stock = type(processors)

    class Filtered(stock):  # type: ignore[valid-type, misc]
        def __call__(self, input_ids: Tensor, scores: Tensor, **extras: object) -> Tensor:
            if not (self and policy.uses(OP, scores, is_named)) or check.fails(None):
                return stock.__call__(self, input_ids, scores, **extras)
            runs: list[list[LogitsProcessor]] = []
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

        def call(
            function: Callable[..., object], model: nn.Module, *args: object, **kwargs: object
        ) -> object:
            processors = function(model, *args, **kwargs)
            is_stock = type(processors) is stock_list
            return _filtered(processors, check, options.any_device) if is_stock else processors

        return Wrapper(_METHOD, call, check)
