"""Proves that a module is Qwen4's gated residual, for the `gated_residual` and `blocks` rules.

Its forward has a `raise`, which the reader cannot follow, so it is recognised by its digest.
"""

from typing import NamedTuple

from torch import nn

from pypto_ops.formulas import spellings
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader.proofs import child, computes, own_attribute
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.transformers import upstream

NORM = "hc_norm"
# The model's final gated residual lacks the third.
PRODUCTS = "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"
STYLE = "one_plus"


class Gates(NamedTuple):
    """What was proven about a gated residual. Its linear layers are checked at run time."""

    facts: list[Fact]
    products: tuple[str, ...]
    # The names of the norm's attributes that hold these settings.
    eps: str
    group_size: str


def is_gated_residual(module: object) -> bool:
    return isinstance(module, nn.Module) and module._modules.keys() >= {NORM, *PRODUCTS[:2]}


def of_gated_residual(owner: Term) -> Gates:
    """Raises Unreadable, with the reason, unless `gated_residual` computes the module's forward."""
    module, cls = owner.value, declared_class(type(owner.value))
    name = "Qwen4TextGatedResidual.forward"
    facts = upstream.relied_on(name, cls.forward, owner, but=[NORM, *PRODUCTS])
    norm = computes(owner, NORM, spellings.grouped_one_plus, "x")
    if norm is None or own_attribute(norm, "w") != "weight":
        raise Unreadable(f"its {NORM} does not normalise each stream separately")
    settings = own_attribute(norm, "eps"), own_attribute(norm, "size")
    facts += norm.facts
    facts += guards.no_property(declared_class(type(module._modules[NORM])), "weight", *settings)
    facts += guards.no_property(cls, "hc_count", "hidden_size")
    facts += [*guards.plain_calls(nn.Linear), *leaves.stock_facts(nn.Linear)]
    products = PRODUCTS if module._modules.get(PRODUCTS[2]) is not None else PRODUCTS[:2]
    facts += (fact for each in products for fact in child(owner, each).needs)
    if products != PRODUCTS:
        facts.append(Fact(f"{owner.path}.{PRODUCTS[2]} is not None", (), f"it has a {PRODUCTS[2]}"))
    return Gates(facts, products, *settings)
