"""Scaled dot-product attention with grouped queries."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops._common import (
    check,
    check_broadcasts_to,
    check_dtype,
    check_float,
    check_grad,
    check_shape,
    widen,
)
from pypto_ops.ops._workloads import HEAD, HEADS, TOKENS, make_heads

LARGEST_HEAD = 8192


def scale_or_default(query: Tensor, scale: float | None) -> float:
    return torch.sym_max(query.shape[3], 1) ** -0.5 if scale is None else scale


def _packed(tensor: Tensor, key: Tensor) -> Tensor:
    """[batch, heads, tokens, size], widened, with the heads that share a key as one matrix."""
    batch, heads, tokens, size = tensor.shape
    group = heads // torch.sym_max(key.shape[1], 1)
    return widen(tensor).reshape(batch, key.shape[1], group * tokens, size)


def _times(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies each query head's matrix by its key head's."""
    return (_packed(left, right) @ widen(right)).reshape(*left.shape[:3], right.shape[3])


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = _times(query, key.mT) * scale_or_default(query, scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        past = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
        scores = scores.where(past, -math.inf)
    sees_any = (scores != -math.inf).any(-1, keepdim=True)
    return scores.where(sees_any, 0).softmax(-1).where(sees_any, 0)


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    out = _times(_weights(query, key, mask, is_causal, scale), value).to(query.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def _gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """The gradients of query, key, value and the scores."""
    weights = _weights(query, key, mask, is_causal, scale)
    weighted = weights * _times(grad, value.mT)
    scores = weighted - weights * weighted.sum(-1, keepdim=True)
    factor = scale_or_default(query, scale)
    return (
        (_times(scores, key) * factor).to(query.dtype),
        (_packed(scores, key).mT @ _packed(query, key) * factor).to(key.dtype),
        (_packed(weights, key).mT @ _packed(grad, key)).to(value.dtype),
        scores,
    )


def _backward(needs: Sequence[bool], grad: Tensor, *args: Any) -> Args:
    if not needs[3]:
        return _attention_backward(grad, *args)
    *grads, scores = _gradients(grad, *args)
    mask = args[3]
    return *grads, scores.sum_to_size(mask.shape).to(mask.dtype)


def _empty_by_token(like: Tensor, shape: Sequence[int]) -> Tensor:
    batch, heads, tokens, size = shape
    return like.new_empty(batch, tokens, heads, size).transpose(1, 2)


def check_heads(tensor: Tensor, name: str) -> None:
    check(
        tensor.dim() == 4,
        lambda: f"{name} must have shape [batch, heads, tokens, size], got {list(tensor.shape)}",
    )
    check(
        tensor.shape[3] <= LARGEST_HEAD,
        lambda: f"{name} has heads of size {tensor.shape[3]}; the limit is {LARGEST_HEAD}",
    )


def _fake(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    check_float(query, "query")
    for tensor, name in (query, "query"), (key, "key"), (value, "value"):
        check_dtype(tensor, name, query.dtype)
        check_heads(tensor, name)
    batch, heads, tokens, size = query.shape
    _, key_heads, keys, _ = key.shape
    check_shape(key, "key", (batch, key_heads, keys, size))
    check_shape(value, "value", (batch, key_heads, keys, value.shape[3]))
    check(
        heads % key_heads == 0 if key_heads > 0 else heads == 0,
        lambda: f"key has {key_heads} heads, which does not divide the {heads} of query",
    )
    if mask is not None:
        check(
            mask.dtype in (torch.bool, torch.float32, query.dtype),
            lambda: f"mask must be bool, float32 or of query's dtype, got {mask.dtype}",
        )
        check_broadcasts_to(mask, "mask", (batch, heads, tokens, keys))
    return _empty_by_token(query, (batch, heads, tokens, value.shape[3]))


def _backward_fake(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    out = _fake(*args)
    check_grad(grad, "grad", out)
    return tuple(_empty_by_token(grad, tensor.shape) for tensor in args[:3])


def _samples(make: Maker) -> Iterator[Args]:
    def inputs(batch: int, queries: int, keys: int, size: int = 16, value_size: int = 16) -> Args:
        return (
            make(batch, 4, queries, size),
            make(batch, 2, keys, size),
            make(batch, 2, keys, value_size),
        )

    queries, keys = make.size(3, 40), make.size(5, 150)
    yield *inputs(1, queries, keys), None, True
    yield *inputs(2, 1, keys), make(2, 1, 1, keys, dtype=torch.bool)
    yield *inputs(1, queries, 3, 5, 7), make(4, queries, 3), False, 0.3
    yield *inputs(1, 3, 4), make(3, 4, dtype=torch.bool), True
    yield make.falls_back(*inputs(1, 2, 0))
    yield inputs(1, 0, 2)
    if make.long:
        yield *inputs(1, 1030, 1030), None, True
        yield *inputs(2, 1, 2100), make(2, 1, 1, 2100, dtype=torch.bool)
        yield *inputs(2, 260, 1030, 5, 7), make(2, 4, 260, 1030), False, 0.3
        yield *inputs(2, 1, 1030), make(2, 4, 1, 1030)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, integers = make(1, 2, 3, 4), make(1, 2, 3, 4, dtype=torch.int32)
    wide = make(1, 1, 1, 1).expand(1, 2, 3, LARGEST_HEAD + 1)
    yield "query", (integers, integers, integers)
    yield "query", (make(2, 3, 4), x, x)
    yield "query", (wide, wide, x)
    yield "key", (x, integers, x)
    yield "key", (x, make(1, 2, 3, 5), x)
    yield "key", (x, make(2, 2, 3, 4), make(2, 2, 3, 4))
    yield "key", (make(1, 3, 3, 4), x, x)
    yield "key", (x, make(1, 0, 3, 4), make(1, 0, 3, 4))
    yield "value", (x, x, make(1, 2, 2, 4))
    yield "value", (x, x, make(1, 1, 3, 4))
    yield "mask", (x, x, x, make(3, 3, dtype=torch.uint8))
    yield "mask", (x, x, x, make(3, 2, dtype=torch.bool))


def _workload(make: Maker) -> Args:
    def stock(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    return make.against(stock, make_heads(make, HEADS, 1), *make(2, 1, HEADS // 2, TOKENS, HEAD))


def _flops(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    """As torch counts SDPA's: masked scores too."""
    return 2 * math.prod(query.shape[:3]) * key.shape[2] * (key.shape[3] + value.shape[3])


def _backward_flops(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    """The scores again, and two products for each of the forward's."""
    return 2 * query.numel() * key.shape[2] + 2 * _flops(query, key, value)


_QKV = "b h _ _, b h _ _, b h _ _"


_attention_backward = define_op(
    "pypto::_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, "
    "bool is_causal, float? scale) -> (Tensor, Tensor, Tensor)",
    reference=lambda *args: _gradients(*args)[:3],
    fake=_backward_fake,
    axes=f"b h _ _, {_QKV}, ~b h _ _ -> {_QKV}",
    flops=_backward_flops,
)

define_op(
    "pypto::attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, "
    "bool is_causal=False, float? scale=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("attention", "attention"),
    fake=_fake,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_QKV}, ~b h _ _ -> b h _ _",
    autocast=("query", "key", "value", "mask"),
    flops=_flops,
    workload=_workload,
)
