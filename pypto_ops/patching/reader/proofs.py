"""Proves that a whole child module or function computes a given formula.

Rules use this when their op replaces several modules at once, such as a decoder layer's norms.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pypto_ops.formulas import terms
from pypto_ops.formulas.formula import pattern_of
from pypto_ops.formulas.terms import Match, Term
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader.graph import GIVEN, Reader, label_of
from pypto_ops.patching.reader.source import Unreadable

_pattern_of = functools.cache(pattern_of)


class Proof(NamedTuple):
    """The values of the maths' operands, and the facts under which the code is that maths."""

    operands: dict[str, Term]
    facts: list[Fact]
    covered: tuple[Term, ...]
    # The path of the child that was read, if one was.
    path: str | None = None


def is_maths(value: Term, maths: Callable[..., object], given: Mapping[str, Term]) -> Proof | None:
    """Match `value` against `maths`, with the `given` values for some of its operands."""
    root, operands, _ = _pattern_of(maths)
    start = Match({operands[name]: term for name, term in given.items() if name in operands})
    for match in terms.matches(root, value, start):
        if not match.computed:
            facts = [fact for part in (*match.covered, *match.met.values()) for fact in part.needs]
            found = {name: match.met[each] for name, each in operands.items() if each in match.met}
            return Proof(found, facts, match.covered)
    return None


def call_computes(callee: Term, maths: Callable[..., object], *names: str) -> Proof | None:
    """Match a call of `callee` against `maths`. The operands in `names` are its arguments."""
    given = {name: Term(GIVEN) for name in names}
    value = Reader(None, {}).call(callee, list(given.values()), {})
    proof = is_maths(value, maths, given)
    return proof and proof._replace(path=callee.path)


def child(owner: Term, name: str) -> Term:
    return Reader(None, {}).attribute(owner, name)


def computes(owner: Term, name: str, maths: Callable[..., object], *names: str) -> Proof | None:
    """As `call_computes`, for the child of `owner` that has this name."""
    return call_computes(child(owner, name), maths, *names)


def own_attribute(proof: Proof, operand: str) -> str:
    """Return the name of the child's attribute that holds this operand, or raise Unreadable."""
    holder, _, name = str(proof.operands[operand].path).rpartition(".")
    if holder != proof.path:
        raise Unreadable(
            f"the {operand} of its {label_of(str(proof.path))} is not an attribute of that module"
        )
    return name
