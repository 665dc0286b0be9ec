"""A forked process in which PyPTO runs.

PyPTO's compiler keeps global state that one failed compile ruins, prints to the process's own
streams, writes files, and can crash. A process that is thrown away after a failure contains all
of that. It is forked because kernels are closures, which cannot be pickled.
"""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from pypto_ops._versions import check_simulated_pypto
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _control_headers, _errors
from pypto_ops.sim._call import Buffer, buffers_of

Reply = TypeVar("Reply")
# Runs in the worker, whose working directory is a scratch folder.
Action = Callable[[Kernel, list[Buffer], dict[str, Any]], Reply]
# Kernels with their constants, which a worker inherits.
Jobs = dict[Hashable, tuple[Kernel, dict[str, Any]]]


def _key(call: KernelCall) -> Hashable:
    return id(call.kernel), call.kernel._make_hashable(call.constants)


class Worker:
    """Serves ``call``'s kernel and ``others``, as they are now, until it is closed or one fails."""

    def __init__(self, call: KernelCall, others: Jobs | None = None) -> None:
        check_simulated_pypto()
        self.jobs = {**(others or {}), _key(call): (call.kernel, call.constants)}
        include_path = _control_headers.include_path()
        self._folder = Path(tempfile.mkdtemp(prefix="pypto_ops-"))
        self._connection, theirs = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.putenv("CPLUS_INCLUDE_PATH", include_path)
            _main(theirs, self.jobs, self._folder)
        theirs.close()
        self.close = weakref.finalize(
            self, _stop, os.getpid(), self._pid, self._connection, self._folder
        )

    def serves(self, call: KernelCall) -> bool:
        # An idle worker sends nothing, so a pipe that can be read is one that has closed.
        return self.close.alive and _key(call) in self.jobs and not self._connection.poll()

    def submit(self, action: Action[Reply], call: KernelCall, *, values: bool) -> Reply:
        request = (action, _key(call), buffers_of(call, values=values))
        try:
            try:
                self._connection.send(request)
                result: Reply | _errors.Failure = self._connection.recv()
            except (EOFError, ConnectionError):
                result = _errors.CRASH
            if isinstance(result, _errors.Failure):
                raise _errors.Refused(_errors.message(call.kernel, result, self._folder))
        except BaseException:  # After Ctrl-C too: the reply would be taken for the next call's.
            self.close()
            raise
        return result


def run_once(action: Action[Reply], call: KernelCall, *, values: bool) -> Reply:
    """Run ``action`` in a worker of its own, which sees the kernel's helpers as they are now."""
    with contextlib.closing(Worker(call)) as worker:
        return worker.submit(action, call, values=values)


def _stop(owner: int, pid: int, connection: Connection, folder: Path) -> None:
    connection.close()
    if os.getpid() == owner:  # A DataLoader's fork inherits this object, but not the worker.
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)


def _main(connection: Connection, jobs: Jobs, folder: Path) -> NoReturn:
    try:
        _isolate(connection, folder)
        # A new thread is free of the caller's autocast, dispatch modes and OpenMP pool.
        thread = threading.Thread(target=_serve, args=(connection, jobs))
        thread.start()
        thread.join()
        shutil.rmtree(folder, ignore_errors=True)  # The parent is gone, and cannot.
    finally:
        os._exit(0)


def _isolate(connection: Connection, folder: Path) -> None:
    gc.freeze()  # The finalisers of the parent's garbage are the parent's to run.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.chdir(folder)
    # Holding the parent's pipes and locks open would keep their other ends waiting.
    inherited = {int(name) for name in os.listdir("/proc/self/fd")}
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in inherited - {connection.fileno()}:
        os.dup2(null, descriptor)
    console = os.open(_errors.CONSOLE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(console, 1)
    os.dup2(console, 2)
    os.putenv("TILE_FWK_OUTPUT_DIR", str(folder / "output"))
    os.putenv("PYPTO_HOME", str(folder))
    _log_to_console()


def _log_to_console() -> None:
    """PyPTO's logger chose a file under ~/ascend at import. Only its constructor can move it."""
    os.putenv("ASCEND_SLOG_PRINT_TO_STDOUT", "1")
    symbols = ctypes.CDLL(None)
    instance = symbols["_ZN3npu8tile_fwk10LogManager8InstanceEv"]
    instance.restype = ctypes.c_void_p
    symbols["_ZN3npu8tile_fwk10LogManagerC1Ev"](ctypes.c_void_p(instance()))


def _serve(connection: Connection, jobs: Jobs) -> None:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            action, key, buffers = connection.recv()
            kernel, constants = jobs[key]
            os.truncate(_errors.CONSOLE, 0)
            try:
                result = action(kernel, buffers, constants)
            except Exception as error:
                result = _errors.first_cause(error)
            connection.send(result)
