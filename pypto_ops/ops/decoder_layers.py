"""A run of whole decoder layers for a few tokens, with their caches written in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.op import Function
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops import (
    _attention_reference,
    _layer_samples,
    delta_block,
    mlp_block,
    moe_experts,
    moe_route,
    output_block,
    paged_attention,
    qkv_block,
    rms_norm,
)
from pypto_ops.ops import _blocks as blocks
from pypto_ops.ops._common import check, check_dtype, check_shape, check_writable, widen
from pypto_ops.ops._layers import (
    DELTA,
    DELTA_REST,
    EXPERTS,
    HEAD_NORMS,
    MLP,
    QKV,
    Layer,
    Settings,
    layers_of,
)


def _qkv_arguments(
    layer: Layer, at: Settings, caches: Sequence[Tensor], position: int
) -> list[Any]:
    """Those of `qkv_block` after x."""
    inputs = layer.weights["norm_weight"], *layer.operands(*QKV), at.cos, at.sin, *caches, position
    norms = map(layer.weights.get, HEAD_NORMS)
    return [*inputs, *norms, at.gated, at.eps, at.style, at.quantize_input]


def _delta_arguments(layer: Layer, at: Settings, state: Tensor) -> list[Any]:
    """Those of `delta_block` after x."""
    taps, *rest = map(layer.weights.__getitem__, DELTA_REST)
    taps = taps[:, 0] if taps.dim() == 3 and taps.shape[1] == 1 else taps
    inputs = layer.weights["norm_weight"], *layer.operands(*DELTA), taps, *rest
    return [*inputs, layer.caches[0], state, at.eps, at.style, at.quantize_input]


def _mlp_arguments(layer: Layer, at: Settings) -> list[Any]:
    """Those of `mlp_block` after x."""
    norm_weight = layer.weights["mlp_norm_weight"]
    return [norm_weight, *layer.operands(*MLP), at.eps, at.style, at.quantize_input]


def _new_rows(x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the keys and values of x, before they go into a paged cache."""
    shape = x.shape[0], cache.shape[2], x.shape[1], cache.shape[3]
    return x.new_zeros(shape), x.new_zeros(shape)


