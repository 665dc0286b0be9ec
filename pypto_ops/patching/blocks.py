"""Runs a decoder layer on the block ops, when it decodes a few tokens from a dynamic cache."""

import contextlib
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pypto_ops.patching import growing, guards, layer_proofs, quantized, source
from pypto_ops.patching.formulas import TAKEOVERS, Takeover
from pypto_ops.patching.layer_proofs import Half

OP = "blocks"
# With more rows than this the products take all the time, and the single ops do as well.
MOST_ROWS = 16

ops, F, builtin = torch.ops.pypto, nn.functional, torch._C._nn
_HALVES: WeakKeyDictionary[nn.Module, tuple[Half, Half | None]] = WeakKeyDictionary()
# Keywords that reach a layer, and that neither SDPA nor the delta rule looks at.
_IDLE_KEYWORDS = {"position_ids", "use_cache", "output_hidden_states", "output_router_logits"}


class _Declined(Exception):
    """This call must run on the parts. Nothing has been written yet."""


def _why_called(layer: Any, half: Half) -> str | None:
    """Return why the modules of `half` must be called after all, if they must."""
    for path, known in half.bypassed.items():
        module = layer
        for name in path:
            module = module._modules.get(name)
        if module is None:
            return f"its {'.'.join(path)} was replaced"
        if (why := guards.why_call(module, known)) and not _only_captures(module, known):
            return f"its {'.'.join(path)} {why}"
        if "_kernel_funcs" in module.__dict__ and guards.is_kernelized(module):
            return f"the kernels package replaced part of its {'.'.join(path)}"
    is_same = F.linear is builtin.linear and half.holds(layer)
    return None if is_same else "a function that it calls was replaced"


def _only_captures(module: Any, known: Any) -> bool:
    """transformers leaves a hook on each attention layer once any output has been asked for. It
    collects attention's weights, and SDPA has none."""
    hooks = module._forward_hooks
    names = {(getattr(h, "__module__", ""), getattr(h, "__name__", "")) for h in hooks.values()}
    if names != {("transformers.utils.output_capturing", "output_capturing_hook")}:
        return False
    bare = object.__new__(type(module))
    vars(bare).update(vars(module), _forward_hooks={})
    return "q_proj" in module._modules and guards.why_call(bare, known) is None


def _tensor(module: Any, name: str, x: Tensor) -> Any:
    tensor = module._parameters.get(name)
    if type(tensor) is not nn.Parameter or tensor.dtype is not x.dtype or tensor.device != x.device:
        raise _Declined
    return tensor


def _products(parent: Any, half: Half, x: Tensor) -> tuple[list[Any], list[Any]]:
    """Return four operands for each linear layer, and whether each quantised one rounds inputs."""
    operands: list[Any] = []
    rounds: list[bool | None] = []
    for name, known in half.products.items():
        module = parent._modules[name]
        tensors, why = module._parameters, guards.why_call(module, known)
        weight, bias = tensors.get("weight"), tensors.get("bias", False)
        if not why and type(weight) is nn.Parameter and weight.layout is torch.strided:
            operands += _tensor(module, "weight", x), None, None
            rounds.append(None)
        elif (
            stored := quantized.stored_operands(module, why)
        ) and stored.weight.device == x.device:
            operands += stored[:3]
            rounds.append(stored.quantize_input)
        else:
            raise _Declined
        operands.append(None if bias is None else _tensor(module, "bias", x))
    return operands, rounds


def _same(values: list[Any], default: Any = False) -> Any:
    """Return the one setting that an op has for these parts. None stands for any."""
    distinct = set(values) - {None}
    if len(distinct) > 1:
        raise _Declined
    return distinct.pop() if distinct else default


def _norms(half: Half, x: Tensor, *norms: tuple[Any, str]) -> tuple[list[Tensor], float]:
    """Return the weights of norms, each given by its parent and its name, and their one eps."""
    weights, eps = [], []
    for parent, name in norms:
        norm = parent._modules[name]
        weights.append(_tensor(norm, "weight", x))
        eps.append(getattr(norm, half.eps[name]))
    return weights, _same(eps, None)


def _uses_sdpa(attention: Any, half: Half) -> bool:
    # Reading a config's attribute goes through two layers of Python.
    name = attention.config.__dict__.get("_attn_implementation_internal")
    found = half.scope["ALL_ATTENTION_FUNCTIONS"].get(name)
    is_stock = found is layer_proofs.stock_sdpa() is not None
    return is_stock and F.scaled_dot_product_attention is builtin.scaled_dot_product_attention


def _is_table(table: Any, x: Tensor, channels: int) -> bool:
    shapes = (1, x.shape[1], channels), (*x.shape[:2], channels)
    return type(table) is Tensor and table.dtype is x.dtype and table.shape in shapes


def _attend(layer: Any, half: Half, x: Tensor, mask: Any, tables: Any, cache: Any) -> Tensor:
    attention, (batch, tokens, _) = layer._modules["self_attn"], x.shape
    past = growing.growable_layer(cache, attention.layer_idx, x)
    if past is None or tables is None or not _uses_sdpa(attention, half):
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
    operands, rounds = _products(attention, half, x)
    heads = [(attention, "q_norm"), (attention, "k_norm")] if half.has_head_norms else []
    (norm, *head_norms), eps = _norms(half, x, (layer, "input_layernorm"), *heads)
    options = *(head_norms or (None, None)), half.is_gated, eps, half.style, _same(rounds[:3])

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
    out, gate = out.transpose(1, 2).flatten(2), gate if half.is_gated else None
    return ops.output_block.default(out, x, *operands[12:], gate, bool(rounds[3]))


