"""The forked process in which PyPTO's compiler runs.

The compiler has global state that a failed compile corrupts. It also prints to stdout and stderr,
writes files, and can crash. A worker that is discarded after a failure isolates all of that. It is
forked because kernels are closures, which cannot be pickled.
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
from typing import NoReturn, TypeVar

import torch

from pypto_ops._versions import check_simulated_pypto
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim import _control_headers, _errors
from pypto_ops.sim._call import Buffer, buffers_of

Reply = TypeVar("Reply")
# Runs in the worker, whose working directory is a scratch folder.
Action = Callable[[Kernel, list[Buffer], dict[str, object]], Reply]
# Kernels with their constants, which a worker inherits.
Jobs = dict[Hashable, tuple[Kernel, dict[str, object]]]


def _key(call: KernelCall) -> Hashable:
    return id(call.kernel), call.kernel._make_hashable(call.constants)


class Worker:
    """Serves ``call``'s kernel and ``others``, as of the fork, until it is closed or one fails."""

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
        # An idle worker sends nothing, so a readable pipe means that it has exited.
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
        except BaseException:  # Includes Ctrl-C: the next call would read this call's reply.
            self.close()
            raise
        return result


def run_once(action: Action[Reply], call: KernelCall, *, values: bool) -> Reply:
    """Runs ``action`` in a new worker, which sees the current definitions of a kernel's helpers."""
    with contextlib.closing(Worker(call)) as worker:
        return worker.submit(action, call, values=values)


def _stop(owner: int, pid: int, connection: Connection, folder: Path) -> None:
    connection.close()
    # A forked child, such as a DataLoader worker, must not kill the parent's worker.
    if os.getpid() == owner:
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
        shutil.rmtree(folder, ignore_errors=True)  # The parent has exited without removing it.
    finally:
        os._exit(0)


def _isolate(connection: Connection, folder: Path) -> None:
    gc.freeze()  # Do not run the finalisers of objects inherited from the parent.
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
    """PyPTO's logger opens a file under ~/ascend at import. Reconstruct it to use stdout."""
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
