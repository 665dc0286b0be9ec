"""One patched layer on `decoder_layers`, against the same layer on the other defaults.

A run of one layer pays for a whole launch, so longer runs do better. The rival follows the limits
of default_ops.py, so record that first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import pypto_ops
from benchmarks.modelled.harness import tensor
from benchmarks.modelled.harness.choice import LayerChoice, Stock
from pypto_ops import policy
from pypto_ops.npu.launch import capture
from pypto_ops.ops.decoding._layers import Layer
from pypto_ops.preflight.model import build
from scripts.preflight_models import quantised

Config = dict[str, Any]


class Shape(NamedTuple):
    """A layer of a published model, and the MiB of its weights."""

    name: str
    weights: int
    config: Config

    @property
    def kind(self) -> tuple[str, bool]:
        mixer = "attention" if "head_dim" in self.config else "delta rule"
        parts = mixer + ", experts" * ("num_experts" in self.config)
        parts += ", streams" * ("hc_count" in self.config)
        return parts, "quantization_config" in self.config

    @property
    def has_indexer(self) -> bool:
        return self.kind[0] == "attention, streams"


def attends(hidden: int, inner: int, heads: int, key_heads: int = 8) -> Config:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": 128}
    counts = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": "qwen3"} | sizes | counts


def delta(hidden: int, inner: int, heads: int) -> Config:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "linear_num_value_heads": heads}
    return {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"]} | sizes


def on_streams(config: Config) -> Config:
    return config | {"model_type": "qwen4_text", "hc_count": 4}


def with_experts(config: Config, model_type: str, count: int, inner: int) -> Config:
    sizes = {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": inner}
    return config | sizes | {"model_type": model_type}


def w8a8(config: Config) -> Config:
    return quantised(config, "W8A8", "int-quantized")


@torch.no_grad()
def decode(
    shape: Shape, size: policy.LayerSize, is_fused: bool, layer: Any, x: Any, named: Any
) -> None:
    def answer(layers: Sequence[Layer], rows: int, keys: int) -> bool:
        (asked,) = ((policy.kind_of(each), policy.size_of(each, rows, keys)) for each in layers)
        if asked[0] != shape.kind or asked[1][:2] != size[:2] or asked[1].keys > size.keys:
            raise ValueError(f"the policy is asked about {shape.name} as {asked}")
        return is_fused

    with mock.patch.object(policy, "layers_win", answer):
        layer(x, **named)


@torch.no_grad()
def decoding(shape: Shape, size: policy.LayerSize) -> tuple[Any, ...]:
    """A patched layer and its arguments, for a padded batch whose cache lacks two keys."""
    fixed = {"num_hidden_layers": 1, "vocab_size": 8, "dtype": "bfloat16"}
    model = build(transformers.AutoConfig.for_model(**shape.config | fixed))
    pypto_ops.patch(model)
    layer, new = model.model.layers[0], partial(tensor, dtype=torch.bfloat16)
    cache, width = transformers.DynamicCache(config=model.config), model.config.hidden_size
    width *= shape.config.get("hc_count", 1)
    head = model.config.head_dim
    named = {"cache": cache, "position_embeddings": tuple(new(2, size.rows, 1, head))}
    if size.keys:
        cache.update(*new(2, size.rows, model.config.num_key_value_heads, size.keys - 2, head), 0)
    else:
        with capture():
            layer(new(size.rows, 4, width), **named)
    return layer, new(size.rows, 1, width), named


def case(shape: Shape, rows: int, keys: int) -> LayerChoice:
    size = policy.LayerSize(rows, shape.weights, keys)

    def masked(named: dict[str, Any], length: int) -> dict[str, Any]:
        if shape.has_indexer:
            return named | {"attention_mask": tensor(rows, length + 1, dtype=torch.int64)}
        is_padded = rows > 1 and keys
        mask = tensor(rows, 1, 1, length, dtype=torch.bool) if is_padded else None
        return named | {"attention_mask": mask}

    def arguments() -> tuple[Any, ...]:
        """The first token moves the cache to where it grows."""
        layer, x, named = decoding(shape, size)
        with capture():
            decode(shape, size, True, layer, x, masked(named, keys - 1))
        return layer, x, masked(named, keys)

    ours, parts = (partial(decode, shape, size, is_fused) for is_fused in (True, False))
    name = f"a layer of {shape.name}, {rows} rows" + f", {keys} keys" * bool(keys)
    return LayerChoice(name, ours, arguments, [Stock(parts)], work=shape.kind, size=size)


def cases(shape: Shape) -> Iterator[LayerChoice]:
    # Beyond its budget of 2,048 keys, a layer with an indexer does not run on the op.
    lengths = (1024, 2048, 4096, 16384)[: 2 if shape.has_indexer else None]
    for rows in (1, 4, 8, 16):
        for keys in lengths if shape.kind[0].startswith("attention") else (0,):
            yield case(shape, rows, keys)


SMALL, LARGE = attends(1024, 3072, 16), attends(4096, 12288, 32)
INDEXED = {"head_dim": 256, "layer_types": ["indexed_attention"]}
SHAPES = [
    Shape("Qwen3-0.6B", 31, SMALL),
    Shape("Qwen3-4B", 193, attends(2560, 9728, 32)),
    Shape("Qwen3-8B", 369, LARGE),
    Shape("Qwen3-32B", 931, attends(5120, 25600, 64)),
    Shape("Qwen3-8B-W8A8", 185, w8a8(LARGE)),
    Shape("Qwen3-30B-A3B", 1189, with_experts(attends(2048, 6144, 32, 4), "qwen3_moe", 128, 768)),
    Shape("Qwen3.5-0.8B", 42, delta(1024, 3584, 16)),
    Shape("Qwen4", 229, on_streams(delta(2048, 12288, 32))),
    Shape("Qwen4 with attention", 217, on_streams(attends(2048, 12288, 16, 2) | INDEXED)),
    Shape("Qwen3.5-9B", 417, delta(4096, 12288, 32)),
    Shape(
        "Qwen3.5-35B-A3B", 1608, with_experts(delta(2048, 512, 32), "qwen3_5_moe_text", 256, 512)
    ),
]
CASES = [each for shape in SHAPES for each in cases(shape)]
CASES[0] = replace(CASES[0], tested=True)
