"""LayerNorm in bfloat16 with a fused backward. docs/custom-layer-norm.md explains it.

Test it with `python -m pypto_ops selftest --import examples/layer_norm.py --device sim`.
"""

# A kernel's parameter types are variables, and PyPTO refuses a return annotation.
# ruff: noqa: ANN202
# mypy: disable-error-code="valid-type, no-untyped-def, attr-defined"

import functools
from collections.abc import Callable, Iterator

import pypto
import torch
import torch.nn.functional as F
from torch import Tensor

import pypto_ops

ROWS = 8  # The rows in one loop step.
BF16, FP32 = pypto.DT_BF16, pypto.DT_FP32
jit = pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})


# The kernels


def load(tensor: pypto.Tensor, row: pypto.SymbolicScalar) -> pypto.Tensor:
    rows, width = tensor.shape
    valid = [(rows - row).min(ROWS), width]
    return pypto.cast(pypto.view(tensor, [ROWS, width], [row, 0], valid_shape=valid), FP32)


def row_mean(tile: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(tile, -1, keepdim=True) * (1 / tile.shape[1])


def normalise(tile: pypto.Tensor, eps: float) -> tuple[pypto.Tensor, pypto.Tensor]:
    # The shorter mean(x²) - mean(x)² would lose the variance when the mean is large.
    centred = tile - row_mean(tile)
    deviation = pypto.sqrt(row_mean(centred * centred) + eps)
    pypto.pass_verify_save(deviation, "deviation")  # Does nothing outside `sim.saved_tiles`.
    return centred / deviation, deviation


@functools.cache
def kernels(width: int, eps: float) -> tuple[Callable[..., None], Callable[..., None]]:
    Rows, Row = pypto.Tensor[[pypto.DYNAMIC, width], BF16], pypto.Tensor[[1, width], BF16]
    Sums = pypto.Tensor[[pypto.DYNAMIC, width], FP32]

    @jit
    def forward(x: Rows, weight: Row, bias: Row, out: Rows):
        pypto.set_vec_tile_shapes(ROWS, width)
        for row in pypto.loop(0, x.shape[0], ROWS):
            unit = normalise(load(x, row), eps)[0]
            result = unit * pypto.cast(weight, FP32) + pypto.cast(bias, FP32)
            pypto.assemble(pypto.cast(result, BF16), [row, 0], out)

    @jit
    def backward(grad: Rows, x: Rows, weight: Row, dx: Rows, dweight: Sums, dbias: Sums):
        pypto.set_vec_tile_shapes(ROWS, width)
        for step in pypto.loop(dweight.shape[0]):
            unit, deviation = normalise(load(x, step * ROWS), eps)
            g = load(grad, step * ROWS)
            scaled = g * pypto.cast(weight, FP32)
            result = (scaled - row_mean(scaled) - unit * row_mean(scaled * unit)) / deviation
            pypto.assemble(pypto.cast(result, BF16), [step * ROWS, 0], dx)
            pypto.assemble(pypto.sum(g * unit, 0, keepdim=True), [step, 0], dweight)
            pypto.assemble(pypto.sum(g, 0, keepdim=True), [step, 0], dbias)

    return forward, backward


# The host wrappers


def as_rows(*tensors: Tensor) -> list[Tensor]:
    width = tensors[0].shape[-1]
    if any(t.dtype != torch.bfloat16 or not 0 < t.numel() < 2**31 for t in tensors):
        raise pypto_ops.Unsupported("the kernel takes 1 to 2^31 - 1 bfloat16 values")
    if width % 16 or width > 1024:
        raise pypto_ops.Unsupported("the width must be a multiple of 16, and at most 1024")
    return [t.contiguous().view(-1, width) for t in tensors]


def forward_on_npu(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    inputs = as_rows(x, weight, bias)
    out = torch.empty_like(inputs[0])
    pypto_ops.launch(kernels(x.shape[-1], eps)[0], *inputs, out)
    return out.view(x.shape)


def backward_on_npu(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    inputs = as_rows(grad, x, weight)
    rows, width = inputs[0].shape
    dx = torch.empty_like(inputs[0])
    sums = [x.new_empty(-(-rows // ROWS), width, dtype=torch.float32) for _ in range(2)]
    pypto_ops.launch(kernels(width, eps)[1], *inputs, dx, *sums)
    return dx.view(x.shape), *(each.sum(0).to(x.dtype) for each in sums)


# The ops


def reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def backward_reference(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    grad, x, weight = grad.to(wide), x.to(wide), weight.to(wide)
    centred, scaled = x - x.mean(-1, True), grad * weight
    deviation = (centred.square().mean(-1, True) + eps).sqrt()
    unit = centred / deviation
    dx = (scaled - scaled.mean(-1, True) - unit * (scaled * unit).mean(-1, True)) / deviation
    sums = (each.sum_to_size(weight.shape) for each in (grad * unit, grad))
    return tuple(each.to(dtype) for each in (dx, *sums))


def samples(make: Callable[..., Tensor]) -> Iterator[tuple[object, ...]]:
    yield make(2, ROWS + 3, 64), make(64), make(64), 1e-12  # The last step is ragged.
    yield make(64) + 30, make(64), make(64), 1e-12  # A large mean.
    yield make(0, 64), make(64), make(64), 1e-12


layer_norm_backward = pypto_ops.define_op(
    "tutorial::layer_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    reference=backward_reference,
    npu=backward_on_npu,
)
layer_norm = pypto_ops.define_op(
    "tutorial::layer_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor",
    reference=reference,
    npu=forward_on_npu,
    save=lambda x, weight, bias, eps: (x, weight, eps),
    backward=lambda needs, grad, *saved: layer_norm_backward(grad, *saved),
    samples=samples,
    workload=lambda make: (make(512, 768), make(768), make(768), 1e-12),
    dtypes=[torch.bfloat16, torch.float64],
)
