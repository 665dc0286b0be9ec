"""One mixture-of-experts layer, router included, stock and patched; and quantised experts."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import pypto_ops
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops.ops.decoding._blocks import Projection
from pypto_ops.ops.experts._experts import Mixture

HIDDEN, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8
SIZES: dict[str, Any] = {
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INNER,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "norm_topk_prob": True,
}
READ = "reading the chosen weights"
STOCK = "grouped_mm|eager"
OUR_BF16 = "our bf16 experts"
# A weight's dtype and bits, and the rows and columns that share a scale. 0 is a whole row.
FORMATS = {
    "bf16": (torch.bfloat16, 16, None),
    "W8A8": (torch.int8, 8, (1, 0)),
    "W8A16": (torch.int8, 8, (1, 128)),
    "W4A16": (torch.int32, 4, (1, 128)),
    "FP8": (torch.float8_e4m3fn, 8, (128, 128)),
}


def qwen() -> nn.Module:
    return Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**SIZES))


def gpt_oss() -> nn.Module:
    return GptOssMLP(GptOssConfig(num_local_experts=32))


def layers(make: Callable[[], Any] = qwen) -> dict[str, nn.Module]:
    """Ours, and transformers' two forms for the CPU, on the same weights."""
    with torch.device("meta"):
        layer = make().bfloat16()
    layer.to_empty(device="cpu")
    for weight in layer.parameters():
        weight.data.copy_(torch.randn(weight.shape[-2:]) * 0.02)
    forms = {}
    for name in (OURS, *STOCK.split("|")):
        forms[name] = copy.deepcopy(layer, {id(weight): weight for weight in layer.parameters()})
        forms[name].experts.config._experts_implementation = "eager" if name == OURS else name
    pypto_ops.patch(forms[OURS], strict=True)
    return forms


def infer(tokens: int, make: Callable[[], Any] = qwen) -> dict[str, Run]:
    """Each call has new tokens, and so other experts, which are not in the cache."""
    forms = layers(make)
    ours: Any = forms[OURS]
    hidden = ours.experts.config.hidden_size
    inputs = itertools.cycle(torch.randn(64, 1, tokens, hidden, dtype=torch.bfloat16))

    @torch.no_grad()
    def run(layer: nn.Module) -> None:
        layer(next(inputs))

    runs: dict[str, Run] = {name: partial(run, layer) for name, layer in forms.items()}
    if tokens == 1 and make is qwen:  # One long fp32 sum is the fastest reader that torch has.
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


def quantised_stack(name: str, rows: int, columns: int) -> Projection:
    """Every expert has the same random values, in memory of its own."""
    dtype, bits, block = FORMATS[name]
    if dtype.is_floating_point:
        weight = torch.randn(rows, columns).to(dtype)
    else:
        weight = torch.randint(-128, 128, (rows, columns * bits // 8), dtype=torch.int8).view(dtype)
    stack = weight.repeat(EXPERTS, 1, 1)
    if block is None:
        return Projection(stack / columns**0.5)
    shape = EXPERTS, rows // block[0], columns // (block[1] or columns)
    return Projection(stack, torch.rand(shape, dtype=torch.bfloat16) / 2**bits)


def quantised(name: str, tokens: int) -> dict[str, Run]:
    x, weights = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, TOP_K).bfloat16()

    def runner(form: str) -> Run:
        stacks = (quantised_stack(form, *shape) for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER)))
        mixture = Mixture.of(*stacks, quantize_input=form == "W8A8")
        choices = itertools.cycle(torch.rand(256, tokens, EXPERTS).topk(TOP_K).indices)
        return lambda: torch.ops.pypto.moe_experts(x, next(choices), weights, *mixture)

    return {OURS: runner(name), OUR_BF16: runner("bf16")}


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
    for tokens, label, rounds in (1, "1 token", 30), (512, "512 tokens", 3):
        title = f"MoE layer of gpt-oss-20b bf16, {label}"
        yield Case(title, partial(infer, tokens, gpt_oss), {STOCK: None}, rounds)
    for form, target in ("W8A8", None), ("W8A16", None), ("W4A16", 2.5), ("FP8", 1.5):
        title = f"`moe_experts` {form} ({HIDDEN}, {INNER}, top {TOP_K} of {EXPERTS})"
        yield Case(f"{title}, 1 token", partial(quantised, form, 1), {OUR_BF16: target}, 60)
        yield Case(f"{title}, 512 tokens", partial(quantised, form, 512), {OUR_BF16: None}, 5)
    for tokens in 1, 512:
        label = f"`moe_route` bf16 [{tokens}, {EXPERTS}], top {TOP_K}"
        yield Case(label, partial(route, tokens), {"eager": None})
