"""The PrivateUse1 kernel of every op."""

import importlib
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch

from pypto_ops._extras import require
from pypto_ops.core.backends import allocate, conform, prepare
from pypto_ops.core.define import library_for
from pypto_ops.core.op import Function, Op, for_each_op, tensors_in
from pypto_ops.core.overlap import may_overlap_itself
from pypto_ops.npu.launch import call_wrapper
from pypto_ops.npu.records import Unsupported, counting_launches, is_recording, note


def run_on_npu(op: Op, *args: Any) -> Any:
    with torch._C._DisableAutocast(), counting_launches() if is_recording() else nullcontext():
        args, expected = prepare(op, args)
        device = next(tensors[0] for tensors in map(tensors_in, args) if tensors).device
        if device.type != "npu":  # PrivateUse1 is another vendor's here.
            return conform(op, op.reference(*args), expected, args)
        written = tensors_in(expected) + op.written(args)
        if not any(tensor.numel() for tensor in written):
            if any(args[i] is not None for i in op.read_on_host):
                op.reference(*args)  # For its checks of their values.
            note(op.called_as, None)
            return allocate(expected, device)
        try:
            if op.npu is None:
                raise Unsupported("the op is composed of other ops on the NPU")
            if op.mutated and any(map(may_overlap_itself, written)):
                raise Unsupported("elements of the mutated tensor may share memory")
            results = call_wrapper(op.npu, args)
        except Unsupported as reason:
            note(op.called_as, str(reason))
            results = op.reference(*args)
        else:
            note(op.called_as, None)
        return conform(op, results, expected, args)


def host_wrapper(module: str, name: str) -> Function:
    """The function `name` of a module in `kernels/`, imported at its first call."""
    return partial(_call_host_wrapper, module, name)


def _call_host_wrapper(module: str, name: str, *args: Any) -> Any:
    return load_host_wrapper(module, name)(*args)


@cache
def load_host_wrapper(module: str, name: str) -> Function:
    require("pypto")
    return getattr(importlib.import_module(f"pypto_ops.kernels.{module}"), name)


def _register(op: Op) -> None:
    if not op.is_composite:
        library_for(op.overload.namespace).impl(op.inner, partial(run_on_npu, op), "PrivateUse1")


for_each_op(_register)
