"""Attention over a cache that is kept in blocks, and the write into that cache."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.attention import _attention_reference
from pypto_ops.ops.attention.attention import (
    LARGEST_HEAD,
    SCORING,
    bad_scoring,
    check_axes,
    check_head_size,
    check_scoring,
)
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_float,
    check_index_dtype,
    check_shape,
    check_writable,
)
from pypto_ops.ops.shared.workloads import HEAD, HEADS, TOKENS


def used_keys(
    cache: Tensor, block_table: Tensor, lengths: Tensor, query_starts: Tensor | None,
    window: int | None,
) -> Tensor:  # fmt: skip
    """For each sequence and each key that its row of the table can hold, whether it is seen."""
    keys = torch.arange(block_table.shape[1] * cache.shape[1], device=cache.device)
    if window is None:
        return keys < lengths[:, None]
    counts = 1 if query_starts is None else query_starts.diff()
    return (keys < lengths[:, None]) & ((lengths - counts)[:, None] - keys < window)


def _used_blocks(cache: Tensor, is_used: Tensor) -> Tensor:
    return is_used.unflatten(1, (-1, cache.shape[1])).any(2)


def _gathered(cache: Tensor, block_table: Tensor, is_used: Tensor) -> Tensor:
    """[sequences, heads, keys, size], with zeros for the keys that no query sees."""
    blocks = block_table.where(_used_blocks(cache, is_used), 0)
    if not cache.is_cpu:  # On other devices, raising an error would need a synchronisation.
        blocks = blocks.clamp(0, cache.shape[0] - 1)
    keys = cache.index_select(0, blocks.flatten()).reshape(*is_used.shape, *cache.shape[2:])
    return keys.where(is_used[..., None, None], 0).transpose(1, 2)


def is_out_of_range(cache: Tensor, block_table: Tensor, lengths: Tensor, is_used: Tensor) -> Tensor:
    """For each sequence, whether its length or an entry that it uses is out of range."""
    is_outside = (block_table < 0) | (block_table >= cache.shape[0])
    return (
        (is_outside & _used_blocks(cache, is_used)).any(1)
        | (lengths < 0)
        | (lengths > is_used.shape[1])
    )


def reference(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None,
    scale: float | None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    if lengths.shape[0] == 0:
        return query.new_zeros(*query.shape[:2], value_cache.shape[3])
    is_used = used_keys(key_cache, block_table, lengths, query_starts, window)
    key, value = (_gathered(cache, block_table, is_used) for cache in (key_cache, value_cache))

    def attend(queries: Tensor, mask: Tensor) -> Tensor:
        out = _attention_reference.reference(
            queries, key, value, mask, False, scale, sinks=sinks, softcap=softcap
        )
        is_bad = is_out_of_range(key_cache, block_table, lengths, is_used)
        return out.masked_fill(is_bad[:, None, None, None], math.nan)

    if query_starts is None:
        return attend(query[:, :, None], is_used[:, None, None])[:, :, 0]
    # Every token attends to every sequence, and keeps only the result for its own sequence.
    tokens, ends = torch.arange(query.shape[0], device=query.device), query_starts[1:, None]
    is_own = (query_starts[:-1, None] <= tokens) & (tokens < ends)
    keys = torch.arange(is_used.shape[1], device=query.device)
    ages = (lengths[:, None] - ends + tokens)[..., None] - keys
    is_seen = ages >= 0 if window is None else (ages >= 0) & (ages < window)
    mask = (is_own[..., None] & is_seen)[:, None]
    queries = query.transpose(0, 1).expand(lengths.shape[0], -1, -1, -1)
    return attend(queries, mask).where(is_own[:, None, :, None], 0).sum(0).transpose(0, 1)


def write_reference(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor
) -> None:
    blocks, block_size = key_cache.shape[:2]
    is_live = slots != -1 if slots.is_cpu else (slots >= 0) & (slots < blocks * block_size)
    # No shape may depend on a value. So the skipped tokens go first, and repeat the last write.
    order = is_live.int().argsort(stable=True)
    source = order.where(is_live[order], order[-1:])
    is_live = is_live[source]
    slot = slots[source].where(is_live, 0).long()
    # A negative index would wrap around, so it is moved out of range.
    place = (slot // block_size).where(slot >= 0, blocks), slot % block_size
    for cache, new in (key_cache, key), (value_cache, value):
        rows = new[source].where(is_live[:, None, None], cache[place])
        cache.index_put_(place, rows.where((source == order)[:, None, None], rows.detach()))


def check_caches(key_cache: Tensor, value_cache: Tensor) -> None:
    check_float(key_cache, "key_cache")
    for cache, name in (key_cache, "key_cache"), (value_cache, "value_cache"):
        check_dtype(cache, name, key_cache.dtype)
        check_axes(cache, name, "blocks, block_size, heads, size")
        check_head_size(cache, name)
    check_shape(value_cache, "value_cache", (*key_cache.shape[:3], value_cache.shape[3]))
    check(
        key_cache.shape[0] * key_cache.shape[1] * key_cache.shape[2] > 0,
        lambda: (
            f"key_cache must have at least one slot and one head, got shape {list(key_cache.shape)}"
        ),
    )


def fake(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None,
    scale: float | None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    check_caches(key_cache, value_cache)
    check_dtype(query, "query", key_cache.dtype)
    check_axes(query, "query", "tokens, heads, size")
    tokens, heads, _ = query.shape
    check_shape(query, "query", (tokens, heads, key_cache.shape[3]))
    check(
        heads % key_cache.shape[2] == 0,
        lambda: (
            f"key_cache has {key_cache.shape[2]} heads, which does not divide the {heads} of query"
        ),
    )
    check_sequences(tokens, block_table, lengths, query_starts)
    check_scoring(heads, window, sinks, softcap)
    return query.new_empty(tokens, heads, value_cache.shape[3])


def check_sequences(
    tokens: int, block_table: Tensor, lengths: Tensor, query_starts: Tensor | None
) -> None:
    check_dtype(block_table, "block_table", torch.int32)
    check_axes(block_table, "block_table", "sequences, blocks")
    sequences = block_table.shape[0]
    check_dtype(lengths, "lengths", torch.int32)
    check_shape(lengths, "lengths", (sequences,))
    if query_starts is None:
        check(
            tokens == sequences,
            lambda: f"query_starts must be given for {tokens} tokens of {sequences} sequences",
        )
    else:
        check_dtype(query_starts, "query_starts", torch.int32)
        check_shape(query_starts, "query_starts", (sequences + 1,))


def write_fake(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor
) -> None:
    check_caches(key_cache, value_cache)
    check_index_dtype(slots, "slots")
    check_axes(slots, "slots", "tokens")
    for cache, new, name in (key_cache, key, "key"), (value_cache, value, "value"):
        check_dtype(new, name, cache.dtype)
        check_shape(new, name, (slots.shape[0], *cache.shape[2:]))
        check_writable(cache, f"{name}_cache")


def _shuffled(make: Maker, count: int) -> Tensor:
    return torch.randperm(count, generator=make.generator)


def make_sequences(make: Maker, lengths: Sequence[int], block_size: int, *head: int) -> Args:
    """Caches, a table whose unused entries are -1, and the lengths."""
    width = max(lengths) // block_size + 1
    blocks, used = len(lengths) * width, torch.tensor(lengths, dtype=torch.int32)
    table = _shuffled(make, blocks).view(-1, width).int()
    table[torch.arange(width) * block_size >= used[:, None]] = -1
    return make(blocks, block_size, *head), make(blocks, block_size, *head), table, used


def _samples(make: Maker) -> Iterator[Args]:
    yield make(3, 4, 16), *make_sequences(make, [make.size(17, 60), 0, make.size(1, 16)], 16, 2, 16)
    counts = [make.size(2, 9), 0, 1]
    lengths = [counts[0] + make.size(0, 150), 5, make.size(1, 40)]
    starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
    yield make(sum(counts) + 1, 4, 16), *make_sequences(make, lengths, 16, 2, 16), starts
    scoring = None, 9, make(4, dtype=torch.float32), 1.5
    paged = make_sequences(make, lengths, 16, 2, 16)
    yield make(3, 4, 16), *paged, None, *scoring
    yield make(sum(counts), 4, 16), *paged, starts, *scoring
    *caches, table, used = make_sequences(make, [3], 4, 2, 16)
    yield make.falls_back(make(1, 4, 16), *caches, table[:, :0], used * 0)
    yield make(1, 0, 16), *caches, table, used
    if make.long:
        paged = make_sequences(make, [300, 128, 270], 16, 2, 16)
        yield make(3, 4, 16), *paged
        yield make(262, 4, 16), *paged, torch.tensor([0, 1, 1, 261], dtype=torch.int32)


def _write_samples(make: Maker) -> Iterator[Args]:
    for tokens, dtype in (make.size(3, 9), torch.int64), (1, torch.int32), (0, torch.int64):
        slots = _shuffled(make, 12)[:tokens].to(dtype)
        slots[1:2] = -1
        yield make(3, 4, 2, 16), make(3, 4, 2, 5), make(tokens, 2, 16), make(tokens, 2, 5), slots


def _bad_caches(make: Maker, cache: Tensor) -> Iterator[tuple[str, Args]]:
    wide = make(1, 1, 1, 1).expand(*cache.shape[:3], LARGEST_HEAD + 1)
    for wrong in cache.int(), cache[0], cache[:0], cache[:, :0], cache[:, :, :0], wide:
        yield "key_cache", (wrong, wrong)
    for wrong in cache.int(), cache[0], cache[:1], cache[:, :1], cache[:, :, :1]:
        yield "value_cache", (cache, wrong)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    query, (*caches, table, lengths) = make(2, 4, 8), make_sequences(make, [3, 5], 4, 2, 8)
    for name, wrong_caches in _bad_caches(make, caches[0]):
        yield name, (query, *wrong_caches, table, lengths)
    for wrong in query.int(), query[0], query[..., :7], query[:, :3]:
        yield "query", (wrong, *caches, table, lengths)
    for wrong in table.long(), table[0]:
        yield "block_table", (query, *caches, wrong, lengths)
    for wrong in lengths.long(), lengths[:1]:
        yield "lengths", (query, *caches, table, wrong)
    for starts in None, lengths, torch.arange(3):
        yield "query_starts", (query[:1], *caches, table, lengths, starts)
    for name, wrong_scoring in bad_scoring(make, 4):
        yield name, (query, *caches, table, lengths, None, None, *wrong_scoring)


def _bad_write_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    caches, new, slots = (make(3, 4, 2, 8), make(3, 4, 2, 8)), make(2, 2, 8), torch.arange(2)
    for name, wrong_caches in _bad_caches(make, caches[0]):
        yield name, (*wrong_caches, new, new, slots)
    yield "value_cache", (caches[0], make(4, 2, 8).expand(3, -1, -1, -1), new, new, slots)
    for wrong in new.int(), new[:1], new[:, :1], new[..., :7]:
        yield "key", (*caches, wrong, new, slots)
        yield "value", (*caches, new, wrong, slots)
    for wrong in slots.float(), slots[None]:
        yield "slots", (*caches, new, new, wrong)


def _workload(make: Maker) -> Args:
    lengths = [TOKENS, TOKENS // 3, 40, TOKENS - 1]
    return make(len(lengths), HEADS, HEAD), *make_sequences(make, lengths, 128, HEADS // 2, HEAD)


def _write_workload(make: Maker) -> Args:
    def stock(
        key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, at: Tensor
    ) -> None:
        key_cache.flatten(0, 1).index_copy_(0, at, key)
        value_cache.flatten(0, 1).index_copy_(0, at, value)

    caches = (make(4, 128, HEADS // 2, HEAD) for _ in range(2))
    new = (make(8, HEADS // 2, HEAD) for _ in range(2))
    return make.against(stock, *caches, *new, _shuffled(make, 4 * 128)[:8])


def _flops(query: Tensor, key_cache: Tensor, value_cache: Tensor, table: Tensor, *_: object) -> int:
    """As if each token saw a full row of the table: a count may not depend on values."""
    keys, size = table.shape[1] * key_cache.shape[1], key_cache.shape[3] + value_cache.shape[3]
    return 2 * query.shape[0] * query.shape[1] * keys * size


define_op(
    "pypto::paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, Tensor lengths, Tensor? query_starts=None, float? scale=None, "
    f"{SCORING}) -> Tensor",
    reference=reference,
    npu=host_wrapper("attention.paged_attention", "paged_attention"),
    fake=fake,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="_ h _, _ _ h _, _ _ h _, *, *, *, h -> _ h _",
    flops=_flops,
    workload=_workload,
)

define_op(
    "pypto::write_paged_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor key, "
    "Tensor value, Tensor slots) -> ()",
    reference=write_reference,
    npu=host_wrapper("attention.write_paged_cache", "write_paged_cache"),
    fake=write_fake,
    samples=_write_samples,
    bad_samples=_bad_write_samples,
    exact=True,
    axes="_ _ h _, _ _ h _, _ h _, _ h _, * ->",
    workload=_write_workload,
)
