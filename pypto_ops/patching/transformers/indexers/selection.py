"""Replaces the functions with which transformers' indexers turn scores into indices.

Ours take the queries and keys instead of the scores, and choose the same keys. The indices come in
a different order, and may have fewer unused slots. A "mask" here is a running count: the number of
real tokens before each key, and then the total. The indexer's keys are the real tokens, or groups
of them, without padding.
"""

import torch
from torch import Tensor

from pypto_ops import policy
from pypto_ops.formulas.operands import PLAIN_TENSORS
from pypto_ops.patching.transformers.attention import attention_calls
from pypto_ops.patching.transformers.decoding.growing import is_plain_inference

OP = "top_keys"


def takes(is_named: bool, query: Tensor, key: Tensor, mask: Tensor) -> bool:
    if type(mask) not in PLAIN_TENSORS or mask.dtype != torch.int64 or mask.dim() not in (1, 2):
        return False
    if not (attention_calls.are_alike(query, key) and query.dim() == 4 and key.dim() == 3):
        return False
    rows = 1 if mask.dim() == 1 else mask.shape[0]
    fits = rows == key.shape[0] == query.shape[0] and mask.shape[-1] > query.shape[1] > 0
    scores = query.shape[1] * query.shape[2] * key.shape[1]
    return fits and mask.device == query.device and policy.uses(OP, query, is_named, scores)


def is_unpadded(mask: Tensor) -> bool:
    """Tell whether each row is one document without padding, if that needs no device
    synchronisation."""
    if not (is_plain_inference() and type(mask) is Tensor and mask.is_cpu):
        return False
    return mask.equal(torch.arange(mask.shape[-1], device="cpu").expand_as(mask))


def below(indices: Tensor, keys: int) -> Tensor:
    """Record that all these indices are below `keys`. Skipped in compiled code, which would
    specialise on the number."""
    if not torch.compiler.is_compiling():
        indices.pypto_keys = keys  # type: ignore[attr-defined]
    return indices


def are_below(indices: Tensor, keys: int) -> bool:
    return not torch.compiler.is_compiling() and getattr(indices, "pypto_keys", keys + 1) <= keys


def _members(groups: Tensor, size: int) -> Tensor:
    """Return the tokens of these groups. Those of an unused slot are negative."""
    offsets = torch.arange(size, dtype=groups.dtype, device=groups.device)
    return torch.add(offsets, groups[..., None], alpha=size).flatten(2)


def _tail(ends: Tensor, size: int) -> Tensor:
    """Return each query's tokens after its last whole group, and then -1."""
    ends = ends[..., None].int()
    tail = ends - ends % size + torch.arange(size - 1, dtype=ends.dtype, device=ends.device)
    return tail.masked_fill(tail >= ends, -1)


@torch.no_grad()
def select_groups(
    query: Tensor, key: Tensor, weights: Tensor | None, mask: Tensor, budget: int, /,
    group_size: int, include_tail: bool = True, **unused: object,
) -> Tensor:  # fmt: skip
    """Replace `select_compression_indices`."""
    mask = mask if mask.dim() == 2 else mask[None]
    queries, count = query.shape[1], budget // group_size
    starts, ends, keys = None, mask[:, -queries:], mask.shape[1] - 1
    if is_plain := is_unpadded(mask):
        if keys // group_size <= count and (include_tail or group_size == 1):
            every = torch.arange(keys, dtype=torch.int32, device="cpu")
            return below(every.where(every < ends[..., None], -1), keys)
    else:
        steps = ends - mask[:, -queries - 1 : -1]
        ends = ends.masked_fill(steps == 0, 0)
        # The counts jump where a packed document starts.
        starts = torch.where(steps > 1, ends - 1, 0).cummax(1)[0] // group_size
    if not torch.compiler.is_compiling():
        count = min(count, key.shape[1])
    groups = torch.ops.pypto.top_keys(query, key, weights, starts, ends // group_size, count)
    tokens = groups if group_size == 1 else _members(groups, group_size)
    if include_tail and group_size > 1:
        tokens = torch.cat((tokens, _tail(ends, group_size)), 2)
    if is_plain:
        return below(tokens, keys)
    found = torch.searchsorted(mask, tokens.flatten(1).clamp_min(-1), right=True, out_int32=True)
    # A static cache's mask starts below zero, by as much as the cache has room.
    return below(found.view_as(tokens) + (mask[0, 0] - 1), keys)


def select_tokens(
    query: Tensor,
    key: Tensor,
    weights: Tensor | None,
    mask: Tensor,
    budget: int,
    /,
    **unused: object,
) -> Tensor:
    """Replace `select_indexer_tokens`."""
    return select_groups(query, key, weights, mask, budget, 1)


def select_for_last(query: Tensor, key: Tensor, tokens: int, budget: int, size: int) -> Tensor:
    """Return what `select_groups` would for the last of `tokens` tokens, without padding."""
    whole = tokens // size
    groups = torch.ops.pypto.top_keys(query, key[:, :whole], None, None, None, budget // size)
    tail = torch.arange(whole * size, tokens, dtype=torch.int32, device=query.device)
    return below(torch.cat((_members(groups, size), tail.expand(len(query), 1, -1)), 2), tokens)
