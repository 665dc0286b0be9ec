"""One mixture-of-experts layer of Qwen3-30B-A3B, router included, stock and patched."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import pypto_ops
from benchmarks.cpu.harness import OURS, Case, Run

HIDDEN, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8
READ = "reading the chosen weights"
STOCK = "grouped_mm|eager"


def layers() -> dict[str, nn.Module]:
    """Ours, and transformers' two forms for the CPU, on the same weights."""
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
    )
    with torch.device("meta"):
        layer = Qwen3MoeSparseMoeBlock(config).bfloat16()
    layer.to_empty(device="cpu")
    for weight in layer.parameters():
        weight.data.copy_(torch.randn(weight.shape[-2:]) * 0.02)
    forms = {}
    for name in (OURS, *STOCK.split("|")):
        forms[name] = copy.deepcopy(layer, {id(weight): weight for weight in layer.parameters()})
        forms[name].experts.config._experts_implementation = "eager" if name == OURS else name
    pypto_ops.patch(forms[OURS], strict=True)
    return forms


def infer(tokens: int) -> dict[str, Run]:
    """Each call has new tokens, and so other experts, which are not in the cache."""
    inputs = itertools.cycle(torch.randn(64, 1, tokens, HIDDEN, dtype=torch.bfloat16))

    @torch.no_grad()
    def run(layer: nn.Module) -> None:
        layer(next(inputs))

    forms = layers()
    runs: dict[str, Run] = {name: partial(run, layer) for name, layer in forms.items()}
    if tokens == 1:  # One long fp32 sum is the fastest reader that torch has.
        stacks = [
            w.detach().view(torch.float32)
            for w in forms[OURS].get_submodule("experts").parameters()
        ]
        parts = itertools.cycle(zip(*(stack.split(TOP_K) for stack in stacks), strict=True))
        runs[READ] = lambda: [part.sum() for part in next(parts)]
    return runs


def train(tokens: int) -> dict[str, Run]:
    x, grad = torch.randn(2, 1, tokens, HIDDEN, dtype=torch.bfloat16)
    x.requires_grad_()

    def run(layer: nn.Module) -> None:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)

    # The eager form makes a gradient of all the matrices for each expert, and takes minutes.
    return {name: partial(run, layer) for name, layer in layers().items() if name != "eager"}


def route(tokens: int) -> dict[str, Run]:
    logits = torch.randn(tokens, EXPERTS, dtype=torch.bfloat16)

    def eager() -> object:
        weights, experts = logits.softmax(-1, dtype=torch.float32).topk(TOP_K)
        return (weights / weights.sum(-1, keepdim=True)).to(logits.dtype), experts

    return {OURS: partial(torch.ops.pypto.moe_route, logits, TOP_K), "eager": eager}


def cases() -> Iterator[Case]:
    name = f"MoE layer bf16 ({HIDDEN}, {INNER}, top {TOP_K} of {EXPERTS})"
    yield Case(f"{name}, 1 token", partial(infer, 1), {STOCK: None, READ: 0.8}, 60)
    yield Case(f"{name}, 512 tokens", partial(infer, 512), {STOCK: None}, 3)
    yield Case(f"{name}, training on 256 tokens", partial(train, 256), {"grouped_mm": 1.3}, 5)
    for tokens in 1, 512:
        label = f"`moe_route` bf16 [{tokens}, {EXPERTS}], top {TOP_K}"
        yield Case(label, partial(route, tokens), {"eager": None})
