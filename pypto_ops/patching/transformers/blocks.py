"""Runs decoder layers on `decoder_layers`, when they decode a few tokens from a cache.

A model's loop over its layers hands them to a `_Stack`, which gathers as many as it can into one
call. A layer that must be called, as for a hook of its own, still runs on the op by itself.
"""

import ast
import copy as copying
from typing import Any

from torch import Tensor, nn

from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import PLAN, Options, Replacement, Rule
from pypto_ops.patching.transformers import joints, layer_operands, layer_proofs, upstream
from pypto_ops.patching.transformers.layer_proofs import Half
from pypto_ops.patching.transformers.layer_runs import OP, Proofs, Run, suits

# Marks the loop over the layers. Unlike an op, it is not chosen or reported.
_LOOP = "the loop over decoder layers"
# The layers that the op was written for. Where their code is unknown, the report says so.
_FAMILIES = "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"
_LAYERS = {f"{family}DecoderLayer" for family in (*_FAMILIES, "Qwen3_5", "Qwen3_5Moe")}
_MASK = "attention_mask"


class _Forward:
    """Stands in for the forward of one layer."""

    def __init__(self, proofs: Proofs) -> None:
        self.proofs = proofs

    def __call__(self, layer: Any, x: Any = None, /, *more: Any, **keywords: Any) -> Any:
        if more or not suits(x):
            return NotImplemented
        run = Run(x, keywords, self.proofs.cache_name)
        out = run.finish() if run.add(layer, self.proofs, keywords.get(_MASK), False) else None
        return NotImplemented if out is None else out


def _proofs_of(layer: Any) -> Proofs | None:
    try:
        whole = layer.__dict__[PLAN].methods["forward"].whole
    except (AttributeError, KeyError):
        return None
    return whole.proofs if type(whole) is _Forward else None


class _Stack:
    """Stands in for each call of a layer in one pass of the loop, and puts it off if it can."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self.calls: list[tuple[Any, dict[str, Any]]] = []

    def call(self, layer: Any, x: Tensor, /, **keywords: Any) -> Tensor:
        """Return the hidden states that go into the layers which were put off, if any were."""
        proofs, mask = _proofs_of(layer), keywords.get(_MASK)
        if not (proofs and self.run and self.run.add(layer, proofs, mask, True)):
            x = self.finish(x)
            run = Run(x, keywords, proofs.cache_name) if proofs and suits(x) else None
            if not (proofs and run and run.add(layer, proofs, mask, True)):
                out: Tensor = layer(x, **keywords)
                return out
            self.run = run
        self.calls.append((layer, keywords))
        return x

    def finish(self, x: Tensor) -> Tensor:
        run, calls, self.run, self.calls = self.run, self.calls, None, []
        if run and (out := run.finish()) is not None:
            return out
        for layer, keywords in calls:
            x = layer(x, **keywords)
        return x


def _stack_for(x: Any) -> _Stack | None:
    return _Stack() if suits(x) else None


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_lookup(node: ast.AST) -> bool:
    """Tell whether code such as `masks[self.config.types[i]]` cannot depend on a layer's work."""
    kinds = ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load
    is_plain = all(isinstance(each, kinds) for each in ast.walk(node))
    return is_plain and _names_in(node).isdisjoint(joints.CACHE_NAMES)


def _states_of(loop: ast.AST) -> str | None:
    """Return the hidden states' name, if the loop only takes them through one layer after another,
    with the same keywords but for the mask."""
    match loop:
        case ast.For(
            target, _, [ast.Assign([ast.Name(x)], ast.Call(ast.Name(layer), [ast.Name(given)], named))], []
        ) if x == given and layer in (own := _names_in(target)) and x not in own:  # fmt: skip
            for each in named:
                is_same = isinstance(each.value, ast.Name) and each.value.id not in own
                is_mask = each.arg == _MASK and _is_lookup(each.value)
                if x in _names_in(each.value) or not (is_same or is_mask):
                    return None
            return x
    return None


def _why_not_norms(layer: Any, half: Half) -> str | None:
    """Ask for the report what a call would find about the norms and the convolution."""
    try:
        layer_operands.Collector(layer.input_layernorm.weight).norms_and_taps(layer, half)
    except layer_operands.Declined:
        return "the blocks do not take its eps, or a weight of its norms or its convolution"
    return None


class Blocks(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        parts = module._modules.keys()
        has_rest = parts >= {"input_layernorm", "post_attention_layernorm", "mlp"}
        return has_rest and not parts.isdisjoint(joints.MIXERS)

    def obstacle(self, module: nn.Module) -> str | None:
        kinds = layer_proofs.ATTENTION_PRODUCTS, layer_proofs.DELTA_PRODUCTS
        for mixer, names in zip(joints.MIXERS, kinds, strict=True):
            parts = getattr(module._modules.get(mixer), "_modules", {})
            for name in (name for name in names if name in parts):
                if isinstance(why := layer_operands.quantised(parts[name]), str):
                    return f"its {mixer}.{name} {why}"
        return None

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """A layer that cannot use the blocks still runs on our ops, so most are not told."""
        is_ours = declared_class(type(module)).__name__ in _LAYERS
        return is_ours and isinstance(failure, upstream.UnknownCode)

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        first, second = layer_proofs.first_half(module), layer_proofs.second_half(module)
        parameters = source.parameters(declared_class(type(module)).forward)
        cache_name = next(name for name in joints.CACHE_NAMES if name in parameters)
        call = layer_proofs.only_forward(module)
        forward = _Forward(Proofs(first, second, call, cache_name, options.any_device))
        return Replacement(forward, Check([*first.check.facts, guards.asks(_why_not_norms, first)]))

    def edit(self, copy: Copy) -> None:
        lists = (
            m for m in getattr(copy.module, "_modules", {}).values() if isinstance(m, nn.ModuleList)
        )
        if not any(
            self.concerns(layer) for layers in lists for layer in layers if layer is not None
        ):
            return
        lines = copy.tree.body
        for index, loop in enumerate(lines):
            if (x := _states_of(loop)) is None:
                continue
            copy.use([_LOOP])
            ours: Any = copying.deepcopy(loop)
            call = ours.body[0].value
            call.args, call.func = (
                [call.func, *call.args],
                source.expression("_pypto_stack.call", call),
            )
            choice = source.statement(
                f"if (_pypto_stack := {copy.refer(_stack_for)}({x})): pass", loop
            )
            choice.body = [ours, source.statement(f"{x} = _pypto_stack.finish({x})", loop)]
            choice.orelse, lines[index] = [loop], choice
