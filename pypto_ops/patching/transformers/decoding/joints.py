"""Recognises, by its structure, the code that joins the parts of a decoder layer.

The forward is read as for one decoding step. Each call of a child, of the cache or of the attention
function counts as one operation, and the graph is matched against the forms below. So a release of
transformers may change names, decorators, the order of lines and pass-through keywords.
"""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from pypto_ops.formulas import spellings, terms
from pypto_ops.formulas.formula import either
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import EFFECT, GIVEN, Reader, constant, label_of
from pypto_ops.patching.reader.proofs import is_maths
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.transformers.attention import attention, sparse
from pypto_ops.patching.transformers.upstream import UnknownCode

MIXERS = "self_attn", "linear_attn"
CACHE_NAMES = "cache", "past_key_values", "cache_params"
# Keywords of a layer that do not affect a single token, or a step that has a mask.
IDLE_KEYWORDS = {"position_ids", "use_cache", "output_hidden_states", "output_router_logits"}
IDLE_KEYWORDS |= {"is_causal", "tokenizer"}  # `generate` passes it on, for its stop strings.
# Gemma 4's dict in which some layers leave their keys and values for later ones.
SHARED = "shared_kv_states"
# Qwen4's layers have a gated residual before each half, and a mask of this name for the delta rule.
STREAM_READERS, CONV_MASK = ("attn_hyper_connection", "mlp_hyper_connection"), "conv_mask"
# Gemma 4's layers have a per-layer input unless this size is 0.
_INPUT_SIZE = "hidden_size_per_layer_input"
# A pseudo-variable for the item that a forward stores in a dict.
_STORED = "the stored item"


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
        # Arguments of the attention function's call that are not operands of a form.
        self.found: dict[str, Term] = {}

    def result(self, lines: list[ast.stmt]) -> Term | None:
        """Also follows two statements that write: `x *= y`, and one `table[key] = value`."""
        for line in lines:
            match line:
                case ast.AugAssign(ast.Name(name), ast.Mult(), factor) if not self.depth:
                    self.variables[name] = Term("imul", [self.name(name), self.read(factor)])
                    self.calls.append(self.variables[name])
                case ast.Assign([ast.Subscript(table, key)], value) if not self.depth:
                    self.variables[_STORED] = Term("store", [*map(self.read, (table, key, value))])
                    self.calls.append(self.variables[_STORED])
                case _ if (result := super().result([line])) is not None:
                    return result
        return None

    def attribute(self, owner: Term, name: str) -> Term:
        if owner is not self.owner or name != _INPUT_SIZE:
            return super().attribute(owner, name)
        has_input = bool(getattr(owner.value, name))
        breach = f"bool({owner.path}.{name}) is not {has_input}"
        return constant(has_input, [Fact(breach, (), f"its {name} has changed")])

    def _call(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        if (term := self._joint(callee, args, keywords)) is None:
            return super()._call(callee, args, keywords)
        self.calls.append(term)
        return term

    def _joint(self, callee: Term, args: list[Term], keywords: dict[str, Term]) -> Term | None:
        if isinstance(callee.value, nn.Module) and callee.path:
            name = label_of(callee.path.removeprefix(str(self.owner.path)))
            if name in (*MIXERS, "indexer"):
                return self._mixer(name, callee.value, args, keywords)
            return (
                terms.operation(name, [self.owner, *args], keywords) if name in self.parts else None
            )
        if callee.op == "attribute" and callee.args[0] is self.given.get("cache"):
            # A dynamic cache does not look at what else it is given.
            return Term(callee.value, [callee.args[0], *args])
        if callee.op == "attribute" and attention.is_table(callee.args[0].value):
            self.found |= zip(["eager"], args[1:], strict=False)
            return Term(callee.value, [callee.args[0], *args[:1]])
        if callee.op == "get_interface":
            return self._attend(callee, args, keywords)
        name = getattr(source.plain(callee.value), "__name__", "")
        if name == sparse.BUILDER and keywords.keys() >= {"topk_indices", "kv_length"}:
            return Term("as_mask", [keywords["topk_indices"], keywords["kv_length"]])
        if "rotary" in name and not keywords:
            return Term("rotate", [callee, *args])
        return None

    def _mixer(
        self, name: str, part: nn.Module, args: list[Term], keywords: dict[str, Term]
    ) -> Term:
        """Read a call of attention or the delta rule, which must get the layer's arguments
        unchanged."""
        later = [*source.parameters(declared_class(type(part)).forward)][2:]
        named = *zip(later, args[1:], strict=False), *keywords.items()
        rest = {_role(key): value for key, value in named}
        args = [
            *args[:1],
            *args[1 + len(later) :],
            *filter(None, [rest.pop("hidden_states", None)]),
        ]
        needed = {"cache", "attention_mask", *["position_embeddings"] * (name != "linear_attn")}
        given = self.given
        if name == "linear_attn" and CONV_MASK in given:
            given, args = given | {"attention_mask": given[CONV_MASK]}, [*args, given[CONV_MASK]]
        is_handed_on = all(given.get(role) is value for role, value in rest.items())
        is_known = needed <= rest.keys() <= {*needed, *IDLE_KEYWORDS, SHARED, "**"}
        return Term(name, [self.owner, *args]) if is_handed_on and is_known else Term(EFFECT)

    def _attend(self, lookup: Term, args: list[Term], keywords: dict[str, Term]) -> Term:
        table = lookup.args[0].value
        function = source.layers(table["sdpa"])[-1]
        heeded = {*function.__code__.co_varnames, *function.__code__.co_consts}
        rest = dict(keywords)
        settings = [rest.pop(name, terms.known(None)) for name in ("scaling", "dropout")]
        self.found["softcap"] = rest.pop("softcap", terms.known(None))
        self.found["sdpa_ignores_cap"] = terms.known("softcap" not in heeded)
        if rest.keys() & heeded or rest.get("**") not in (None, self.given.get("**")):
            return Term(EFFECT)
        self.facts += [*guards.entry(table, "sdpa"), *guards.method(type(table), "get_interface")]
        self.facts += attention.plain_sdpa(table["sdpa"]).facts
        return Term("attend", [lookup, *args, *settings])

    def prove(self, *forms: Callable[..., object]) -> Joined:
        """Return the first of these forms that the forward has, or raise UnknownCode."""
        try:
            result = self.result(source.body(self.function))
        except Unreadable:
            result = None
        if result and _STORED in self.variables:
            result = Term("after", [self.given["x"], result, self.variables[_STORED]])
        is_pure = all(term.op != EFFECT for term in self.seen)
        has_each_once = len({term.op for term in self.calls}) == len(self.calls)
        for index, form in enumerate(forms if is_pure and has_each_once else ()):
            proof = is_maths(result, form, self.given) if result else None
            if proof and set(self.calls) <= set(proof.covered):
                facts = [*self.facts, *(fact for term in self.seen for fact in term.needs)]
                return Joined(index, proof.operands | self.found, facts)
        name = declared_class(type(self.owner.value)).__name__
        raise UnknownCode(f"{name} does not join its parts as decoder_layers does")


class Joined(NamedTuple):
    """Which form some code has, its operands, and the facts that this relies on."""

    form: int
    operands: dict[str, Term]
    facts: list[Fact]


# The forms below are traced, so `self`, `x`, `cache` and so on are symbols, which accept any
# operation. A method that torch lacks, such as `attend`, matches the term of that name.


class LayerForm(NamedTuple):
    """The structure of a decoder layer. `mixer` names its attention or its delta rule."""

    mixer: str
    has_post_norms: bool = False
    has_scalar: bool = False
    has_input: bool = False
    has_pair_from_mlp: bool = False
    has_streams: bool = False

    @property
    def mlp_norm(self) -> str:
        return "pre_feedforward_layernorm" if self.has_post_norms else "post_attention_layernorm"

    def maths(self) -> Callable[..., object]:
        form = self

        def layer(self: Any, x: Any, per_layer_input: Any) -> Any:
            mixed = getattr(self, form.mixer)(self.input_layernorm(x))
            mixed = mixed[0] if form.mixer == "self_attn" else mixed
            x = x + (self.post_attention_layernorm(mixed) if form.has_post_norms else mixed)
            fed = self.mlp(getattr(self, form.mlp_norm)(x))
            if form.has_post_norms:
                x = x + self.post_feedforward_layernorm(fed)
            else:
                first = getattr(fed, "python.isinstance")(tuple).choose(fed[0], fed)
                x = x + (fed[0] if form.has_pair_from_mlp else either(fed, first))
            if form.has_input:
                gated = self.act_fn(self.per_layer_input_gate(x)) * per_layer_input
                x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
            return x.imul(self.layer_scalar) if form.has_scalar else x

        def on_streams(self: Any, x: Any, conv_mask: Any) -> Any:
            first, attends = self.attn_hyper_connection(x), form.mixer == "self_attn"
            mixed = (
                self.self_attn(first[0])[0] if attends else self.linear_attn(first[0], conv_mask)
            )
            second = self.mlp_hyper_connection(spellings.injected(first[1], mixed, first[2]))
            return spellings.injected(second[1], self.mlp(second[0]), second[2])

        return on_streams if form.has_streams else layer


def _attended(self: Any, table: Any, tokens: Any, *operands: Any) -> tuple[Any, Any]:
    """The attention function's output, reshaped to a row for each token, and its weights."""
    dropout = either(self.training.choose(self.attention_dropout, 0.0), 0.0)
    function = table.get_interface(self.config._attn_implementation)
    attended = function.attend(self, *operands, self.scaling, dropout)
    out = attended[0].view(tokens, -1)
    return either(out.contiguous(), out), attended[1]


class AttentionForm(NamedTuple):
    """An attention module's features. Those from `has_value_norm` to `borrows` are Gemma's."""

    has_head_norms: bool = False
    is_gated: bool = False
    has_value_norm: bool = False
    has_keys_as_values: bool = False
    # Whether it puts its keys and values in the shared dict, or takes them from there.
    lends: bool = False
    borrows: bool = False
    has_indexer: bool = False

    def maths(self) -> Callable[..., object]:
        return (_sharing_attention if self.has_value_norm or self.borrows else _attention)(self)


def _attention(form: AttentionForm) -> Callable[..., object]:
    def maths(
        self: Any, x: Any, position_embeddings: Any, attention_mask: Any, cache: Any,
        rotary: Any, table: Any,
    ) -> Any:  # fmt: skip
        tokens, query = x.shape[:-1].starred(), self.q_proj(x)
        if form.is_gated:
            both = query.view(tokens, -1, self.head_dim * 2).chunk(2, -1)
            query, gate = both[0], both[1].view(tokens, -1).sigmoid()
        heads = [y.view(tokens, -1, self.head_dim) for y in (query, self.k_proj(x), self.v_proj(x))]
        query, key, value = (y.transpose(1, 2) for y in heads)
        if form.has_head_norms:
            query = either(self.q_norm(heads[0]).transpose(1, 2), self.q_norm(query))
            key = either(self.k_norm(heads[1]).transpose(1, 2), self.k_norm(key))
        turned = rotary.rotate(query, key, position_embeddings[0], position_embeddings[1])
        cached = cache.update(turned[1], value, self.layer_idx)
        if form.has_indexer:
            attention_mask = self.indexer(x).as_mask(cached[0].shape[-2])
        operands = turned[0], cached[0], cached[1], attention_mask
        out, weights = _attended(self, table, tokens, *operands)
        return self.o_proj(out * gate if form.is_gated else out), weights

    return maths


def _sharing_attention(form: AttentionForm) -> Callable[..., object]:
    def maths(
        self: Any, x: Any, position_embeddings: Any, attention_mask: Any, cache: Any,
        shared_kv_states: Any, kind: Any, table: Any,
    ) -> Any:  # fmt: skip
        tokens = x.shape[:-1].starred()

        def heads(product: Any) -> Any:
            return product(x).view(tokens, -1, self.head_dim)

        def turned(y: Any) -> Any:
            cos, sin = (position_embeddings[index].unsqueeze(2) for index in range(2))
            return spellings.turned(y, cos, sin).transpose(1, 2)

        cached = shared_kv_states[kind]
        if not form.borrows:
            value = self.v_norm(heads(self.k_proj if form.has_keys_as_values else self.v_proj))
            key = turned(self.k_norm(heads(self.k_proj)))
            cached = cache.update(key, value.transpose(1, 2), self.layer_idx)
        operands = turned(self.q_norm(heads(self.q_proj))), cached[0], cached[1], attention_mask
        out, weights = _attended(self, table, tokens, *operands)
        result = self.o_proj(out), weights
        if not form.lends:
            return result
        return x.after(result, shared_kv_states.store(kind, (cached[0], cached[1])))

    return maths


def _mlp(activation: Callable[[Tensor], Tensor]) -> Callable[..., object]:
    return lambda self, x: self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))


