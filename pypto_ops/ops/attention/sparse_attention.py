"""Attention over the keys that each query has chosen."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.attention import _attention_reference as dense
from pypto_ops.ops.attention import attention
from pypto_ops.ops.shared.common import check_index_dtype, check_shape, widen
from pypto_ops.ops.shared.workloads import HEAD, HEADS, TOKENS, make_heads

Tensors = tuple[Tensor, ...]


class _Gathered:
    """Turns the problem into dense attention: each query is a batch entry, with its own keys."""

    def __init__(self, indices: Tensor, keys: int) -> None:
        self.batch, self.queries, self.slots = indices.shape
        self.is_bad = (indices >= keys).any(2)[:, None, :, None]
        ordered = indices.long().sort(2).values
        is_used = (ordered >= 0) & (ordered != F.pad(ordered, (1, 0), value=-1)[..., :-1])
        self.mask = is_used.flatten(0, 1)[:, None, None]
        # Unused slots read a row of zeros, which comes before the keys.
        self.rows = (ordered + 1).where(is_used, 0).flatten(1)[:, None, :, None]
        if not indices.is_cpu:  # On other devices, raising an error would need a synchronisation.
            self.rows = self.rows.clamp(0, keys)

    def apart(self, per_query: Tensor) -> Tensor:
        """[batch, heads, queries, ...] as [batch * queries, heads, 1, ...]."""
        return per_query.transpose(1, 2).flatten(0, 1)[:, :, None]

    def together(self, apart: Tensor) -> Tensor:
        return apart[:, :, 0].unflatten(0, (self.batch, self.queries)).transpose(1, 2)

    def result(self, apart: Tensor) -> Tensor:
        return self.together(apart).masked_fill(self.is_bad, math.nan)

    def _index(self, like: Tensor) -> Tensor:
        return self.rows.expand(-1, like.shape[1], -1, like.shape[3])

    def gather(self, per_key: Tensor) -> Tensor:
        """Widened, so that a key's gradients are added up before they are rounded."""
        chosen = F.pad(widen(per_key), (0, 0, 1, 0)).gather(2, self._index(per_key))
        return chosen.unflatten(2, (self.queries, self.slots)).transpose(1, 2).flatten(0, 1)

    def scatter(self, grads: Tensor, like: Tensor) -> Tensor:
        rows = grads.unflatten(0, (self.batch, self.queries)).transpose(1, 2).flatten(2, 3)
        zeros = rows.new_zeros(*like.shape[:2], like.shape[2] + 1, like.shape[3])
        return zeros.scatter_add(2, self._index(like), rows)[:, :, 1:].to(like.dtype)

    def arguments(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Args:
        return self.apart(query), self.gather(key), self.gather(value), self.mask, False, scale


def reference(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float | None
) -> Tensor:
    own = _Gathered(indices, key.shape[2])
    out = own.result(dense.reference(*own.arguments(query, key, value, scale)))
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def _forward_reference(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float | None
) -> Tensors:
    own = _Gathered(indices, key.shape[2])
    out, *kept = dense.forward_reference(*own.arguments(query, key, value, scale), *[None] * 4)
    return own.result(out), *map(own.together, kept)


def _backward_reference(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float | None,
    out: Tensor | None, top: Tensor | None, total: Tensor | None,
) -> Tensors:  # fmt: skip
    own = _Gathered(indices, key.shape[2])
    inputs = own.arguments(query, key, value, scale)
    dq, dk, dv = dense.backward_reference(own.apart(grad), *inputs, *[None] * 7)
    return own.together(dq), own.scatter(dk, key), own.scatter(dv, value)


def _backward(needs: Sequence[bool], grad: Tensor, *saved: Any) -> Args:
    return tuple(_sparse_backward(grad, *saved))


def check_indices(indices: Tensor, batch: int, queries: int) -> None:
    check_index_dtype(indices, "indices")
    attention.check_axes(indices, "indices", "batch, queries, slots")
    check_shape(indices, "indices", (batch, queries, indices.shape[2]))


def _fake(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float | None
) -> Tensor:
    out = attention.fake(query, key, value)
    check_indices(indices, query.shape[0], query.shape[2])
    return out


def _forward_fake(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float | None
) -> Tensors:
    return attention.with_statistics(_fake(query, key, value, indices, scale))


def _backward_fake(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float | None,
    out: Tensor | None, top: Tensor | None, total: Tensor | None,
) -> Tensors:  # fmt: skip
    attention.check_kept(_fake(query, key, value, indices, scale), grad, out, top, total)
    return tuple(attention.empty_by_token(grad, tensor.shape) for tensor in (query, key, value))


def make_indices(make: Maker, batch: int, queries: int, slots: int, keys: int) -> Tensor:
    """With unused slots, repeated keys, and a first query that has no key if there are several."""
    indices = torch.randint(-2, keys, (batch, queries, slots), generator=make.generator)
    indices[0, : queries > 1] = -1
    return indices.int()


def _samples(make: Maker) -> Iterator[Args]:
    def inputs(batch: int, queries: int, keys: int, slots: int, *sizes: int) -> Args:
        size, value_size = sizes or (16, 16)
        return (
            make(batch, 4, queries, size),
            make(batch, 2, keys, size),
            make(batch, 2, keys, value_size),
            make_indices(make, batch, queries, slots, keys),
        )

    yield inputs(2, make.size(2, 9), make.size(5, 300), 19)
    yield inputs(2, 1, make.size(5, 300), 19)
    *tensors, indices = inputs(1, make.size(2, 9), 6, 19, 5, 7)
    yield *tensors, indices.long(), 0.3
    yield make.falls_back(*inputs(1, 2, 0, 3))
    yield make.falls_back(*inputs(1, 2, 3, 0))
    yield inputs(1, 0, 2, 19)
    if make.long:
        yield inputs(2, 2, 3000, 2051)


def bad_indices(make: Maker, batch: int, queries: int) -> Iterator[Tensor]:
    good = make_indices(make, batch + 1, queries + 1, 2, 1)
    yield from (good[1:], good[:, 1:], good[1:, 1:, 0], good[1:, 1:].short(), good[1:, 1:].float())


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, indices = make(1, 2, 3, 4), make_indices(make, 1, 3, 2, 3)
    yield "query", (x[0], x, x, indices)
    yield "key", (x, x[..., 1:], x, indices)
    yield "value", (x, x, x.int(), indices)
    for wrong in bad_indices(make, 1, 3):
        yield "indices", (x, x, x, wrong)


def _workload(make: Maker) -> Args:
    def stock(query: Tensor, key: Tensor, value: Tensor, indices: Tensor, *options: Any) -> Tensor:
        mask = indices.new_zeros(*indices.shape[:2], key.shape[2] + 1, dtype=torch.bool)
        mask = mask.scatter(2, indices.long().clamp_min(-1) + 1, True)[:, None, :, 1:]
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    keys = 8 * TOKENS
    indices = make_indices(make, 1, 1, TOKENS, keys)
    return make.against(stock, make_heads(make, HEADS, 1), *make(2, 1, 2, keys, HEAD), indices)


def _flops(query: Tensor, key: Tensor, value: Tensor, indices: Tensor, *options: Any) -> int:
    """As if every slot held a key of its own."""
    return 2 * query.shape[1] * indices.numel() * (key.shape[3] + value.shape[3])


def _backward_flops(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, indices: Tensor, *_: Any
) -> int:
    """The scores again, and two products for each of the forward's."""
    return 2 * query.numel() * indices.shape[2] + 2 * _flops(query, key, value, indices)


_QKV = "b h _ _, b h _ _, b h _ _"
_RESULTS = "b h _ _, b h _, b h _"
_TENSORS = "Tensor query, Tensor key, Tensor value, Tensor indices"

# Returns the result, top and total, as `_attention_forward` does.
_sparse_forward = define_op(
    f"pypto::_sparse_attention_forward({_TENSORS}, float? scale) -> (Tensor, Tensor, Tensor)",
    reference=_forward_reference,
    npu=host_wrapper("attention.sparse_attention", "sparse_attention_forward"),
    fake=_forward_fake,
    axes=f"{_QKV}, b _ _ -> {_RESULTS}",
    flops=_flops,
)

_sparse_backward = define_op(
    f"pypto::_sparse_attention_backward(Tensor grad, {_TENSORS}, float? scale, Tensor? out=None, "
    "Tensor? top=None, Tensor? total=None) -> (Tensor, Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("attention.sparse_attention_backward", "sparse_attention_backward"),
    fake=_backward_fake,
    axes=f"b h _ _, {_QKV}, b _ _, {_RESULTS} -> {_QKV}",
    flops=_backward_flops,
)

define_op(
    f"pypto::sparse_attention({_TENSORS}, float? scale=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("attention.sparse_attention", "sparse_attention"),
    fake=_fake,
    training_op=_sparse_forward,
    save_results=(0, 1, 2),
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_QKV}, b _ _ -> b h _ _",
    autocast=("query", "key", "value"),
    flops=_flops,
    workload=_workload,
)
