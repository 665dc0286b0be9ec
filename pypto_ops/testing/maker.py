"""Makes an op's sample arguments, and lays them out in memory in different ways."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.op import Args, Op


class FallsBack(tuple[Any, ...]):
    """Arguments that the op's PyPTO kernel is known not to take."""


class Maker:
    """The `make` that an op's `samples` function receives. Its tensors are on the CPU."""

    def __init__(self, dtype: torch.dtype, rng: random.Random | None = None) -> None:
        self.dtype = dtype
        self.rng = rng or random.Random(0)
        self.generator = torch.Generator().manual_seed(self.rng.randint(0, 2**31))

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Standard normal floats, or integers from the dtype's whole range."""
        dtype = dtype or self.dtype
        if dtype.is_floating_point or dtype.is_complex:
            wide = torch.complex128 if dtype.is_complex else torch.float64
            return torch.randn(shape, dtype=wide, generator=self.generator).to(dtype)
        if dtype == torch.bool:
            return self.mask(*shape)
        return torch.randint(-(2**63), 2**63 - 1, shape, generator=self.generator).to(dtype)

    def mask(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator) < 0.5

    def size(self, low: int, high: int) -> int:
        """A size in this closed range: always the same in `check_op`, and any in property tests."""
        return self.rng.randint(low, high)

    def falls_back(self, *args: Any) -> Args:
        """Marks a sample for which the NPU is expected to run the reference."""
        return FallsBack(args)


def samples(op: Op, dtype: torch.dtype, rng: random.Random | None = None) -> list[Args]:
    """The op's samples, with their default arguments filled in."""
    if op.samples is None:
        raise ValueError(f"op {op.name} was declared without samples")
    return [type(args)(op.with_defaults(args)) for args in op.samples(Maker(dtype, rng))]


def map_tensors(function: Callable[[Tensor], Any], args: Args) -> Args:
    return type(args)(function(arg) if isinstance(arg, Tensor) else arg for arg in args)


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided(
        [tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0
    )


def copy_to(args: Args, device: torch.device | str) -> Args:
    """Copies that keep their strides, their offsets and the memory around them."""

    def copy(tensor: Tensor) -> Tensor:
        storage = whole_storage(tensor).to(device, copy=True)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    return map_tensors(copy, args)


def to_fp64(args: Args) -> Args:
    return map_tensors(
        lambda t: t.to(torch.float64 if t.is_floating_point() else t.dtype, copy=True), args
    )


def reversed_axes(tensor: Tensor) -> Tensor:
    """The same values, with the first axis innermost in memory."""
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def spread_out(tensor: Tensor) -> Tensor:
    """The same values in every other element of a larger tensor, at an odd offset."""
    return torch.stack([torch.ones_like(tensor), tensor], -1)[..., 1]


def padded_rows(tensor: Tensor) -> Tensor:
    """The same values in contiguous rows with gaps between them."""
    if tensor.dim() == 0:
        return tensor
    return torch.cat([tensor.new_ones(*tensor.shape[:-1], 3), tensor], -1)[..., 3:]


LAYOUTS = (reversed_axes, spread_out, padded_rows)
