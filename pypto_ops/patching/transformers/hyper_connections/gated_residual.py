"""Runs Qwen4's gated residual as one call of `gated_residual`, in inference.

Its parts run on separate ops instead in training, for a prompt on an NPU, and if one of them has a
hook or an adapter.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pypto_ops import policy
from pypto_ops.ops.decoding._layers import Layer
from pypto_ops.ops.hyper_connections.gated_residual import PREFIXES, fake
from pypto_ops.patching.guards import Check
from pypto_ops.patching.quantized.layers import quantised
from pypto_ops.patching.quantized.stored import by_row
from pypto_ops.patching.reader.graph import patched
from pypto_ops.patching.rule import Options, Replacement, Rule
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.decoding.layer_operands import Collector, Declined
from pypto_ops.patching.transformers.decoding.layer_runs import MOST_ROWS, is_refusal, suits
from pypto_ops.patching.transformers.hyper_connections import stream_proofs

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import Part


def _arguments(module: Part, gates: stream_proofs.Gates, x: torch.Tensor) -> list[object]:
    take = Collector(x)
    count = take.gated_residual(module, gates, "norm_weight", PREFIXES)
    if any(take.weights.get(f"{prefix}input_scale") is not None for prefix in PREFIXES):
        raise Declined
    layer, arguments = Layer(take.weights, ()), [x, take.weights["norm_weight"], count]
    for weight, scale, *rest in map(layer.projection, PREFIXES[: len(gates.products)]):
        arguments += weight, None if scale is None else by_row(scale, weight), *rest
    arguments += [None] * 4 * (len(PREFIXES) - len(gates.products))
    at = take.settings
    return [*arguments, at["eps"], at["style"], at.get("quantize_input", False)]


class GatedResidual(Rule):
    op = "gated_residual"

    def concerns(self, module: nn.Module) -> bool:
        return stream_proofs.is_gated_residual(module)

    def obstacle(self, module: nn.Module) -> str | None:
        for name in stream_proofs.PRODUCTS:
            found = None if (part := module._modules.get(name)) is None else quantised(part)
            if isinstance(found, str):
                return f"its {name} {found}"
            if found and found.input_scale is not None:
                return f"its {name} has a static input scale"
        return None

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """Report only unrecognised code. Without this op, the parts still run on our other ops."""
        return isinstance(failure, upstream.UnknownCode)

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        gates = stream_proofs.of_gated_residual(patched(module))
        check = Check(gates.facts)

        def forward(self: Part, x: Any = None, /, *more: object, **named: object) -> object:
            most_rows = math.inf if getattr(x, "is_cpu", False) else MOST_ROWS
            if more or named or not suits(x, most_rows) or check.fails(self):
                return NotImplemented
            if not policy.uses(GatedResidual.op, x, options.any_device):
                return NotImplemented
            try:
                arguments = _arguments(self, gates, x)
            except Declined:
                return NotImplemented
            try:
                mixed, weights = torch.ops.pypto.gated_residual.default(*arguments)
            except RuntimeError:
                # Stock code may take shapes that the op does not, or else raises its own error.
                if is_refusal(fake, arguments):
                    return NotImplemented
                raise
            return (mixed, x, weights) if weights.shape[-1] else mixed

        return Replacement(forward, check)
