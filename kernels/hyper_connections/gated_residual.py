"""Qwen4's gated residual in one launch of four stages: the norm, the products that narrow it, the
product that widens it again, and the mix."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pypto
import torch

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Norm, Stage
from pypto_ops.kernels.decoding._sublayers import Tensors, layers_in, named_operands
from pypto_ops.kernels.hyper_connections._mhc import times_sigmoid
from pypto_ops.kernels.hyper_connections.streams import as_streams, write_mix
from pypto_ops.kernels.norms import rms_norm
from pypto_ops.kernels.products._products import Layer, Product, Source, Step, Tokens
from pypto_ops.kernels.shared.common import (
    FP32,
    as_rows,
    barrier,
    cast_to,
    empty_with_slack,
    jit_options,
    load_rows,
    no_combine_axis,
    silu,
)
from pypto_ops.kernels.shared.entries import Argument, Parameter, entry
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.decoding._blocks import Projection
from pypto_ops.ops.hyper_connections.gated_residual import PREFIXES


def _write_product(
    stage: Stage, layer: Layer, x: pypto.Tensor, out: pypto.Tensor, activate: Any = None
) -> None:
    """``activate`` takes the product in fp32."""

    def write(row: pypto.SymInt, step: Step) -> None:
        sums = layer.sums(Tokens(load_rows(x, row, stage.rows), Source.WITH_SLACK), step)
        with _blocks.finishing(layer.product):
            value = activate(cast_to(sums.result(), FP32)) if activate else sums.result()
            pypto.assemble(cast_to(value, out.dtype), [row, step.first], out)

    stage.each_block(x, write)


@dataclass(frozen=True)
class Gates:
    """The compile-time parameters of a gated residual."""

    norm: Norm
    count: int
    products: tuple[Product, ...]  # Down, up, and the injection's if there is one.

    def stages(self) -> list[Stage]:
        return [Stage.of(product, few_steps=True) for product in self.products]

    def scratch(self, x: torch.Tensor) -> dict[str, Argument]:
        """What passes between the stages. A name that ends in `_apart` has an axis of streams."""
        (down, up, *inject), rows = self.products, x.numel() // x.shape[-1]
        slack = max(each.slack for each in (down, *inject))
        wide = {"normed": slack, "logits": 0}
        made = {name: empty_with_slack(x, (rows, down.size), wide[name]) for name in wide}
        made |= {f"{name}_apart": as_streams(made[name], self.count) for name in wide}
        made["low"] = empty_with_slack(x, (rows, up.size), up.slack)
        return {name: Argument(tensor, 1) for name, tensor in made.items()}

    def write(self, tensors: Tensors, streams: pypto.Tensor) -> None:
        """Opens its loops. They write `mixed`, which has one stream, and `weights`."""
        stages, share, normed = self.stages(), 1 / self.count, tensors["normed"]
        down, up, *inject = layers_in(tensors, PREFIXES[: len(stages)], *stages)
        norm = tensors["norm_weight"], self.norm.eps, self.norm.style
        rms_norm.write_norm(streams, *norm, tensors["normed_apart"])
        for _ in barrier():
            no_combine_axis()
            _write_product(stages[0], down, normed, tensors["low"], lambda v: silu(v * share))
            for layer in inject:
                out = tensors["weights"]
                _write_product(stages[2], layer, normed, out, lambda v: times_sigmoid(2, v * share))
        for _ in barrier():
            _write_product(stages[1], up, tensors["low"], tensors["logits"])
        for _ in barrier():
            write_mix(tensors["normed_apart"], tensors["logits_apart"], tensors["mixed"])


@functools.cache
def _kernel(gates: Gates, parameters: tuple[tuple[str, Parameter], ...]) -> Kernel:
    def body(given: list[pypto.Tensor]) -> None:
        tensors: Mapping[str, pypto.Tensor] = dict(zip(dict(parameters), given, strict=True))
        gates.write(tensors, tensors["streams"])

    options = jit_options(_blocks.steps_in_flight(*gates.stages()))
    return entry("gated_residual_kernel", dict(parameters), body, options)


def gated_residual(
    x: torch.Tensor, norm_weight: torch.Tensor, count: int, down_weight: torch.Tensor,
    down_scale: torch.Tensor | None, down_zero_point: torch.Tensor | None,
    down_bias: torch.Tensor | None, up_weight: torch.Tensor, up_scale: torch.Tensor | None,
    up_zero_point: torch.Tensor | None, up_bias: torch.Tensor | None,
    inject_weight: torch.Tensor | None, inject_scale: torch.Tensor | None,
    inject_zero_point: torch.Tensor | None, inject_bias: torch.Tensor | None, eps: float,
    style: str, quantize_input: bool,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    layers = [
        Projection(down_weight, down_scale, down_zero_point, down_bias),
        Projection(up_weight, up_scale, up_zero_point, up_bias),
    ]
    if inject_weight is not None:
        layers.append(Projection(inject_weight, inject_scale, inject_zero_point, inject_bias))
    *tokens, width = x.shape
    sizes = (width, len(layers[0].weight), width)[: len(layers)]
    products, _ = _blocks.products_of(layers, sizes, x, quantize_input)
    gates = Gates(Norm(eps, style), count, tuple(products))
    mixed = x.new_empty(*tokens, width // count)
    weights = x.new_empty(*tokens, count * len(layers[2:]))
    arguments = {
        "streams": Argument(as_streams(x, count), 1),
        "norm_weight": Argument(as_streams(norm_weight, count)),
        "mixed": Argument(as_streams(mixed, 1), 1),
        **({"weights": Argument(as_rows(weights), 1)} if layers[2:] else {}),
        **gates.scratch(x),
    }
    for each in zip(PREFIXES, products, layers, strict=False):
        arguments |= named_operands(*each)
    kernel = _kernel(gates, tuple((name, each.parameter) for name, each in arguments.items()))
    launch(kernel, *(each.tensor for each in arguments.values()))
    return mixed, weights
