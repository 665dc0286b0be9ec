"""The fused blocks of a decoder layer: QKV projection, output projection and MLP."""

import itertools
import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.finders.formulas import rms_norm, rope, swiglu
from pypto_ops.compile.finders.matmul import linear
from pypto_ops.compile.nodes import same_sizes, value_of
from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    anything,
    call,
    captured,
    downstream,
    formula,
    number,
    one_of,
    reshaped,
    tensor,
)
from pypto_ops.compile.proposals import Expression, Proposal, method, propose


def _norm(x: Pattern, weight: str) -> Pattern:
    return formula(rms_norm, x, tensor(weight), number("eps"), anything("style"), None)


def _projection(name: str, x: Pattern) -> Pattern:
    return formula(linear, x, tensor(f"{name}_weight"), anything(f"{name}_bias"))


def _weights(match: Match, *names: str) -> Iterator[Node | None]:
    """A block's four arguments for each projection: weight, scale, zero point and bias."""
    for name in names:
        yield from (match[f"{name}_weight"], None, None, match[f"{name}_bias"])


def _heads(name: str) -> Pattern:
    return reshaped(_projection(name, _NORMED))


def _rotated(name: str) -> Pattern:
    heads = one_of(_norm(_heads(name), f"{name}_norm_weight"), _heads(name))
    return formula(rope, call("transpose", heads, -3, -2), tensor("cos"), tensor("sin"), False, 0)


_NORMED = captured("normed", _norm(tensor("x"), "norm_weight"))
_GATED = formula(swiglu, _projection("gate", _NORMED), _projection("up", _NORMED), None)
_MLP = call("add", tensor("x"), _projection("down", _GATED))
_OUTPUT = call("add", tensor("residual"), _projection("out", tensor("x")))
_QUERIES, _KEYS = _rotated("q"), _rotated("k")
_VALUES = call("transpose", _heads("v"), -3, -2)


def mlp_block(node: Node) -> Iterator[Proposal]:
    for match in _MLP(node, Match()):
        weights = _weights(match, "gate", "up", "down")
        args = (match["x"], match["norm_weight"], *weights, match["eps"], match["style"])
        yield propose(torch.ops.pypto.mlp_block.default, args, match.nodes, node)


def output_block(node: Node) -> Iterator[Proposal]:
    for match in _OUTPUT(node, Match()):
        args = (match["x"], match["residual"], *_weights(match, "out"))
        yield propose(torch.ops.pypto.output_block.default, args, match.nodes, node)


def qkv_block(node: Node) -> Iterator[Proposal]:
    """Matches from the keys. The op writes keys and values to caches, so give it new tensors."""
    for keys in _KEYS(node, Match()):
        tables = (value_of(keys[name]).shape for name in ("cos", "sin"))
        if not all(len(shape) == 4 and same_sizes(shape[1:2], [1]) for shape in tables):
            continue
        candidates = downstream(keys["cos"], 2), downstream(keys["normed"], 3)
        for q, v in itertools.product(*candidates):
            if q is not node:
                for queries in _QUERIES(q, keys):
                    yield from (_qkv_proposal(match, q, node, v) for match in _VALUES(v, queries))


def _qkv_proposal(match: Match, q: Node, k: Node, v: Node) -> Proposal:
    x, head_size = match["x"], method("size", match["cos"], -1)
    tokens = method("size", x, 0), method("size", x, 1)

    def new_cache() -> Expression:
        rows = method("new_empty", x, *tokens, method("size", match["k_weight"], 0))
        return method("transpose", method("unflatten", rows, -1, (-1, head_size)), 1, 2)

    keys, values = new_cache(), new_cache()
    cos, sin = (method("select", match[name], 1, 0) for name in ("cos", "sin"))
    head_norms = match.get("q_norm_weight"), match.get("k_norm_weight")
    operands = (x, match["norm_weight"], *_weights(match, "q", "k", "v"), cos, sin, keys, values)
    options = (0, *head_norms, False, match["eps"], match["style"])
    block = Expression(torch.ops.pypto.qkv_block.default, (*operands, *options))
    results = {q: Expression(operator.getitem, (block, 0)), k: keys, v: values}
    return Proposal(block, match.nodes, results)
