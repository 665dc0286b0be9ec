"""Temperature, top-k and top-p, as transformers applies them before it samples a token."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import check, check_float, widen


def reference(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_keep: int
) -> Tensor:
    scores = widen(logits) / temperature
    width = scores.shape[-1]
    if 0 < top_k < width and min_keep < width:
        least = scores.topk(max(top_k, min_keep)).values[..., -1:]
        scores = scores.masked_fill(scores < least, -math.inf)
    if top_p < 1:
        rising, order = scores.sort()
        unlikely = rising.softmax(-1).cumsum(-1) <= 1 - top_p
        unlikely &= torch.arange(width, device=scores.device) < width - min_keep
        scores = scores.masked_fill(unlikely.scatter(-1, order, unlikely), -math.inf)
    return scores.to(logits.dtype)


def _fake(logits: Tensor, temperature: float, top_k: int, top_p: float, min_keep: int) -> Tensor:
    check_float(logits, "logits")
    check(logits.dim() >= 1, lambda: "logits must have at least one axis")
    check(
        0 < temperature < math.inf,
        lambda: f"temperature must be positive and finite, got {temperature}",
    )
    check(top_k >= 0, lambda: f"top_k must not be negative, got {top_k}")
    check(0 <= top_p <= 1, lambda: f"top_p must be between 0 and 1, got {top_p}")
    check(min_keep >= 1, lambda: f"min_keep must be at least 1, got {min_keep}")
    return logits.new_empty(logits.shape)


def _backward(needs: Sequence[bool], grad: Tensor, temperature: float, scores: Tensor) -> Tensor:
    return grad.masked_fill(scores == -math.inf, 0) / temperature


def _samples(make: Maker) -> Iterator[Args]:
    def distinct(*shape: int) -> Tensor:
        """The best 256 differ even in bf16, since devices break a tie at the cut differently."""
        return (make(*shape, dtype=torch.float64).argsort() / -8).to(make.dtype)

    yield distinct(make.size(3, 5), 300), 0.7, 20, 0.9
    yield distinct(2, 1, 16500), 1.0, 20, 0.1, 3
    yield make(3, 320), 2.0, 20
    yield make.falls_back(4 * make(2, make.size(600, 6000)), 0.8, 0, 0.9)
    yield make(0, 300), 0.7, 20, 0.9


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "logits", (make(),)
    yield "logits", (make(4, dtype=torch.int32),)
    yield "temperature", (make(4), 0.0)
    yield "temperature", (make(4), math.nan)
    yield "top_k", (make(4), 1.0, -1)
    yield "top_p", (make(4), 1.0, 0, 1.5)
    yield "min_keep", (make(4), 1.0, 0, 1.0, 0)


define_op(
    "pypto::filter_logits(Tensor logits, float temperature=1., int top_k=0, float top_p=1., "
    "int min_keep=1) -> Tensor",
    reference=reference,
    npu=host_wrapper("decoding.filter_logits", "filter_logits"),
    fake=_fake,
    save=lambda logits, temperature, *_: (temperature,),
    save_results=[0],
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    exact=True,
    axes="... _ -> ... _",
    workload=lambda make: (3 * make(1, 151_936, dtype=torch.float32), 0.7, 20, 0.95),
)
