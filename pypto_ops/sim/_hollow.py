"""The simulated device without its values, on which a model of any size fits."""

import contextlib
from collections.abc import Iterator

import torch

from pypto_ops.sim._device import enable


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Inside the block, on every thread, ATen neither computes nor writes a large tensor.

    New memory reads as zeros, and costs the host nothing until it is written. Small tensors keep
    their values, so positions, lengths and indices are right. Launches must be intercepted, since
    an engine would write their results. A large tensor that is made here must not be used later.
    """
    enable()
    outer = torch.ops._pypto_sim.set_hollow(True)
    try:
        yield
    finally:
        torch.ops._pypto_sim.set_hollow(outer)
