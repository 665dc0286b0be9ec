"""What host wrappers need in order to be captured by ``torch.npu.graph``."""

import functools
from collections.abc import Callable

import torch

Table = Callable[[torch.device], torch.Tensor]


def once_per_device(make: Table) -> Table:
    """Caches a constant tensor, which ``make`` must compute on the device: no copy can be captured.

    One made during a capture is not kept, since it holds no values until the graph is replayed.
    """
    made: dict[torch.device, torch.Tensor] = {}

    @functools.wraps(make)
    def table(device: torch.device) -> torch.Tensor:
        if device not in made:
            if torch.get_device_module("npu").is_current_stream_capturing():
                return make(device)
            made[device] = make(device)
        return made[device]

    return table
