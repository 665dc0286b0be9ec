"""The entry points `patch`, `unpatch` and `report`: they check the arguments, install or remove
each module's plan, and collect the report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import nn

from pypto_ops import policy
from pypto_ops.formulas import custom
from pypto_ops.patching import leaves, reasons, rules, state
from pypto_ops.patching import plan as plans
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.plan import Plan, plan_for
from pypto_ops.patching.report import Entry, Report
from pypto_ops.patching.rule import Options
from pypto_ops.patching.rules import OPS
from pypto_ops.patching.training import lora
from pypto_ops.patching.training.trainers import models_of
from pypto_ops.patching.transformers.loss import loss

if TYPE_CHECKING:
    from transformers import Trainer


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return all modules except the parts of PEFT adapters, so that it does not matter whether PEFT
    or `patch` came first."""
    adapters = filter(leaves.is_adapter, model.modules())
    parts = {
        m for a in adapters for name, m in a.named_modules() if not name.startswith("base_layer")
    }
    return {name: module for name, module in model.named_modules() if module not in parts}


def _names(choice: object) -> list[str]:
    if op := custom.op_of(choice):
        is_ours = op.overload.namespace == "pypto" and op.name in (*OPS, loss.OP)
        return _names(op.name) if is_ours else [custom.checked_name(op, "ops")]
    if choice == loss.OP:
        raise ValueError(f"ops cannot name {choice!r}, which drops the logits; use fused_loss=True")
    if not isinstance(choice, str) or choice not in (*OPS, "all"):
        raise ValueError(
            f"ops has the unknown name {choice!r}; choose from {', '.join(OPS)}, or give an op "
            "from define_op"
        )
    return OPS if choice == "all" else [choice]


def _options(ops: object) -> Options:
    if ops is None:
        return Options(tuple(OPS))
    if isinstance(ops, str) or custom.op_of(ops):
        ops = [ops]
    if not isinstance(ops, Iterable):
        raise TypeError(f"ops must be a name, a list of names or 'all', not {type(ops).__name__}")
    ops = list(ops)
    chosen = [each for each in ops if not (isinstance(each, str) and each == "default")]
    names = tuple(dict.fromkeys(name for each in chosen for name in _names(each)))
    if len(chosen) == len(ops):
        return Options(names, True)
    if not set(names).isdisjoint(OPS):
        raise ValueError("ops can add only your own ops from define_op to 'default'")
    return Options((*OPS, *names))


def options_for(ops: object, fused_loss: bool) -> Options:
    """Return what these arguments of `patch` ask for, or raise if they are bad."""
    options = _options(ops)
    return options._replace(ops=(*options.ops, loss.OP)) if fused_loss else options


def _apply(model: nn.Module, options: Options) -> None:
    layers, choice = _layers(model).values(), rules.choose(options)
    for layer in layers:
        if mark := leaves.mark_for(layer, options):
            state.install(layer, mark)
    made = {module: plan_for(module, choice) for module in layers}
    # All instances of a class get its subclass, for tools that choose layers by their class.
    subclassed = {plan.stock for plan in made.values() if state.has_work(plan)}
    for module in reversed(list(model.modules())):
        if declared_class(type(module)) in subclassed:
            state.install(module, made.get(module) or plan_for(module, rules.choose(Options(()))))


def _entries(model: nn.Module, options: Options) -> list[Entry]:
    choice, everything = rules.choose(options), dict(model.named_modules(remove_duplicate=False))
    entries = []
    adapters = {name: module for name, module in model.named_modules() if lora.is_lora(module)}
    for name, module in (_layers(model) | adapters).items():
        is_on_npu = any(weight.device.type == "npu" for weight in module.parameters())
        for op, why in reasons.outcomes(name, everything, choice).items():
            is_named = options.any_device or "::" in op
            if is_named or not is_on_npu or policy.is_ever_on_npu(op):
                entries.append(Entry(name, op.rpartition("::")[2], why))
    for op in (op for op in options.ops if op == loss.OP or custom.op_of(op)):
        if all(entry.op != op.rpartition("::")[2] for entry in entries):
            missing = "it holds no transformers model that takes labels"
            missing = missing if op == loss.OP else "none of its code computes the op's reference"
            entries.append(Entry("", op.rpartition("::")[2], missing))
    return entries


def _report(models: dict[str, nn.Module], options: Options | None = None) -> Report:
    entries = [
        entry._replace(module=f"{prefix}.{entry.module}".strip("."))
        for prefix, model in models.items()
        for entry in _entries(model, options or options_of(model) or Options(tuple(OPS)))
    ]
    patched, skipped = (tuple(e for e in entries if bool(e.reason) is x) for x in (False, True))
    return Report(patched, skipped)


def patch(
    model: nn.Module | Trainer,
    ops: object = None,
    strict: bool = False,
    fused_loss: bool = False,
) -> Report:
    """Make this instance of a model run on the library's ops, and report what changed.

    Given a transformers or TRL trainer, it patches the trainer's model and its reference model.

    `ops` is a name, an op from `define_op`, "all", or a list of these, and replaces any earlier
    choice. The default is every op on the CPU, and on an NPU each at the sizes where it is modelled
    to win; `["default", op]` adds your own op to that. With `strict`, a layer that would be skipped
    raises RuntimeError, and the model stays as it was. With `fused_loss`, a model in training mode
    that is given labels computes its loss without logits, and returns None for them.
    """
    options = options_for(ops, fused_loss)
    models = models_of(model)
    earlier = {each: state.snapshot(each) for each in models.values()}
    try:
        plans.forget()
        for each in earlier:
            unpatch(each)
            _apply(each, options)
        result = _report(models, options)
        if strict and result.skipped:
            skipped = Report((), result.skipped)
            raise RuntimeError(f"strict=True, but some layers cannot be patched:\n{skipped}")
    except BaseException:
        for each, held in earlier.items():
            state.put_back(each, held)
        raise
    return result


def unpatch(model: nn.Module | Trainer) -> None:
    """Undo `patch` or `tune`. Whatever other libraries have added, before or after, stays."""
    for each in models_of(model).values():
        state.put_back(each, {})


def options_of(model: nn.Module) -> Options | None:
    """Return the union of the options that `model` was patched with, or None if unpatched."""
    held = state.snapshot(model).values()
    used = [each.options if isinstance(each, Plan) else Options(*each) for each in held]
    chosen = dict.fromkeys(op for options in used for op in options.ops)
    is_named = any(options.any_device for options in used)
    return Options(tuple(chosen), is_named) if used else None


def report(model: nn.Module | Trainer) -> Report:
    """Tell what runs on the library's ops now, and why the rest does not. It changes nothing."""
    models = models_of(model)
    plans.forget()
    return _report(models)
