"""`attention` and its gradients in plain PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.ops.shared.common import widen
from pypto_ops.ops.shared.offsets import (
    check_offset_values,
    offset_rows,
    offset_values,
    token_documents,
)

Tensors = tuple[Tensor, ...]
# A document: its batch index (None if all rows share it), its first token and its end.
Span = tuple[int | None, int, int]


class Scoring(NamedTuple):
    """The options that every document shares."""

    is_causal: bool
    scale: float | None
    window: int | None
    sinks: Tensor | None
    softcap: float | None


def scale_or_default(query: Tensor, scale: float | None) -> float:
    return torch.sym_max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def _grouped(tensor: Tensor, key: Tensor) -> Tensor:
    """[batch, heads, tokens, size], widened, with the heads that share a key as one matrix."""
    batch, heads, tokens, size = tensor.shape
    group = heads // torch.sym_max(key.shape[1], 1)
    return widen(tensor).reshape(batch, key.shape[1], group * tokens, size)


def _times(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies each query head's matrix by its key head's."""
    return (_grouped(left, right) @ widen(right)).reshape(*left.shape[:3], right.shape[3])


def _capped_scores(query: Tensor, key: Tensor, how: Scoring) -> Tensor:
    scores = _times(query, key.mT) * scale_or_default(query, how.scale)
    return scores if how.softcap is None else (scores / how.softcap).tanh() * how.softcap


def _logits(scores: Tensor, mask: Tensor | None, how: Scoring) -> Tensor:
    """The masked scores, and then each head's sink if there are sinks."""
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if how.is_causal or how.window is not None:
        queries, keys = scores.shape[2:]
        places = torch.arange(queries, device=scores.device)[:, None]
        ages = places + (0 if how.is_causal else keys - queries)
        ages = ages - torch.arange(keys, device=scores.device)
        is_seen = ages >= 0 if how.window is None else (ages >= 0) & (ages < how.window)
        scores = scores.where(is_seen, -math.inf)
    if how.sinks is None:
        return scores
    sinks = how.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1)


def _softmax(logits: Tensor) -> Tensor:
    sees_any = (logits != -math.inf).any(-1, keepdim=True)
    return logits.where(sees_any, 0).softmax(-1).where(sees_any, 0)


def _of_keys(weights: Tensor, how: Scoring) -> Tensor:
    return weights if how.sinks is None else weights[..., :-1]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, how: Scoring) -> Tensors:
    weights = _softmax(_logits(_capped_scores(query, key, how), mask, how))
    return (_times(_of_keys(weights, how), value).to(query.dtype),)


def _attend_for_backward(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, how: Scoring
) -> Tensors:
    logits = _logits(_capped_scores(query, key, how), mask, how)
    top = F.pad(logits, (0, 1), value=torch.finfo(logits.dtype).min).amax(-1)
    out = _times(_of_keys(_softmax(logits), how), value).to(query.dtype)
    return out, top, (logits - top[..., None]).exp().sum(-1)


def _through_softmax(grad: Tensor, value: Tensor, logits: Tensor, how: Scoring) -> Tensors:
    """The keys' weights, their logits' gradients, and each query's gradient of its sink."""
    everything = _softmax(logits)
    weights = _of_keys(everything, how)
    weighted = weights * _times(grad, value.mT)
    mean = weighted.sum(-1, keepdim=True)
    return weights, weighted - weights * mean, -everything[..., weights.shape[3] :] * mean


def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, how: Scoring
) -> Tensors:
    capped = _capped_scores(query, key, how)
    weights, scores, sinks = _through_softmax(grad, value, _logits(capped, mask, how), how)
    if how.softcap is not None:
        scores = scores * (1 - (capped / how.softcap) ** 2)
    factor = scale_or_default(query, how.scale)
    return (
        (_times(scores, key) * factor).to(query.dtype),
        (_grouped(scores, key).mT @ _grouped(query, key) * factor).to(key.dtype),
        (_grouped(weights, key).mT @ _grouped(grad, key)).to(value.dtype),
        sinks,
    )


def _bias_gradient(tensors: Sequence[Any], how: Scoring) -> Tensor:
    grad, query, key, value, mask = tensors
    logits = _logits(_capped_scores(query, key, how), mask, how)
    return _through_softmax(grad, value, logits, how)[1]


def _spans(rows: Tensor) -> list[list[Span]] | None:
    """Each row's non-empty documents. None if the offsets are traced, or mapped by vmap."""
    if (values := offset_values(rows)) is None or len(values) != rows.shape[0]:
        return None
    return [
        [(i if len(values) > 1 else None, a, b) for a, b in pairwise(row) if a < b]
        for i, row in enumerate(values)
    ]


def _is_packed(offsets: Tensor | None, query: Tensor) -> TypeGuard[Tensor]:
    """Whether there are documents to keep apart. Without any, this still checks the offsets."""
    if offsets is not None and not (query.shape[0] and query.shape[1] and query.shape[2]):
        check_offset_values(offsets, query.shape[2])
        return False
    return offsets is not None


def _restricted(mask: Tensor | None, is_seen: Tensor) -> Tensor:
    if mask is None:
        return is_seen
    return mask & is_seen if mask.dtype == torch.bool else mask.where(is_seen, -math.inf)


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


