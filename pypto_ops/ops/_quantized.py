"""Quantised weights as compressed-tensors and torchao store them, and the rounding of inputs.

A weight is `(q - zero_point) * scale`, with a scale and zero point for each group of a row. `q` is
int8, or packed into int32 words from the low bits up, each field holding `q + 2 ** (bits - 1)`.
The zero points of a packed weight are packed too, but down the columns.
"""

import torch
from torch import Tensor

from pypto_ops.ops._common import check, check_dtype, check_float, check_shape, widen

WORD_BITS = 32
# Half the span of int8, onto which both libraries map a token's largest magnitude.
HALF_SPAN = 127.5
# The most columns whose products of two bytes, one perhaps unsigned, add up within int32.
MAX_INT8_SUM = 1 << 16


def fields_per_element(weight: Tensor, bits: int) -> int:
    return weight.element_size() * 8 // bits


def check_weight(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int, prefix: str = ""
) -> tuple[int, int]:
    """Returns the out and in features. The arguments' names begin with `prefix`."""
    check(
        weight.dtype in (torch.int8, torch.int32),
        lambda: f"{prefix}weight must be int8, or packed into int32, got {weight.dtype}",
    )
    check(
        weight.dim() == 2,
        lambda: f"{prefix}weight must have 2 axes, got shape {list(weight.shape)}",
    )
    check(
        bits == 8 or (bits == 4 and weight.dtype == torch.int32),
        lambda: f"bits must be 8, or 4 for a weight packed into int32, got {bits}",
    )
    features, columns = weight.shape
    check_float(scale, f"{prefix}scale")

    def message() -> str:
        return (
            f"{prefix}scale must have shape [{features}, groups], where groups divides the "
            f"{columns} columns of weight, got {list(scale.shape)}"
        )

    check(scale.dim() == 2, message)
    check(scale.shape[0] == features, message)
    check(scale.shape[1] > 0, message)
    check(columns % scale.shape[1] == 0, message)
    fields = fields_per_element(weight, bits)
    if zero_point is not None:
        check_dtype(zero_point, f"{prefix}zero_point", weight.dtype)
        check_shape(
            zero_point, f"{prefix}zero_point", [(features + fields - 1) // fields, scale.shape[1]]
        )
    return features, columns * fields


def check_takes_int8_input(weight: Tensor, scale: Tensor, zero_point: Tensor | None) -> None:
    def message() -> str:
        return (
            f"quantize_input needs an int8 weight of at most {MAX_INT8_SUM} columns, "
            "with one scale a row and no zero_point"
        )

    check(weight.dtype == torch.int8 and zero_point is None, message)
    check(scale.shape[1] == 1, message)
    check(weight.shape[1] <= MAX_INT8_SUM, message)


def _unpack(stored: Tensor, bits: int) -> Tensor:
    """The signed integers along the last axis."""
    if stored.dtype == torch.int8:
        return stored
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=stored.device)
    return ((stored.unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2) - 2 ** (bits - 1)


def grouped_levels(weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    """`q - zero_point` in fp32, as `[out_features, groups, group_size]`."""
    levels = _unpack(weight, bits).float()
    features, groups = scale.shape
    levels = levels.unflatten(1, (groups, levels.shape[1] // groups))
    if zero_point is None:
        return levels
    return levels - _unpack(zero_point.t(), bits).t()[:features, :, None]


def dequantize(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int, dtype: torch.dtype
) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    levels = grouped_levels(weight, scale, zero_point, bits)
    return (levels * scale.to(wide).unsqueeze(-1)).flatten(1).to(dtype)


def input_steps(x: Tensor) -> Tensor:
    """What one int8 level is worth in each token. Like the levels, it is found in fp32 whatever
    the dtype, so that a tie falls the same way in every precision."""
    peak = x.detach().float().abs().amax(-1, keepdim=True)
    # Some devices divide by a Python number through its reciprocal.
    return (peak / torch.full_like(peak, HALF_SPAN)).clamp(min=torch.finfo(torch.float32).tiny)


def round_tokens(x: Tensor) -> Tensor:
    """Each token on its own 256 levels. Derivatives pass straight through the rounding."""
    if x.shape[-1] == 0:
        return x
    steps, wide = input_steps(x), widen(x)
    levels = (x.detach().float() / steps).round().clamp(-128, 127)
    return (levels.to(wide.dtype) * steps + (wide - wide.detach())).to(x.dtype)
