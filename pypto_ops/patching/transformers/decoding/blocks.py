"""The `blocks` rule: runs decoder layers on `decoder_layers` when they decode a few tokens.

It rewrites the model's loop over its layers to hand each one to a `Stack`. The stack defers layers
for as long as they can share one call of the op, and makes that call before any other code can see
the hidden states. A layer that must really be called, because it has a hook for example, still runs
on the op by itself.

- `layer_proofs.py` proves, once for each kind of layer, that it computes what the op does.
- `layer_operands.py` collects a layer's weights and settings, whenever the layer has changed.
- `layer_memos.py` caches those behind a snapshot, which is checked for each token.
- `layer_runs.py` checks the facts on one layer of each kind for each token, and calls the op.
- `growing.py`, `layer_states.py` and `attention/paged.py` find what the op writes in the cache.
- `layer_indexers.py` calls Qwen4's indexers after the op.
"""

from __future__ import annotations

import ast
import copy as copying
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class, stock_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.quantized.layers import quantised
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Options, Replacement, Rule
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.decoding import joints, layer_operands, layer_proofs
from pypto_ops.patching.transformers.decoding.layer_proofs import Half
from pypto_ops.patching.transformers.decoding.layer_runs import (
    MASK,
    OP,
    TABLES,
    Forward,
    Stack,
    suits,
)

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import DecoderLayer

# Labels the loop over the layers. Unlike an op, it is not selected or reported.
_LOOP = "the loop over decoder layers"
# The layers that the op was written for. If their code is not recognised, that is reported.
_FAMILIES: tuple[str, ...] = "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"
_FAMILIES += "Gemma", "Gemma2", "Gemma3"
_LAYERS = {f"{family}DecoderLayer" for family in (*_FAMILIES, "Qwen3_5", "Qwen3_5Moe")}
_TYPES = "self.config.layer_types"
_SLICE = nn.ModuleList.__getitem__


def _first_layers(layers: nn.ModuleList, stop: int) -> Iterable[nn.Module | None]:
    """Replace `layers[:stop]`, which is slow because it builds a new ModuleList."""
    is_plain = stock_class(layers) is nn.ModuleList and nn.ModuleList.__getitem__ is _SLICE
    return list(layers._modules.values())[:stop] if is_plain else layers[:stop]


def _names_in(node: ast.AST) -> set[str]:
    return {*source.names_in([node])}


def _is_lookup(node: ast.AST) -> bool:
    """Tell whether code such as `masks[self.config.types[i]]` is independent of earlier layers."""
    kinds = ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load, ast.Tuple, ast.Slice
    tests = ast.IfExp, ast.Compare, ast.Eq, ast.IsNot
    is_plain = all(isinstance(each, (*kinds, *tests)) for each in ast.walk(node))
    return is_plain and _names_in(node).isdisjoint(joints.CACHE_NAMES)


def _assigned(line: ast.stmt, x: str) -> set[str] | None:
    """Return the variables other than `x` that a line before the layer's call sets.

    The line must assign a lookup, or branch on one; otherwise return None. Taking such a branch
    makes the deferred layers run first.
    """
    if isinstance(line, ast.If):
        is_plain = not line.orelse and all(map(source.targets, line.body))
        is_plain = is_plain and _is_lookup(line.test) and x not in _names_in(line.test)
        assigned = {name for each in line.body for name in source.targets(each)}
        return assigned - {x} if is_plain else None
    is_plain = (
        bool(source.targets(line))
        and _is_lookup(source.value_of(line))
        and x not in _names_in(line)
    )
    return set(source.targets(line)) if is_plain else None


def _states_of(loop: ast.stmt) -> str | None:
    """Return the name of the hidden states, if `loop` only passes them through each layer in turn.
    Only the mask and the RoPE tables may differ between the layers' keywords."""
    match loop:
        case ast.For(
            target,
            _,
            [
                *before,
                ast.Assign(
                    [ast.Name(x)], ast.Call(ast.Name(layer), [ast.Name(given), *more], named)
                ),
            ],
            [],
        ) if x == given and layer in (own := _names_in(target)):
            for line in before:
                if (assigned := _assigned(line, x)) is None:
                    return None
                own.update(assigned)
            varying = [each.value for each in named if each.arg in (MASK, TABLES)]
            same = [each.value for each in named if each.arg not in (MASK, TABLES)]
            is_plain = len(varying) == 2 and all(map(_is_lookup, (*varying, *more)))
            is_plain = is_plain and all(isinstance(n, ast.Name) and n.id not in own for n in same)
            uses_x = any(x in _names_in(each) for each in (*varying, *more, *same))
            return x if is_plain and not uses_x and x not in own else None
    return None


