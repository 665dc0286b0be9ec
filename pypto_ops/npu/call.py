"""A kernel with its arguments, checked against the kernel's annotations."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from pypto_ops._extras import require

# What `@pypto.frontend.jit` returns. PyPTO is optional, so its class cannot be named here.
Kernel = Any

MAX_ELEMENTS = 2**31 - 1

# The last shape and dtype that passed the checks, for each parameter. Most never change.
_passed: WeakKeyDictionary[Kernel, dict[int, tuple[torch.Size, torch.dtype]]] = WeakKeyDictionary()


def is_kernel(value: object) -> bool:
    return isinstance(value, require("pypto").frontend.parser.entry.JitCallableWrapper)


def _is_dynamic(size: object) -> bool:
    pypto = require("pypto")
    return isinstance(size, pypto.SymbolicScalar) or size in (pypto.DYN, pypto.DYNAMIC)


def _fits(shape: Sequence[int], declared: list[Any]) -> bool:
    if not declared or declared[-1] is ...:
        declared = declared[:-1]
        shape = shape[: len(declared)]
    return len(shape) == len(declared) and all(
        size == wanted for size, wanted in zip(shape, declared, strict=True) if type(wanted) is int
    )


def _names_dtype(parameter: Any) -> bool:
    """PyPTO 0.2.1 renamed the attribute."""
    name = "explicit_dtype" if hasattr(parameter, "explicit_dtype") else "status_dtype"
    return getattr(parameter, name) is not None


def _readings(kernel: Kernel, dtype: torch.dtype) -> list[Any]:
    """PyPTO's dtypes for a torch one. uint8 also carries one packed dtype, or in 0.2.1 several."""
    packed = kernel._special_dtype_dict.get(str(dtype), [])
    return [kernel._dtype_dict.get(str(dtype)), *(packed if type(packed) is list else [packed])]


def _name(kernel: Kernel, parameter: Any) -> str:
    return f"{kernel.__name__}: '{parameter.name}'"


def _check_memory(kernel: Kernel, parameter: Any, tensor: object, first: torch.Tensor) -> None:
    """On hardware PyPTO checks little of this: it reads the memory as the annotation says."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{_name(kernel, parameter)} must be a tensor, got {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{_name(kernel, parameter)} must be a tensor with memory of its own, "
            f"got {type(tensor).__name__}"
        )
    if tensor.device != first.device:
        raise ValueError(
            f"{_name(kernel, parameter)} is on {tensor.device}, "
            f"but the first tensor on {first.device}"
        )
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"{_name(kernel, parameter)} must be contiguous")


def _check_shape_and_dtype(kernel: Kernel, parameter: Any, tensor: torch.Tensor) -> None:
    name = _name(kernel, parameter)
    if tensor.dim() == 0 or not 0 < tensor.numel() <= MAX_ELEMENTS:
        raise ValueError(
            f"{name} must have at least one axis and 1 to {MAX_ELEMENTS} elements, "
            f"got shape {list(tensor.shape)}"
        )
    if not _fits(tensor.shape, parameter.shape):
        declared = ", ".join(str(getattr(size, "name", size)) for size in parameter.shape)
        raise ValueError(f"{name} must have shape [{declared}], got {list(tensor.shape)}")
    if _names_dtype(parameter) and parameter.dtype not in _readings(kernel, tensor.dtype):
        raise TypeError(f"{name} must have dtype {parameter.dtype.name}, got {tensor.dtype}")


@dataclass
class Region:
    """The addresses that some overlapping tensors cover, and their positions in a call."""

    start: int
    end: int
    members: list[int] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Kernel
    tensors: list[torch.Tensor]
    constants: dict[str, Any]

    @classmethod
    def bind(cls, kernel: Kernel, args: tuple[Any, ...]) -> "KernelCall":
        if not is_kernel(kernel):
            raise TypeError(f"kernel must be a @pypto.frontend.jit function, got {kernel!r}")
        tensors, constants, parameters = kernel._parse_call_args(args, {})
        if not tensors:
            raise TypeError(f"{kernel.__name__} has no parameter annotated as a pypto.Tensor")
        passed = _passed.setdefault(kernel, {})
        for index, (parameter, tensor) in enumerate(zip(parameters, tensors, strict=True)):
            _check_memory(kernel, parameter, tensor, tensors[0])
            if passed.get(index) != (kind := (tensor.shape, tensor.dtype)):
                _check_shape_and_dtype(kernel, parameter, tensor)
                passed[index] = kind
        return cls(kernel, tensors, constants)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def names(self) -> list[str]:
        """The names of the kernel's tensor parameters."""
        return [parameter.name for parameter in self.kernel._cached_signature[0]]

    def regions(self) -> list[Region]:
        """Groups the tensors that share memory, as an in-place kernel's input and output do."""
        regions: list[Region] = []
        for index, tensor in sorted(enumerate(self.tensors), key=lambda pair: pair[1].data_ptr()):
            start = tensor.data_ptr()
            if not regions or start >= regions[-1].end:
                regions.append(Region(start, start))
            regions[-1].end = max(regions[-1].end, start + tensor.nbytes)
            regions[-1].members.append(index)
        return regions

    @property
    def names_npu_mode(self) -> bool:
        return bool(self.kernel._runtime_options["run_mode"] == require("pypto").RunMode.NPU)

    @property
    def variant(self) -> tuple[Hashable, ...]:
        """Equal for two calls exactly when PyPTO runs the same compiled kernel for both."""
        layouts = []
        for parameter, tensor in zip(self.kernel._cached_signature[0], self.tensors, strict=True):
            dynamic = {axis for axis, size in enumerate(parameter.shape) if _is_dynamic(size)}
            shape = [-1 if axis in dynamic else size for axis, size in enumerate(tensor.shape)]
            layouts.append((tensor.dtype, *shape))
        return self.kernel, self.kernel._make_hashable(self.constants), *layouts
