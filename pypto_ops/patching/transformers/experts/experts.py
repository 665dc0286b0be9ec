"""Replaces the forward of transformers' experts modules with `moe_experts`.

`ExpertsInterface` picks an implementation from a config that models may share, so we leave that
setting alone. The interface fixes the maths: a few flags give the form of the GEMMs, and
`_apply_gate` gives the activation, which a trial identifies.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import PLAIN_TENSORS, is_size, takes
from pypto_ops.ops.experts._experts import ALPHA, Mixture, gated
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.quantized.stacks import Stacks, stacks
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.graph import patched
from pypto_ops.patching.reader.proofs import child
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import Options, Replacement, Rule

if TYPE_CHECKING:
    from types import NotImplementedType

    from pypto_ops.patching.interfaces import ExpertsModule

# The interface's built-in implementations. Any other is the user's, and may compute anything.
_STOCK_FORMS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_OTHER_MATHS = {
    ("has_gate", False): "its experts have no gate",
    ("has_post_expert_norm", True): "it has a norm after each expert",
}


# The names that models use for the activation's settings, with the values for the trial. Layers
# share the trial's result, so it must not depend on one layer's values.
_LIMITS = {"limit": 2.5, "swiglu_limit": 3.5}
_ALPHAS = {"alpha": 1.25, "swiglu_alpha": 1.5}


class Gate(NamedTuple):
    """What a module's `_apply_gate` computes. `limit` and `alpha` name attributes of the module."""

    activation: str = "silu"
    limit: str = ""
    alpha: str = ""
    interleaved: bool = False


def _likeness(module: ExpertsModule) -> ExpertsModule:
    """Return a copy of the module that does not run the hooks of its activation."""
    likeness = object.__new__(declared_class(type(module)))
    vars(likeness).update(vars(module), _modules={})
    vars(likeness).pop("_apply_gate", None)
    for name, part in module._modules.items():
        vars(likeness)[name] = declared_class(type(part)).forward.__get__(part)
    return likeness


def _set_for_trial(likeness: nn.Module, values: dict[str, float]) -> list[str]:
    """Set the trial's values on the copy, and return the names of the settings that it has."""
    names = [name for name in values if is_size(vars(likeness).get(name))]
    vars(likeness).update({name: values[name] for name in names})
    return names


def _try_gate(module: ExpertsModule) -> Gate:
    """Return the `Gate` that agrees with `_apply_gate` on inputs of all magnitudes."""
    scales = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([scales, -scales])] * 2)
    likeness, (gate, up) = _likeness(module), pairs.view(-1, 2, 2).unbind(2)
    limits, alphas = (_set_for_trial(likeness, each) for each in (_LIMITS, _ALPHAS))
    forms = [Gate(), Gate("gelu_tanh"), *(Gate("silu", limit) for limit in limits)]
    forms += (Gate("swiglu_oai", limit, alpha) for limit in limits for alpha in alphas)
    for interleaved in False, True:
        theirs = likeness._apply_gate(torch.stack((gate, up), 1 + interleaved).flatten(1))
        for form in forms:
            settings = _LIMITS.get(form.limit), form.activation, _ALPHAS.get(form.alpha, ALPHA)
            # Either formula may lose a few ulps of the product before its activation.
            bound = 8 * 2**-23 * gate.abs() * (up.abs() + bool(form.alpha))
            if ((gated(gate, up, *settings) - theirs).abs() <= bound).all():
                return form._replace(interleaved=interleaved)
    raise Unreadable("its activation is not one that moe_experts computes")


def _why_other_maths(module: nn.Module) -> str | None:
    for (flag, value), reason in _OTHER_MATHS.items():
        if module.__dict__.get(flag) is value:
            return reason
    return None


def _why_not_form(module: ExpertsModule, forms: dict[str | None, Check]) -> str | None:
    if (form := module.config._experts_implementation) not in forms:
        return f"the model uses the {form!r} form of its experts"
    return forms[form].why(None)


