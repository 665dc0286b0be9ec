"""`F.linear` on an int8, int4 or FP8 weight, with the input left as it is or rounded to int8."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.products._quantized import (
    FP8,
    WORD_BITS,
    check_input_scale,
    check_takes_int8_input,
    check_weight,
    dequantize,
    fields_per_element,
    in_blocks,
    input_steps,
    levels,
    round_tokens,
)
from pypto_ops.ops.products.linear import flatten_tokens
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_float,
    check_grad,
    check_shape,
    widen,
)
from pypto_ops.ops.shared.workloads import HIDDEN, ROWS


def reference(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    bits: int,
    quantize_input: bool,
    input_scale: Tensor | None = None,
) -> Tensor:
    dense = dequantize(weight, scale, zero_point, bits, x.dtype)
    return F.linear(round_tokens(x, input_scale) if quantize_input else x, dense, bias)


def backward_reference(
    grad: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int
) -> Tensor:
    return grad @ dequantize(weight, scale, zero_point, bits, grad.dtype)


def _scale_reference(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bits: int,
    quantize_input: bool,
    input_scale: Tensor | None,
) -> Tensor:
    rows = flatten_tokens(widen(x))
    rows = round_tokens(rows, input_scale) if quantize_input else rows
    terms = (flatten_tokens(widen(grad)).t() @ rows) * levels(weight, zero_point, bits)
    return in_blocks(terms, weight, scale).sum((1, 3)).to(scale.dtype)


def _check_matches_weight(rows: Tensor, name: str, size: int) -> None:
    def message() -> str:
        return f"{name} must have shape [..., {size}] to match weight, got {list(rows.shape)}"

    check_float(rows, name)
    check(rows.dim() >= 1, message)
    check(rows.shape[-1] == size, message)


def fake(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    bits: int,
    quantize_input: bool,
    input_scale: Tensor | None = None,
) -> Tensor:
    features, size = check_weight(weight, scale, zero_point, bits)
    _check_matches_weight(x, "x", size)
    if bias is not None:
        check_dtype(bias, "bias", x.dtype)
        check_shape(bias, "bias", [features])
    if quantize_input:
        check_takes_int8_input(weight, scale, zero_point)
    check_input_scale(input_scale, quantize_input)
    return x.new_empty(*x.shape[:-1], features)


def _backward_fake(
    grad: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int
) -> Tensor:
    features, size = check_weight(weight, scale, zero_point, bits)
    _check_matches_weight(grad, "grad", features)
    return grad.new_empty(*grad.shape[:-1], size)


def _scale_fake(
    grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int,
    quantize_input: bool, input_scale: Tensor | None,
) -> Tensor:  # fmt: skip
    out = fake(x, weight, scale, zero_point, None, bits, quantize_input, input_scale)
    check_grad(grad, "grad", out)
    return scale.new_empty(scale.shape)


def _save(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    *options: Any,
) -> Args:
    """Keeps no activation for a frozen scale."""
    return x if scale.requires_grad else None, weight, scale, zero_point, *options


def _backward(
    needs: Sequence[bool],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bits: int,
    *rounding: Any,
) -> Args:
    stored = weight, scale, zero_point, bits
    return (
        _input_gradient(grad, *stored) if needs[0] else None,
        None,
        scale_gradient(grad, x, *stored, *rounding) if needs[2] else None,
        None,
        flatten_tokens(grad).sum(0) if needs[4] else None,
    )


def make_weight(
    make: Maker, features: int, groups: int, group_size: int, bits: int = 8, packed: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """A weight whose values are about 1, with its scales and zero points."""
    dtype, fields = (torch.int32, WORD_BITS // bits) if packed else (torch.int8, 1)
    return (
        make(features, groups * group_size // fields, dtype=dtype),
        make(features, groups) / 2 ** (bits - 1),
        make(-(-features // fields), groups, dtype=dtype),
    )


def make_fp8(make: Maker, shape: Sequence[int], blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A weight whose values are about 1, and its scales. Some of its codes are subnormal."""
    return (4 * make(*shape, dtype=torch.float32)).to(FP8), make(*blocks) / 4


def clear_of_ties(x: Tensor, input_scale: Tensor | None = None) -> Tensor:
    """`x` without the values that lie halfway between two int8 levels.

    An NPU's division may be off by a few ulps, and would round those to the other level. A token's
    peak is always such a value, so it is made positive, where both roundings are clamped to 127.
    """
    x = torch.where(x == -x.abs().amax(-1, keepdim=True), -x, x)
    return x.masked_fill(is_near_tie(x, input_scale, ulps=4), 0)


def is_near_tie(x: Tensor, input_scale: Tensor | None, ulps: int) -> Tensor:
    quotients = x.float() / input_steps(x, input_scale)
    margin = ulps * torch.finfo(torch.float32).eps * quotients.abs()
    return ((quotients % 1 - 0.5).abs() <= margin) & (quotients < 127)


