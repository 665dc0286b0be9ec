"""A layer's second half: the norm, the SwiGLU MLP and the residual."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.experts._experts import gated
from pypto_ops.ops.norms import rms_norm
from pypto_ops.ops.shared.workloads import HIDDEN


def mlp(
    x: Tensor, projections: list[blocks.Projection], quantize_input: bool, activation: str = "silu"
) -> Tensor:
    gates, ups = (projection.reference(x, quantize_input) for projection in projections[:2])
    return projections[2].reference(gated(gates, ups, None, activation), quantize_input)


def reference(
    x: Tensor, norm_weight: Tensor, gate_weight: Tensor, gate_scale: Tensor | None,
    gate_zero_point: Tensor | None, gate_bias: Tensor | None, up_weight: Tensor,
    up_scale: Tensor | None, up_zero_point: Tensor | None, up_bias: Tensor | None,
    down_weight: Tensor, down_scale: Tensor | None, down_zero_point: Tensor | None,
    down_bias: Tensor | None, eps: float, style: str, quantize_input: bool,
) -> Tensor:  # fmt: skip
    projections = [
        blocks.Projection(gate_weight, gate_scale, gate_zero_point, gate_bias),
        blocks.Projection(up_weight, up_scale, up_zero_point, up_bias),
        blocks.Projection(down_weight, down_scale, down_zero_point, down_bias),
    ]
    return x + mlp(rms_norm.reference(x, norm_weight, eps, style), projections, quantize_input)


def checked_result(
    x: Tensor, norm_weight: Tensor, projections: Sequence[blocks.Projection], eps: float,
    style: str, quantize_input: bool,
) -> Tensor:  # fmt: skip
    """The op's checks and fake result. `decoder_layers` passes its own projections."""
    gate, up, down = projections
    blocks.check_input(x, by_sequence=False)
    blocks.check_input_norm(x, norm_weight, eps, style)
    hidden = x.shape[-1]
    inner = gate.check("gate_", x.dtype, hidden, quantize_input)
    blocks.check_features("up_", up.check("up_", x.dtype, hidden, quantize_input), inner)
    blocks.check_features("down_", down.check("down_", x.dtype, inner, quantize_input), hidden)
    return x.new_empty(x.shape)


def _fake(
    x: Tensor, norm_weight: Tensor, gate_weight: Tensor, gate_scale: Tensor | None,
    gate_zero_point: Tensor | None, gate_bias: Tensor | None, up_weight: Tensor,
    up_scale: Tensor | None, up_zero_point: Tensor | None, up_bias: Tensor | None,
    down_weight: Tensor, down_scale: Tensor | None, down_zero_point: Tensor | None,
    down_bias: Tensor | None, eps: float, style: str, quantize_input: bool,
) -> Tensor:  # fmt: skip
    projections = [
        blocks.Projection(gate_weight, gate_scale, gate_zero_point, gate_bias),
        blocks.Projection(up_weight, up_scale, up_zero_point, up_bias),
        blocks.Projection(down_weight, down_scale, down_zero_point, down_bias),
    ]
    return checked_result(x, norm_weight, projections, eps, style, quantize_input)


def _plain(make: Maker, hidden: int, inner: int, bias: bool = False) -> Args:
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return tuple(part for shape in shapes for part in blocks.make_plain(make, *shape, bias))


def _samples(make: Maker) -> Iterator[Args]:
    yield make(2, make.size(1, 4), 40), make(40), *_plain(make, 40, 72, bias=True)
    gate, up = blocks.make_int4(make, 96, 64), blocks.make_int4(make, 96, 64)
    yield make(64), make(64), *gate, *up, *blocks.make_int8(make, 64, 96), 1e-2, "one_plus"
    yield make(0, 40), make(40), *_plain(make, 40, 72)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good = {"x": make(2, 32), "norm_weight": make(32)}
    good |= blocks.named("gate_", blocks.make_int4(make, 5, 32))
    good |= blocks.named("up_", blocks.make_plain(make, 5, 32, bias=True))
    good |= blocks.named("down_", blocks.make_plain(make, 32, 5))
    return blocks.spoilt(
        good | {"eps": 1e-6, "style": "cast_first", "quantize_input": False},
        {"up_weight": make(4, 32), "up_bias": None},
        {"down_weight": make(32, 4)},
        {"down_weight": make(31, 5)},
        {"eps": -1.0},
        {"style": "llama"},
        {"quantize_input": True},
    )


define_op(
    "pypto::mlp_block(Tensor x, Tensor norm_weight,"
    f" {blocks.projection_schema('gate_', 'up_', 'down_')},"
    ' float eps=1e-6, str style="cast_first", bool quantize_input=False) -> Tensor',
    reference=reference,
    fake=_fake,
    npu=host_wrapper("decoding.mlp_block", "mlp_block"),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"... _, _, {', '.join([blocks.PROJECTION_AXES] * 3)} -> ... _",
    flops=lambda x, norm_weight, gate_weight, *rest: 6 * x.numel() * gate_weight.shape[0],
    workload=lambda make: (make(1, HIDDEN), make(HIDDEN), *_plain(make, HIDDEN, 3 * HIDDEN)),
)
