"""Has a model find the documents of a packed batch, once in a pass, and keep them apart.

This runs round the model's forward, so it depends neither on the chosen ops nor on readable source.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.compile.tracing import may_break_graph
from pypto_ops.formulas.operands import is_ordinary
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import PLAN, Options, Rule, Wrapper
from pypto_ops.patching.transformers import documents, mask_makers, mixing, unpacking
from pypto_ops.patching.transformers.documents import Documents
from pypto_ops.patching.transformers.mixing import Way

# Unlike an op, it is not chosen, and has a row in the report only where it is missing.
PACKING = "packing"

# A call with its own cache may have a past, or hold many requests.
_CACHES = "cache", "past_key_values", "cache_params", "state", "past_buckets_states"
# Keywords that describe the packed rows.
_ROW_KEYWORDS = {*documents.DECLARING, "cu_seq_lens_k", "max_length_q", "max_length_k"}
_UNTRACEABLE = (
    "this model keeps packed documents apart by unpacking them, which one graph cannot do"
)


def _has_values(like: Any) -> bool:
    """Tell whether these inputs' documents can be found, now or in a compiled graph."""
    is_real = type(like) is Tensor and not torch.jit.is_tracing()
    is_usual = (is_real or torch.compiler.is_compiling()) and is_ordinary(like)
    return is_usual and like.dim() >= 2 and like.numel() > 0


def _makes_cache(model: Any, named: dict[str, Any]) -> bool:
    if (
        getattr(model, "gradient_checkpointing", False)
        and model.training
        and torch.is_grad_enabled()
    ):
        return False
    wanted = named.get("use_cache")
    return bool(getattr(model.config, "use_cache", False) if wanted is None else wanted)


def _from_positions(model: Any, named: dict[str, Any], like: Tensor) -> tuple[Tensor, bool] | None:
    """Return the starts that `position_ids` show, and whether stock's attention reads the same."""
    positions, mask = named["position_ids"], named.get("attention_mask")
    if not (_has_values(positions) and positions.shape[-1] == like.shape[1]):
        return None
    # Of the multimodal positions, stock's masks read only those with a row for the text.
    is_read = mask is None and (positions.dim() == 2 or positions.shape[0] == 4)
    positions = positions[0] if positions.dim() == 3 else positions
    if positions.dim() != 2 or positions.shape[0] not in (1, like.shape[0]):
        return None
    positions = positions.expand(like.shape[0], -1).to(like.device)
    is_read = is_read and mask_makers.MAKERS in model.__dict__[PLAN].notes.get("forward", ())
    is_read = is_read and model.config._attn_implementation in mask_makers.MASKED
    if is_read and not _makes_cache(model, named):
        return positions.diff() != 1, True
    # A model that holds this one may have made the masks, one for each kind of layer.
    given = [x for x in (mask.values() if isinstance(mask, dict) else [mask]) if x is not None]
    if given and not (model.training and all([_is_for(each, like) for each in given])):
        return None
    starts = documents.plain_starts(positions, model.training)
    for each in given:
        starts = documents.under_mask(starts, each)
    return starts, False


def _is_for(mask: Any, like: Tensor) -> bool:
    if not isinstance(mask, Tensor):
        return False
    tokens = like.shape[1]
    return mask.shape == like.shape[:2] or (mask.dim() == 4 and mask.shape[2:] == (tokens, tokens))


def _find(model: Any, named: dict[str, Any], like: Tensor) -> Documents | None:
    if documents.are_declared(named):
        return Documents(*documents.declared_starts(named, like))
    if (found := _from_positions(model, named, like)) is None:
        return None
    # Under vmap, only the tensor of all samples can be branched on.
    if not torch.compiler.is_compiling() and not torch.func.debug_unwrap(found[0]).any():
        return None
    return Documents(found[0], like.shape[1], found[1])


def _masks_will_do(mask: Any, found: Documents) -> bool:
    """A model makes no masks where its caller has. Then those must keep the documents apart."""
    if torch.compiler.is_compiling():
        return True
    for each in mask.values() if isinstance(mask, dict) else [mask]:
        is_made = isinstance(mask, dict) or getattr(each, "ndim", 0) == 4
        if is_made and not (isinstance(each, Tensor) and each.dim() == 4):
            return False
        if is_made and not documents.keeps_apart(each, found.starts):
            return False
    return True


def _call(function: Callable[..., Any], model: Any, named: dict[str, Any]) -> Any:
    """Call a model's forward, whose arguments may hold a packed batch."""
    like = named.get("input_ids") if named.get("inputs_embeds") is None else named["inputs_embeds"]
    if not _has_values(like) or named.get("is_causal") is False:
        return function(model, **named)
    if (found := _find(model, named, like)) is None:
        return function(model, **named)
    way = mixing.way_of(model, function is model.__dict__[PLAN].methods["forward"].function)
    has_masks = way in (Way.MASKS, Way.MASKS_AND_DELTA_RULES)
    if way == Way.UNPACKED or (
        has_masks and not _masks_will_do(named.get("attention_mask"), found)
    ):
        if not torch.compiler.is_compiling():
            return _unpack(function, model, named, found)
        if may_break_graph():
            return torch.compiler.disable(_unpack)(function, model, named, found)
        torch._assert_async(~found.starts.any(), _UNTRACEABLE)
        return function(model, **_without_rows(named))
    if way in (Way.DELTA_RULES, Way.MASKS_AND_DELTA_RULES):
        found.find_runs()
        named[documents.KEYWORD] = found
    if has_masks:
        named[mask_makers.PASS] = found
    return function(model, **named)


def _without_rows(named: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in named.items() if name not in _ROW_KEYWORDS}


def _unpack(
    function: Callable[..., Any], model: Any, named: dict[str, Any], found: Documents
) -> Any:
    if found.starts.any():
        return unpacking.run(function, model, _without_rows(named), found)
    return function(model, **_without_rows(named))


class Packing(Rule):
    op = PACKING

    def is_chosen(self, options: Options) -> bool:
        return True

    def concerns(self, module: nn.Module) -> bool:
        return mixing.is_decoder(module)

    def edit(self, copy: Copy) -> None:
        if copy.module is not None and len(copy.callers) == 1 and self.concerns(copy.module):
            mask_makers.edit(copy)

    def wrap(self, module: nn.Module, options: Options) -> Wrapper:
        names = source.parameters(declared_class(type(module)).forward)[1:]

        def call(function: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
            named = dict(zip(names, args, strict=False)) | kwargs
            may_be_packed = named.get("position_ids") is not None or documents.are_declared(named)
            is_whole = len(named) == len(args) + len(kwargs)
            if may_be_packed and is_whole and all([named.get(name) is None for name in _CACHES]):
                return _call(function, model, named)
            return function(model, *args, **kwargs)

        return Wrapper("forward", call, Check([]))
