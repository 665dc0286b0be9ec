"""The gated delta rule at Qwen3.5-0.8B's shapes, against transformers' code.

Inductor unrolls the loop over chunks, so it joins the case with backward only if
COMPILE_BACKWARD=1 is in the environment.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

import pypto_ops  # noqa: F401 (registers the ops)
from benchmarks.cpu.harness import OURS, Case, Run, growth

HEADS, SIZE = 16, 128
PEER = "transformers"

Function = Callable[..., Any]
randn = partial(torch.randn, dtype=torch.bfloat16)


def contenders(
    ours: Function, theirs: Function, args: Sequence[torch.Tensor], backward: bool, compiled: bool
) -> dict[str, Run]:
    functions = {OURS: ours, PEER: theirs}
    if compiled:
        functions["Inductor"] = torch.compile(theirs, dynamic=False, fullgraph=True)
    if not backward:
        return {name: partial(function, *args) for name, function in functions.items()}
    leaves = [x.requires_grad_() for x in args]

    def differentiate(function: Function) -> object:
        results = function(*leaves)
        return torch.autograd.grad(results, leaves, results)

    return {name: partial(differentiate, function) for name, function in functions.items()}


def delta_rule(tokens: int, backward: bool = False, compiled: bool = True) -> dict[str, Run]:
    q, k, v = randn(1, tokens, 3 * HEADS, SIZE).chunk(3, 2)
    # Stronger decay would slow the peers down with subnormal numbers.
    g, beta = -0.1 * torch.rand(1, tokens, HEADS), randn(1, tokens, HEADS).sigmoid()
    function = (
        stock.torch_recurrent_gated_delta_rule
        if tokens == 1
        else stock.torch_chunk_gated_delta_rule
    )

    def theirs(*args: torch.Tensor) -> Any:
        return function(
            *args[:5], initial_state=args[5], output_final_state=True, use_qk_l2norm_in_kernel=True
        )

    ours = partial(torch.ops.pypto.gated_delta_rule, l2norm=True)
    args = q, k, v, g, beta, torch.randn(1, HEADS, SIZE, SIZE)
    return contenders(ours, theirs, args, backward, compiled)


def ours(backward: bool, tokens: int) -> Run:
    return delta_rule(tokens, backward, compiled=False)[OURS]


def cases() -> Iterator[Case]:
    name = "`gated_delta_rule` bf16, 16 heads of 128"
    yield Case(f"{name}, 512 tokens", partial(delta_rule, 512), {PEER: 3.5})
    training = partial(delta_rule, 512, True, compiled=os.environ.get("COMPILE_BACKWARD") == "1")
    yield Case(f"{name}, 512 tokens, with backward", training, {PEER: 2.5}, 5)
    yield Case(f"{name}, 1 token", partial(delta_rule, 1), {PEER: None})
    yield growth(f"{name}, 5120 tokens", partial(ours, False), 5120)
    yield growth(f"{name}, 5120 tokens, with backward", partial(ours, True), 5120)
