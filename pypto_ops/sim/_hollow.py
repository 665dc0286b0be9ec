"""Hollow mode: large tensors on the simulated device hold no data, so any model fits in memory."""

import contextlib
from collections.abc import Iterator

import torch

from pypto_ops.sim._device import enable


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Inside the block, on every thread, ATen ops skip computing and writing large tensors.

    New memory reads as zeros, and takes no host memory until it is written. Small tensors keep
    their values, so positions, lengths and indices stay correct. The caller must intercept kernel
    launches, because an engine would write their results. Do not use a large tensor from the block
    after it ends.
    """
    enable()
    outer = torch.ops._pypto_sim.set_hollow(True)
    try:
        yield
    finally:
        torch.ops._pypto_sim.set_hollow(outer)
