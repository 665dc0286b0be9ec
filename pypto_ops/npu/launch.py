"""The one place where a PyPTO kernel is launched."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.npu.records import Unsupported

# torch_npu's NCHW, NHWC, ND, NCDHW and NCL, whose memory is laid out as the strides say.
_PLAIN_FORMATS = (0, 1, 2, 30, 47)

# PyPTO's compiler is global, and a kernel object holds the state of the call in progress.
_hardware_lock = threading.Lock()

_simulator: Callable[[KernelCall], None] | None = None
_captured: list[KernelCall] | None = None


def simulate_with(simulator: Callable[[KernelCall], None]) -> None:
    """From now on the ``npu`` device is in host memory, and ``simulator`` runs its launches."""
    global _simulator
    _simulator = simulator


def is_simulated() -> bool:
    return _simulator is not None


@contextlib.contextmanager
def capture() -> Iterator[list[KernelCall]]:
    """Collect every thread's launches instead of running them: outputs stay unwritten."""
    global _captured
    calls: list[KernelCall] = []
    outer, _captured = _captured, calls
    try:
        yield calls
    finally:
        _captured = outer


def launch(kernel: Kernel, *args: Any) -> None:
    """Run a ``@pypto.frontend.jit`` kernel on the NPU, real or simulated, that holds its tensors.

    Tensors must be contiguous, non-empty, on one device, and as the kernel's annotations say.
    """
    call = KernelCall.bind(kernel, args)
    if call.device.type != "npu":
        raise ValueError(f"{kernel.__name__}: tensors must be on an NPU, got {call.device}")
    if not call.names_npu_mode:
        raise ValueError(
            f"{kernel.__name__} would compute nothing on hardware: give pypto.frontend.jit "
            'runtime_options={"run_mode": pypto.RunMode.NPU}'
        )
    if _captured is not None:
        _captured.append(call)
    else:
        (_simulator or launch_on_hardware)(call)


def launch_on_hardware(call: KernelCall) -> None:
    torch_npu = require("torch_npu")
    for tensor in call.tensors:
        # PyPTO would read most private formats as if they were plain.
        if (npu_format := int(torch_npu.get_npu_format(tensor))) not in _PLAIN_FORMATS:
            raise Unsupported(f"a tensor is in torch_npu's private format {npu_format}, not ND")
    # PyPTO's call reads the current device's stream, which also drains torch_npu's queue of
    # earlier ops. So the device is set first, and no torch op comes between.
    with _hardware_lock, torch.get_device_module("npu").device(call.device), _workspace_held(call):
        call.kernel(*call.tensors, **call.constants)


@contextlib.contextmanager
def _workspace_held(call: KernelCall) -> Iterator[None]:
    """PyPTO frees its workspace before it launches, when another thread's op could still take it.

    Once the kernel is on the stream, any op that reuses the memory comes after it.
    """
    held: list[torch.Tensor] = []

    def allocate(size: int) -> int:
        held.append(torch.empty(size, dtype=torch.int8, device=call.device))
        return held[-1].data_ptr()

    call.kernel.alloc = allocate
    try:
        yield
    finally:
        del call.kernel.alloc
