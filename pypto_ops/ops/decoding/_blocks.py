"""What the block ops share: a linear layer, plain or quantised, given as four arguments."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.ops.norms import rms_norm
from pypto_ops.ops.products import quantized_linear
from pypto_ops.ops.products._quantized import (
    WORD_BITS,
    check_input_scale,
    check_takes_int8_input,
    check_weight,
    dequantize,
)
from pypto_ops.ops.shared.common import check, check_dtype, check_float, check_shape

PROJECTION_AXES = "_ _, _ _, _ _, _"
# The suffixes of a projection's argument names. The block ops have no input_scale.
PARTS = "weight", "scale", "zero_point", "bias", "input_scale"


@dataclass(frozen=True)
class Projection:
    """The operands of `linear` if there is no scale, and otherwise of `quantized_linear`.

    In a stack of experts, each has a leading axis.
    """

    weight: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    bias: Tensor | None = None
    input_scale: Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        """Its four arguments in a block op."""
        return iter((self.weight, self.scale, self.zero_point, self.bias))

    @property
    def parts(self) -> tuple[Any, ...]:
        return *self, self.input_scale

    def by_expert(self) -> list["Projection"]:
        count = self.weight.shape[0]
        columns = ([None] * count if part is None else part.unbind() for part in self.parts)
        return [Projection(*parts) for parts in zip(*columns, strict=True)]

    def bits(self, depth: int) -> int:
        """The bit width of a quantised weight, inferred from its shape."""
        packed = self.weight.dtype == torch.int32
        return 4 if packed and self.weight.shape[-1] * WORD_BITS == 4 * depth else 8

    def reference(self, x: Tensor, quantize_input: bool) -> Tensor:
        weight, scale, zero_point, bias = self
        if scale is None:
            return F.linear(x, weight, bias)
        options = self.bits(x.shape[-1]), quantize_input, self.input_scale
        return quantized_linear.reference(x, weight, scale, zero_point, bias, *options)

    def dense(self, depth: int, dtype: torch.dtype) -> Tensor:
        if self.scale is None:
            return self.weight
        return dequantize(self.weight, self.scale, self.zero_point, self.bits(depth), dtype)

    def checked_shape(
        self, prefix: str, name: str, dtype: torch.dtype, depth: int, quantize_input: bool
    ) -> list[int]:
        """Checks all but the bias against the weight, and returns its shape once unpacked. The
        weight is called `name`, and the other names begin with `prefix`."""
        (weight, scale, zero_point, _), shape = self, list(self.weight.shape)
        if scale is None:
            check_dtype(weight, name, dtype)
            check(zero_point is None, lambda: f"{prefix}zero_point needs {prefix}scale")
        else:
            bits = self.bits(depth)
            _, shape[-1] = check_weight(weight, scale, zero_point, bits, prefix, name, len(shape))
            if quantize_input:
                check_takes_int8_input(weight, scale, zero_point)
        check_input_scale(
            self.input_scale, quantize_input and scale is not None, prefix, shape[:-2]
        )
        return shape

    def check(self, prefix: str, dtype: torch.dtype, depth: int, quantize_input: bool) -> int:
        """Returns the out features. The arguments' names begin with `prefix`."""
        name = f"{prefix}weight"

        def message() -> str:
            return (
                f"{name} must have at least one row, of {depth} features, "
                f"got shape {list(self.weight.shape)}"
            )

        check(self.weight.dim() == 2, message)
        features, size = self.checked_shape(prefix, name, dtype, depth, quantize_input)
        check(features > 0, message)
        check(size == depth, message)
        if self.bias is not None:
            check_like(self.bias, f"{prefix}bias", dtype, [features])
        return features


def projection_schema(*prefixes: str) -> str:
    return ", ".join(
        f"Tensor {p}weight, Tensor? {p}scale, Tensor? {p}zero_point, Tensor? {p}bias"
        for p in prefixes
    )


def output_features(operands: Args, count: int) -> int:
    """The total of the `count` projections, of four arguments each, that `operands` begins with."""
    return sum(weight.shape[0] for weight in operands[: 4 * count : 4])


def check_like(tensor: Tensor, name: str, dtype: torch.dtype, shape: Any) -> None:
    check_dtype(tensor, name, dtype)
    check_shape(tensor, name, shape)


def check_input(x: Tensor, by_sequence: bool) -> None:
    def message() -> str:
        axes = "batch, tokens" if by_sequence else "..."
        return f"x must have shape [{axes}, features], with features >= 1, got {list(x.shape)}"

    check_float(x, "x")
    check(x.dim() == 3 if by_sequence else x.dim() >= 1, message)
    check(x.shape[-1] > 0, message)


def check_input_norm(x: Tensor, weight: Tensor, eps: float, style: str) -> None:
    """Unlike `rms_norm`, a block wants the norm's weight in the dtype of x."""
    check_dtype(weight, "norm_weight", x.dtype)
    rms_norm.check_norm(x, weight, "norm_weight", eps, style)


def check_features(prefix: str, features: int, wanted: int) -> None:
    check(features == wanted, lambda: f"{prefix}weight must have {wanted} rows, got {features}")


def make_plain(make: Maker, features: int, depth: int, bias: bool = False) -> Projection:
    return Projection(make(features, depth) / depth**0.5, bias=make(features) if bias else None)


def make_int8(make: Maker, features: int, depth: int) -> Projection:
    weight, scale, _ = quantized_linear.make_weight(make, features, 1, depth)
    return Projection(weight, scale / depth**0.5)


def make_static_int8(make: Maker, features: int, depth: int) -> Projection:
    """The input scale is a power of two, so that every device divides by it exactly."""
    step = torch.tensor(2.0 ** -make.size(5, 6))
    return replace(make_int8(make, features, depth), input_scale=step)


def make_int4(make: Maker, features: int, depth: int) -> Projection:
    """With zero points, in groups of 32."""
    weight, scale, zero_point = quantized_linear.make_weight(
        make, features, depth // 32, 32, bits=4, packed=True
    )
    return Projection(weight, scale / depth**0.5, zero_point)


def make_fp8(make: Maker, features: int, depth: int) -> Projection:
    """In blocks of 16 by 16."""
    weight, scale = quantized_linear.make_fp8(
        make, (features, depth), (features // 16, depth // 16)
    )
    return Projection(weight, scale / depth**0.5)


def named(prefix: str, projection: Projection) -> dict[str, Any]:
    """Without an input scale, these are a block op's arguments."""
    found = {prefix + name: part for name, part in zip(PARTS, projection.parts, strict=True)}
    if projection.input_scale is None:
        del found[prefix + "input_scale"]
    return found


def spoilt(good: dict[str, Any], *changes: dict[str, Any]) -> Iterator[tuple[str, Args]]:
    """Bad samples: each tensor with a wrong dtype and a wrong rank, then each of `changes`, whose
    first key is the argument to blame."""
    tensors = {name: value for name, value in good.items() if isinstance(value, Tensor)}
    for change in (
        *({name: tensor.short()} for name, tensor in tensors.items()),
        *({name: tensor.flatten()[0]} for name, tensor in tensors.items()),
        *changes,
    ):
        yield next(iter(change)), tuple((good | change).values())
