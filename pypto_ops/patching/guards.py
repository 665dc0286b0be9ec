"""Checks that patched code makes on every call, since a model may change after patching.

They run while decoding and under torch.compile, so they are few, cheap and traceable.
"""

from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as everywhere

# The attribute in which a patched module keeps its plan.
PLAN = "_pypto_patch"
# Other subclasses, such as quantised tensors, give ATen's ops their own meaning.
# The last two stand in for plain tensors while a model is traced.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
SHARDED = ("DTensor", "AsyncCollectiveTensor")
FLOAT_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def is_ordinary(x: Any) -> bool:
    """Tell whether `x` is a plain or sharded dense tensor on the CPU or an NPU."""
    is_known = type(x) in PLAIN_TENSORS or type(x).__name__ in SHARDED
    is_dense = is_known and x.layout == torch.strided and not x.is_nested
    return is_dense and (x.is_cpu or x.device.type == "npu")


def takes(*tensors: Any) -> bool:
    """Tell whether our kernels take these tensors."""
    return all([is_ordinary(x) and x.dtype in FLOAT_DTYPES for x in tensors])


def is_same_partial(found: Any, known: partial[Any]) -> bool:
    return type(found) is partial and found.func is known.func and found.keywords == known.keywords


def stock_class(module: Any) -> Any:
    """Return the class that `module` would have if it were not patched."""
    plan = module.__dict__.get(PLAN)
    return plan.stock if plan is not None and type(module) is plan.subclass else type(module)


def is_kernelized(module: Any) -> bool:
    """Tell whether the `kernels` package replaced one of the functions that `module` calls."""
    return any(["forward" in f.__dict__ for f in module.__dict__["_kernel_funcs"].values()])


def why_call(m: Any, known: tuple[Any, Any]) -> str | None:
    """Return what calling a module would do beside its `known` class and forward, if anything."""
    if m is None or stock_class(m) is not known[0] or known[0].forward is not known[1]:
        return "was replaced"
    if m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks:
        return "has hooks"
    forward = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    if forward or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks:
        return "has global hooks"
    if (own := m.__dict__.get("forward")) is None:
        return None
    # The hook of a `device_map` only moves the inputs, unless it also fetches the weights.
    if type(m.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook" and type(own) is partial:
        if m._hf_hook.offload:
            return "is offloaded"
        own = m._old_forward
    return None if getattr(own, "__func__", None) is type(m).forward else "has another forward"
