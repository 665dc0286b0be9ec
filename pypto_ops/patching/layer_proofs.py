"""Proves that a decoder layer computes what the block ops do.

Norms, products, the MLP and RoPE are read as formulas. The code that joins them branches and talks
to the cache, so it is known by its digest, in whichever class it stands.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pypto_ops._extras import require
from pypto_ops.ops.rms_norm import STYLES
from pypto_ops.patching import declared, guards, patterns, source
from pypto_ops.patching.formulas import Formula
from pypto_ops.patching.graph import BYPASS, Reader, Term
from pypto_ops.patching.patterns import Options
from pypto_ops.patching.plan import declared_class
from pypto_ops.patching.source import Unreadable

# Qwen3.5-MoE's, Llama's and Qwen3.5's.
_LAYERS = {"fdfdc848880cfa69", "608094661e38b80e", "6238b6477d8cd2e6"}
# Whether each has head norms, and a gate.
_ATTENTIONS = {
    "edbaee5c05b56fdb": (False, False),  # Llama
    "924e26073e47909a": (False, False),  # Qwen2
    "724b55300672cd05": (False, False),  # Mistral
    "990460f22aaade32": (True, False),  # Qwen3
    "643d41e609e15e16": (True, True),  # Qwen3.5
}
_SDPA = "0d00b9d3f459d7fd"
_DELTA = "a3cd1660e137593c"
_DELTA_HELPERS = {
    "apply_mask_to_padding_states": "aef1308e0d755e78",
    "causal_conv1d_forward": "3bd9e9528652d0a6",
}
# Those of `update_recurrent_state` in Cache and LinearAttentionLayer, which copy into the state.
CACHE_UPDATE, STATE_UPDATE = "0644867136160657", "54eb3c67e9541dd0"

ATTENTION_PRODUCTS = "q_proj", "k_proj", "v_proj", "o_proj"
DELTA_PRODUCTS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"
MLP_PRODUCTS = "gate_proj", "up_proj", "down_proj"


@dataclass
class Half:
    """What was found about half of a layer: a norm, and the child `name` that follows it."""

    name: str
    # The modules that are not called, by their paths, with their classes and forwards.
    bypassed: dict[tuple[str, ...], Any] = field(default_factory=dict)
    # The same for the child's linear layers, by their names.
    products: dict[str, Any] = field(default_factory=dict)
    # The rest of what reading assumed, as a test of the layer.
    holds: Callable[[Any], Any] = bool
    style: str = ""
    # For each norm, the attribute that holds its eps.
    eps: dict[str, str] = field(default_factory=dict)
    has_head_norms: bool = False
    is_gated: bool = False
    turns_part: bool = False
    # The globals of the child's forward.
    scope: dict[str, Any] = field(default_factory=dict)


class _Prover:
    def __init__(self, layer: nn.Module, name: str) -> None:
        self.layer, self.half = layer, Half(name)
        self.child = layer._modules[name]
        self.tests: dict[str, None] = {}
        self.names: dict[str, Any] = {"_pypto_guards": guards}
        cls = declared_class(type(self.child))
        self.half.bypassed[(name,)] = cls, cls.forward
        self.digest = source.stock_digest(cls.forward)
        self.scope = self.half.scope = getattr(inspect.unwrap(cls.forward), "__globals__", {})

    def read(self, code: str, maths: str, *names: str) -> dict[str, Term] | None:
        """Return the operands with which `code` is `maths`. Both call those in `names` the same."""
        given = {name: Term("unknown") for name in names}
        owner = {"self": Term("known", fact=self.layer, path="self")}
        value = Reader(self.scope, owner | given).read(source.expression(code))
        graph, operands = patterns.pattern(Formula("", maths, "", ""))
        bound = {operands[name]: given[name] for name in names}
        for met, covered in patterns.matches(graph, value, (bound, ())):
            for part in (*covered, *met.values()):
                for need in part.needs:
                    self.assume(*need)
            return {name: met[operand] for name, operand in operands.items()}
        return None

    def assume(self, path: str, test: str, known: Any) -> None:
        steps = tuple(path.split(".")[1:])
        if test != BYPASS:
            name = next((k for k, v in self.names.items() if v is known), f"_{len(self.names)}")
            self.names[name] = known
            self.tests[test.format(path=path, known=name)] = None
        elif issubclass(known[0], nn.Linear):
            self.half.products[steps[-1]] = known
        else:
            self.half.bypassed[steps] = known

    def _own_operands(self, path: str, found: dict[str, Term] | None) -> bool:
        """Tell whether a norm's weight and eps are its own attributes, and note the latter."""
        if not found or found["w"].path != f"self.{path}.weight":
            return False
        owner, _, self.half.eps[path.rpartition(".")[2]] = str(found["eps"].path).rpartition(".")
        return owner == f"self.{path}"

    def norm(self, path: str) -> None:
        for style in [self.half.style] if self.half.style else STYLES[::-1]:
            if self._own_operands(path, self.read(f"self.{path}(x)", f"{style}(x, w, eps)", "x")):
                self.half.style = style
                return
        raise Unreadable(f"its {path} is not a norm that the blocks compute")

    def gated_norm(self, path: str) -> None:
        maths = "narrow(w * unit(x, eps) * silu(wide(gate)), x)"
        if not self._own_operands(path, self.read(f"self.{path}(x, gate)", maths, "x", "gate")):
            raise Unreadable(f"its {path} is not a norm that the blocks compute")

    def products(self, names: tuple[str, ...]) -> None:
        for name in names:
            path = f"self.{self.half.name}.{name}"
            found = self.read(f"{path}(x)", "builtin.linear(x, w, b)", "x")
            paths = found and (found["w"].path, found["b"].path)
            if paths != (f"{path}.weight", f"{path}.bias") or name not in self.half.products:
                raise Unreadable(f"its {self.half.name}.{name} is not a plain linear layer")
        self.half.products = {name: self.half.products[name] for name in names}

    def done(self) -> Half:
        # The names of the model's own file are looked up on each call, as stock code does.
        code = f"lambda {', '.join(self.names)}: lambda self: {' and '.join(self.tests) or True}"
        self.half.holds = eval(code, self.scope)(**self.names)
        return self.half


