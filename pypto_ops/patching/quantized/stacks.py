"""The matrices of transformers' experts, as `moe_experts` takes them."""

from typing import Any, NamedTuple

from torch import Tensor

from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS, SHARDED


class Stack(NamedTuple):
    """One projection of all the experts. `weight` is `[experts, outputs, inputs]`."""

    weight: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    bias: Tensor | None = None
    input_scale: Tensor | None = None


class Stacks(NamedTuple):
    gate_up: Stack
    down: Stack
    quantize_input: bool = False


def why_not_for(weight: Tensor) -> str | None:
    """Return why our kernels cannot take a layer's weight, if they cannot."""
    # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
    is_known = type(weight) in PLAIN_TENSORS or type(weight).__name__ in SHARDED
    return None if is_known and weight.dtype in FLOAT_DTYPES else "its weights are quantised"


def stacks(module: Any) -> Stacks | str:
    """Return the operands of a module of experts, or why the op cannot take them."""
    gate_up, down = module.gate_up_proj, module.down_proj
    if why := why_not_for(gate_up) or why_not_for(down):
        return why
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if not module.has_bias:
        return Stacks(Stack(gate_up), Stack(down))
    first, second = module.gate_up_proj_bias, module.down_proj_bias
    return Stacks(Stack(gate_up, bias=first), Stack(down, bias=second))
