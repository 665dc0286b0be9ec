"""Collects a decoder layer's weights and settings, in the form that `decoder_layers` takes.

It reads the modules' `__dict__` directly. The layer's facts guarantee that no property shadows it.
"""

from __future__ import annotations

from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.attention.attention import LARGEST_HEAD
from pypto_ops.ops.decoding._blocks import PARTS
from pypto_ops.ops.decoding._layers import (
    DELTA,
    DELTA_REST,
    EXPERTS,
    GATES,
    HEAD_NORMS,
    LAYER_INPUT,
    MLP,
    NORMS,
    POST_NORMS,
    QKV,
    STACKS,
    Layer,
    flattened,
)
from pypto_ops.ops.products._quantized import block_length
from pypto_ops.patching.quantized.kept_experts import MATRICES
from pypto_ops.patching.quantized.layers import quantised
from pypto_ops.patching.quantized.stacks import is_quantised, stacks
from pypto_ops.patching.transformers.attention import eager
from pypto_ops.patching.transformers.decoding import joints
from pypto_ops.patching.transformers.decoding.layer_proofs import (
    INPUT_PRODUCTS,
    MLP_PRODUCTS,
    POST_NORM_MODULES,
    Half,
    Turning,
    implementation,
)
from pypto_ops.patching.transformers.hyper_connections import stream_proofs
from pypto_ops.patching.transformers.indexers import indexer_steps

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import Part

_WIDEST_NPU_EXPERT = 8192


class Declined(Exception):
    """The op does not take this half of a layer as it is now."""


class Unsuited(Declined):
    """Declined for a tensor's dtype, shape, strides or device. A snapshot would miss a change to
    those, so this result is not cached."""


class Form(NamedTuple):
    """What the op needs of a layer, apart from its tensors and its place in the cache."""

    names: str
    # The op's arguments that this layer needs. All the layers in one call must agree on them.
    settings: tuple[tuple[str, object], ...]
    is_whole: bool  # Otherwise the op stops before the MLP.
    head_size: int  # Attention's, or else 0.
    turning: Turning
    implementation: str  # Of its attention.
    # Whether it takes tensors that the snapshot does not cover, because of `has_scalar`,
    # `has_input`, `lends` or `borrows`.
    takes_more: bool
    most_keys: int  # With an indexer, the most keys of which that chooses all. Otherwise 0.
    streams: int


class Operands(NamedTuple):
    """What was collected from a layer. `form` is None if the op takes no part of it."""

    form: Form | None
    place: int  # The layer's index in the cache.
    is_lasting: bool  # Whether this stays valid while the layer's snapshot does.


def _suit_npu(weights: dict[str, Tensor]) -> bool:
    """Whether the NPU's kernel takes a layer's experts. Others are left to `moe_experts`."""
    (count, features, _), hidden = weights[EXPERTS[0]].shape, weights[EXPERTS[1]].shape[1]
    sizes = hidden, features // 2
    for prefix, size in zip(STACKS, sizes, strict=True):
        scale = weights.get(prefix + "scale")
        if scale is not None and (size % 32 or block_length(size, scale.shape[-1]) % 32):
            return False
    return max(sizes) <= _WIDEST_NPU_EXPERT and count * features * hidden <= MAX_ELEMENTS


def _setting(module: nn.Module, name: str, kinds: type | UnionType = int) -> Any:
    """Return an attribute of an immutable type. The value is cached, so it must not change in
    place."""
    if not isinstance(value := module.__dict__.get(name), kinds):
        raise Declined
    return value


def _most_keys(indexer: nn.Module) -> int:
    budget, ratio = _setting(indexer, "token_budget"), _setting(indexer, "compress_ratio")
    if min(budget, ratio) < 1:
        raise Declined
    return indexer_steps.most_keys(budget, ratio)


