"""The first step of a hyper-connection, as DeepSeek-V4 writes it."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.finders.formulas import rms_norm
from pypto_ops.compile.finders.matmul import linear
from pypto_ops.compile.finders.sinkhorn import sinkhorn
from pypto_ops.compile.nodes import same_sizes, value_of
from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    anything,
    call,
    captured,
    downstream,
    formula,
    maybe_cast,
    number,
    reshaped,
    tensor,
)
from pypto_ops.compile.proposals import Proposal, propose

_STREAMS = tensor("streams")
_FLAT = captured("flat", maybe_cast(reshaped(_STREAMS)))
_NORMED = formula(rms_norm, _FLAT, None, number("norm_eps"), anything("style"), None)
_PROJECTED = captured("projected", formula(linear, _NORMED, maybe_cast(tensor("weight")), None))


def _logits(part: int) -> Pattern:
    """Part 0 gates the block's input, part 1 gates its output, and part 2 mixes the streams."""
    projected = call(
        "getitem", captured("parts", call("split", _PROJECTED, anything("sizes"), -1)), part
    )
    bias = call("getitem", call("split", tensor("bias"), anything("sizes"), -1), part)
    if part == 2:
        projected, bias = (
            captured("matrices", reshaped(projected)),
            captured("matrix", reshaped(bias)),
        )
    scale = call("getitem", call("unbind", tensor("scale"), -1), part)
    return call("add", call("mul", projected, scale), bias)


_PRE_GATES = call("add", call("sigmoid", _logits(0)), number("eps"))
_COLLAPSED = maybe_cast(
    call("sum", call("mul", call("unsqueeze", _PRE_GATES, -1), _STREAMS), -2, False)
)
_POST_GATES = call("mul", 2, call("sigmoid", _logits(1)))
_MIXING_LOGITS = _logits(2)


def _has_the_ops_layout(match: Match) -> bool:
    *tokens, n, hidden = value_of(match["streams"]).shape
    expected = {"flat": (*tokens, n * hidden), "matrices": (*tokens, n, n), "matrix": (n, n)}
    return (
        all(same_sizes(value_of(match[name]).shape, shape) for name, shape in expected.items())
        and isinstance(match["sizes"], (list, tuple))
        and same_sizes(list(map(value_of, match["sizes"])), (n, n, n * n))
        and match.dtype("flat") == torch.promote_types(match.dtype("streams"), torch.float32)
    )


def mhc_pre(node: Node) -> Iterator[Proposal]:
    """Matches from the weighted sum of the streams, then looks for the other two results."""
    for collapsed in _COLLAPSED(node, Match()):
        nearby = downstream(collapsed["parts"], 5)
        gates = ((post, match) for post in nearby for match in _POST_GATES(post, collapsed))
        for post, gated in gates:
            for mixing in (proposal for softmax in nearby for proposal in sinkhorn(softmax)):
                logits, rounds, eps = mixing.call.args
                for match in _MIXING_LOGITS(logits, gated):
                    if any(number("eps")(eps, match)) and _has_the_ops_layout(match):
                        names = ("streams", "weight", "bias", "scale")
                        args = (*(match[name] for name in names), rounds, eps, match["norm_eps"])
                        op, steps = torch.ops.pypto.mhc_pre.default, match.nodes | mixing.steps
                        yield propose(op, args, steps, post, mixing.last, node)
