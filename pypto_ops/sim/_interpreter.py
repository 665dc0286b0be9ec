"""The graph engine: PyPTO's interpreter, which evaluates a kernel's graph before any pass runs."""

import os
import threading

from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _calculator
from pypto_ops.sim._call import Buffer, Use, memory_of
from pypto_ops.sim._code import demands
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._errors import Refused
from pypto_ops.sim._worker import Action, Reply, Worker, run_once

# Counting a launch's loop steps needs a full compile, so the memory check skips small arguments.
_SMALL_BYTES = 1 << 20
_VECTOR_BUFFER_BYTES = 192 << 10
# The interpreter keeps about this many copies of the arguments for each loop step.
_COPIES_A_STEP = 3


def _interpret(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, object]
) -> dict[int, bytes]:
    """Return the bytes of each argument that the kernel changed, by position."""
    changed = {}
    with compiled(kernel, buffers, constants, "TENSOR_GRAPH") as (_, folder):
        for index, buffer in enumerate(buffers):
            (file,) = folder.glob(f"verify_*/tensor_graph/tensor_graph~{index}~[0-9]*.data")
            data = file.read_bytes()
            if len(data) != len(buffer.data):
                raise ValueError(f"the kernel changed the size of argument {index}")
            # Writing back an untouched input would undo an output that shares its memory.
            if data != buffer.data:
                changed[index] = data
    return changed


def _check_memory(call: KernelCall) -> None:
    size = sum(tensor.nbytes for tensor in call.tensors)
    if size <= _SMALL_BYTES:
        return
    try:
        steps = demands(call).steps
    except Refused:
        steps = size // _VECTOR_BUFFER_BYTES
    needed = _COPIES_A_STEP * size * (steps + 1)
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    if needed > limit:
        raise Refused(
            f"kernel '{call.kernel.__name__}': the graph interpreter would need about "
            f"{needed / 2**30:.0f} GB for {steps} loop steps on {size / 2**20:.0f} MB of "
            f"arguments, and may use {limit / 2**30:.0f} GB, half of this machine's memory. "
            'Pass smaller tensors, or use engine="code".'
        )


def _write(call: KernelCall, changed: dict[int, bytes]) -> list[Use]:
    """Copies the results back. An unchanged tensor may still have been written, so that is None."""
    for index, data in changed.items():
        memory_of(call.tensors[index])[:] = data
    return [
        Use(True, [(0, tensor.nbytes)] if index in changed else None)
        for index, tensor in enumerate(call.tensors)
    ]


def interpret(call: KernelCall) -> list[Use]:
    """Runs the kernel in a new worker, which sees the current definitions of its helpers."""
    return _write(call, run_interpreter(_interpret, call))


def run_interpreter(action: Action[Reply], call: KernelCall) -> Reply:
    """`run_once` for an action that evaluates the kernel's graph."""
    _check_memory(call)
    _calculator.load()
    return run_once(action, call, values=True)


class KeptInterpreter:
    """Like `interpret`, but reuses one worker across calls."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None

    def __call__(self, call: KernelCall) -> list[Use]:
        _check_memory(call)
        with self._lock:
            return _write(call, self._worker_for(call).submit(_interpret, call, values=True))

    def _worker_for(self, call: KernelCall) -> Worker:
        if self._worker is None:
            _calculator.load()
            self._worker = Worker(call)
        elif not self._worker.serves(call):
            self._worker.close()
            self._worker = Worker(call, self._worker.jobs)
        return self._worker
