"""Stand-ins for transformers' fallbacks for the gated delta rule and its convolution.

transformers swaps each of these for the kernel of FLA or causal-conv1d, so its name fixes its
meaning from one release to the next. A trial on small inputs confirms that.
"""

import ast
import functools
from collections.abc import Callable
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
# With a log-decay this low, nothing of the state is left in any dtype that a model runs in.
_FORGET = -200.0


def with_documents(op: str) -> str:
    """Return the mark for a call of `op` that gets the keywords of its layer, and so documents."""
    return f"{op} with documents"


def _is_plain(activation: Any = None, dilation: int = 1, **kwargs: Any) -> bool:
    is_packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
    is_understood = not is_packed or KEYWORD in kwargs
    return activation in (*_SILU, None) and dilation == 1 and is_understood


def _for_stock(more: dict[str, Any]) -> dict[str, Any]:
    """Name the documents so that transformers keeps them apart, or raises."""
    return more | {"seq_idx": more[KEYWORD].index.int()} if KEYWORD in more else more


def _convolve(
    stock: Any, any_size: bool, x: Tensor, w: Tensor, bias: Any = None, activation: Any = None,
    **more: Any,
) -> Tensor:  # fmt: skip
    is_taken = takes(x, w) and _is_plain(activation, **more)
    # Only our ops keep documents apart, so those get them at any size.
    if not (is_taken and policy.uses("causal_conv1d", x, any_size or KEYWORD in more)):
        return stock(x, w, bias, activation=activation, **_for_stock(more))
    if (documents := more.get(KEYWORD)) is None:
        return ops.causal_conv1d(x, w, bias, activation is not None)
    # A new cache puts zeros in front of fewer tokens than there are taps.
    offsets, zeros = documents.offsets, x.shape[2] - documents.index.shape[1]
    offsets = offsets + zeros * (offsets > 0) if zeros else offsets
    return ops.causal_conv1d(x, w, bias, activation is not None, offsets)


def _update(
    stock: Any, any_size: bool, x: Tensor, state: Tensor, w: Tensor, bias: Any = None,
    activation: Any = None,
) -> Tensor:  # fmt: skip
    is_taken = takes(x, state, w) and _is_plain(activation)
    if is_taken and policy.uses("causal_conv1d_update", x, any_size):
        return ops.causal_conv1d_update(x, state, w, bias, activation is not None)
    return stock(x, state, w, bias, activation=activation)


def _update_with_silu(
    stock: Any, any_size: bool, x: Tensor, state: Tensor, w: Tensor, bias: Any = None,
    activation: Any = None,
) -> Tensor:  # fmt: skip
    """Up to transformers 5.14, the update applies SiLU whatever it is told."""
    return _update(stock, any_size, x, state, w, bias, "silu")


def _delta(
    stock: Any, any_size: bool, q: Tensor, k: Tensor, v: Tensor, g: Any, beta: Any, **more: Any
) -> Any:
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
    ours: Callable[..., Any]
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


def _trial(function: Any, shapes: list[Any], is_on: bool) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.rand, generator=random, dtype=torch.float32, device="cpu")
    inputs = [draw(shape) - 0.5 for shape in shapes]
    if len(shapes) < 5:
        return [function(*inputs, "silu" if is_on else None), *inputs]
    inputs[3:] = inputs[3] - 0.5, inputs[4] + 0.5  # A decay's logarithm, and a rate.
    options = {"initial_state": draw(1, 2, 4, 4) if is_on else None, "output_final_state": True}
    return function(*inputs, use_qk_l2norm_in_kernel=is_on, **options)


@on_own_thread
def _compare(ours: Any, stock: Any, shapes: list[Any]) -> None:
    for is_on in (False, True):
        torch.testing.assert_close(_trial(ours, shapes, is_on), _trial(stock, shapes, is_on))


def _declared(called: Any) -> _Declared | None:
    return _DECLARED.get(getattr(source.plain(called), "__name__", ""))


def _activation_facts(function: Any) -> list[Fact]:
    """The convolutions look their activation up by a name that only the call gives."""
    table, facts = function.__globals__.get("ACT2FN"), []
    for name in _SILU if "ACT2FN" in function.__code__.co_names else ():
        cls = type(table[name])
        if cls not in (nn.SiLU, require("transformers.activations").SiLUActivation):
            raise source.Unreadable(f"the {name!r} entry of ACT2FN was replaced")
        facts += [*guards.entry(table, name), *guards.plain_calls(cls)]
        facts += followed(cls.forward, Term("unknown"))
    return facts


def _prove(called: Any) -> list[Fact]:
    declared, layers = _declared(called), source.layers(source.plain(called))
    assert declared is not None
    facts = [*followed(called), *_activation_facts(layers[-1])]
    ours = functools.partial(declared.ours, called, True)
    try:
        _compare(ours, layers[-1], declared.shapes)
    except (AssertionError, RuntimeError, TypeError):
        raise source.Unreadable(f"{layers[-1].__name__} has an unknown formula") from None
    return facts


def check_of(called: Any) -> Check:
    """Return the check under which one of these functions means what its name says."""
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
