"""Works out, for the report, which ops a module runs and why it skips the others.

It asks the same rules and checks that the patched code uses, so the two cannot disagree.
"""

from collections.abc import Mapping

from torch import nn

from pypto_ops.patching import leaf_calls, leaves, rules
from pypto_ops.patching.plan import Plan, plan_for
from pypto_ops.patching.rule import PLAN, Choice, Options, Rule
from pypto_ops.patching.training import lora
from pypto_ops.patching.transformers.packing import packing

NOT_PATCHED = "it is not patched; call patch"
# A module's ops, each with the reason to skip it or None.
Outcomes = dict[str, str | None]


def _obstacle(rule: Rule, module: nn.Module) -> str | None:
    device = next((p.device.type for p in module.parameters() if not p.is_meta), "cpu")
    if device not in ("cpu", "npu"):
        return f"it is on {device}, for which we have no kernels"
    return rule.obstacle(module)


def _has_alternative(rule: Rule, module: nn.Module) -> bool:
    places = plan_for(module, rules.choose(Options(rule.alternatives))).places
    return any(place.used.op in rule.alternatives for place in places)


def _of_parent(module: nn.Module, choice: Choice, is_everything: bool) -> Outcomes:
    installed: Plan | None = vars(module).get(PLAN)
    fresh = plan_for(module, choice)
    result: Outcomes = {}
    for rule in (rule for rule in choice.rules if rule.op and rule.op not in result):
        failure = fresh.failures.get(rule.op)
        found = installed.reasons(module, rule.op) if installed else []
        found = found or [why or NOT_PATCHED for why in fresh.reasons(module, rule.op)]
        if found:
            why = None if None in found else found[0]
        elif not rule.concerns(module) or (rule.alternatives and _has_alternative(rule, module)):
            continue
        elif why := rule.why_absent(module):
            why = str(failure or fresh.unreadable or why)
        elif not installed:
            why = NOT_PATCHED
        why = _obstacle(rule, module) or why
        if why is None or not is_everything or rule.is_worth_a_row(module, failure):
            result[rule.op] = why
    if result.pop(packing.PACKING, None) and any(PLAN in vars(m) for m in module.modules()):
        result["attention"] = "it is not patched to find packed documents; call patch"
    return result


def _why_uncalled(name: str, modules: Mapping[str, nn.Module]) -> str | bool:
    """Return why no patched code calls the layer of this name, or False if some does.

    True means that its parent never calls it at all.
    """
    steps, why = name.split("."), "it runs on our op only where a patched parent calls it"
    # The parent may reach the layer by a shorter path: that of its adapter or its container.
    stands_for = {len(steps)}
    nearest: str | bool = False
    for depth in reversed(range(len(steps) if name else 0)):
        parent = modules[".".join(steps[:depth])]
        is_holder = (
            leaves.is_marked(parent)
            or leaves.is_adapter(parent)
            or isinstance(parent, (nn.ModuleList, nn.ModuleDict))
        )
        if (is_holder or isinstance(parent, nn.Sequential)) and depth + 1 in stands_for:
            stands_for.add(depth)
        if is_holder:
            continue
        paths = {".".join(steps[depth:end]) for end in stands_for}
        if plan := vars(parent).get(PLAN):
            for place in (place for place in plan.places if place.used.op == leaves.CALLS):
                if paths & plan.notes[place.method][leaves.CALLS]:
                    broken = plan.why_not_reached(parent, place)
                    if broken is None:
                        kind = "Linear" if isinstance(modules[name], nn.Linear) else "RMSNorm"
                        found = plan.reasons(parent, kind)
                        return bool(found) and None not in found and str(found[0])
                    nearest = nearest or f"in its parent, {broken}"
        nearest = nearest or _why_parent_lacks_it(parent, paths)
    return nearest or why


def _why_parent_lacks_it(parent: nn.Module, paths: set[str]) -> str | bool:
    plan = plan_for(parent, rules.choose(Options(())))
    if plan.unreadable:
        return plan.unreadable
    if any(paths & notes.get(leaves.CALLS, set()) for notes in plan.notes.values()):
        return "its parent is not patched; call patch"
    is_handed = any(paths & notes.get(leaf_calls.HANDED, set()) for notes in plan.notes.values())
    return "its parent passes it to other code" if is_handed else True


def _of_leaf(name: str, modules: Mapping[str, nn.Module], choice: Choice) -> Outcomes:
    layer = modules[name]
    marked = vars(layer).get(leaves.MARK, ((),))[0]
    wanted = leaves.mark_for(layer, choice.options) or (marked,)
    concerned = [rule for rule in choice.rules if rule.op and rule.concerns(layer)]
    # A later rule is for a special kind of the layer, such as a quantised one.
    if not concerned or (rule := concerned[-1]).op not in wanted[0]:
        return {}
    why = _obstacle(rule, layer) or (None if rule.op in marked else NOT_PATCHED)
    if not why and not rule.needs_no_parent:
        uncalled = _why_uncalled(name, modules)
        if uncalled is True:
            return {}
        why = uncalled or leaves.why_not_redirected(layer)
    return {rule.op: why}


def _of_adapter(name: str, modules: Mapping[str, nn.Module], choice: Choice) -> Outcomes:
    """Report on a LoRA layer. If `lora_linear` cannot take it, its base layer still runs on our op,
    so the skip is reported only if the user named `lora_linear`."""
    adapter, base = modules[name], f"{name}.base_layer"
    if leaves.LORA not in choice.options.ops or not name:
        return {}
    is_marked = leaves.LORA in vars(modules[base]).get(leaves.MARK, ((),))[0]
    why = lora.why_not(adapter) or (_why_uncalled(base, modules) if is_marked else NOT_PATCHED)
    if why and (why is True or set(rules.OPS) <= set(choice.options.ops)):
        return {}
    return {leaves.LORA: why or None}


def outcomes(name: str, modules: Mapping[str, nn.Module], choice: Choice) -> Outcomes:
    """Return the chosen ops that concern the module of this name."""
    if lora.is_lora(modules[name]):
        return _of_adapter(name, modules, choice)
    if leaves.kind_of(modules[name]) or leaves.MARK in vars(modules[name]):
        return _of_leaf(name, modules, choice)
    return _of_parent(modules[name], choice, set(rules.OPS) <= set(choice.options.ops))
