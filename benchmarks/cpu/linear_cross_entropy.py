"""The loss of Qwen3-0.6B's head, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pypto_ops  # noqa: F401
from benchmarks.cpu.harness import OURS, Case, Run

TOKENS, HIDDEN, VOCAB = 2048, 1024, 151_936
STOCK, CHUNKED = "eager", "torch's chunked loss"


def stock(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As transformers computes it."""
    return F.cross_entropy(F.linear(x, weight).float(), target)


def chunked(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """At its fastest: two chunks, and no fp32 sums. By default it takes 16 tokens at a time."""
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=TOKENS // 2, chunking_method=None, acc_policy="compact"
    )
    return F.linear_cross_entropy(x, weight, target, options=options)


def setup(dtype: torch.dtype, trained: bool, peers: Sequence[str]) -> dict[str, Run]:
    x = torch.randn(TOKENS, HIDDEN, dtype=dtype, requires_grad=True)
    weight = torch.empty(VOCAB, HIDDEN, dtype=dtype).uniform_(-0.1, 0.1).requires_grad_(trained)
    target = torch.randint(VOCAB, [TOKENS])

    def step(loss: Callable[..., Tensor]) -> None:
        # The last step's gradients live until here, so the rise in memory is the peak beyond them.
        x.grad = weight.grad = None
        loss(x, weight, target).backward()

    ours = torch.ops.pypto.linear_cross_entropy
    losses: dict[str, Callable[..., Tensor]] = {OURS: ours, STOCK: stock, CHUNKED: chunked}
    return {name: partial(step, losses[name]) for name in (OURS, *peers)}


def cases() -> Iterator[Case]:
    # A round of fp32 takes most of a minute.
    for label, dtype, rounds in ("bf16", torch.bfloat16, 3), ("fp32", torch.float32, 1):
        for head, trained in ("trained", True), ("frozen", False):
            name = (
                f"`linear_cross_entropy` [{TOKENS}, {HIDDEN}], vocabulary {VOCAB:,}, {label} {head}"
            )
            runs = partial(setup, dtype, trained)
            both = partial(runs, [STOCK, CHUNKED])
            yield Case(f"{name} step", both, {f"{STOCK}|{CHUNKED}": 1}, rounds)
            least = 5 if trained and dtype == torch.bfloat16 else 10  # That one keeps its logits.
            yield Case(f"{name} memory", partial(runs, [STOCK]), {STOCK: least}, memory=True)
