"""How a sublayer of Qwen4 reads the residual streams. It normalises them, gates them, and returns
their mean and the weights with which the sublayer's result is added back to them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.hyper_connections import mix_streams
from pypto_ops.ops.hyper_connections._streams import checked_width
from pypto_ops.ops.norms import rms_norm
from pypto_ops.ops.shared.common import check
from pypto_ops.ops.shared.workloads import HIDDEN

PREFIXES = "down_", "up_", "inject_"


def read_streams(
    x: Tensor, norm_weight: Tensor, count: int, projections: Sequence[blocks.Projection],
    eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The reference. `projections` are down, up, and the injection's if there is one."""
    down, up, *inject = projections
    normed = rms_norm.reference(x, norm_weight, eps, style, x.shape[-1] // count)
    low = F.silu(down.reference(normed, quantize_input) / count)
    mixed = mix_streams.reference(normed, up.reference(low, quantize_input), count)
    if not inject:
        return mixed, x.new_empty([*x.shape[:-1], 0])
    return mixed, 2 * (inject[0].reference(normed, quantize_input) / count).sigmoid()


def reference(
    x: Tensor, norm_weight: Tensor, count: int, down_weight: Tensor, down_scale: Tensor | None,
    down_zero_point: Tensor | None, down_bias: Tensor | None, up_weight: Tensor,
    up_scale: Tensor | None, up_zero_point: Tensor | None, up_bias: Tensor | None,
    inject_weight: Tensor | None, inject_scale: Tensor | None, inject_zero_point: Tensor | None,
    inject_bias: Tensor | None, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    projections = [
        blocks.Projection(down_weight, down_scale, down_zero_point, down_bias),
        blocks.Projection(up_weight, up_scale, up_zero_point, up_bias),
    ]
    if inject_weight is not None:
        projections.append(
            blocks.Projection(inject_weight, inject_scale, inject_zero_point, inject_bias)
        )
    return read_streams(x, norm_weight, count, projections, eps, style, quantize_input)


def check_products(
    x: Tensor,
    count: int,
    projections: Sequence[blocks.Projection],
    prefixes: Sequence[str],
    quantize_input: bool,
) -> None:
    (down, up, *inject), width = projections, x.shape[-1]
    rank = down.check(prefixes[0], x.dtype, width, quantize_input)
    blocks.check_features(prefixes[1], up.check(prefixes[1], x.dtype, rank, quantize_input), width)
    if inject:
        rows = inject[0].check(prefixes[2], x.dtype, width, quantize_input)
        blocks.check_features(prefixes[2], rows, count)


def fake(
    x: Tensor, norm_weight: Tensor, count: int, down_weight: Tensor, down_scale: Tensor | None,
    down_zero_point: Tensor | None, down_bias: Tensor | None, up_weight: Tensor,
    up_scale: Tensor | None, up_zero_point: Tensor | None, up_bias: Tensor | None,
    inject_weight: Tensor | None, inject_scale: Tensor | None, inject_zero_point: Tensor | None,
    inject_bias: Tensor | None, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    projections = [
        blocks.Projection(down_weight, down_scale, down_zero_point, down_bias),
        blocks.Projection(up_weight, up_scale, up_zero_point, up_bias),
    ]
    if inject_weight is not None:
        projections.append(
            blocks.Projection(inject_weight, inject_scale, inject_zero_point, inject_bias)
        )
    blocks.check_input(x, by_sequence=False)
    hidden, injects = checked_width(x, "x", count), inject_weight is not None
    parts = {"scale": inject_scale, "zero_point": inject_zero_point, "bias": inject_bias}
    given = [name for name, part in parts.items() if part is not None]
    check(injects or not given, lambda: f"inject_{given[0]} needs inject_weight")
    blocks.check_input_norm(x, norm_weight, eps, style)
    check_products(x, count, projections, PREFIXES, quantize_input)
    tokens = x.shape[:-1]
    return x.new_empty([*tokens, hidden]), x.new_empty([*tokens, count if injects else 0])


def make_arguments(make: Maker, *shape: int, rank: int) -> Args:
    *tokens, count, hidden = shape
    width = count * hidden
    sizes = (rank, width), (width, rank), (count, width)
    parts = (part for size in sizes for part in blocks.make_plain(make, *size))
    return make(*tokens, width), make(width), count, *parts


def _samples(make: Maker) -> Iterator[Args]:
    yield make_arguments(make, 2, make.size(1, 4), 3, 40, rank=24)
    down, up = blocks.make_int4(make, 24, 64), blocks.make_plain(make, 64, 24, bias=True)
    yield make(64), make(64), 2, *down, *up, None, None, None, None, 1e-2, "cast_first"
    yield make_arguments(make, 0, 3, 40, rank=24)
    if make.long:
        yield make_arguments(make, 150, 3, 40, rank=24)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good = {"x": make(2, 32), "norm_weight": make(32), "count": 4}
    good |= blocks.named("down_", blocks.make_int4(make, 5, 32))
    good |= blocks.named("up_", blocks.make_plain(make, 32, 5))
    good |= blocks.named("inject_", blocks.make_plain(make, 4, 32, bias=True))
    return blocks.spoilt(
        good | {"eps": 1e-6, "style": "one_plus", "quantize_input": False},
        {"count": 0},
        {"x": make(2, 30)},
        {"norm_weight": make(8)},
        {"up_weight": make(32, 4)},
        {"up_weight": make(8, 5)},
        {"inject_weight": make(3, 32), "inject_bias": None},
        {"inject_bias": make(4), "inject_weight": None},
        {"eps": -1.0},
        {"style": "llama"},
        {"quantize_input": True},
    )


def _flops(x: Tensor, norm_weight: Tensor, count: int, down_weight: Tensor, *rest: Any) -> int:
    *_, inject_weight, _scale, _zero_point, _bias, _eps, _style, _int8 = rest
    return 2 * x.numel() * (2 * down_weight.shape[0] + (0 if inject_weight is None else count))


define_op(
    "pypto::gated_residual(Tensor x, Tensor norm_weight, int count,"
    f" {blocks.projection_schema(*PREFIXES[:2])}, Tensor? inject_weight=None,"
    " Tensor? inject_scale=None, Tensor? inject_zero_point=None, Tensor? inject_bias=None,"
    ' float eps=1e-6, str style="one_plus", bool quantize_input=False) -> (Tensor, Tensor)',
    reference=reference,
    fake=fake,
    npu=host_wrapper("hyper_connections.gated_residual", "gated_residual"),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"... _, _, {', '.join([blocks.PROJECTION_AXES] * 3)} -> ... _, ... _",
    flops=_flops,
    workload=lambda make: make_arguments(make, 1, 4, HIDDEN, rank=320),
)
