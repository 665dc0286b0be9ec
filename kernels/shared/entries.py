"""An entry whose parameters are known only when it is called, and follow from its tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pypto
import torch

from pypto_ops.kernels.shared.common import pto_dtype
from pypto_ops.npu.entries import written_entry
from pypto_ops.npu.launch import Kernel

_INTEGERS = {
    torch.bool: pypto.DT_BOOL,
    torch.int8: pypto.DT_INT8,
    torch.int16: pypto.DT_INT16,
    torch.int32: pypto.DT_INT32,
    torch.int64: pypto.DT_INT64,
}


class Parameter(NamedTuple):
    """A tensor's compile-time type: the number of its dynamic first axes, and its other sizes."""

    dynamic: int
    sizes: tuple[int, ...]
    dtype: torch.dtype

    def annotation(self) -> pypto.Tensor:
        dtype = _INTEGERS[self.dtype] if self.dtype in _INTEGERS else pto_dtype(self.dtype)
        return pypto.Tensor([*[pypto.DYNAMIC] * self.dynamic, *self.sizes], dtype)


class Argument(NamedTuple):
    """A tensor for a launch, and how many of its first axes are dynamic."""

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
    annotations = {each: parameter.annotation() for each, parameter in parameters.items()}
    return written_entry(name, annotations, body, options)
