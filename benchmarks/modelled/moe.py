"""Routing and a W8A8 expert as in the vendor's GLM-4.5 samples, and Qwen3-30B-A3B's experts."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, Copy, OpByOp, Published, Sweep, tensor
from benchmarks.modelled.harness.case import Baseline
from pypto_ops.core.op import OPS
from pypto_ops.kernels.experts import moe_experts, moe_experts_backward, moe_route
from pypto_ops.kernels.products import _tiles
from pypto_ops.ops.decoding._blocks import Projection
from pypto_ops.ops.experts._experts import Mixture
from pypto_ops.ops.experts.moe_route import backward_reference, reference

BF16 = torch.bfloat16
EXPERTS_OP = OPS[torch.ops.pypto.moe_experts.default]
BACKWARD_OP = OPS[torch.ops.pypto._moe_experts_backward.default]
# `select_experts_kernel` of PyPTO 0.2.0, with one group of experts, by the number of tokens.
VENDOR = {1: 18_027, 32: 25_187, 1026: 346_264}
# `moe_fusion_kernel` of the same release: a router and one W8A8 expert. Then the expert alone.
VENDOR_FUSED = {1: (68_394, 64_764), 16: (90_897, 87_486), 32: (98_833, 96_861)}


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
        lambda: EXPERTS_OP.with_defaults(layer(tokens, count, hidden, inner)),
        against=[] if tested else [Copy()],
        tested=tested,
    )


def w8a8(tokens: int, count: int, hidden: int, inner: int, *against: Baseline) -> Case:
    def arguments() -> tuple[Any, ...]:
        *inputs, gate_up, down = layer(tokens, count, hidden, inner)
        stacks = (
            Projection(tensor(*each.shape, dtype=torch.int8), each[..., :1].contiguous())
            for each in (gate_up, down)
        )
        return *inputs, *Mixture.of(*stacks, quantize_input=True)

    experts = f"{count} experts" if count > 1 else "1 expert"
    name = f"moe_experts W8A8 bf16 [{tokens}, {hidden}], {experts} of {inner}"
    return Case(name, moe_experts.moe_experts, arguments, against)


def as_the_vendors(tokens: int) -> Case:
    fused, alone = VENDOR_FUSED[tokens]
    peers = (
        Published("the vendor's fused kernel", fused, at_most=1),
        Published("the vendor's, without its router", alone),
    )
    return w8a8(tokens, 1, 5120, 192, *peers)


BACKWARD = Case(
    "moe_experts backward bf16 [64, 2048], 4 experts of 768",
    moe_experts_backward.moe_experts_backward,
    lambda: BACKWARD_OP.with_defaults(
        (tensor(64, 2048, dtype=BF16), *layer(64, 4), False, None, "silu")
    ),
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
    *map(as_the_vendors, VENDOR_FUSED),
    *(w8a8(tokens, 8, 2048, 768, Copy()) for tokens in (1, 128)),
]
SWEEPS = [Sweep(_tiles, {"COLUMNS": [128, 256]}, EXPERTS)]