def _why_not_positive(module: nn.Module, name: str) -> str | None:
    value = module.__dict__.get(name)
    return None if is_size(value) and value > 0 else f"its {name} is not a positive number"


def _form_facts(forward: object) -> tuple[list[Fact], dict[str | None, Check]]:
    """Return the facts about the interface, and a check for each of its implementations."""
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


def proof(module: ExpertsModule) -> tuple[Check, Gate]:
    """Return the check that the module computes `moe_experts`, and its gate, or raise."""
    facts, forms = _form_facts(declared_class(type(module)).forward)
    if why := _why_other_maths(module):
        raise Unreadable(why)
    gate = child(patched(module), "_apply_gate")
    if "_apply_gate" in vars(module):
        raise Unreadable("its _apply_gate was replaced on this instance")
    facts += [*gate.needs, *followed(gate.value)]
    form = _try_gate(module)
    facts += [guards.asks(_why_other_maths), guards.asks(_why_not_form, forms)]
    facts += (guards.asks(_why_not_positive, name) for name in (form.limit, form.alpha) if name)
    return Check(facts), form


def _dtype_for(found: Stacks, x: Tensor) -> torch.dtype | None:
    """Return the dtype in which the op takes these matrices and their biases, if it does."""
    matrices = [found.gate_up.weight, found.down.weight]
    biases = [each for each in (found.gate_up.bias, found.down.bias) if each is not None]
    # Our DTensor rule would gather sharded matrices.
    if not all([type(t) in PLAIN_TENSORS and t.device == x.device for t in matrices + biases]):
        return None
    floats = (matrices if found.down.scale is None else []) + biases
    dtype = floats[0].dtype if floats else x.dtype
    return dtype if all([t.dtype == dtype for t in floats]) and takes(*floats) else None


def run(
    module: ExpertsModule, gate: Gate, is_named: bool, x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor | NotImplementedType:
    """Return the module's result, or NotImplemented if the op declines this call."""
    if isinstance(found := stacks(module), str):
        return NotImplemented
    down, own = found.down.weight, module.__dict__
    if not takes(x, weights) or (dtype := _dtype_for(found, x)) is None:
        return NotImplemented
    products = experts.numel() * down.shape[1] * down.shape[2]
    # Quantised experts always use the op, or they would be dequantised on every call.
    if found.down.scale is None and not policy.uses(Experts.op, x, is_named, products):
        return NotImplemented
    mixture = Mixture.of(
        found.gate_up,
        found.down,
        limit=own.get(gate.limit),
        activation=gate.activation,
        quantize_input=found.quantize_input,
        interleaved=gate.interleaved,
        alpha=own.get(gate.alpha, ALPHA),
        # Releases without this flag always skip the index that marks another rank's expert.
        expert_parallel=own.get("_is_expert_parallel", True),
    )
    rest = experts.long(), weights, *mixture
    if x.dtype == dtype and not torch._C._is_any_autocast_enabled():
        return torch.ops.pypto.moe_experts(x, *rest)
    # As transformers' default does, keep the matrices' dtype. Autocast would cast them all.
    with torch.autocast(x.device.type, enabled=False):
        return torch.ops.pypto.moe_experts(x.to(dtype), *rest).to(x.dtype)


class Experts(Rule["ExpertsModule"]):
    op = "moe_experts"

    def concerns(self, module: nn.Module) -> bool:
        return {"has_gate", "is_transposed", "config"} <= vars(module).keys()

    def obstacle(self, module: ExpertsModule) -> str | None:
        found = _why_other_maths(module) or stacks(module)
        return found if isinstance(found, str) else None

    def replace(self, module: ExpertsModule, options: Options) -> Replacement:
        check, gate = proof(module)

        def forward(
            self: ExpertsModule, hidden_states: Any = None, top_k_index: Any = None,
            top_k_weights: Any = None, **named: object,
        ) -> object:  # fmt: skip
            if named or check.fails(self):
                return NotImplemented
            return run(self, gate, options.any_device, hidden_states, top_k_index, top_k_weights)

        return Replacement(forward, check)
