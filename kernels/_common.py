"""What every kernel file needs: dtypes, jit options, scalars in tensors and rows."""

from typing import Any

import pypto
import torch

from pypto_ops.npu.records import Unsupported
from pypto_ops.sim._call import MAX_ELEMENTS

# The last axis of a tile must be a multiple of this.
ALIGNMENT_BYTES = 32

_DTYPES = {
    torch.float32: pypto.DT_FP32,
    torch.float16: pypto.DT_FP16,
    torch.bfloat16: pypto.DT_BF16,
}


# Host side


def pto_dtype(dtype: torch.dtype) -> pypto.DataType:
    """PyPTO's name for a dtype that its vector ops compute in."""
    if dtype not in _DTYPES:
        raise Unsupported(f"PyPTO's vector ops take float32, float16 and bfloat16, not {dtype}")
    return _DTYPES[dtype]


def jit_options() -> dict[str, Any]:
    """Keywords for ``pypto.frontend.jit``."""
    # A kernel that names no run mode silently computes nothing where CANN is not set up.
    return {"runtime_options": {"run_mode": pypto.RunMode.NPU}}


def check_size(*tensors: torch.Tensor) -> None:
    """Refuse what PyPTO's 32-bit indices cannot reach. Call it before allocating or copying."""
    for tensor in tensors:
        if tensor.numel() > MAX_ELEMENTS:
            raise Unsupported(f"PyPTO takes at most {MAX_ELEMENTS} elements, got {tensor.numel()}")


def scalar_tensor(
    value: float, like: torch.Tensor, dtype: torch.dtype = torch.float32, rank: int = 2
) -> torch.Tensor:
    """``value`` as one element on ``like``'s device. A plain argument would be compiled in."""
    return torch.full((1,) * rank, value, dtype=dtype, device=like.device)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """``[..., width]`` as a contiguous ``[rows, width]``; a view where the strides allow."""
    check_size(tensor)
    return tensor.contiguous().view(-1, tensor.shape[-1])


def aligned(elements: int, itemsize: int = 2) -> int:
    """The least tile width that holds ``elements``. The default suits 16-bit and wider dtypes."""
    unit = ALIGNMENT_BYTES // itemsize
    return -(-elements // unit) * unit


# Inside a kernel


def fuse_into_one_task() -> None:
    """Keep the connected vector operations of this loop step on one core.

    Call it first in the step. Left alone, PyPTO makes a task of each tile and cuts long chains,
    and every task pays for being handed to a core and for reloading its inputs. Tiles are connected
    only through a shared operation: see `shared`.
    """
    pypto.set_pass_options(sg_set_scope=1)


def shared(scalar: pypto.Tensor) -> pypto.Tensor:
    """``scalar``, loaded once for all the tiles of a step, which it thereby connects."""
    return pypto.maximum(scalar, scalar)


def load_rows(tensor: pypto.Tensor, start: pypto.SymbolicScalar, count: int) -> pypto.Tensor:
    """``count`` entries of the dynamic first axis from ``start``, or as many as are left."""
    rows, *rest = tensor.shape
    return pypto.view(
        tensor,
        [count, *rest],
        [start, *[0] * len(rest)],
        valid_shape=[(rows - start).min(count), *rest],
    )


def cast_to(tile: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """``pypto.cast``, but for the tile's own dtype, whose result PyPTO does not guarantee."""
    return tile if tile.dtype == dtype else pypto.cast(tile, dtype)
