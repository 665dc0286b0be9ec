"""One attention layer that chooses its keys or compresses them, patched against stock, in bf16."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu import models
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require

# Qwen4's indexer completes a group of keys once in so many tokens.
NEW_TOKENS = 4
_LITE = {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None}
# Each layer's model, and the settings in which it differs from that model's default config.
LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen4": ("Qwen4TextModel", {"layer_types": ["indexed_attention"], "hc_lowrank": 8}),
    "DeepSeek-V2-Lite": ("DeepseekV2Model", _LITE | {"first_k_dense_replace": 1}),
    "DeepSeek-V3": ("DeepseekV3Model", {}),
    "DeepSeek-V3.2": ("DeepseekV32Model", {}),
}


class Layer:
    """A stock attention layer and its patched twin, with the inputs that their model would make."""

    def __init__(self, name: str) -> None:
        class_name, settings = LAYERS[name]
        cls = getattr(require("transformers"), class_name)
        rest = {"num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8}
        with torch.device("meta"):
            model = cls(cls.config_class(**settings | rest)).bfloat16().eval()
        self.config, self.rotary = model.config, type(model.rotary_emb)(model.config)
        stock = model.layers[0].self_attn.to_empty(device="cpu")
        models.randomise(stock)
        self.contenders = {OURS: models.twin(stock), "stock": stock}
        pypto_ops.patch(self.contenders[OURS])

    def inputs(self, past: int, tokens: int) -> dict[str, Any]:
        x = torch.randn(1, tokens, self.config.hidden_size, dtype=torch.bfloat16)
        positions = torch.arange(past, past + tokens)[None]
        if self.config.model_type.startswith("qwen4"):
            positions = positions.expand(3, 1, -1)
        # A layer with an indexer takes the count of tokens before each key, and after the last.
        has_indexer = hasattr(self.contenders[OURS], "indexer")
        mask = torch.arange(past + tokens + 1)[None] if has_indexer else None
        tables = self.rotary(x, positions)
        return {"hidden_states": x, "position_embeddings": tables, "attention_mask": mask}

    def cache(self) -> Any:
        return require("transformers").DynamicCache(config=self.config)


def prefill(name: str, tokens: int) -> dict[str, Run]:
    layer = Layer(name)
    inputs = layer.inputs(0, tokens)
    run = torch.no_grad()(lambda module: module(**inputs, cache=layer.cache()))
    return {label: partial(run, module) for label, module in layer.contenders.items()}


def training(name: str, tokens: int) -> dict[str, Run]:
    layer = Layer(name)
    inputs = layer.inputs(0, tokens)
    x = inputs["hidden_states"].requires_grad_()

    def run(module: Any) -> None:
        module(**inputs)[0].backward(x.detach())
        module.zero_grad()

    return {label: partial(run, module) for label, module in layer.contenders.items()}


@torch.no_grad()
def _decoder(layer: Layer, module: Any, past: int) -> Run:
    """The cache gets random contents, which spares a slow prefill."""
    cache = layer.cache()
    module(**layer.inputs(0, NEW_TOKENS), cache=cache)
    held, steps = cache.layers[0], [layer.inputs(past + step, 1) for step in range(NEW_TOKENS)]
    held.keys, held.values = (
        torch.randn_like(x[:, :, :1].expand(-1, -1, past, -1)) for x in (held.keys, held.values)
    )
    groups = past // getattr(layer.config, "index_group_size", 1)
    pooled = getattr(held, "compressed_states", {})
    first = {name: torch.randn_like(x[:, :1].expand(-1, groups, -1)) for name, x in pooled.items()}

    @torch.no_grad()
    def run() -> None:
        held.keys, held.values = held.keys[:, :, :past], held.values[:, :, :past]
        pooled.update(first)
        for inputs in steps:
            module(**inputs, cache=cache)

    return run


def decode(name: str, past: int) -> dict[str, Run]:
    layer = Layer(name)
    return {label: _decoder(layer, module, past) for label, module in layer.contenders.items()}


def cases() -> Iterator[Case]:
    def case(name: str, work: Any, tokens: int, target: float, rounds: int, **how: bool) -> Case:
        words = {
            prefill: "prefill of",
            training: "training on",
            decode: f"{NEW_TOKENS} tokens after",
        }
        title = f"{name} attention layer bf16, {words[work]} {tokens}"
        title += ", peak memory" * ("memory" in how)
        return Case(title, partial(work, name, tokens), {"stock": target}, rounds, **how)

    yield case("Qwen4", prefill, 16384, 5, 3, large=True)
    yield case("Qwen4", prefill, 16384, 4, 1, memory=True)
    yield case("Qwen4", decode, 16384, 3, 9)
    yield case("Qwen4", training, 4096, 1, 3, large=True)
    for name in "DeepSeek-V2-Lite", "DeepSeek-V3", "DeepSeek-V3.2":
        yield case(name, decode, 4096, 10, 5, large=True)
    for name in LAYERS:
        yield case(name, prefill, 256, 1, 5)
        yield case(name, decode, 64, 1, 9)
    yield case("Qwen4", training, 256, 1, 5)
