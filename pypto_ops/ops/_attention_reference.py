"""`attention` and its gradients in plain PyTorch."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from pypto_ops.ops._common import widen
from pypto_ops.ops._offsets import offset_rows, token_documents

Tensors = tuple[Tensor, ...]
# A document's entry of the batch, or None if all entries share it, its first token and its end.
Span = tuple[int | None, int, int]


def scale_or_default(query: Tensor, scale: float | None) -> float:
    return torch.sym_max(query.shape[3], 1) ** -0.5 if scale is None else scale


def _grouped(tensor: Tensor, key: Tensor) -> Tensor:
    """[batch, heads, tokens, size], widened, with the heads that share a key as one matrix."""
    batch, heads, tokens, size = tensor.shape
    group = heads // torch.sym_max(key.shape[1], 1)
    return widen(tensor).reshape(batch, key.shape[1], group * tokens, size)


def _times(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies each query head's matrix by its key head's."""
    return (_grouped(left, right) @ widen(right)).reshape(*left.shape[:3], right.shape[3])


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = _times(query, key.mT) * scale_or_default(query, scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        past = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
        scores = scores.where(past, -math.inf)
    return scores


def _softmax(scores: Tensor) -> Tensor:
    sees_any = (scores != -math.inf).any(-1, keepdim=True)
    return scores.where(sees_any, 0).softmax(-1).where(sees_any, 0)


def _attend(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensors:
    return (_times(_softmax(_scores(query, key, *options)), value).to(query.dtype),)


def _attend_for_backward(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensors:
    scores = _scores(query, key, *options)
    top = torch.nn.functional.pad(scores, (0, 1), value=torch.finfo(scores.dtype).min).amax(-1)
    out = _times(_softmax(scores), value).to(query.dtype)
    return out, top, (scores - top[..., None]).exp().sum(-1)


def _weights_and_score_grads(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> Tensors:
    weights = _softmax(_scores(query, key, *options))
    weighted = weights * _times(grad, value.mT)
    return weights, weighted - weights * weighted.sum(-1, keepdim=True)


def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensors:
    weights, scores = _weights_and_score_grads(grad, query, key, value, *options)
    factor = scale_or_default(query, options[-1])
    return (
        (_times(scores, key) * factor).to(query.dtype),
        (_grouped(scores, key).mT @ _grouped(query, key) * factor).to(key.dtype),
        (_grouped(weights, key).mT @ _grouped(grad, key)).to(value.dtype),
    )


def _spans(offsets: Tensor | None, query: Tensor) -> list[list[Span]] | None:
    """Each row's documents. None if the offsets are traced or mapped, or nothing is to be cut."""
    if offsets is None:
        return None
    rows = offset_rows(offsets, query.shape[2], offsets.device)
    with torch._C._DisableFuncTorch():
        while _functorch.is_functorch_wrapped_tensor(rows):
            if _functorch.is_batchedtensor(rows):
                return None
            rows = _functorch.get_unwrapped(rows)
        if type(rows) is not Tensor or rows.is_meta or not query.shape[0] or not query.shape[2]:
            return None
        return [
            [(i if len(rows) > 1 else None, a, b) for a, b in pairwise(row) if a < b]
            for i, row in enumerate(rows.tolist())
        ]


def _with_documents(mask: Tensor | None, offsets: Tensor | None, query: Tensor) -> Tensor | None:
    """A square mask that parts the documents, for offsets that cannot be read."""
    if offsets is None:
        return mask
    documents = token_documents(offset_rows(offsets, query.shape[2], query.device), query.shape[2])
    same = documents[:, None, :, None] == documents[:, None, None, :]
    if mask is None:
        return same
    return mask & same if mask.dtype == torch.bool else mask.where(same, -math.inf)


def _document_mask(mask: Tensor, entry: int | None, begin: int, end: int) -> Tensor:
    """A document's view of a mask."""
    mask = mask[(None,) * (4 - mask.dim())]
    if entry is not None and mask.shape[0] > 1:
        mask = mask.narrow(0, entry, 1)
    for axis in 2, 3:
        mask = mask.narrow(axis, begin, end - begin) if mask.shape[axis] > 1 else mask
    return mask


def _cut(
    tensors: Sequence[Tensor], mask: Tensor | None, rows: list[list[Span]]
) -> list[list[tuple[Any, ...]]]:
    """For each row of offsets, each document's part of the tensors and then of the mask."""
    entries = [t.split(1) if len(rows) > 1 else [t] for t in tensors]
    cut = []
    for i, spans in enumerate(rows):
        parts = [each[i].split([end - begin for _, begin, end in spans], 2) for each in entries]
        masks = [None if mask is None else _document_mask(mask, *span) for span in spans]
        cut.append(list(zip(*parts, masks, strict=True)))
    return cut


def _joined(parts: list[Tensors], axis: int) -> Tensors:
    return tuple(torch.cat(each, axis) for each in zip(*parts, strict=True))


def _by_document(function: Callable[..., Tensors], *args: Any) -> Tensors:
    """Calls `function` on each document. The arguments are tensors, and then the op's options."""
    *tensors, mask, is_causal, scale, offsets = args
    rows = _spans(offsets, tensors[0])
    if rows is None:
        return function(*tensors, _with_documents(mask, offsets, tensors[0]), is_causal, scale)
    cut = _cut(tensors, mask, rows)
    return _joined([_joined([function(*d, is_causal, scale) for d in row], 2) for row in cut], 0)


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    offsets: Tensor | None = None,
) -> Tensor:
    (out,) = _by_document(_attend, query, key, value, mask, is_causal, scale, offsets)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def forward_reference(*args: Any) -> Tensors:
    return _by_document(_attend_for_backward, *args)


def backward_reference(*args: Any) -> Tensors:
    """Ignores the forward's results, which are detached and would spoil second derivatives."""
    *inputs, _out, _top, _total, offsets = args
    return _by_document(_gradients, *inputs, offsets)


def mask_gradient(*args: Any) -> Tensor:
    *tensors, mask, is_causal, scale, offsets = args
    rows = _spans(offsets, tensors[0])
    if rows is None:
        seen = _with_documents(mask, offsets, tensors[0])
        _, scores = _weights_and_score_grads(*tensors, seen, is_causal, scale)
        return scores.sum_to_size(mask.shape).to(mask.dtype)
    total = widen(tensors[0].new_zeros(mask.shape))
    for spans, documents in zip(rows, _cut(tensors, mask, rows), strict=True):
        for span, document in zip(spans, documents, strict=True):
            _, scores = _weights_and_score_grads(*document, is_causal, scale)
            part = _document_mask(total, *span)
            part += scores.sum_to_size(part.shape)
    return total.to(mask.dtype)
