"""Whole models, stock and patched: batch 1, a 512-token prompt, and random weights.

A case with fewer layers has a vocabulary smaller by the same factor, so that each kind of work
keeps its share of the time.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require

PROMPT = 512
NO_MKLDNN = "stock without mkldnn"
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-0.6B": (
        "Qwen3ForCausalLM",
        {
            "vocab_size": 151936,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
        },
    ),
    "Qwen3.5-0.8B": (
        "Qwen3_5ForCausalLM",
        {
            "vocab_size": 248320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
        },
    ),
}
# No Qwen4 of this size is published. Its other defaults add 0.15B weights to Qwen3.5's.
SHAPES["Qwen4-0.8B"] = "Qwen4ForCausalLM", SHAPES["Qwen3.5-0.8B"][1]
GEMMA = "Gemma-3-1B"
# Models that only decoding is timed on.
_DECODED = {
    GEMMA: (
        "Gemma3ForCausalLM",
        {
            "vocab_size": 262144,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_hidden_layers": 26,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "sliding_window": 512,
        },
    )
}


def randomise(model: Any) -> None:
    # Drawing every weight would take longer than the benchmark, so a block of them is repeated.
    block = (0.02 * torch.randn(1_000_003)).to(next(model.parameters()).dtype)
    for path, weight in model.named_parameters():
        for piece in weight.detach().view(-1).split(len(block)):
            piece.copy_(block[: len(piece)])
        if path.endswith("norm.weight"):
            weight.detach().add_(1)


def build(name: str, dtype: torch.dtype, layers: int | None) -> Any:
    class_name, shapes = (SHAPES | _DECODED)[name]
    cls = getattr(require("transformers"), class_name)
    if layers is not None:
        vocabulary = shapes["vocab_size"] * layers // shapes["num_hidden_layers"]
        shapes = shapes | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    config = cls.config_class(**shapes, tie_word_embeddings=True)
    with torch.device("meta"):
        model = cls(config).to(dtype).eval()
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    if name == GEMMA:
        model.model.embed_tokens.embed_scale.fill_(config.hidden_size**0.5)
    randomise(model)
    return model


def twin(model: Any) -> Any:
    """A copy of the modules that shares their weights, so that all read the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def contenders(name: str, dtype: torch.dtype, layers: int | None) -> dict[str, Any]:
    stock = build(name, dtype, layers)
    patched = twin(stock)
    pypto_ops.patch(patched, strict=True)
    return {OURS: patched, "stock": stock}


def prompt() -> torch.Tensor:
    return torch.randint(1000, (1, PROMPT))


@torch.no_grad()
def decoder(model: Any, stock: Any) -> Run:
    """The step after the prompt. The cache gets random contents, which spares a slow prefill."""
    token = prompt()[:, :1]
    cache = stock(token, use_cache=True).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    for layer in layers:
        layer.keys, layer.values = (
            torch.randn_like(x.expand(-1, -1, PROMPT + 1, -1)) for x in (layer.keys, layer.values)
        )
        # Qwen4's indexer keeps a key for each group of tokens.
        for name, x in getattr(layer, "compressed_states", {}).items():
            groups = PROMPT // stock.config.index_group_size + 1
            layer.compressed_states[name] = torch.randn_like(x.expand(-1, groups, -1))
    position = torch.tensor([[PROMPT]])

    @torch.no_grad()
    def step() -> None:
        # No other reference to the tensors may live, or a patched model has to copy them.
        for layer in layers:
            layer.keys, layer.values = layer.keys[:, :, :PROMPT], layer.values[:, :, :PROMPT]
        model(token, position_ids=position, cache=cache, use_cache=True)

    return step


def without_mkldnn(run: Run) -> None:
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        run()


def decode(
    name: str, dtype: torch.dtype, layers: int | None = None, inductor: bool = False
) -> dict[str, Run]:
    models = contenders(name, dtype, layers)
    if inductor:
        models["Inductor"] = torch.compile(twin(models["stock"]), dynamic=False)
    runs = {label: decoder(model, models["stock"]) for label, model in models.items()}
    if (name, dtype) == ("Qwen3-0.6B", torch.bfloat16):
        runs[NO_MKLDNN] = partial(without_mkldnn, runs["stock"])
    return runs


def prefill(name: str, layers: int | None, inductor: bool = False) -> dict[str, Run]:
    models, tokens = contenders(name, torch.bfloat16, layers), prompt()
    runs: dict[str, Run] = {
        label: partial(torch.no_grad()(model), tokens, use_cache=True, logits_to_keep=1)
        for label, model in models.items()
    }
    if inductor:
        # Without a cache to fill, all layers of a kind share one compilation.
        compiled = twin(models["stock"])
        for layer in compiled.model.layers:
            layer.compile(dynamic=False)
        runs["Inductor"] = partial(
            torch.no_grad()(compiled), tokens, use_cache=False, logits_to_keep=1
        )
    return runs


def train(name: str, layers: int) -> dict[str, Run]:
    models, tokens = contenders(name, torch.float32, layers), prompt()

    def step(model: Any) -> None:
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return {label: partial(step, model) for label, model in models.items()}


def cases() -> Iterator[Case]:
    bf16, fp32 = torch.bfloat16, torch.float32
    name = "Qwen3-0.6B"
    targets = {"stock": 1.9, NO_MKLDNN: 1.25}
    yield Case(f"{name} bf16 decode", partial(decode, name, bf16), targets, 9)
    yield Case(f"{name} fp32 decode", partial(decode, name, fp32), {"stock": 1.6}, 9)
    yield Case(f"{name} bf16 prefill", partial(prefill, name, None, True), {"stock": 1.1}, 5)
    yield Case(f"{name} fp32 training step, 2 layers", partial(train, name, 2), {"stock": 1}, 5)

    name = "Qwen3.5-0.8B"
    yield Case(f"{name} bf16 decode", partial(decode, name, bf16), {"stock": 1.9}, 5)
    yield Case(f"{name} fp32 decode", partial(decode, name, fp32), {"stock": None}, 5)
    setup = partial(decode, name, bf16, 4, inductor=True)
    yield Case(f"{name} bf16 decode, 4 layers", setup, {"stock": None}, 5)
    setup = partial(prefill, name, 4, inductor=True)
    yield Case(f"{name} bf16 prefill, 4 layers", setup, {"stock": 1.4}, 3)

    name = "Qwen4-0.8B"
    yield Case(f"{name} bf16 decode", partial(decode, name, bf16), {"stock": 3}, 5)
    yield Case(f"{name} bf16 prefill, 4 layers", partial(prefill, name, 4), {"stock": 2}, 5)
