"""What each op computes. Wherever code computes the same, `patch` puts the op."""

import math as math
from collections.abc import Callable
from itertools import product, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops.ops._common import widen as widen
from pypto_ops.ops.rms_norm import STYLES
from pypto_ops.patching.guards import PLAIN_TENSORS as PLAIN_TENSORS
from pypto_ops.patching.guards import takes

# `builtin` has torch's own functions, even where another library has replaced those of `F`.
ops, F, builtin = torch.ops.pypto, torch.nn.functional, torch._C._nn

# In the order in which `tune` tries them: a fused form comes after its parts.
OPS = ["linear", "attention", "gated_delta_rule", "causal_conv1d", "rms_norm", "gated_rms_norm"]
OPS += ["rope", "swiglu", "geglu", "add_rms_norm", "qk_norm_rope", "mhc_pre", "mhc_post"]
OPS += ["quantized_linear", "moe_experts", "moe_route", "filter_logits", "growing_cache", "blocks"]
# On an NPU each of these would stand in for a single launch of the vendor's tuned kernel.
OPT_IN_OFF_CPU = ["linear", "attention", "filter_logits"]
# Only our `attention` reads a growing cache in place.
OPT_IN_OFF_CPU += ["growing_cache"]

# Shorthands, each with its spellings. These agree in dtype, and may differ in their rounding.
SPELLINGS = {
    "wide(x)": "widen(x) or x.float() or x.to(torch.float32) or x.type(torch.float32)",
    "narrow(y, x)": "y.to(x.dtype) or y.type_as(x) or y.type(x.dtype) or y.to(x)",
    "variance(x, eps)": "(x * x or x**2 or x.square()).mean(-1, True) + eps",
    "inverse(x, eps)": "variance(x, eps).rsqrt() or variance(x, eps) ** -0.5",
    "scaled(y, x, eps)": "y * inverse(x, eps) or y / variance(x, eps).sqrt()",
    "wide_unit(x, eps)": "scaled(wide(x) or x, wide(x), eps)",
    "unit(x, eps)": "narrow(wide_unit(x, eps), x) or x * narrow(inverse(wide(x), eps), x)"
    " or scaled(x, x, eps)",
    "cast_first(x, w, eps)": "w * unit(x, eps) or scaled(w * x, x, eps)",
    "cast_last(x, w, eps)": "narrow(wide_unit(x, eps) * (wide(w) or w), x)",
    "one_plus(x, w, eps)": "narrow(wide_unit(x, eps) * (1 + wide(w)), x)",
    "width(x)": "x.shape[-1] or x.size(-1)",
    "halves(x)": "torch.cat((-x[..., width(x) // 2 :], x[..., : width(x) // 2]), -1)",
    # Not a spelling of `halves`: it cuts an odd width elsewhere.
    "chunks(x)": "torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1)",
    "pairs(x)": "torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)",
    "turned(x, c, s)": "x * c + halves(x) * s",
    "part_turned(x, c, s)": "torch.cat((turned(x[..., : width(c)], c, s), x[..., width(c) :]), -1)",
    "wide_turned(x, c, s)": "wide(x) * c + wide(pairs(x)) * s",
    "rest(x, n)": "x[..., :-n] or x.split((width(x) - n, n), -1)[0]",
    "last(x, n)": "x[..., -n:] or x.split((width(x) - n, n), -1)[1]",
    "tanh_gelu(x)": "0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())",
    "silu(x)": "F.silu(x) or x * x.sigmoid()",
}


class Formula(NamedTuple):
    """Code that computes `maths` becomes `use if when else maths`. Its free names are operands."""

    op: str
    maths: str
    use: str
    when: str


class Takeover(NamedTuple):
    """An op that stands in for a whole layer, which it knows by something other than its maths."""

    op: str
    # Whether a module is of the kind that the op is for; and why it cannot use the op, or None.
    concerns: Callable[[Any], bool]
    obstacle: Callable[[Any], str | None]
    # Takes the module and its forward's arguments. NotImplemented leaves the call to that forward.
    forward: Callable[..., Any]
    # Called with True once a module is patched or copied, and with False before it is unpatched.
    attach: Callable[[Any, bool], None] | None = None
    # The method that `forward` stands in for. A module takes one op for each method.
    method: str = "forward"


TAKEOVERS: list[Takeover] = []


def is_size(number: Any) -> bool:
    return isinstance(number, (float, int)) and 0 <= number <= torch.finfo(torch.float32).max


def alike(a: Tensor, b: Tensor) -> bool:
    return takes(a, b) and a.shape == b.shape


def norms(x: Tensor, w: Tensor, eps: float) -> bool:
    return takes(x, w) and w.shape == (x.shape[-1],) and w.device == x.device and is_size(eps)


def turns(x: Tensor, cos: Tensor, sin: Tensor, count: int) -> bool:
    """Tell whether `rope` turns `count` channels of `x` by these tables."""
    if not (takes(x) and alike(cos, sin) and cos.shape[-1:] == (count,) and cos.dim() <= x.dim()):
        return False
    pairs = zip(cos.shape[-2::-1], x.shape[-2::-1], strict=False)
    return count % 2 == 0 and count <= x.shape[-1] and all([m == 1 or m == n for m, n in pairs])


