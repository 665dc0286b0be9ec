"""Which ops a module runs under a plan, and why it does not run the others."""

import inspect
from operator import attrgetter
from typing import Any

import torch

from pypto_ops.patching import guards, loss, loss_proof, source
from pypto_ops.patching.documents import PACKING
from pypto_ops.patching.formulas import OPS, TAKEOVERS
from pypto_ops.patching.patterns import Options
from pypto_ops.patching.plan import Plan, plan_for
from pypto_ops.patching.rewrite import Copy

# By how a class's name ends, the ops that a user expects; and the other ops that would do as well.
_EXPECTED = {
    "RMSNorm": "rms_norm", "RMSNormGated": "gated_rms_norm", "DecoderLayer": "add_rms_norm",
    "MLP": "swiglu", "Experts": "swiglu", "Attention": "attention rope", "Linear": "linear",
    "GatedDeltaNet": "gated_delta_rule causal_conv1d",
}  # fmt: skip
_AS_GOOD = {"swiglu": "geglu", "add_rms_norm": "mhc_post", "rms_norm": "gated_rms_norm"}


def _why_unreached(module: Any, name: str) -> str | None:
    """Return why calls of a method do not get to its class, if they do not."""
    own, stock = vars(module).get(name), getattr(type(module), name)
    # accelerate and compressed-tensors keep the method that they wrap where `patch` can change it.
    held = [own, *map(vars(module).get, ("_old_forward", "_original_forward_func"))]
    # Other wrappers keep it in their closure, so it is ours only if they came later.
    enclosed = (cell.cell_contents for cell in getattr(own, "__closure__", None) or ())
    is_later = any(f.__func__ in source.STOCK for f in filter(inspect.ismethod, enclosed))
    # accelerate's mixed precision wraps the bare function, and names it in `__wrapped__`.
    inner = own and inspect.unwrap(getattr(own, "__func__", own), stop=source.STOCK.__contains__)
    is_later = is_later or inner in source.STOCK
    if own and not is_later and stock not in (getattr(f, "__func__", f) for f in held):
        return f"its {name} was replaced on this instance"
    is_kernelized = "_kernel_funcs" in vars(module) and guards.is_kernelized(module)
    return "the kernels package replaced part of it" if is_kernelized else None


def _obstacle(module: Any, op: str) -> str | None:
    """Return what keeps `op` from this instance, whatever its code is."""
    device = next((p.device.type for p in module.parameters() if not p.is_meta), "cpu")
    attention = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if device not in ("cpu", "npu"):
        return f"it is on {device}, for which we have no kernels"
    if op == "attention" and attention not in ("sdpa", None):
        return f"the model uses {attention!r} attention, not 'sdpa'"
    if op == "causal_conv1d" and getattr(module, "activation", None) not in ("silu", "swish", None):
        return f"its activation is {module.activation!r}"
    for weight in module.parameters(recurse=False) if op == "linear" else ():
        if "quantization_scheme" in vars(module) or weight.dtype not in guards.FLOAT_DTYPES:
            return "its weight is quantised"
        # FSDP2 keeps a DTensor between calls, and a plain tensor during them.
        if type(weight) not in guards.PLAIN_TENSORS and type(weight).__name__ != "DTensor":
            return f"its weight is quantised or special ({type(weight).__name__})"
        if weight.layout != torch.strided:
            return "its weight is sparse"
    return None


def _why_unfused(module: Any, plan: Plan) -> str | None:
    try:
        name = loss_proof.head_name(module, plan.stock)
    except source.UNREADABLE as error:
        return str(error)
    why = _obstacle(getattr(module, name), "linear")
    return why and why.replace("its weight", f"its {name}'s weight")


def _unmet(module: Any, copy: Copy) -> str | None:
    if copy.holds(module):
        return None
    path = next(path for test, path in copy.tests.items() if not copy.compile(test)(module))
    known = copy.bypassed.get(f"self.{path}")
    why = guards.why_call(attrgetter(path)(module), known) if known else "was replaced"
    return f"its {path} {why}"


def finds_documents(module: Any, plan: Plan) -> bool:
    """Tell whether `module` is the part of a model that looks for a packed batch's boundaries."""
    is_edited = any(PACKING in copy.ops for copy in plan.copies.get("forward", ()))
    return is_edited and hasattr(module, "base_model")


def outcomes(module: Any, plan: Plan) -> dict[str, str | None]:
    """Return each chosen op that concerns `module`, with the reason to skip it or None."""
    result: dict[str, str | None] = {}
    for name, method in plan.methods.items():
        is_current = method.__wrapped__ is getattr(plan.stock, name)
        why = _why_unreached(module, name) if is_current else f"its class's {name} was replaced"
        for copy in plan.copies[name]:
            for op in copy.ops - {op for op, reason in result.items() if not reason}:
                result[op] = _obstacle(module, op) or why or _unmet(module, copy)
    names = [base.__name__ for base in plan.stock.__mro__]
    expected = next((v for k, v in _EXPECTED.items() if any(n.endswith(k) for n in names)), "")
    expected += " qk_norm_rope" * ("rope" in expected and "q_norm" in module._modules)
    expected += " mhc_post" * ("attn_hc" in module._modules)
    for op in set(expected.split()).intersection(plan.options.ops) - result.keys():
        if not plan_for(module, Options((_AS_GOOD.get(op, ""),))).methods:
            acts = [name for name in module._modules if "act" in name and op == "swiglu"]
            unknown = acts and f"its {acts[0]} is a {type(module._modules[acts[0]]).__name__}"
            unknown = plan.unreadable or unknown or f"{names[0]} has no formula that {op} computes"
            result[op] = _obstacle(module, op) or unknown
    for takeover in (t for t in TAKEOVERS if t.op in plan.options.ops and t.concerns(module)):
        result.pop("linear", None)
        why = None if takeover.attach else _why_unreached(module, takeover.method)
        result[takeover.op] = takeover.obstacle(module) or why
    if loss.OP in plan.options.ops and loss_proof.has_loss(plan.stock, plan.stock.forward):
        absent = plan.unreadable or "it is not patched; call patch"
        result[loss.OP] = _why_unfused(module, plan) or result.get(loss.OP, absent)
    return {op: result[op] for op in (*OPS, loss.OP) if op in result}