class Collector:
    """Gathers the op's operands, and raises Declined for any that do not suit the hidden states
    `x`."""

    def __init__(self, x: Tensor) -> None:
        self.dtype, self.device, self.width = x.dtype, x.device, x.shape[-1]
        self.weights: dict[str, Any] = {}
        self.settings: dict[str, object] = {}

    def set(self, name: str, value: object) -> None:
        if self.settings.setdefault(name, value) != value:
            raise Declined

    def parameter(
        self, module: nn.Module, name: str, size: int | None = None, any_float: bool = False
    ) -> Tensor:
        """Return a parameter. A vector must have exactly `size` elements: the op does not
        broadcast."""
        tensor = module.__dict__["_parameters"].get(name)
        if type(tensor) is not nn.Parameter or name in module.__dict__:
            raise Declined
        if not (tensor.is_floating_point() if any_float else tensor.dtype is self.dtype):
            raise Unsuited
        if tensor.layout is not torch.strided or tensor.device != self.device:
            raise Unsuited
        if size is not None and tensor.shape != (size,):
            raise Unsuited
        return tensor

    def quantised(self, prefix: str, parts: tuple[Any, ...], quantize_input: bool) -> None:
        if parts[0].device != self.device:
            raise Unsuited
        self.weights |= zip((prefix + name for name in PARTS), parts, strict=True)
        self.set("quantize_input", bool(quantize_input))

    def products(self, parent: Part, names: tuple[str, ...], prefixes: tuple[str, ...]) -> None:
        for name, prefix in zip(names, prefixes, strict=True):
            stored = quantised(module := parent._modules.get(name))
            if module is None or isinstance(stored, str):
                raise Declined
            if stored is None:
                weight = self.parameter(module, "weight")
                # The op would copy a transposed weight for each token, whereas `linear` does not.
                if weight.dim() == 2 and weight.shape[1] > 1 and weight.stride(1) != 1:
                    raise Unsuited
                self.weights[f"{prefix}weight"] = weight
            else:
                weight = stored.weight
                self.quantised(
                    prefix, (*stored[:3], None, stored.input_scale), stored.quantize_input
                )
            if module.__dict__["_parameters"].get("bias", False) is not None:
                self.weights[f"{prefix}bias"] = self.parameter(module, "bias", len(weight))

    def norm(self, half: Half, parent: Part, name: str, argument: str, size: int) -> None:
        module = parent._modules[name]
        if argument:
            self.weights[argument] = self.parameter(module, "weight", size)
        self.set("eps", _setting(module, half.eps[name], float))
        self.set("style", half.style)

    def gated_residual(
        self, module: Part, gates: stream_proofs.Gates, norm_name: str, prefixes: tuple[str, ...]
    ) -> int:
        """Collect a gated residual, and return its number of streams."""
        norm = module._modules[stream_proofs.NORM]
        count, hidden = _setting(module, "hc_count"), _setting(module, "hidden_size")
        if _setting(norm, gates.group_size) != hidden or count * hidden != self.width:
            raise Declined
        self.weights[norm_name] = self.parameter(norm, "weight", self.width)
        self.set("eps", _setting(norm, gates.eps, float))
        self.set("style", stream_proofs.STYLE)
        self.products(module, gates.products, prefixes[: len(gates.products)])
        return int(count)

    def input(self, layer: Part, half: Half) -> None:
        """Collect the norm or the gated residual at the start of a half."""
        index = int(half.name == "mlp")
        if half.gates:
            reader = layer._modules[joints.STREAM_READERS[index]]
            self.gated_residual(reader, half.gates, NORMS[index], GATES[index])
        else:
            name = half.layer.mlp_norm if index else "input_layernorm"
            self.norm(half, layer, name, NORMS[index], self.width)

    def norms_and_taps(self, layer: Part, half: Half) -> None:
        """Collect the first half's norms and convolution: everything but its linear layers."""
        mixer = layer._modules[half.name]
        self.input(layer, half)
        if half.name == "self_attn":
            for name, argument in zip(
                ("q_norm", "k_norm", "v_norm"), (*HEAD_NORMS, ""), strict=True
            ):
                if name in half.eps:
                    self.norm(half, mixer, name, argument, _setting(mixer, "head_dim"))
            if half.layer.has_post_norms:
                self.norm(half, layer, POST_NORM_MODULES[0], POST_NORMS[0], self.width)
            return
        conv = mixer._modules["conv1d"]
        if (
            _setting(mixer, "activation", str) != "silu"
            or conv._parameters.get("bias", conv) is not None
        ):
            raise Declined
        gates = (self.parameter(mixer, name, any_float=True) for name in ("A_log", "dt_bias"))
        self.weights |= zip(DELTA_REST, (self.parameter(conv, "weight"), *gates), strict=False)
        self.norm(half, mixer, "norm", DELTA_REST[3], _setting(mixer, "head_v_dim"))
        self.set("head_activation", half.activation)

    def scoring(self, mixer: nn.Module, half: Half) -> None:
        """Collect the soft cap and the sinks, if the layer's attention function uses them."""
        cap = _setting(mixer, half.cap, int | float | None) if half.cap else None
        chosen = implementation(mixer)
        if chosen == "sdpa" and cap is not None and not half.sdpa_ignores_cap:
            raise Declined
        forms = {"eager": half.eager_form, eager.PAGED_ENTRY: eager.Form(has_sinks=True)}
        form = forms.get(chosen) or eager.Form()
        self.set("softcap", cap if form.has_cap else None)
        if form.has_sinks and getattr(mixer, "sinks", None) is not None:
            self.weights["sinks"] = self.parameter(mixer, "sinks", any_float=True)

    def first_half(self, layer: Part, half: Half) -> None:
        mixer, attends = layer._modules[half.name], half.name == "self_attn"
        self.norms_and_taps(layer, half)
        inputs = (QKV if attends else DELTA)[: len(half.products) - 1]
        self.products(mixer, half.products, (*inputs, "out_"))
        if attends:
            if mixer.training and _setting(mixer, "attention_dropout", int | float):
                raise Declined
            if _setting(mixer, "head_dim") > LARGEST_HEAD:
                raise Declined
            self.set("scale", _setting(mixer, "scaling", int | float))
            self.set("gated", half.attention.is_gated)
            self.scoring(mixer, half)
            if not half.attention.borrows:
                self.set("value_norm", half.attention.has_value_norm)

    def after_mlp(self, layer: Part, half: Half) -> None:
        if half.layer.has_post_norms:
            self.norm(half, layer, POST_NORM_MODULES[1], POST_NORMS[1], self.width)
        if half.layer.has_input:
            self.products(layer, INPUT_PRODUCTS, LAYER_INPUT)
            self.norm(half, layer, POST_NORM_MODULES[2], POST_NORMS[2], self.width)
        if half.layer.has_scalar and "layer_scalar" in (*layer.__dict__, *layer._parameters):
            raise Declined  # Each call looks for it among the buffers.

    def stacks(self, module: Any) -> None:
        if not is_quantised(module):
            for name, argument in zip(MATRICES, EXPERTS, strict=True):
                self.weights[argument] = self.parameter(module, name)
        elif isinstance(found := stacks(module), str):
            raise Declined
        else:
            for prefix, stack in zip(STACKS, found[:2], strict=True):
                self.quantised(prefix, stack.parts, found.quantize_input)

    def second_half(self, layer: Part, half: Half) -> None:
        mlp = layer._modules["mlp"]
        self.input(layer, half)
        self.set("activation", half.activation)
        if not half.router:
            self.products(mlp, MLP_PRODUCTS, MLP)
            return self.after_mlp(layer, half)
        router, matrices = mlp._modules["gate"], mlp._modules["experts"]
        self.weights["router_weight"] = self.parameter(router, "weight")
        self.stacks(matrices)
        gate_up = self.weights[EXPERTS[0]]
        if _setting(matrices, "is_transposed"):
            raise Declined
        if not (gate_up.is_cpu or _suit_npu(self.weights)):
            raise Unsuited
        self.set("top_k", _setting(router, "top_k"))
        may_not = half.router == "Qwen3MoeTopKRouter.forward"
        self.set("renormalize", not may_not or bool(_setting(router, "norm_topk_prob")))
        if half.products:
            self.products(mlp._modules["shared_expert"], MLP_PRODUCTS, MLP)
            self.products(mlp, half.products, ("shared_",))
        return None


