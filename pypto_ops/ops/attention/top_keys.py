"""The indexer of sparse attention: each query's best keys, by a cheap score."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.attention.attention import check_axes, check_head_size
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_float,
    check_index_dtype,
    check_shape,
    widen,
)
from pypto_ops.ops.shared.workloads import HEAD, HEADS, TOKENS

MOST_KEYS = 2**31 - 1


def _scores(query: Tensor, key: Tensor, weights: Tensor | None) -> Tensor:
    by_head = (widen(query) @ widen(key).mT[:, None]).relu()
    return (by_head if weights is None else by_head * weights.to(by_head.dtype)[..., None]).sum(2)


def reference(
    query: Tensor,
    key: Tensor,
    weights: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    count: int,
) -> Tensor:
    keys = key.shape[1]
    order = _scores(query, key, weights).argsort(dim=2, descending=True, stable=True)
    is_open = torch.ones_like(order, dtype=torch.bool)
    if starts is not None:
        is_open = is_open & (order >= starts[..., None])
    if ends is not None:
        is_open = is_open & (order < ends[..., None])
    best = order.where(is_open & (is_open.cumsum(2) <= count), keys)
    best = F.pad(best.sort(2).values, (0, count), value=keys)[..., :count]
    return best.where(best < keys, -1).int()


def _fake(
    query: Tensor,
    key: Tensor,
    weights: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    count: int,
) -> Tensor:
    check_float(query, "query")
    check_axes(query, "query", "batch, queries, heads, size")
    check_head_size(query, "query")
    batch, queries, heads, size = query.shape
    check_dtype(key, "key", query.dtype)
    check_axes(key, "key", "batch, keys, size")
    check_shape(key, "key", (batch, key.shape[1], size))
    check(key.shape[1] <= MOST_KEYS, lambda: f"key has more than {MOST_KEYS} keys")
    if weights is not None:
        check_float(weights, "weights")
        check_shape(weights, "weights", (batch, queries, heads))
    for bound, name in (starts, "starts"), (ends, "ends"):
        if bound is not None:
            check_index_dtype(bound, name)
            check_shape(bound, name, (batch, queries))
    check(0 <= count <= MOST_KEYS, lambda: f"count must be from 0 to {MOST_KEYS}, got {count}")
    return query.new_empty(batch, queries, count, dtype=torch.int32)


def _samples(make: Maker) -> Iterator[Args]:
    """Small integers, so that every device finds the same scores and the same ties."""

    def inputs(batch: int, queries: int, keys: int, heads: int = 4, size: int = 16) -> Args:
        shapes = (batch, queries, heads, size), (batch, keys, size), (batch, queries, heads)
        query, key, weights = (make(*shape).round() for shape in shapes)
        bounds = torch.randint(-1, keys + 2, (2, batch, queries), generator=make.generator)
        return query, key, weights.float(), bounds[0] // 4, bounds[1]

    yield *inputs(2, make.size(2, 40), make.size(5, 300)), 24
    query, key, _, _, ends = inputs(2, 1, make.size(30, 300))
    yield query, key, None, None, ends.int(), 24
    yield *inputs(1, 3, make.size(2, 30), 3, 5)[:3], None, None, 7
    yield make.falls_back(*inputs(1, 2, 0), 3)
    yield *inputs(1, 2, 3), 0
    yield *inputs(1, 0, 3), 24
    if make.long:
        yield *inputs(1, 35, 9000), 24


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    query, key, bound = make(2, 3, 4, 5), make(2, 6, 5), torch.zeros(2, 3, dtype=torch.int64)
    for wrong in query.int(), query[0]:
        yield "query", (wrong, key, None, None, None, 2)
    for wrong in key.int(), key[0], key[:1], key[..., 1:]:
        yield "key", (query, wrong, None, None, None, 2)
    for wrong in make(2, 3, 4).int(), make(2, 3, 1), make(3, 4):
        yield "weights", (query, key, wrong, None, None, 2)
    for wrong in bound.float(), bound[0], bound[:, 1:]:
        yield "starts", (query, key, None, wrong, None, 2)
        yield "ends", (query, key, None, None, wrong, 2)
    yield "count", (query, key, None, None, None, -1)


def _workload(make: Maker) -> Args:
    def stock(query: Tensor, key: Tensor, weights: Tensor, *options: Any) -> Tensor:
        return _scores(query, key, weights).topk(options[-1], sorted=False).indices.sort().values

    shapes = (1, 1, HEADS, HEAD), (1, 8 * TOKENS, HEAD), (1, 1, HEADS)
    whole = ((8 * make(*shape)).round() for shape in shapes)  # Exact scores, with few ties.
    return make.against(stock, *whole, None, None, TOKENS)


def _flops(query: Tensor, key: Tensor, *options: Any) -> int:
    """As if every query scored every key."""
    return 2 * query.numel() * key.shape[1]


define_op(
    "pypto::top_keys(Tensor query, Tensor key, Tensor? weights, Tensor? starts, Tensor? ends, "
    "int count) -> Tensor",
    reference=reference,
    npu=host_wrapper("attention.top_keys", "top_keys"),
    fake=_fake,
    samples=_samples,
    bad_samples=_bad_samples,
    exact=True,
    axes="b q _ _, b _ _, b q _, b q, b q -> b q _",
    autocast=("query", "key"),
    flops=_flops,
    workload=_workload,
)
