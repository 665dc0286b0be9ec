"""The hardware rules that can be checked on a kernel's generated source, without running it."""

import re

from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.limits import TASK_OPERATIONS, WORKSPACE_LIMIT
from pypto_ops.sim._errors import Refused

TASK_START = 'extern "C" void task_'
_OPERATION = re.compile(r"^T[A-Za-z]\w*[<(:]", re.MULTILINE)
# Matches an fp32 view. The groups are its buffer's start and end, and its offset in elements.
_VIEW = re.compile(r"float \*\)UB_S(\d+)_E(\d+)_T \+ (\d+)")


def largest_task(source: str) -> int:
    return max(len(_OPERATION.findall(task)) for task in source.split(TASK_START))


def is_ours(call: KernelCall) -> bool:
    """Whether the kernel is this library's. Only those are held to our limits on size."""
    return bool(call.kernel._original_func.__module__.startswith("pypto_ops.kernels."))


def workspace_limit(call: KernelCall) -> int:
    return WORKSPACE_LIMIT if is_ours(call) else 2**63


def check_source(call: KernelCall, source: str) -> None:
    if fault := _fault_in(source, is_ours(call)):
        raise Refused(f"kernel '{call.kernel.__name__}': {fault}")


def _fault_in(source: str, limited: bool) -> str | None:
    for task in source.split(TASK_START):
        if "Hardware::UB" in task and "Hardware::L0" in task:
            return "mixed task: one task has both vector and cube work, but no core can do both"
    if any(int(start) + 4 * int(at) >= int(end) for start, end, at in _VIEW.findall(source)):
        return "out-of-bounds access on chip: a view starts outside its buffer"
    if limited and (operations := largest_task(source)) > TASK_OPERATIONS:
        return f"task too large: it has {operations} operations, and the limit is {TASK_OPERATIONS}"
    return None
