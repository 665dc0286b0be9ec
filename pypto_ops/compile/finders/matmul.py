"""`F.linear` and `F.scaled_dot_product_attention`."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.nodes import same_sizes, value_of
from pypto_ops.compile.patterns import (
    Match,
    anything,
    call,
    captured,
    one_of,
    reshaped,
    tensor,
)
from pypto_ops.compile.proposals import Expression, Proposal, cast, method, propose

_LINEAR = call("linear", tensor("x"), tensor("weight"), anything("bias"))
_ATTENTION = call(
    "scaled_dot_product_attention",
    *map(tensor, ("query", "key", "value")),
    anything("mask"),
    0.0,
    anything("is_causal"),
    anything("scale"),
)

_HEADS, _ALL = tensor("heads"), slice(None)
_WITH_NEW_AXIS = one_of(
    call("unsqueeze", _HEADS, -3),
    *(call("getitem", _HEADS, (_ALL, _ALL, None, *[_ALL] * count)) for count in range(3)),
)
_REPEATED = one_of(
    reshaped(captured("expanded", call("expand", _WITH_NEW_AXIS))),
    call("repeat_interleave", _HEADS, -3),
)


def linear(node: Node) -> Iterator[Proposal]:
    for match in _LINEAR(node, Match()):
        # Under autocast, the operands were cast to the result's dtype.
        args = (cast(match[name], value_of(node).dtype) for name in ("x", "weight", "bias"))
        yield propose(torch.ops.pypto.linear.default, tuple(args), match.nodes, node)


def _before_repetition(repeated: Node) -> Match | None:
    """Matches transformers' `repeat_kv`. The op handles GQA itself, so it can skip that copy."""
    for match in _REPEATED(repeated, Match()):
        heads, result = (value_of(node).shape for node in (match["heads"], repeated))
        if len(heads) == 4 and same_sizes((heads[0], *heads[2:]), (result[0], *result[2:])):
            expanded = value_of(match.get("expanded"))
            if expanded is None or same_sizes(expanded.shape[:2] + expanded.shape[3:], heads):
                return match
    return None


def attention(node: Node) -> Iterator[Proposal]:
    match = next(_ATTENTION(node, Match()), None)
    if match is None or not isinstance(match["is_causal"], bool):
        return
    dtype, mask = value_of(node).dtype, match["mask"]
    if any(match.dtype(name) != dtype for name in ("query", "key", "value")):  # Under autocast.
        mask = cast(mask, dtype)

    def proposals(key: Node, value: Node, steps: frozenset[Node]) -> Iterator[Proposal]:
        operands = (cast(operand, dtype) for operand in (match["query"], key, value))
        args = (*operands, mask, match["is_causal"], match["scale"])
        fused = Expression(torch.ops.pypto.attention.default, args)
        # The op's result is token-major, but SDPA's has the layout of its queries.
        for result in (fused, method("contiguous", fused)):
            yield Proposal(fused, steps, {node: result})

    key, value = _before_repetition(match["key"]), _before_repetition(match["value"])
    if key and value:
        yield from proposals(key["heads"], value["heads"], match.nodes | key.nodes | value.nodes)
    yield from proposals(match["key"], match["value"], match.nodes)
