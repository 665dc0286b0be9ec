"""Replaces transformers' PyTorch fallbacks for the gated delta rule and its causal convolution.

transformers itself swaps these functions for the kernels of FLA and causal-conv1d, so their names
fix their meaning across releases. A trial on small inputs confirms it.
"""

import ast
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops._extras import require
from pypto_ops.formulas.operands import takes
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.formula_rules import is_named
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers.packing.documents import KEYWORD
from pypto_ops.patching.trials import on_own_thread

ops = torch.ops.pypto
_SILU = "silu", "swish"
# A log-decay this low erases the state completely, in every dtype that a model runs in.
_FORGET = -200.0


def with_documents(op: str) -> str:
    """Return the label for a call of `op` that gets its layer's `**kwargs` with the documents."""
    return f"{op} with documents"


def _is_plain(activation: object = None, dilation: int = 1, **kwargs: object) -> bool:
    is_packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
    is_understood = not is_packed or KEYWORD in kwargs
    return activation in (*_SILU, None) and dilation == 1 and is_understood


def _for_stock(more: dict[str, Any]) -> dict[str, Any]:
    """Add the documents as `seq_idx`, so that stock code either keeps them apart or raises."""
    return more | {"seq_idx": more[KEYWORD].index.int()} if KEYWORD in more else more


def _convolve(
    stock: Callable[..., Tensor], any_size: bool, x: Tensor, w: Tensor, bias: Tensor | None = None,
    activation: str | None = None, **more: Any,
) -> Tensor:  # fmt: skip
    is_taken = takes(x, w) and _is_plain(activation, **more)
    # Only our ops keep documents apart, so a packed batch uses them at any size.
    if not (is_taken and policy.uses("causal_conv1d", x, any_size or KEYWORD in more)):
        return stock(x, w, bias, activation=activation, **_for_stock(more))
    if (documents := more.get(KEYWORD)) is None:
        return ops.causal_conv1d(x, w, bias, activation is not None)
    # A new cache left-pads an input that is shorter than the convolution's kernel.
    offsets, zeros = documents.offsets, x.shape[2] - documents.index.shape[1]
    offsets = offsets + zeros * (offsets > 0) if zeros else offsets
    return ops.causal_conv1d(x, w, bias, activation is not None, offsets)


def _update(
    stock: Callable[..., Tensor], any_size: bool, x: Tensor, state: Tensor, w: Tensor,
    bias: Tensor | None = None, activation: str | None = None,
) -> Tensor:  # fmt: skip
    is_taken = takes(x, state, w) and _is_plain(activation)
    if is_taken and policy.uses("causal_conv1d_update", x, any_size):
        return ops.causal_conv1d_update(x, state, w, bias, activation is not None)
    return stock(x, state, w, bias, activation=activation)


def _update_with_silu(
    stock: Callable[..., Tensor], any_size: bool, x: Tensor, state: Tensor, w: Tensor,
    bias: Tensor | None = None, activation: str | None = None,
) -> Tensor:  # fmt: skip
    """Up to transformers 5.14, the update applies SiLU regardless of `activation`."""
    return _update(stock, any_size, x, state, w, bias, "silu")


def _delta(
    stock: Callable[..., tuple[Tensor, Tensor | None]],
    any_size: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    **more: Any,
) -> tuple[Tensor, Tensor | None]:
    is_taken = takes(q, k, v) and q.dtype == k.dtype == v.dtype and _is_plain(**more)
    if not (is_taken and policy.uses_delta_rule(v, any_size or KEYWORD in more)):
        return stock(q, k, v, g=g, beta=beta, **_for_stock(more))
    rest = beta, more.get("initial_state"), more.get("use_qk_l2norm_in_kernel", False)
    if (documents := more.get(KEYWORD)) is None:
        out, state = ops.gated_delta_rule(q, k, v, g, *rest)
        return out, state if more.get("output_final_state") else None
    runs, restarts = documents.runs
    g = g if restarts is None else g.masked_fill(restarts[..., None].to(g.device), _FORGET)
    out, state = ops.gated_delta_rule(q, k, v, g, *rest, runs.offsets)
    if not more.get("output_final_state"):
        return out, None
    # A cache continues the last document of each row.
    count = runs.offsets.shape[1] - 1
    return out, state[torch.arange(q.shape[0], device=q.device) * count + runs.index[:, -1]]


