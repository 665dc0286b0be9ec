"""``torch.npu`` for the simulated device: what PyTorch and transformers ask of a device module."""

import torch

Device = torch.device | str | int | None

# torch.utils.checkpoint replays random numbers only for a module that has this set.
_initialized = True

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


class device(torch.accelerator.device_index):
    """Make a device current within a ``with`` block."""

    def __init__(self, device: Device) -> None:
        super().__init__(device if isinstance(device, int | None) else torch.device(device).index)


def stream(stream: torch.Stream) -> torch.Stream:
    """Return the stream, which is itself a context manager that makes it current."""
    return stream


def device_count() -> int:
    return 2  # kDeviceCount in csrc/sim/runtime.h


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def _is_in_bad_fork() -> bool:
    return False


def get_device_name(device: Device = None) -> str:
    return "simulated NPU"


def empty_cache() -> None:
    """Nothing is cached: a tensor's memory is freed with it."""


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


# The device shares the CPU's default generator.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)
