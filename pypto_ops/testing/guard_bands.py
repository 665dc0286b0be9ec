"""Finds a kernel that writes outside its tensors, which on a card leaves every value right."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import execute, intercept

BAND_BYTES = 2**18
# torch_npu aligns allocations to this, and a moved tensor keeps its distance from such an address.
_ALIGNMENT = 512


def guard_bands() -> AbstractContextManager[None]:
    """Every launch inside the block runs on copies of its tensors that lie between guard bands.

    A launch does not say which tensors are outputs, so all are guarded. A changed band raises
    `AssertionError`.
    """
    return intercept(_launch_between_bands)


def _launch_between_bands(call: KernelCall) -> None:
    # Random, so that a kernel that copies one tensor's band into another's changes it.
    generator = torch.Generator().manual_seed(0)
    regions = [_Region(call, members, generator) for members in _overlapping(call.tensors)]
    moved = {index: region.moved(index) for region in regions for index in region.members}
    execute(dataclasses.replace(call, tensors=[moved[index] for index in sorted(moved)]))
    for region in regions:
        region.check()
        for index in region.members:
            call.tensors[index].data.copy_(moved[index])  # `data` leaves the version alone.


def _overlapping(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Positions of tensors that share memory, as an in-place kernel's input and output must."""
    members: list[int] = []
    end = 0
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].data_ptr()):
        if members and tensors[index].data_ptr() >= end:
            yield members
            members = []
        members.append(index)
        end = max(end, tensors[index].data_ptr() + tensors[index].nbytes)
    yield members


class _Region:
    """A copy of the memory of some of a call's tensors, with a band on each side."""

    def __init__(self, call: KernelCall, members: list[int], generator: torch.Generator) -> None:
        self.call, self.members = call, members
        tensors = [call.tensors[index] for index in members]
        self.address = tensors[0].data_ptr()
        self.start = BAND_BYTES + self.address % _ALIGNMENT
        self.end = self.start + max(t.data_ptr() + t.nbytes for t in tensors) - self.address
        self.memory = torch.empty(self.end + BAND_BYTES, dtype=torch.uint8, device=call.device)
        self.bands = torch.randint(
            256, (2, BAND_BYTES), dtype=torch.uint8, generator=generator, device="cpu"
        )
        for band, pattern in zip(self._sides(), self.bands, strict=True):
            band.copy_(pattern)
        for index, tensor in zip(members, tensors, strict=True):
            self.moved(index).copy_(tensor.detach())

    def moved(self, index: int) -> Tensor:
        tensor = self.call.tensors[index]
        offset = self.start + tensor.data_ptr() - self.address
        return self.memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def check(self) -> None:
        for side, band, pattern in zip(("before", "past"), self._sides(), self.bands, strict=True):
            changed = (band.cpu() != pattern).nonzero()
            if len(changed):
                reach = BAND_BYTES - int(changed[0]) if side == "before" else int(changed[-1]) + 1
                index = max(self.members)
                raise AssertionError(
                    f"{self.call.kernel.__name__} wrote up to {reach} bytes {side} its argument "
                    f"{index}, of shape {list(self.call.tensors[index].shape)}"
                )

    def _sides(self) -> tuple[Tensor, Tensor]:
        return self.memory[self.start - BAND_BYTES : self.start], self.memory[self.end :]
