"""Proves that only the loss needs a model's logits, and edits its forward so that they are never
materialised.

The forward may only scale, cap and return its logits, and pass them to `ForCausalLMLoss`. `loss.py`
has the code that the edited forward calls.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from types import FunctionType

from torch import nn

from pypto_ops._extras import require
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.graph import Reader
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.loss import loss


def _facts(head: str) -> list[Fact]:
    """Return the facts under which the head and the loss function need not be called."""
    losses = require("transformers.loss.loss_utils")
    other = "its loss_function is not transformers' ForCausalLMLoss"
    return [
        guards.asks(loss.why_head_is_called, head),
        Fact("self.loss_function is not {0}", (losses.ForCausalLMLoss,), other),
        *guards.plain_calls(nn.Linear),
        *leaves.stock_facts(nn.Linear),
        *upstream.relied_on("ForCausalLMLoss", losses.ForCausalLMLoss),
        *upstream.relied_on("fixed_cross_entropy", losses.fixed_cross_entropy),
    ]


def _operand(node: ast.expr, reader: Reader) -> ast.expr | None:
    """Return what `node` scales, caps or converts, if it is a step that `Logits` can take."""
    match node:
        case ast.BinOp(ast.Attribute() | ast.Constant(), ast.Mult(), part):
            return part
        case ast.BinOp(part, ast.Mult() | ast.Div()):
            return part
        case ast.Call(ast.Attribute(part, "float" | "contiguous" | "tanh"), [], []):
            return part
        case ast.Call(ast.Attribute(ast.Name(), "tanh") as callee, [part], []):
            function = reader.read(callee).value
            return part if source.is_torchs(function) and function.__name__ == "tanh" else None
    return None


def _loss_call(tree: ast.FunctionDef) -> tuple[int, ast.Call, ast.Name]:
    """Return the index of `if labels is not None`, the loss call in it, and the logits' name."""
    for place, branch in enumerate(tree.body):
        if isinstance(branch, ast.If) and ast.unparse(branch.test) == "labels is not None":
            for call in (line.value for line in branch.body if isinstance(line, ast.Assign)):
                if isinstance(call, ast.Call) and ast.unparse(call.func) == "self.loss_function":
                    given = [*call.args, *(k.value for k in call.keywords if k.arg == "logits")]
                    if given and isinstance(given[0], ast.Name):
                        return place, call, given[0]
    raise Unreadable("its forward does not pass its logits to self.loss_function")


def _nodes(lines: list[ast.stmt]) -> list[ast.AST]:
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

    def __init__(self, tree: ast.FunctionDef, function: FunctionType) -> None:
        self.tree, reader = tree, Reader(function, {})
        place, self.loss, logits = _loss_call(tree)
        self.steps: list[ast.expr] = []
        heads, self.outputs = [], _outputs(tree.body[place + 1 :])
        allowed, before = [logits, *self.outputs], _nodes(tree.body[:place])
        for node in before:
            if source.targets(node) == [logits.id]:
                value = source.value_of(node)
                while part := _operand(value, reader):
                    self.steps.append(value)
                    value = part
                allowed.append(value)
                match value:
                    case ast.Call(ast.Attribute(ast.Name("self"), name), [hidden], []):
                        heads += [] if isinstance(hidden, ast.Starred) else [(value, name)]
            elif isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Mult, ast.Div)):
                allowed.append(node.target)
        if len(heads) != 1:
            raise Unreadable(
                "its logits are not just one layer's output, optionally scaled or capped"
            )
        self.head, self.head_name = heads[0]
        self.facts = [fact for term in reader.seen for fact in term.needs]
        for read in _reads(tree, logits.id):
            if read not in allowed:
                raise Unreadable(f"line {read.lineno} of its forward reads the logits")
        # If the labels could become None after the head was deferred, no loss would be computed.
        assignments = (
            n for n in before if isinstance(n, ast.stmt) and "labels" in source.targets(n)
        )
        if any(n.lineno > self.head.lineno for n in assignments):
            raise Unreadable("its forward replaces the labels after its head has run")

    def fuse(self, copy: Copy) -> None:
        """Defer the head in calls that are training and have labels, while the facts hold."""
        name = self.head_name
        facts = [*_facts(name), *self.facts]
        is_due = f"self.training and labels is not None and not {copy.use([loss.OP], facts)}"

        def call(function: object, *args: ast.expr) -> ast.Call:
            return ast.Call(ast.Name(copy.refer(function), ast.Load()), list(args), [])

        def edit(node: ast.AST) -> ast.AST:
            new: ast.expr
            if node is self.head:
                logits, fits = copy.refer(loss.Logits), copy.refer(loss.fits)
                head, hidden = f"self.{name}", "_pypto_hidden"
                given = f"({hidden} := {ast.unparse(self.head.args[0])}) is not None"
                test = f"{given} and {is_due} and {fits}({head}, {hidden})"
                code = f"{logits}({head}, {hidden}) if {test} else {head}({hidden})"
                new = source.expression(code, node)
            elif node is self.loss:
                new = call(loss.compute, self.loss.func, *self.loss.args)
                new.keywords = self.loss.keywords
            elif isinstance(node, ast.expr) and node in self.outputs:
                new = call(loss.returned, node)
            elif isinstance(node, ast.Call) and node in self.steps and node.args:
                new = ast.Call(ast.Attribute(node.args[0], "tanh", ast.Load()), [], [])
            else:
                return node
            return ast.copy_location(new, node)

        source.edited(self.tree, edit)


def _has_loss(module: nn.Module) -> bool:
    """Tell whether `module` is a model of transformers' kind, and takes labels."""
    cls = declared_class(type(module))
    return hasattr(cls, "loss_function") and "labels" in inspect.signature(cls.forward).parameters


def _proof(module: nn.Module) -> Proof:
    forward = source.layers(declared_class(type(module)).forward)[-1]
    return Proof(trees.copied(source.definition(forward)), forward)


class FusedLoss(Rule):
    op = loss.OP

    def concerns(self, module: nn.Module) -> bool:
        return _has_loss(module)

    def obstacle(self, module: nn.Module) -> str | None:
        try:
            name = _proof(module).head_name
        except Unreadable:
            return None
        head = getattr(module, name, None)
        weight = getattr(head, "_parameters", {}).get("weight")
        why = None if head is None or weight is None else leaves.why_not_weight(weight, head)
        return loss.why_head_is_called(module, name) or (why and f"in its {name}, {why}")

    def why_absent(self, module: nn.Module) -> str | None:
        try:
            _facts(_proof(module).head_name)
        except Unreadable as error:
            return str(error)
        return super().why_absent(module)

    def edit(self, copy: Copy) -> None:
        if copy.module is None or len(copy.callers) > 1 or copy.tree.name != "forward":
            return
        if _has_loss(copy.module):
            with contextlib.suppress(Unreadable):
                Proof(copy.tree, copy.inner).fuse(copy)
