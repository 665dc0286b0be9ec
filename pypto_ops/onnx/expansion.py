"""Replaces ops by plain PyTorch while the ONNX exporter functionalises its graph.

An entry in torch's table of decompositions would reach the exporter too. But fake tensors would
use it in place of the op's fake, and it comes too late for an op that writes.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.overrides import TorchFunctionMode

from pypto_ops.core.define import library_for
from pypto_ops.core.op import Args, Op
from pypto_ops.onnx.forms import FORMS
from pypto_ops.onnx.index_checks import with_index_checks


class _Respelling(TorchFunctionMode):
    """Avoids two ATen ops that the exporter cannot translate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.argsort:
            kwargs.pop("stable", None)  # Every sort becomes TopK, which is stable.
        return (torch.bitwise_right_shift if func is Tensor.__rshift__ else func)(*args, **kwargs)


def register(op: Op) -> None:
    expand, library = partial(_expand, op), library_for(op.overload.namespace)
    for overload in {op.overload, op.inner}:
        torch.library.register_torch_dispatch(overload, FunctionalTensorMode, expand, lib=library)


def _expand(
    op: Op, mode: FunctionalTensorMode, overload: Any, types: Any, args: Args, kwargs: Any
) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(overload, types, args, kwargs)
    args = op.with_defaults(args)
    dynamic = _dynamic_axes(op, args)
    with mode, _Respelling():
        results = FORMS.get(op.overload, op.reference)(*with_index_checks(op, args))
    # The exporter would not notice, and would write a graph that fits the example alone.
    if fixed := dynamic - _dynamic_axes(op, args):
        name, axis = min(fixed)
        raise RuntimeError(f"{op.name}: axis {axis} of {name} cannot be dynamic in ONNX")
    if op.in_place:
        return None if overload is op.inner else args[0]
    return results


def _dynamic_axes(op: Op, args: Args) -> set[tuple[str, int]]:
    return {
        (name, axis)
        for _, name, tensor in op.named_tensors(args)
        for axis, size in enumerate(tensor.shape)
        if not has_static_value(size)
    }
