"""The values inside a kernel, which PyPTO's interpreter shows where the kernel asks it to."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._errors import CONSOLE
from pypto_ops.sim._interpreter import run_interpreter

Tiles = dict[str, list[torch.Tensor]]
# A tile's name, all of its static shape, and its valid shape.
_Saved = tuple[str, Buffer, list[int]]

_LOGGED = re.compile(r"^\[[A-Z]+ *\] PYPTO.*\n?", re.MULTILINE)

# Not thread-local, because backward runs on a thread of its own.
_open: dict[object, Tiles] = {}


@contextlib.contextmanager
def saved_tiles() -> Iterator[Tiles]:
    """Collect what kernels give to ``pypto.pass_verify_save(tile, name)`` inside the block.

    Each name gets a list of CPU tensors, one for each time that the line ran, cut to their valid
    shapes. ``pypto.pass_verify_print`` prints. The values are those of PyPTO's graph interpreter,
    on which each simulated launch is first run without writing anything.
    """
    key = object()
    _open[key] = {}
    try:
        yield _open[key]
    finally:
        del _open[key]


def collect(call: KernelCall) -> None:
    if not _open:
        return
    saved, printed = run_interpreter(_interpret, call)
    sys.stdout.write(printed)
    for name, whole, valid in saved:
        tile = whole.tensor()[tuple(map(slice, valid))].clone()
        for tiles in list(_open.values()):
            tiles.setdefault(name, []).append(tile)


def _interpret(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, Any]
) -> tuple[list[_Saved], str]:
    """It runs in a worker. A file lacks its tile's static shape, so each is named by its line."""
    pypto = require("pypto")
    lines: list[tuple[str, torch.dtype, tuple[int, ...]]] = []
    to_file = pypto.pypto_impl.ToFile

    def numbered(tile: Any, name: str, scalars: list[Any], condition: Any) -> None:
        dtype = pypto.converter._torch_dtype_from(tile.GetDataType())
        lines.append((name, dtype, tuple(tile.GetShape())))
        to_file(tile, str(len(lines) - 1) + "_{S}" * len(scalars), scalars, condition)

    def read(file: Path) -> _Saved:
        line, *scalars, _ = file.stem.split("_")
        name, dtype, shape = lines[int(line)]
        for scalar in scalars:
            name = name.replace("{S}", scalar, 1)
        data = bytearray(file.read_bytes())
        if -1 in shape or len(data) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"'{name}' must have a static shape to be saved; save a view of it")
        (valid,) = re.findall(r"^shape,(.*)", file.with_suffix(".csv").read_text(), re.MULTILINE)
        return name, Buffer(dtype, shape, data), [int(size) for size in valid.split("x")]

    pypto.pypto_impl.ToFile = numbered
    with compiled(kernel, buffers, constants, "TENSOR_GRAPH") as (_, folder):
        # A file's name ends with the time at which it was written.
        files = sorted(folder.glob("tensor/*.data"), key=lambda f: int(f.stem.split("_")[-1]))
        return list(map(read, files)), _LOGGED.sub("", Path(CONSOLE).read_text(errors="replace"))
