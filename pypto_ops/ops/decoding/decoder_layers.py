"""A run of whole decoder layers for a few tokens, with their caches written in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.op import Function
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.attention import _attention_reference, attention, paged_attention
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.decoding import _layer_samples, delta_block, mlp_block, qkv_block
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
    Paging,
    Settings,
    layers_of,
)
from pypto_ops.ops.experts import moe_route
from pypto_ops.ops.experts._experts import Mixture, checked_inner, gated, mix_experts
from pypto_ops.ops.hyper_connections import gated_residual, inject_streams
from pypto_ops.ops.hyper_connections._streams import checked_width
from pypto_ops.ops.norms import gated_rms_norm, rms_norm
from pypto_ops.ops.shared.common import check, check_dtype, check_shape, check_writable, widen

ACTIVATIONS = "silu", "gelu", "gelu_tanh"


def _qkv_arguments(
    layer: Layer, at: Settings, caches: Sequence[Tensor], position: int
) -> list[Any]:
    """Those of `qkv_block.after_norm` after x."""
    inputs = [*map(layer.projection, layer.qkv)], at.cos, at.sin, *caches, position
    norms = map(layer.weights.get, HEAD_NORMS)
    return [*inputs, *norms, at.gated, at.eps, at.style, at.quantize_input]


def _delta_operands(layer: Layer, state: Tensor) -> list[Any]:
    """The arguments of `delta_block.after_norm` from its projections to its states."""
    taps, *rest = map(layer.weights.__getitem__, DELTA_REST)
    taps = taps[:, 0] if taps.dim() == 3 and taps.shape[1] == 1 else taps
    return [[*map(layer.projection, DELTA)], taps, *rest, layer.caches[0], state]


def _new_rows(x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Buffers for the keys and values of x, before they go into a paged cache."""
    shape = x.shape[0], cache.shape[2], x.shape[1], cache.shape[3]
    return x.new_zeros(shape), x.new_zeros(shape)


