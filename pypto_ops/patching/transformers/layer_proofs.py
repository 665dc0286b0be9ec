"""Proves that a decoder layer computes what `decoder_layers` does.

Its norms, RoPE and MLP are read as formulas, and the code that joins them by its structure. The
forwards of the delta rule and of a mixture of experts are known by their digests.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from pypto_ops.patching.transformers import delta_rule, experts, joints, routers, upstream
from pypto_ops.patching.transformers.captures import is_capturing, why_captured

ATTENTION_PRODUCTS = "q_proj", "k_proj", "v_proj", "o_proj"
DELTA_PRODUCTS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"
MLP_PRODUCTS = "gate_proj", "up_proj", "down_proj"
# What a delta rule's step calls, in one release or another: helpers that are known by their
# digests, and functions that are known by their names.
_DELTA_HELPERS = "apply_mask_to_padding_states", "causal_conv1d_forward"
_DELTA_STEPS = "causal_conv1d_update", "torch_recurrent_gated_delta_rule"
_DELTA_STEPS += ("recurrent_gated_delta_rule",)  # type: ignore[assignment]
_SOFTMAX_ROUTERS = [f"{each}TopKRouter.forward" for each in ("Qwen3Moe", "Qwen3_5Moe", "Mixtral")]
# The forwards of mixtures of experts, each with the layer that weighs its shared expert.
_MIXTURES: dict[str, tuple[str, ...]] = {
    "Qwen3MoeSparseMoeBlock.forward": (),
    "MixtralSparseMoeBlock.forward": (),
    "Qwen2MoeSparseMoeBlock.forward": ("shared_expert_gate",),
}
# The outputs that are collected by hooks outside a mixture of experts.
_OF_LAYERS = frozenset({"hidden_states", "_hidden_states_layers", "attentions"})
_CHECKPOINTS = "self.gradient_checkpointing and self.training"
_PREFILL = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"


@dataclass
class Half:
    """What was found about half of a layer: a norm, and the child `name` that follows it."""

    name: str
    # The child's linear layers. Each call looks at them, since they may be quantised at any time.
    products: tuple[str, ...]
    facts: list[Fact] = field(default_factory=list)
    style: str = ""
    # For each norm, the attribute that holds its eps.
    eps: dict[str, str] = field(default_factory=dict)
    has_head_norms: bool = False
    is_gated: bool = False
    turns_part: bool = False
    router: str = ""  # The name of its router's code, if it is a mixture of experts.
    check: Check = field(init=False)

    def add_norm(self, owner: Term, name: str, maths: Any = None, *inputs: str) -> None:
        """A block has one style for all its norms but the gated one."""
        styles = [self.style] if self.style else list(spellings.NORMS)
        for style in styles:
            if proof := computes(owner, name, maths or spellings.NORMS[style], "x", *inputs):
                if own_attribute(proof, "w") != "weight":
                    break
                self.style, self.eps[name] = style, own_attribute(proof, "eps")
                cls = declared_class(type(owner.value._modules[name]))
                self.facts += [*proof.facts, *guards.no_property(cls, "weight", self.eps[name])]
                return
        label = label_of(f"{owner.path}.{name}")
        raise Unreadable(f"its {label} is not a norm that the blocks compute")

    def add_child(self, layer: Term, is_idle: Callable[[Any], bool] | None = None) -> Term:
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


def _rotation(turn: Any) -> Callable[..., Any]:
    def maths(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        return turn(q, cos, sin), turn(k, cos, sin)

    return maths


_ROTATIONS = _rotation(spellings.turned), _rotation(spellings.part_turned)


def _why_not_sdpa(layer: Any) -> str | None:
    # Reading any attribute of a config, even `__dict__`, goes through two layers of Python.
    settings = object.__getattribute__(layer._modules["self_attn"].config, "__dict__")
    chosen = settings.get("_attn_implementation_internal")
    return None if chosen == "sdpa" else "its attention is not transformers' own 'sdpa'"


def _attention(layer: Term) -> Half:
    half = Half("self_attn", ATTENTION_PRODUCTS)
    module = half.add_child(layer, is_capturing)
    form, operands, facts = joints.of_attention(module)
    half.has_head_norms, half.is_gated = joints.ATTENTION_FORMS[form]
    half.facts += [*facts, guards.asks(_why_not_sdpa)]
    half.facts += _own(module, "layer_idx", "head_dim", "scaling", "attention_dropout", "config")
    for name in ("q_norm", "k_norm") if half.has_head_norms else ():
        half.add_norm(module, name)
    for turns_part, maths in enumerate(_ROTATIONS):
        if proof := call_computes(operands["rotary"], maths, "q", "k", "cos", "sin"):
            half.turns_part = bool(turns_part)
            half.facts += proof.facts
            half.add_norm(layer, "input_layernorm")
            return half
    raise Unreadable("its rotary embedding is not one that the blocks compute")


def _delta_facts(name: str, function: Any, owner: Term | None) -> list[Fact]:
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


def _delta(layer: Term) -> Half:
    half = Half("linear_attn", DELTA_PRODUCTS)
    module = half.add_child(layer)
    forward = declared_class(type(module.value)).forward
    half.facts += _delta_facts("Qwen3_5GatedDeltaNet.forward", forward, module)
    half.facts += guards.no_property(nn.Conv1d, "weight", "bias")
    half.facts += _own(module, "layer_idx", "head_v_dim", "activation", "A_log", "dt_bias")
    half.add_norm(layer, "input_layernorm")
    half.add_norm(module, "norm", spellings.gated_norm, "gate")
    return half


def _first_half(module: nn.Module) -> Half:
    layer = patched(module)
    form, _, facts = joints.of_layer(layer)
    half = (_attention, _delta)[form](layer)
    half.check = Check([*facts, *half.facts])
    return half


def _why_jittered(layer: Any) -> str | None:
    own = layer._modules["mlp"].__dict__
    return "its inputs get noise" if own["training"] and own.get("jitter_noise") else None


def _add_part(half: Half, owner: Term, name: str) -> Term:
    part = child(owner, name)
    if not isinstance(part.value, nn.Module):
        raise Unreadable(f"it has no {name}")
    half.facts += part.needs
    half.facts += guards.bypassed(part.value, part.path, f"its {name}", is_capturing)
    return part


def _mixture(layer: Term) -> Half:
    forward = declared_class(type(layer.value.mlp)).forward
    found = upstream.digest_of(forward)
    name = next((name for name in _MIXTURES if found in upstream.KNOWN[name].digests), None)
    if name is None:
        raise Unreadable("its mixture of experts is not one that the blocks compute")
    half = Half("mlp", _MIXTURES[name])
    mlp = half.add_child(layer, is_capturing)
    router, matrices = (_add_part(half, mlp, part) for part in ("gate", "experts"))
    half.router = routers.code_name(router.value) or ""
    check, *activation = experts.proof(matrices.value)
    if half.router not in _SOFTMAX_ROUTERS or activation != [False, "silu"]:
        raise Unreadable("its router or its activation is not one that the blocks compute")
    parts = "gate", "experts", "shared_expert", *half.products, "training"
    half.facts += upstream.relied_on(name, forward, mlp, but=parts)
    half.facts += upstream.relied_on(half.router, declared_class(type(router.value)).forward)
    half.facts += _own(router, "weight", "top_k", "norm_topk_prob")
    half.facts += _own(matrices, "gate_up_proj", "down_proj", "is_transposed")
    half.facts += [Fact(f"{{0}}({matrices.path})", (check.fails,), "its experts have changed")]
    half.facts += [guards.asks(_why_jittered), guards.asks(why_captured, _OF_LAYERS)]
    if half.products:
        shared = _add_part(half, mlp, "shared_expert")
        half.facts += (fact for each in MLP_PRODUCTS for fact in child(shared, each).needs)
        half.facts += joints.of_mlp(shared, MLP_PRODUCTS).facts
    return half


def _second_half(module: nn.Module) -> Half | None:
    """Return None for an MLP that the op does not compute."""
    layer = patched(module)
    try:
        if "experts" in module.mlp._modules:  # type: ignore[union-attr]
            half = _mixture(layer)
        else:
            half = Half("mlp", MLP_PRODUCTS)
            half.facts += joints.of_mlp(half.add_child(layer), MLP_PRODUCTS).facts
        half.add_norm(layer, "post_attention_layernorm")
    except Unreadable:
        return None
    half.check = Check(half.facts)
    return half


def _only_checkpoints(call: Any) -> bool:
    """Tell whether a `__call__` is that of transformers' older layers, which checkpoint in it."""
    if source.home(call) != "transformers.modeling_layers.":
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
    # Passes while the op may stand in for a call of the whole layer.
    call: Check


def of_layer(module: nn.Module) -> Proofs:
    """Raises Unreadable, with the reason, unless the op computes the layer up to its MLP."""
    first, second = _first_half(module), _second_half(module)
    if second is None:
        return Proofs(first, None, Check([guards.never("its MLP is another")]))
    return Proofs(first, second, Check([*_only_forward(module), *first.check.facts, *second.facts]))
