"""Tests of whether our ops accept some operands: their class, device, dtype and shape.

They run on every call, so they must be cheap, and torch.compile must be able to trace them.
"""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

# Other subclasses, such as quantised tensors, redefine ATen's ops. The last two classes represent
# plain tensors while a model is traced.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
SHARDED = ("DTensor", "AsyncCollectiveTensor")
FLOAT_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_STRIDED = torch.strided
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def is_ordinary(x: object) -> TypeGuard[Tensor]:
    """Tell whether `x` is a plain or sharded dense tensor on the CPU or an NPU."""
    if not isinstance(x, Tensor):
        return False
    if type(x) not in PLAIN_TENSORS and type(x).__name__ not in SHARDED:
        return False
    return x.layout is _STRIDED and not x.is_nested and (x.is_cpu or x.device.type == "npu")


def takes(*tensors: object) -> bool:
    """Tell whether these are ordinary floating-point tensors on one device."""
    first = None
    for x in tensors:
        if not is_ordinary(x) or x.dtype not in FLOAT_DTYPES:
            return False
        first = x if first is None else first
        if not (x.is_cpu and first.is_cpu) and x.device != first.device:
            return False
    return True


def is_size(number: object) -> TypeGuard[float]:
    """Tell whether `number` is a Python number that is non-negative and finite in fp32."""
    return isinstance(number, (float, int)) and 0 <= number <= _LARGEST_FLOAT


def alike(a: Tensor, b: Tensor) -> bool:
    return takes(a, b) and a.shape == b.shape


def _broadcasts(sizes: Sequence[int], to: Sequence[int]) -> bool:
    if len(sizes) > len(to):
        return False
    return all([sizes[axis] == 1 or sizes[axis] == to[axis] for axis in range(-len(sizes), 0)])


def gates(gate: Tensor, up: Tensor) -> bool:
    """Tell whether a gated activation takes these. Its result has the gate's shape and dtype."""
    if not takes(gate, up):
        return False
    is_wide = gate.dtype == up.dtype or gate.dtype.itemsize > up.dtype.itemsize
    return is_wide and (
        gate.shape == up.shape or (gate.dim() > 0 and _broadcasts(up.shape, gate.shape))
    )


def norms(x: Tensor, w: Tensor, eps: float) -> bool:
    return takes(x, w) and x.dim() > 0 and w.shape == (x.shape[-1],) and is_size(eps)


def rotates(sizes: Sequence[int], table: Sequence[int], count: int | None = None) -> bool:
    """Tell whether `rope` can rotate `count` channels (by default all) with such a table."""
    if not (sizes and table) or table[-1] != (sizes[-1] if count is None else count):
        return False
    return table[-1] % 2 == 0 and table[-1] <= sizes[-1] and _broadcasts(table[:-1], sizes[:-1])


def turns(x: Tensor, cos: Tensor, sin: Tensor, count: int | None = None) -> bool:
    is_pair = takes(x, cos, sin) and cos.shape == sin.shape
    return is_pair and rotates(tuple(x.shape), tuple(cos.shape), count)


def multiplies(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    is_matrix = takes(x, w) and type(w) in PLAIN_TENSORS and w.dim() == 2
    return is_matrix and (bias is None or (takes(bias) and bias.shape == w.shape[:1]))
