"""Reads the headers and tensors of a checkpoint's safetensors files."""

import contextlib
from collections.abc import Iterable

import torch
from safetensors import safe_open
from torch import Tensor

from pypto_ops.ops.products._quantized import FP8
from pypto_ops.patching.quantized.scheme import Header

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": FP8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


class Checkpoint(contextlib.ExitStack):
    """Reads the files with `pread`, whereas transformers memory-maps them. The mapped pages of
    tensors that are copied into stacks would stay resident, and double the peak memory."""

    def __init__(self, paths: Iterable[str]) -> None:
        super().__init__()
        files = [self.enter_context(safe_open(path, "pt", backend="pread")) for path in paths]
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    def headers(self) -> dict[str, Header]:
        found = {key: file.get_slice(key) for key, file in self._files.items()}
        return {
            key: Header(_DTYPES.get(each.get_dtype(), each.get_dtype()), tuple(each.get_shape()))
            for key, each in found.items()
        }

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor
