"""Puts `moe_experts` in the place of what transformers' `ExpertsInterface` would call.

The interface chooses by a config that many models may share, so its choice is left as it is. What
it fixes is the maths: a few flags tell the products' form, and `_apply_gate` the activation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.ops.moe_experts import LARGEST_NPU_INNER, gated
from pypto_ops.patching import guards, source
from pypto_ops.patching.formulas import TAKEOVERS, Takeover, is_size
from pypto_ops.patching.guards import takes
from pypto_ops.patching.plan import declared_class

# The interface's own forms. Any other was asked for, and may compute something else.
_STOCK_FORMS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_OTHER_MATHS = {
    ("has_gate", False): "its experts have no gate",
    ("has_bias", True): "its experts have biases",
    ("is_concatenated", False): "its gate and up rows are interleaved",
    ("has_post_expert_norm", True): "it has a norm after each expert",
    ("_is_expert_parallel", True): "its experts are spread over ranks",
}

# For each `_gating` that has been tried: the op's last arguments, and the activation's forward.
_TRIED: dict[Any, tuple[tuple[Any, ...], Any]] = {}


def _gating(module: Any, cls: Any) -> tuple[Any, ...]:
    """Return all that the result of a stock `_apply_gate` depends on. The limit comes first."""
    own, act = module.__dict__, module._modules.get("act_fn")
    kind = own.get("act_fn") if act is None else guards.stock_class(act)
    limit = own.get("limit", own.get("swiglu_limit"))
    return limit, cls._apply_gate, kind, getattr(act, "approximate", None)


def _is_stock(function: Any) -> bool:
    """`wraps` copies a function's module, but not its globals."""
    name = getattr(function, "__globals__", {}).get("__name__", "")
    return name.startswith(("torch.", "transformers."))


def _try_gate(module: Any, gating: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return the op's limit and activation, if some agree with `_apply_gate` at every scale."""
    limit, apply_gate, *_ = gating
    scales = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([scales, -scales])] * 2)
    theirs, (gate, up) = apply_gate(module, pairs.clone()), pairs.chunk(2, -1)
    options = [(None, "silu"), (None, "gelu_tanh"), *[(limit, "silu")] * is_size(limit)]
    for option in options:
        ours = gated(gate, up, *option)
        # Either formula may lose a few ulps of the product before its activation.
        if ((ours - theirs).abs() <= 8 * 2**-23 * (gate * up).abs()).all():
            return option
    return None


def _why_not_now(module: Any) -> str | None:
    """Return the obstacles that may come after patching, but for the activation's."""
    own, form = module.__dict__, module.config._experts_implementation
    if form not in _STOCK_FORMS:
        return f"the model uses the {form!r} form of its experts"
    if "_apply_gate" in own:
        return "its _apply_gate was replaced on this instance"
    for (flag, value), reason in _OTHER_MATHS.items():
        if own.get(flag) is value:
            return reason
    return None


def _suits_npu(module: Any, gate_up: Tensor) -> bool:
    """Otherwise the op would copy the matrices or fall back, at every call."""
    fits = gate_up.numel() <= MAX_ELEMENTS and gate_up.shape[1] <= 2 * LARGEST_NPU_INNER
    return fits and not module.is_transposed


def why_not_for(weight: Tensor) -> str | None:
    """Return why our kernels cannot take a layer's weight, if they cannot."""
    if weight.device.type not in ("cpu", "npu", "meta"):
        return f"it is on {weight.device.type}, for which we have no kernels"
    # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
    is_known = type(weight) in guards.PLAIN_TENSORS or type(weight).__name__ in guards.SHARDED
    return None if is_known and weight.dtype in guards.FLOAT_DTYPES else "its weights are quantised"


def _obstacle(module: Any) -> str | None:
    cls = declared_class(type(module))
    forward = cls.forward
    table = source.cells(forward).get("experts_interface") if _is_stock(forward) else None
    if table is None or type(table.cell_contents).__name__ != "ExpertsInterface":
        return "its forward is not that of ExpertsInterface"
    if why := _why_not_now(module):
        return why
    if why := why_not_for(module.gate_up_proj) or why_not_for(module.down_proj):
        return why
    device = module.gate_up_proj.device.type
    if device == "npu" and not _suits_npu(module, module.gate_up_proj):
        return "its matrices are transposed, or too large for the NPU's kernel"
    gating, act = _gating(module, cls), module._modules.get("act_fn")
    kind = gating[2]
    known = None if act is None else (kind, kind.forward)
    if known and (why := guards.why_call(act, known)):
        return f"its act_fn {why}"
    functions = cls._apply_gate, known[1] if known else kind or cls._apply_gate
    options = all(map(_is_stock, functions)) and _try_gate(module, gating)
    if not options:
        return "its activation is not one that moe_experts computes"
    _TRIED[gating] = options, known
    return None


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, experts, weights = hidden_states, top_k_index, top_k_weights
    tried = _TRIED.get(_gating(self, self.__dict__[guards.PLAN].stock))
    if tried is None or _why_not_now(self):
        return NotImplemented
    options, known = tried
    if known and guards.why_call(self.act_fn, known):
        return NotImplemented
    gate_up, down = self.gate_up_proj, self.down_proj
    # Our DTensor rule would gather sharded matrices.
    if not (takes(x, weights, gate_up, down) and type(down) in guards.PLAIN_TENSORS):
        return NotImplemented
    if not (x.is_cpu or _suits_npu(self, gate_up)):
        return NotImplemented
    if self.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if x.dtype == down.dtype and not torch._C._is_any_autocast_enabled():
        return torch.ops.pypto.moe_experts(x, experts.long(), weights, gate_up, down, *options)
    # Like transformers' default form, it keeps the matrices' dtype: autocast would cast them all.
    with torch.autocast(x.device.type, enabled=False):
        inputs = x.to(down.dtype), experts.long(), weights, gate_up, down
        return torch.ops.pypto.moe_experts(*inputs, *options).to(x.dtype)


def _has_interface(module: nn.Module) -> bool:
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys()


TAKEOVERS.append(Takeover("moe_experts", _has_interface, _obstacle, _forward))
