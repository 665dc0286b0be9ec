"""How `decoder_layers` reads its flat lists: the names of each layer's weights, and its caches."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pypto_ops.ops._blocks import Projection
from pypto_ops.ops._common import check

QKV = "q_", "k_", "v_"
DELTA = "qkv_", "z_", "b_", "a_"
MLP = "gate_", "up_", "down_"
DELTA_REST = "conv_weight", "a_log", "dt_bias", "head_norm_weight"
HEAD_NORMS = "q_norm_weight", "k_norm_weight"
EXPERTS = "experts_gate_up_weight", "experts_down_weight"


class Layer(NamedTuple):
    """One layer's weights by name, and its two caches."""

    weights: Mapping[str, Tensor]
    caches: Sequence[Tensor]

    @property
    def attends(self) -> bool:
        """Otherwise it has the delta rule."""
        return "qkv_weight" not in self.weights

    @property
    def has_mlp(self) -> bool:
        """In a layer with experts, this is the shared one."""
        return "gate_weight" in self.weights

    @property
    def has_experts(self) -> bool:
        return "router_weight" in self.weights

    def projection(self, prefix: str) -> Projection:
        rest = (self.weights.get(prefix + part) for part in Projection._fields[1:])
        return Projection(self.weights[prefix + "weight"], *rest)

    def operands(self, *prefixes: str) -> list[Tensor | None]:
        """Some projections, as the block ops take them."""
        return [part for prefix in prefixes for part in self.projection(prefix)]


class Paging(NamedTuple):
    """The arguments of `write_paged_cache` and `paged_attention`. Without paging, all are None."""

    slots: Any
    block_table: Any
    lengths: Any
    query_starts: Tensor | None


class Settings(NamedTuple):
    """What all the layers of a call share: the op's arguments after `caches`."""

    cos: Any
    sin: Any
    mask: Tensor | None
    paging: Paging
    scale: float | None
    gated: bool
    eps: float
    style: str
    quantize_input: bool
    top_k: int
    renormalize: bool

    @classmethod
    def of(cls, *args: Any) -> "Settings":
        return cls._make((*args[:3], Paging(*args[3:7]), *args[7:]))

    @property
    def is_paged(self) -> bool:
        return self.paging.slots is not None


def _wanted(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names that a layer which has these must have, and those that it may have besides."""
    prefixes, needed, optional = ["out_"], ["norm_weight"], list[str]()
    if "qkv_weight" in given:
        prefixes += DELTA
        needed += DELTA_REST
    else:
        prefixes += QKV
        optional += HEAD_NORMS
    has_mlp, has_experts = "gate_weight" in given, "router_weight" in given
    needed += ["mlp_norm_weight"] * (has_mlp or has_experts) + [*EXPERTS] * has_experts
    prefixes += [*MLP] * has_mlp + ["router_"] * has_experts + ["shared_"] * (has_mlp & has_experts)
    needed += (prefix + "weight" for prefix in prefixes)
    return needed, optional + [p + part for p in prefixes for part in Projection._fields[1:]]


@functools.lru_cache(maxsize=64)
def _parsed(names: str) -> list[list[str]]:
    layers = [text.split() for text in names.split(";")]
    for index, given in enumerate(layers):
        needed, optional = _wanted(given)
        for name in given:
            if given.count(name) > 1 or name not in (*needed, *optional):
                raise RuntimeError(f"names has {name} in layer {index}, which has no use for it")
        for name in needed:
            if name not in given:
                raise RuntimeError(f"names lacks {name} in layer {index}")
    return layers


def layers_of(weights: Sequence[Tensor], names: str, caches: Sequence[Tensor]) -> list[Layer]:
    parsed = _parsed(names)
    count, rest = sum(map(len, parsed)), iter(weights)
    check(
        len(weights) == count,
        lambda: f"weights must have a tensor for each of the {count} names, got {len(weights)}",
    )
    check(
        len(caches) == 2 * len(parsed),
        lambda: f"caches must have two tensors for each of {len(parsed)} layers, got {len(caches)}",
    )
    return [
        Layer({name: next(rest) for name in given}, caches[2 * index : 2 * index + 2])
        for index, given in enumerate(parsed)
    ]


def flattened(layers: Sequence[Layer]) -> tuple[list[Tensor], str, list[Tensor]]:
    """The arguments that `layers_of` takes."""

    def given(layer: Layer) -> Iterator[str]:
        return (name for name, weight in layer.weights.items() if weight is not None)

    weights = [layer.weights[name] for layer in layers for name in given(layer)]
    names = "; ".join(" ".join(given(layer)) for layer in layers)
    return weights, names, [cache for layer in layers for cache in layer.caches]
