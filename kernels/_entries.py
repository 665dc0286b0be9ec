"""An entry whose parameters are known only when it is called.

PyPTO reads an entry's source, and takes no `*args`. So the source is written here: a line for each
parameter, and one call.
"""

import linecache
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pypto
import torch

from pypto_ops.kernels._common import pto_dtype
from pypto_ops.npu.launch import Kernel

_INTEGERS = {
    torch.bool: pypto.DT_BOOL,
    torch.int8: pypto.DT_INT8,
    torch.int16: pypto.DT_INT16,
    torch.int32: pypto.DT_INT32,
}


class Parameter(NamedTuple):
    """What is compiled in of a tensor: how many of its first axes are dynamic, and the others."""

    dynamic: int
    sizes: tuple[int, ...]
    dtype: torch.dtype

    def annotation(self) -> pypto.Tensor:
        dtype = _INTEGERS[self.dtype] if self.dtype in _INTEGERS else pto_dtype(self.dtype)
        return pypto.Tensor([*[pypto.DYNAMIC] * self.dynamic, *self.sizes], dtype)


class Argument(NamedTuple):
    """A tensor for a launch. So many of its first axes are dynamic."""

    tensor: torch.Tensor
    dynamic: int = 0

    @property
    def parameter(self) -> Parameter:
        return Parameter(self.dynamic, tuple(self.tensor.shape[self.dynamic :]), self.tensor.dtype)


def entry(
    name: str,
    parameters: Mapping[str, Parameter],
    body: Callable[[list[pypto.Tensor]], None],
    options: dict[str, Any],
) -> Kernel:
    """A kernel that passes its tensors to ``body``. ``options`` are from `jit_options`."""
    lines = [
        f"def {name}(\n",
        *(f"    {each}: _types[{index}],\n" for index, each in enumerate(parameters)),
        "):\n",
        f"    _body([{', '.join(parameters)}])\n",
    ]
    source = "".join(lines)
    file = f"<{name} {hash(source):x}>"
    linecache.cache[file] = len(source), None, lines, file
    types = [parameter.annotation() for parameter in parameters.values()]
    scope = {"__name__": body.__module__, "_types": types, "_body": body}
    exec(compile(source, file, "exec"), scope)
    return pypto.frontend.jit(**options)(scope[name])
