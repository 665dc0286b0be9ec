"""Reproduces eager attention for "blind" queries, those whose keys are all masked.

Under an additive mask, such a query gives equal weight to all keys, including future ones. This
affects the loss, because the last padding token before a text predicts its first token. Stock code
also propagates gradients through that query's scores. Those cost a pass over every key, so they are
computed only for the queries whose output gradient is not zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

ops = torch.ops.pypto
# In fp32, adding this to any score gives the same number.
LEAST = torch.finfo(torch.float32).min


def _bias(query: Tensor) -> Tensor:
    return query.new_full((query.shape[0], 1, query.shape[2], 1), LEAST, dtype=torch.float32)


def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the gradients of the queries and the keys, if every query is blind."""
    heads, kept = (query, key, value), (None, None, None)
    found = ops._attention_backward(
        grad, *heads, _bias(query), False, scale, *kept, softcap=softcap
    )
    return found[0], found[1]


@torch.library.custom_op("pypto_patching::blind_gradients", mutates_args=())
def _needed_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A custom op, because its shapes depend on values, which a compiled graph cannot hold."""
    rows = grad.any(3).any((0, 1)).nonzero()[:, 0]
    if not len(rows):
        return _zeros(grad, query, key)
    some, of_keys = _gradients(grad[:, :, rows], query[:, :, rows], key, value, scale, softcap)
    return query.new_zeros(query.shape).index_copy_(2, rows, some), of_keys.contiguous()


@_needed_gradients.register_fake
def _zeros(grad: Tensor, query: Tensor, key: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return query.new_zeros(query.shape), key.new_zeros(key.shape)


class _Scores(torch.autograd.Function):
    """The contribution of a blind query's scores to its result: zero, but with gradients."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, *settings: float | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = settings
        return query.new_zeros(*query.shape[:3], value.shape[3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A second derivative needs the rows whose gradient is zero too.
        gradients = _gradients if torch.is_grad_enabled() else _needed_gradients
        return *gradients(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


def filled(
    out: Tensor, blind: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None,
    softcap: float | None,
) -> Tensor:  # fmt: skip
    """Return attention's result `out`, with stock's values for the queries that are `blind`."""
    if forward_ad._current_level >= 0:
        even = ops.attention(query, key, value, _bias(query), scale=scale, softcap=softcap)
    else:
        even = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // key.shape[1], 1)
        if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad):
            even = even + _Scores.apply(query, key, value, scale, softcap)
    return torch.where(blind[:, None, :, None], even, out)
