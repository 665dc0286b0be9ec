"""RMSNorm, in each model family's casting order, and fused with a sum or a gate."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from pypto_ops.compile.finders.pointwise import silu
from pypto_ops.compile.nodes import operation_of, same_sizes, value_of
from pypto_ops.compile.patterns import (
    Match,
    anything,
    call,
    captured,
    formula,
    maybe_cast,
    number,
    one_of,
    tensor,
)
from pypto_ops.compile.proposals import Proposal, propose

_X = maybe_cast(tensor("x"))
_WIDE_X = captured("wide", _X)
_SQUARE = one_of(call("pow", _WIDE_X, 2), call("square", _WIDE_X), call("mul", _WIDE_X, _WIDE_X))
_VARIANCE = call("add", call("mean", _SQUARE, -1, True), number("eps"))
_SCALED_X = captured("scaled", _X)
_NORMED = captured(
    "normed",
    one_of(
        call("mul", _SCALED_X, captured("scale", maybe_cast(call("rsqrt", _VARIANCE)))),
        call("div", _SCALED_X, call("sqrt", _VARIANCE)),
    ),
)
_WEIGHT = captured("factor", maybe_cast(tensor("weight")))

# In each form, "narrow" is the value that has been rounded back to x's dtype.
_FORMS = (
    ("cast_first", call("mul", captured("narrow", maybe_cast(_NORMED)), tensor("weight"))),
    ("one_plus", captured("narrow", maybe_cast(call("mul", _NORMED, call("add", _WEIGHT, 1))))),
    ("cast_last", captured("narrow", maybe_cast(call("mul", _NORMED, _WEIGHT)))),
    ("cast_first", captured("narrow", maybe_cast(_NORMED))),
)
_BUILT_IN = call("rms_norm", tensor("x"), 1, anything("weight"), anything("eps"))


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _rounds_as_the_op_does(match: Match, style: str) -> bool:
    dtype = match.dtype("x")
    wide = _wide_dtype(dtype)
    if match.dtype("narrow") != dtype or match.dtype("scaled") not in (dtype, wide):
        return False
    if "scale" in match.names and match.dtype("scale") != wide:
        return False
    if "factor" in match.names:
        factor, weight = match.dtype("factor"), match.dtype("weight")
        if factor != wide and (style == "one_plus" or factor != weight):
            return False
        if _wide_dtype(weight) not in (torch.float32, wide):
            return False
    return match.dtype("wide") == wide


def rms_norm(node: Node) -> Iterator[Proposal]:
    op = torch.ops.pypto.rms_norm.default
    for match in _BUILT_IN(node, Match()):
        eps = match["eps"]
        if eps is None:
            eps = torch.finfo(_wide_dtype(match.dtype("x"))).eps
        yield propose(op, (match["x"], match["weight"], eps, "cast_last"), match.nodes, node)
    if operation_of(node) not in ("mul", "div", "cast"):
        return
    for style, form in _FORMS:
        for match in form(node, Match()):
            if _rounds_as_the_op_does(match, style):
                args = (match["x"], match.get("weight"), match["eps"], style)
                yield propose(op, args, match.nodes, node)


_SUM = captured("sum", call("add", tensor("x"), tensor("residual")))
_NORM_OF_SUM = formula(rms_norm, _SUM, anything("weight"), anything("eps"), anything("style"))
_UNGATED = formula(rms_norm, tensor("x"), tensor("weight"), anything("eps"), "cast_first")
_GATED = maybe_cast(call("mul", _UNGATED, silu(maybe_cast(tensor("gate")))))


def add_rms_norm(node: Node) -> Iterator[Proposal]:
    """`rms_norm(x + residual)`. The op returns the sum too, for its later users."""
    for match in _NORM_OF_SUM(node, Match()):
        x, residual = value_of(match["x"]), value_of(match["residual"])
        if x.dtype == residual.dtype and same_sizes(x.shape, residual.shape):
            args = tuple(match[name] for name in ("x", "residual", "weight", "eps", "style"))
            op = torch.ops.pypto.add_rms_norm.default
            yield propose(op, args, match.nodes, node, match["sum"])


def gated_rms_norm(node: Node) -> Iterator[Proposal]:
    for match in _GATED(node, Match()):
        dtype, activated = match.dtype("x"), match.dtype("activated")
        if activated in (dtype, _wide_dtype(dtype)) and match.dtype("gate") in (dtype, activated):
            args = tuple(match[name] for name in ("x", "gate", "weight", "eps"))
            yield propose(torch.ops.pypto.gated_rms_norm.default, args, match.nodes, node)
