"""A LoRA adapter's products on the NPU, in one launch each way.

The base layer's product is ATen's matmul, or `quantized_linear`'s. The kernel adds the
adapter's part to that result in place. It multiplies in fp32, a block of tokens at a time.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pypto
import torch
import torch.nn.functional as F

from pypto_ops.kernels.products._quantized import MAX_SIZE
from pypto_ops.kernels.products._tiles import tiled_matmul
from pypto_ops.kernels.products.quantized_linear import quantized_linear, quantized_linear_backward
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    dtypes_of,
    jit_options,
    no_combine_axis,
    power_of_two_within,
    steps_within_workspace,
    widened,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.products.lora_linear import Layer

# The tokens of a step. A call that a few short steps cover takes those, which compile sooner.
LONG_STEP, SHORT_STEP, MOST_SHORT_STEPS = 512, 128, 3
# The most elements of the input and the result, together, in a long step.
STEP_ELEMENTS = 1 << 22
TILE_ELEMENTS, TILE_COLUMNS, TILES_PER_TASK = 8192, 1024, 16
# The scheduler pays for every task, so cube tasks are merged if no row is longer than this.
MERGED_DEPTH = 1024
MAX_RANK = 256


@dataclass(frozen=True)
class _Adapter:
    """What is compiled in."""

    dtype: pypto.DataType
    own_dtype: pypto.DataType
    size: int
    features: int
    rank: int
    rows: int
    scaling: float
    drops: bool

    @classmethod
    def of(cls, layer: Layer) -> "_Adapter":
        (features, rank), x = layer.lora_b.shape, layer.x
        size, tokens = x.shape[-1], x.shape[:-1].numel()
        if not (0 < size <= MAX_SIZE and 0 < features <= MAX_SIZE):
            raise Unsupported(
                f"the kernel takes 1 to {MAX_SIZE} features, not {size} and {features}"
            )
        if rank > MAX_RANK:
            raise Unsupported(f"the kernel takes ranks up to {MAX_RANK}, not {rank}")
        check_size(x, torch.empty(tokens, features, device="meta"))
        rows = min(power_of_two_within(STEP_ELEMENTS // (size + features)), LONG_STEP)
        if tokens <= MOST_SHORT_STEPS * SHORT_STEP:
            rows = min(rows, SHORT_STEP)
        dtype, own_dtype = dtypes_of(x, layer.lora_a)
        drops = layer.keep is not None
        return cls(dtype, own_dtype, size, features, rank, rows, layer.scaling, drops)

    def width(self, length: int) -> int:
        """Whole blocks for a cube core. A tile of the mask needs twice as many elements."""
        return aligned(length, 1 if self.drops and length == self.size else 2)

    def padded(self, matrix: pypto.Tensor) -> list[int]:
        return [self.width(length) for length in matrix.shape]

    def corner(self, room: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
        """As much of ``room`` as the matrix ``like`` has, as a padded view. It sets the tile."""
        _tile(self.padded(like))
        return pypto.view(room, self.padded(like), [0, 0], valid_shape=like.shape)

    def options(self, copies: int) -> dict[str, Any]:
        """A step passes ``copies`` fp32 copies of its input and result between its tasks."""
        width = self.width(self.size) + self.width(self.features)
        step_bytes = 4 * width * (copies * self.rows + 8 * self.width(self.rank))
        return jit_options(steps_within_workspace(step_bytes))

    def begin(self) -> None:
        no_combine_axis()
        merged = {-1: 2 if max(self.size, self.features) <= MERGED_DEPTH else 1}
        pypto.set_pass_options(
            # The key -2 lets tiles share a task even if no one task feeds them all.
            vec_nbuffer_setting={-1: TILES_PER_TASK, -2: 1},
            cube_l1_reuse_setting=merged,
            cube_nbuffer_setting=merged,
        )

    def steps(
        self, x: pypto.Tensor, keep: pypto.Tensor, lora_a: pypto.Tensor, lora_b: pypto.Tensor
    ) -> Iterator["_Step"]:
        """The tensors are from `_operands`."""
        for start in pypto.loop(0, x.shape[0], self.rows):
            yield _Step(self, x, keep, lora_a, lora_b, start, (x.shape[0] - start).min(self.rows))


def _tile(shape: list[int]) -> None:
    columns = min(shape[1], TILE_COLUMNS)
    rows = power_of_two_within(TILE_ELEMENTS // columns)
    pypto.set_vec_tile_shapes(min(shape[0], rows), columns)


def _times(left: pypto.Tensor, right: pypto.Tensor, **transposes: bool) -> pypto.Tensor:
    product = tiled_matmul(left, right, FP32, **transposes)
    _tile(product.shape)
    return product


@dataclass(frozen=True)
class _Step:
    """A block of tokens. All that the cube cores multiply passes through the workspace first."""

    adapter: _Adapter
    x: pypto.Tensor
    keep: pypto.Tensor
    lora_a: pypto.Tensor
    lora_b: pypto.Tensor
    start: pypto.SymbolicScalar
    valid: pypto.SymbolicScalar

    def rows(self, tensor: pypto.Tensor) -> pypto.Tensor:
        """The step's rows of ``tensor``. It also sets the vector tile."""
        shape, valid = [self.adapter.rows, self.adapter.width(tensor.shape[1])], self.valid
        _tile(shape)
        return pypto.view(tensor, shape, [self.start, 0], valid_shape=[valid, tensor.shape[1]])

    def kept(self, values: pypto.Tensor) -> pypto.Tensor:
        return pypto.where(self.rows(self.keep), values, 0.0) if self.adapter.drops else values

    def operands(self) -> tuple[pypto.Tensor, ...]:
        """The input after dropout, `lora_a`, and `lora_b` times the scaling."""
        x = self.kept(widened(self.rows(self.x)))
        a = widened(self.adapter.corner(self.lora_a, self.lora_a))
        b = cast_to(self.adapter.corner(self.lora_b, self.lora_b), FP32)
        return x, a, b * self.adapter.scaling

    def add(self, more: pypto.Tensor, base: pypto.Tensor, out: pypto.Tensor) -> None:
        total = cast_to(self.rows(base), FP32) + more
        pypto.assemble(cast_to(total, out.dtype), [self.start, 0], out)


