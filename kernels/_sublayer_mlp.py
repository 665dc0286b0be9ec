"""The MLP sublayer of `decoder_layers`."""

from dataclasses import dataclass

import pypto

from pypto_ops.kernels import _blocks
from pypto_ops.kernels._blocks import Norm, Stage
from pypto_ops.kernels._common import barrier
from pypto_ops.kernels._products import Product
from pypto_ops.kernels._sublayers import Bound, Host, Sublayer, Tensors, layers_in, vectors
from pypto_ops.kernels.mlp_block import write_activations
from pypto_ops.ops._layers import MLP, Layer

NORM = "mlp_norm_weight"


@dataclass(frozen=True)
class Mlp(Sublayer):
    norm: Norm
    products: tuple[Product, ...]

    def stages(self) -> list[Stage]:
        gate, up, down = self.products
        return [Stage.of(gate, up, few_steps=True), Stage.of(down, few_steps=True)]

    def steps_in_flight(self) -> int:
        return _blocks.steps_in_flight(*self.stages())

    def widen(self, tensors: Tensors, x: pypto.Tensor) -> None:
        stage = self.stages()[0]
        layers = [*layers_in(tensors, MLP[:2], stage)]
        write_activations(stage, layers, self.norm, x, tensors[NORM], tensors["inner"])

    def narrow(self, tensors: Tensors, residual: pypto.Tensor, out: pypto.Tensor) -> None:
        stage, share = self.stages()[1], tensors.get("share")
        (layer,) = layers_in(tensors, MLP[2:], stage)
        for _ in barrier():
            _blocks.add_product(stage, layer, tensors["inner"], residual, out, share=share)

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        self.widen(tensors, x)
        self.narrow(tensors, x, out)


def mlp(host: Host, layer: Layer) -> Bound[Mlp]:
    arguments, inner = vectors(layer, NORM), len(layer.weights["gate_weight"])
    sizes = dict(zip(MLP, (host.hidden, host.hidden, inner), strict=True))
    products = host.products(layer, sizes, arguments)
    arguments |= host.scratch("inner", inner, products[2].slack)
    return Mlp(host.norm, products), arguments
