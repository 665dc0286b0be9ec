"""The one place where a PyPTO kernel is launched."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.npu.records import Unsupported, is_recording, one_launch

Launcher = Callable[[KernelCall], None]
# Calls a host wrapper with some arguments, and returns its results.
WrapperCaller = Callable[[Callable[..., Any], tuple[Any, ...]], Any]

# torch_npu's NCHW, NHWC, ND, NCDHW and NCL, whose memory is laid out as the strides say.
_PLAIN_FORMATS = (0, 1, 2, 30, 47)

# PyPTO's compiler is global, and a kernel object holds the state of the call in progress.
_hardware_lock = threading.Lock()
# PyPTO's runtime keeps the streams and memory that it makes on the first device that it runs on.
_bound_device: torch.device | None = None

_simulator: Launcher | None = None
_watcher: WrapperCaller | None = None
_interceptor: Launcher | None = None


def simulate_with(simulator: Launcher, watcher: WrapperCaller) -> None:
    """From now on the ``npu`` device is in host memory.

    ``simulator`` runs its launches, and ``watcher`` the host wrappers that make them.
    """
    global _simulator, _watcher
    _simulator, _watcher = simulator, watcher


def call_wrapper(wrapper: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The simulator checks for unwritten outputs, but not under an interceptor, which leaves
    some."""
    if _watcher and _simulator and not _interceptor:
        return _watcher(wrapper, args)
    return wrapper(*args)


def is_simulated() -> bool:
    return _simulator is not None


@contextlib.contextmanager
def intercept(launcher: Launcher) -> Iterator[None]:
    """Hand every thread's launches to ``launcher``, which may pass them on to `execute`."""
    global _interceptor
    outer, _interceptor = _interceptor, launcher
    try:
        yield
    finally:
        _interceptor = outer


@contextlib.contextmanager
def capture() -> Iterator[list[KernelCall]]:
    """Collect every thread's launches instead of running them: outputs stay unwritten."""
    calls: list[KernelCall] = []
    with intercept(calls.append):
        yield calls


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
    submit(call)


def submit(call: KernelCall) -> None:
    """`launch` without its checks, which apply only to kernels of ``pypto.frontend.jit``."""
    with one_launch() if is_recording() else contextlib.nullcontext():
        (_interceptor or execute)(call)


def execute(call: KernelCall) -> None:
    (_simulator or _launch_on_hardware)(call)


def check_formats(tensors: Iterable[torch.Tensor]) -> None:
    """PyPTO would read most of torch_npu's private formats as if they were plain.

    Each launch checks its own tensors. A wrapper that launches several times and writes to its
    arguments checks them all first.
    """
    if is_simulated():
        return
    torch_npu = require("torch_npu")
    for tensor in tensors:
        if (npu_format := int(torch_npu.get_npu_format(tensor))) not in _PLAIN_FORMATS:
            raise Unsupported(f"a tensor is in torch_npu's private format {npu_format}, not ND")


def _launch_on_hardware(call: KernelCall) -> None:
    check_formats(call.tensors)
    # PyPTO's call reads the current device's stream, which also drains torch_npu's queue of
    # earlier ops. So the device is set first, and no torch op comes between.
    with _hardware_lock:
        _bind(call.device)
        with torch.get_device_module("npu").device(call.device), _workspace_held(call):
            call.kernel(*call.tensors, **call.constants)


def _bind(device: torch.device) -> None:
    global _bound_device
    if _bound_device is None:
        _bound_device = device
    elif device != _bound_device:
        raise Unsupported(
            f"PyPTO's runtime is bound to {_bound_device}, the first device that this process "
            f"used, and cannot run on {device}: use one process for each device"
        )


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
