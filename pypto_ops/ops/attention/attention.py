"""Scaled dot-product attention with grouped queries."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args, Function
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.attention._attention_reference import (
    backward_reference,
    forward_reference,
    mask_gradient,
    reference,
    sinks_backward_reference,
)
from pypto_ops.ops.shared.common import (
    check,
    check_broadcasts_to,
    check_dtype,
    check_factor,
    check_float,
    check_grad,
    check_shape,
)
from pypto_ops.ops.shared.offsets import bad_offsets, check_offsets, sample_offsets
from pypto_ops.ops.shared.workloads import HEAD, HEADS, TOKENS, make_heads

LARGEST_HEAD = 8192


def _backward(needs: Sequence[bool], grad: Tensor, *saved: Any) -> Args:
    *args, offsets, window, sinks, softcap, out, top, total = saved
    rest, trains_sinks = (offsets, window, sinks, softcap), needs[-2]
    backward = _attention_sinks_backward if trains_sinks else _attention_backward
    grads = backward(grad, *args, out, top, total, *rest)
    # Traced offsets have no values, so only inside an op can the work be cut into documents.
    of_mask: Function = mask_gradient if offsets is None else _attention_mask_backward
    mask_grad = of_mask(grad, *args, *rest) if needs[3] else None
    return *grads[:3], mask_grad, None, None, None, None, *grads[3:]


def empty_by_token(like: Tensor, shape: Sequence[int]) -> Tensor:
    batch, heads, tokens, size = shape
    return like.new_empty(batch, tokens, heads, size).transpose(1, 2)


def check_axes(tensor: Tensor, name: str, axes: str) -> None:
    check(
        tensor.dim() == len(axes.split(",")),
        lambda: f"{name} must have shape [{axes}], got {list(tensor.shape)}",
    )


def check_head_size(tensor: Tensor, name: str) -> None:
    check(
        tensor.shape[3] <= LARGEST_HEAD,
        lambda: f"{name} has heads of size {tensor.shape[3]}; the limit is {LARGEST_HEAD}",
    )


def check_scoring(
    heads: int, window: int | None, sinks: Tensor | None, softcap: float | None
) -> None:
    if window is not None:
        check(window >= 1, lambda: f"window must be 1 or more, got {window}")
    if sinks is not None:
        check_float(sinks, "sinks")
        check_shape(sinks, "sinks", (heads,))
    if softcap is not None:
        check_factor(softcap, "softcap")


def fake(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    offsets: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    check_float(query, "query")
    for tensor, name in (query, "query"), (key, "key"), (value, "value"):
        check_dtype(tensor, name, query.dtype)
        check_axes(tensor, name, "batch, heads, tokens, size")
        check_head_size(tensor, name)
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
    if offsets is not None:
        check_offsets(offsets, batch)
        check(
            keys == tokens, lambda: f"offsets need as many keys as queries, got {keys} and {tokens}"
        )
    check_scoring(heads, window, sinks, softcap)
    return empty_by_token(query, (batch, heads, tokens, value.shape[3]))


def with_statistics(out: Tensor) -> tuple[Tensor, ...]:
    """A fake result, with its `top` and `total`."""
    wide = torch.promote_types(out.dtype, torch.float32)
    return out, *(out.new_empty(out.shape[:3], dtype=wide) for _ in range(2))


def _forward_fake(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, offsets: Tensor | None, window: int | None, sinks: Tensor | None,
    softcap: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    out = fake(query, key, value, mask, is_causal, scale, offsets, window, sinks, softcap)
    return with_statistics(out)


def check_kept(result: Tensor, grad: Tensor, *kept: Tensor | None) -> None:
    """Checks a backward op's `grad`, `out`, `top` and `total` against the forward's fake result."""
    check_grad(grad, "grad", result)
    check(
        len({each is None for each in kept}) == 1,
        lambda: "out, top and total must be given together",
    )
    results = with_statistics(result)
    for given, name, like in zip(kept, ("out", "top", "total"), results, strict=True):
        if given is not None:
            check_grad(given, name, like)


def _backward_fake(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, out: Tensor | None, top: Tensor | None, total: Tensor | None,
    offsets: Tensor | None, window: int | None, sinks: Tensor | None, softcap: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    result = fake(query, key, value, mask, is_causal, scale, offsets, window, sinks, softcap)
    check_kept(result, grad, out, top, total)
    return tuple(empty_by_token(grad, tensor.shape) for tensor in (query, key, value))


def _sinks_backward_fake(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, out: Tensor | None, top: Tensor | None, total: Tensor | None,
    offsets: Tensor | None, window: int | None, sinks: Tensor | None, softcap: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    if sinks is None:
        raise RuntimeError("sinks must be given")
    grads = _backward_fake(
        grad, query, key, value, mask, is_causal, scale, out, top, total, offsets, window, sinks,
        softcap,
    )  # fmt: skip
    return *grads, sinks.new_empty(sinks.shape)


def _mask_backward_fake(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, is_causal: bool,
    scale: float | None, offsets: Tensor, window: int | None, sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:  # fmt: skip
    result = fake(query, key, value, mask, is_causal, scale, offsets, window, sinks, softcap)
    check_grad(grad, "grad", result)
    check_float(mask, "mask")
    return mask.new_empty(mask.shape)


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
    yield *inputs(2, 9, 9, 5, 7), make(4, 9, 9), False, 0.3, sample_offsets(make, 9, 2)
    yield *inputs(2, keys, keys), None, True, None, sample_offsets(make, keys)
    yield *inputs(1, queries, 3, 5, 7), make(4, queries, 3), False, 0.3
    yield *inputs(1, 3, 4), make(3, 4, dtype=torch.bool), True
    sinks = make(4, dtype=torch.float32)
    yield *inputs(1, queries, keys), None, False, None, None, 20, sinks, 1.5
    yield *inputs(2, 1, keys), None, False, None, None, 4, make(4), 1.5
    packed = None, True, None, sample_offsets(make, keys)
    yield *inputs(2, keys, keys), *packed, 7, sinks, 1.5
    yield make.falls_back(*inputs(1, 2, 0))
    yield inputs(1, 0, 2)
    if make.long:
        yield *inputs(1, 1030, 1030), None, True
        yield *inputs(2, 1, 2100), make(2, 1, 1, 2100, dtype=torch.bool)
        yield *inputs(2, 260, 1030, 5, 7), make(2, 4, 260, 1030), False, 0.3
        yield *inputs(2, 1, 1030), make(2, 4, 1, 1030)
        offsets = torch.tensor([0, 3, 3, 4, 534, 600])
        yield *inputs(1, 600, 600), make(600, 600, dtype=torch.bool), True, None, offsets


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
    for wrong in bad_offsets(1, 3):
        yield "offsets", (x, x, x, None, False, None, wrong)
    yield "offsets", (x, *make(2, 1, 2, 4, 4), None, False, None, torch.tensor([0, 3]))
    for name, wrong_scoring in bad_scoring(make, 2):
        yield name, (x, x, x, None, False, None, None, *wrong_scoring)


def bad_scoring(make: Maker, heads: int) -> Iterator[tuple[str, Args]]:
    """Wrong values for `window`, `sinks` and `softcap`."""
    yield "window", (0,)
    for sinks in make(heads + 1), make(1, heads), make(heads, dtype=torch.int32):
        yield "sinks", (None, sinks)
    for softcap in 0.0, -1.0, math.inf, math.nan:
        yield "softcap", (None, None, softcap)


def _workload(make: Maker) -> Args:
    def stock(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    return make.against(stock, make_heads(make, HEADS, 1), *make(2, 1, HEADS // 2, TOKENS, HEAD))


def _flops(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    """As torch counts SDPA's: masked scores too, and those between documents."""
    return 2 * math.prod(query.shape[:3]) * key.shape[2] * (key.shape[3] + value.shape[3])


