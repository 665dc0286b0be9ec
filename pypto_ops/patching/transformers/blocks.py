"""Runs a decoder layer on the block ops, when it decodes a few tokens from a dynamic cache."""

from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.quantized import compressed, torchao
from pypto_ops.patching.quantized.stored import Stored
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.rule import Options, Replacement, Rule
from pypto_ops.patching.transformers import growing, joints, layer_proofs, upstream
from pypto_ops.patching.transformers.layer_proofs import Half

OP = "blocks"
# With more rows than this the products take all the time, and the single ops do as well.
MOST_ROWS = 16

ops, _STRIDED = torch.ops.pypto, torch.strided
# The layers that the blocks were written for. Where their code is unknown, the report says so.
_FAMILIES = "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"
_LAYERS = {f"{family}DecoderLayer" for family in (*_FAMILIES, "Qwen3_5", "Qwen3_5Moe")}
# What a delta rule's step asks of the cache and of its layer, apart from the update of its state.
_QUERIES = "has_previous_state", "get_conv_state", "get_recurrent_state", "is_recording_past"


class _Declined(Exception):
    """This call must run on the parts. Nothing has been written yet."""


class _Operands:
    """Collects a block's operands from its modules, if they suit the hidden states `x`.

    It reads their `__dict__`, which is several times faster than their attributes.
    """

    def __init__(self, x: Tensor) -> None:
        self.dtype, self.device = x.dtype, None if x.is_cpu else x.device

    def is_here(self, tensor: Tensor) -> bool:
        return tensor.is_cpu if self.device is None else tensor.device == self.device

    def parameter(self, attributes: dict[str, Any], name: str, size: int | None = None) -> Any:
        """A vector must have this `size`. Stock code would broadcast one of a single element."""
        tensor = attributes["_parameters"].get(name)
        if type(tensor) is not nn.Parameter or tensor.dtype is not self.dtype or name in attributes:
            raise _Declined
        if tensor.layout is not _STRIDED or not self.is_here(tensor):
            raise _Declined
        if size is not None and tensor.shape != (size,):
            raise _Declined
        return tensor

    def products(self, parent: Any, names: tuple[str, ...]) -> tuple[list[Any], list[Any]]:
        """Return four for each linear layer, and whether each quantised one rounds its inputs."""
        operands: list[Any] = []
        rounds: list[bool | None] = []
        children = parent.__dict__["_modules"]
        for name in names:
            stored = _quantised(module := children.get(name))
            if stored is None:
                operands += self.parameter(module.__dict__, "weight"), None, None
            elif isinstance(stored, str) or not self.is_here(stored.weight):
                raise _Declined
            else:
                operands += stored[:3]
            if module.__dict__["_parameters"].get("bias", False) is None:
                operands.append(None)
            else:
                operands.append(self.parameter(module.__dict__, "bias", len(operands[-3])))
            rounds.append(stored and stored.quantize_input)
        return operands, rounds

    def norms(self, half: Half, *norms: tuple[Any, str, int]) -> tuple[list[Tensor], float]:
        """Return the weights of norms, each given by its parent, name and size, and their eps."""
        weights, eps = [], []
        for parent, name, size in norms:
            attributes = parent.__dict__["_modules"][name].__dict__
            weights.append(self.parameter(attributes, "weight", size))
            eps.append(attributes.get(half.eps[name]))
        if type(eps[0]) is not float or eps.count(eps[0]) != len(eps):
            raise _Declined
        return weights, eps[0]


def _quantised(module: Any) -> Stored | str | None:
    """Return a linear layer's quantised operands, None if it is plain, or why to call it."""
    if (why := guards.why_called(module, nn.Linear)) is not None:
        return (module is not None and compressed.operands(module)) or why
    if type(weight := module.__dict__["_parameters"].get("weight")) is nn.Parameter:
        return None
    return torchao.operands(weight, None) or "has a quantised or special weight"


def _rounding(rounds: list[bool | None]) -> bool:
    """Return the one setting that an op has for these layers. None stands for either."""
    if True in rounds and False in rounds:
        raise _Declined
    return True in rounds


def _is_table(table: Any, x: Tensor, channels: int) -> bool:
    batch, tokens, _ = x.shape
    shapes = (1, tokens, channels), (batch, tokens, channels)
    return type(table) is Tensor and table.dtype is x.dtype and table.shape in shapes