class _Gradient:
    """The gradient of one of the adapter's matrices, which is carried from step to step."""

    def __init__(self, adapter: _Adapter, out: pypto.Tensor) -> None:
        self.adapter, self.out, self.sums = adapter, out, pypto.tensor(adapter.padded(out), FP32)

    def clear(self) -> None:
        _tile(self.sums.shape)
        self.sums[:] = pypto.full(self.sums.shape, 0.0, FP32)

    def add(self, left: pypto.Tensor, right: pypto.Tensor) -> None:
        self.sums[:] = _times(left, right, a_trans=True) + self.adapter.corner(self.sums, self.out)

    def write(self, factor: float) -> None:
        total = self.adapter.corner(self.sums, self.out) * factor
        pypto.assemble(cast_to(total, self.out.dtype), [0, 0], self.out)


@functools.cache
def _forward_kernel(adapter: _Adapter) -> Kernel:
    dtype, own_dtype, dynamic = adapter.dtype, adapter.own_dtype, pypto.DYNAMIC
    size, features, rank = adapter.size, adapter.features, adapter.rank

    @pypto.frontend.jit(**adapter.options(2))
    def lora_linear_kernel(
        x: pypto.Tensor([dynamic, size], dtype),
        keep: pypto.Tensor([dynamic, size], pypto.DT_BOOL),
        lora_a: pypto.Tensor([rank, size], own_dtype),
        lora_b: pypto.Tensor([features, rank], own_dtype),
        base: pypto.Tensor([dynamic, features], dtype),
        out: pypto.Tensor([dynamic, features], dtype),
    ):
        adapter.begin()
        for step in adapter.steps(x, keep, lora_a, lora_b):
            _forward(step, base, out)

    return lora_linear_kernel


def _forward(step: _Step, base: pypto.Tensor, out: pypto.Tensor) -> None:
    x, a, b = step.operands()
    step.add(_times(_times(x, a, b_trans=True), b, b_trans=True), base, out)


