"""A call's tensors, in a form that can be sent to another process."""

import ctypes
from typing import NamedTuple

import torch

from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import is_simulated


class Buffer(NamedTuple):
    """A tensor's contents, in a form that can be sent to another process."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray  # Empty where the values do not matter.

    def tensor(self) -> torch.Tensor:
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU or the simulated device."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def buffers_of(call: KernelCall, *, values: bool) -> list[Buffer]:
    """Without ``values``, only int32 tensors are copied: control flow can read no others."""
    return [_buffer(call, t, values or t.dtype == torch.int32) for t in call.tensors]


def _buffer(call: KernelCall, tensor: torch.Tensor, values: bool) -> Buffer:
    in_host_memory = tensor.is_cpu or (call.device.type == "npu" and is_simulated())
    if values and not in_host_memory:
        raise ValueError(f"{call.kernel.__name__}: tensors must be on the CPU, got {call.device}")
    data = bytearray(memory_of(tensor) if values else b"")
    return Buffer(tensor.dtype, tuple(tensor.shape), data)
