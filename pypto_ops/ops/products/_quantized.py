"""Quantised weights as checkpoints store them, and the rounding of inputs.

A weight is `(q - zero_point) * scale`, with a scale and zero point for each group of a row. `q` is
int8, or packed into int32 words from the low bits up, each field holding `q + 2 ** (bits - 1)`.
The zero points of a packed weight are packed too, but down the columns.

`q` may also be FP8, with no zero point, and with a scale for each block of rows and columns.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.ops.shared.common import check, check_dtype, check_float, check_shape, widen

WORD_BITS = 32
FP8 = torch.float8_e4m3fn
# The side of the blocks in published FP8 checkpoints.
FP8_BLOCK = 128
# Half the span of int8, onto which torchao and compressed-tensors map a token's largest magnitude.
HALF_SPAN = 127.5
# The most columns whose products of two bytes, one perhaps unsigned, add up within int32.
MAX_INT8_SUM = 1 << 16


def fields_per_element(weight: Tensor, bits: int) -> int:
    return weight.element_size() * 8 // bits


def _has_standard_blocks(size: int, count: int) -> bool:
    return count == (size + FP8_BLOCK - 1) // FP8_BLOCK


def block_length(size: int, count: int) -> int:
    """How many of an FP8 weight's `size` rows or columns share each of `count` scales. Only
    standard blocks may end in a short one."""
    return FP8_BLOCK if _has_standard_blocks(size, count) else size // count


def _check_scale(weight: Tensor, scale: Tensor, prefix: str) -> None:
    *experts, features, columns = weight.shape
    is_fp8 = weight.dtype == FP8

    def message() -> str:
        wanted = (
            f"a scale for each block of the {features} by {columns} weight, where blocks are "
            f"equal or {FP8_BLOCK} long"
            if is_fp8
            else f"shape {[*experts, features]} and then groups, which divides the {columns} "
            "columns of weight"
        )
        return f"{prefix}scale must have {wanted}, got {list(scale.shape)}"

    def cuts(size: int, count: int) -> bool:
        return (is_fp8 and _has_standard_blocks(size, count)) or (count > 0 and size % count == 0)

    check_float(scale, f"{prefix}scale")
    check(scale.dim() == weight.dim(), message)
    *leading, rows, groups = scale.shape
    check(leading == experts, message)
    check(cuts(features, rows) if is_fp8 else rows == features, message)
    check(groups > 0, message)
    check(cuts(columns, groups), message)


def check_weight(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int,
    prefix: str = "", name: str = "", axes: int = 2,
) -> tuple[int, int]:  # fmt: skip
    """Returns the out and in features. The arguments' names begin with `prefix`, unless the weight
    has a `name`. With three axes, the first counts experts."""
    name = name or f"{prefix}weight"
    check(
        weight.dtype in (torch.int8, torch.int32, FP8),
        lambda: f"{name} must be int8, float8_e4m3fn or packed into int32, got {weight.dtype}",
    )
    check(
        weight.dim() == axes,
        lambda: f"{name} must have {axes} axes, got shape {list(weight.shape)}",
    )
    check(
        bits == 8 or (bits == 4 and weight.dtype == torch.int32),
        lambda: f"bits must be 8, or 4 for a weight packed into int32, got {bits}",
    )
    _check_scale(weight, scale, prefix)
    (*experts, features, columns), fields = weight.shape, fields_per_element(weight, bits)
    if zero_point is not None:
        check(weight.dtype != FP8, lambda: f"{prefix}zero_point must be None for an FP8 weight")
        check_dtype(zero_point, f"{prefix}zero_point", weight.dtype)
        shape = [*experts, (features + fields - 1) // fields, scale.shape[-1]]
        check_shape(zero_point, f"{prefix}zero_point", shape)
    return features, columns * fields


def check_takes_int8_input(weight: Tensor, scale: Tensor, zero_point: Tensor | None) -> None:
    def message() -> str:
        return (
            f"quantize_input needs an int8 weight of at most {MAX_INT8_SUM} columns, "
            "with one scale a row and no zero_point"
        )

    check(weight.dtype == torch.int8 and zero_point is None, message)
    check(scale.shape[-1] == 1, message)
    check(weight.shape[-1] <= MAX_INT8_SUM, message)


def check_input_scale(
    input_scale: Tensor | None, quantize_input: bool, prefix: str = "", experts: Sequence[int] = ()
) -> None:
    if input_scale is None:
        return
    name = f"{prefix}input_scale"
    check(quantize_input, lambda: f"{name} needs a quantised weight and quantize_input")
    check_float(input_scale, name)
    if experts:
        return check_shape(input_scale, name, experts)
    check(
        input_scale.numel() == 1,
        lambda: f"{name} must have one element, got shape {list(input_scale.shape)}",
    )


def _unpack(stored: Tensor, bits: int) -> Tensor:
    """The signed numbers along the last axis."""
    if stored.dtype != torch.int32:
        return stored
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=stored.device)
    # Within a scan over experts, ONNX's exporter cannot translate `>>`.
    shifted = stored.unsqueeze(-1).bitwise_right_shift(shifts)
    return (shifted & (2**bits - 1)).flatten(-2) - 2 ** (bits - 1)


def levels(weight: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    """`q - zero_point` in fp32."""
    found = _unpack(weight.detach(), bits).float()
    if zero_point is None:
        return found
    (features, size), groups = found.shape, zero_point.shape[1]
    zeros = _unpack(zero_point.t(), bits).t()[:features, :, None]
    return (found.unflatten(1, (groups, size // groups)) - zeros).flatten(1)


def in_blocks(matrix: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """A matrix of the weight's full shape, as `[scale's rows, height, scale's columns, width]`.
    Short blocks are filled up with zeros."""
    (features, size), (rows, groups) = matrix.shape, scale.shape
    if weight.dtype != FP8:
        return matrix.reshape(rows, 1, groups, size // groups)
    height, width = block_length(features, rows), block_length(size, groups)
    padded = F.pad(matrix, (0, groups * width - size, 0, rows * height - features))
    return padded.reshape(rows, height, groups, width)


def dequantize(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int, dtype: torch.dtype
) -> Tensor:
    found, wide = levels(weight, zero_point, bits), torch.promote_types(dtype, torch.float32)
    blocks = in_blocks(found, weight, scale) * scale.to(wide)[:, None, :, None]
    return blocks.flatten(2).flatten(0, 1)[: found.shape[0], : found.shape[1]].to(dtype)


def input_steps(x: Tensor, input_scale: Tensor | None = None) -> Tensor:
    """Each token's int8 quantisation scale. Like the int8 values, it is computed in fp32 whatever
    the dtype, so that ties round the same way in every precision."""
    if input_scale is None:
        peak = x.detach().float().abs().amax(-1, keepdim=True)
        # Some devices divide by a Python number through its reciprocal.
        steps = peak / torch.full_like(peak, HALF_SPAN)
    else:
        steps = input_scale.detach().float().reshape(1)
    return steps.clamp(min=torch.finfo(torch.float32).tiny)


def round_tokens(x: Tensor, input_scale: Tensor | None = None) -> Tensor:
    """Each token quantised to int8 and dequantised again. Derivatives pass straight through the
    rounding."""
    if x.shape[-1] == 0:
        return x
    steps, wide = input_steps(x, input_scale), widen(x)
    rounded = (x.detach().float() / steps).round().clamp(-128, 127)
    passed = (wide - wide.detach()).where(wide.isfinite(), 0)
    return (rounded.to(wide.dtype) * steps + passed).to(x.dtype)
