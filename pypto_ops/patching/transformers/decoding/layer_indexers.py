"""Lets Qwen4's attention layers run in `decoder_layers` while they attend to every key.

Until the keys exceed its budget, an indexer chooses all of them, so attention does not need its
result. The op saves the indexer's input, and the indexer is called afterwards only to update its
part of the cache.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.proofs import child
from pypto_ops.patching.transformers.attention import attention_calls, sparse
from pypto_ops.patching.transformers.indexers import indexer, indexer_steps

if TYPE_CHECKING:
    from transformers import Cache

    from pypto_ops.patching.interfaces import Part


def facts_of(attention: Term) -> list[Fact]:
    """Return the facts under which the module's mask holds the keys that Qwen4's indexer chose."""
    function = source.layers(declared_class(type(attention.value)).forward)[-1]
    lines, part = source.definition(function).body, child(attention, "indexer")
    _, facts = sparse.builder(function, lines, attention_calls.find(function, lines, attention))
    forward = getattr(declared_class(type(part.value)), "forward", None)
    if forward is None or indexer.form_of(forward) != indexer_steps.FORM:
        raise source.Unreadable("its indexer is not Qwen4's")
    facts += [*part.needs, *guards.bypassed(part.value, part.path, "its indexer")]
    return [*facts, *indexer.facts_of(forward)]


def takes(counts: object, x: Tensor, most_keys: int) -> bool:
    """`counts` is the model's mask: how many real tokens lie before each key, and in all."""
    if type(counts) is not Tensor or (counts.dtype, counts.device) != (torch.int64, x.device):
        return False
    return counts.shape[:-1] == x.shape[:1] and x.shape[1] < counts.shape[1] <= most_keys + 1


def visible(counts: Tensor, tokens: int) -> Tensor:
    """Return the mask for attention. A token that is padding sees nothing."""
    is_real = (counts[:, 1:] > counts[:, :-1])[:, None, None]
    mask = is_real & is_real[..., -tokens:].mT
    return mask if tokens == 1 else mask.tril(mask.shape[3] - tokens)


def catch_up(layer: Part, mixed: Tensor, tables: object, counts: object, cache: Cache) -> None:
    part = layer._modules["self_attn"]._modules["indexer"]
    part(mixed, tables, counts, cache, **{indexer.KEYWORD: True, indexer.UNREAD: True})
