"""Replaces `expand_kv` and SDPA with `latent_attention`, where that takes fewer FLOPs.

The layer's code gets a `Latents` instead of its expanded keys and values. If the op then declines
the call, they are expanded after all. The update of a paged cache is deferred too, since it gathers
every key.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import PLAIN_TENSORS
from pypto_ops.formulas.terms import Term
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.attention._attention_reference import scale_or_default
from pypto_ops.ops.attention.latent_attention import absorbed
from pypto_ops.patching import leaves
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.quantized.layers import quantised
from pypto_ops.patching.quantized.stored import Stored
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.reader.source import names_in
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention import attention_calls, paged
from pypto_ops.patching.transformers.attention.attention_calls import ForwardRule, Site
from pypto_ops.patching.transformers.attention.sparse import Chosen

if TYPE_CHECKING:
    from transformers import Cache
    from transformers.generation.continuous_batching.cache import PagedAttentionCache

    from pypto_ops.patching.interfaces import LatentAttention

OP = "latent_attention"

ops = torch.ops.pypto
_UP = "kv_b_proj"
_IS_OFF = "_pypto_expands"


class Latents:
    """The arguments of a deferred `expand_kv`, and the paged cache that still needs them."""

    def __init__(self, latents: Tensor, rotary: Tensor, cache: Cache | None) -> None:
        self.latents, self.rotary = latents, rotary
        self.cache: PagedAttentionCache | None = cache if paged.is_paged(cache) else None
        self.shape = latents.shape  # The layer's code reads only the number of keys.


def _put_off(latents: Tensor, rotary: Tensor, cache: Cache | None) -> tuple[Latents, None]:
    return Latents(latents, rotary, cache), None


def _stored(module: nn.Module) -> Stored | None:
    found = quantised(module._modules.get(_UP))
    return found if isinstance(found, Stored) else None


def _why_not_product(module: nn.Module, name: str) -> str | None:
    if name in module.__dict__ or (stored := _stored(module)) is None:
        return leaves.why_not_product(module, name)
    if stored.quantize_input:
        return "rounds its inputs to int8"
    return None if stored.bias is None else "has a bias"


def _values(module: nn.Module, weight: Tensor) -> Tensor:
    """Return the dense weight. A quantised one is dequantised by multiplying the identity by it."""
    if (stored := _stored(module)) is None:
        return weight
    return stored.product(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)).T


def _weight(
    module: LatentAttention, query: Tensor, given: Latents, kwargs: dict[str, Any]
) -> Tensor | None:
    """Return the up-projection's weight, or None if the ops do not take these operands. For a
    quantised layer, it is a placeholder with only the right shape and dtype."""
    up = module.kv_b_proj
    if _stored(module) is None:
        weight: Tensor = up.weight
    else:
        weight = given.latents.new_empty(()).expand(up.out_features, up.in_features)
    operands = query, given.latents, given.rotary, weight
    if not (attention_calls.is_plain(kwargs) and attention_calls.are_alike(*operands)):
        return None
    if not query.dim() == given.latents.dim() == 4:
        return None
    (batch, heads, _, size), (_, _, keys, rank) = query.shape, given.shape
    plain, rope = module.qk_nope_head_dim, module.qk_rope_head_dim
    fits = given.shape == (batch, 1, keys, rank) and given.rotary.shape == (batch, 1, keys, rope)
    fits = fits and operands[3].shape == (heads * (plain + module.v_head_dim), rank)
    return operands[3] if fits and size == plain + rope else None


def _trains(query: Tensor, given: Latents, weight: Tensor) -> bool:
    operands = query, given.latents, given.rotary, weight
    return torch.is_grad_enabled() and any([x.requires_grad for x in operands])


def _sparse_on_latents(
    query: Tensor, given: Latents, weight: Tensor, indices: Tensor, scale: float | None
) -> Tensor:
    """Compute `latent_attention` on chosen keys with `sparse_attention`, which has a backward."""
    keys, scale = torch.cat((given.latents, given.rotary), 3), scale_or_default(query, scale)
    # Absorbed queries are wide, so a long batch would have more elements than a launch takes.
    step = max(MAX_ELEMENTS // (len(query) * query.shape[1] * keys.shape[3]), 1)

    def attend(wide: Tensor) -> Tensor:
        if not policy.holds(wide.shape[2] > step):
            return ops.sparse_attention(wide, keys, given.latents, indices, scale)
        parts = zip(wide.split(step, 2), indices.split(step, 1), strict=True)
        mixed = [ops.sparse_attention(x, keys, given.latents, own, scale) for x, own in parts]
        return torch.cat(mixed, 2)

    return absorbed(query, given.rotary.shape[3], weight, attend)


def _is_cheaper(
    module: LatentAttention, weight: Tensor, queries: int, keys: int, ours: int, stock: int
) -> bool:
    """Compare the FLOPs per head, if each query attends to `ours` latents or to `stock` keys.

    The op projects each query into the latent space, while stock code expands each key. But a
    latent is wider than a key, so each score costs the op more.
    """
    is_plain = _stored(module) is None
    if is_plain and policy.holds(queries == 1):
        return True
    rank, rope = weight.shape[1], module.qk_rope_head_dim
    # Expanding a quantised weight costs as much as `rank` keys, and transposing it no more.
    keys = keys if is_plain else keys - 2 * rank
    width = module.qk_nope_head_dim + module.v_head_dim
    flops = queries * (rank * width + ours * (2 * rank + rope))
    return policy.holds(flops < keys * rank * width + queries * stock * (width + rope))


def _absorbed(
    is_named: bool,
    module: LatentAttention,
    query: Tensor,
    given: Latents,
    mask: Tensor | Chosen | None,
    kwargs: dict[str, Any],
) -> Tensor | None:
    if (weight := _weight(module, query, given, kwargs)) is None:
        return None
    batch, _, queries, _ = query.shape
    keys = seen = given.shape[2]
    if isinstance(mask, Chosen):
        fits = mask.fits(query, keys)
        seen = torch.sym_min(keys, mask.indices.shape[2]) if fits else keys
    elif mask is None:
        # With no mask, SDPA aligns several queries with the first keys.
        fits = policy.holds(queries == 1)
    else:
        is_plain = type(mask) in PLAIN_TENSORS and mask.dtype == torch.bool and mask.dim() == 4
        fits = is_plain and mask.shape[1:] == (1, queries, keys) and mask.shape[0] in (1, batch)
    trains = _trains(query, given, weight)
    if fits and isinstance(mask, Chosen) and is_named and not query.is_cpu:
        # An NPU gathers the chosen keys once for each KV head, which costs far more than the
        # products. Expanded keys have as many KV heads as query heads, and latents have one.
        if trains:
            values = _values(module, weight)
            return _sparse_on_latents(query, given, values, mask.in_range(), kwargs.get("scaling"))
    elif trains or not (fits and _is_cheaper(module, weight, queries, keys, seen, seen)):
        return None
    size = policy.expansion(query.shape[1], queries, keys)
    if not policy.uses(OP, given.latents, is_named, size):
        return None
    mask, indices = (None, mask.in_range()) if isinstance(mask, Chosen) else (mask, None)
    rest = mask, kwargs.get("scaling"), indices
    return ops.latent_attention(query, given.latents, given.rotary, _values(module, weight), *rest)


def _on_pages(
    is_named: bool, module: LatentAttention, query: Tensor, given: Latents, kwargs: dict[str, Any]
) -> Tensor | None:
    """Update the cache and attend, or else do neither and return None."""
    weight, layer = _weight(module, query, given, kwargs), module.layer_idx
    if weight is None or _trains(query, given, weight):
        return None
    if not (paged.is_plain(kwargs) and weight.dtype == query.dtype):
        return None
    device, new = query.device.type, (given.latents, given.rotary)
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != query.dtype:
        return None
    if (pages := paged.pages_for(given.cache, layer, query, *new)) is None:
        return None
    # In stock code, each query is scored against the keys of all requests.
    keys = kwargs["read_index"][pages.group].shape[0] or query.shape[2]
    is_cheaper = _is_cheaper(module, weight, query.shape[2], keys, paged.longest(kwargs), keys)
    size = policy.paged_expansion(query.shape[1], query.shape[2], keys)
    if not (is_cheaper and policy.uses("paged_latent_attention", query, is_named, size)):
        return None
    slots, *sequences = paged.batch_of(pages, layer, kwargs)[1:5]
    ops.write_paged_cache(*pages[:2], *(x[0].transpose(0, 1) for x in new), slots)
    rest = _values(module, weight), *sequences, kwargs.get("scaling")
    return ops.paged_latent_attention(query[0].transpose(0, 1), *pages[:2], *rest)[None]


def _attend_paged(
    is_named: bool, function: Callable[..., object], module: LatentAttention, query: Tensor,
    given: Latents, mask: object, kwargs: dict[str, Any],
) -> object:  # fmt: skip
    if (out := _on_pages(is_named, module, query, given, kwargs)) is not None:
        return out, None
    assert given.cache is not None
    every = given.cache.update(given.latents, given.rotary, module.layer_idx, kwargs=kwargs)
    return function(module, query, *module.expand_kv(*every), mask, **kwargs)


def _attend(
    is_named: bool, function: Callable[..., object], module: LatentAttention, query: Tensor,
    key: Tensor | Latents, value: Tensor | None, mask: Tensor | Chosen | None, /, **kwargs: Any,
) -> object:  # fmt: skip
    if isinstance(key, Latents):
        if key.cache is not None:
            attend = paged.uncompiled(_attend_paged)
            return attend(is_named, function, module, query, key, mask, kwargs)
        if (out := _absorbed(is_named, module, query, key, mask, kwargs)) is not None:
            return attention_calls.result(out)
        key, value = module.expand_kv(key.latents, key.rotary)
    return function(module, query, key, value, mask, **kwargs)


def _facts(expand: Term) -> list[Fact]:
    """Return the facts under which `expand_kv` only multiplies by one weight."""
    known = upstream.relied_on(
        "DeepseekV3Attention.expand_kv", getattr(expand.value, "__func__", None)
    )
    return [*expand.needs, *known, *leaves.plain_product(_UP, _why_not_product)]


def _expansion(lines: list[ast.stmt], site: Site) -> int:
    """Return the index of the `expand_kv` line. Apart from their length, its results must be used
    only by the call at `site`."""
    lengths = f"{site.key}.shape[2]", f"{site.key}.shape[-2]"
    for index, line in enumerate(lines[: site.line]):
        match line:
            case ast.Assign(_, ast.Call(callee, [ast.Name(), ast.Name()], [])) if (
                ast.unparse(callee) == "self.expand_kv"
            ):
                later = [node for each in lines[index + 1 :] for node in ast.walk(each)]
                reads = sum(ast.unparse(n) in lengths for n in later if type(n) is ast.Subscript)
                names = names_in(lines[index + 1 :])
                is_private = names.count(site.key) == 1 + reads and names.count(site.value) == 1
                if is_private and source.targets(line) == [site.key, site.value]:
                    return index
    raise upstream.UnknownCode("it does not use its expanded keys in a recognised way")


def _update(lines: list[ast.stmt], expansion: int, site: Site) -> tuple[int, str] | None:
    """Return the index of the cache's update and the cache's name, if the update can be deferred to
    `site`."""
    given = names_in(source.call_of(lines[expansion]).args)
    spread = names_in(each for each in site.call.keywords if each.arg is None)
    for index, line in enumerate(lines[:expansion]):
        if (found := paged.update_in(line)) and list(found[1:]) == [*given, *spread]:
            later = names_in(lines[index + 1 :])
            is_private = [later.count(name) for name in (*found, site.key)] == [0, 1, 1, 1, 2]
            return (index, found[0]) if is_private else None
    return None


class Latent(ForwardRule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return _UP in module._modules and hasattr(type(module), "expand_kv")

    def edit_forward(self, copy: Copy, owner: Term) -> None:
        lines = copy.tree.body
        site = attention_calls.find(copy.inner, lines, owner)
        line = lines[place := _expansion(lines, site)]
        expand = source.call_of(line)
        is_off = copy.use([OP], [*site.facts, *_facts(copy.read(expand.func))])
        first, cache = _update(lines, place, site) or (place, None)
        if cache and isinstance(update := lines[first], ast.If):
            test = (
                f"{cache} is not None and ({_IS_OFF} or not {copy.refer(paged.is_paged)}({cache}))"
            )
            update.test = source.expression(test, update)
        ours = f"{copy.refer(_put_off)}({', '.join(names_in(expand.args))}, {cache})"
        choice = source.expression(f"{ast.unparse(expand)} if {_IS_OFF} else {ours}", line)
        lines[place] = trees.copied(line, {expand: choice})
        lines.insert(first, source.statement(f"{_IS_OFF} = {is_off}", lines[first]))
        site.hand_to(copy, _attend)
