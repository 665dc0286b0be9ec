"""The whole contract as a list of checks, and the one call that runs them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from pypto_ops.core.op import OPS, Op
from pypto_ops.npu.launch import is_simulated
from pypto_ops.sim._engines import device_queue
from pypto_ops.testing.gradients import check_derivatives, check_gradients
from pypto_ops.testing.maker import workload
from pypto_ops.testing.tracing import check_tracing
from pypto_ops.testing.values import KERNEL_DTYPES, check_call, check_errors, check_values


def library_ops() -> list[Op]:
    """This library's public ops. Backward ops are checked through them."""
    return [op for op in OPS.values() if op.overload.namespace == "pypto" and op.samples]


def checks(op: Op, device: torch.device | str) -> Iterator[tuple[str, Callable[[], None]]]:
    on_cpu = str(device) == "cpu"
    for dtype in op.dtypes:
        label = str(dtype).removeprefix("torch.")
        yield f"values-{label}", partial(check_values, op, device, dtype)
        if dtype in KERNEL_DTYPES and op.differentiable:
            yield f"gradients-{label}", partial(check_gradients, op, device, dtype)
    yield "errors", partial(check_errors, op, device)
    if on_cpu and torch.float64 in op.dtypes and op.differentiable:
        yield "derivatives", partial(check_derivatives, op)
    yield "tracing", partial(check_tracing, op, device)


def check_op(op: Op, device: torch.device | str = "cpu") -> None:
    """Runs the op contract on the samples of an op from `define_op`, and raises if it is broken."""
    if not isinstance(op, Op):
        raise TypeError(f"op must be what define_op returned, got {type(op).__name__}")
    with device_queue.strict():
        for _, check in checks(op, device):
            check()
    if op.workload and (torch.device(device).type == "cpu" or not is_simulated()):
        check_call(op, workload(op)[0], device)
