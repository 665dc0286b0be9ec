"""Puts `moe_experts` in the place of what transformers' `ExpertsInterface` would call.

The interface chooses by a config that many models may share, so its choice is left as it is. What
it fixes is the maths: a few flags tell the products' form, and `_apply_gate` the activation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import FLOAT_DTYPES, PLAIN_TENSORS, SHARDED, is_size, takes
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.moe_experts import LARGEST_NPU_INNER, gated
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.graph import patched
from pypto_ops.patching.reader.proofs import child
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import Options, Replacement, Rule

# The interface's own forms. Any other was asked for, and may compute something else.
_STOCK_FORMS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_OTHER_MATHS = {
    ("has_gate", False): "its experts have no gate",
    ("has_bias", True): "its experts have biases",
    ("is_concatenated", False): "its gate and up rows are interleaved",
    ("has_post_expert_norm", True): "it has a norm after each expert",
    ("_is_expert_parallel", True): "its experts are spread over ranks",
}


def _limit(module: Any) -> Any:
    return module.__dict__.get("limit", module.__dict__.get("swiglu_limit"))


def _try_gate(module: Any) -> tuple[bool, str]:
    """Return whether to clamp, and which activation, to agree with `_apply_gate` at any scale."""
    scales = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([scales, -scales])] * 2)
    # The trial must not run the hooks of the activation.
    likeness = object.__new__(declared_class(type(module)))
    vars(likeness).update(vars(module), _modules={})
    vars(likeness).pop("_apply_gate", None)
    for name, part in module._modules.items():
        vars(likeness)[name] = declared_class(type(part)).forward.__get__(part)
    theirs, (gate, up) = likeness._apply_gate(pairs.clone()), pairs.chunk(2, -1)
    limit = _limit(module)
    for option in [(None, "silu"), (None, "gelu_tanh"), *[(limit, "silu")] * is_size(limit)]:
        # Either formula may lose a few ulps of the product before its activation.
        if ((gated(gate, up, *option) - theirs).abs() <= 8 * 2**-23 * (gate * up).abs()).all():
            return option[0] is not None, option[1]
    raise Unreadable("its activation is not one that moe_experts computes")


def _why_other_maths(module: Any) -> str | None:
    for (flag, value), reason in _OTHER_MATHS.items():
        if module.__dict__.get(flag) is value:
            return reason
    return None


def _why_not_form(module: Any, forms: dict[str | None, Check]) -> str | None:
    if (form := module.config._experts_implementation) not in forms:
        return f"the model uses the {form!r} form of its experts"
    return forms[form].why(None)


def _why_not_limit(module: Any) -> str | None:
    return None if is_size(_limit(module)) else "its limit is not a size"


def suits_npu(module: Any, gate_up: Tensor) -> bool:
    """Otherwise the op would copy the matrices or fall back, at every call."""
    fits = gate_up.numel() <= MAX_ELEMENTS and gate_up.shape[1] <= 2 * LARGEST_NPU_INNER
    return fits and not module.is_transposed


def why_not_for(weight: Tensor) -> str | None:
    """Return why our kernels cannot take a layer's weight, if they cannot."""
    # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
    is_known = type(weight) in PLAIN_TENSORS or type(weight).__name__ in SHARDED
    return None if is_known and weight.dtype in FLOAT_DTYPES else "its weights are quantised"


def _form_facts(forward: Any) -> tuple[list[Fact], dict[str | None, Check]]:
    """Return the facts about the interface, and for each form a check of what it would call."""
    layers = source.layers(forward)
    cell = source.cells(layers[0]).get("experts_interface")
    if cell is None or not source.is_library(layers[0]):
        raise Unreadable("its forward is not that of ExpertsInterface")
    table, forms = cell.cell_contents, {}
    for form in _STOCK_FORMS:
        if form in (None, "eager"):
            is_listed = Fact("{1} in {0}", (table, form), f"the {form!r} form was replaced")
            forms[form] = Check([is_listed, *guards.proven(followed, layers[-1]).facts])
        elif form in table:
            facts = guards.proven(followed, table[form]).facts
            forms[form] = Check([*guards.entry(table, form), *facts])
    lookup = guards.method(type(table), "get_interface")
    return [guards.outer_name(layers[0], "experts_interface"), *lookup], forms


def proof(module: nn.Module) -> tuple[Check, bool, str]:
    """Return the check under which the module is `moe_experts`, whether it clamps, and its
    activation. Raises Unreadable if it is not."""
    facts, forms = _form_facts(declared_class(type(module)).forward)
    if why := _why_other_maths(module):
        raise Unreadable(why)
    gate = child(patched(module), "_apply_gate")
    if "_apply_gate" in vars(module):
        raise Unreadable("its _apply_gate was replaced on this instance")
    facts += [*gate.needs, *followed(gate.value)]
    clamps, activation = _try_gate(module)
    facts += [guards.asks(_why_other_maths), guards.asks(_why_not_form, forms)]
    return Check([*facts, *[guards.asks(_why_not_limit)] * clamps]), clamps, activation


def _run(
    module: Any, is_named: bool, x: Tensor, experts: Tensor, weights: Tensor, *options: Any
) -> Any:
    gate_up, down = module.gate_up_proj, module.down_proj
    # Our DTensor rule would gather sharded matrices.
    if not (takes(x, weights, gate_up, down) and type(down) in PLAIN_TENSORS):
        return NotImplemented
    if not (x.is_cpu or suits_npu(module, gate_up)):
        return NotImplemented
    products = experts.numel() * down.shape[1] * down.shape[2]
    if not policy.uses(Experts.op, x, is_named, products):
        return NotImplemented
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if x.dtype == down.dtype and not torch._C._is_any_autocast_enabled():
        return torch.ops.pypto.moe_experts(x, experts.long(), weights, gate_up, down, *options)
    # Like transformers' default form, it keeps the matrices' dtype: autocast would cast them all.
    with torch.autocast(x.device.type, enabled=False):
        inputs = x.to(down.dtype), experts.long(), weights, gate_up, down
        return torch.ops.pypto.moe_experts(*inputs, *options).to(x.dtype)


class Experts(Rule):
    op = "moe_experts"

    def concerns(self, module: nn.Module) -> bool:
        return {"has_gate", "is_transposed", "config"} <= vars(module).keys()

    def obstacle(self, module: Any) -> str | None:
        if why := _why_other_maths(module):
            return why
        if why := why_not_for(module.gate_up_proj) or why_not_for(module.down_proj):
            return why
        if module.gate_up_proj.device.type == "npu" and not suits_npu(module, module.gate_up_proj):
            return "its matrices are transposed, or too large for the NPU's kernel"
        return None

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        check, clamps, activation = proof(module)

        def forward(self: Any, hidden_states: Tensor, top_k_index: Any, top_k_weights: Any) -> Any:
            if check.fails(self):
                return NotImplemented
            gate = _limit(self) if clamps else None, activation
            return _run(self, options.any_device, hidden_states, top_k_index, top_k_weights, *gate)

        return Replacement(forward, check)
