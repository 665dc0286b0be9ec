"""Autocast on the simulated device, for the ATen ops that transformer models use."""

from collections.abc import Callable
from functools import partial

import torch

_LOW_PRECISION = (
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm"),
    *("conv1d", "conv2d", "conv3d", "convolution", "scaled_dot_product_attention"),
)
_FLOAT32 = ("layer_norm", "group_norm", "nll_loss", "mse_loss")

_library = torch.library.Library("aten", "IMPL")


def _call_cast(
    op: Callable[..., object], low_precision: bool, *args: object, **kwargs: object
) -> object:
    dtype = torch.get_autocast_dtype("npu") if low_precision else torch.float32

    def cast(value: object) -> object:
        eligible = (torch.float32, torch.float16, torch.bfloat16)
        return value.to(dtype) if torch.is_tensor(value) and value.dtype in eligible else value

    autocast = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))
    with torch._C._ExcludeDispatchKeyGuard(autocast):
        return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def register() -> None:
    for name in _LOW_PRECISION + _FLOAT32:
        op = getattr(torch.ops.aten, name).default
        _library.impl(name, partial(_call_cast, op, name in _LOW_PRECISION), "AutocastPrivateUse1")
