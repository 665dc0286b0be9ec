"""`patch`, `unpatch` and `report`."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from pypto_ops.patching import blocks as blocks
from pypto_ops.patching import experts as experts
from pypto_ops.patching import loss, reasons, state
from pypto_ops.patching import quantized as quantized
from pypto_ops.patching import routers as routers
from pypto_ops.patching import sampling as sampling
from pypto_ops.patching.formulas import OPS, OPT_IN_OFF_CPU
from pypto_ops.patching.guards import PLAN
from pypto_ops.patching.patterns import Options
from pypto_ops.patching.plan import PLANS, Plan, plan_for
from pypto_ops.patching.report import Entry, Report


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return all modules but a PEFT adapter's own, which are the same whichever came first."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    adapters = (module for module in model.modules() if "base_layer" in module._modules)
    parts = {
        m for a in adapters for name, m in a.named_modules() if not name.startswith("base_layer")
    }
    return {name: module for name, module in model.named_modules() if module not in parts}


def _options(ops: str | Iterable[str] | None) -> Options:
    if ops is None or ops == "all":
        return Options(tuple(OPS), any_device=ops is not None)
    if not isinstance(ops, Iterable):
        raise TypeError(f"ops must be a name, a list of names or 'all', not {type(ops).__name__}")
    names = (ops,) if isinstance(ops, str) else tuple(ops)
    for name in names:
        if name == loss.OP:
            raise ValueError(
                f"ops cannot name {name!r}, which drops the logits; use fused_loss=True"
            )
        if not isinstance(name, str) or name not in OPS:
            raise ValueError(f"ops has the unknown name {name!r}; choose from {', '.join(OPS)}")
    return Options(names, any_device=True)


def plan_model(model: nn.Module, ops: Any, is_done: bool = False) -> tuple[Report, dict[Any, Plan]]:
    """Return the report for `ops`, and the plans. If `is_done`, only those in place count."""
    options = ops if isinstance(ops, Options) else _options(ops)
    PLANS.clear()  # Another library may have replaced some code.
    entries, plans = [], {}
    has_patches = is_done and any(PLAN in vars(module) for module in model.modules())
    for name, module in _layers(model).items():
        plan, used = plan_for(module, options), vars(module).get(PLAN)
        outcomes = reasons.outcomes(module, plan)
        # Another library's layer keeps its class, since that library may look for exactly that.
        if not all(outcomes.values()) or not re.search("quantised|this instance", str(outcomes)):
            plans[module] = plan
        if is_done:
            outcomes = {op: why or "it is not patched; call patch" for op, why in outcomes.items()}
            outcomes |= reasons.outcomes(module, used) if used else {}
            # As in a pickle of an earlier release, or a model of which only layers were patched.
            if has_patches and not used and reasons.finds_documents(module, plan):
                outcomes["attention"] = "it is not patched to find packed documents; call patch"
        # A layer that cannot use the blocks still runs on our ops, so only who names them is told.
        if outcomes.get(blocks.OP) and set(OPS) <= set(options.ops):
            del outcomes[blocks.OP]
        is_on_npu = any(weight.device.type == "npu" for weight in module.parameters())
        unasked = OPT_IN_OFF_CPU if is_on_npu and not options.any_device else ()
        entries += [Entry(name, op, why) for op, why in outcomes.items() if op not in unasked]
    if loss.OP in options.ops and all(entry.op != loss.OP for entry in entries):
        entries.append(Entry("", loss.OP, "it holds no transformers model that takes labels"))
    patched, skipped = (tuple(e for e in entries if bool(e.reason) is x) for x in (False, True))
    return Report(patched, skipped), plans


def patch(
    model: nn.Module,
    ops: str | Iterable[str] | None = None,
    strict: bool = False,
    fused_loss: bool = False,
) -> Report:
    """Make this instance of a model run on the library's ops, and report what changed.

    `ops` is one name, several, or "all", and replaces any earlier choice. The default is every op
    on the CPU, and on an NPU those that should save launches. With `strict`, a layer that would be
    skipped raises RuntimeError, and the model stays as it was. With `fused_loss`, a model in
    training mode that is given labels computes its loss without logits, and returns None for them.
    """
    options = _options(ops)
    if fused_loss:
        options = options._replace(ops=(*options.ops, loss.OP))
    result, plans = plan_model(model, options)
    if strict and result.skipped:
        skipped = Report((), result.skipped)
        raise RuntimeError(f"strict=True, but some layers cannot be patched:\n{skipped}")
    unpatch(model)
    for module, plan in plans.items():
        state.install(module, plan)
    return result


def unpatch(model: nn.Module) -> None:
    """Undo `patch` or `tune`. What other libraries added, before or after, stays."""
    for module in (*_layers(model).values(), *model.modules()):
        state.remove(module)


def report(model: nn.Module) -> Report:
    """Tell what runs on the library's ops now, and why the rest does not. It changes nothing."""
    used = {vars(m)[PLAN].options for m in _layers(model).values() if PLAN in vars(m)}
    chosen = {op for options in used for op in options.ops} if used else OPS
    ops = tuple(op for op in (*OPS, loss.OP) if op in chosen)
    return plan_model(model, Options(ops, any(each.any_device for each in used)), is_done=True)[0]