def _by_token(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(0, 1)


def _scoring(layer: Layer, at: Settings) -> tuple[Any, ...]:
    """The last arguments of `attention` and of `paged_attention`."""
    return at.window, layer.weights.get("sinks"), at.softcap


def _queries(
    x: Tensor, layer: Layer, at: Settings, caches: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Also writes the layer's keys and values, if it has any, as the caches' last rows."""
    first, size = caches[0].shape[2] - x.shape[1], caches[0].shape[3]
    if layer.borrows:
        product = layer.projection("q_").reference(x, at.quantize_input)
        rotary = layer.weights.get(HEAD_NORMS[0]), at.cos, at.sin, at.eps, at.style
        return qkv_block.queries(product, size, at.gated, *rotary)
    results = qkv_block.after_norm(x, *_qkv_arguments(layer, at, caches, first))
    if at.value_norm:
        values = caches[1].narrow(2, first, x.shape[1])
        values.copy_(rms_norm.reference(values.clone(), None, at.eps, at.style))
    return results


def _attend_to_pages(x: Tensor, layer: Layer, at: Settings) -> tuple[Tensor, Tensor]:
    (slots, *sequences), new = at.paging, _new_rows(x, layer.caches[0])
    query, gate = _queries(x, layer, at, new)
    (key_cache, value_cache), (key, value) = layer.keys_and_values, map(_by_token, new)
    paged_attention.write_reference(key_cache, value_cache, key, value, slots)
    operands: Any = _by_token(query), key_cache, value_cache, *sequences, at.scale
    out = paged_attention.reference(*operands, *_scoring(layer, at))
    return out.flatten(1).unflatten(0, x.shape[:2]), gate


def _attend_to_rows(x: Tensor, layer: Layer, at: Settings) -> tuple[Tensor, Tensor]:
    caches, mask = layer.keys_and_values, at.mask
    query, gate = _queries(x, layer, at, caches)
    if mask is None:
        tokens, keys = x.shape[1], caches[0].shape[2]
        mask = x.new_ones(tokens, keys, dtype=torch.bool).tril(keys - tokens)
    if torch.is_grad_enabled():  # Autograd saves them, and the next call writes to them again.
        caches = [cache.clone() for cache in caches]
    operands: Any = query, *caches, mask, False, at.scale, None
    out = _attention_reference.reference(*operands, *_scoring(layer, at))
    return out.transpose(1, 2).flatten(2), gate


def _attend(normed: Tensor, layer: Layer, at: Settings) -> Tensor:
    out, gate = (_attend_to_pages if at.is_paged else _attend_to_rows)(normed, layer, at)
    return out * gate.sigmoid() if at.gated else out


def _recur(normed: Tensor, layer: Layer, at: Settings) -> Tensor:
    def advance(tokens: Tensor, state: Tensor) -> Tensor:
        arguments = _delta_operands(layer, state)
        arguments += at.eps, at.quantize_input, at.head_activation
        return delta_block.after_norm(tokens, *arguments)

    states = layer.caches[1]
    if states.dim() == 4:
        return advance(normed, states)
    state, results = states[0].clone(), []
    for token in range(normed.shape[1]):
        state = state.clone()  # Autograd has saved the last one.
        results.append(advance(normed[:, token, None], state))
        states[token + 1] = state
    return torch.cat(results, 1)


def _first_half(normed: Tensor, layer: Layer, at: Settings) -> Tensor:
    if layer.mixed is not None:
        layer.mixed.copy_(normed)
    out = (_attend if layer.attends else _recur)(normed, layer, at)
    return layer.projection("out_").reference(out, at.quantize_input)


def _mlp(normed: Tensor, layer: Layer, at: Settings) -> Tensor:
    return mlp_block.mlp(normed, [*map(layer.projection, MLP)], at.quantize_input, at.activation)


def _routed_mlp(normed: Tensor, layer: Layer, at: Settings, experts: Function) -> Tensor:
    logits = layer.projection("router_").reference(normed, at.quantize_input)
    shares, chosen = moe_route.reference(widen(logits), at.top_k, "softmax", at.renormalize, None)
    gate_up, down = map(layer.projection, STACKS)
    rounds = at.quantize_input and down.scale is not None
    out = experts(normed, chosen, shares, Mixture.of(gate_up, down, quantize_input=rounds))
    if layer.has_mlp:
        share = layer.projection("shared_").reference(normed, at.quantize_input).sigmoid()
        out = out + share * _mlp(normed, layer, at)
    return out


def _gate_input(x: Tensor, layer: Layer, at: Settings) -> Tensor:
    gate, down = map(layer.projection, LAYER_INPUT)
    both = gate.reference(x, at.quantize_input), layer.weights["layer_input"]
    return down.reference(gated(*both, None, at.activation), at.quantize_input)


def _layer_on_streams(x: Tensor, layer: Layer, at: Settings, experts: Function) -> Tensor:
    options = at.eps, at.style, at.quantize_input
    for half in range(1 + (layer.has_mlp or layer.has_experts)):
        gates = layer.weights[NORMS[half]], layer.streams, [*map(layer.projection, GATES[half])]
        mixed, weights = gated_residual.read_streams(x, *gates, *options)
        if half == 0:
            result = _first_half(mixed, layer, at)
        elif layer.has_experts:
            result = _routed_mlp(mixed, layer, at, experts)
        else:
            result = _mlp(mixed, layer, at)
        x = inject_streams.reference(result, x, weights)
    return x


def _layer(x: Tensor, layer: Layer, at: Settings, experts: Function) -> Tensor:
    named = layer.weights

    def normed(y: Tensor, name: str) -> Tensor:
        return rms_norm.reference(y, named[name], at.eps, at.style) if name in named else y

    x = x + normed(_first_half(normed(x, NORMS[0]), layer, at), POST_NORMS[0])
    if layer.has_experts:
        x = x + _routed_mlp(normed(x, "mlp_norm_weight"), layer, at, experts)
    elif layer.has_mlp:
        x = x + normed(_mlp(normed(x, "mlp_norm_weight"), layer, at), POST_NORMS[1])
    if layer.has_input:
        x = x + normed(_gate_input(x, layer, at), POST_NORMS[2])
    return x * named["layer_scalar"] if "layer_scalar" in named else x


def reference(
    x: Tensor, weights: Sequence[Tensor], names: str, caches: Sequence[Tensor], cos: Tensor | None,
    sin: Tensor | None, mask: Tensor | None, slots: Tensor | None, block_table: Tensor | None,
    lengths: Tensor | None, query_starts: Tensor | None, scale: float | None, gated: bool,
    eps: float, style: str, quantize_input: bool, top_k: int, renormalize: bool,
    windows: Sequence[int] | None, softcap: float | None, value_norm: bool, activation: str,
    head_activation: str, *, experts: Function = mix_experts,
) -> Tensor:  # fmt: skip
    """The ONNX exporter gives `experts` a form whose shapes do not depend on the routing."""
    if not x.numel():
        return x.clone()
    settings = Settings(
        cos, sin, mask, Paging(slots, block_table, lengths, query_starts), scale, gated, eps, style,
        quantize_input, top_k, renormalize, windows, softcap, value_norm, activation,
        head_activation,
    )  # fmt: skip
    for layer, at in settings.for_layers(layers_of(weights, names, caches)):
        x = (_layer_on_streams if layer.has_streams else _layer)(x, layer, at, experts)
    return x


def _checked_query(x: Tensor, layer: Layer, at: Settings, caches: Sequence[Tensor]) -> Tensor:
    arguments = _qkv_arguments(layer, at, caches, 0)
    return qkv_block.checked_results(x, layer.weights["norm_weight"], *arguments)[0]


def _check_paging(x: Tensor, layer: Layer, at: Settings) -> int:
    """Returns the number of query heads."""
    check(at.mask is None, lambda: "mask must be None with a paged cache")
    check(not layer.borrows, lambda: "slots must be None for a layer that is given key_cache")
    for name in ("block_table", "lengths"):
        check(getattr(at.paging, name) is not None, lambda name=name: f"slots needs {name}")  # type: ignore[misc]
    key_cache, value_cache = layer.keys_and_values
    paged_attention.check_caches(key_cache, value_cache)
    check_dtype(key_cache, "key_cache", x.dtype)
    check_shape(value_cache, "value_cache", key_cache.shape)
    new = _new_rows(x, key_cache)
    check_shape(at.paging.slots, "slots", [x.shape[0] * x.shape[1]])
    rows = _by_token(new[0])
    paged_attention.write_fake(key_cache, value_cache, rows, rows, at.paging.slots)
    query = _checked_query(x, layer, at, new)
    operands = _by_token(query), key_cache, value_cache, *at.paging[1:], at.scale
    paged_attention.fake(*operands, *_scoring(layer, at))
    return int(query.shape[1])


def _check_rows(x: Tensor, layer: Layer, at: Settings) -> int:
    """Returns the number of query heads."""
    (key_cache, value_cache), (batch, tokens, _) = layer.keys_and_values, x.shape
    check(
        key_cache.dim() != 4 or key_cache.shape[2] >= tokens,
        lambda: (
            f"key_cache must have a row for each of {tokens} tokens, got {list(key_cache.shape)}"
        ),
    )
    qkv_block.check_caches(x, key_cache, value_cache)
    _, key_heads, keys, size = key_cache.shape
    if layer.borrows:
        inputs = x, layer.weights["norm_weight"], layer.projection("q_"), size, at.cos, at.sin
        options = at.gated, at.eps, at.style, at.quantize_input
        query, _ = qkv_block.fake_queries(*inputs, layer.weights.get(HEAD_NORMS[0]), *options)
    else:
        query = _checked_query(x, layer, at, layer.keys_and_values)
    heads = int(query.shape[1])
    check(
        heads % key_heads == 0,
        lambda: f"key_cache has {key_heads} heads, which does not divide the {heads} of q_weight",
    )
    paged_attention.check_head_size(key_cache, "key_cache")
    if (mask := at.mask) is not None:
        shape = [1 if mask.dim() == 4 and mask.shape[0] == 1 else batch, 1, tokens, keys]
        check(
            mask.dtype in (torch.bool, x.dtype),
            lambda: f"mask must be bool or have the dtype of x, got {mask.dtype}",
        )
        check_shape(mask, "mask", shape)
    attention.check_scoring(heads, *_scoring(layer, at))
    return heads


def _check_attention(x: Tensor, layer: Layer, at: Settings) -> int:
    """Returns the width of its result."""
    for name, table in (("cos", at.cos), ("sin", at.sin)):
        check(table is not None, lambda name=name: f"attention needs {name}")  # type: ignore[misc]
    heads = (_check_paging if at.is_paged else _check_rows)(x, layer, at)
    return heads * layer.keys_and_values[0].shape[3]


def _check_delta(x: Tensor, layer: Layer, at: Settings) -> int:
    """Returns the width of its result."""
    check(not at.is_paged, lambda: "slots must be None for a layer with the delta rule")
    check(not at.window, lambda: "windows must have 0 for a layer with the delta rule")
    state = layer.caches[1]
    if state.dim() == 5:
        check_shape(state, "state", [x.shape[1] + 1, *state.shape[1:]])
        check_writable(state, "state")
        state = state[0]
    arguments = _delta_operands(layer, state)
    arguments += at.eps, at.style, at.quantize_input
    return delta_block.checked_result(x, layer.weights["norm_weight"], *arguments).shape[2]


def _check_experts(x: Tensor, layer: Layer, at: Settings) -> None:
    hidden, stacks = x.shape[2], [*map(layer.projection, STACKS)]
    count = layer.projection("router_").check("router_", x.dtype, hidden, at.quantize_input)
    check(
        1 <= at.top_k <= count,
        lambda: f"top_k must be between 1 and the {count} experts, got {at.top_k}",
    )
    check(at.activation == "silu", lambda: 'activation must be "silu" for a layer with experts')
    inner = checked_inner(x, stacks, STACKS, EXPERTS, at.quantize_input)
    check(
        inner > 0 and stacks[1].weight.shape[0] == count,
        lambda: f"{EXPERTS[1]} must have the router's {count} experts, and a column or more",
    )
    if layer.has_mlp:
        rows = layer.projection("shared_").check("shared_", x.dtype, hidden, at.quantize_input)
        blocks.check_features("shared_", rows, 1)


def _check_input(x: Tensor, layer: Layer, at: Settings) -> None:
    (gate, down), hidden = LAYER_INPUT, x.shape[2]
    inner = layer.projection(gate).check(gate, x.dtype, hidden, at.quantize_input)
    features = layer.projection(down).check(down, x.dtype, inner, at.quantize_input)
    blocks.check_features(down, features, hidden)
    blocks.check_like(layer.weights["layer_input"], "layer_input", x.dtype, [*x.shape[:2], inner])


def _check_streams(x: Tensor, layer: Layer, at: Settings) -> tuple[Tensor, Layer]:
    """Returns one stream, and the layer with that stream's share of its norms."""
    shape, cut = list(layer.weights["inject_weight"].shape), {}
    check(
        len(shape) == 2 and shape[0] >= 2,
        lambda: f"inject_weight must have a row for each of two or more streams, got shape {shape}",
    )
    hidden = checked_width(x, "x", layer.streams)
    for name, prefixes in zip(NORMS, GATES, strict=True):
        if name in layer.weights:
            blocks.check_like(layer.weights[name], name, x.dtype, x.shape[2:])
            gates = [*map(layer.projection, prefixes)]
            gated_residual.check_products(x, layer.streams, gates, prefixes, at.quantize_input)
            cut[name] = layer.weights[name].new_empty(hidden)
    if layer.mixed is not None:
        blocks.check_like(layer.mixed, "mixed", x.dtype, [*x.shape[:2], hidden])
        check_writable(layer.mixed, "mixed")
    return x.new_empty(*x.shape[:2], hidden), layer._replace(weights={**layer.weights, **cut})


def _check_layer(x: Tensor, layer: Layer, at: Settings) -> None:
    if layer.has_streams:
        x, layer = _check_streams(x, layer, at)
    for name, given in at.paging._asdict().items():
        check(at.is_paged or given is None, lambda name=name: f"{name} needs slots")  # type: ignore[misc]
    depth = (_check_attention if layer.attends else _check_delta)(x, layer, at)
    features = layer.projection("out_").check("out_", x.dtype, depth, at.quantize_input)
    blocks.check_features("out_", features, x.shape[2])
    for name in ("mlp_norm_weight", *POST_NORMS, "layer_scalar"):
        if name in layer.weights:
            shape = [1] if name == "layer_scalar" else x.shape[2:]
            blocks.check_like(layer.weights[name], name, x.dtype, shape)
    if layer.has_mlp:
        weights = layer.weights["mlp_norm_weight"], [*map(layer.projection, MLP)]
        mlp_block.checked_result(x, *weights, at.eps, at.style, at.quantize_input)
    if layer.has_experts:
        _check_experts(x, layer, at)
    if layer.has_input:
        _check_input(x, layer, at)


def _fake(
    x: Tensor, weights: Sequence[Tensor], names: str, caches: Sequence[Tensor], cos: Tensor | None,
    sin: Tensor | None, mask: Tensor | None, slots: Tensor | None, block_table: Tensor | None,
    lengths: Tensor | None, query_starts: Tensor | None, scale: float | None, gated: bool,
    eps: float, style: str, quantize_input: bool, top_k: int, renormalize: bool,
    windows: Sequence[int] | None, softcap: float | None, value_norm: bool, activation: str,
    head_activation: str,
) -> Tensor:  # fmt: skip
    settings = Settings(
        cos, sin, mask, Paging(slots, block_table, lengths, query_starts), scale, gated, eps, style,
        quantize_input, top_k, renormalize, windows, softcap, value_norm, activation,
        head_activation,
    )  # fmt: skip
    blocks.check_input(x, by_sequence=True)
    check(
        activation in ACTIVATIONS,
        lambda: f'activation must be "silu", "gelu" or "gelu_tanh", got "{activation}"',
    )
    gated_rms_norm.check_activation(head_activation, "head_activation")
    checked = set()
    for index, (layer, at) in enumerate(settings.for_layers(layers_of(weights, names, caches))):
        # Before a launch, tensors of one layout are one object, so equal layers are checked once.
        kind = at.window, *layer.weights, *map(id, (*layer.weights.values(), *layer.caches))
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
    (batch, tokens, all_streams), each = x.shape, 0
    for layer, at in Settings.of(*rest).for_layers(layers_of(weights, names, caches)):
        rows = {name[:-6]: len(w) for name, w in layer.weights.items() if name.endswith("_weight")}
        hidden = all_streams // layer.streams
        each += all_streams * sum(
            2 * rows.get(down, 0) + rows.get(last, 0) for down, _, last in GATES
        )
        # A gate counts twice, since it has as many rows as the product after it has columns.
        inputs = *QKV, *DELTA, "up_", "router_", "shared_", *2 * ("gate_", "input_gate_")
        each += hidden * sum(rows.get(prefix, 0) for prefix in inputs)
        first, second = layer.keys_and_values
        if layer.attends:
            width = rows["q_"] // (1 + at.gated)
            keys = (
                at.paging.block_table.shape[1] * first.shape[1] if at.is_paged else first.shape[2]
            )
            each += width * (hidden + 2 * min(keys, at.window or keys))
        else:
            taps = layer.weights["conv_weight"].numel()
            each += rows["z_"] * (hidden + 3 * second.shape[-2]) + taps
        if layer.has_experts:
            each += 3 * at.top_k * hidden * (layer.weights[EXPERTS[0]].shape[1] // 2)
    return 2 * batch * tokens * each


define_op(
    "pypto::decoder_layers(Tensor x, Tensor[] weights, str names, Tensor(a!)[] caches,"
    " Tensor? cos=None, Tensor? sin=None, Tensor? mask=None, Tensor? slots=None,"
    " Tensor? block_table=None, Tensor? lengths=None, Tensor? query_starts=None,"
    ' float? scale=None, bool gated=False, float eps=1e-6, str style="cast_first",'
    " bool quantize_input=False, int top_k=1, bool renormalize=True, int[]? windows=None,"
    ' float? softcap=None, bool value_norm=False, str activation="silu",'
    ' str head_activation="silu") -> Tensor',
    reference=reference,
    fake=_fake,
    npu=host_wrapper("decoding.decoder_layers", "decoder_layers"),
    samples=_layer_samples.samples,
    bad_samples=_layer_samples.bad_samples,
    axes=f"{', '.join('*' * 10)} -> *",
    flops=_flops,
    workload=_layer_samples.workload,
)