LAYER_FORMS = [
    *map(LayerForm, MIXERS),
    *(LayerForm(mixer, has_streams=True) for mixer in MIXERS),
    LayerForm("self_attn", has_pair_from_mlp=True),
    *(LayerForm("self_attn", *[True] * count) for count in (1, 2, 3)),
]
ATTENTION_FORMS = [
    *(AttentionForm(*[True] * count) for count in (0, 1, 2)),
    *(
        AttentionForm(True, False, True, *rest)
        for rest in itertools.product((False, True), repeat=2)
    ),
    AttentionForm(has_head_norms=True, borrows=True),
    AttentionForm(has_head_norms=True, is_gated=True, has_indexer=True),
]
# By their names in the op.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": spellings.silu,
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": spellings.tanh_gelu,
}
_LAYERS = [form.maths() for form in LAYER_FORMS]
_ATTENTIONS = [form.maths() for form in ATTENTION_FORMS]
_MLPS = [*map(_mlp, ACTIVATIONS.values())]


def of_layer(layer: Term) -> Joined:
    """Match a decoder layer. The result's `form` is an index into `LAYER_FORMS`."""
    return _Joints(layer, layer.value._modules).prove(*_LAYERS)


def of_attention(module: Term) -> Joined:
    """Match an attention module. The result's `form` is an index into `ATTENTION_FORMS`.

    Among the operands, `rotary` is the RoPE function unless the form spells RoPE out, `kind` is the
    key in the shared KV dict, and `eager` is the model's own attention function.
    """
    return _Joints(module, module.value._modules).prove(*_ATTENTIONS)


def of_mlp(module: Term, products: Collection[str]) -> Joined:
    """Match a gated MLP. The result's `form` is an index into `ACTIVATIONS`."""
    return _Joints(module, products).prove(*_MLPS)
