"""Decides which rewrites are faster on which device.

Each rule here returns the reason not to apply a proposal, or None to apply it. The CPU's limits
come from `python -m benchmarks.cpu compile`, which times both sides of each. They assume Inductor's
defaults: `linear` and the blocks hide a weight from `freezing` and `max-autotune`.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from pypto_ops import policy
from pypto_ops.compile.nodes import hint_of, operation_of, value_of
from pypto_ops.compile.proposals import Proposal, fake_of
from pypto_ops.core.native import native

_BLOCKS = ("qkv_block", "output_block", "mlp_block")
_MOST_BLOCK_ROWS = 16
_MOST_BF16_ROWS = 64
_LARGEST_MATRIX = 8
# Below these numbers of elements, a call from Python costs more than the kernel saves.
SMALLEST_FILL = 2**14
_SMALLEST_WEIGHT = 2**16
_SMALLEST_ROWWISE = 2**18

_TOO_SMALL = "the tensors are too small for the op to be faster"
_FUSES = "Inductor fuses it at least as well on the CPU"
_NO_BACKWARD = "the op has no backward kernel"


def _count(sizes: torch.Size) -> int:
    """The number of elements in the traced call. It affects only speed, so it adds no guard."""
    return math.prod(map(hint_of, sizes))


def _arguments(proposal: Proposal) -> list[Any]:
    return list(map(fake_of, proposal.call.args))


def _trains(proposal: Proposal) -> bool:
    return any(value_of(node).requires_grad for node in proposal.results)


def _always(proposal: Proposal) -> None:
    return None


def _loss(proposal: Proposal) -> str | None:
    vocabulary, hidden = map(hint_of, _arguments(proposal)[1].shape)
    return "the logits take less memory than the input" if vocabulary < hidden else None


def _sinkhorn(proposal: Proposal) -> str | None:
    x, rounds, _ = _arguments(proposal)
    size = hint_of(x.shape[-1])
    # The kernel first transposes the matrices for SIMD, which only pays off over enough rounds.
    return _FUSES if size > _LARGEST_MATRIX or 2 * rounds <= size else None


def _linear(proposal: Proposal) -> str | None:
    x, weight, _ = _arguments(proposal)
    if _count(weight.shape) < _SMALLEST_WEIGHT:
        return _TOO_SMALL
    many_rows = _count(x.shape[:-1]) > _MOST_BF16_ROWS
    if many_rows and x.dtype == torch.bfloat16 and "bf16_dots" in native.extensions():
        return "ATen is as fast for many rows with this processor's bf16 instructions"
    return None


def _block_anywhere(proposal: Proposal) -> str | None:
    if _trains(proposal):
        return _NO_BACKWARD
    has_many_rows = _count(_arguments(proposal)[0].shape[:-1]) > _MOST_BLOCK_ROWS
    return "the separate ops are as fast for this many rows" if has_many_rows else None


def _block(proposal: Proposal) -> str | None:
    weight = _arguments(proposal)[2]
    is_small = _count(weight.shape) < _SMALLEST_WEIGHT
    return _block_anywhere(proposal) or (_TOO_SMALL if is_small else None)


def _masked_fill(proposal: Proposal) -> str | None:
    self, mask, _ = _arguments(proposal)
    if _count(self.shape) < SMALLEST_FILL:
        return _TOO_SMALL
    return _FUSES if _count(mask.shape[-1:]) == 1 else None


def _aliases_its_input(node: Node) -> bool:
    pair = [value_of(each) for each in (node, *node.all_input_nodes[:1])]
    tensors = [value for value in pair if isinstance(value, torch.Tensor)]
    return len(tensors) == 2 and torch._C._is_alias_of(*tensors)  # type: ignore[attr-defined]


def _ends_fusion(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> bool:
    """Whether Inductor materialises the tensor at this node anyway. It looks through views."""
    if _aliases_its_input(node):
        return all(_ends_fusion(each, neighbours) for each in neighbours(node))
    products = ("linear", "scaled_dot_product_attention")
    return node.op in ("placeholder", "output") or operation_of(node) in products


def _rowwise(proposal: Proposal, *, with_gradients: bool = True) -> str | None:
    """Our kernel beats Inductor's loop, but by less than the cost of an extra pass over memory.

    So it is faster only where Inductor could not have fused the formula with a neighbouring op.
    """
    counts = {_count(value_of(node).shape) for node in proposal.results}
    large = [
        node
        for node in proposal.call.operands()
        if isinstance(value_of(node), torch.Tensor) and _count(value_of(node).shape) in counts
    ]
    readers = [user for node in proposal.results for user in node.users]
    stands_alone = all(
        _ends_fusion(node, lambda view: view.all_input_nodes[:1]) for node in large
    ) and all(_ends_fusion(node, lambda view: view.users) for node in readers)
    if not stands_alone or (_trains(proposal) and not with_gradients):
        return _FUSES
    return _TOO_SMALL if max(counts) < _SMALLEST_ROWWISE else None


def _geglu(proposal: Proposal) -> str | None:
    """Inductor's tanh is slow enough to outweigh any fusion."""
    if _arguments(proposal)[2] == "tanh":
        return None
    return _rowwise(proposal)


def _without_gradients(proposal: Proposal) -> str | None:
    return _NO_BACKWARD if _trains(proposal) else None


# An op that is not here is off on the CPU.
_ON_THE_CPU: dict[str, Callable[[Proposal], str | None]] = {
    **dict.fromkeys(("attention", "causal_conv1d", "mhc_pre", "mhc_post"), _always),
    **dict.fromkeys(_BLOCKS, _block),
    **dict.fromkeys(("rms_norm", "rope"), partial(_rowwise, with_gradients=False)),
    **dict.fromkeys(("gated_rms_norm", "qk_norm_rope", "swiglu"), _rowwise),
    "geglu": _geglu,
    "causal_conv1d_update": _without_gradients,
    "linear_cross_entropy": _loss,
    "sinkhorn": _sinkhorn,
    "linear": _linear,
    "masked_fill": _masked_fill,
}


def _is_short(op: str, proposal: Proposal) -> bool:
    if op == "sinkhorn":
        return bool(_arguments(proposal)[1] < policy.FEWEST_SINKHORN_ROUNDS)
    return op == "rms_norm" and (_arguments(proposal)[1] is None or len(proposal.steps) == 1)


def _on_the_npu(op: str, proposal: Proposal) -> str | None:
    """Applies `pypto_ops.policy`, which `patch` uses too."""
    arguments, trains = _arguments(proposal), _trains(proposal)
    first, size = arguments[0], arguments[0].numel()
    if op in _BLOCKS:
        if why := _block_anywhere(proposal):
            return why
        size *= arguments[2].shape[0]
    elif op == "attention":
        size = arguments[1].numel()
    elif _is_short(op, proposal):
        op = policy.SHORT
    return policy.why_off_on_npu(op, size, first.dtype, trains)


def why_slower(op: str, proposal: Proposal) -> str | None:
    """Why the formula should not be rewritten, or None if the op is expected to be faster."""
    operand = _arguments(proposal)[0]
    if operand.device.type == "cpu":
        return _ON_THE_CPU[op](proposal) if op in _ON_THE_CPU else _FUSES
    if operand.device.type != "npu":
        return f"there is no kernel for {operand.device.type}"
    if operand.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"there is no NPU kernel for {operand.dtype}"
    return _on_the_npu(op, proposal)