def _qk_norm_rope(style: str, turn: str, move: str) -> Formula:
    """The heads are moved in front of the tokens before their norm, or after it by `move`."""
    tables = "cos.unsqueeze({0}), sin.unsqueeze({0})".format
    ours, count = tables(2 if move else 1), "q.shape[-1]" if turn == "turned" else "cos.shape[-1]"
    fits = (f"norms({x}, {x}_w, {x}_eps) and turns({x}, {ours}, {count})" for x in "qk")
    return Formula(
        "qk_norm_rope",
        ", ".join(f"{turn}({style}({x}, {x}_w, {x}_eps){move}, {tables(1)})" for x in "qk"),
        f"[x{move} for x in ops.qk_norm_rope(q, k, q_w, k_w, {ours}, q_eps, {style!r})]",
        " and ".join(("q_eps == k_eps", "q.shape[-1] == k.shape[-1]", *fits)),
    )


_TURNS = {"halves": False, "chunks": False, "pairs": True}
# Each is a Formula's fields. They are tried in this order, so a formula comes before its parts.
FORMULAS = [
    *starmap(_qk_norm_rope, product(STYLES, ("turned", "part_turned"), (".transpose(1, 2)", ""))),
    # A second result with `:=` is a value on the way to the first, which later code reads too.
    *(("add_rms_norm", f"{style}(x + y, w, eps), (shared := x + y)",
       f"ops.add_rms_norm(x, y, w, eps, {style!r})", "alike(x, y) and norms(x, w, eps)")
      for style in STYLES[::-1]),
    ("gated_rms_norm", "narrow(w * unit(x, eps) * silu(wide(gate)), x)",
     "ops.gated_rms_norm(x, gate, w, eps)", "alike(x, gate) and norms(x, w, eps)"),
    *(("rms_norm", f"{style}(x, w, eps)", f"ops.rms_norm(x, w, eps, {style!r})", "norms(x, w, eps)")
      for style in STYLES[::-1]),
    ("rms_norm", "unit(x, eps)", "ops.rms_norm(x, None, eps)", "takes(x) and is_size(eps)"),
    ("rms_norm", "F.rms_norm(x, shape, w, eps)",
     "ops.rms_norm(x, w, 2**-23 if eps is None else eps, 'cast_last')",
     "norms(x, w, eps or 0) and w.dtype == x.dtype != torch.float64 and tuple(shape) == w.shape"),
    *(("rope", f"torch.cat((x[..., :n] * cos + {turn}(x[..., :n]) * sin, x[..., n:]), -1)",
       f"ops.rope(x, cos, sin, {flag})", "turns(x, cos, sin, n)") for turn, flag in _TURNS.items()),
    *(("rope", f"x * cos + {turn}(x) * sin", f"ops.rope(x, cos, sin, {flag})",
       "turns(x, cos, sin, x.shape[-1])") for turn, flag in _TURNS.items()),
    ("rope", "torch.cat((rest(x, n), narrow(wide_turned(last(x, n), cos, sin), x)), -1)",
     "ops.rope(x, cos, sin, True, x.shape[-1] - n).to(x.dtype)", "turns(x, cos, sin, n)"),
    ("rope", "wide_turned(x, cos, sin)", "ops.rope(x, cos, sin, True)",
     "turns(x, cos, sin, x.shape[-1]) and cos.dtype == torch.float32"),
    ("rope", "torch.cat((a * cos - b * sin, b * cos + a * sin), -1)",
     "ops.rope(*[torch.cat(pair, -1) for pair in ((a, b), (cos, cos), (sin, sin))])",
     "alike(a, b) and turns(a, cos, sin, a.shape[-1])"),
    ("swiglu", "silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)",
     "ops.swiglu(gate, up, limit)", "alike(gate, up) and is_size(limit)"),
    ("swiglu", "silu(gate) * up", "ops.swiglu(gate, up)", "alike(gate, up)"),
    ("geglu", "F.gelu(gate, approximate=how) * up", "ops.geglu(gate, up, how)", "alike(gate, up)"),
    ("geglu", "tanh_gelu(gate) * up", "ops.geglu(gate, up, 'tanh')", "alike(gate, up)"),
    ("mhc_post",
     "post.to(dtype).unsqueeze(-1) * x.unsqueeze(-2) + comb.to(dtype).transpose(-1, -2) @ streams",
     "ops.mhc_post(x, streams, post, comb)",
     "takes(x, streams, post, comb) and x.dtype == streams.dtype == dtype and x.shape[:-1] == "
     "post.shape[:-1] and streams.shape[:-1] == post.shape == comb.shape[:-1]"),
    ("linear", "builtin.linear(x, w, bias)", "ops.linear(x, w, bias)",
     "takes(x, w) and (any_device or x.is_cpu) and type(w) in PLAIN_TENSORS and w.dim() == 2"
     " and (bias is None or (takes(bias) and bias.shape == w.shape[:1]))"),
]  # fmt: skip
