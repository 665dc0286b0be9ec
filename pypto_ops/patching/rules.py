"""For each op, the lines of a layer's code that it replaces, and when it may."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from pypto_ops._extras import require
from pypto_ops.patching import formulas, fused, guards, source
from pypto_ops.patching.rewrite import Edit, rewrite
from pypto_ops.patching.source import UnknownFormula


@dataclass(frozen=True)
class Layer:
    """A class of layers that is about to be patched."""

    cls: type[nn.Module]
    # What the names of its family's classes start with.
    prefix: str
    # Whether the ops that are opt-in off the CPU were asked for.
    any_device: bool

    def lookup(self, name: str) -> Any:
        """Return what `name` means in the file that defines the layer."""
        scope = source.unwrap(self.cls.forward).__globals__
        if name not in scope:
            raise UnknownFormula(f"its code has no {name}")
        return scope[name]

    def on_chosen_device(self, tensor: str) -> str:
        """Return the guard of an op that is opt-in off the CPU."""
        return "True" if self.any_device else f"{tensor}.is_cpu"


class Rule(NamedTuple):
    """An op's edits, and the child modules that they no longer call."""

    edits: tuple[Edit, ...]
    bypassed: tuple[str, ...] = ()
    known: guards.Known = ()


def _edit(find: str | None, use: str, when: str = "True", **names: Any) -> Edit:
    return Edit(find, use, when, (("fused", fused), ("ops", fused.ops), *names.items()))


def _bypassing(children: tuple[str, ...], known: guards.Known, *edits: Edit) -> Rule:
    """Return a rule whose `edits` step aside whenever calling one of `children` would matter."""
    guard = " and ".join(f"can_bypass(self.{child}, known)" for child in children)
    names = (("can_bypass", guards.can_bypass), ("known", known))
    guarded = (Edit(e.find, e.use, f"{guard} and {e.when}", e.names + names) for e in edits)
    return Rule(tuple(guarded), children, known)


def _bypassable(cls: Any, known: Mapping[str, Any]) -> tuple[Any, guards.Known]:
    meaning = formulas.recognise(cls.forward, known, cls)
    if source.unwrap(cls.forward) is not cls.forward:
        raise UnknownFormula(f"{cls.__name__}.forward has an unknown decorator")
    return meaning, ((cls, cls.forward),)


def _swap(name: str, stock: Any, ours: Callable[..., Any]) -> Edit:
    return _edit(name, "ours", f"{name} is stock", stock=stock, ours=ours)


@functools.cache
def _with_fallback(ours: Callable[..., Any], stock: Any) -> Callable[..., Any]:
    # Cached so that equal edits compare equal, and all layers of a class share one function.
    return functools.partial(ours, stock)


def _swap_with_fallback(layer: Layer, name: str, known: Mapping[str, Callable[..., Any]]) -> Edit:
    stock = layer.lookup(name)
    return _swap(name, stock, _with_fallback(formulas.recognise(stock, known), stock))


def _rms_norm(layer: Layer) -> Rule:
    norm = formulas.recognise(layer.cls.forward, formulas.NORMS, layer.cls)
    return Rule((_edit(None, f"ops.rms_norm(ARG1, {norm.arguments('self')})"),))


def _gated_rms_norm(layer: Layer) -> Rule:
    is_silu = formulas.recognise(layer.cls.forward, formulas.GATED_NORMS, layer.cls)
    use = "ops.gated_rms_norm(ARG1, ARG2, self.weight, self.variance_epsilon)"
    return Rule((_edit(None, use, f"{is_silu} and ARG1.shape == ARG2.shape"),))


def _add_rms_norm(layer: Layer) -> Rule:
    norm, known = _bypassable(layer.lookup(f"{layer.prefix}RMSNorm"), formulas.NORMS)
    arguments = norm.arguments("self.post_attention_layernorm")
    edit = _edit(
        find="""
            hidden_states = residual + hidden_states
            residual = hidden_states
            hidden_states = self.post_attention_layernorm(hidden_states)
        """,
        use=f"hidden_states, residual = ops.add_rms_norm(hidden_states, residual, {arguments})",
        when="hidden_states.shape == residual.shape",
    )
    return _bypassing(("post_attention_layernorm",), known, edit)


def _rope(layer: Layer) -> Rule:
    stock = layer.lookup("apply_rotary_pos_emb")
    return Rule((_swap("apply_rotary_pos_emb", stock, formulas.recognise(stock, formulas.ROPES)),))


def _qk_norm_rope(layer: Layer) -> Rule:
    norm, known = _bypassable(layer.lookup(f"{layer.prefix}RMSNorm"), formulas.NORMS)
    stock = layer.lookup("apply_rotary_pos_emb")
    formulas.recognise(stock, formulas.HALF_SPLIT_ROPES)
    edit = _edit(
        find="""
            query_states = self.q_norm(QUERY).transpose(1, 2)
            key_states = self.k_norm(self.k_proj(hidden_states).view(hidden_shape)).transpose(1, 2)
            value_states = self.v_proj(hidden_states).view(hidden_shape).transpose(1, 2)
            cos, sin = position_embeddings
            query_states, key_states = apply_rotary_pos_emb(query_states, key_states, cos, sin)
        """,
        use=f"""
            cos, sin = position_embeddings
            query_states, key_states = ops.qk_norm_rope(
                QUERY, self.k_proj(hidden_states).view(hidden_shape),
                self.q_norm.weight, self.k_norm.weight, cos.unsqueeze(2), sin.unsqueeze(2),
                self.q_norm.{norm.eps}, {norm.style!r},
            )
            query_states, key_states = query_states.transpose(1, 2), key_states.transpose(1, 2)
            value_states = self.v_proj(hidden_states).view(hidden_shape).transpose(1, 2)
        """,
        when=f"self.q_norm.{norm.eps} == self.k_norm.{norm.eps} and apply_rotary_pos_emb is stock",
        stock=stock,
    )
    return _bypassing(("q_norm", "k_norm"), known, edit)


