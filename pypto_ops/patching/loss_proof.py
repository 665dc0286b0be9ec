"""Proves that only the loss reads a model's logits, and edits its forward to do without them."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pypto_ops._extras import require
from pypto_ops.patching import loss, source
from pypto_ops.patching.source import Unreadable

# Those of `ForCausalLMLoss` and `fixed_cross_entropy`.
_DIGESTS = "967033c5f34f6080", "765ae9d7b2e50c89"


def known_loss() -> loss.Known:
    losses, entropy = require("transformers.loss.loss_utils"), nn.functional.cross_entropy
    functions = losses.ForCausalLMLoss, losses.fixed_cross_entropy
    if tuple(map(source.stock_digest, functions)) != _DIGESTS:
        raise Unreadable("transformers' ForCausalLMLoss has an unknown formula")
    if getattr(entropy, "__globals__", None) is not vars(nn.functional):
        raise Unreadable("a function that its loss calls was replaced")
    return loss.Known(losses, *functions, entropy, (nn.Linear, nn.Linear.forward))


def _operand(node: Any, scope: dict[str, Any]) -> Any:
    """Return what `node` scales, caps or converts, if it is a step that `Logits` can take."""
    match node:
        case ast.BinOp(ast.Attribute() | ast.Constant(), ast.Mult(), part):
            return part
        case ast.BinOp(part, ast.Mult() | ast.Div()):
            return part
        case ast.Call(ast.Attribute(part, "float" | "contiguous" | "tanh"), [], []):
            return part
        case ast.Call(ast.Attribute(ast.Name(home), "tanh"), [part], []):
            return part if scope.get(home) is torch else None
    return None


def _loss_call(tree: ast.FunctionDef) -> tuple[int, Any, ast.Name]:
    """Return the place of `if labels is not None`, the loss's call in it, and its logits."""
    for place, branch in enumerate(tree.body):
        if isinstance(branch, ast.If) and ast.unparse(branch.test) == "labels is not None":
            for call in (line.value for line in branch.body if isinstance(line, ast.Assign)):
                if isinstance(call, ast.Call) and ast.unparse(call.func) == "self.loss_function":
                    given = [*call.args, *(k.value for k in call.keywords if k.arg == "logits")]
                    if given and isinstance(given[0], ast.Name):
                        return place, call, given[0]
    raise Unreadable("its forward does not hand its logits to self.loss_function")


def _nodes(lines: list[ast.stmt]) -> list[Any]:
    return [node for line in lines for node in ast.walk(line)]


def _reads(tree: ast.FunctionDef, name: str) -> list[ast.Name]:
    nodes = _nodes(tree.body)
    read = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
    read += [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    return [node for node in read if isinstance(node, ast.Name) and node.id == name]


def _outputs(lines: list[ast.stmt]) -> list[ast.expr]:
    """Return the expressions that these lines put in a model's output, or first in its tuple."""
    found = []
    for node in _nodes(lines):
        match node:
            case ast.Return(ast.Call(keywords=named)):
                found += [each.value for each in named if each.arg == "logits"]
            case ast.Assign([ast.Name("output")], ast.BinOp(ast.Tuple([first]), ast.Add())):
                found.append(first)
    return found


class Proof:
    """The nodes of a forward that make its logits and use them. Raises Unreadable without them."""

    def __init__(self, tree: ast.FunctionDef, scope: dict[str, Any]) -> None:
        self.tree, self.known = tree, known_loss()
        place, self.loss, logits = _loss_call(tree)
        self.steps: list[Any] = []
        heads, self.outputs = [], _outputs(tree.body[place + 1 :])
        allowed, before = [logits, *self.outputs], _nodes(tree.body[:place])
        for node in before:
            if source.targets(node) == [logits.id]:
                value = node.value
                while part := _operand(value, scope):
                    self.steps.append(value)
                    value = part
                allowed.append(value)
                match value:
                    case ast.Call(ast.Attribute(ast.Name("self")), [hidden], []):
                        heads += [] if isinstance(hidden, ast.Starred) else [value]
            elif isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Mult, ast.Div)):
                allowed.append(node.target)
        if len(heads) != 1:
            raise Unreadable("its logits are not one layer's result, scaled or capped")
        self.head: Any = heads[0]
        for node in _reads(tree, logits.id):
            if node not in allowed:
                raise Unreadable(f"line {node.lineno} of its forward reads the logits")
        # The head must not be put off for a loss that is then left out.
        if any("labels" in source.targets(n) and n.lineno > self.head.lineno for n in before):
            raise Unreadable("its forward replaces the labels after its head has run")

    def fuse(self, name_of: Callable[[Any], str]) -> None:
        def call(function: Any, *args: ast.expr) -> ast.Call:
            return ast.Call(ast.Name(name_of(function), ast.Load()), list(args), [])

        def edit(node: Any) -> Any:
            if node is self.head:
                context = source.expression(f"self, {node.func.attr!r}, labels").elts
                new = call(functools.partial(loss.put_off, self.known), *context, *node.args)
            elif node is self.loss:
                new = call(loss.compute, node.func, *node.args)
                new.keywords = node.keywords
            elif node in self.outputs:
                new = call(loss.returned, node)
            elif node in self.steps and getattr(node, "args", None):
                new = ast.Call(ast.Attribute(node.args[0], "tanh", ast.Load()), [], [])
            else:
                return node
            return ast.copy_location(new, node)

        source.edited(self.tree, edit)


def has_loss(cls: Any, method: Any) -> bool:
    """Tell whether `method` is the forward of a model of transformers' kind, and takes labels."""
    is_forward = hasattr(cls, "loss_function") and getattr(method, "__name__", "") == "forward"
    return is_forward and "labels" in inspect.signature(method).parameters


def head_name(model: Any, cls: Any) -> str:
    """Return the name of the head that is fused. Raises Unreadable, with the reason, if none is."""
    forward = inspect.unwrap(cls.forward)
    proof = Proof(copy.deepcopy(source.definition(forward)), source.scope(forward))
    if why := loss.why_not(proof.known, model, name := proof.head.func.attr):
        raise Unreadable(why)
    return str(name)
