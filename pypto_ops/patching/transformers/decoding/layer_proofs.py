"""Proves that a decoder layer computes what `decoder_layers` does, and lists the facts for that.

A layer has two halves: attention or a delta rule, and then the MLP. The op can run the first alone.
Norms, RoPE and the MLP are matched as formulas, and the code that joins them by its structure
(`joints.py`). The forwards of the delta rule and of a mixture of experts are recognised by their
digests.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FunctionType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.formulas import spellings
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import Reader, label_of, patched
from pypto_ops.patching.reader.proofs import call_computes, child, computes, own_attribute
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention import eager
from pypto_ops.patching.transformers.captures import is_capturing, why_captured
from pypto_ops.patching.transformers.decoding import joints, layer_indexers
from pypto_ops.patching.transformers.experts import experts, routers
from pypto_ops.patching.transformers.hyper_connections import stream_proofs
from pypto_ops.patching.transformers.linear_attention import delta_rule

if TYPE_CHECKING:
    from transformers import AttentionInterface

    from pypto_ops.patching.interfaces import DecoderLayer, Part

ATTENTION_PRODUCTS = "q_proj", "k_proj", "v_proj", "o_proj"
DELTA_PRODUCTS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"
MLP_PRODUCTS = "gate_proj", "up_proj", "down_proj"
INPUT_PRODUCTS = "per_layer_input_gate", "per_layer_projection"
# The modules that have the weights of `POST_NORMS`.
POST_NORM_MODULES = (
    "post_attention_layernorm",
    "post_feedforward_layernorm",
    "post_per_layer_input_norm",
)
# What a delta rule's step calls, depending on the release. Helpers are recognised by their digests,
# and steps by their names.
_DELTA_HELPERS = "apply_mask_to_padding_states", "causal_conv1d_forward"
_DELTA_STEPS = (
    "causal_conv1d_update",
    "torch_recurrent_gated_delta_rule",
    "recurrent_gated_delta_rule",
)
_SOFTMAX_ROUTERS = [f"{each}TopKRouter.forward" for each in ("Qwen3Moe", "Qwen3_5Moe", "Mixtral")]
# The known forwards of mixtures of experts, each with the gate of its shared expert, if any.
_MIXTURES: dict[str, tuple[str, ...]] = {
    "Qwen3MoeSparseMoeBlock.forward": (),
    "MixtralSparseMoeBlock.forward": (),
    "Qwen2MoeSparseMoeBlock.forward": ("shared_expert_gate",),
}
# The outputs that are collected by hooks outside a mixture of experts.
_OF_LAYERS = frozenset({"hidden_states", "_hidden_states_layers", "attentions"})
_CHECKPOINTS = "self.gradient_checkpointing and self.training"
_PREFILL = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"


class Turning(Enum):
    """How many channels of a head `cos` and `sin` have."""

    WHOLE = auto()
    PART = auto()  # Only the leading channels, which are the ones that are rotated.
    HALF = auto()  # One for each pair.


@dataclass
class Half:
    """What was found about half of a layer: a norm, and the child `name` that follows it."""

    name: str
    # The child's linear layers. They are checked at run time, since they may be quantised later.
    products: tuple[str, ...]
    layer: joints.LayerForm
    facts: list[Fact] = field(default_factory=list)
    style: str = ""
    # For each norm, the attribute that holds its eps.
    eps: dict[str, str] = field(default_factory=dict)
    attention: joints.AttentionForm = field(default_factory=joints.AttentionForm)
    turning: Turning = Turning.WHOLE
    shared_as: str = ""  # Its key in the shared KV dict, if it writes or reads that.
    cap: str = ""  # The attribute that it gives the attention function as `softcap`.
    sdpa_ignores_cap: bool = True
    eager_form: eager.Form | None = None
    activation: str = "silu"  # That of its MLP, or of the gate after its delta rule.
    gates: stream_proofs.Gates | None = None
    router: str = ""  # The name of its router's code, if it is a mixture of experts.
    check: Check = field(init=False)

    def add_norm(
        self, owner: Term, name: str, maths: Callable[..., Tensor] | None = None, *inputs: str
    ) -> None:
        """Match a norm. The op has one `style` for all of a half's norms, except the gated one."""
        styles = [self.style] if self.style else list(spellings.NORMS)
        for style in styles:
            if proof := computes(owner, name, maths or spellings.NORMS[style], "x", *inputs):
                if "w" in proof.operands and own_attribute(proof, "w") != "weight":
                    break
                self.style, self.eps[name] = style, own_attribute(proof, "eps")
                cls = declared_class(type(owner.value._modules[name]))
                self.facts += [*proof.facts, *guards.no_property(cls, "weight", self.eps[name])]
                return
        label = label_of(f"{owner.path}.{name}")
        raise Unreadable(f"its {label} is not a norm that decoder_layers computes")

    def add_input(self, layer: Term) -> None:
        """Match what precedes the child: the layer's norm for this half, or its gated residual."""
        is_second = self.name == "mlp"
        if not self.layer.has_streams:
            return self.add_norm(layer, self.layer.mlp_norm if is_second else "input_layernorm")
        reader = child(layer, name := joints.STREAM_READERS[is_second])
        if not stream_proofs.is_gated_residual(reader.value):
            raise Unreadable(f"its {name} is not a gated residual")
        self.gates, self.style = stream_proofs.of_gated_residual(reader), stream_proofs.STYLE
        if self.gates.products != stream_proofs.PRODUCTS:
            raise Unreadable(f"its {name} does not return injection weights")
        self.facts += [*reader.needs, *guards.bypassed(reader.value, reader.path, f"its {name}")]
        self.facts += self.gates.facts
        return None

    def add_child(self, layer: Term, is_idle: Callable[[object], bool] | None = None) -> Term:
        part = child(layer, self.name)
        self.facts += [
            *part.needs,
            *guards.bypassed(part.value, part.path, f"its {self.name}", is_idle),
        ]
        self.facts += [*guards.plain_calls(nn.Linear), *leaves.stock_facts(nn.Linear)]
        for name in self.products:
            self.facts += child(part, name).needs
        return part


