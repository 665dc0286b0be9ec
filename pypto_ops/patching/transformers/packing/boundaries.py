"""Decides which of a call's arguments say where the documents of a packed batch begin.

Explicit boundaries (`cu_seq_lens_q` or `seq_idx`) always count. Where stock attention derives
boundaries from `position_ids`, we derive the same. Elsewhere, positions count only in a row that is
clearly packed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pypto_ops.patching.rule import PLAN
from pypto_ops.patching.transformers.masks import mask_makers, masks
from pypto_ops.patching.transformers.packing import documents
from pypto_ops.patching.transformers.packing.documents import Documents

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _keeps_apart(mask: Tensor, starts: Tensor) -> Tensor:
    """Tell whether a 4-D mask keeps every token from seeing another document."""
    index = documents.index_of(starts)
    if (causal := masks.unread(mask)) and causal.shape() == (len(index), 1, *2 * index.shape[1:]):
        marked = torch.where(torch.nn.functional.pad(starts, (1, 0)), causal.places, 0)
        return ~causal.sees_before(marked.cummax(1).values).any()
    # Any weight below e^-1000 is zero.
    sees = mask if mask.dtype == torch.bool else mask > -1000
    return ~(sees.to(index.device) & (index[:, None, :, None] != index[:, None, None])).any()


def _under_mask(starts: Tensor, mask: Tensor) -> Tensor:
    """Return the starts that positions give, if the call's mask agrees that they are documents."""
    if mask.dim() == 4:
        return starts & _keeps_apart(mask, starts)
    # Padding has arbitrary positions, so a start counts only between two real tokens.
    kept = (mask.to(starts.device) != 0).cumsum(1)
    return starts & (kept[:, :-1] > 0) & (kept[:, :-1] < kept[:, -1:])


def makes_cache(model: PreTrainedModel, named: dict[str, Any]) -> bool:
    if (
        getattr(model, "gradient_checkpointing", False)
        and model.training
        and torch.is_grad_enabled()
    ):
        return False
    wanted = named.get("use_cache")
    return bool(getattr(model.config, "use_cache", False) if wanted is None else wanted)


def _from_positions(
    model: PreTrainedModel, named: dict[str, Any], like: Tensor
) -> tuple[Tensor, bool] | None:
    """Return the starts that `position_ids` show, and whether stock's attention reads the same."""
    positions, mask = named["position_ids"], named.get("attention_mask")
    if not (documents.has_values(positions) and positions.shape[-1] == like.shape[1]):
        return None
    # Stock masks read multimodal positions only if those include a row for the text.
    is_read = mask is None and (positions.dim() == 2 or positions.shape[0] == 4)
    positions = positions[0] if positions.dim() == 3 else positions
    if positions.dim() != 2 or positions.shape[0] not in (1, like.shape[0]):
        return None
    positions = positions.expand(like.shape[0], -1).to(like.device)
    is_read = is_read and mask_makers.MAKERS in model.__dict__[PLAN].notes.get("forward", ())
    is_read = is_read and model.config._attn_implementation in mask_makers.MASKED
    if is_read and not makes_cache(model, named):
        return positions.diff() != 1, True
    # An enclosing model may already have made the masks, one for each kind of layer.
    given = [x for x in (mask.values() if isinstance(mask, dict) else [mask]) if x is not None]
    if given and not (model.training and all([_is_for(each, like) for each in given])):
        return None
    starts = documents.plain_starts(positions, model.training)
    for each in given:
        starts = _under_mask(starts, each)
    return starts, False


def _is_for(mask: object, like: Tensor) -> bool:
    if not isinstance(mask, Tensor):
        return False
    tokens = like.shape[1]
    return mask.shape == like.shape[:2] or (mask.dim() == 4 and mask.shape[2:] == (tokens, tokens))


def find(model: PreTrainedModel, named: dict[str, Any]) -> Documents | None:
    """Return the documents in a call's arguments, or None if each row is known to be one."""
    like = named.get("input_ids" if named.get("inputs_embeds") is None else "inputs_embeds")
    if not documents.has_values(like) or named.get("is_causal") is False:
        return None
    if documents.are_declared(named):
        return Documents(*documents.declared_starts(named, like))
    if (found := _from_positions(model, named, like)) is None:
        return None
    # Under vmap, only the tensor of all samples can be branched on.
    # Under vmap, Python can branch only on the underlying tensor of all samples.
    if not torch.compiler.is_compiling() and not torch.func.debug_unwrap(found[0]).any():
        return None
    return Documents(found[0], like.shape[1], found[1])


def masks_will_do(mask: object, found: Documents) -> bool:
    """Tell whether any masks that the caller built keep the documents apart. The model uses those
    as they are."""
    if torch.compiler.is_compiling():
        return True
    for each in mask.values() if isinstance(mask, dict) else [mask]:
        is_made = isinstance(mask, dict) or getattr(each, "ndim", 0) == 4
        if not is_made:
            continue
        if not (isinstance(each, Tensor) and each.dim() == 4 and _keeps_apart(each, found.starts)):
            return False
    return True
