"""Runs the fused LM head of TRL's trainers on `linear_log_probs`.

TRL creates a forward function for each model, and wrappers such as accelerate's keep references to
it. So we replace that function's `__code__` while the model is patched. Only two calls in it
change, and only after a trial has confirmed what TRL's kernel computes.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.core.op import OPS
from pypto_ops.formulas.operands import multiplies
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.rule import PLAN, Rule
from pypto_ops.patching.trials import on_own_thread

OP = "linear_log_probs"

_OP = torch.ops.pypto.linear_log_probs.default
# TRL's autograd function, and its test of whether to drop the masked tokens first.
_FUNCTION, _COMPACTS = "_ChunkedLogProbFunction", "_use_triton"
# The new code gets its `_Head` as the default of this keyword argument.
_HEAD = "_pypto_head"


class _Call(NamedTuple):
    """The arguments of TRL's function."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None


def _results(op: Callable[..., Sequence[Tensor]], call: _Call) -> tuple[Tensor | None, ...]:
    """Return the results of TRL's function, computed with `op`."""
    # Under autocast the op casts these. Otherwise TRL uses the dtype of the hidden states.
    weight, bias = call.weight, call.bias
    if not torch.is_autocast_enabled(call.hidden.device.type):
        weight = weight.to(call.hidden.dtype)
        bias = None if bias is None else bias.to(call.hidden.dtype)

    def at(temperature: float, details: bool) -> Sequence[Tensor]:
        settings = temperature, call.logit_scale, call.final_logit_softcapping, details
        return op(call.hidden, weight, call.targets, bias, -100, *settings)

    wanted = call.outputs
    details = any([name in wanted for name in ("entropy", "mean_logits", "is_top1")])
    log_probs, entropy, is_argmax, mean_logit = at(call.temperature, details)
    log_sum_of_squares = None
    if "log_sum_sq_probs" in wanted:
        with torch.no_grad():  # Half the temperature squares the probabilities, and renormalises.
            log_sum_of_squares = 2 * log_probs - at(call.temperature / 2, False)[0]
    return (
        log_probs,
        entropy if "entropy" in wanted else None,
        log_sum_of_squares,
        mean_logit.detach() if "mean_logits" in wanted else None,
        is_argmax if "is_top1" in wanted else None,
        None,
    )


def _takes(call: _Call) -> bool:
    factors = call.temperature, call.logit_scale, call.final_logit_softcapping or 1.0
    return (
        multiplies(call.hidden, call.weight, call.bias)
        and all([isinstance(each, int | float) and 1e-9 < each < 1e9 for each in factors])
        and call.final_logit_softcapping != 0
        and call.support_ids is None
        and call.score_ids is None
        # DeepSpeed's ZeRO-3 frees the weight between the forward and the backward pass.
        and not hasattr(call.weight, "ds_id")
    )


@on_own_thread
def _try(function: type[torch.autograd.Function]) -> None:
    """Confirm on small inputs that TRL's function agrees with `_results`."""
    numbers = torch.arange(67, dtype=torch.float32, device="cpu").square().sin()
    hidden, weight, bias = numbers[:32].view(8, 4), numbers[32:60].view(7, 4), numbers[60:]
    targets = (hidden @ weight.T + bias).argmax(-1).clamp(min=3)
    outputs = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    call = _Call(hidden, weight, bias, targets, 0.7, 4, 3.0, 1.5, outputs)
    with torch.no_grad():
        theirs, ours = function.apply(*call), _results(OPS[_OP].reference, call)
    try:
        torch.testing.assert_close(theirs, ours, rtol=1e-3, atol=1e-3)
    except AssertionError:
        raise source.Unreadable(
            "TRL's head gave different results from the op in a trial"
        ) from None


def _facts(function: type[torch.autograd.Function]) -> list[Fact]:
    names = source.parameters(function.forward)[1:]
    if not source.home(function.forward).startswith("trl.") or names != list(_Call._fields):
        raise source.Unreadable("TRL's head is not the one that the op was written for")
    _try(function)
    methods = (guards.method(function, name) for name in ("forward", "backward"))
    return [guards.NO_FUNCTION_MODE, *(fact for facts in methods for fact in facts)]


