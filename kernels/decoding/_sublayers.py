"""What the sublayers of `decoder_layers` share.

A *sublayer* is a layer's attention, delta rule, MLP or experts, from its norm to its residual. On
the host it is a `Bound`. In the kernel it finds the same tensors by the same names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import pypto
import torch

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import NoNorm, Norm, Stage
from pypto_ops.kernels.products._products import Layer, Product
from pypto_ops.kernels.shared.common import as_rows, barrier, empty_with_slack
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.ops.decoding import _layers
from pypto_ops.ops.decoding._blocks import Projection

Made = TypeVar("Made")
# A sublayer and its arguments.
Bound = tuple[Made, dict[str, Argument]]
Tensors = Mapping[str, pypto.Tensor]

_OPERANDS = "words", "scale", "zeros", "bias", "input_scale"


class Sublayer(ABC):
    """The compile-time parameters of a sublayer. It is hashable."""

    # Whether its loops pass values to one another in the workspace. PyPTO reserves room for those
    # in every layer anew, and for every step in flight.
    passes_values = False

    @abstractmethod
    def steps_in_flight(self) -> int:
        """The most steps in flight that keep its workspace within the limit."""

    @abstractmethod
    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        """Opens its loops. All earlier tasks have ended when its first ones begin."""


class Host:
    """One call of the op, while it lays out its tensors."""

    def __init__(self, x: torch.Tensor, settings: _layers.Settings, streams: int = 1) -> None:
        self.x, self.settings = x, settings
        self.norm, self.block_rows = Norm(settings.eps, settings.style), _blocks.block_rows(x)
        self.batch, self.tokens, width = x.shape
        self.streams, self.hidden = streams, width // streams
        # The norm before a sublayer's first products.
        self.input_norm = self.norm if streams == 1 else NoNorm(settings.eps, settings.style)
        self.rows = self.batch * self.tokens
        # Each tensor that the kernel cannot write in place, and the copy that it writes instead.
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """An `Argument` that several sublayers are given is one parameter of their kernel."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def scratch(
        self, name: str, width: int, slack: int = 0, dtype: torch.dtype | None = None
    ) -> dict[str, Argument]:
        """A row for each token, which passes from one stage to the next. All layers share it."""

        def make() -> Argument:
            return Argument(empty_with_slack(self.x, (self.rows, width), slack, dtype), 1)

        return {name: self.once((name, width, slack, dtype), make)}

    def recut(self, name: str, given: Mapping[str, Argument], width: int) -> dict[str, Argument]:
        """The `scratch` of that name again, as rows of ``width``. Its name gains `_cut`."""
        whole = given[name]
        cut = self.once((id(whole), width), lambda: Argument(whole.tensor.view(-1, width), 1))
        return {f"{name}_cut": cut}

    def integers(self, *numbers: int) -> Argument:
        """Passes positive numbers as a shape, so that no launch is spent on filling a tensor."""
        return self.once(
            ("integers", numbers),
            lambda: Argument(self.x.new_empty(numbers, dtype=torch.int8), len(numbers)),
        )

    def writable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous tensor, which is copied back at the end if it is not the same one."""
        dense = tensor.contiguous()
        if dense is not tensor:
            self.copies.append((tensor, dense))
        return dense

    def _product(self, given: Projection, size: int) -> Product:
        def make() -> Product:
            int8, bits = self.settings.quantize_input, given.bits(size)
            return Product.of(given, bits, int8, self.x.dtype, self.block_rows)

        kinds = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in given.parts]
        return self.once((size, *kinds), make)

    def products(
        self, layer: _layers.Layer, sizes: Mapping[str, int], arguments: dict[str, Argument]
    ) -> tuple[Product, ...]:
        """The products with these prefixes and input features. It adds their ``arguments``."""
        products = []
        for prefix, size in sizes.items():
            given = layer.projection(prefix)
            products.append(self._product(given, size))
            arguments |= named_operands(prefix, products[-1], given)
        return tuple(products)


def named_operands(prefix: str, product: Product, given: Projection) -> dict[str, Argument]:
    """A product's tensors, by the names under which `layers_in` finds them."""
    step = None if given.input_scale is None else given.input_scale.reshape(1, 1)
    tensors = zip(_OPERANDS, (*product.given(given), step), strict=True)
    return {prefix + name: Argument(tensor) for name, tensor in tensors if tensor is not None}


def vectors(layer: _layers.Layer, *names: str) -> dict[str, Argument]:
    """Those of these weights that a layer has, each as a row."""
    return {name: Argument(as_rows(layer.weights[name])) for name in names if name in layer.weights}


def write_result(
    stage: Stage, layer: Layer, tensors: Tensors, name: str, x: pypto.Tensor, out: pypto.Tensor,
    **factors: Any,
) -> None:  # fmt: skip
    """A sublayer's last product, of the tensor ``name``. If a norm is to follow, it goes to the
    tensor `branch`, and otherwise it is added to x."""
    residual, out = (None, tensors["branch"]) if "branch" in tensors else (x, out)
    for _ in barrier():
        _blocks.add_product(stage, layer, tensors[name], residual, out, **factors)


def layers_in(tensors: Tensors, prefixes: tuple[str, ...], *stages: Stage) -> Iterator[Layer]:
    """The stages' products, each with the operands that `Host.products` named."""
    products = (product for stage in stages for product in stage.products)
    for prefix, product in zip(prefixes, products, strict=True):
        yield Layer(product, *(tensors.get(prefix + name) for name in _OPERANDS))
