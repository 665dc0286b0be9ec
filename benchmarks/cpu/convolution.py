"""The convolution before Qwen3.5-0.8B's delta rule, against transformers' code."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from benchmarks.cpu.delta import PEER, contenders, randn
from benchmarks.cpu.harness import Case, Run

CHANNELS, TAPS = 6144, 4
SHIFTS = "shifted products under Inductor"


def shifted_products(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The same convolution without ATen's, which is slow in bf16. Inductor makes it one loop."""
    padded, tokens = F.pad(x.mT, (0, 0, TAPS - 1, 0)), x.shape[-1]
    terms = [padded[:, tap : tap + tokens] * weight[:, tap] for tap in range(TAPS)]
    return F.silu(sum(terms[1:], terms[0])).mT


def shifted_update(x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    state.copy_(torch.cat([state[..., 1:], x], -1))
    return F.silu((state * weight).sum(-1, keepdim=True))


def convolution(tokens: int, backward: bool = False) -> dict[str, Run]:
    args = randn(1, tokens, CHANNELS).mT, randn(CHANNELS, TAPS)
    ours, theirs = torch.ops.pypto.causal_conv1d, partial(stock.causal_conv1d_fn, activation="silu")
    shifts = contenders(ours, shifted_products, args, backward, compiled=True)["Inductor"]
    return contenders(ours, theirs, args, backward, compiled=True) | {SHIFTS: shifts}


def packed(documents: int, tokens: int) -> dict[str, Run]:
    """With backward. Stock cannot pack, so the peers get the documents as a batch."""
    offsets = torch.arange(documents + 1) * tokens

    def ours(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        row = x.mT.flatten(0, 1).T[None]
        return torch.ops.pypto.causal_conv1d(row, weight, None, True, offsets)

    args = randn(documents, tokens, CHANNELS).mT, randn(CHANNELS, TAPS)
    runs = contenders(ours, partial(stock.causal_conv1d_fn, activation="silu"), args, True, False)
    return runs | {SHIFTS: contenders(ours, shifted_products, args, True, True)["Inductor"]}


def update() -> dict[str, Run]:
    args = randn(1, 1, CHANNELS).mT, randn(1, CHANNELS, TAPS), randn(CHANNELS, TAPS)
    ours = torch.ops.pypto.causal_conv1d_update
    theirs = partial(stock.causal_conv1d_update, activation="silu")
    shifts = contenders(ours, shifted_update, args, False, compiled=True)["Inductor"]
    return contenders(ours, theirs, args, False, compiled=True) | {SHIFTS: shifts}


def cases() -> Iterator[Case]:
    name, peers = "`causal_conv1d` bf16, 6144 channels, 512 tokens", f"{PEER}|Inductor|{SHIFTS}"
    yield Case(name, partial(convolution, 512), {peers: None}, 5)
    yield Case(f"{name}, with backward", partial(convolution, 512, True), {peers: None}, 5)
    packed_name = f"{name} in 8 documents, with backward"
    yield Case(packed_name, partial(packed, 8, 64), {f"{PEER}|{SHIFTS}": None}, 5)
    yield Case("`causal_conv1d_update` bf16, 6144 channels, 1 token", update, {peers: None})