def _attend(layer: Any, half: Half, x: Tensor, mask: Any, tables: Any, cache: Any) -> Tensor:
    attention, (batch, tokens, width) = layer._modules["self_attn"], x.shape
    take, past = _Operands(x), growing.growable_layer(cache, attention.layer_idx, x)
    if past is None or tables is None:
        raise _Declined
    (cos, sin), size, shape = tables, attention.head_dim, past.keys.shape
    if not (
        (tokens == 1 if mask is None else type(mask) is Tensor and mask.dtype is torch.bool)
        and not (attention.training and attention.attention_dropout)
        and shape == past.values.shape
        and (shape[0], shape[3]) == (batch, size)
        and _is_table(cos, x, cos.shape[-1] if half.turns_part else size)
        and (sin.shape, sin.dtype) == (cos.shape, cos.dtype)
    ):
        raise _Declined
    operands, rounds = take.products(attention, half.products)
    heads = (
        [(attention, "q_norm", size), (attention, "k_norm", size)] if half.has_head_norms else []
    )
    (norm, *head_norms), eps = take.norms(half, (layer, "input_layernorm", width), *heads)
    options = *(head_norms or (None, None)), half.is_gated, eps, half.style, _rounding(rounds[:3])

    keys, values = growing.extended(past, tokens)
    target = keys, values, shape[2]
    if not x.is_cpu:  # PyPTO takes contiguous tensors only.
        (key_buffer, start), (value_buffer, other) = map(growing.whole_buffer, (keys, values))
        if (start, key_buffer.shape) != (other, value_buffer.shape):
            raise _Declined
        target = key_buffer, value_buffer, start + shape[2]
    query, gate = ops.qkv_block.default(x, norm, *operands[:12], cos, sin, *target, *options)
    keys, values = growing.commit(past, keys, values, tokens)
    out = ops.attention.default(query, keys, values, mask, False, attention.scaling)
    # One token's heads are in order as they are.
    out = (out if tokens == 1 else out.transpose(1, 2)).reshape(batch, tokens, -1)
    gate = gate if half.is_gated else None
    return ops.output_block.default(out, x, *operands[12:], gate, bool(rounds[3]))


def _state_facts(name: str, cls: Any) -> list[Fact]:
    methods = [each for each in (*_QUERIES, "increase_count") if hasattr(cls, each)]
    facts = upstream.relied_on(name, getattr(cls, "update_recurrent_state", None))
    facts += (fact for each in methods for fact in followed(getattr(cls, each)))
    return [*facts, *(guards.member(cls, each) for each in (*methods, "update_recurrent_state"))]


def _cache_facts(cls: Any) -> list[Fact]:
    return _state_facts("Cache.update_recurrent_state", cls)


def _layer_facts(cls: Any) -> list[Fact]:
    return _state_facts("LinearAttentionLayer.update_recurrent_state", cls)


def _first(value: Any) -> Any:
    """From transformers 5.14 on, a layer of the cache may have several states."""
    return value[0] if isinstance(value, dict) else value


