"""An AdamW step as one custom op, whose PyPTO kernel updates several parameters in each launch.

Test it with `python -m pypto_ops selftest --import examples/adamw.py --device sim`.
"""

import functools
import math
from collections.abc import Callable, Iterator

import pypto
import torch

import pypto_ops

TILE = 4096
# The most parameters in one launch. Each count compiles a kernel variant, and larger counts take
# longer to compile.
MOST_PARAMETERS = 4
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8

Flat = pypto.Tensor[[1, pypto.DYNAMIC], pypto.DT_FP32]
Tensors = list[torch.Tensor]


def reference(
    params: Tensors, grads: Tensors, means: Tensors, squares: Tensors,
    step: int, lr: float, decay: float,
) -> None:  # fmt: skip
    for param, grad, mean, square in zip(params, grads, means, squares, strict=True):
        mean.lerp_(grad, 1 - BETA1)
        square.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
        scale = (square.sqrt() / math.sqrt(1 - BETA2**step)).add_(EPS)
        param.mul_(1 - lr * decay).addcdiv_(mean, scale, value=-lr / (1 - BETA1**step))


def update_tile(start: pypto.SymbolicScalar, factors: pypto.Tensor, *tensors: pypto.Tensor) -> None:
    valid = [1, (tensors[0].shape[1] - start).min(TILE)]
    param, grad, mean, square = (
        pypto.view(tensor, [1, TILE], [0, start], valid_shape=valid) for tensor in tensors[:4]
    )
    kept, correction, rate = (pypto.view(factors, [1, 1], [0, index]) for index in range(3))
    mean = mean + (grad - mean) * (1 - BETA1)
    square = square * BETA2 + grad * grad * (1 - BETA2)
    param = param * kept - mean / (pypto.sqrt(square) / correction + EPS) * rate
    for value, out in zip((param, mean, square), tensors[4:], strict=True):
        pypto.assemble(value, [0, start], out)


def update(factors: pypto.Tensor, *lists: list[pypto.Tensor]) -> None:
    pypto.set_vec_tile_shapes(1, TILE)
    for tensors in zip(*lists, strict=True):
        for start in pypto.loop(0, tensors[0].shape[1], TILE):
            update_tile(start, factors, *tensors)


@functools.cache
def kernel_for(count: int) -> Callable[..., None]:
    names = "params", "grads", "means", "squares", "new_params", "new_means", "new_squares"
    lists = {name: [Flat] * count for name in names}
    return pypto_ops.list_kernel(update, {"factors": pypto.Tensor[[1, 3], pypto.DT_FP32], **lists})


def check(
    params: Tensors, grads: Tensors, means: Tensors, squares: Tensors,
    step: int, lr: float, decay: float,
) -> None:  # fmt: skip
    """The op's fake. The default would run the reference on meta tensors for each new `step`."""
    for name, tensors in ("grads", grads), ("means", means), ("squares", squares):
        if [tensor.shape for tensor in tensors] != [param.shape for param in params]:
            raise ValueError(f"{name} must have a tensor of each parameter's shape")
    if step < 1:
        raise ValueError(f"step counts from 1, got {step}")


def on_npu(
    params: Tensors, grads: Tensors, means: Tensors, squares: Tensors,
    step: int, lr: float, decay: float,
) -> None:  # fmt: skip
    # Check every tensor first: once a launch has written, the op cannot fall back to its reference.
    for tensor in (*params, *grads, *means, *squares):
        if tensor.dtype != torch.float32 or tensor.numel() >= 2**31:
            raise pypto_ops.Unsupported("the kernel needs float32 tensors of under 2^31 elements")

    # Pass values that change between steps in a tensor. A Python number would be compiled in.
    values = [1 - lr * decay, math.sqrt(1 - BETA2**step), lr / (1 - BETA1**step)]
    factors = torch.tensor([values], dtype=torch.float32, device=params[0].device)
    filled = [index for index, param in enumerate(params) if param.numel()]
    for first in range(0, len(filled), MOST_PARAMETERS):  # pypto: ignore[one-launch]
        chosen = filled[first : first + MOST_PARAMETERS]
        p, g, m, s = (
            [tensors[index].contiguous().view(1, -1) for index in chosen]
            for tensors in (params, grads, means, squares)
        )
        # A tensor that is updated in place is passed twice: as an input, and as an output.
        tensors = (*p, *g, *m, *s, *p, *m, *s)
        pypto_ops.launch(kernel_for(len(chosen)), factors, *tensors)
        originals = (tensors[index] for tensors in (params, means, squares) for index in chosen)
        for original, flat in zip(originals, (*p, *m, *s), strict=True):
            if not original.is_contiguous():
                original.copy_(flat.view(original.shape))


def samples(make: Callable[..., torch.Tensor]) -> Iterator[tuple[object, ...]]:
    for shapes in [(3, 5), (TILE + 1,), (), (7,)], [(2, 3)] * 2 + [(0, 2)] + [(9,)] * 3:
        params, grads, means, squares = ([make(*shape) for shape in shapes] for _ in range(4))
        yield params, grads, means, [square.abs() for square in squares], 3, 0.1, 0.01


def bad_samples(make: Callable[..., torch.Tensor]) -> Iterator[tuple[str, tuple[object, ...]]]:
    yield "grads", ([make(3)], [make(4)], [make(3)], [make(3)], 1, 0.1)
    yield "step", ([make(3)], [make(3)], [make(3)], [make(3)], 0, 0.1)


adamw_step = pypto_ops.define_op(
    "example::adamw_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] means,"
    " Tensor(c!)[] squares, int step, float lr, float decay=0.01) -> ()",
    reference=reference,
    npu=on_npu,
    fake=check,
    samples=samples,
    bad_samples=bad_samples,
    dtypes=[torch.float32],
    differentiable=False,
)
