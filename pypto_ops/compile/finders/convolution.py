"""A causal depthwise convolution with SiLU, over a whole prompt or continuing from a state."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.nodes import same_sizes, slices_last_axis, value_of
from pypto_ops.compile.patterns import Match, Pattern, anything, call, captured, maybe_cast, tensor
from pypto_ops.compile.proposals import Expression, Proposal, method


def _activated(x: Pattern) -> Pattern:
    options = anything("bias"), 1, anything("padding"), 1, anything("groups")
    convolved = call("conv1d", captured("input", x), tensor("weight"), *options)
    return call("silu", call("getitem", captured("convolved", convolved), anything("kept")), False)


_PADDED = _activated(tensor("x"))
_HISTORY = captured("history", maybe_cast(call("cat", tensor("state"), tensor("x"), -1)))
_CONTINUED = _activated(_HISTORY)
_STORE = call("copy_", tensor("state"), call("getitem", tensor("history"), anything("stored")))


def _is_depthwise(match: Match) -> bool:
    x, weight = value_of(match["x"]), value_of(match["weight"])
    return (
        x.dim() == 3
        and same_sizes((*weight.shape[:2], value_of(match["groups"])), (x.shape[1], 1, x.shape[1]))
        and x.dtype == match.dtype("input") == match.dtype("convolved")
    )


def _proposal(op: torch._ops.OpOverload, match: Match, node: Node, *leading: Node) -> Proposal:
    weight = method("squeeze", match["weight"], 1)
    fused = Expression(op, (*leading, weight, match["bias"], True))
    # The op's result is channels-last. Inductor removes this copy if its readers accept that.
    return Proposal(fused, match.nodes, {node: method("contiguous", fused)})


def causal_conv1d(node: Node) -> Iterator[Proposal]:
    for match in filter(_is_depthwise, _PADDED(node, Match())):
        tokens, taps = value_of(match["x"]).shape[2], value_of(match["weight"]).shape[2]
        if same_sizes([value_of(match["padding"])], [taps - 1]) and slices_last_axis(
            value_of(match["convolved"]), match["kept"], 0, tokens
        ):
            yield _proposal(torch.ops.pypto.causal_conv1d.default, match, node, match["x"])


def _keeps_last(source: Node, index: object, count: int) -> bool:
    return slices_last_axis(value_of(source), index, -count, value_of(source).shape[-1])


def causal_conv1d_update(node: Node) -> Iterator[Proposal]:
    for match in filter(_is_depthwise, _CONTINUED(node, Match())):
        state, x, history = match["state"], match["x"], match["history"]
        if match["padding"] != 0 or match.dtype("state") != match.dtype("x"):
            continue
        if not _keeps_last(match["convolved"], match["kept"], value_of(x).shape[2]):
            continue
        for writer in (user for user in state.users if user < node):
            for whole in _STORE(writer, match):
                if _keeps_last(history, whole["stored"], value_of(state).shape[2]):
                    op = torch.ops.pypto.causal_conv1d_update.default
                    yield _proposal(op, whole, node, x, state)
