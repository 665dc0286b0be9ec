"""Keeps `Module.to(dtype)` from casting FP8 weights and their scales.

torch casts every floating-point parameter. That would expand such a weight, and in fp16 would
round its scales, which are tiny, to a few bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Where a module keeps the dtype that its weights would have if they were dense.
DTYPE = "_pypto_dtype"


def _apply(
    module: Any, names: tuple[str, ...], fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    stored = [module._parameters[name] for name in names if name in module._parameters]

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


def pin(module: Any, *names: str) -> None:
    """These parameters still move with the module, but keep their dtypes."""
    vars(module)["_apply"] = functools.partial(_apply, module, names)


def unpin(module: Any) -> None:
    if getattr(vars(module).get("_apply"), "func", None) is _apply:
        del vars(module)["_apply"]
