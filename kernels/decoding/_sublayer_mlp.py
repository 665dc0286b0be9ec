"""The MLP sublayer of `decoder_layers`, and the similar one for a layer's own input."""

from dataclasses import dataclass

import pypto

from pypto_ops.kernels.decoding import _blocks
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
from pypto_ops.kernels.decoding.mlp_block import write_activations
from pypto_ops.kernels.pointwise import _gating
from pypto_ops.kernels.products._products import Product, Source, Step, Tokens
from pypto_ops.kernels.shared.common import FP32, as_rows, cast_to, load_rows
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.ops.decoding._layers import LAYER_INPUT, MLP, Layer

NORM = "mlp_norm_weight"


@dataclass(frozen=True)
class Mlp(Sublayer):
    norm: Norm
    products: tuple[Product, ...]
    activation: str

    def stages(self) -> list[Stage]:
        gate, up, down = self.products
        return [Stage.of(gate, up, few_steps=True), Stage.of(down, few_steps=True)]

    def steps_in_flight(self) -> int:
        return _blocks.steps_in_flight(*self.stages())

    def widen(self, tensors: Tensors, x: pypto.Tensor) -> None:
        stage = self.stages()[0]
        layers = [*layers_in(tensors, MLP[:2], stage)]
        write_activations(
            stage, layers, self.norm, x, tensors[NORM], tensors["inner"], self.activation
        )

    def narrow(self, tensors: Tensors, residual: pypto.Tensor, out: pypto.Tensor) -> None:
        stage, share = self.stages()[1], tensors.get("share")
        (layer,) = layers_in(tensors, MLP[2:], stage)
        write_result(stage, layer, tensors, "inner", residual, out, share=share)

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        self.widen(tensors, x)
        self.narrow(tensors, x, out)


def mlp(host: Host, layer: Layer) -> Bound[Mlp]:
    arguments, inner = vectors(layer, NORM), len(layer.weights["gate_weight"])
    sizes = dict(zip(MLP, (host.hidden, host.hidden, inner), strict=True))
    products = host.products(layer, sizes, arguments)
    arguments |= host.scratch("inner", inner, products[2].slack)
    return Mlp(host.input_norm, products, host.settings.activation), arguments


@dataclass(frozen=True)
class _GatedInput(Sublayer):
    """An MLP with no norm before it, whose ``up`` is given."""

    products: tuple[Product, ...]
    activation: str

    def stages(self) -> list[Stage]:
        return [Stage.of(product, few_steps=True) for product in self.products]

    def steps_in_flight(self) -> int:
        return _blocks.steps_in_flight(*self.stages())

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        widen, narrow = self.stages()
        first, last = layers_in(tensors, LAYER_INPUT, widen, narrow)

        def write(row: pypto.SymInt, step: Step) -> None:
            block, corner = load_rows(x, row, widen.rows), [row, step.first]
            sums = first.sums(Tokens(block, Source.ARGUMENT), step)
            with _blocks.finishing(first.product):
                gate = cast_to(sums.result(), FP32)
                up = _blocks.load_fp32(tensors["input"], corner, gate.shape, block.valid_shape[0])
                gated = cast_to(_gating.gated(gate, up, self.activation), x.dtype)
            pypto.assemble(gated, corner, tensors["inner"])

        widen.each_block(x, write)
        write_result(narrow, last, tensors, "inner", x, out)


def gated_input(host: Host, layer: Layer) -> Bound[Sublayer]:
    given = as_rows(layer.weights["layer_input"])
    arguments, inner = {"input": Argument(given, 1)}, given.shape[1]
    sizes = dict(zip(LAYER_INPUT, (host.hidden, inner), strict=True))
    products = host.products(layer, sizes, arguments)
    arguments |= host.scratch("inner", inner, products[1].slack)
    return _GatedInput(products, host.settings.activation), arguments
