"""Stand-ins for functions that are known by what they are declared to be, not by their graph."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from pypto_ops._extras import require
from pypto_ops.ops.attention import LARGEST_HEAD
from pypto_ops.patching import guards, masks, source
from pypto_ops.patching.documents import KEYWORD, PACKING
from pypto_ops.patching.formulas import TAKEOVERS, Takeover
from pypto_ops.patching.guards import takes
from pypto_ops.patching.packing import RECURRENT_OPS
from pypto_ops.patching.patterns import Options

ops, _SDPA = torch.ops.pypto, torch._C._nn.scaled_dot_product_attention
# From this many keys on, decoding beats separate launches on the NPU's cost model.
NPU_DEFAULT_KEYS = 8192


class Interfaces:
    """transformers' table of attention functions, with `ours` in place of the one for SDPA."""

    def __init__(self, table: Any) -> None:
        self.stock = require("transformers.integrations.sdpa_attention").sdpa_attention_forward
        self.table, self.ours = table, self.stock

    def get_interface(self, *args: Any) -> Any:
        return self.ours if (found := self.table.get_interface(*args)) is self.stock else found

    def __getitem__(self, name: str) -> Any:
        return self.ours if self.table[name] is self.stock else self.table[name]


def _is_default(rows: Tensor, key: Tensor) -> bool:
    """Tell whether `attention` runs unasked. `rows` is the query or its mask."""
    if key.is_cpu or torch.is_grad_enabled():
        return key.is_cpu
    return rows.shape[-2] == 1 and key.shape[-2] >= NPU_DEFAULT_KEYS


def _attend(
    options: Options, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: Any = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if (packed := masks.packed_in(attn_mask)) is None:
        attn_mask = masks.plain(attn_mask)
    if (
        takes(query, key, value)
        and query.dim() == key.dim() == 4
        and (options.any_device or packed is not None or _is_default(query, key))
    ):
        batch, heads, _, size = query.shape
        fits = key.shape[:-1] == value.shape[:-1] and key.shape[0] == batch
        fits = fits and (enable_gqa or key.shape[1] == heads) and dropout_p == 0
        fits = fits and type(query) in guards.PLAIN_TENSORS
        is_packed = packed is not None and packed.fits(query, key)
        fits = fits and (is_packed or attn_mask is None or guards.is_ordinary(attn_mask))
        if fits and size <= LARGEST_HEAD and value.shape[3] <= LARGEST_HEAD:
            if packed is not None and is_packed:
                out = packed.attend(query, key, value, scale)
            else:
                out = ops.attention(query, key, value, attn_mask, is_causal, scale)
            # SDPA orders its result's axes like the query's, and code may rely on that to view it.
            is_laid_out = options.any_layout or query.stride(1) < query.stride(2)
            return out if is_laid_out else out.contiguous()
    named = {"scale": scale, "enable_gqa": enable_gqa}
    return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, **named)


def _groups_heads(options: Options, stock: Any, mask: Any, key: Tensor, *rest: Any) -> bool:
    is_ours = options.any_device or key.is_cpu or (mask is not None and _is_default(mask, key))
    return is_ours or masks.packed_in(mask) is not None or stock(mask, key, *rest)


def _is_plain(activation: Any = None, dilation: int = 1, **kwargs: Any) -> bool:
    is_packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
    is_understood = not is_packed or KEYWORD in kwargs
    return activation in ("silu", "swish", None) and dilation == 1 and is_understood


def _for_stock(more: dict[str, Any]) -> dict[str, Any]:
    """Name the documents so that transformers keeps them apart, or raises."""
    return more | {"seq_idx": more[KEYWORD].index.int()} if KEYWORD in more else more


def _convolve(
    stock: Any, x: Tensor, w: Tensor, bias: Any = None, activation: Any = None, **more: Any
) -> Tensor:
    if not (takes(x, w) and _is_plain(activation, **more)):
        return stock(x, w, bias, activation=activation, **_for_stock(more))
    if (documents := more.get(KEYWORD)) is None:
        return ops.causal_conv1d(x, w, bias, activation is not None)
    # A new cache puts zeros in front of fewer tokens than there are taps.
    offsets, zeros = documents.offsets, x.shape[2] - documents.index.shape[1]
    offsets = offsets + zeros * (offsets > 0) if zeros else offsets
    return ops.causal_conv1d(x, w, bias, activation is not None, offsets)


def _update(
    stock: Any, x: Tensor, state: Tensor, w: Tensor, bias: Any = None, activation: Any = None
) -> Tensor:
    if takes(x, state, w) and _is_plain(activation):
        return ops.causal_conv1d_update(x, state, w, bias, activation is not None)
    return stock(x, state, w, bias, activation=activation)


