"""`saved_tiles`: intermediate values of a kernel, as PyPTO's interpreter saves them."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.sim._call import Buffer
from pypto_ops.sim._compiler import compiled
from pypto_ops.sim._errors import CONSOLE
from pypto_ops.sim._interpreter import run_interpreter

if TYPE_CHECKING:
    from pypto import pypto_impl

Tiles = dict[str, list[torch.Tensor]]
# A tile's name, its data in the full static shape, and its valid shape.
_Saved = tuple[str, Buffer, list[int]]

_LOGGED = re.compile(r"^\[[A-Z]+ *\] PYPTO.*\n?", re.MULTILINE)

# Not thread-local, because backward runs on a thread of its own.
_open: dict[object, Tiles] = {}


@contextlib.contextmanager
def saved_tiles() -> Iterator[Tiles]:
    """Collect the tiles that kernels pass to ``pypto.pass_verify_save`` inside the block.

    Yields a dictionary that maps each name to a list of CPU tensors, one for each time that the
    line ran, cropped to their valid shapes. In a kernel or one of its helpers:

    - ``pypto.pass_verify_save(tile, "part")`` saves a tile.
    - ``pypto.pass_verify_save(tile, "part_$row", row=row)`` gives each loop step its own name, and
      ``cond=row == 0`` saves only some steps.
    - ``pypto.pass_verify_print("row", row, tile)`` prints.

    Outside the block these calls do nothing, and they add nothing to the generated code. Inside it,
    each simulated launch first runs on PyPTO's graph interpreter, without writing its outputs, and
    the values come from there.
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
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, object]
) -> tuple[list[_Saved], str]:
    """Runs in a worker. PyPTO's files omit the static shape, so `lines` records it for each."""
    pypto = require("pypto")
    lines: list[tuple[str, torch.dtype, tuple[int, ...]]] = []
    to_file = pypto.pypto_impl.ToFile

    def numbered(
        tile: "pypto_impl.Tensor", name: str, scalars: list[object], condition: object
    ) -> None:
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