def _swiglu(layer: Layer) -> Rule:
    activations = require("transformers.activations")
    known = _bypassable(activations.SiLUActivation, formulas.SILU)[1]
    known += _bypassable(nn.SiLU, formulas.SILU)[1]
    is_finite = f"0 <= self.limit <= {torch.finfo(torch.float32).max}"
    clamped_mlp = _edit(
        find="""
            gate = GATE.clamp(max=self.limit)
            up = self.up_proj(x).clamp(min=-self.limit, max=self.limit)
            return self.down_proj(self.act_fn(gate) * up)
        """,
        use="return self.down_proj(fused.swiglu(GATE, self.up_proj(x), self.limit))",
        when=is_finite,
    )
    clamped_experts = _edit(
        find="""
            gate = gate.clamp(max=self.limit)
            up = up.clamp(min=-self.limit, max=self.limit)
            return self.act_fn(gate) * up
        """,
        use="return fused.swiglu(gate, up, self.limit)",
        when=is_finite,
    )
    plain = _edit("self.act_fn(GATE) * UP", "fused.swiglu(GATE, UP)")
    return _bypassing(("act_fn",), known, clamped_mlp, clamped_experts, plain)


def _built_in(name: str) -> Any:
    """Return torch's own `F.<name>`, which other libraries replace to change every model."""
    function = getattr(torch._C._nn, name)
    if getattr(nn.functional, name) is not function:
        raise UnknownFormula(f"torch.nn.functional.{name} was replaced")
    return function


def _attention(layer: Layer) -> Rule:
    # transformers' wrapper around SDPA still decides on causality, position biases and the like.
    stock = require("transformers.integrations.sdpa_attention").sdpa_attention_forward
    name = "torch.nn.functional.scaled_dot_product_attention"
    sdpa = _built_in("scaled_dot_product_attention")
    on_device = layer.on_chosen_device("query")
    takes = f"{name} is sdpa and fused.takes_attention(query, dropout) and {on_device}"
    call = _edit(name, "fused.attention", takes, sdpa=sdpa)
    keep_groups = _edit("use_gqa_in_sdpa", "fused.takes_any_groups", takes, sdpa=sdpa)
    ours, applied = rewrite(stock, (call, keep_groups))
    if call not in applied:
        raise UnknownFormula("sdpa_attention_forward has an unknown formula")
    return Rule((_swap("attention_interface", stock, ours),))


def _linear(layer: Layer) -> Rule:
    edit = _edit(
        find="F.linear(input, self.weight, self.bias)",
        use="fused.linear(input, self.weight, self.bias)",
        when=f"F.linear is stock and {layer.on_chosen_device('input')}",
        stock=_built_in("linear"),
    )
    return Rule((edit,))


def _gated_delta_rule(layer: Layer) -> Rule:
    names = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    return Rule(tuple(_swap_with_fallback(layer, name, formulas.DELTA_RULES) for name in names))


def _causal_conv1d(layer: Layer) -> Rule:
    names = ("causal_conv1d_fn", "causal_conv1d_update")
    edits = tuple(_swap_with_fallback(layer, name, formulas.CONVOLUTIONS) for name in names)
    # Newer releases call both from a helper, which also keeps the cache's books.
    helper = "causal_conv1d_forward"
    if helper in source.unwrap(layer.cls.forward).__code__.co_names:
        stock = layer.lookup(helper)
        ours, applied = rewrite(source.unwrap(stock), edits)
        return Rule((_swap(helper, stock, ours),) if applied else ())
    return Rule(edits)


def _mhc_pre(layer: Layer) -> Rule:
    formulas.recognise(layer.cls.forward, formulas.HYPER_CONNECTIONS, layer.cls)
    norm, known = _bypassable(layer.lookup(f"{layer.prefix}UnweightedRMSNorm"), formulas.NORMS)
    if norm.weight is not None:
        raise UnknownFormula("its input_norm has a weight")
    use = f"""ops.mhc_pre(
        ARG1, self.fn, self.base, self.scale,
        self.hc_sinkhorn_iters, self.hc_eps, self.input_norm.{norm.eps},
    )"""
    return _bypassing(("input_norm",), known, _edit(None, use))


def _mhc_post(layer: Layer) -> Rule:
    edit = _edit(
        find="""
            post.to(dtype).unsqueeze(-1) * OUTPUT.unsqueeze(-2) + torch.matmul(
                comb.to(dtype).transpose(-1, -2), STREAMS
            )
        """,
        use="ops.mhc_post(OUTPUT, STREAMS, post, comb)",
        when="OUTPUT.dtype == STREAMS.dtype == dtype and OUTPUT.shape[:-1] == STREAMS.shape[:-2]",
    )
    return Rule((edit,))


# In the order in which `tune` tries them: a fused form comes after its parts.
RULES: dict[str, Callable[[Layer], Rule]] = {
    "linear": _linear,
    "attention": _attention,
    "gated_delta_rule": _gated_delta_rule,
    "causal_conv1d": _causal_conv1d,
    "rms_norm": _rms_norm,
    "gated_rms_norm": _gated_rms_norm,
    "rope": _rope,
    "swiglu": _swiglu,
    "add_rms_norm": _add_rms_norm,
    "qk_norm_rope": _qk_norm_rope,
    "mhc_pre": _mhc_pre,
    "mhc_post": _mhc_post,
}
# On an NPU each of these would stand in for a single launch of the vendor's tuned kernel.
OPT_IN_OFF_CPU = ("linear", "attention")
