"""Multi-head latent attention, directly on the compressed KV cache.

Each head's keys and values are linear maps of one latent. So the key's map moves into the query,
the value's moves to the result, and between them all heads attend to the same latents.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.attention import _attention_reference as dense
from pypto_ops.ops.attention import attention, paged_attention, sparse_attention
from pypto_ops.ops.shared.common import check, check_dtype, check_float, check_shape
from pypto_ops.ops.shared.workloads import HEAD, HEADS, TOKENS


def absorbed(query: Tensor, rope: int, weight: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """Calls `attend` on the queries projected into the latent space. Heads are the second axis, as
    in `query`."""
    heads, plain = query.shape[1], query.shape[-1] - rope
    maps = weight.unflatten(0, (heads, -1))
    projected = torch.einsum("bh...n,hnr->bh...r", query[..., :plain], maps[:, :plain])
    mixed = attend(torch.cat([projected, query[..., plain:]], -1))
    return torch.einsum("bh...r,hvr->bh...v", mixed, maps[:, plain:])


def reference(
    query: Tensor,
    latents: Tensor,
    rotary_keys: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    scale: float | None,
    indices: Tensor | None,
) -> Tensor:
    key, scale = torch.cat([latents, rotary_keys], 3), dense.scale_or_default(query, scale)

    def attend(wide: Tensor) -> Tensor:
        if indices is not None:
            return sparse_attention.reference(wide, key, latents, indices, scale)
        window = key.shape[2] + 1 if mask is None else None
        return dense.reference(wide, key, latents, mask, False, scale, window=window)

    out = absorbed(query, rotary_keys.shape[3], weight, attend)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def paged_reference(
    query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    weight: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None,
    scale: float | None,
) -> Tensor:
    key_cache = torch.cat([latent_cache, rotary_cache], 3)
    rest = block_table, lengths, query_starts, dense.scale_or_default(query, scale)

    def attend(wide: Tensor) -> Tensor:
        return paged_attention.reference(wide, key_cache, latent_cache, *rest)

    return absorbed(query, rotary_cache.shape[3], weight, attend).contiguous()


def _value_size(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor, name: str) -> int:
    """Checks the weight, and the rotary keys, which are called `name`."""
    check_dtype(rotary, name, query.dtype)
    check(rotary.dim() == 4, lambda: f"{name} must have 4 axes, got shape {list(rotary.shape)}")
    heads, size, rope = query.shape[1], query.shape[-1], rotary.shape[3]
    *leading, rank = latents.shape
    check_shape(rotary, name, (*leading, rope))
    check(rope <= size, lambda: f"{name} has {rope} features, but query has only {size}")
    attention.check_head_size(rotary, name)
    check(heads > 0, lambda: f"query must have at least one head, got shape {list(query.shape)}")
    check_dtype(weight, "weight", query.dtype)

    def message() -> str:
        return (
            f"weight must have shape [{heads} * ({size - rope} + value_size), {rank}], "
            f"got {list(weight.shape)}"
        )

    check(weight.dim() == 2, message)
    check(weight.shape[1] == rank, message)
    check(weight.shape[0] % heads == 0, message)
    check(weight.shape[0] // heads >= size - rope, message)
    return weight.shape[0] // heads - (size - rope)


def _fake(
    query: Tensor,
    latents: Tensor,
    rotary_keys: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    scale: float | None,
    indices: Tensor | None,
) -> Tensor:
    check_float(query, "query")
    attention.check_axes(query, "query", "batch, heads, tokens, size")
    batch, heads, tokens, _ = query.shape
    check_dtype(latents, "latents", query.dtype)
    attention.check_axes(latents, "latents", "batch, 1, keys, rank")
    keys, rank = latents.shape[2:]
    check_shape(latents, "latents", (batch, 1, keys, rank))
    attention.check_head_size(latents, "latents")
    value_size = _value_size(query, latents, rotary_keys, weight, "rotary_keys")
    check(mask is None or indices is None, lambda: "mask must be None if indices are given")
    if mask is not None:
        check_dtype(mask, "mask", torch.bool)
        is_shared = mask.dim() == 4 and mask.shape[0] == 1
        check_shape(mask, "mask", (1 if is_shared else batch, 1, tokens, keys))
    if indices is not None:
        sparse_attention.check_indices(indices, batch, tokens)
    return attention.empty_by_token(query, (batch, heads, tokens, value_size))


def _paged_fake(
    query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    weight: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None,
    scale: float | None,
) -> Tensor:
    check_float(query, "query")
    attention.check_axes(query, "query", "tokens, heads, size")
    check_dtype(latent_cache, "latent_cache", query.dtype)
    attention.check_axes(latent_cache, "latent_cache", "blocks, block_size, 1, rank")
    blocks, block_size, _, rank = latent_cache.shape
    check_shape(latent_cache, "latent_cache", (blocks, block_size, 1, rank))
    attention.check_head_size(latent_cache, "latent_cache")
    check(
        blocks * block_size > 0,
        lambda: f"latent_cache must have at least one slot, got shape {list(latent_cache.shape)}",
    )
    value_size = _value_size(query, latent_cache, rotary_cache, weight, "rotary_cache")
    paged_attention.check_sequences(query.shape[0], block_table, lengths, query_starts)
    return query.new_empty(*query.shape[:2], value_size)


def _weight(make: Maker, heads: int, rows: int, rank: int) -> Tensor:
    return make(heads * rows, rank) / rank**0.5


def _samples(make: Maker) -> Iterator[Args]:
    def inputs(batch: int, queries: int, keys: int, *sizes: int) -> Args:
        plain, rope, value_size, rank = sizes or (16, 16, 16, 32)
        return (
            make(batch, 4, queries, plain + rope),
            make(batch, 1, keys, rank),
            make(batch, 1, keys, rope),
            _weight(make, 4, plain + value_size, rank),
        )

    keys, queries = make.size(5, 300), make.size(2, 5)
    yield inputs(2, queries, keys)
    yield *inputs(2, 1, keys), make.mask(2, 1, 1, keys), 0.3
    indices = sparse_attention.make_indices(make, 2, queries, 19, keys)
    yield *inputs(2, queries, keys), None, None, indices
    yield make.falls_back(*inputs(1, 3, 9, 3, 2, 5, 7), make.mask(1, 1, 3, 9))
    yield make.falls_back(*inputs(1, 1, 9, 3, 0, 5, 7))
    yield make.falls_back(*inputs(1, 2, 0))
    yield inputs(1, 0, 2)
    if make.long:
        yield inputs(2, 2, 4200)
        yield inputs(1, 5, 3)
        yield *inputs(2, 2, 4200), make.mask(1, 1, 2, 4200), 0.3
        yield *inputs(2, 66, 50), None, None, sparse_attention.make_indices(make, 2, 66, 19, 50)


def _paged_samples(make: Maker) -> Iterator[Args]:
    lengths = [make.size(17, 100), 0, make.size(2, 16)]
    latents, rotary, *tables = paged_attention.make_sequences(make, lengths, 16, 1, 32)
    operands = latents, rotary[..., :16].clone(), _weight(make, 4, 32, 32), *tables
    yield make(3, 4, 32), *operands
    yield make(6, 4, 32), *operands, torch.tensor([0, 3, 3, 5], dtype=torch.int32), 0.3
    if make.long:
        latents, rotary, *tables = paged_attention.make_sequences(make, [300, 128, 2], 16, 1, 32)
        operands = latents, rotary[..., :16].clone(), operands[2], *tables
        yield make(262, 4, 32), *operands, torch.tensor([1, 131, 257, 261], dtype=torch.int32), 0.3


def _bad_operands(
    names: tuple[str, str], query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor
) -> Iterator[tuple[str, Args]]:
    for wrong in query.int(), query[0], query[:, :0]:
        yield "query", (wrong, latents, rotary, weight)
    for wrong in latents.int(), latents[0], latents.repeat(1, 2, 2, 1):
        yield names[0], (query, wrong, rotary, weight)
    for wrong in rotary.int(), rotary[0], rotary[:1], rotary.repeat(1, 1, 1, 4):
        yield names[1], (query, latents, wrong, weight)
    for wrong in weight.int(), weight[0], weight[1:], weight[:4], weight[:, 1:]:
        yield "weight", (query, latents, rotary, wrong)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good = make(2, 4, 3, 6), make(2, 1, 5, 8), make(2, 1, 5, 2), make(4 * 7, 8)
    yield from _bad_operands(("latents", "rotary_keys"), *good)
    for wrong in make(2, 1, 3, 5), make.mask(3, 5), make.mask(2, 4, 3, 5):
        yield "mask", (*good, wrong)
    indices = sparse_attention.make_indices(make, 2, 3, 2, 5)
    yield "mask", (*good, make.mask(2, 1, 3, 5), None, indices)
    for wrong in sparse_attention.bad_indices(make, 2, 3):
        yield "indices", (*good, None, None, wrong)


def _bad_paged_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    latents, rotary, table, lengths = paged_attention.make_sequences(make, [3, 5], 4, 1, 8)
    good = make(2, 4, 6), latents, rotary[..., :2], make(4 * 7, 8)
    for name, wrong in _bad_operands(("latent_cache", "rotary_cache"), *good):
        yield name, (*wrong, table, lengths)
    yield "latent_cache", (good[0], latents[:0], rotary[:0, ..., :2], good[3], table, lengths)
    yield "block_table", (*good, table.long(), lengths)
    yield "lengths", (*good, table, lengths[:1])
    yield "query_starts", (*good, table, lengths, lengths)


_RANK, _ROPE = 512, 64


def _workload(make: Maker) -> Args:
    def stock(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor, *_: Any) -> Tensor:
        expanded = (latents[:, 0] @ weight.T).unflatten(2, (HEADS, -1)).transpose(1, 2)
        key = torch.cat([expanded[..., :HEAD], rotary.expand(-1, HEADS, -1, -1)], 3)
        return torch.nn.functional.scaled_dot_product_attention(query, key, expanded[..., HEAD:])

    caches = (make(1, 1, TOKENS, size) for size in (_RANK, _ROPE))
    weight = _weight(make, HEADS, 2 * HEAD, _RANK)
    return make.against(stock, make(1, HEADS, 1, HEAD + _ROPE), *caches, weight)


def _paged_workload(make: Maker) -> Args:
    lengths = [TOKENS, TOKENS // 3, 40, TOKENS - 1]
    latents, rotary, *tables = paged_attention.make_sequences(make, lengths, 128, 1, _RANK)
    query, weight = make(len(lengths), HEADS, HEAD + _ROPE), _weight(make, HEADS, 2 * HEAD, _RANK)
    return query, latents, rotary[..., :_ROPE].clone(), weight, *tables


def _token_flops(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor, keys: int) -> int:
    return 2 * (weight.numel() + query.shape[1] * keys * (2 * latents.shape[3] + rotary.shape[3]))


def _flops(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor, *options: Any) -> int:
    keys = latents.shape[2] if options[-1] is None else options[-1].shape[2]
    return query.shape[0] * query.shape[2] * _token_flops(query, latents, rotary, weight, keys)


def _paged_flops(query: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor, *rest: Any) -> int:
    """As if each token saw a full row of the table: a count may not depend on values."""
    keys = rest[0].shape[1] * latents.shape[1]
    return query.shape[0] * _token_flops(query, latents, rotary, weight, keys)


define_op(
    "pypto::latent_attention(Tensor query, Tensor latents, Tensor rotary_keys, Tensor weight, "
    "Tensor? mask=None, float? scale=None, Tensor? indices=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("attention.latent_attention", "latent_attention"),
    fake=_fake,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="b h _ _, b _ _ _, b _ _ _, h _, ~b _ _ _, b _ _ -> b h _ _",
    autocast=("query", "latents", "rotary_keys", "weight"),
    flops=_flops,
    workload=_workload,
)

define_op(
    "pypto::paged_latent_attention(Tensor query, Tensor latent_cache, Tensor rotary_cache, "
    "Tensor weight, Tensor block_table, Tensor lengths, Tensor? query_starts=None, "
    "float? scale=None) -> Tensor",
    reference=paged_reference,
    npu=host_wrapper("attention.paged_latent_attention", "paged_latent_attention"),
    fake=_paged_fake,
    samples=_paged_samples,
    bad_samples=_bad_paged_samples,
    axes="_ h _, *, *, h _, *, *, * -> _ h _",
    flops=_paged_flops,
    workload=_paged_workload,
)