def _by_token(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(0, 1)


def _attend(x: Tensor, layer: Layer, at: Settings) -> tuple[Tensor, Tensor]:
    key_cache, value_cache = layer.caches
    caches, tokens, keys = (key_cache, value_cache), x.shape[1], key_cache.shape[2]
    if at.is_paged:
        key, value = new = _new_rows(x, key_cache)
        query, gate = qkv_block.reference(x, *_qkv_arguments(layer, at, new, 0))
        paged_attention.write_reference(*caches, _by_token(key), _by_token(value), at.paging.slots)
        _, table, lengths, starts = at.paging
        out = paged_attention.reference(_by_token(query), *caches, table, lengths, starts, at.scale)
        return out.flatten(1).unflatten(0, x.shape[:2]), gate
    query, gate = qkv_block.reference(x, *_qkv_arguments(layer, at, caches, keys - tokens))
    mask = at.mask
    if mask is None:
        mask = x.new_ones(tokens, keys, dtype=torch.bool).tril(keys - tokens)
    if torch.is_grad_enabled():  # Autograd saves them, and the next call writes to them again.
        caches = key_cache.clone(), value_cache.clone()
    out = _attention_reference.reference(query, *caches, mask, False, at.scale)
    return out.transpose(1, 2).flatten(2), gate


def _recur(x: Tensor, layer: Layer, at: Settings) -> Tensor:
    states = layer.caches[1]
    if states.dim() == 4:
        return delta_block.reference(x, *_delta_arguments(layer, at, states))
    state, results = states[0].clone(), []
    for token in range(x.shape[1]):
        state = state.clone()  # Autograd has saved the last one.
        results.append(
            delta_block.reference(x[:, token, None], *_delta_arguments(layer, at, state))
        )
        states[token + 1] = state
    return torch.cat(results, 1)


def _mix_experts(x: Tensor, layer: Layer, at: Settings, experts: Function) -> Tensor:
    normed = rms_norm.reference(x, layer.weights["mlp_norm_weight"], at.eps, at.style)
    logits = layer.projection("router_").reference(normed, at.quantize_input)
    shares, chosen = moe_route.reference(widen(logits), at.top_k, "softmax", at.renormalize, None)
    matrices = map(layer.weights.__getitem__, EXPERTS)
    out = experts(normed, chosen, shares, *matrices, None, "silu")
    if layer.has_mlp:
        share = layer.projection("shared_").reference(normed, at.quantize_input).sigmoid()
        shared = mlp_block.mlp(normed, [*map(layer.projection, MLP)], at.quantize_input)
        out = out + share * shared
    return x + out


def reference(
    x: Tensor,
    weights: Sequence[Tensor],
    names: str,
    caches: Sequence[Tensor],
    *rest: Any,
    experts: Function = moe_experts.reference,
) -> Tensor:
    """The ONNX exporter gives `experts` a form whose shapes do not depend on the routing."""
    at = Settings.of(*rest)
    for layer in layers_of(weights, names, caches) if x.numel() else ():
        mixed, gate = _attend(x, layer, at) if layer.attends else (_recur(x, layer, at), None)
        gate = gate if at.gated else None
        x = output_block.reference(mixed, x, *layer.projection("out_"), gate, at.quantize_input)
        if layer.has_experts:
            x = _mix_experts(x, layer, at, experts)
        elif layer.has_mlp:
            x = mlp_block.reference(x, *_mlp_arguments(layer, at))
    return x if x.numel() else x.clone()


def _check_paging(x: Tensor, layer: Layer, at: Settings) -> int:
    check(at.mask is None, lambda: "mask must be None with a paged cache")
    for name in ("block_table", "lengths"):
        check(getattr(at.paging, name) is not None, lambda name=name: f"slots needs {name}")  # type: ignore[misc]
    key_cache, value_cache = layer.caches
    paged_attention.check_caches(key_cache, value_cache)
    check_dtype(key_cache, "key_cache", x.dtype)
    check_shape(value_cache, "value_cache", key_cache.shape)
    new = _new_rows(x, key_cache)
    check_shape(at.paging.slots, "slots", [x.shape[0] * x.shape[1]])
    rows = _by_token(new[0])
    paged_attention.write_fake(key_cache, value_cache, rows, rows, at.paging.slots)
    query, _ = qkv_block.fake(x, *_qkv_arguments(layer, at, new, 0))
    paged_attention.fake(_by_token(query), key_cache, value_cache, *at.paging[1:], at.scale)
    return int(query.shape[1])


def _check_attention(x: Tensor, layer: Layer, at: Settings) -> int:
    """Returns the features of its result."""
    for name, table in (("cos", at.cos), ("sin", at.sin)):
        check(table is not None, lambda name=name: f"attention needs {name}")  # type: ignore[misc]
    key_cache, (batch, tokens, _) = layer.caches[0], x.shape
    if at.is_paged:
        return _check_paging(x, layer, at) * key_cache.shape[3]
    check(
        key_cache.dim() != 4 or key_cache.shape[2] >= tokens,
        lambda: (
            f"key_cache must have a row for each of {tokens} tokens, got {list(key_cache.shape)}"
        ),
    )
    query, _ = qkv_block.fake(x, *_qkv_arguments(layer, at, layer.caches, 0))
    heads, (_, key_heads, keys, size) = query.shape[1], key_cache.shape
    check(
        heads % key_heads == 0,
        lambda: f"key_cache has {key_heads} heads, which does not divide the {heads} of q_weight",
    )
    paged_attention.check_head_size(key_cache, "key_cache")
    if at.mask is not None:
        shared = at.mask.dim() == 4 and at.mask.shape[0] == 1
        blocks.check_like(at.mask, "mask", torch.bool, [1 if shared else batch, 1, tokens, keys])
    return heads * size


def _check_delta(x: Tensor, layer: Layer, at: Settings) -> int:
    """Returns the features of its result."""
    check(not at.is_paged, lambda: "slots must be None for a layer with the delta rule")
    state = layer.caches[1]
    if state.dim() == 5:
        check_shape(state, "state", [x.shape[1] + 1, *state.shape[1:]])
        check_writable(state, "state")
        state = state[0]
    return delta_block.fake(x, *_delta_arguments(layer, at, state)).shape[2]


def _check_experts(x: Tensor, layer: Layer, at: Settings) -> None:
    hidden, (gate_up, down) = x.shape[2], map(layer.weights.__getitem__, EXPERTS)
    count = layer.projection("router_").check("router_", x.dtype, hidden, at.quantize_input)
    check(
        1 <= at.top_k <= count,
        lambda: f"top_k must be between 1 and the {count} experts, got {at.top_k}",
    )
    inner = max(down.shape[-1], 1) if down.dim() else 1
    blocks.check_like(down, EXPERTS[1], x.dtype, [count, hidden, inner])
    blocks.check_like(gate_up, EXPERTS[0], x.dtype, [count, 2 * inner, hidden])
    if layer.has_mlp:
        rows = layer.projection("shared_").check("shared_", x.dtype, hidden, at.quantize_input)
        blocks.check_features("shared_", rows, 1)


def _check_layer(x: Tensor, layer: Layer, at: Settings) -> None:
    depth = (_check_attention if layer.attends else _check_delta)(x, layer, at)
    features = layer.projection("out_").check("out_", x.dtype, depth, at.quantize_input)
    blocks.check_features("out_", features, x.shape[2])
    if layer.has_mlp or layer.has_experts:
        blocks.check_like(layer.weights["mlp_norm_weight"], "mlp_norm_weight", x.dtype, x.shape[2:])
    if layer.has_mlp:
        mlp_block.fake(x, *_mlp_arguments(layer, at))
    if layer.has_experts:
        _check_experts(x, layer, at)


def _fake(
    x: Tensor, weights: Sequence[Tensor], names: str, caches: Sequence[Tensor], *rest: Any
) -> Tensor:
    at = Settings.of(*rest)
    blocks.check_input(x, by_sequence=True)
    for name, given in at.paging._asdict().items():
        check(at.is_paged or given is None, lambda name=name: f"{name} needs slots")  # type: ignore[misc]
    checked = set()
    for index, layer in enumerate(layers_of(weights, names, caches)):
        # Before a launch, like tensors come as one object, so that like layers are checked once.
        kind = *layer.weights, *map(id, layer.weights.values()), *map(id, layer.caches)
        if kind in checked:
            continue
        checked.add(kind)
        try:
            _check_layer(x, layer, at)
        except RuntimeError as error:
            error.args = (f"in layer {index}, {error}",)
            raise
    return x.new_empty(x.shape)


def _flops(
    x: Tensor, weights: Sequence[Tensor], names: str, caches: Sequence[Tensor], *rest: Any
) -> int:
    """A paged sequence counts as filling its row of the block table."""
    at, (batch, tokens, hidden), each = Settings.of(*rest), x.shape, 0
    for layer in layers_of(weights, names, caches):
        rows = {name[:-6]: len(w) for name, w in layer.weights.items() if name.endswith("_weight")}
        inputs = *QKV, *DELTA, "gate_", "up_", "router_", "shared_"
        each += hidden * (sum(rows.get(prefix, 0) for prefix in inputs) + rows.get("gate_", 0))
        first, second = layer.caches
        if layer.attends:
            width = rows["q_"] // (1 + at.gated)
            keys = (
                at.paging.block_table.shape[1] * first.shape[1] if at.is_paged else first.shape[2]
            )
            each += width * (hidden + 2 * keys)
        else:
            taps = layer.weights["conv_weight"].numel()
            each += rows["z_"] * (hidden + 3 * second.shape[-2]) + taps
        if layer.has_experts:
            each += 3 * at.top_k * layer.weights[EXPERTS[1]].shape[1:].numel()
    return 2 * batch * tokens * each


define_op(
    "pypto::decoder_layers(Tensor x, Tensor[] weights, str names, Tensor(a!)[] caches,"
    " Tensor? cos=None, Tensor? sin=None, Tensor? mask=None, Tensor? slots=None,"
    " Tensor? block_table=None, Tensor? lengths=None, Tensor? query_starts=None,"
    ' float? scale=None, bool gated=False, float eps=1e-6, str style="cast_first",'
    " bool quantize_input=False, int top_k=1, bool renormalize=True) -> Tensor",
    reference=reference,
    fake=_fake,
    npu=host_wrapper("decoder_layers", "decoder_layers"),
    samples=_layer_samples.samples,
    bad_samples=_layer_samples.bad_samples,
    axes=f"{', '.join('*' * 10)} -> *",
    flops=_flops,
    workload=_layer_samples.workload,
)
