"""A call's tensors, in a form that can be sent to another process."""

import ctypes
from typing import NamedTuple

import torch

from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import is_simulated

# An integer tensor with more elements is assumed to hold packed weights, not indices.
_MOST_INDICES = 1 << 22


class Buffer(NamedTuple):
    """One contiguous tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray  # Empty where the values do not matter.

    def tensor(self) -> torch.Tensor:
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape)


class Use(NamedTuple):
    """What a launch did with one of its tensors."""

    is_read: bool
    #: The byte ranges that it wrote, or None if the engine cannot tell.
    written: list[tuple[int, int]] | None


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU or the simulated device."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def is_needed(call: KernelCall, tensor: torch.Tensor, values: bool) -> bool:
    """Whether the launch needs the tensor's contents. Without ``values``, only indices matter."""
    may_index = tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= _MOST_INDICES
    needed = values or may_index
    if needed and not (tensor.is_cpu or (call.device.type == "npu" and is_simulated())):
        raise ValueError(f"{call.kernel.__name__}: tensors must be on the CPU, got {call.device}")
    return needed


def buffers_of(call: KernelCall, *, values: bool) -> list[Buffer]:
    return [
        Buffer(
            t.dtype, tuple(t.shape), bytearray(memory_of(t) if is_needed(call, t, values) else 0)
        )
        for t in call.tensors
    ]