def _masked_documents(
    tensors: Sequence[Tensor], mask: Tensor | None, rows: Tensor
) -> Iterator[tuple[tuple[int, int], Tensor, tuple[Any, ...]]]:
    """As `_cut`, for offsets that `_spans` cannot list.

    For the n-th document of all rows together, it yields a range of tokens that covers it, which of
    those tokens are its own, and its part of the tensors and the mask. Other tokens are zeroed,
    because a masked NaN would still spread through a product.
    """
    values = offset_values(rows)
    for n in range(rows.shape[1] - 1):
        begin = min(row[n] for row in values) if values else 0
        end = max(row[n + 1] for row in values) if values else tensors[0].shape[2]
        places = torch.arange(begin, end, device=rows.device)
        is_own = ((rows[:, n, None] <= places) & (places < rows[:, n + 1, None]))[:, None, :, None]
        parts = [t[:, :, begin:end].where(is_own, 0) for t in tensors]
        own_mask = None if mask is None else _document_mask(mask, None, begin, end)
        yield (begin, end), is_own, (*parts, _restricted(own_mask, is_own & is_own.mT))


def _joined(parts: list[Tensors], axis: int) -> Tensors:
    return tuple(torch.cat(each, axis) for each in zip(*parts, strict=True))


def _by_document(
    function: Callable[..., Tensors], tensors: Sequence[Tensor], mask: Tensor | None,
    offsets: Tensor | None, how: Scoring,
) -> Tensors:  # fmt: skip
    """Calls `function` on each document. Its results have the tokens as their third axis."""
    if not _is_packed(offsets, tensors[0]):
        return function(*tensors, mask, how)
    tokens = tensors[0].shape[2]
    if (spans := _spans(offset_rows(offsets, tokens, offsets.device))) is not None:
        cut = _cut(tensors, mask, spans)
        return _joined([_joined([function(*d, how) for d in row], 2) for row in cut], 0)
    rows = offset_rows(offsets, tokens, tensors[0].device)
    totals: Tensors = ()
    for (begin, end), is_own, document in _masked_documents(tensors, mask, rows):
        results = []
        for result in function(*document, how):
            own = result.where(is_own if result.dim() == 4 else is_own[..., 0], 0)
            results.append(F.pad(own, (0, 0) * (own.dim() - 3) + (begin, tokens - end)))
        totals = tuple(map(torch.add, totals, results) if totals else results)
    return totals


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    offsets: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    how = Scoring(is_causal, scale, window, sinks, softcap)
    (out,) = _by_document(_attend, (query, key, value), mask, offsets, how)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def attend_in_one_pass(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, offsets: Tensor, how: Scoring
) -> Tensor:
    """The result for packed documents with no loop over them, for ONNX. Its gradients would carry
    a NaN from one document to the others."""
    tokens = query.shape[2]
    rows = offset_rows(offsets, tokens, query.device)
    documents = token_documents(rows, tokens)[:, None, :, None]
    same = documents == documents.mT
    scores = _capped_scores(query, key, how).where(same, -math.inf)
    weights = _of_keys(_softmax(_logits(scores, _restricted(mask, same), how)), how)
    # A weight of 0 does not hide an inf or a NaN, so those values are summed within each document.
    value, places = widen(value), documents.expand(value.shape)
    is_finite = value.isfinite()
    sums = value.new_zeros(*value.shape[:2], rows.shape[1], value.shape[3])
    others = sums.scatter_add(2, places, value.where(~is_finite, 0)).gather(2, places)
    others = others.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (_times(weights, value.where(is_finite, 0)) + others).to(query.dtype)


def forward_reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, offsets: Tensor | None, window: int | None, sinks: Tensor | None,
    softcap: float | None,
) -> Tensors:  # fmt: skip
    how = Scoring(is_causal, scale, window, sinks, softcap)
    return _by_document(_attend_for_backward, (query, key, value), mask, offsets, how)


def backward_reference(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, out: Tensor | None, top: Tensor | None, total: Tensor | None,
    offsets: Tensor | None, window: int | None, sinks: Tensor | None, softcap: float | None,
) -> Tensors:  # fmt: skip
    """Ignores the forward's results, which are detached and would spoil second derivatives."""
    how = Scoring(is_causal, scale, window, sinks, softcap)
    return _by_document(_gradients, (grad, query, key, value), mask, offsets, how)[:3]


def sinks_backward_reference(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, out: Tensor | None, top: Tensor | None, total: Tensor | None,
    offsets: Tensor | None, window: int | None, sinks: Tensor | None, softcap: float | None,
) -> Tensors:  # fmt: skip
    assert sinks is not None  # The fake has checked it.
    how = Scoring(is_causal, scale, window, sinks, softcap)
    *grads, by_query = _by_document(_gradients, (grad, query, key, value), mask, offsets, how)
    return *grads, by_query.sum((0, 2, 3)).to(sinks.dtype)


def mask_gradient(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, is_causal: bool,
    scale: float | None, offsets: Tensor | None, window: int | None, sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:  # fmt: skip
    tensors, how = (grad, query, key, value), Scoring(is_causal, scale, window, sinks, softcap)
    if not _is_packed(offsets, query):
        return _bias_gradient([*tensors, mask], how).sum_to_size(mask.shape).to(mask.dtype)
    tokens, total = query.shape[2], widen(grad.new_zeros(mask.shape))
    if (spans := _spans(offset_rows(offsets, tokens, offsets.device))) is not None:
        for row, documents in zip(spans, _cut(tensors, mask, spans), strict=True):
            for span, document in zip(row, documents, strict=True):
                part = _document_mask(total, *span)
                part += _bias_gradient(document, how).sum_to_size(part.shape)
        return total.to(mask.dtype)
    rows = offset_rows(offsets, tokens, query.device)
    for (begin, end), is_own, document in _masked_documents(tensors, mask, rows):
        own = _bias_gradient(document, how).where(is_own & is_own.mT, 0)
        total = total + F.pad(own, (begin, tokens - end) * 2).sum_to_size(mask.shape)
    return total.to(mask.dtype)
