"""Knows the code that joins a decoder layer's parts by its structure.

That code is read for one decoding step, with each call of a part, of the cache and of the attention
function as one operation. So names, decorators, the order of lines and the keywords that only pass
through may change from one release of transformers to the next.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from pypto_ops.formulas import spellings, terms
from pypto_ops.formulas.formula import either
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import EFFECT, GIVEN, Reader, label_of
from pypto_ops.patching.reader.proofs import is_maths
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.transformers import attention
from pypto_ops.patching.transformers.upstream import UnknownCode

MIXERS = "self_attn", "linear_attn"
CACHE_NAMES = "cache", "past_key_values", "cache_params"
# Keywords that reach a layer, and that make no difference to one token or to a step with a mask.
IDLE_KEYWORDS = {"position_ids", "use_cache", "output_hidden_states", "output_router_logits"}
IDLE_KEYWORDS |= {"is_causal", "tokenizer"}  # `generate` hands on the one for its stop strings.


def _role(name: str) -> str:
    return "cache" if name in CACHE_NAMES else name


class _Joints(Reader):
    """Reads a module's forward. The children in `parts` are not entered."""

    def __init__(self, owner: Term, parts: Collection[str]) -> None:
        cls = declared_class(type(owner.value))
        *wrappers, function = source.layers(cls.forward)
        if not all(
            source.home(each).startswith(("transformers.", "kernels.")) for each in wrappers
        ):
            raise Unreadable(f"the forward of {cls.__name__} has an unknown decorator")
        # The arguments by their roles. A decoding step has hidden states, tables and a cache.
        self.given: dict[str, Term] = {}
        variables = {}
        for index, each in enumerate(inspect.signature(function).parameters.values()):
            role = "**" if each.kind is each.VAR_KEYWORD else _role(each.name)
            role = ("self", "x")[index] if index < 2 else role
            term = Term(GIVEN if role in ("x", "position_embeddings", "cache") else "unknown")
            variables[each.name] = self.given[role] = owner if role == "self" else term
        super().__init__(function, variables)
        self.owner, self.parts, self.calls = owner, parts, list[Term]()
        self.facts = guards.method(cls, "forward")

    def _call(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        if (term := self._joint(callee, args, keywords)) is None:
            return super()._call(callee, args, keywords)
        self.calls.append(term)
        return term

    def _joint(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term | None:
        if isinstance(callee.value, nn.Module) and callee.path:
            name = label_of(callee.path.removeprefix(str(self.owner.path)))
            if name in MIXERS:
                return self._mixer(name, args, keywords)
            return (
                terms.operation(name, [self.owner, *args], keywords) if name in self.parts else None
            )
        if callee.op == "attribute" and callee.args[0] is self.given.get("cache"):
            # A dynamic cache does not look at what else it is given.
            return Term(callee.value, [callee.args[0], *args])
        if callee.op == "attribute" and attention.is_table(callee.args[0].value):
            return Term(callee.value, [callee.args[0], *args[:1]])
        if callee.op == "get_interface":
            return self._attend(callee, args, keywords)
        if "rotary" in getattr(source.plain(callee.value), "__name__", "") and not keywords:
            return Term("rotate", [callee, *args])
        return None

    def _mixer(self, name: str, args: list[Term], keywords: dict[str, Term]) -> Term:
        """The layer must hand its own arguments on, each in its role."""
        rest = {_role(key): value for key, value in keywords.items()}
        args = [*args, *filter(None, [rest.pop("hidden_states", None)])]
        needed = {"cache", "attention_mask", *["position_embeddings"] * (name == "self_attn")}
        is_handed_on = all(self.given.get(role) is value for role, value in rest.items())
        is_known = needed <= rest.keys() <= {*needed, *IDLE_KEYWORDS, "**"}
        return Term(name, [self.owner, *args]) if is_handed_on and is_known else Term(EFFECT)

    def _attend(self, lookup: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        table = lookup.args[0].value
        function = source.layers(table["sdpa"])[-1]
        heeded = {*function.__code__.co_varnames, *function.__code__.co_consts}
        rest = dict(keywords)
        settings = [rest.pop(name, terms.known(None)) for name in ("scaling", "dropout")]
        if rest.keys() & heeded or rest.get("**") not in (None, self.given.get("**")):
            return Term(EFFECT)
        self.facts += [*guards.entry(table, "sdpa"), *guards.method(type(table), "get_interface")]
        self.facts += attention.plain_sdpa(table["sdpa"]).facts
        return Term("attend", [lookup, *args, *settings])

    def prove(self, *forms: Callable[..., Any]) -> "Joined":
        """Return the first of these forms that the forward has, or raise UnknownCode."""
        try:
            result = self.result(source.body(self.function))
        except Unreadable:
            result = None
        is_pure = result and all(term.op != EFFECT for term in self.seen)
        has_each_once = len({term.op for term in self.calls}) == len(self.calls)
        for index, form in enumerate(forms if result and is_pure and has_each_once else ()):
            proof = is_maths(result, form, self.given)  # type: ignore[arg-type]
            if proof and set(self.calls) <= set(proof.covered):
                facts = [*self.facts, *(fact for term in self.seen for fact in term.needs)]
                return Joined(index, proof.operands, facts)
        name = declared_class(type(self.owner.value)).__name__
        raise UnknownCode(f"{name} does not join its parts as the blocks do")


class Joined(NamedTuple):
    """Which form some code has, its operands, and the facts that this relies on."""

    form: int
    operands: dict[str, Term]
    facts: list[Fact]


# In these forms `self`, `x`, `cache` and so on are symbols, and a method that torch lacks stands
# for the term of that name.


def _layer(mixer: str) -> Callable[..., Any]:
    def form(self: Any, x: Any) -> Any:
        mixed = getattr(self, mixer)(self.input_layernorm(x))
        total = x + (mixed[0] if mixer == "self_attn" else mixed)
        fed = self.mlp(self.post_attention_layernorm(total))
        first = getattr(fed, "python.isinstance")(tuple).choose(fed[0], fed)
        return total + either(fed, first)

    return form


def _attention(has_head_norms: bool, is_gated: bool) -> Callable[..., Any]:
    def form(
        self: Any, x: Any, position_embeddings: Any, attention_mask: Any, cache: Any,
        rotary: Any, table: Any,
    ) -> Any:  # fmt: skip
        tokens, query = x.shape[:-1].starred(), self.q_proj(x)
        if is_gated:
            both = query.view(tokens, -1, self.head_dim * 2).chunk(2, -1)
            query, gate = both[0], both[1].view(tokens, -1).sigmoid()
        heads = [y.view(tokens, -1, self.head_dim) for y in (query, self.k_proj(x), self.v_proj(x))]
        if has_head_norms:
            heads[:2] = self.q_norm(heads[0]), self.k_norm(heads[1])
        query, key, value = (y.transpose(1, 2) for y in heads)
        turned = rotary.rotate(query, key, position_embeddings[0], position_embeddings[1])
        cached = cache.update(turned[1], value, self.layer_idx)
        dropout = either(self.training.choose(self.attention_dropout, 0.0), 0.0)
        function = table.get_interface(self.config._attn_implementation)
        operands = turned[0], cached[0], cached[1], attention_mask
        attended = function.attend(self, *operands, self.scaling, dropout)
        out = attended[0].view(tokens, -1)
        out = either(out.contiguous(), out)
        return self.o_proj(out * gate if is_gated else out), attended[1]

    return form


def _mlp(self: Any, x: Any) -> Any:
    return self.down_proj(spellings.silu(self.gate_proj(x)) * self.up_proj(x))


_LAYERS = [_layer(mixer) for mixer in MIXERS]
# Whether each form has head norms, and a gate.
ATTENTION_FORMS = (False, False), (True, False), (True, True)
_ATTENTIONS = [_attention(*form) for form in ATTENTION_FORMS]


def of_layer(layer: Term) -> Joined:
    """The form is the place of the layer's mixer in `MIXERS`."""
    return _Joints(layer, layer.value._modules).prove(*_LAYERS)


def of_attention(module: Term) -> Joined:
    """The form is a place in `ATTENTION_FORMS`, and the operand `rotary` turns the heads."""
    return _Joints(module, module.value._modules).prove(*_ATTENTIONS)


def of_mlp(module: Term, products: Collection[str]) -> Joined:
    return _Joints(module, products).prove(_mlp)
