"""Finds a kernel that writes outside its tensors, which on a card leaves every value right."""

import dataclasses
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from pypto_ops.npu.call import KernelCall, Region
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
    regions = [_GuardedCopy(call, region, generator) for region in call.regions()]
    moved = {index: region.moved(index) for region in regions for index in region.members}
    execute(dataclasses.replace(call, tensors=[moved[index] for index in sorted(moved)]))
    for region in regions:
        region.check()
        for index in region.members:
            call.tensors[index].data.copy_(moved[index])  # `data` leaves the version alone.


class _GuardedCopy:
    """A copy of the memory of some of a call's tensors, with a band on each side."""

    def __init__(self, call: KernelCall, region: Region, generator: torch.Generator) -> None:
        self.call, self.members, self.address = call, region.members, region.start
        self.start = BAND_BYTES + self.address % _ALIGNMENT
        self.end = self.start + region.end - region.start
        self.memory = torch.empty(self.end + BAND_BYTES, dtype=torch.uint8, device=call.device)
        self.bands = torch.randint(
            256, (2, BAND_BYTES), dtype=torch.uint8, generator=generator, device="cpu"
        )
        for band, pattern in zip(self._sides(), self.bands, strict=True):
            band.copy_(pattern)
        for index in self.members:
            self.moved(index).copy_(call.tensors[index].detach())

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