def _delta(stock: Any, q: Tensor, k: Tensor, v: Tensor, g: Any, beta: Any, **more: Any) -> Any:
    if not (takes(q, k, v) and q.dtype == k.dtype == v.dtype and _is_plain(**more)):
        return stock(q, k, v, g=g, beta=beta, **_for_stock(more))
    args = q, k, v, g, beta, more.get("initial_state"), more.get("use_qk_l2norm_in_kernel", False)
    documents = more.get(KEYWORD)
    out, state = ops.gated_delta_rule(*args, *(() if documents is None else (documents.offsets,)))
    if not more.get("output_final_state"):
        return out, None
    if documents is not None:  # A cache continues the last document of each row.
        count = documents.offsets.shape[1] - 1
        state = state[torch.arange(q.shape[0], device=q.device) * count + documents.index[:, -1]]
    return out, state


def _if_packed(ours: Any, stock: Any, *args: Any, **more: Any) -> Any:
    return (ours if KEYWORD in more else stock)(*args, **more)


# transformers swaps each of these for the kernel of FLA or causal-conv1d, so the name fixes its
# meaning from one release to the next. A trial confirms that, on inputs of these shapes.
_DELTA = "gated_delta_rule", _delta, [(1, 67, 2, 4)] * 3 + [(1, 67, 2)] * 2
_DECLARED: dict[str, tuple[str, Any, list[Any]]] = {
    "torch_chunk_gated_delta_rule": _DELTA,
    "torch_recurrent_gated_delta_rule": _DELTA,
    "causal_conv1d_fn": ("causal_conv1d", _convolve, [(2, 3, 7), (3, 4), (3,)]),
    "causal_conv1d_update": ("causal_conv1d", _update, [(2, 3, 1), (2, 3, 4), (3, 4), (3,)]),
}


@torch.autocast("cpu", enabled=False)
def _trial(function: Any, shapes: list[Any], is_on: bool) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.rand, generator=random, dtype=torch.float32, device="cpu")
    inputs = [draw(shape) - 0.5 for shape in shapes]
    if len(shapes) < 5:
        return [function(*inputs, "silu" if is_on else None), *inputs]
    inputs[3:] = inputs[3] - 0.5, inputs[4] + 0.5  # A decay's logarithm, and a rate.
    options = {"initial_state": draw(1, 2, 4, 4) if is_on else None, "output_final_state": True}
    return function(*inputs, use_qk_l2norm_in_kernel=is_on, **options)


def stand_in(called: Any, options: Options) -> tuple[set[str], Any] | None:
    """Return the ops for a function, and what to call in that function's place."""
    if called is _SDPA and "attention" in options.ops:
        return {"attention"}, functools.partial(_attend, options)
    if not inspect.isfunction(source.plain(called)):
        return None
    function = inspect.unwrap(source.plain(called), stop=source.is_foreign)
    op, ours, shapes = _DECLARED.get(function.__name__, ("none", None, []))
    if function.__name__ == "use_gqa_in_sdpa" and "attention" in options.ops:
        # `attention` never needs its keys repeated.
        return set(), functools.partial(_groups_heads, options, called)
    # Documents stay apart only if both ops keep them so. So either brings the other, for them.
    is_brought = op in RECURRENT_OPS and not RECURRENT_OPS.isdisjoint(options.ops)
    if not (op in options.ops or is_brought) or source.is_foreign(function):
        return None
    ours = functools.partial(ours, called)
    try:
        for is_on in (False, True):
            torch.testing.assert_close(_trial(ours, shapes, is_on), _trial(function, shapes, is_on))
    except (AssertionError, RuntimeError, TypeError):
        return None
    if op in options.ops:
        return {op}, ours
    return {PACKING}, functools.partial(_if_packed, ours, called)


# A hyper-connection has a loop and no declared meaning, so it and its norm are known by digests.
_DIGESTS = {"ad58939fc84dfb32", "06c949cb35981d03", "b9db78ac9415eb99", "7b217aaa73bec537"}
_NORMS: dict[type, Any] = {}


def _why_not_mhc_pre(module: Any) -> str | None:
    if {*map(source.forward_digest, (module, module.input_norm))} - _DIGESTS:
        return "its code has an unknown formula"
    cls = guards.stock_class(module.input_norm)
    why = guards.why_call(module.input_norm, _NORMS.setdefault(cls, (cls, cls.forward)))
    return why and f"its input_norm {why}"


def _mhc_pre(self: Any, streams: Any = None, **named: Any) -> Any:
    known = _NORMS.get(guards.stock_class(norm := self.input_norm))
    if not (known and takes(streams, self.fn)) or guards.why_call(norm, known):
        return NotImplemented
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    weights = self.fn, self.base, self.scale
    return ops.mhc_pre(streams, *weights, self.hc_sinkhorn_iters, self.hc_eps, eps)


def _is_hyper_connection(module: Any) -> bool:
    return hasattr(module, "hc_sinkhorn_iters") and hasattr(module, "input_norm")


TAKEOVERS.append(Takeover("mhc_pre", _is_hyper_connection, _why_not_mhc_pre, _mhc_pre))
