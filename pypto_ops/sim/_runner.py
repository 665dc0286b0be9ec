"""The subprocess that runs generated code, so that a crashing kernel cannot take down the caller.

A launch's tensors are passed through a shared in-memory file. Tensors that overlap form one
*region* and keep their relative positions in it. Each region ends on a page boundary, where the
runner puts a guard page.

A request is one line of space-separated fields:

- The paths of the control program and the task library.
- Whether to compute values, and the workspace limit.
- The number of regions, and the size of each.
- The number of tensors, and for each: its name, region, distance from the region's end, size, the
  bytes that follow it in its storage, whether its values were copied, its rank and its shape.

The reply is ``fault`` and a message, or ``done`` and the three counts of `Outcome`. After ``done``,
each tensor has a semicolon, 1 if it was read or else 0, and the start and end of each written
range.
"""

import contextlib
import enum
import itertools
import json
import mmap
import os
import shutil
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from pypto_ops.npu.call import KernelCall, Region
from pypto_ops.sim import _host_build, _rules
from pypto_ops.sim._call import Use, is_needed, memory_of
from pypto_ops.sim._errors import CONSOLE
from pypto_ops.sim._program import Program

# After a launch the shared file is truncated to this size, to release the memory.
_KEPT_BYTES = 64 << 20
# Linux moves at most 2 GB in one read or write.
_PIECE_BYTES = 1 << 30


class Depth(enum.Enum):
    """How much of a launch is run."""

    CONTROL = enum.auto()  # Only the control flow and the scheduler.
    RULES = enum.auto()  # The tasks too, reading zeros from all but index tensors.
    VALUES = enum.auto()  # Everything, on the real values.


class Outcome(NamedTuple):
    tasks: int
    steps: int
    workspace: int
    uses: list[Use]


def _size(region: Region) -> int:
    """The region's size in the shared file, rounded up to whole pages."""
    return -((region.start - region.end) // mmap.PAGESIZE) * mmap.PAGESIZE


class Runner:
    def __init__(self) -> None:
        executable = _host_build.runner()
        self._folder = Path(tempfile.mkdtemp(prefix="pypto_ops-"))
        self._file = os.memfd_create("pypto_ops tensors")
        ours, theirs = socket.socketpair()
        for end in ours, theirs:
            end.setblocking(True)  # Overrides `socket.setdefaulttimeout`.
        with ours, theirs, open(self._folder / CONSOLE, "w") as console:
            self._process = subprocess.Popen(
                [executable, str(theirs.fileno()), str(self._file)],
                pass_fds=(theirs.fileno(), self._file),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                cwd=self._folder,
                env=_host_build.environment(self._folder),
            )
            self._channel = ours.makefile("rwb", buffering=0)
        self.close = weakref.finalize(
            self, _stop, os.getpid(), self._process, self._channel, self._file, self._folder
        )

    @property
    def alive(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def launch(self, call: KernelCall, program: Program, depth: Depth) -> Outcome:
        """Runs the call. On a fault it raises RuntimeError and writes to no tensor."""
        needed = [is_needed(call, tensor, depth == Depth.VALUES) for tensor in call.tensors]
        regions = call.regions()
        offsets = _file_offsets(regions, call.tensors)
        request = _request(call, program, depth, regions, needed)
        size = sum(map(_size, regions))
        try:
            if depth == Depth.RULES:
                os.ftruncate(self._file, 0)  # Scalar code must not find an earlier launch's data.
            os.ftruncate(self._file, max(size, _KEPT_BYTES))
            for index, tensor in enumerate(call.tensors):
                if needed[index]:
                    self._copy(os.pwritev, tensor, offsets[index])
            counts, *reports = self._ask(call, request).split(";")
            tasks, steps, workspace = map(int, counts.split())
            uses = list(map(_use, reports))
            for index, use in enumerate(uses):
                if use.written:
                    self._copy(os.preadv, call.tensors[index], offsets[index])
            os.ftruncate(self._file, _KEPT_BYTES)
        except BaseException:  # Includes Ctrl-C: the next call would read this call's reply.
            self.close()
            raise
        return Outcome(tasks, steps, workspace, uses)

    def _copy(self, move: Callable[..., int], tensor: torch.Tensor, offset: int) -> None:
        memory = memory_of(tensor)
        for start in range(0, len(memory), _PIECE_BYTES):
            move(self._file, [memory[start : start + _PIECE_BYTES]], offset + start)

    def _ask(self, call: KernelCall, request: str) -> str:
        with contextlib.suppress(ConnectionError):
            self._channel.write(request.encode())
            kind, _, rest = self._reply().strip().partition(" ")
            if kind == "done":
                return rest
            if kind == "fault":
                raise RuntimeError(self._message(call, rest))
        raise RuntimeError(self._message(call, "the launch crashed"))

    def _reply(self) -> str:
        """Reads one line. The channel is unbuffered, so `readline` would read byte by byte."""
        line = bytearray()
        while not line.endswith(b"\n") and (piece := self._channel.read(1 << 16)):
            line += piece
        return line.decode()

    def _message(self, call: KernelCall, fault: str) -> str:
        logged = (self._folder / CONSOLE).read_text(errors="replace").splitlines()[-4:]
        return "\n".join([f"kernel '{call.kernel.__name__}': {fault}", *logged])


def _use(report: str) -> Use:
    is_read, *bounds = map(int, report.split())
    return Use(bool(is_read), list(zip(bounds[::2], bounds[1::2], strict=True)))


def _file_offsets(regions: list[Region], tensors: list[torch.Tensor]) -> dict[int, int]:
    ends = itertools.accumulate(map(_size, regions))
    return {
        index: end - (region.end - tensors[index].data_ptr())
        for region, end in zip(regions, ends, strict=True)
        for index in region.members
    }


def _request(
    call: KernelCall, program: Program, depth: Depth, regions: list[Region], needed: list[bool]
) -> str:
    words: list[str | int] = [
        str(program.control),
        "" if depth == Depth.CONTROL else str(program.tasks),
    ]
    words += [int(depth == Depth.VALUES), _rules.workspace_limit(call)]
    words += [len(regions), *map(_size, regions), len(call.tensors)]
    numbers = {index: i for i, region in enumerate(regions) for index in region.members}
    for index, name in enumerate(call.names):
        tensor, number = call.tensors[index], numbers[index]
        words += [name, number, regions[number].end - tensor.data_ptr(), tensor.nbytes]
        words += [_slack(tensor), int(needed[index]), tensor.dim(), *tensor.shape]
    return " ".join(json.dumps(word, ensure_ascii=False) for word in words) + "\n"


def _slack(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return storage.data_ptr() + storage.nbytes() - tensor.data_ptr() - tensor.nbytes


def _stop(
    owner: int, process: subprocess.Popen[bytes], channel: socket.SocketIO, file: int, folder: Path
) -> None:
    channel.close()
    os.close(file)
    # A forked child, such as a DataLoader worker, must not kill the parent's runner.
    if os.getpid() == owner:
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)