class _Head(NamedTuple):
    """What the new code calls. A deep copy of the model shares the code, so each call checks that
    its own model is patched."""

    stock_code: CodeType
    why_not: Callable[[], str | None]
    models: WeakSet[nn.Module]  # The patched models. Unpatching the last restores the old code.

    def is_on(self, model: nn.Module) -> bool:
        plan = model.__dict__.get(PLAN)
        return plan is not None and OP in plan.options.ops and not self.why_not()

    def compacts(self, model: nn.Module, device: torch.device) -> bool:
        """Tell whether to drop masked tokens first. That would synchronise an NPU, and give a
        compiled graph a data-dependent size."""
        return device.type == "cpu" and not torch.compiler.is_compiling() and self.is_on(model)

    def apply(
        self, model: nn.Module, function: type[torch.autograd.Function], *args: Any
    ) -> object:
        is_ours = self.is_on(model) and _takes(call := _Call(*args))
        if is_ours and policy.uses(OP, call.hidden, model.__dict__[PLAN].options.any_device):
            return _results(_OP, call)
        return function.apply(*args)


def _forward_of(model: nn.Module) -> FunctionType | None:
    """Return TRL's forward, wherever it is among the wrappers on this instance."""
    found: list[FunctionType] = []

    def is_trls(function: FunctionType) -> bool:
        if function.__code__.co_name == "_fused_forward" and source.home(function).startswith(
            "trl."
        ):
            found.append(function)
        return bool(found)

    return found[0] if reaches(vars(model).get("forward"), is_trls, model) else None


def _head_of(forward: FunctionType) -> _Head | None:
    return (forward.__kwdefaults__ or {}).get(_HEAD)


def _new_code(forward: FunctionType) -> CodeType:
    tree = trees.copied(source.definition(forward))
    model, swapped = source.self_name(forward), []

    def swap(node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "apply"), args, []) if name == _FUNCTION:
                swapped.append(node)
                given = ", ".join(map(ast.unparse, args))
                return source.expression(f"{_HEAD}.apply({model}, {name}, {given})", node)
            case ast.Call(ast.Name(name), [device], []) if name == _COMPACTS:
                ours = f"{_HEAD}.compacts({model}, {ast.unparse(device)})"
                return source.expression(f"{ours} or {ast.unparse(node)}", node)
        return node

    tree.body = [source.edited(line, swap) for line in tree.body]
    if not (model and swapped and inspect.isclass(forward.__globals__.get(_FUNCTION))):
        raise source.Unreadable("TRL's head is not the one that the op was written for")
    tree.args.kwonlyargs.append(ast.arg(_HEAD))
    tree.args.kw_defaults.append(None)
    return source.rebuild(forward, tree, {}).__code__


def _check_of(forward: FunctionType) -> Check:
    """Raises Unreadable if the forward has no call of TRL's function."""
    _new_code(forward)
    its_facts = guards.proven(_facts, forward.__globals__[_FUNCTION]).facts
    return Check([guards.outer_name(forward, _FUNCTION), *its_facts])


def _why_not(forward: FunctionType) -> str | None:
    if head := _head_of(forward):
        return head.why_not()
    try:
        return _check_of(forward).why(None)
    except source.Unreadable as error:
        return str(error)


def _attach(model: nn.Module, is_on: bool) -> None:
    forward = _forward_of(model)
    if forward is None:
        return
    if head := _head_of(forward):
        (head.models.add if is_on else head.models.discard)(model)
        if not head.models:
            forward.__code__ = head.stock_code
            forward.__kwdefaults__ = {
                k: v for k, v in (forward.__kwdefaults__ or {}).items() if k != _HEAD
            }
    elif is_on and _why_not(forward) is None:
        check = _check_of(forward)
        # torch.compile cannot trace a comparison of autograd functions, so it evaluates this once.
        why_not = torch.compiler.assume_constant_result(lambda: check.why(None))
        head = _Head(forward.__code__, why_not, WeakSet([model]))
        forward.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), _HEAD: head}
        forward.__code__ = _new_code(forward)


class TrlHead(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return _forward_of(module) is not None

    def obstacle(self, module: nn.Module) -> str | None:
        if (forward := _forward_of(module)) is None:
            return None
        head = _head_of(forward)
        is_on = head is not None and head.is_on(module)
        return _why_not(forward) or (
            None if is_on else "TRL's head is not patched; patch the trainer"
        )

    def why_absent(self, module: nn.Module) -> None:
        return None

    def attachment(self, module: nn.Module) -> Callable[[nn.Module, bool], None]:
        return _attach