class _Declared(NamedTuple):
    op: str
    ours: Callable[..., object]
    # The shapes of the inputs for its trial.
    shapes: list[tuple[int, ...]]


_DELTA = _Declared("gated_delta_rule", _delta, [(1, 67, 2, 4)] * 3 + [(1, 67, 2)] * 2)
_UPDATE = _Declared("causal_conv1d", _update, [(2, 3, 1), (2, 3, 4), (3, 4), (3,)])
_DECLARED = {
    "torch_chunk_gated_delta_rule": _DELTA,
    "torch_recurrent_gated_delta_rule": _DELTA,
    "causal_conv1d_fn": _Declared("causal_conv1d", _convolve, [(2, 3, 7), (3, 4), (3,)]),
    "causal_conv1d_update": _UPDATE,
    "torch_causal_conv1d_update": _UPDATE._replace(ours=_update_with_silu),
}


def _trial(function: Callable[..., object], shapes: list[tuple[int, ...]], is_on: bool) -> object:
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.rand, generator=random, dtype=torch.float32, device="cpu")
    inputs = [draw(shape) - 0.5 for shape in shapes]
    if len(shapes) < 5:
        return [function(*inputs, "silu" if is_on else None), *inputs]
    inputs[3:] = inputs[3] - 0.5, inputs[4] + 0.5  # A decay's logarithm, and a rate.
    options = {"initial_state": draw(1, 2, 4, 4) if is_on else None, "output_final_state": True}
    return function(*inputs, use_qk_l2norm_in_kernel=is_on, **options)


@on_own_thread
def _compare(
    ours: Callable[..., object], stock: Callable[..., object], shapes: list[tuple[int, ...]]
) -> None:
    for is_on in (False, True):
        torch.testing.assert_close(_trial(ours, shapes, is_on), _trial(stock, shapes, is_on))


def _declared(called: object) -> _Declared | None:
    return _DECLARED.get(getattr(source.plain(called), "__name__", ""))


def _activation_facts(function: FunctionType) -> list[Fact]:
    """The facts that ACT2FN still maps to SiLU. The convolutions look it up on each call."""
    table, facts = function.__globals__.get("ACT2FN", {}), []
    for name in _SILU if "ACT2FN" in function.__code__.co_names else ():
        cls = type(table[name])
        if cls not in (nn.SiLU, require("transformers.activations").SiLUActivation):
            raise source.Unreadable(f"the {name!r} entry of ACT2FN was replaced")
        facts += [*guards.entry(table, name), *guards.plain_calls(cls)]
        facts += followed(cls.forward, Term("unknown"))
    return facts


def _prove(called: object) -> list[Fact]:
    declared, layers = _declared(called), source.layers(source.plain(called))
    assert declared is not None
    facts = [*followed(called), *_activation_facts(layers[-1])]
    ours = functools.partial(declared.ours, called, True)
    try:
        _compare(ours, layers[-1], declared.shapes)
    except (AssertionError, RuntimeError, TypeError):
        raise source.Unreadable(f"{layers[-1].__name__} has an unknown formula") from None
    return facts


def check_of(called: object) -> Check:
    """Return the check that one of these functions computes what its name says."""
    if _declared(called) is None:
        return Check([guards.never(f"{getattr(called, '__name__', called)} is not transformers'")])
    return guards.proven(_prove, called)


class _StandIns(Rule):
    def concerns(self, module: nn.Module) -> bool:
        return is_named(module, "GatedDeltaNet")

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        if not isinstance(node, ast.Call):
            return None
        callee = copy.read(node.func)
        if (declared := _declared(callee.value)) is None or declared.op != self.op:
            return None
        has_keywords = any(each.arg is None for each in node.keywords)
        used = [self.op, *[with_documents(self.op)] * has_keywords]
        facts = *callee.needs, *check_of(callee.value).facts
        ours = functools.partial(declared.ours, callee.value, copy.choice.options.any_device)
        node.func = copy.instead(node.func, ours, used, facts)
        return node


class DeltaRule(_StandIns):
    op = "gated_delta_rule"


class Convolution(_StandIns):
    op = "causal_conv1d"

    def obstacle(self, module: nn.Module) -> str | None:
        activation = getattr(module, "activation", None)
        is_other = isinstance(activation, str) and activation not in _SILU
        return f"its activation is {activation!r}" if is_other else None