@functools.cache
def _backward_kernel(adapter: _Adapter, with_input: bool) -> Kernel:
    dtype, own_dtype, dynamic = adapter.dtype, adapter.own_dtype, pypto.DYNAMIC
    size, features, rank = adapter.size, adapter.features, adapter.rank

    @pypto.frontend.jit(**adapter.options(3))
    def lora_linear_backward_kernel(
        x: pypto.Tensor([dynamic, size], dtype),
        keep: pypto.Tensor([dynamic, size], pypto.DT_BOOL),
        lora_a: pypto.Tensor([rank, size], own_dtype),
        lora_b: pypto.Tensor([features, rank], own_dtype),
        grad: pypto.Tensor([dynamic, features], dtype),
        base: pypto.Tensor([dynamic, size], dtype),
        grad_x: pypto.Tensor([dynamic, size], dtype),
        grad_a: pypto.Tensor([rank, size], own_dtype),
        grad_b: pypto.Tensor([features, rank], own_dtype),
    ):
        adapter.begin()
        of_a, of_b = _Gradient(adapter, grad_a), _Gradient(adapter, grad_b)
        for _ in pypto.loop(1):
            of_a.clear()
            of_b.clear()
        for step in adapter.steps(x, keep, lora_a, lora_b):
            _backward(step, grad, of_a, of_b, base, grad_x if with_input else None)
        for _ in pypto.loop(1):
            of_a.write(1.0)
            of_b.write(adapter.scaling)

    return lora_linear_backward_kernel


def _backward(
    step: _Step,
    grad: pypto.Tensor,
    of_a: _Gradient,
    of_b: _Gradient,
    base: pypto.Tensor,
    grad_x: pypto.Tensor | None,
) -> None:
    x, a, b = step.operands()
    grad = widened(step.rows(grad))
    grad_low = _times(grad, b)
    of_a.add(grad_low, x)
    of_b.add(grad, _times(x, a, b_trans=True))
    if grad_x is not None:
        step.add(step.kept(_times(grad_low, a)), base, grad_x)


def _operands(layer: Layer) -> tuple[torch.Tensor, ...]:
    """PyPTO takes no empty tensor, so without dropout the mask has one row, which is not read."""
    x, keep = as_rows(layer.x), layer.keep
    mask = x.new_empty(1, x.shape[1], dtype=torch.bool) if keep is None else as_rows(keep)
    return x, mask, layer.lora_a.contiguous(), layer.lora_b.contiguous()


def lora_linear(
    x: torch.Tensor, weight: torch.Tensor, lora_a: torch.Tensor, lora_b: torch.Tensor,
    bias: torch.Tensor | None, scaling: float, keep: torch.Tensor | None,
    scale: torch.Tensor | None, zero_point: torch.Tensor | None, bits: int, quantize_input: bool,
) -> torch.Tensor:  # fmt: skip
    layer = Layer(
        x, weight, lora_a, lora_b, bias, scaling, keep, scale, zero_point, bits, quantize_input
    )
    adapter = _Adapter.of(layer)
    rows, *others = _operands(layer)
    if scale is None:
        out = F.linear(rows, weight, bias)
    else:
        out = quantized_linear(rows, *layer.quantized()[1:])
    launch(_forward_kernel(adapter), rows, *others, out, out)
    return out.view(*x.shape[:-1], adapter.features)


def lora_linear_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, lora_a: torch.Tensor,
    lora_b: torch.Tensor, bias: torch.Tensor | None, scaling: float, keep: torch.Tensor | None,
    scale: torch.Tensor | None, zero_point: torch.Tensor | None, bits: int, quantize_input: bool,
    with_input: bool,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    layer = Layer(
        x, weight, lora_a, lora_b, bias, scaling, keep, scale, zero_point, bits, quantize_input
    )
    a, b = lora_a, lora_b
    shape = *x.shape[:-1], x.shape[-1] if with_input else 0
    if not grad.numel():
        return x.new_zeros(shape), a.new_zeros(a.shape), b.new_zeros(b.shape)
    adapter, grad = _Adapter.of(layer), as_rows(grad)
    if not with_input:
        grad_x = x.new_empty(1, adapter.size)
    elif scale is None:
        grad_x = grad @ weight
    else:
        stored = weight, scale, zero_point, bits
        grad_x = as_rows(quantized_linear_backward(grad, *stored))
    grads = a.new_empty(a.shape), b.new_empty(b.shape)
    launch(_backward_kernel(adapter, with_input), *_operands(layer), grad, grad_x, grad_x, *grads)
    return grad_x.view(shape) if with_input else x.new_empty(shape), *grads
