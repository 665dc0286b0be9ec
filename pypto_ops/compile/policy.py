"""Which rewrites pay on which device. `python -m benchmarks.cpu compile` measures the CPU's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from pypto_ops.compile.nodes import hint_of, name_of, value_of
from pypto_ops.compile.patterns import Rewrite

_HALVES = (torch.bfloat16, torch.float16)
_FEW_ROWS = 64
_FEW_QUERIES = 16
_LARGEST_MATRIX = 8
# Below these numbers of elements, a call from Python costs more than the kernel saves.
SMALLEST_FILL = 2**14
_SMALLEST_WEIGHT = 2**16
_SMALLEST_ROWWISE = 2**18

_TOO_SMALL = "it is too small to gain"
_FUSES = "Inductor fuses it at least as well on the CPU"


def _count(sizes: torch.Size) -> int:
    """Elements in the call being traced. Each op is right at every size, so this needs no guard."""
    return math.prod(map(hint_of, sizes))


def _operands(proposal: Rewrite) -> list[Any]:
    return list(map(value_of, proposal.call.args))


def _sinkhorn(proposal: Rewrite) -> str | None:
    x, rounds, _ = _operands(proposal)
    size = hint_of(x.shape[-1])
    # The kernel first transposes the matrices into lanes, which few rounds do not repay.
    return _FUSES if size > _LARGEST_MATRIX or 2 * rounds <= size else None


def _linear(proposal: Rewrite) -> str | None:
    x, weight, _ = _operands(proposal)
    if _count(weight.shape) < _SMALLEST_WEIGHT:
        return _TOO_SMALL
    if _count(x.shape[:-1]) > _FEW_ROWS and x.dtype not in _HALVES:
        return "ATen is as fast for many rows"
    return None


def _attention(proposal: Rewrite) -> str | None:
    result = value_of(proposal.results[0])
    if result.requires_grad:
        return "the op's backward repeats its forward"
    if hint_of(result.shape[2]) > _FEW_QUERIES:
        return "ATen is as fast for many queries"
    return None


def _masked_fill(proposal: Rewrite) -> str | None:
    self, mask, _ = _operands(proposal)
    if _count(self.shape) < SMALLEST_FILL:
        return _TOO_SMALL
    return _FUSES if _count(mask.shape[-1:]) == 1 else None


def _is_view(node: Node) -> bool:
    pair = [value_of(each) for each in (node, *node.all_input_nodes[:1])]
    tensors = [value for value in pair if isinstance(value, torch.Tensor)]
    return len(tensors) == 2 and torch._C._is_alias_of(*tensors)  # type: ignore[attr-defined]


def _ends_fusion(node: Node, neighbours: Callable[[Node], Any]) -> bool:
    """Whether no loop of Inductor's reaches into the node, nor through it if it is a view."""
    if _is_view(node):
        return all(_ends_fusion(each, neighbours) for each in neighbours(node))
    products = ("linear", "scaled_dot_product_attention")
    return node.op in ("placeholder", "output") or name_of(node) in products


def _rowwise(proposal: Rewrite) -> str | None:
    """Our kernels beat Inductor's loops for these formulas, but not by a pass over memory."""
    (node,) = proposal.results
    result = value_of(node)
    large = [
        arg
        for arg in proposal.call.args
        if isinstance(value_of(arg), torch.Tensor)
        and _count(value_of(arg).shape) == _count(result.shape)
    ]
    stands_alone = all(
        _ends_fusion(arg, lambda view: view.all_input_nodes[:1]) for arg in large
    ) and all(_ends_fusion(user, lambda view: view.users) for user in node.users)
    if result.requires_grad or not stands_alone:
        return _FUSES
    return _TOO_SMALL if _count(result.shape) < _SMALLEST_ROWWISE else None


# A rule that is not here is off on the CPU.
_CPU_RULES: dict[str, Callable[[Rewrite], str | None]] = {
    "sinkhorn": _sinkhorn,
    "linear": _linear,
    "attention": _attention,
    "masked_fill": _masked_fill,
    **dict.fromkeys(("rms_norm", "rope", "swiglu"), _rowwise),
}


def why_slower(rule: str, proposal: Rewrite) -> str | None:
    """Why the formula is better left as it is, or None if the op is expected to be faster."""
    result = value_of(proposal.results[0])
    if result.device.type == "cpu":
        return _CPU_RULES[rule](proposal) if rule in _CPU_RULES else _FUSES
    if result.device.type != "npu":
        return f"there is no kernel for {result.device.type}"
    if result.dtype not in (torch.float32, *_HALVES):
        return f"there is no NPU kernel for {result.dtype}"
    return "it is already one launch on the NPU" if len(proposal.nodes) == 1 else None
