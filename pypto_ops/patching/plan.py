"""Turns a class and a choice of ops into rewritten methods. No instance is involved."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from pypto_ops.patching import families, source
from pypto_ops.patching.rewrite import rewrite
from pypto_ops.patching.rules import RULES, Layer, Rule

# The batched forms of an MoE's experts reach their activation through `_apply_gate`.
METHODS = ("forward", "_apply_gate")


class Method(NamedTuple):
    """A method of a class, and what runs in its place."""

    stock: Callable[..., Any]
    patched: Callable[..., Any]


class Plan(NamedTuple):
    """What patching does to one class."""

    cls: type[nn.Module]
    methods: dict[str, Method]
    rules: dict[str, Rule]
    # The ops that the class should take but cannot, each with the reason.
    refused: dict[str, str]


def make_plan(cls: type[nn.Module], ops: Collection[str], any_device: bool) -> Plan:
    """Plan those of `ops` that the family's table lists for `cls`."""
    stock = {name: getattr(cls, name) for name in METHODS if hasattr(cls, name)}
    declared = families.declared_class(cls)
    prefix, listed = families.role_of(declared) or ("", ())
    rules, refused = {}, {}
    for op in (op for op in listed if op in ops):
        try:
            rule = RULES[op](Layer(declared, prefix, any_device))
            if not any([rewrite(method, rule.edits)[1] for method in stock.values()]):
                raise source.UnknownFormula(f"{declared.__name__}.forward has an unknown formula")
            rules[op] = rule
        except source.UnknownFormula as error:
            refused[op] = str(error)
    edits = tuple(edit for rule in rules.values() for edit in rule.edits)
    methods = {
        name: Method(method, rewrite(method, edits)[0] if edits else method)
        for name, method in stock.items()
    }
    return Plan(cls, methods, rules, refused)
