"""Which rewrites pay on which device. `python -m benchmarks.cpu compile` measures the CPU's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pypto_ops.compile.nodes import hint_of, value_of
from pypto_ops.compile.patterns import Rewrite

_HALVES = (torch.bfloat16, torch.float16)
_FEW_ROWS = 16
# Below these numbers of elements, a call from Python costs more than the kernel saves.
_SMALLEST_WEIGHT = 2**16
_SMALLEST_FILL = 2**14


def _count(sizes: torch.Size) -> int:
    """Elements in the call being traced. Each op is right at every size, so this needs no guard."""
    return math.prod(map(hint_of, sizes))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if _count(weight.shape) < _SMALLEST_WEIGHT:
        return "the weight is too small to gain"
    if _count(x.shape[:-1]) > _FEW_ROWS and x.dtype not in _HALVES:
        return "ATen is as fast for many rows"
    return None


def _attention(query: Tensor, *rest: object) -> str | None:
    return "ATen is as fast for many queries" if hint_of(query.shape[2]) > _FEW_ROWS else None


def _masked_fill(self: Tensor, *rest: object) -> str | None:
    return "the tensor is too small to gain" if _count(self.shape) < _SMALLEST_FILL else None


# Each takes the op's arguments. A rule that is not here is off on the CPU.
_CPU_RULES: dict[str, Callable[..., str | None]] = {
    "sinkhorn": lambda *args: None,
    "linear": _linear,
    "attention": _attention,
    "masked_fill": _masked_fill,
}


def why_slower(rule: str, proposal: Rewrite) -> str | None:
    """Why the formula is better left as it is, or None if the op is expected to be faster."""
    result = value_of(proposal.results[0])
    if result.device.type == "cpu":
        if rule not in _CPU_RULES:
            return "Inductor fuses it at least as well on the CPU"
        return _CPU_RULES[rule](*map(value_of, proposal.call.args))
    if result.device.type != "npu":
        return f"there is no kernel for {result.device.type}"
    if result.dtype not in (torch.float32, *_HALVES):
        return f"there is no NPU kernel for {result.dtype}"
    return "it is already one launch on the NPU" if len(proposal.nodes) == 1 else None
