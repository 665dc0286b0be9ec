"""The norm that Gemma's layers apply to a sublayer's result, before the residual is added."""

from dataclasses import dataclass

import pypto

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Norm
from pypto_ops.kernels.decoding._sublayers import Bound, Host, Sublayer, Tensors, vectors
from pypto_ops.kernels.shared.common import FP32, barrier, cast_to, load_rows, no_combine_axis
from pypto_ops.ops.decoding._layers import Layer


@dataclass(frozen=True)
class _PostNormed(Sublayer):
    inner: Sublayer
    norm: Norm
    rows: int

    def steps_in_flight(self) -> int:
        return self.inner.steps_in_flight()

    def _add(self, tensors: Tensors, row: pypto.SymInt, x: pypto.Tensor, out: pypto.Tensor) -> None:
        no_combine_axis()
        branch = load_rows(tensors["branch"], row, self.rows)
        with _blocks.preparing(branch):
            normed = cast_to(self.norm.of(branch, tensors["post_norm"]), FP32)
            total = cast_to(load_rows(x, row, self.rows), FP32) + normed
            if "layer_scalar" in tensors:
                scalar = cast_to(tensors["layer_scalar"], FP32)
                total = total * pypto.expand_clone(scalar, [1, x.shape[1]])  # One axis at a time.
            pypto.assemble(cast_to(total, out.dtype), [row, 0], out)

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        self.inner.write(tensors, x, out)
        for _ in barrier():
            for row in pypto.loop(0, x.shape[0], self.rows):
                self._add(tensors, row, x, out)


def with_post_norm(
    host: Host, layer: Layer, bound: Bound[Sublayer], name: str, is_last: bool
) -> Bound[Sublayer]:
    """``name`` is that of the norm's weight. The last sublayer applies the layer's scalar."""
    if name not in layer.weights:
        return bound
    inner, arguments = bound
    arguments |= host.scratch("branch", host.hidden) | {"post_norm": vectors(layer, name)[name]}
    if is_last:
        arguments |= vectors(layer, "layer_scalar")
    return _PostNormed(inner, host.norm, host.block_rows), arguments