def _backward_flops(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    """The scores again, and two products for each of the forward's."""
    return 2 * query.numel() * key.shape[2] + 2 * _flops(query, key, value)


def _mask_flops(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    return _flops(query, key, value)


_QKV = "b h _ _, b h _ _, b h _ _"
_RESULTS = "b h _ _, b h _, b h _"
_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale"
_KEPT = "Tensor? out=None, Tensor? top=None, Tensor? total=None"
SCORING = "int? window=None, Tensor? sinks=None, float? softcap=None"

# Returns the result, each row's maximum score (top) and its softmax denominator (total): a row's
# weights are exp(score - top) / total. They are not combined into a log-sum-exp, because next to a
# huge bias log(total) would be rounded away.
_attention_forward = define_op(
    f"pypto::_attention_forward({_ARGUMENTS}, Tensor? offsets, {SCORING})"
    " -> (Tensor, Tensor, Tensor)",
    reference=forward_reference,
    npu=host_wrapper("attention.attention", "attention_forward"),
    fake=_forward_fake,
    axes=f"{_QKV}, ~b h _ _, ~b _, h -> {_RESULTS}",
    read_on_host=("offsets",),
    flops=_flops,
)

_BACKWARD = f"Tensor grad, {_ARGUMENTS}, {_KEPT}, Tensor? offsets=None, {SCORING}"
_BACKWARD_AXES = f"b h _ _, {_QKV}, ~b h _ _, {_RESULTS}, ~b _, h -> {_QKV}"

_attention_backward = define_op(
    f"pypto::_attention_backward({_BACKWARD}) -> (Tensor, Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("attention.attention_backward", "attention_backward"),
    fake=_backward_fake,
    axes=_BACKWARD_AXES,
    read_on_host=("offsets",),
    flops=_backward_flops,
)

# The same, and the gradient of the sinks.
_attention_sinks_backward = define_op(
    f"pypto::_attention_sinks_backward({_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=sinks_backward_reference,
    npu=host_wrapper("attention.attention_backward", "attention_sinks_backward"),
    fake=_sinks_backward_fake,
    axes=f"{_BACKWARD_AXES}, h",
    read_on_host=("offsets",),
    flops=_backward_flops,
)

_attention_mask_backward = define_op(
    "pypto::_attention_mask_backward(Tensor grad, Tensor query, Tensor key, Tensor value, "
    f"Tensor mask, bool is_causal, float? scale, Tensor offsets, {SCORING}) -> Tensor",
    reference=mask_gradient,
    fake=_mask_backward_fake,
    axes="*, *, *, *, *, *, * -> *",
    read_on_host=("offsets",),
    flops=_mask_flops,
)

define_op(
    "pypto::attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, "
    f"bool is_causal=False, float? scale=None, Tensor? offsets=None, {SCORING}) -> Tensor",
    reference=reference,
    npu=host_wrapper("attention.attention", "attention"),
    fake=fake,
    training_op=_attention_forward,
    save_results=(0, 1, 2),
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_QKV}, ~b h _ _, ~b _, h -> b h _ _",
    read_on_host=("offsets",),
    autocast=("query", "key", "value", "mask"),
    flops=_flops,
    workload=_workload,
)
