"""Fast paths for Qwen4's indexer in inference. They leave the cache exactly as stock code does.

One handles a decoded token in few operations. The other skips most of the query projection while
all keys fit the budget, since the queries then do not affect the choice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.proofs import child
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.indexers import selection

if TYPE_CHECKING:
    from transformers import Cache
    from transformers.cache_utils import DynamicCompressedLayer

    from pypto_ops.patching.interfaces import IndexerModule

FORM = "Qwen4TextQSAIndexer.forward"

_STREAM = "indexer"
_OF_CACHE = "get_compression_tail", "update_compressed_states"


def _cache_facts(cls: type[Cache]) -> list[Fact]:
    known = (upstream.relied_on(f"Cache.{name}", getattr(cls, name, None)) for name in _OF_CACHE)
    members = (guards.member(cls, name) for name in _OF_CACHE)
    return [*(fact for facts in known for fact in facts), *members]


def _layer_facts(cls: type[DynamicCompressedLayer]) -> list[Fact]:
    update = getattr(cls, _OF_CACHE[1], None)
    facts = upstream.relied_on("DynamicCompressedLayer.update_compressed_states", update)
    return [*facts, guards.member(cls, _OF_CACHE[1])]


def _is_stock(prove: Callable[[type], list[Fact]], owner: object) -> bool:
    is_known = not guards.proven(prove, type(owner)).fails(None)
    return is_known and owner.__dict__.keys().isdisjoint(_OF_CACHE)


def _layer_with_past(cache: Cache, index: int) -> DynamicCompressedLayer | None:
    """Return the cache's layer, if it is dynamic, has indexer state, and records no past."""
    if not (
        _is_stock(_cache_facts, cache) and _is_stock(_layer_facts, layer := cache.layers[index])
    ):
        return None
    return layer if _STREAM in layer.compression_tails and not layer.record_past else None


def most_keys(budget: int, ratio: int) -> int:
    """Return the most keys of which an indexer chooses all. Its budget counts only whole groups."""
    return (budget // ratio + 1) * ratio - 1


def _has_one_key_head(indexer: IndexerModule) -> bool:
    rows = (indexer.index_n_heads + 1) * indexer.index_head_dim
    return bool(len(indexer.index_qk_proj.weight) == rows)


class Steps:
    """Each method takes the indexer and its arguments, and returns None if it did nothing."""

    def __init__(self, product: Callable[..., Tensor], rotate: Callable[..., Tensor]) -> None:
        self.product, self.rotate = product, rotate

    def last_heads(self, indexer: IndexerModule, x: Tensor, mask: Tensor) -> Tensor | None:
        """Return the projection of one head of queries and of the keys, if all keys fit."""
        if not (type(x) is type(mask) is Tensor and mask.dim() == 2 and _has_one_key_head(indexer)):
            return None
        if mask.shape[1] - 1 > most_keys(indexer.token_budget, indexer.compress_ratio):
            return None
        product = self.product if x.is_cpu else nn.functional.linear
        return product(x, indexer.index_qk_proj.weight[-2 * indexer.index_head_dim :])

    def token(
        self,
        indexer: IndexerModule,
        x: Tensor,
        tables: Iterable[Tensor],
        mask: Tensor,
        cache: Cache | None,
        kwargs: dict[str, object],
    ) -> Tensor | None:
        """Return the indices for one decoded token, in a batch without padding.

        Stock code finds each token's group from the mask, in about ninety small operations. Without
        padding, the token's position is a Python int.
        """
        is_token = x.shape[1] == 1 and cache is not None and "include_tail" not in kwargs
        if not (is_token and selection.is_unpadded(mask)):
            return None
        if (layer := _layer_with_past(cache, indexer.layer_idx)) is None:
            return None
        (cos, sin), weight = tables, indexer.index_qk_proj.weight
        tail, pooled = layer.compression_tails[_STREAM], layer.compressed_states[_STREAM]
        batch, size, ratio = x.shape[0], indexer.index_head_dim, indexer.compress_ratio
        if any(
            [type(each) is not Tensor or each.dtype != weight.dtype for each in (x, cos, sin, tail)]
        ):
            return None
        is_cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != x.dtype
        is_usual = mask.shape[:-1] == (batch,) and _has_one_key_head(indexer)
        if is_cast or not (is_usual and tail.shape == (batch, ratio, size + 2 * cos.shape[-1])):
            return None

        keys = mask.shape[1] - 1
        group, slot = divmod(keys - 1, ratio)
        must_choose = keys > most_keys(indexer.token_budget, ratio)
        both = self.product(x, weight if must_choose else weight[-size:])
        tables = (cos, sin) if len(cos) == batch else (each.expand(batch, 1, -1) for each in tables)
        tail = tail.clone()
        tail[:, slot : slot + 1].add_(torch.cat((both[..., -size:], *tables), 2))
        key = indexer.k_layernorm(tail[..., :size].float().mean(1, keepdim=True).to(x.dtype))
        first_cos, first_sin = tail[:, :1, size:].chunk(2, 2)
        key = self.rotate(key.unsqueeze(2), cos=first_cos, sin=first_sin, unsqueeze_dim=2)
        if group >= pooled.shape[1]:
            pooled = nn.functional.pad(pooled, (0, 0, 0, group + 1 - pooled.shape[1]))
        pooled[:, group] = key.view(batch, size)
        layer.compressed_states[_STREAM] = pooled
        layer.compression_tails[_STREAM] = tail if slot + 1 < ratio else torch.zeros_like(tail)
        if not must_choose:
            every = torch.arange(keys, dtype=torch.int32, device="cpu").expand(batch, 1, keys)
            return selection.below(every, keys)
        query = indexer.q_layernorm(both[..., :-size].view(batch, 1, -1, size))
        query = self.rotate(query, cos=cos, sin=sin, unsqueeze_dim=2)
        return selection.select_for_last(query, pooled, keys, indexer.token_budget, ratio)


def read(copy: Copy, owner: Term) -> tuple[Steps, list[Fact]]:
    """Return the steps for an indexer whose forward has the known form, and the facts for them."""
    facts = upstream.called_by(copy.inner, "prepare_compression_groups")
    facts += upstream.relied_on(FORM, copy.inner)
    facts += leaves.plain_product("index_qk_proj")
    # The query's norm is not always called, and so must have no effects.
    norm = child(owner, "q_layernorm")
    facts += [*norm.needs, *guards.bypassed(norm.value, norm.path, "its q_layernorm")]
    facts += followed(type(norm.value).forward)
    rotate = copy.inner.__globals__["apply_rotary_pos_emb"]
    if helper := copy.helper(rotate):
        rotate, facts = helper.function, [*facts, *helper.facts]
    has_linear = "linear" in copy.choice.options.ops
    return Steps(torch.ops.pypto.linear if has_linear else nn.functional.linear, rotate), facts
