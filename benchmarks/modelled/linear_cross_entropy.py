"""The loss of a head as wide as Qwen3-0.6B's. Cycles grow in proportion to the vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.modelled.harness import Case, OpByOp, tensor

BF16 = torch.bfloat16


def stock(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def case(tokens: int, hidden: int, vocab: int, trained: bool, tested: bool = False) -> Case:
    def arguments() -> tuple[torch.Tensor, ...]:
        x, weight = (tensor(rows, hidden, dtype=BF16) for rows in (tokens, vocab))
        return x, weight, tensor(tokens, dtype=torch.int64).zero_()

    def step(loss: Any, x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> None:
        loss(x.requires_grad_(), weight.requires_grad_(trained), target).backward()

    return Case(
        f"linear_cross_entropy step bf16 [{tokens}, {hidden}], vocabulary {vocab:,}, "
        f"{'trained' if trained else 'frozen'} weight",
        lambda *args: step(torch.ops.pypto.linear_cross_entropy, *args),
        arguments,
        against=[] if tested else [OpByOp(lambda *args: step(stock, *args), at_most=None)],
        tested=tested,
    )


CASES = [
    case(64, 48, 256, trained=True, tested=True),
    case(1024, 1024, 16_384, trained=False),
    case(1024, 1024, 16_384, trained=True),
]
