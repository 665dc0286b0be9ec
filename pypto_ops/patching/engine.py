"""`patch` and `unpatch`: chooses the ops of each module, and installs or removes them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import MethodType

from torch import nn

from pypto_ops.patching import families
from pypto_ops.patching.guards import PATCH_ATTRIBUTE
from pypto_ops.patching.obstacles import obstacle
from pypto_ops.patching.plan import Plan, make_plan
from pypto_ops.patching.report import Entry, Report
from pypto_ops.patching.rules import OPT_IN_OFF_CPU, RULES
from pypto_ops.patching.state import Patch


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _selection(ops: str | Iterable[str] | None) -> tuple[str, ...]:
    if ops is None or ops == "all":
        return tuple(RULES)
    if not isinstance(ops, Iterable):
        raise TypeError(f"ops must be a name, a list of names or 'all', not {type(ops).__name__}")
    names = (ops,) if isinstance(ops, str) else tuple(ops)
    for name in names:
        if not isinstance(name, str) or name not in RULES:
            raise ValueError(f"ops has the unknown name {name!r}; choose from {', '.join(RULES)}")
    return names


def _adapter_parts(model: nn.Module) -> set[nn.Module]:
    """Return every module of a PEFT adapter layer: itself, its base layer and its own matrices."""
    adapters = (module for module in model.modules() if "base_layer" in module._modules)
    return {part for adapter in adapters for part in adapter.modules()}


def _is_off_cpu(module: nn.Module) -> bool:
    return any(weight.device.type not in ("cpu", "meta") for weight in module.parameters())


def _decide(
    module: nn.Module, ops: tuple[str, ...], any_device: bool, plan_for: Callable[[type], Plan]
) -> Iterator[tuple[str, str | None]]:
    """Yield each of `ops` that concerns `module`, with the reason to skip it or None."""
    cls = families.declared_class(type(module))
    role = families.role_of(cls)
    for op in role.ops if role else families.ops_by_resemblance(cls):
        if op not in ops or (op in OPT_IN_OFF_CPU and not any_device and _is_off_cpu(module)):
            continue
        if role is None:
            yield op, f"{cls.__name__} is not a class whose formula is known"
        else:
            plan = plan_for(type(module))
            yield op, plan.refused.get(op) or obstacle(module, op, plan.rules[op])


def survey(model: nn.Module, ops: str | Iterable[str] | None) -> Report:
    """Return what `patch(model, ops)` would do, and change nothing."""
    _check_model(model)
    chosen, any_device = _selection(ops), ops is not None
    plan_for = functools.cache(lambda cls: make_plan(cls, chosen, any_device))
    adapter_parts = _adapter_parts(model)
    patched: list[Entry] = []
    skipped: list[Entry] = []
    for name, module in model.named_modules():
        for op, reason in _decide(module, chosen, any_device, plan_for):
            if op == "linear" and module in adapter_parts:
                if "base_layer" not in module._modules:
                    continue
                reason = "it has a LoRA or other PEFT adapter"
            (skipped if reason else patched).append(Entry(name, op, reason))
    return Report(tuple(patched), tuple(skipped))


def install(module: nn.Module, ops: tuple[str, ...], any_device: bool) -> None:
    """Make an unpatched `module` use `ops`."""
    state = Patch(module, ops, any_device)
    vars(module)[PATCH_ATTRIBUTE] = state
    for name, method in state.plan.methods.items():
        if method.patched is not method.stock:
            vars(module)[name] = getattr(state, name)


def _remove(module: nn.Module) -> None:
    state = vars(module).pop(PATCH_ATTRIBUTE, None)
    if state is None:
        return
    # A wrapper that was added later may hold the patch where it cannot be reached.
    state.select(())
    for name, value in list(vars(module).items()):
        if isinstance(value, MethodType) and value.__self__ is state:
            if name == value.__name__:
                del vars(module)[name]
            else:
                vars(module)[name] = MethodType(getattr(type(module), value.__name__), module)


def patch(model: nn.Module, ops: str | Iterable[str] | None = None, strict: bool = False) -> Report:
    """Make this instance of a model run on the library's ops, and report what changed.

    `ops` is one name, several, or "all", and replaces any earlier choice. The default is every op
    on the CPU, and all but `linear` and `attention` elsewhere. With `strict`, a layer that would be
    skipped raises RuntimeError, and the model stays as it was.
    """
    report = survey(model, ops)
    if strict and report.skipped:
        raise RuntimeError(
            f"strict=True, but some layers cannot be patched:\n{Report((), report.skipped)}"
        )
    ops_of: dict[str, list[str]] = {}
    for entry in report.patched:
        ops_of.setdefault(entry.module, []).append(entry.op)
    for name, module in model.named_modules():
        _remove(module)
        if name in ops_of:
            install(module, tuple(ops_of[name]), any_device=ops is not None)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch` or `tune`. What other libraries added, before or after, stays."""
    _check_model(model)
    for module in model.modules():
        _remove(module)
