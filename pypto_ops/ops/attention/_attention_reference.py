"""`attention` and its gradients in plain PyTorch."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

from pypto_ops.ops.shared.common import widen
from pypto_ops.ops.shared.offsets import offset_rows, token_documents

Tensors = tuple[Tensor, ...]
# A document's entry of the batch, or None if all entries share it, its first token and its end.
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
    top = torch.nn.functional.pad(logits, (0, 1), value=torch.finfo(logits.dtype).min).amax(-1)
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


def _taken_apart(args: Sequence[Any]) -> tuple[list[Tensor], Any, Tensor | None, Scoring]:
    """Some tensors and then the op's options, as the tensors, mask, offsets and scoring."""
    *tensors, mask, is_causal, scale, offsets, window, sinks, softcap = args
    return tensors, mask, offsets, Scoring(is_causal, scale, window, sinks, softcap)


def _by_document(function: Callable[..., Tensors], *args: Any) -> Tensors:
    """Calls `function` on each document."""
    tensors, mask, offsets, how = _taken_apart(args)
    rows = _spans(offsets, tensors[0])
    if rows is None:
        return function(*tensors, _with_documents(mask, offsets, tensors[0]), how)
    cut = _cut(tensors, mask, rows)
    return _joined([_joined([function(*d, how) for d in row], 2) for row in cut], 0)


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
    options = mask, is_causal, scale, offsets, window, sinks, softcap
    (out,) = _by_document(_attend, query, key, value, *options)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def forward_reference(*args: Any) -> Tensors:
    return _by_document(_attend_for_backward, *args)


def _all_gradients(*args: Any) -> Tensors:
    """Ignores the forward's results, which are detached and would spoil second derivatives."""
    *inputs, _out, _top, _total, offsets, window, sinks, softcap = args
    return _by_document(_gradients, *inputs, offsets, window, sinks, softcap)


def backward_reference(*args: Any) -> Tensors:
    return _all_gradients(*args)[:3]


def sinks_backward_reference(*args: Any) -> Tensors:
    *grads, by_query = _all_gradients(*args)
    return *grads, by_query.sum((0, 2, 3)).to(args[-2].dtype)


def mask_gradient(*args: Any) -> Tensor:
    tensors, mask, offsets, how = _taken_apart(args)
    rows = _spans(offsets, tensors[0])
    if rows is None:
        seen = _with_documents(mask, offsets, tensors[0])
        return _bias_gradient([*tensors, seen], how).sum_to_size(mask.shape).to(mask.dtype)
    total = widen(tensors[0].new_zeros(mask.shape))
    for spans, documents in zip(rows, _cut(tensors, mask, rows), strict=True):
        for span, document in zip(spans, documents, strict=True):
            part = _document_mask(total, *span)
            part += _bias_gradient(document, how).sum_to_size(part.shape)
    return total.to(mask.dtype)