def _read_once(node: ast.AST) -> ast.AST:
    """Cache `config.layer_types`, which is slow to read. Only calling a layer could change it."""
    match node:
        case ast.Subscript(types) if ast.unparse(types) == _TYPES:
            node.value = source.expression(
                f"_pypto_stack.types or _pypto_stack.keep({_TYPES})", node
            )
    return node


def _stacked(copy: Copy, loop: ast.For, x: str) -> list[ast.stmt]:
    """Return the code that hands the loop's layers to a `Stack`."""
    ours = copying.deepcopy(loop)
    call = source.call_of(ours.body[-1])
    named = {each.arg: each.value for each in call.keywords}
    same = ", ".join(ast.unparse(each) for each in call.keywords if each.arg not in (MASK, TABLES))
    own = ", ".join(map(ast.unparse, (call.func, named[MASK], named[TABLES], *call.args[1:])))
    added, end = f"_pypto_stack.add({own})", f"{x} = _pypto_stack.finish()"
    for branch in (line for line in ours.body if isinstance(line, ast.If)):
        first, last = (source.statement(each, branch) for each in (end, f"_pypto_stack.x = {x}"))
        branch.body = [first, *branch.body, last]
    ours.body[-1] = source.statement(added, call)
    ours.body = [source.edited(line, _read_once) for line in ours.body]

    def unsliced(node: ast.expr) -> ast.expr:
        match node:
            case ast.Subscript(layers, ast.Slice(None, ast.expr() as stop, None)):
                parts = f"{ast.unparse(layers)}, {ast.unparse(stop)}"
                return source.expression(f"{copy.refer(_first_layers)}({parts})", node)
        return node

    match ours.iter:
        case ast.Call(ast.Name("enumerate"), [layers]):
            ours.iter.args = [unsliced(layers)]
        case layers:
            ours.iter = unsliced(layers)
    start = f"_pypto_stack = {copy.refer(Stack)}({x}, {same})"
    return [source.statement(start, loop), ours, source.statement(end, loop)]


def _why_not_norms(layer: DecoderLayer, half: Half) -> str | None:
    """For the report, find out whether a call would decline the norms or the convolution."""
    try:
        norm = layer.attn_hyper_connection.hc_norm if half.gates else layer.input_layernorm
        layer_operands.Collector(norm.weight.flatten()).norms_and_taps(layer, half)
    except layer_operands.Declined:
        return "decoder_layers does not take its eps, or a weight of its norms or its convolution"
    return None


class Blocks(Rule["DecoderLayer"]):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        parts = module._modules.keys()
        has_rest = parts >= {"input_layernorm", "post_attention_layernorm", "mlp"}
        has_rest = has_rest or (parts >= {*joints.STREAM_READERS, "mlp"} and "ple" not in parts)
        return has_rest and not parts.isdisjoint(joints.MIXERS)

    def obstacle(self, module: nn.Module) -> str | None:
        kinds = layer_proofs.ATTENTION_PRODUCTS, layer_proofs.DELTA_PRODUCTS
        for mixer, names in zip(joints.MIXERS, kinds, strict=True):
            parts = getattr(module._modules.get(mixer), "_modules", {})
            for name in (name for name in names if name in parts):
                if isinstance(why := quantised(parts[name]), str):
                    return f"its {mixer}.{name} {why}"
        return None

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """Report only unrecognised code in the intended models. Others run on separate ops."""
        is_ours = declared_class(type(module)).__name__ in _LAYERS
        return is_ours and isinstance(failure, upstream.UnknownCode)

    def replace(self, module: DecoderLayer, options: Options) -> Replacement:
        proofs = layer_proofs.of_layer(module)
        parameters = source.parameters(declared_class(type(module)).forward)
        cache_name = next(name for name in joints.CACHE_NAMES if name in parameters)
        facts = *proofs.first.check.facts, guards.asks(_why_not_norms, proofs.first)
        positional = int(list(parameters)[2:3] == ["per_layer_input"])
        forward: Any = Forward(proofs, cache_name, options.any_device, positional)
        return Replacement(forward, Check(facts))

    def edit(self, copy: Copy) -> None:
        children = getattr(copy.module, "_modules", {}).values()
        layers = (layer for each in children if isinstance(each, nn.ModuleList) for layer in each)
        if not any(layer is not None and self.concerns(layer) for layer in layers):
            return
        lines = copy.tree.body
        for index, loop in enumerate(lines):
            if isinstance(loop, ast.For) and (x := _states_of(loop)) is not None:
                copy.use([_LOOP])
                test = f"{copy.refer(suits)}({x})"
                lines[index] = source.branch(test, _stacked(copy, loop, x), [loop], loop)