def _states(cache: Any, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the states of the convolution and the recurrence, if they may be written in place."""
    update = getattr(type(cache), "update_recurrent_state", None)
    if source.stock_digest(update) != layer_proofs.CACHE_UPDATE or cache.is_recording_past(index):
        raise _Declined
    update = getattr(type(cache.layers[index]), "update_recurrent_state", None)
    if source.stock_digest(update) != layer_proofs.STATE_UPDATE:
        raise _Declined
    conv_state, state = cache.get_conv_state(index), cache.get_recurrent_state(index)
    if type(conv_state) is not Tensor or type(state) is not Tensor:
        raise _Declined
    wide = torch.float64 if x.dtype is torch.float64 else torch.float32
    if (conv_state.dtype, state.dtype) != (x.dtype, wide):
        raise _Declined
    return conv_state, state


def _recur(layer: Any, half: Half, x: Tensor, mask: Any, tables: Any, cache: Any) -> Tensor:
    delta = layer._modules["linear_attn"]
    conv = delta._modules["conv1d"]
    if x.shape[1] != 1 or mask is not None or delta.activation != "silu" or conv.bias is not None:
        raise _Declined
    conv_state, state = _states(cache, delta.layer_idx, x)
    taps = _tensor(conv, "weight", x).squeeze(1)
    if taps.device != x.device or taps.shape != conv_state.shape[1:]:
        raise _Declined
    operands, rounds = _products(delta, half, x)
    (norm, head_norm), eps = _norms(half, x, (layer, "input_layernorm"), (delta, "norm"))
    rest = taps, delta.A_log, delta.dt_bias, head_norm, conv_state, state, eps, half.style
    out = ops.delta_block.default(x, norm, *operands[:16], *rest, _same(rounds[:4]))
    cache.increase_count(delta.layer_idx, 0)
    return ops.output_block.default(out, x, *operands[16:], None, bool(rounds[4]))


def _feed_forward(layer: Any, half: Half | None, x: Tensor) -> Tensor:
    with contextlib.suppress(_Declined):
        if half is None or _why_called(layer, half):
            raise _Declined
        operands, rounds = _products(layer._modules["mlp"], half, x)
        (norm,), eps = _norms(half, x, (layer, "post_attention_layernorm"))
        return ops.mlp_block.default(x, norm, *operands, eps, half.style, _same(rounds))
    out = layer.mlp(layer.post_attention_layernorm(x))
    return x + (out[0] if isinstance(out, tuple) else out)


def _wins_on_npu(layer: Any, x: Tensor) -> bool:
    """The cost model shows a gain for one token through an attention layer with plain weights."""
    if x.shape[:2] != (1, 1) or "self_attn" not in layer._modules:
        return False
    return all(type(w) is nn.Parameter and w.dtype is x.dtype for w in layer.parameters())


def _forward(
    self: Any, x: Any = None, /, *more: Any, attention_mask: Any = None,
    position_embeddings: Any = None, cache: Any = None, **keywords: Any,
) -> Any:  # fmt: skip
    if not growing.is_plain_inference() or cache is None or more or type(x) is not Tensor:
        return NotImplemented
    if x.dim() != 3 or not 0 < x.shape[0] * x.shape[1] <= MOST_ROWS:
        return NotImplemented
    if not (x.is_cpu or vars(self)[guards.PLAN].options.any_device or _wins_on_npu(self, x)):
        return NotImplemented
    if any(keywords[name] is not None for name in keywords.keys() - _IDLE_KEYWORDS):
        return NotImplemented
    first, second = _HALVES.get(self, (None, None))
    if first is None or torch.is_autocast_enabled(x.device.type) or _why_called(self, first):
        return NotImplemented
    try:
        mix = _attend if first.name == "self_attn" else _recur
        x = mix(self, first, x, attention_mask, position_embeddings, cache)
    except _Declined:
        return NotImplemented
    return _feed_forward(self, second, x)


def _obstacle(layer: Any) -> str | None:
    try:
        half = layer_proofs.first_half(layer)
    except source.Unreadable as error:
        return str(error)
    mixer = layer._modules[half.name]
    if half.name == "self_attn" and not _uses_sdpa(mixer, half):
        return "its attention is not transformers' own 'sdpa'"
    for name, known in half.products.items():
        module = mixer._modules[name]
        why = guards.why_call(module, known)
        if not why and type(module._parameters.get("weight")) is not nn.Parameter:
            why = "has a quantised or special weight"
        if why and not quantized.can_bypass(module, guards.why_call(module, known)):
            return f"its {half.name}.{name} {why}"
    return _why_called(layer, half)


def _attach(layer: Any, is_on: bool) -> None:
    if is_on:
        _HALVES[layer] = layer_proofs.first_half(layer), layer_proofs.second_half(layer)
    else:
        _HALVES.pop(layer, None)


TAKEOVERS.append(
    Takeover(OP, lambda m: bool(layer_proofs.mixer_name(m)), _obstacle, _forward, _attach)
)
