"""The delta-rule sublayer of `decoder_layers`. It takes a sequence's tokens one after another."""

import math
from dataclasses import dataclass

import pypto

from pypto_ops.kernels.decoding import _blocks, delta_block
from pypto_ops.kernels.decoding._blocks import Norm, Stage
from pypto_ops.kernels.decoding._sublayers import (
    Bound,
    Host,
    Sublayer,
    Tensors,
    layers_in,
    vectors,
    write_result,
)
from pypto_ops.kernels.linear_attention import _conv
from pypto_ops.kernels.linear_attention._delta_heads import DeltaHeads
from pypto_ops.kernels.linear_attention.causal_conv1d import PACKED_CHANNELS, advance_sequence
from pypto_ops.kernels.products._products import Product
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.ops.decoding._layers import DELTA, DELTA_REST, Layer


@dataclass(frozen=True)
class _Delta(Sublayer):
    norm: Norm
    heads: DeltaHeads
    products: tuple[Product, ...]  # For qkv, z, b, a and the output.
    activation: str  # Of the head norm's gate.

    def stages(self) -> list[Stage]:
        qkv, z, b, a, out = self.products
        return [*delta_block.stages_of(qkv, z, b, a, few_steps=True), Stage.of(out, few_steps=True)]

    def steps_in_flight(self) -> int:
        return _blocks.steps_in_flight(*self.stages())

    def _take_token(self, tensors: Tensors, token: pypto.SymInt) -> None:
        (batch, tokens), heads = tensors["sequences"].shape, self.heads
        inputs = [*map(tensors.get, ("mixed_cut", "conv_state", "conv_weight")), None]
        outputs = [tensors["convolved_cut"], tensors["next_conv_state"]]
        for sequence in pypto.loop(batch):
            advance_sequence(inputs, outputs, sequence * tokens + token, sequence, activate=True)

        names = "convolved", "gate", "g_cut", "beta_cut", "head_norm_weight", "state"
        inputs, outputs = [*map(tensors.get, names)], [tensors["recalled"], tensors["next_state"]]
        # Where only the last state is kept, this is 0.
        first = token * batch * heads.values % (tensors["state"].shape[0] // heads.key_size)
        for index in pypto.loop(batch * heads.values, submit_before_loop=True):
            delta_block.recurrence_combine_axis(heads)
            row = index // heads.values * tokens + token
            place = row * heads.values + index % heads.values, first + index
            delta_block.advance_head(heads, self.norm.eps, inputs, outputs, *place, self.activation)

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        stages = self.stages()
        *layers, last = layers_in(tensors, (*DELTA, "out_"), *stages)
        inputs = [x, *map(tensors.get, ("norm_weight", "a_log", "dt_bias"))]
        outputs = [*map(tensors.get, ("mixed", "gate", "g", "beta"))]
        delta_block.write_products(stages, layers, self.norm, inputs, outputs)
        # A token's convolution runs beside the recurrence of the one before.
        for token in pypto.loop(tensors["sequences"].shape[1], submit_before_loop=True):
            self._take_token(tensors, token)
        write_result(stages[3], last, tensors, "recalled", x, out)


def delta_rule(host: Host, layer: Layer) -> Bound[Sublayer]:
    (conv_state, state), taps = layer.caches, layer.weights[DELTA_REST[0]]
    heads, (_, channels, size) = delta_block.heads_of(conv_state, state), conv_state.shape
    _conv.check_supported(conv_state, max(size, taps.shape[-1]))
    width, packed = heads.values * heads.value_size, math.gcd(channels, PACKED_CHANNELS)

    arguments = vectors(layer, "norm_weight", *DELTA_REST[1:])
    products = host.products(layer, {**dict.fromkeys(DELTA, host.hidden), "out_": width}, arguments)
    arguments |= host.scratch("gate", width) | host.scratch("recalled", width, products[4].slack)
    for name in ("mixed", "convolved"):
        arguments |= host.scratch(name, channels)
        arguments |= host.recut(name, arguments, packed)
    for name in ("g", "beta"):
        arguments |= host.scratch(name, heads.values, dtype=state.dtype)
        arguments |= host.recut(name, arguments, 1)

    history, states = host.writable(conv_state).view(-1, packed * size), host.writable(state)
    before, after = (states, states) if state.dim() == 4 else (states[:-1], states[1:])
    arguments |= {
        "sequences": host.integers(host.batch, host.tokens),
        "conv_weight": Argument(taps.contiguous().view(channels // packed, -1), 1),
        "conv_state": Argument(history, 1),
        "next_conv_state": Argument(history, 1),
        "state": Argument(before.view(-1, heads.value_size), 1),
        "next_state": Argument(after.view(-1, heads.value_size), 1),
    }
    return _Delta(host.input_norm, heads, products, host.settings.head_activation), arguments
