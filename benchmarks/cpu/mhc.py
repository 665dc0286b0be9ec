"""mhc_pre and mhc_post on 4 bf16 streams of 4096, against transformers' DeepSeek-V4."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from benchmarks.cpu.harness import OURS, Case, Run, growth, inductor

STREAMS, HIDDEN = 4, 4096
STOCK, COPY = "transformers", "copying the streams"


def stock_post(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The same ATen calls as `DeepseekV4DecoderLayer` makes inline."""
    written = post.to(streams.dtype)[..., None] * x[..., None, :]
    return written + comb.to(streams.dtype).mT @ streams


def contender(
    function: Callable[..., Any], args: Sequence[Tensor], leaves: Sequence[Tensor] = ()
) -> Run:
    """The call alone, or with its backward to `leaves`."""
    if not leaves:
        return partial(function, *args)
    grads: list[Tensor] = []

    def run() -> object:
        results = function(*args)
        results = results if isinstance(results, tuple) else (results,)
        grads[:] = grads or map(torch.randn_like, results)
        return torch.autograd.grad(results, leaves, grads)

    return run


def pre(tokens: int, backward: bool = False) -> dict[str, Run]:
    streams = torch.randn(1, tokens, STREAMS, HIDDEN, dtype=torch.bfloat16, requires_grad=backward)
    stock = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=HIDDEN, hc_mult=STREAMS))
    parameters = list(stock.requires_grad_(backward).parameters())
    for parameter in parameters:
        torch.nn.init.normal_(parameter, std=0.1)
    leaves = [streams, *parameters] if backward else []
    contenders = {
        OURS: contender(torch.ops.pypto.mhc_pre, [streams, *parameters], leaves),
        STOCK: contender(stock, [streams], leaves),
    }
    return contenders if backward else contenders | {"Inductor": inductor(stock, streams)}


def post(tokens: int, backward: bool = False) -> dict[str, Run]:
    streams = torch.randn(1, tokens, STREAMS, HIDDEN, dtype=torch.bfloat16)
    x = torch.randn(1, tokens, HIDDEN, dtype=torch.bfloat16)
    args = [x, streams, torch.rand(1, tokens, STREAMS), torch.rand(1, tokens, STREAMS, STREAMS)]
    leaves = [arg.requires_grad_() for arg in args] if backward else []
    contenders = {
        OURS: contender(torch.ops.pypto.mhc_post, args, leaves),
        STOCK: contender(stock_post, args, leaves),
    }
    if backward:
        return contenders
    return contenders | {"Inductor": inductor(stock_post, *args), COPY: streams.clone}


def ours(setup: Callable[..., dict[str, Run]], backward: bool, tokens: int) -> Run:
    return setup(tokens, backward)[OURS]


def cases() -> Iterator[Case]:
    def name(op: str, tokens: int) -> str:
        return f"`{op}` bf16 [{tokens}, {STREAMS}, {HIDDEN}]"

    for tokens in 512, 1:
        yield Case(name("mhc_pre", tokens), partial(pre, tokens), {STOCK: 10})
    for tokens in 512, 1:
        yield Case(name("mhc_post", tokens), partial(post, tokens), {COPY: 1 / 1.5})
    for op, setup in ("mhc_pre", pre), ("mhc_post", post):
        yield Case(f"{name(op, 512)}, with backward", partial(setup, 512, True), {STOCK: None}, 5)
        for backward in False, True:
            label = name(op, 5120) + ", with backward" * backward
            yield growth(label, partial(ours, setup, backward), 5120)
