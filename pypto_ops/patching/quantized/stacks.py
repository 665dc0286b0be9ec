"""Gets the matrices of a module of experts, dense or quantised, as `moe_experts` takes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS, SHARDED
from pypto_ops.ops.decoding._blocks import Projection
from pypto_ops.patching.quantized import torchao
from pypto_ops.patching.quantized.kept_experts import LAYOUT, MATRICES, Layout
from pypto_ops.patching.quantized.stored import by_row

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import ExpertsModule


class Stacks(NamedTuple):
    """The two projections of all the experts. Each weight is `[experts, outputs, inputs]`."""

    gate_up: Projection
    down: Projection
    quantize_input: bool = False


def why_not_for(weight: Tensor) -> str | None:
    """Return why our kernels cannot take a layer's weight, if they cannot."""
    # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
    is_known = type(weight) in PLAIN_TENSORS or type(weight).__name__ in SHARDED
    return None if is_known and weight.dtype in FLOAT_DTYPES else "its weights are quantised"


def _kept(module: ExpertsModule, layout: Layout) -> Stacks | str:
    tensors = module.__dict__["_parameters"]
    if MATRICES[0] in tensors or MATRICES[1] in tensors:
        return "a dense matrix was assigned to its quantised experts"
    gate_up, down = (
        Projection(*[tensors.get(name) for name in names]) for names in layout.operands
    )
    return Stacks(gate_up, down, layout.quantize_input)


def _by_torchao(module: ExpertsModule) -> Stacks | str:
    found, rounds = [], []
    for name in MATRICES:
        weight, bias = getattr(module, name), module._parameters.get(f"{name}_bias")
        if (stored := torchao.operands(weight, bias)) is None or module.is_transposed:
            why = torchao.is_torchao(weight) and torchao.why_not_int8_tensor(weight)
            return why or "its matrices are transposed, or only one is quantised"
        levels, scale, zero_point, _, _, quantize_input, static = stored
        static = None if static is None else static.reshape(1).expand(len(levels))
        found.append(Projection(levels, by_row(scale, levels), zero_point, bias, static))
        rounds.append(quantize_input)
    if rounds[0] != rounds[1]:
        return "only one of its projections has int8 inputs"
    return Stacks(found[0], found[1], rounds[0])


def is_quantised(module: nn.Module) -> bool:
    """Tell whether this is a module of experts with quantised matrices."""
    weight = module._parameters.get(MATRICES[0])
    return LAYOUT in module.__dict__ or torchao.is_torchao(weight)


def stacks(module: ExpertsModule) -> Stacks | str:
    """Return the operands of a module of experts, or why the op cannot take them."""
    if (layout := module.__dict__.get(LAYOUT)) is not None:
        return _kept(module, layout)
    gate_up, down = module.gate_up_proj, module.down_proj
    if torchao.is_torchao(gate_up):
        return _by_torchao(module)
    if why := why_not_for(gate_up) or why_not_for(down):
        return why
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if not module.has_bias:
        return Stacks(Projection(gate_up), Projection(down))
    first, second = module.gate_up_proj_bias, module.down_proj_bias
    return Stacks(Projection(gate_up, bias=first), Projection(down, bias=second))
