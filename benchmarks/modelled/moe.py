"""Routing as in the vendor's GLM-4.5 sample, and Qwen3-30B-A3B's experts."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, Copy, OpByOp, Published, Sweep, tensor
from pypto_ops.kernels import _experts, moe_experts, moe_experts_backward, moe_route
from pypto_ops.ops.moe_route import backward_reference, reference

BF16 = torch.bfloat16
# `select_experts_kernel` of PyPTO 0.2.0, with one group of experts, by the number of tokens.
VENDOR = {1: 18_027, 32: 25_187, 1026: 346_264}


def route(tokens: int) -> Case:
    return Case(
        f"moe_route fp32 [{tokens}, 160], top 8, sigmoid, bias",
        moe_route.moe_route,
        lambda: (tensor(tokens, 160), 8, "sigmoid", True, tensor(160, dtype=BF16)),
        against=[Published("the vendor's sample", VENDOR[tokens], at_most=1)],
        tested=tokens == 32,
    )


def route_by_groups(tokens: int) -> Case:
    """As DeepSeek-V3 does."""
    return Case(
        f"moe_route fp32 [{tokens}, 256], top 8 in 4 of 8 groups",
        moe_route.moe_route,
        lambda: (tensor(tokens, 256), 8, "sigmoid", True, tensor(256), 8, 4, 2),
        against=[OpByOp(reference)],
    )


def route_backward(tokens: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        experts = tensor(tokens, 8, dtype=torch.int64)
        return tensor(tokens, 8), tensor(tokens, 128), experts, "softmax", True

    return Case(
        f"moe_route backward fp32 [{tokens}, 128], top 8",
        moe_route.moe_route_backward,
        arguments,
        against=[OpByOp(backward_reference)],
    )


def layer(tokens: int, count: int, hidden: int = 2048, inner: int = 768) -> tuple[Any, ...]:
    """Every token chooses every expert, so a copy of the arguments is the least that must move."""
    x = tensor(tokens, hidden, dtype=BF16)
    experts = torch.arange(count, device=x.device).repeat(tokens, 1)
    gate_up, down = (tensor(count, *s, dtype=BF16) for s in ((2 * inner, hidden), (hidden, inner)))
    return x, experts, tensor(tokens, count, dtype=BF16), gate_up, down


def forward(tokens: int, count: int, hidden: int, inner: int, tested: bool = False) -> Case:
    return Case(
        f"moe_experts bf16 [{tokens}, {hidden}], {count} experts of {inner}",
        moe_experts.moe_experts,
        lambda: (*layer(tokens, count, hidden, inner), None, "silu"),
        against=[] if tested else [Copy()],
        tested=tested,
    )


BACKWARD = Case(
    "moe_experts backward bf16 [64, 2048], 4 experts of 768",
    moe_experts_backward.moe_experts_backward,
    lambda: (tensor(64, 2048, dtype=BF16), *layer(64, 4), False, None, "silu"),
    against=[Copy()],
)
EXPERTS = [forward(1, 8, 2048, 768), forward(128, 8, 2048, 768)]
CASES = [
    *map(route, VENDOR),
    *map(route_by_groups, (1, 1024)),
    route_backward(1024),
    forward(1, 2, 256, 128, tested=True),
    *EXPERTS,
    BACKWARD,
]
SWEEPS = [Sweep(_experts, {"COLUMNS": [128, 256]}, EXPERTS)]
