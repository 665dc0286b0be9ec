"""Makes a model find the documents of a packed batch, once per forward pass, and keep them apart.

This wraps the forward of the model's backbone, so it works with any choice of ops and without
readable source. `boundaries.py` finds the documents, and `mixing.py` decides whether every layer
can take them. If so, a delta rule gets them as a keyword, attention gets them with its mask, and an
indexer gets them from `indexed_packing.py`. Otherwise `unpacking.py` gives each document its own
row.

The documents travel in the layers' arguments and are never stored on a module, because
checkpointing may recompute a layer on another thread, after another batch's forward pass.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import nn

from pypto_ops.compile.tracing import may_break_graph
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import PLAN, Options, Rule, Wrapper
from pypto_ops.patching.transformers.masks import mask_makers
from pypto_ops.patching.transformers.packing import (
    boundaries,
    documents,
    indexed_packing,
    mixing,
    unpacking,
)
from pypto_ops.patching.transformers.packing.documents import Documents
from pypto_ops.patching.transformers.packing.mixing import Way

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Unlike an op, it is always on, and appears in the report only where it is missing.
PACKING = "packing"

Forward = Callable[..., object]

# A call that brings its own cache may continue a sequence or hold many requests, so it is left
# alone.
_CACHES = "cache", "past_key_values", "cache_params", "state", "past_buckets_states"
_SOURCES = "position_ids", *documents.DECLARING
# Keywords that describe the packed rows.
_ROW_KEYWORDS = {*documents.DECLARING, "cu_seq_lens_k", "max_length_q", "max_length_k"}
_UNTRACEABLE = "this model must unpack a packed batch, which it cannot do inside one graph"
# The boundaries that the enclosing model was given. Some, such as Mamba, do not pass them on.
_OUTER: ContextVar[dict[str, object] | None] = ContextVar("pypto_boundaries", default=None)


def _without_rows(named: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in named.items() if name not in _ROW_KEYWORDS}


def _unpack(
    forward: Forward, model: PreTrainedModel, named: dict[str, object], found: Documents
) -> object:
    if not found.starts.any():
        return forward(model, **_without_rows(named))
    outer = _OUTER.set(None)
    try:
        return unpacking.run(forward, model, _without_rows(named), found)
    finally:
        _OUTER.reset(outer)


def _keep_apart(
    forward: Forward, model: PreTrainedModel, named: dict[str, object], found: Documents
) -> object:
    way = mixing.way_of(model, forward is model.__dict__[PLAN].methods["forward"].function)
    has_masks = way in (Way.MASKS, Way.MASKS_AND_DELTA_RULES)
    if has_masks and not boundaries.masks_will_do(named.get("attention_mask"), found):
        way = Way.UNPACKED
    if way in (Way.COUNTS, Way.COUNTS_AND_DELTA_RULES):
        counts = indexed_packing.keywords(model, named, found)
        way, named = (way, named | counts) if counts else (Way.UNPACKED, named)
    if way == Way.UNPACKED:
        if not torch.compiler.is_compiling():
            return _unpack(forward, model, named, found)
        if may_break_graph():
            return torch.compiler.disable(_unpack)(forward, model, named, found)
        torch._assert_async(~found.starts.any(), _UNTRACEABLE)
        return forward(model, **_without_rows(named))
    if way in (Way.DELTA_RULES, Way.MASKS_AND_DELTA_RULES, Way.COUNTS_AND_DELTA_RULES):
        found.find_runs()
        named[documents.KEYWORD] = found
    if has_masks:
        named[mask_makers.PASS] = found
    return forward(model, **named)


def _sources(named: dict[str, object]) -> dict[str, object]:
    return {name: named[name] for name in _SOURCES if named.get(name) is not None}


def _round_layers(names: list[str], looks_outside: bool) -> Forward:
    def call(forward: Forward, model: PreTrainedModel, *args: object, **kwargs: object) -> object:
        named = dict(zip(names, args, strict=False)) | kwargs
        if len(named) == len(args) + len(kwargs) and all([named.get(x) is None for x in _CACHES]):
            given = _sources(named)
            if (looks_outside and not given) or not torch.compiler.is_compiling():
                outer = _OUTER.get() or {}
                # The enclosing model may pass on the positions but drop the other keywords.
                if all([outer.get(name) is value for name, value in given.items()]):
                    given = outer
            if given and (found := boundaries.find(model, named | given)) is not None:
                return _keep_apart(forward, model, named, found)
        return forward(model, *args, **kwargs)

    return call


def _round_model(names: list[str]) -> Forward:
    def call(forward: Forward, model: PreTrainedModel, *args: object, **kwargs: object) -> object:
        if not (given := _sources(dict(zip(names, args, strict=False)) | kwargs)):
            return forward(model, *args, **kwargs)
        outer = _OUTER.set(given)
        try:
            return forward(model, *args, **kwargs)
        finally:
            _OUTER.reset(outer)

    return call


def _passes_keywords(cls: type[nn.Module]) -> bool:
    """Tell whether a model's forward passes its `**kwargs` on to a submodule."""
    try:
        tree = source.definition(source.layers(cls.forward)[-1])
    except source.Unreadable:
        return False
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    spread = (call.func for call in calls if any(each.arg is None for each in call.keywords))
    return any(source.root(f) == "self" and ast.unparse(f) != "self.loss_function" for f in spread)


class Packing(Rule):
    op = PACKING

    def is_chosen(self, options: Options) -> bool:
        return True

    def concerns(self, module: nn.Module) -> bool:
        if not hasattr(type(module), "base_model_prefix"):
            return False
        if mixing.is_decoder(module):
            return True
        has_decoder = any(map(mixing.is_decoder, module.modules()))
        return has_decoder and not _passes_keywords(declared_class(type(module)))

    def attachment(self, module: nn.Module) -> Callable[[nn.Module, bool], None]:
        return mixing.note_model

    def edit(self, copy: Copy) -> None:
        if len(copy.callers) == 1 and hasattr(type(copy.module), "base_model_prefix"):
            indexed_packing.note(copy)
            mask_makers.edit(copy, mixing.is_decoder)

    def wrap(self, module: nn.Module, options: Options) -> Wrapper:
        names = source.parameters(declared_class(type(module)).forward)[1:]
        if not mixing.is_decoder(module):
            return Wrapper("forward", _round_model(names), Check([]))
        # Compiled code reads the context variable only if the backbone takes no positions itself.
        return Wrapper("forward", _round_layers(names, "position_ids" not in names), Check([]))
