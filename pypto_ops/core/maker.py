"""What a declaration makes its sample arguments with."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class FallsBack(tuple[Any, ...]):
    """Arguments that the op's PyPTO kernel is known not to take."""


class Against(tuple[Any, ...]):
    """A workload's arguments, with the function that a user would call instead of the op."""

    stock: Callable[..., Any]


class Maker:
    """The `make` that an op's `samples` and `workload` receive. Its tensors are on the CPU."""

    def __init__(
        self, dtype: torch.dtype, rng: random.Random | None = None, *, long: bool = False
    ) -> None:
        self.dtype = dtype
        #: Whether to add samples that give each loop of the NPU kernel several steps.
        self.long = long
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

    def falls_back(self, *args: Any) -> FallsBack:
        """Marks a sample for which the NPU is expected to run the reference."""
        return FallsBack(args)

    def against(self, stock: Callable[..., Any], *args: Any) -> Against:
        """Marks a workload to be timed against `stock`: the reference would be too slow a
        baseline."""
        marked = Against(args)
        marked.stock = stock
        return marked
