"""A token's way through all the layers of real models, against four block ops a layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.modelled.harness import Case, bill_of, tensor
from benchmarks.modelled.harness.case import estimated
from pypto_ops.charges import Bill
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.ops.decoding import _layer_samples as samples
from pypto_ops.ops.decoding._blocks import Projection
from pypto_ops.ops.decoding._layers import HEAD_NORMS, MLP, QKV, Layer, Settings, layers_of

# The keys that a sequence has, the spare rows of a growing cache, and the keys in a page.
KEYS, SPARE, PAGE = 513, 255, 128
GROUP = 128

ops = torch.ops.pypto


class _Unfilled(Maker):
    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return tensor(*shape, dtype=dtype or self.dtype)


_make = _Unfilled(torch.bfloat16)


def plain(make: Maker, features: int, size: int) -> Projection:
    return Projection(make(features, size))


def w8a8(make: Maker, features: int, size: int) -> Projection:
    return Projection(make(features, size, dtype=torch.int8), make(features, 1))


def w4a16(make: Maker, features: int, size: int) -> Projection:
    """The cost model lacks an instruction that it needs, so only the tests use it."""
    words = make(features, size // 8, dtype=torch.int32)
    return Projection(words, make(features, size // GROUP))


def _paging(batch: int, pages: int) -> dict[str, torch.Tensor]:
    table = torch.arange(batch * pages, dtype=torch.int32).view(batch, pages)
    given = {
        "slots": table[:, -1].long() * PAGE + (KEYS - 1) % PAGE,
        "block_table": table,
        "lengths": torch.full([batch], KEYS, dtype=torch.int32),
        "query_starts": torch.arange(batch + 1, dtype=torch.int32),
    }
    return {name: each.to("npu") for name, each in given.items()}


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: tuple[int, int]
    inner: int
    size: int = 128
    experts: int = 0
    # The key and value heads of the three delta-rule layers in every four, if it has those.
    delta: tuple[int, int] | None = None
    is_gemma: bool = False

    def _layer(
        self, index: int, x: torch.Tensor, form: samples.MakeProjection, cache: Callable[[], Any]
    ) -> Layer:
        if self.experts:
            stacked = None if form is plain else form
            rest = samples.experts(_make, self.hidden, self.inner, self.experts, 0, stacked)
        else:
            rest = samples.mlp(_make, self.hidden, self.inner, form)
        if self.is_gemma:
            rest |= samples.post_norms(_make, self.hidden)
        if self.delta and index % 4 < 3:
            weights, caches = samples.delta(_make, x, self.delta, (128, 128), form)
            return Layer({**weights, **rest}, caches)
        sizes, gated = (self.hidden, self.heads, self.size), bool(self.delta)
        weights = samples.attention(_make, *sizes, normed=True, gated=gated, projection=form)
        return Layer(weights | rest, [cache(), cache()])

    def arguments(
        self,
        form: samples.MakeProjection = plain,
        batch: int = 1,
        *,
        paged: bool = False,
        layers: range | None = None,
    ) -> Args:
        """As `generate` passes them, or with `paged` as `generate_batch` does."""
        x, pages = _make(*((1, batch) if paged else (batch, 1)), self.hidden), -(-KEYS // PAGE)

        def cache() -> torch.Tensor:
            if paged:
                return _make(batch * pages, PAGE, self.heads[1], self.size)
            return _make(batch, self.heads[1], KEYS + SPARE, self.size)[:, :, :KEYS]

        turned = self.size // 4 if self.delta else self.size
        settings: dict[str, Any] = {name: _make(*x.shape[:2], turned) for name in ("cos", "sin")}
        settings |= {"quantize_input": form is w8a8, "gated": bool(self.delta), "top_k": 8}
        if self.is_gemma:
            settings |= {"style": "one_plus", "activation": "gelu_tanh"}
        if paged:
            settings |= _paging(batch, pages)
        elif batch > 1:
            settings["mask"] = _make(batch, 1, 1, KEYS, dtype=torch.bool)
        made = [self._layer(index, x, form, cache) for index in layers or range(self.layers)]
        return samples.arguments(x, made, **settings)


def _on_blocks(x: torch.Tensor, weights: Any, names: str, caches: Any, *rest: Any) -> None:
    (layer,), at = layers_of(weights, names, caches), Settings.of(*rest)
    named, options = layer.weights, {"quantize_input": at.quantize_input}
    buffers, head_norms = (cache._base for cache in caches), map(named.get, HEAD_NORMS)
    inputs = named["norm_weight"], *layer.operands(*QKV), at.cos, at.sin, *buffers, KEYS - 1
    query, _ = ops.qkv_block(x, *inputs, *head_norms, **options)
    attended = ops.attention(query, *caches, at.mask).transpose(1, 2).flatten(2)
    x = ops.output_block(attended, x, *layer.operands("out_"), **options)
    ops.mlp_block(x, named["mlp_norm_weight"], *layer.operands(*MLP), **options)


@dataclass(frozen=True)
class BlockOps:
    """For a model whose layers all have attention and an MLP."""

    model: Model
    form: samples.MakeProjection
    at_most: float | None
    name: str = "blocks"

    def bill(self, case: Case) -> Bill:
        one = partial(self.model.arguments, self.form, layers=range(1))
        return sum([bill_of(_on_blocks, one, estimated)] * self.model.layers, Bill())


class Stack(Case):
    """It is too large for `profile`."""

    def bill(self) -> Bill:
        return bill_of(self.function, self.arguments, estimated)


MODELS = {
    "Qwen3-0.6B": Model(28, 1024, (16, 8), 3072),
    "Qwen3-8B": Model(36, 4096, (32, 8), 12_288),
    "Gemma-3-1B": Model(26, 1152, (4, 1), 6912, size=256, is_gemma=True),
    "Qwen3.5-0.8B": Model(24, 1024, (8, 2), 3584, size=256, delta=(16, 16)),
    "Qwen3-30B-A3B": Model(48, 2048, (32, 4), 768, experts=128),
}


def case(name: str, form: samples.MakeProjection = plain, at_most: float | None = None) -> Case:
    model, kind = MODELS[name], "bf16" if form is plain else form.__name__.upper()
    against = [] if model.delta or model.experts else [BlockOps(model, form, at_most)]
    title = f"decoder_layers {kind}, {name}'s {model.layers} layers, 1 token"
    return Stack(title, ops.decoder_layers, partial(model.arguments, form), against)


CASES = [
    Stack(
        "decoder_layers bf16, 1 layer of width 256, 1 token",
        ops.decoder_layers,
        Model(1, 256, (2, 1), 512).arguments,
        tested=True,
    ),
    case("Qwen3-0.6B", at_most=0.5),
    case("Qwen3-0.6B", w8a8),
    *map(case, ("Qwen3-8B", "Qwen3.5-0.8B", "Qwen3-30B-A3B")),
    case("Qwen3-30B-A3B", w8a8),
]
