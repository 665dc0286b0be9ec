"""`F.linear` and `F.scaled_dot_product_attention`, which map one to one onto our ops."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.nodes import value_of
from pypto_ops.compile.patterns import Call, Match, Rewrite, anything, call, tensor

_LINEAR = call("linear", tensor("x"), tensor("weight"), anything("bias"))
_ATTENTION = call(
    "scaled_dot_product_attention",
    *map(tensor, ("query", "key", "value")),
    anything("mask"),
    0.0,
    anything("is_causal"),
    anything("scale"),
)


def _was_autocast(node: Node, match: Match) -> bool:
    operands = (value_of(arg) for arg in match.names.values())
    dtypes = {operand.dtype for operand in operands if isinstance(operand, torch.Tensor)}
    return dtypes - {torch.bool} != {value_of(node).dtype}


def linear(node: Node) -> Iterator[Rewrite]:
    for match in _LINEAR(node, Match()):
        if not _was_autocast(node, match):
            args = (match["x"], match["weight"], match["bias"])
            yield Rewrite(Call(torch.ops.pypto.linear.default, args), match.nodes, (node,))


def attention(node: Node) -> Iterator[Rewrite]:
    for match in _ATTENTION(node, Match()):
        if not _was_autocast(node, match) and isinstance(match["is_causal"], bool):
            names = ("query", "key", "value", "mask", "is_causal", "scale")
            args = tuple(match[name] for name in names)
            yield Rewrite(Call(torch.ops.pypto.attention.default, args), match.nodes, (node,))
