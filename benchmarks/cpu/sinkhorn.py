"""sinkhorn, with 20 rounds."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops.ops.hyper_connections.sinkhorn import reference

PEER = "eager|Inductor"


def setup(count: int, n: int, dtype: torch.dtype, backward: bool = False) -> dict[str, Run]:
    x = torch.randn(count, n, n, dtype=dtype, requires_grad=backward)
    grad = torch.randn_like(x)

    def run(function: Callable[..., torch.Tensor]) -> object:
        result = function(x, 20, 1e-6)
        return torch.autograd.grad(result, x, grad) if backward else result

    return {
        OURS: partial(run, torch.ops.pypto.sinkhorn),
        "eager": partial(run, reference),
        "Inductor": partial(run, torch.compile(reference, dynamic=False, fullgraph=True)),
    }


def cases() -> Iterator[Case]:
    name, fp32 = "`sinkhorn` fp32 [8192, 4, 4]", torch.float32
    yield Case(name, partial(setup, 8192, 4, fp32), {PEER: 8})
    yield Case(f"{name}, with backward", partial(setup, 8192, 4, fp32, True), {PEER: 6})
    yield Case(
        "`sinkhorn` bf16 [8192, 4, 4]", partial(setup, 8192, 4, torch.bfloat16), {PEER: None}
    )
    yield Case("`sinkhorn` fp32 [81920, 4, 4]", partial(setup, 81920, 4, fp32), {PEER: None}, 5)
    for count, n in ((8192, 8), (512, 32)):
        yield Case(
            f"`sinkhorn` fp32 [{count}, {n}, {n}]", partial(setup, count, n, fp32), {PEER: None}
        )
