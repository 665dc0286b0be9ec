"""Keeps `Module.to(dtype)` from casting FP8 weights and their scales.

torch casts every floating-point parameter. That would turn an FP8 weight into a dense one, and fp16
would round its scales, which are tiny, to a few bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Where a module keeps the dtype that its weights would have if they were dense.
DTYPE = "_pypto_dtype"


def _apply(
    module: nn.Module, names: tuple[str, ...], fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    stored = [each for name in names if (each := module._parameters.get(name)) is not None]

    def outcome(dtype: torch.dtype, like: Tensor) -> Tensor:
        return fn(torch.empty(0, dtype=dtype, device=like.device))

    def without_cast(tensor: Tensor) -> Tensor:
        is_stored = any(tensor is each for each in stored)
        if is_stored and (found := outcome(tensor.dtype, tensor)).dtype != tensor.dtype:
            return tensor.to(found.device)
        return fn(tensor)

    if stored and DTYPE in vars(module):
        vars(module)[DTYPE] = outcome(vars(module)[DTYPE], stored[0]).dtype
    return type(module)._apply(module, without_cast, recurse)


def pin(module: nn.Module, *names: str) -> None:
    """Have these parameters keep their dtypes. They still follow the module to another device."""
    vars(module)["_apply"] = functools.partial(_apply, module, names)


def unpin(module: nn.Module) -> None:
    if getattr(vars(module).get("_apply"), "func", None) is _apply:
        del vars(module)["_apply"]