def _own(part: Term, *names: str) -> list[Fact]:
    return guards.no_property(declared_class(type(part.value)), *names)


def _rotation(turn: Callable[..., Tensor]) -> Callable[..., object]:
    def maths(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        return turn(q, cos, sin), turn(k, cos, sin)

    return maths


def _turned_by_pair(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


_TURNS = spellings.turned, spellings.part_turned, _turned_by_pair
_ROTATIONS = dict(zip(Turning, map(_rotation, _TURNS), strict=True))


def implementation(attention: nn.Module) -> str:
    # Reading any attribute of a config, even `__dict__`, goes through two layers of Python.
    settings = object.__getattribute__(attention.config, "__dict__")
    return settings.get("_attn_implementation_internal")


def _why_other_attention(layer: Part, table: AttentionInterface, own: Check | None) -> str | None:
    """`own` is the check of the model's eager function, if that is one that we can replace."""
    chosen = implementation(attention := layer._modules["self_attn"])
    if chosen == "sdpa":
        return None
    if own is None or chosen not in ("eager", eager.PAGED_ENTRY) or table.get("eager"):
        return "its attention is not transformers' own 'sdpa'"
    check = own if chosen == "eager" else eager.paged_proof(table)
    return check.why(None) or eager.why_seen(attention)


def _add_scoring(half: Half, module: Term, operands: dict[str, Term]) -> None:
    """Note what the attention function is, and what it is given."""
    if (cap := operands["softcap"]).op != "known" or cap.value is not None:
        holder, _, half.cap = str(cap.path).rpartition(".")
        if holder != module.path:
            raise Unreadable("its soft cap is not an attribute of its attention")
        half.facts += _own(module, half.cap)
    half.sdpa_ignores_cap, check = operands["sdpa_ignores_cap"].value, None
    if "eager" in operands and eager.is_for_sinks_or_a_cap(operands["eager"].value):
        half.eager_form, check = eager.proof(operands["eager"].value)
        half.facts += _own(module, "sinks")
    half.facts.append(guards.asks(_why_other_attention, operands["table"].value, check))


def _add_turning(half: Half, rotary: Term) -> None:
    for half.turning, maths in _ROTATIONS.items():
        if proof := call_computes(rotary, maths, "q", "k", "cos", "sin"):
            half.facts += proof.facts
            return
    raise Unreadable("its rotary embedding is not one that decoder_layers computes")


def _attention(layer: Term, layer_form: joints.LayerForm) -> Half:
    index, operands, facts = joints.of_attention(child(layer, "self_attn"))
    form = joints.ATTENTION_FORMS[index]
    lacks = 2 if form.borrows else form.has_keys_as_values
    products = *ATTENTION_PRODUCTS[: 3 - lacks], ATTENTION_PRODUCTS[3]
    if form.has_indexer != layer_form.has_streams:
        raise Unreadable("decoder_layers takes an indexer and residual streams only together")
    half = Half("self_attn", products, layer_form, facts, attention=form)
    module = half.add_child(layer, is_capturing)
    half.facts += _own(module, "layer_idx", "head_dim", "scaling", "attention_dropout", "config")
    _add_scoring(half, module, operands)
    if "rotary" in operands:
        _add_turning(half, operands["rotary"])
    if "kind" in operands:
        if operands["kind"].op != "known" or not isinstance(operands["kind"].value, str):
            raise Unreadable("it shares its keys and values under a name that may change")
        half.shared_as = operands["kind"].value
    for name in ("q_norm", "k_norm")[: 2 - form.borrows] if form.has_head_norms else ():
        half.add_norm(module, name)
    half.add_input(layer)
    if form.has_indexer:
        half.facts += layer_indexers.facts_of(module)
    if form.has_value_norm:
        half.add_norm(module, "v_norm", spellings.unit)
    if layer_form.has_post_norms:
        half.add_norm(layer, POST_NORM_MODULES[0])
    return half


def _delta_facts(name: str, function: object, owner: Term | None) -> list[Fact]:
    apart = *DELTA_PRODUCTS, "norm", *_DELTA_HELPERS, *_DELTA_STEPS, *_PREFILL
    facts = upstream.relied_on(name, function, owner, but=apart)
    inner = source.layers(source.plain(function))[-1]
    for called in (called for called in inner.__code__.co_names if called in apart):
        is_own = owner is not None and called in vars(owner.value)
        term = child(owner, called) if owner and is_own else Reader(inner, {}).name(called)
        if called in _DELTA_HELPERS:
            facts += [*term.needs, *_delta_facts(called, term.value, None)]
        elif called in _DELTA_STEPS:
            facts += [*term.needs, *delta_rule.check_of(term.value).facts]
    return facts


def _delta(layer: Term, form: joints.LayerForm) -> Half:
    half = Half("linear_attn", DELTA_PRODUCTS, form)
    module = half.add_child(layer)
    forward = declared_class(type(module.value)).forward
    half.facts += _delta_facts("Qwen3_5GatedDeltaNet.forward", forward, module)
    half.facts += guards.no_property(nn.Conv1d, "weight", "bias")
    half.facts += _own(module, "layer_idx", "head_v_dim", "activation", "A_log", "dt_bias")
    half.add_input(layer)
    if computes(module, "norm", spellings.sigmoid_gated_norm, "x", "gate"):
        half.activation = "sigmoid"
    gated = spellings.gated_norm if half.activation == "silu" else spellings.sigmoid_gated_norm
    half.add_norm(module, "norm", gated, "gate")
    return half


def _first_half(module: nn.Module) -> Half:
    layer = patched(module)
    index, _, facts = joints.of_layer(layer)
    form = joints.LAYER_FORMS[index]
    half = (_attention if form.mixer == "self_attn" else _delta)(layer, form)
    half.check = Check([*facts, *half.facts])
    return half


def _why_jittered(layer: Part) -> str | None:
    own = layer._modules["mlp"].__dict__
    return (
        "it adds jitter noise to its inputs"
        if own["training"] and own.get("jitter_noise")
        else None
    )


def _add_part(half: Half, owner: Term, name: str) -> Term:
    part = child(owner, name)
    if not isinstance(part.value, nn.Module):
        raise Unreadable(f"it has no {name}")
    half.facts += part.needs
    half.facts += guards.bypassed(part.value, part.path, f"its {name}", is_capturing)
    return part


def _add_mlp(half: Half, mlp: Term) -> None:
    index, _, facts = joints.of_mlp(mlp, MLP_PRODUCTS)
    half.activation = [*joints.ACTIVATIONS][index]
    half.facts += facts


def _mixture(layer: Term, form: joints.LayerForm) -> Half:
    forward = declared_class(type(layer.value.mlp)).forward
    found = upstream.digest_of(forward)
    name = next((name for name in _MIXTURES if found in upstream.KNOWN[name].digests), None)
    if name is None:
        raise Unreadable("its mixture of experts is not one that decoder_layers computes")
    half = Half("mlp", _MIXTURES[name], form)
    mlp = half.add_child(layer, is_capturing)
    router, matrices = (_add_part(half, mlp, part) for part in ("gate", "experts"))
    half.router = routers.code_name(router.value) or ""
    check, gate = experts.proof(matrices.value)
    if half.router not in _SOFTMAX_ROUTERS or gate != experts.Gate():
        raise Unreadable("its router or its activation is not one that decoder_layers computes")
    parts = "gate", "experts", "shared_expert", *half.products, "training"
    half.facts += upstream.relied_on(name, forward, mlp, but=parts)
    half.facts += upstream.relied_on(half.router, declared_class(type(router.value)).forward)
    half.facts += _own(router, "weight", "top_k", "norm_topk_prob")
    half.facts += _own(matrices, "gate_up_proj", "down_proj", "is_transposed")
    half.facts += [Fact(f"{{0}}({matrices.path})", (check.fails,), "its experts have changed")]
    half.facts += [Fact(f"{matrices.path}.has_bias", (), "its experts have biases")]
    half.facts += [guards.asks(_why_jittered), guards.asks(why_captured, _OF_LAYERS)]
    if half.products:
        shared = _add_part(half, mlp, "shared_expert")
        half.facts += (fact for each in MLP_PRODUCTS for fact in child(shared, each).needs)
        _add_mlp(half, shared)
    if half.activation != "silu" or form.has_post_norms:
        raise Unreadable("its mixture of experts is not one that decoder_layers computes")
    return half


def _add_input(half: Half, layer: Term) -> None:
    proof = computes(layer, "act_fn", joints.ACTIVATIONS[half.activation], "x")
    if proof is None:
        raise Unreadable("its act_fn is not that of its MLP")
    half.facts += [*proof.facts, *(f for name in INPUT_PRODUCTS for f in child(layer, name).needs)]
    half.add_norm(layer, POST_NORM_MODULES[2])


def _second_half(module: DecoderLayer, form: joints.LayerForm) -> Half | None:
    """Return None for an MLP that the op does not compute."""
    if form.has_pair_from_mlp:
        return None
    layer = patched(module)
    try:
        if "experts" in module.mlp._modules:
            half = _mixture(layer, form)
        else:
            half = Half("mlp", MLP_PRODUCTS, form)
            _add_mlp(half, half.add_child(layer))
        half.add_input(layer)
        if form.has_post_norms:
            half.add_norm(layer, POST_NORM_MODULES[1])
        if form.has_input:
            _add_input(half, layer)
        if form.has_scalar:
            half.facts += _own(layer, "layer_scalar")
    except Unreadable:
        return None
    half.check = Check(half.facts)
    return half


def _only_checkpoints(call: object) -> bool:
    """Tell whether a `__call__` is that of transformers' older layers, which checkpoint in it."""
    if not isinstance(call, FunctionType) or source.home(call) != "transformers.modeling_layers.":
        return False
    match source.body(call):
        case [ast.If(test, _, []), ast.Return(ast.Call() as rest)]:
            is_rare = ast.unparse(test) == _CHECKPOINTS
            return is_rare and ast.unparse(rest) == "super().__call__(*args, **kwargs)"
    return False


def _only_forward(module: nn.Module) -> list[Fact]:
    """Return the facts under which a call of the layer does no more than its class's forward."""
    cls = declared_class(type(module))
    owner = next(base for base in cls.__mro__ if "__call__" in vars(base))
    past = owner if _only_checkpoints(owner.__call__) else None
    own = "'forward' in self.__dict__ or self._compiled_call_impl is not None"
    facts = [Fact(own, (), "it is wrapped"), guards.NO_FUNCTION_MODE]
    facts += guards.bypassed(module, "self", "it", is_capturing, past)
    # Checkpointing drops the cache, and in some releases even where there are no gradients.
    names = (each.__code__.co_names for each in source.layers(cls.forward))
    if past or any("gradient_checkpointing" in n and "is_grad_enabled" not in n for n in names):
        facts.append(Fact(_CHECKPOINTS, (), "it is checkpointed"))
    return [*facts, guards.asks(why_captured, frozenset({"router_logits"}))]


class Proofs(NamedTuple):
    """What is known of all the layers that share a plan."""

    first: Half
    second: Half | None
    # Passes while the op may replace a call of the whole layer, and not only its forward.
    call: Check


def of_layer(module: DecoderLayer) -> Proofs:
    """Raises Unreadable, with the reason, unless the op computes the layer up to its MLP."""
    first = _first_half(module)
    if (second := _second_half(module, first.layer)) is None:
        return Proofs(first, None, Check([guards.never("decoder_layers does not compute its MLP")]))
    return Proofs(first, second, Check([*_only_forward(module), *first.check.facts, *second.facts]))
