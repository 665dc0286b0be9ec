"""How `decoder_layers` reads its flat lists: the names of each layer's weights, and its caches."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pypto_ops.ops.decoding._blocks import PARTS, Projection
from pypto_ops.ops.shared.common import check

QKV = "q_", "k_", "v_"
DELTA = "qkv_", "z_", "b_", "a_"
MLP = "gate_", "up_", "down_"
DELTA_REST = "conv_weight", "a_log", "dt_bias", "head_norm_weight"
HEAD_NORMS = "q_norm_weight", "k_norm_weight"
STACKS = "experts_gate_up_", "experts_down_"
EXPERTS = "experts_gate_up_weight", "experts_down_weight"
LAYER_INPUT = "input_gate_", "input_down_"
# The norms of what the first half, the MLP and the layer's own input add to the hidden states.
POST_NORMS = "post_norm_weight", "mlp_post_norm_weight", "input_post_norm_weight"
# For each half of a layer on residual streams, the norm and the products of its gated residual.
NORMS = "norm_weight", "mlp_norm_weight"
GATES = ("mix_down_", "mix_up_", "inject_"), ("mlp_mix_down_", "mlp_mix_up_", "mlp_inject_")
CACHES = "key_cache", "value_cache"


class Layer(NamedTuple):
    """One layer's tensors by name, and the caches that it writes, if any."""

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

    @property
    def has_streams(self) -> bool:
        return "inject_weight" in self.weights

    @property
    def streams(self) -> int:
        """The number of residual streams that are concatenated in its hidden states."""
        return len(self.weights["inject_weight"]) if self.has_streams else 1

    @property
    def has_input(self) -> bool:
        return "layer_input" in self.weights

    @property
    def borrows(self) -> bool:
        """Whether it attends to keys and values that another layer has written."""
        return CACHES[0] in self.weights

    @property
    def keys_and_values(self) -> Sequence[Tensor]:
        return [self.weights[name] for name in CACHES] if self.borrows else self.caches[:2]

    @property
    def mixed(self) -> Tensor | None:
        """With attention on streams, a third cache gets the mix that attention reads."""
        return self.caches[2] if len(self.caches) == 3 else None

    @property
    def qkv(self) -> tuple[str, ...]:
        """The prefixes of its query projection, and of its key and value projections if it has
        any."""
        if self.borrows:
            return QKV[:1]
        return QKV if "v_weight" in self.weights else ("q_", "k_", "k_")

    def projection(self, prefix: str) -> Projection:
        weight = self.weights[prefix + "weight"]
        scale, *rest = (self.weights.get(prefix + part) for part in PARTS[1:])
        if scale is not None and scale.numel() == 1 and weight.dim() == 2:
            scale = scale.reshape(1, 1).expand(weight.shape[0], 1)
        return Projection(weight, scale, *rest)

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
    """The op's arguments after `caches`, or what `for_layers` makes of them for one layer."""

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
    windows: Sequence[int] | None
    softcap: float | None
    value_norm: bool
    activation: str
    head_activation: str

    @classmethod
    def of(cls, *args: Any) -> "Settings":
        return cls._make((*args[:3], Paging(*args[3:7]), *args[7:]))

    @property
    def is_paged(self) -> bool:
        return self.paging.slots is not None

    @property
    def window(self) -> int | None:
        """The first layer's window."""
        return self.windows[0] or None if self.windows else None

    def for_layers(self, layers: Sequence[Layer]) -> Iterator[tuple[Layer, "Settings"]]:
        """Each layer, with the settings overridden by the layer's own entries."""
        windows = [0] * len(layers) if self.windows is None else self.windows
        check(
            len(windows) == len(layers) and min(windows) >= 0,
            lambda: (
                f"windows must have a size, or 0 for none, for each of {len(layers)} layers, "
                f"got {windows}"
            ),
        )
        shared = *self[:3], *self.paging
        for layer, window in zip(layers, windows, strict=True):
            own = map(layer.weights.get, OWN_SETTINGS, shared)
            yield layer, self.of(*own, *self[4:])._replace(windows=[window])


# The arguments that a layer with attention may replace.
OWN_SETTINGS = "cos", "sin", "mask", *Paging._fields


def _wanted(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The required and the optional weight names of the kind of layer that has these."""
    prefixes, needed, optional = ["out_"], ["norm_weight"], [POST_NORMS[0]]
    if "qkv_weight" in given:
        prefixes += DELTA
        needed += DELTA_REST
    elif CACHES[0] in given:
        prefixes += QKV[:1]
        needed += CACHES
        optional += HEAD_NORMS[0], "sinks", *OWN_SETTINGS
    else:
        prefixes += QKV if "v_weight" in given else QKV[:2]
        optional += *HEAD_NORMS, "sinks", *OWN_SETTINGS
    has_mlp, has_experts = "gate_weight" in given, "router_weight" in given
    needed += ["mlp_norm_weight"] * (has_mlp or has_experts) + [*EXPERTS] * has_experts
    optional += (p + part for p in STACKS * has_experts for part in PARTS[1:] if part != "bias")
    prefixes += [*MLP] * has_mlp + ["router_"] * has_experts + ["shared_"] * (has_mlp & has_experts)
    if "inject_weight" in given and CACHES[0] not in given:
        prefixes += GATES[0] + GATES[1] * (has_mlp or has_experts)
        optional.remove(POST_NORMS[0])
    elif has_mlp and not has_experts and POST_NORMS[1] in given:
        optional += POST_NORMS[1], "layer_scalar"
        if "layer_input" in given:
            prefixes += LAYER_INPUT
            needed += "layer_input", POST_NORMS[2]
    needed += (prefix + "weight" for prefix in prefixes)
    return needed, optional + [p + part for p in prefixes for part in PARTS[1:]]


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


def _caches_of(given: Sequence[str]) -> int:
    if CACHES[0] in given:
        return 0
    return 3 if "inject_weight" in given and "qkv_weight" not in given else 2


def layers_of(weights: Sequence[Tensor], names: str, caches: Sequence[Tensor]) -> list[Layer]:
    parsed = _parsed(names)
    count, rest = sum(map(len, parsed)), iter(weights)
    check(
        len(weights) == count,
        lambda: f"weights must have a tensor for each of the {count} names, got {len(weights)}",
    )
    wanted, left = sum(map(_caches_of, parsed)), iter(caches)
    check(
        len(caches) == wanted,
        lambda: f"caches must have {wanted} tensors for these layers, got {len(caches)}",
    )
    return [
        Layer(
            {name: next(rest) for name in given},
            [next(left) for _ in range(_caches_of(given))],
        )
        for given in parsed
    ]


def flattened(layers: Sequence[Layer]) -> tuple[list[Tensor], str, list[Tensor]]:
    """The arguments that `layers_of` takes."""

    def given(layer: Layer) -> Iterator[str]:
        return (name for name, weight in layer.weights.items() if weight is not None)

    weights = [layer.weights[name] for layer in layers for name in given(layer)]
    names = "; ".join(" ".join(given(layer)) for layer in layers)
    return weights, names, [cache for layer in layers for cache in layer.caches]