def _states(cache: Any, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the states of the convolution and the recurrence, if they may be written in place."""
    if guards.proven(_cache_facts, type(cache)).fails(None) or index >= len(cache.layers):
        raise _Declined
    past = cache.layers[index]
    if guards.proven(_layer_facts, type(past)).fails(None) or getattr(past, "record_past", False):
        raise _Declined
    if "update_recurrent_state" in cache.__dict__ or "update_recurrent_state" in past.__dict__:
        raise _Declined
    conv_state, state = _first(past.conv_states), _first(past.recurrent_states)
    if not (_first(past.has_previous_state) and type(conv_state) is type(state) is Tensor):
        raise _Declined
    wide = torch.float64 if x.dtype is torch.float64 else torch.float32
    if (conv_state.dtype, state.dtype) != (x.dtype, wide):
        raise _Declined
    return conv_state, state


def _recur(layer: Any, half: Half, x: Tensor, mask: Any, tables: Any, cache: Any) -> Tensor:
    delta = layer._modules["linear_attn"]
    take, conv = _Operands(x), delta._modules["conv1d"]
    if (
        x.shape[1] != 1
        or mask is not None
        or delta.activation != "silu"
        or conv._parameters.get("bias", x) is not None
    ):
        raise _Declined
    conv_state, state = _states(cache, delta.layer_idx, x)
    taps = take.parameter(conv.__dict__, "weight").squeeze(1)
    if taps.shape != conv_state.shape[1:]:
        raise _Declined
    operands, rounds = take.products(delta, half.products)
    norms = (layer, "input_layernorm", x.shape[2]), (delta, "norm", delta.head_v_dim)
    (norm, head_norm), eps = take.norms(half, *norms)
    rest = taps, delta.A_log, delta.dt_bias, head_norm, conv_state, state, eps, half.style
    out = ops.delta_block.default(x, norm, *operands[:16], *rest, _rounding(rounds[:4]))
    if hasattr(cache, "increase_count"):
        cache.increase_count(delta.layer_idx, 0)
    return ops.output_block.default(out, x, *operands[16:], None, bool(rounds[4]))


def _mlp_block(layer: Any, half: Half, x: Tensor) -> Tensor | None:
    take = _Operands(x)
    try:
        operands, rounds = take.products(layer._modules["mlp"], half.products)
        (norm,), eps = take.norms(half, (layer, "post_attention_layernorm", x.shape[2]))
        rounding = _rounding(rounds)
    except _Declined:
        return None
    return ops.mlp_block.default(x, norm, *operands, eps, half.style, rounding)


def _feed_forward(layer: Any, half: Half | None, x: Tensor) -> Tensor:
    if half and not half.check.fails(layer) and (out := _mlp_block(layer, half, x)) is not None:
        return out
    out = layer.mlp(layer.post_attention_layernorm(x))
    return x + (out[0] if isinstance(out, tuple) else out)


def _why_not_norms(layer: Any, half: Half) -> str | None:
    """Ask for the report what a call would find about the norms and the convolution."""
    mixer, weight = layer._modules[half.name], layer.input_layernorm.weight
    size = mixer.head_dim if half.name == "self_attn" else mixer.head_v_dim
    inner = [(mixer, name, size) for name in half.eps if name != "input_layernorm"]
    take = _Operands(weight)
    try:
        take.norms(half, (layer, "input_layernorm", weight.shape[-1]), *inner)
        if half.name == "linear_attn":
            take.parameter(mixer.conv1d.__dict__, "weight")
    except _Declined:
        return "the blocks do not take its eps, or a weight of its norms or its convolution"
    return None


def _is_wanted(layer: Any, half: Half, x: Tensor, is_named: bool) -> bool:
    if is_named or x.is_cpu:
        return True
    is_plain = all(type(w) is nn.Parameter and w.dtype is x.dtype for w in layer.parameters())
    is_plain = is_plain and half.name == "self_attn"
    return policy.uses(OP, x, is_named, rows=x.shape[0] * x.shape[1], is_plain=is_plain)


class Blocks(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        parts = module._modules.keys()
        has_rest = parts >= {"input_layernorm", "post_attention_layernorm", "mlp"}
        return has_rest and not parts.isdisjoint(joints.MIXERS)

    def obstacle(self, module: nn.Module) -> str | None:
        kinds = layer_proofs.ATTENTION_PRODUCTS, layer_proofs.DELTA_PRODUCTS
        for mixer, names in zip(joints.MIXERS, kinds, strict=True):
            parts = getattr(module._modules.get(mixer), "_modules", {})
            for name in (name for name in names if name in parts):
                if isinstance(why := _quantised(parts[name]), str):
                    return f"its {mixer}.{name} {why}"
        return None

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """A layer that cannot use the blocks still runs on our ops, so most are not told."""
        is_ours = declared_class(type(module)).__name__ in _LAYERS
        return is_ours and isinstance(failure, upstream.UnknownCode)

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        first, second = layer_proofs.first_half(module), layer_proofs.second_half(module)
        mix = _attend if first.name == "self_attn" else _recur
        parameters = source.parameters(declared_class(type(module)).forward)
        cache_name = next(name for name in joints.CACHE_NAMES if name in parameters)

        def forward(
            self: Any, x: Any = None, /, *more: Any, attention_mask: Any = None,
            position_embeddings: Any = None, **keywords: Any,
        ) -> Any:  # fmt: skip
            cache = keywords.pop(cache_name, None)
            if cache is None or not growing.is_plain_inference() or more or type(x) is not Tensor:
                return NotImplemented
            if len(shape := x.shape) != 3 or not 0 < shape[0] * shape[1] <= MOST_ROWS:
                return NotImplemented
            for name in keywords.keys() - joints.IDLE_KEYWORDS:
                if keywords[name] is not None:
                    return NotImplemented
            if torch._C._is_any_autocast_enabled() or first.check.fails(self):
                return NotImplemented
            if not _is_wanted(self, first, x, options.any_device):
                return NotImplemented
            try:
                x = mix(self, first, x, attention_mask, position_embeddings, cache)
            except _Declined:
                return NotImplemented
            return _feed_forward(self, second, x)

        return Replacement(forward, Check([*first.check.facts, guards.asks(_why_not_norms, first)]))
