"""Computing a kernel's values with PyPTO's graph interpreter."""

import os
import threading
from typing import Any

import torch

from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _calculator
from pypto_ops.sim._call import Buffer, memory_of
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._worker import Worker, run_once


def _interpret(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, Any]
) -> dict[int, bytes]:
    """Return the bytes of each argument that the kernel changed, by position."""
    changed = {}
    with compiled(kernel, buffers, constants, interpret=True) as (_, folder):
        for index, buffer in enumerate(buffers):
            (file,) = folder.glob(f"verify_*/tensor_graph/tensor_graph~{index}~[0-9]*.data")
            data = file.read_bytes()
            if len(data) != len(buffer.data):
                raise ValueError(f"the kernel changed the size of argument {index}")
            # Writing back an untouched input would undo an output that shares its memory.
            if data != buffer.data:
                changed[index] = data
    return changed


def _write(call: KernelCall, changed: dict[int, bytes]) -> None:
    for index, data in changed.items():
        memory_of(call.tensors[index])[:] = data


def run(kernel: Kernel, *args: Any) -> None:
    """Execute a ``@pypto.frontend.jit`` kernel on CPU tensors, writing its outputs in place.

    The run mode that the kernel names is ignored, and `enable` is not needed.
    """
    call = KernelCall.bind(kernel, args)
    _calculator.load()
    changed = run_once(_interpret, call, values=True)
    _write(call, changed)
    torch.autograd.graph.increment_version([call.tensors[index] for index in changed])


class _DeviceQueue:
    """Runs the simulated device's launches one at a time, in a worker that is kept between them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None

    def launch(self, call: KernelCall) -> None:
        with self._lock:
            _write(call, self._worker_for(call.kernel).submit(_interpret, call, values=True))

    def _worker_for(self, kernel: Kernel) -> Worker:
        if self._worker is None:
            _calculator.load()
            self._worker = Worker([kernel])
        elif not self._worker.serves(kernel):
            self._worker.close()
            self._worker = Worker([kernel, *self._worker.kernels.values()])
        return self._worker


device_queue = _DeviceQueue()
