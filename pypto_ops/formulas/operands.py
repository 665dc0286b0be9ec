"""Which operands our ops take. These tests run on every call, and under torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

# Other subclasses, such as quantised tensors, give ATen's ops their own meaning.
# The last two stand in for plain tensors while a model is traced.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
SHARDED = ("DTensor", "AsyncCollectiveTensor")
FLOAT_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def is_ordinary(x: Any) -> bool:
    """Tell whether `x` is a plain or sharded dense tensor on the CPU or an NPU."""
    is_known = type(x) in PLAIN_TENSORS or type(x).__name__ in SHARDED
    is_dense = is_known and x.layout == torch.strided and not x.is_nested
    return is_dense and (x.is_cpu or x.device.type == "npu")


def takes(*tensors: Any) -> bool:
    """Tell whether our kernels take these tensors."""
    return all([is_ordinary(x) and x.dtype in FLOAT_DTYPES for x in tensors])


def is_size(number: Any) -> bool:
    return isinstance(number, (float, int)) and 0 <= number <= _LARGEST_FLOAT


def alike(a: Tensor, b: Tensor) -> bool:
    return takes(a, b) and a.shape == b.shape and a.device == b.device


def _broadcasts(sizes: Any, to: Any) -> bool:
    pairs = zip(sizes[::-1], to[::-1], strict=False)
    return len(sizes) <= len(to) and all([m == 1 or m == n for m, n in pairs])


def gates(gate: Tensor, up: Tensor) -> bool:
    """The ops give the gate's shape, and do not round its activation to a narrower dtype."""
    if not (takes(gate, up) and gate.device == up.device):
        return False
    is_wide = gate.dtype == up.dtype or gate.dtype.itemsize > up.dtype.itemsize
    return is_wide and (
        gate.shape == up.shape or (gate.dim() > 0 and _broadcasts(up.shape, gate.shape))
    )


def norms(x: Tensor, w: Tensor, eps: float) -> bool:
    is_row = takes(x, w) and w.dim() == 1 and w.shape == x.shape[-1:]
    return is_row and w.device == x.device and is_size(eps)


def turns(x: Tensor, cos: Tensor, sin: Tensor, count: int | None = None) -> bool:
    """Tell whether `rope` turns `count` channels of `x` by these tables. The default is all."""
    if not (takes(x) and alike(cos, sin) and 0 < cos.dim() <= x.dim() and cos.device == x.device):
        return False
    width = cos.shape[-1]
    if width != (x.shape[-1] if count is None else count) or width % 2 or width > x.shape[-1]:
        return False
    return _broadcasts(cos.shape[:-1], x.shape[:-1])


def multiplies(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    is_matrix = takes(x, w) and type(w) in PLAIN_TENSORS and w.dim() == 2 and w.device == x.device
    return is_matrix and (bias is None or (takes(bias) and bias.shape == w.shape[:1]))
