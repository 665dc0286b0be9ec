"""What follows attention or the delta rule in a layer: the output product and the residual."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.products.quantized_linear import clear_of_ties
from pypto_ops.ops.shared.workloads import HEAD, HEADS, HIDDEN


def reference(
    x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None, zero_point: Tensor | None,
    bias: Tensor | None, gate: Tensor | None, quantize_input: bool,
) -> Tensor:  # fmt: skip
    out = blocks.Projection(weight, scale, zero_point, bias)
    return residual + out.reference(x if gate is None else x * gate.sigmoid(), quantize_input)


def _fake(
    x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None, zero_point: Tensor | None,
    bias: Tensor | None, gate: Tensor | None, quantize_input: bool,
) -> Tensor:  # fmt: skip
    out = blocks.Projection(weight, scale, zero_point, bias)
    blocks.check_input(x, by_sequence=False)
    shape = *x.shape[:-1], out.check("", x.dtype, x.shape[-1], quantize_input)
    blocks.check_like(residual, "residual", x.dtype, shape)
    if gate is not None:
        blocks.check_like(gate, "gate", x.dtype, x.shape)
    return x.new_empty(shape)


def _samples(make: Maker) -> Iterator[Args]:
    rows = 2, make.size(1, 4)
    plain = blocks.make_plain(make, 40, 64, bias=True)
    yield make(*rows, 64), make(*rows, 40), *plain, make(*rows, 64)
    yield make(64), make(40), *blocks.make_int4(make, 40, 64)
    if make.dtype != torch.float64:  # As in quantized_linear's samples.
        int8 = blocks.make_int8(make, 40, 64)
        yield clear_of_ties(make(*rows, 64)), make(*rows, 40), *int8, None, True
    yield make(0, 64), make(0, 40), *plain


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    int4 = blocks.named("", blocks.make_int4(make, 3, 32))
    good = {"x": make(2, 32), "residual": make(2, 3), **int4, "bias": make(3)}
    return blocks.spoilt(
        good | {"gate": make(2, 32), "quantize_input": False},
        {"x": make(2, 0)},
        {"residual": make(1, 3)},
        {"weight": int4["weight"][:, :3]},
        {"weight": make(3, 32)},
        {"weight": int4["weight"], "scale": None, "zero_point": None},
        {"weight": make(0, 32), "scale": None, "zero_point": None},
        {"zero_point": int4["zero_point"], "weight": make(3, 32), "scale": None},
        {"gate": make(1, 32)},
        {"quantize_input": True},
    )


def _workload(make: Maker) -> Args:
    return make(1, HEADS * HEAD), make(1, HIDDEN), *blocks.make_plain(make, HIDDEN, HEADS * HEAD)


define_op(
    "pypto::output_block(Tensor x, Tensor residual, Tensor weight, Tensor? scale=None,"
    " Tensor? zero_point=None, Tensor? bias=None, Tensor? gate=None, bool quantize_input=False)"
    " -> Tensor",
    reference=reference,
    fake=_fake,
    npu=host_wrapper("decoding.output_block", "output_block"),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"... _, ... _, {blocks.PROJECTION_AXES}, ... _ -> ... _",
    flops=lambda x, residual, weight, *rest: 2 * x.numel() * weight.shape[0],
    workload=_workload,
)
