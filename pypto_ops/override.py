"""Sends ATen's `masked_fill` to our kernels for the length of a `with` block.

The kernels go in at the BackendSelect key, which these ops otherwise skip. That is below autograd
and tensor subclasses, and just above the device's own kernel, which can still be called. A
`TorchFunctionMode` would instead slow down every other torch call in the block.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from pypto_ops.core.op import OPS

_DEVICE_KEYS = (DispatchKey.CPU, DispatchKey.PrivateUse1)

_lock = threading.Lock()
_open_blocks = 0
_library: torch.library.Library
_thread = threading.local()


@contextmanager
def override_aten() -> Iterator[None]:
    """Inside the block, `masked_fill` and `masked_fill_` run our CPU and NPU kernels.

    It holds for the whole process, so that it reaches backward, which has a thread of its own.
    """
    global _open_blocks, _library
    with _lock:
        if not _open_blocks:
            _library = _register()
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _library._destroy()


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in ("masked_fill", "masked_fill_"):
        stock, ours = getattr(torch.ops.aten, name), getattr(torch.ops.pypto, name)
        for pair in ((stock.Scalar, ours.default), (stock.Tensor, ours.Tensor)):
            library.impl(pair[0], partial(_run, *pair), "BackendSelect", with_keyset=True)
    return library


def _run(
    stock: OpOverload, ours: OpOverload, keys: DispatchKeySet, self: Tensor, *rest: Any
) -> Any:
    below = keys.remove(DispatchKey.BackendSelect)
    # Our op itself calls ATen for what its kernel does not take.
    is_fallback = getattr(_thread, "in_our_op", False)
    is_served = below.highestPriorityTypeId() in _DEVICE_KEYS and self.dtype in OPS[ours].dtypes
    if is_fallback or not is_served:
        return stock.redispatch(below, self, *rest)
    _thread.in_our_op = True
    try:
        return ours(self, *rest)
    finally:
        _thread.in_our_op = False
