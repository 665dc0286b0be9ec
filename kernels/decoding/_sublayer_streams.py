"""A sublayer of `decoder_layers` on residual streams, between its gated read and its injection."""

from collections.abc import Mapping
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._sublayers import Bound, Host, Made, Sublayer, Tensors
from pypto_ops.kernels.hyper_connections.gated_residual import Gates
from pypto_ops.kernels.hyper_connections.streams import as_streams, write_injection
from pypto_ops.kernels.shared.common import aligned, barrier, empty_with_slack, no_combine_axis
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.ops.decoding._layers import GATES, NORMS, Layer
from pypto_ops.ops.hyper_connections.gated_residual import PREFIXES


def _renamed(named: Mapping[str, Made], old: str, new: str) -> dict[str, Made]:
    """The entries whose names begin with ``old``, with ``new`` in its place."""
    return {new + name[len(old) :]: each for name, each in named.items() if name.startswith(old)}


@dataclass(frozen=True)
class _OnStreams(Sublayer):
    inner: Sublayer
    gates: Gates
    prefix: str  # Of the names of the tensors that are not the inner sublayer's.

    @property
    def passes_values(self) -> bool:  # type: ignore[override]
        return self.inner.passes_values

    def steps_in_flight(self) -> int:
        return min(self.inner.steps_in_flight(), _blocks.steps_in_flight(*self.gates.stages()))

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        own = _renamed(tensors, self.prefix, "")
        self.gates.write(own, x)
        for _ in barrier():
            no_combine_axis()
            self.inner.write(tensors, own["input"], own["result"])
        for _ in barrier():
            write_injection(own["result_apart"], x, own["weights_apart"], out)
        no_combine_axis()


def _input(host: Host) -> dict[str, Argument]:
    """A new buffer for the mix of the streams, under the sublayer's name and the gates' name."""
    slack = _blocks.ROWS * 2 * aligned(host.hidden, 1)
    rows = empty_with_slack(host.x, (host.rows, host.hidden), slack)
    return {"input": Argument(rows, 1), "mixed": Argument(as_streams(rows, 1), 1)}


def _scratch(host: Host, gates: Gates) -> dict[str, Argument]:
    made = _input(host) | host.scratch("result", host.hidden)
    made |= host.scratch("weights", host.streams, dtype=torch.float32)
    for name, whole, count in (
        ("result_apart", "result", 1),
        ("weights_apart", "weights", host.streams),
    ):
        made[name] = Argument(as_streams(made[whole].tensor, count), 1)
    return made | gates.scratch(host.x)


def on_streams(host: Host, layer: Layer, bound: Bound[Sublayer], half: int) -> Bound[Sublayer]:
    (inner, arguments), width, prefixes = bound, host.x.shape[-1], GATES[half]
    sizes = width, len(layer.weights[f"{prefixes[0]}weight"]), width
    operands: dict[str, Argument] = {}
    products = host.products(layer, dict(zip(prefixes, sizes, strict=True)), operands)
    gates = Gates(host.norm, host.streams, products)
    own = host.once(gates, lambda: _scratch(host, gates)) | {
        "norm_weight": Argument(as_streams(layer.weights[NORMS[half]], host.streams))
    }
    if layer.mixed is not None and not half:
        own |= _input(host)
        host.copies.append((layer.mixed, own["input"].tensor.view(layer.mixed.shape)))
    for prefix, known in zip(prefixes, PREFIXES, strict=True):
        own |= _renamed(operands, prefix, known)
    if not (half and layer.has_experts):  # Experts write straight to `out`.
        arguments["branch"] = own["result"]
    prefix = f"gates{half}_"
    return _OnStreams(inner, gates, prefix), arguments | _renamed(own, "", prefix)