def _samples(make: Maker) -> Iterator[Args]:
    features = make.size(1, 70)
    int4 = make_weight(make, features, 3, 32, bits=4, packed=True)
    yield make(2, make.size(1, 8), 96), *int4, make(features), 4
    weight, scale, _ = make_weight(make, features, 1, 75)
    # The rounding is a staircase, whose differences in fp64 are not the straight-through gradient.
    if make.dtype != torch.float64:
        x = clear_of_ties(make(make.size(1, 40), 75))
        yield x, weight, scale, None, make(features), 8, True
        yield make(0, 75), weight, scale, None, None, 8, True
        static = torch.tensor([0.02])  # It clamps the largest values.
        x = clear_of_ties(make(make.size(1, 40), 75), static)
        yield x, weight, scale, None, None, 8, True, static
        if make.long:
            yield clear_of_ties(make(300, 75)), weight, scale, None, make(features), 8, True
    yield make(75), weight, scale.to(torch.promote_types(make.dtype, torch.float32))
    yield make(make.size(65, 80), 40), *make_weight(make, 5, 2, 20, packed=True)
    yield make(make.size(1, 16), 144), *make_fp8(make, (136, 144), (2, 2))
    yield make.falls_back(make(2, 0), *make_weight(make, 3, 1, 0), make(3))


def _workload(make: Maker) -> Args:
    weight, scale, _ = make_weight(make, 3 * HIDDEN, 1, HIDDEN)
    return clear_of_ties(make(*ROWS)), weight, scale, None, None, 8, True


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x = make(2, 16)
    weight, scale, zero_point = make_weight(make, 3, 2, 8)
    packed, _, packed_zero_point = make_weight(make, 3, 2, 8, bits=4, packed=True)
    yield "x", (make(2, 16, dtype=torch.int32), weight, scale)
    yield "x", (make(2, 15), weight, scale)
    yield "x", (x, packed, scale)
    yield "x", (make(), weight, scale)
    yield "weight", (x, make(3, 16), scale)
    yield "weight", (x, weight[0], scale)
    yield "scale", (x, weight, zero_point)
    yield "scale", (x, weight, make(3))
    yield "scale", (x, weight, make(4, 2))
    yield "scale", (x, weight, make(3, 0))
    yield "scale", (x, weight, make(3, 3))
    yield "scale", (x, packed, make(3, 4), None, None, 4)
    yield "zero_point", (x, weight, scale, zero_point[:, :1])
    yield "zero_point", (x, weight, scale, packed_zero_point)
    yield "zero_point", (x, packed, scale, zero_point.int(), None, 4)
    yield "bias", (x, weight, scale, None, make(4))
    yield "bias", (x, weight, scale, None, make(3, dtype=torch.int32))
    yield "bits", (x, weight, scale, None, None, 4)
    yield "bits", (x, packed, scale, None, None, 3)
    yield "quantize_input", (x, weight, scale, None, None, 8, True)
    yield "quantize_input", (x, weight, scale[:, :1], zero_point[:, :1], None, 8, True)
    yield "quantize_input", (x, packed, scale[:, :1], None, None, 4, True)
    yield "input_scale", (x, weight, scale[:, :1], None, None, 8, False, make(1))
    yield "input_scale", (x, weight, scale[:, :1], None, None, 8, True, make(2))
    yield "input_scale", (x, weight, scale[:, :1], None, None, 8, True, weight[0, 0])
    fp8, _ = make_fp8(make, (3, 16), ())
    yield "weight", (x, fp8.view(torch.float8_e5m2), scale)
    yield "scale", (x, fp8, make(2, 2))
    yield "scale", (x, fp8, make(1, 3))
    yield "zero_point", (x, fp8, scale, fp8[:, :2])
    yield "quantize_input", (x, fp8, scale[:, :1], None, None, 8, True)


_input_gradient = define_op(
    "pypto::_quantized_linear_backward(Tensor grad, Tensor weight, Tensor scale,"
    " Tensor? zero_point, int bits) -> Tensor",
    reference=backward_reference,
    npu=host_wrapper("products.quantized_linear", "quantized_linear_backward"),
    fake=_backward_fake,
    axes="... _, _ _, _ _, _ _ -> ... _",
    flops=lambda grad, weight, scale, zero_point, bits: (
        2 * grad.numel() * weight.shape[1] * fields_per_element(weight, bits)
    ),
)

scale_gradient = define_op(
    "pypto::_quantized_linear_scale_backward(Tensor grad, Tensor x, Tensor weight, Tensor scale,"
    " Tensor? zero_point, int bits, bool quantize_input, Tensor? input_scale=None) -> Tensor",
    reference=_scale_reference,
    fake=_scale_fake,
    axes="... _, ... _, _ _, _ _, _ _, * -> _ _",
    flops=lambda grad, x, *rest: 2 * grad.numel() * x.shape[-1],
)

define_op(
    "pypto::quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? zero_point=None,"
    " Tensor? bias=None, int bits=8, bool quantize_input=False, Tensor? input_scale=None)"
    " -> Tensor",
    reference=reference,
    npu=host_wrapper("products.quantized_linear", "quantized_linear"),
    fake=fake,
    save=_save,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    workload=_workload,
    axes="... _, _ _, _ _, _ _, _, * -> ... _",
    autocast=("x", "bias"),
    flops=lambda x, weight, *rest: 2 * x.numel() * weight.shape[0],
)