def _attention(prover: _Prover) -> None:
    half = prover.half
    half.has_head_norms, half.is_gated = _ATTENTIONS[str(prover.digest)]
    prover.products(ATTENTION_PRODUCTS)
    for name in ("q_norm", "k_norm") if half.has_head_norms else ():
        prover.norm(f"self_attn.{name}")
    for turn in ("turned", "part_turned"):
        maths = ", ".join(f"{turn}({x}, cos.unsqueeze(1), sin.unsqueeze(1))" for x in "qk")
        if prover.read("apply_rotary_pos_emb(q, k, cos, sin)", maths, "q", "k", "cos", "sin"):
            half.turns_part = turn == "part_turned"
            return
    raise Unreadable("its rotary embedding is not one that the blocks compute")


@functools.cache
def _is_declared(function: Any) -> bool:
    return bool(declared.stand_in(function, Options(("gated_delta_rule", "causal_conv1d"))))


def _delta(prover: _Prover) -> None:
    prover.products(DELTA_PRODUCTS)
    prover.gated_norm("linear_attn.norm")
    named = {"causal_conv1d_update": None, "torch_recurrent_gated_delta_rule": None}
    for name, digest in (named | _DELTA_HELPERS).items():
        function = prover.scope.get(name)
        if not (source.stock_digest(function) == digest if digest else _is_declared(function)):
            raise Unreadable(f"{name} has an unknown formula")
        prover.assume(name, "{path} is {known}", function)


def mixer_name(layer: Any) -> str | None:
    """Return the name of a known layer's attention or delta rule, or None for any other module."""
    children = layer._modules
    if not children.keys() >= {"input_layernorm", "post_attention_layernorm", "mlp"}:
        return None
    name = "linear_attn" if vars(layer).get("block_type") == "linear_attention" else "self_attn"
    if (
        name not in children
        or source.stock_digest(declared_class(type(layer)).forward) not in _LAYERS
    ):
        return None
    digest = source.stock_digest(declared_class(type(children[name])).forward)
    return name if digest in (_ATTENTIONS if name == "self_attn" else [_DELTA]) else None


def first_half(layer: nn.Module) -> Half:
    """Raises Unreadable, with the reason, unless the blocks compute the layer up to its MLP."""
    prover = _Prover(layer, str(mixer_name(layer)))
    if type(prover.child).__call__ is not nn.Module.__call__:
        raise Unreadable(f"its {prover.half.name} has a __call__ of its own")
    prover.norm("input_layernorm")
    (_attention if prover.half.name == "self_attn" else _delta)(prover)
    return prover.done()


def second_half(layer: nn.Module) -> Half | None:
    """Return None for an MLP that is not `mlp_block`'s, such as a mixture of experts."""
    prover = _Prover(layer, "mlp")
    gate, up = (f"builtin.linear(x, {name}, {name}_bias)" for name in MLP_PRODUCTS[:2])
    maths = f"builtin.linear(silu({gate}) * {up}, down_proj, down_proj_bias)"
    found = prover.read("self.mlp(x)", maths, "x")
    own = {name: f"self.mlp.{name}.weight" for name in MLP_PRODUCTS}
    own |= {f"{name}_bias": f"self.mlp.{name}.bias" for name in MLP_PRODUCTS}
    if not found or any(found[operand].path != path for operand, path in own.items()):
        return None
    try:
        prover.products(MLP_PRODUCTS)
        prover.norm("post_attention_layernorm")
    except Unreadable:
        return None
    return prover.done()


@functools.cache
def stock_sdpa() -> Any:
    """Return transformers' function for SDPA, if it does no more than `attention` would."""
    function = require("transformers.integrations.sdpa_attention").sdpa_attention_forward
    return function if source.stock_digest(function) == _SDPA else None
