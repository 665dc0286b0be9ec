"""One projection of all the experts, plain or quantised, and the products with one expert's matrix.

A few tokens, or int8 ones, are multiplied by a quantised matrix as in `quantized_linear`. For many
other tokens, and for gradients, a matrix is first expanded (dequantised) into a scratch buffer, its
*seat*, once for all its tokens. The products there are plain ones, with the columns in the order of
planes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pypto
import torch

from pypto_ops.kernels.decoding._blocks import CUBE_CORES, TASK_BYTES
from pypto_ops.kernels.products._products import Layer, Product, Step, Tokens, even_step, steps
from pypto_ops.kernels.products._quantized import Format, Weight, write_in_plane_order
from pypto_ops.kernels.products._tiles import COLUMNS, CUBE_ROWS, tile_for, tiled_matmul, view_rows
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    check_matmul_row,
    largest_divisor,
    power_of_two_within,
    pto_dtype,
)
from pypto_ops.ops.decoding._blocks import PARTS, Projection

# Compile time follows what one loop step does: the elements of a matrix that it multiplies, and its
# tasks that expand one.
STEP_ELEMENTS = 16 << 20
EXPANDING_TASKS = 16


def step_length(total: int, most: int) -> int:
    """A multiple of 16 near ``most``. If it can, it divides ``total``, which saves a loop body."""
    unit = max(math.gcd(total, COLUMNS, power_of_two_within(most)), CUBE_ROWS)
    length = unit * largest_divisor(total // unit, most // unit)
    return length if 3 * length >= min(most, total) else even_step(total, most, unit)


def _first_expert(given: Projection) -> Projection:
    weight, *others = given.parts
    return Projection(weight[0], *(None if part is None else part[0] for part in others))


@dataclass(frozen=True)
class Stack:
    """The compile-time parameters of ``count`` matrices of shape ``[features, size]``."""

    prefix: str
    count: int
    features: int
    size: int
    dtype: pypto.DataType
    transposed: bool  # Whether a plain matrix lies in memory as ``[size, features]``.
    product: Product | None  # None if it is plain.

    @classmethod
    def of(
        cls, prefix: str, given: Projection, count: int, size: int, dtype: torch.dtype,
        quantize_input: bool, rows: int, top_k: int,
    ) -> "Stack":  # fmt: skip
        """For products with blocks of ``rows`` tokens, of which at least ``top_k`` run at once."""
        weight, features = given.weight, given.weight.shape[1]
        check_matmul_row(max(features, size))
        sizes = prefix, count, features, size, pto_dtype(dtype)
        if given.scale is None:
            return cls(*sizes, not weight.is_contiguous() and weight.mT.is_contiguous(), None)
        one = _first_expert(given)
        product = Product.of(one, one.bits(size), quantize_input, dtype, rows)
        if quantize_input:
            # A task is larger if all cores still get one, or if its tokens would outweigh it.
            share = max(power_of_two_within(features * top_k // CUBE_CORES), 2 * rows)
            block = min(product.features_within(TASK_BYTES), share, COLUMNS)
            product = replace(product, block=max(product.block, block))
        return cls(*sizes, False, product)

    def operands(self, given: Projection) -> dict[str, torch.Tensor]:
        """The tensors of all the experts, each as ``[experts, rows, columns]``."""
        parts, count = given.parts, len(given.weight)
        if self.product is None:
            weight = given.weight.mT if self.transposed else given.weight
            tensors = [weight, *(None if part is None else part[:, None] for part in parts[1:])]
        else:
            one = _first_expert(given)
            static = None if one.input_scale is None else one.input_scale.view(1, 1)
            models = *self.product.given(one), static
            tensors = [
                None
                if model is None
                else part.contiguous().view(-1).view(model.dtype).view(count, *model.shape)
                for part, model in zip(parts, models, strict=True)
            ]
        named = zip(PARTS, tensors, strict=True)
        return {self.prefix + name: each.contiguous() for name, each in named if each is not None}

    @property
    def form(self) -> Format:
        """The format of a quantised stack."""
        assert self.product is not None
        assert self.product.form is not None
        return self.product.form

    @property
    def planes(self) -> int:
        return self.form.planes if self.product else 1

    @property
    def quantize_input(self) -> bool:
        return self.product is not None and self.product.quantize_input

    @property
    def is_weight_only(self) -> bool:
        return self.product is not None and not self.product.quantize_input

    @property
    def expanding_step(self) -> int:
        return step_length(self.features, EXPANDING_TASKS * self.form.task_rows)

    def expanded_bytes(self, rows: int) -> int:
        """The workspace that PyPTO reserves for ``rows`` expanded rows: up to twice their size."""
        return 2 * rows * self.size * int(pypto.bytes_of(self.dtype))

    def steps(self, *, back: bool = False, expanding: bool = False) -> Iterator[Step]:
        """Opens the loops over the columns of `Matrix.times`, or of `Matrix.pulled`."""
        total, depth = (self.size, self.features) if back else (self.features, self.size)
        most = min(max(STEP_ELEMENTS // depth, COLUMNS), CUBE_CORES * COLUMNS)
        return steps(total, self.expanding_step if expanding else step_length(total, most))


@dataclass(frozen=True)
class Matrix:
    """One expert's part of a stack, inside a kernel."""

    stack: Stack
    tensors: Mapping[str, pypto.Tensor]
    expert: pypto.SymInt
    seat: pypto.SymInt | None = None

    def part(self, name: str) -> pypto.Tensor:
        """The expert's own operand of that name, or None if it has none."""
        if (whole := self.tensors.get(self.stack.prefix + name)) is None:
            return None
        rows = whole.shape[0] // self.stack.count
        return view_rows(whole, self.expert * rows, rows, rows)

    @property
    def _seats(self) -> pypto.Tensor:
        return self.tensors[self.stack.prefix + "seats"]

    def expand(self, step: Step) -> None:
        """Writes some rows to its seat."""
        assert self.seat is not None
        weight = Weight(self.stack.form, *map(self.part, PARTS[:3]))
        row = self.seat * self.stack.features + step.first
        weight.expand(step.first, step.length, self._seats, row, unit=step.unit)

    def _plain_product(
        self, left: pypto.Tensor, step: Step, dtype: pypto.DataType, by_rows: bool
    ) -> pypto.Tensor:
        """The step is over the rows of the matrix as it is stored, or else over its columns."""
        if self.seat is None:
            whole = self.part("weight")
        else:
            rows = self.stack.features
            whole = view_rows(self._seats, self.seat * rows, rows, rows)
        shape, corner = [*whole.shape], [0, 0]
        shape[not by_rows], corner[not by_rows] = step.length, step.first
        right = pypto.view(whole, shape, corner, valid_shape=shape)
        return tiled_matmul(left, right, dtype, b_trans=by_rows)

    def times(
        self, tokens: Tokens, step: Step, dtype: pypto.DataType, combine: bool = True
    ) -> pypto.Tensor:
        """The step's features of the tokens' projection. ``combine`` is as in `Weight.expand`."""
        stack, left = self.stack, tokens.values
        if stack.product and self.seat is None:
            sums = Layer(stack.product, *map(self.part, PARTS)).sums(tokens, step, combine)
            return sums._replace(dtype=dtype).result()
        if stack.planes > 1:
            room = pypto.tensor(left.shape, left.dtype)
            write_in_plane_order(left, stack.planes, room)
            left = view_rows(room, 0, left.valid_shape[0], left.shape[0])
        if (bias := self.part("bias")) is None:
            return self._plain_product(left, step, dtype, not stack.transposed)
        sums = self._plain_product(left, step, FP32, not stack.transposed)
        tile_for(sums.shape)
        shape = [1, step.length]
        shift = pypto.view(bias, shape, [0, step.first], valid_shape=shape)
        return cast_to(sums + cast_to(shift, FP32), dtype)

    def pulled(self, grads: pypto.Tensor, step: Step) -> pypto.Tensor:
        """The step's columns of the tokens' gradients. A quantised matrix needs its seat."""
        return self._plain_product(grads, step, self.stack.dtype, self.stack.transposed)
