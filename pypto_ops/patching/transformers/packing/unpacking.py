"""Runs a packed batch with one document per row, padded on the right, and packs the results again.

This is the fallback for models that cannot keep documents apart within a row. In a causal model no
token sees the padding that follows it, so the padding needs no mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.patching.transformers.packing.documents import Documents

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Batch(NamedTuple):
    """Some documents, one to a row."""

    # [documents, 1]: the packed row of each.
    rows: Tensor
    # [documents, tokens]: each token's position in that row. Padding repeats the last one.
    columns: Tensor
    # [documents, tokens]: how far each token is past its document's end.
    beyond: Tensor


class _Layout(NamedTuple):
    """The batches that a packed one of this `shape` becomes."""

    batches: list[_Batch]
    shape: torch.Size
    # For each packed token, the index of its result among the batches' real tokens.
    order: Tensor


def _sources(named: dict[str, object], found: Documents) -> list[int]:
    """Return for each packed token the token whose result it shares, which is usually itself.

    Padding whose positions are all 0 counts as one document per token. Identical one-token
    documents are run only once.
    """
    shape, sources = found.index.shape, list(range(found.index.numel()))
    given = [x for x in named.values() if isinstance(x, Tensor) and x.dim()]
    are_ids = all(
        x.dim() == 2 and x.shape[1] == shape[1] and not x.is_floating_point() for x in given
    )
    if are_ids and not named.get("output_attentions"):
        keys = torch.stack([x.expand(shape).flatten().long().cpu() for x in given], 1)
        firsts: dict[tuple[int, ...], int] = {}
        for place in found.is_single().flatten().nonzero()[:, 0].tolist():
            sources[place] = firsts.setdefault(tuple(keys[place].tolist()), place)
    return sources


def _layout(found: Documents, sources: list[int], may_split: bool) -> _Layout:
    """Group the documents into batches. Short ones get their own once padding would be most of the
    work."""
    shape = found.index.shape
    spans = [
        (end - start, row, start)
        for row, offsets in enumerate(found.offsets.tolist())
        for start, end in itertools.pairwise(offsets)
        if end > start and sources[row * shape[1] + start] == row * shape[1] + start
    ]
    groups: list[list[tuple[int, int, int]]] = [[]]
    tokens = 0
    for span in sorted(spans, reverse=True) if may_split else spans:
        group, tokens = groups[-1], tokens + span[0]
        if may_split and group and (len(group) + 1) * group[0][0] > max(2 * tokens, 256):
            groups.append([span])
            tokens = span[0]
        else:
            group.append(span)
    batches = []
    for group in groups:
        group.sort(key=lambda span: span[1:])
        lengths, rows, starts = torch.tensor(group, device=found.index.device).T[..., None]
        steps = torch.arange(max(group)[0], device=rows.device)
        inside = torch.minimum(steps, lengths - 1)
        batches.append(_Batch(rows, starts + inside, steps - inside))
    places = torch.cat(
        [(rows * shape[1] + columns)[beyond == 0] for rows, columns, beyond in batches]
    )
    order = places.new_empty(len(sources))
    order[places] = torch.arange(len(places), device=places.device)
    return _Layout(batches, shape, order[places.new_tensor(sources)])


def _unpacked_mask(mask: object, batch: _Batch, shape: torch.Size) -> object:
    if isinstance(mask, dict):
        return {kind: _unpacked_mask(each, batch, shape) for kind, each in mask.items()}
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4) or mask.shape[-1] != shape[1]:
        raise ValueError("attention_mask must have two or four axes and one key for each token")
    rows, columns, is_real = (x.to(mask.device) for x in (*batch[:2], batch.beyond == 0))
    mask = mask.expand(shape[0], *mask.shape[1:])
    if mask.dim() == 2:
        kept = mask[rows, columns] != 0
        return None if kept.all() else (kept & is_real).to(mask.dtype)
    blocks = mask[rows[..., None], :, columns[..., None], columns[:, None]].movedim(3, 1)
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return blocks.masked_fill(~is_real[:, None, None], hidden)


def _unpacked(name: str, value: object, batch: _Batch, shape: torch.Size) -> object:
    """Return an argument for `batch`. The packed inputs have this `shape`."""
    if name == "attention_mask":
        return _unpacked_mask(value, batch, shape)
    if not isinstance(value, Tensor) or not value.dim():
        return value
    rows, columns, beyond = (each.to(value.device) for each in batch)
    if name == "position_ids":
        # Positions keep rising through the padding, or transformers would see more documents.
        return value.expand(*value.shape[:-2], *shape)[..., rows, columns] + beyond
    if value.shape[:2] == shape and not name.startswith(("encoder_", "cross_")):
        found = value[rows, columns]
        # Clear a boolean mask in the padding. Other arguments may have a value for each true.
        return found & (beyond == 0) if found.dtype == torch.bool and found.dim() == 2 else found
    return value[rows[:, 0]] if value.shape[0] == shape[0] else value


def _packed(name: str, parts: Sequence[Tensor], layout: _Layout) -> Tensor:
    """Return one of the model's outputs, from each batch's part of it."""
    if not (first := parts[0]).dim():
        return torch.stack(list(parts)).mean()
    batches, shape, order = layout
    size = batches[0].columns.shape
    is_weights = first.dim() == 4 and ("attentions" in name or first.shape[1] != size[1])
    is_flat = first.dim() == 2 and first.shape[0] == size.numel() and "pooler" not in name
    values = []
    for part, (_, columns, beyond) in zip(parts, batches, strict=True):
        if is_weights:
            part = part.movedim(1, 2)
            if "cross" not in name:
                keys = columns[:, None, None].expand_as(part).to(part.device)
                seen = part * (beyond == 0)[:, None, None].to(part.device)
                part = part.new_zeros(*part.shape[:3], shape[1]).scatter_add(3, keys, seen)
        elif is_flat:
            part = part.unflatten(0, columns.shape)
        elif "pooler" in name:
            part = part[:, None].expand(*columns.shape, -1)
        if part.shape[:2] != columns.shape:
            raise ValueError(
                f"this model cannot take a packed batch: its {name or 'output'} is not by token"
            )
        values.append(part[(beyond == 0).to(part.device)])
    result = torch.cat(values)[order.to(first.device)]
    if is_flat:
        return result
    result = result.unflatten(0, shape)
    return result.movedim(2, 1) if is_weights else result[:, 0] if "pooler" in name else result


def _packed_outputs(name: str, parts: Sequence[Any], layout: _Layout) -> object:
    """Return what a model returns, with the same structure."""
    if isinstance(first := parts[0], dict):
        fields = {key: [part[key] for part in parts] for key in first}
        return type(first)(**{k: _packed_outputs(k, v, layout) for k, v in fields.items()})
    if isinstance(first, (tuple, list)):
        items = zip(*parts, strict=True)
        return type(first)(_packed_outputs(name, item, layout) for item in items)
    # Drop a cache: its rows would be the documents, and not the caller's rows.
    return _packed(name, parts, layout) if isinstance(first, Tensor) else None


def _is_sharded(model: nn.Module) -> bool:
    """Tell whether the model communicates in each call. All ranks must then make equally many
    calls."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    marks = "_is_fsdp_managed_module", "_is_expert_parallel"
    if any(vars(module).get(mark) for module in model.modules() for mark in marks):
        return True
    # The second is DeepSpeed's.
    return any(type(w).__name__ == "DTensor" or hasattr(w, "ds_id") for w in model.parameters())


def run(
    forward: Callable[..., object],
    model: PreTrainedModel,
    named: dict[str, object],
    found: Documents,
) -> object:
    """Return what `forward` gives for the arguments in `named`, with each document run alone."""
    shape = found.index.shape
    named = named | {"use_cache": False}
    # A list may hold values for some tokens in order, so the batch must not be split.
    has_lists = any(isinstance(value, (list, tuple)) for value in named.values())
    may_split = not (has_lists or _is_sharded(model))
    asks_weights = {"output_attentions": getattr(model.config, "output_attentions", False)}
    layout = _layout(found, _sources(asks_weights | named, found), may_split)
    outputs = [
        forward(model, **{name: _unpacked(name, x, batch, shape) for name, x in named.items()})
        for batch in layout.batches
    ]
    return _packed_outputs("", outputs, layout)