def collect(
    layer: Part, first: Half, second: Half | None, x: Tensor
) -> tuple[Operands, list[Tensor]]:
    """Return what the op takes of a layer: all of it, its first half, or nothing."""
    take, mixer = Collector(x), layer._modules[first.name]
    try:
        take.first_half(layer, first)
        index = _setting(mixer, "layer_idx")
        most_keys = _most_keys(mixer._modules["indexer"]) if first.attention.has_indexer else 0
    except Declined as error:
        return Operands(None, 0, not isinstance(error, Unsuited)), []
    is_lasting, half = True, (dict(take.weights), dict(take.settings))
    try:
        if second:
            take.second_half(layer, second)
    except Declined as error:
        second, is_lasting = None, not isinstance(error, Unsuited)
        take.weights, take.settings = half
    # `_add_mlp` cannot finish these layers, which have more steps after the MLP.
    if (first.layer.has_scalar or first.layer.has_streams) and not second:
        return Operands(None, 0, is_lasting), []
    weights, names, _ = flattened([Layer(take.weights, ())])
    size, chosen = (
        (_setting(mixer, "head_dim"), implementation(mixer))
        if first.name == "self_attn"
        else (0, "")
    )
    takes_more = first.layer.has_scalar or bool(first.shared_as)
    settings = tuple(take.settings.items())
    rest = first.turning, chosen, takes_more, most_keys, Layer(take.weights, ()).streams
    form = Form(names, settings, bool(second), size, *rest)
    return Operands(form, index, is_lasting), weights
