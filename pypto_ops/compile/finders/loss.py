"""The cross-entropy of a linear layer's logits."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node
from torch.fx.node import Argument

from pypto_ops.compile.nodes import same_sizes, value_of
from pypto_ops.compile.patterns import (
    Match,
    Pattern,
    anything,
    call,
    changed_dtype,
    number,
    one_of,
    reshaped,
    tensor,
    transposed,
)
from pypto_ops.compile.proposals import Expression, Proposal, cast, method

_LOSS = call(
    "cross_entropy",
    tensor("logits"),
    tensor("target"),
    None,
    *map(anything, ("reduction", "ignore_index", "label_smoothing")),
)
_PRODUCT = one_of(
    call("linear", tensor("x"), tensor("weight"), anything("bias")),
    call("matmul", tensor("x"), transposed(tensor("weight"))),
    call("matmul", tensor("x"), tensor("columns")),
)

# The steps that may come between the linear layer and the loss.
_SOURCE = tensor("source")
_CAST = changed_dtype(_SOURCE)
_COPY = call("contiguous", _SOURCE)
_CAP = call("mul", call("tanh", call("div", _SOURCE, number("cap"))), number("cap"))
_SWAP = transposed(_SOURCE)
_REGROUP = reshaped(_SOURCE)
_SELECT = call("getitem", _SOURCE, anything("index"))


def _selects_tokens(source: torch.Tensor, index: Argument) -> bool:
    """Whether `source[index]` keeps the last axis whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or isinstance(part, (int, slice)) for part in parts):
        return False
    stops_short = ... not in parts and len(parts) < source.dim()
    return stops_short or parts[-1:] in ((...,), (slice(None),))


@dataclass
class _Logits:
    """Walks back from the loss's input, through steps that keep each token's logits together."""

    node: Node
    vocabulary_is_last: bool
    steps: set[Node] = field(default_factory=set)
    indices: list[Argument] = field(default_factory=list)  # They select tokens, in this order.
    softcap: Argument = None

    def _find(self, pattern: Pattern) -> Match | None:
        return next(pattern(self.node, Match()), None)

    def _last_step(self) -> Match | None:
        result = value_of(self.node)
        if match := self._find(_CAST):
            source = match.dtype("source")
            widened = torch.promote_types(source, torch.float32)
            return match if source.is_floating_point and result.dtype in (source, widened) else None
        if match := self._find(_COPY):
            return match
        if self.softcap is None and (match := self._find(_CAP)):
            self.softcap = match["cap"]
            return match
        if not self.vocabulary_is_last:
            self.vocabulary_is_last = (match := self._find(_SWAP)) is not None
            return match
        # An index is applied to the layer's input instead, so no reshape may come before it.
        if not self.indices and (match := self._find(_REGROUP)):
            kept = same_sizes(value_of(match["source"]).shape[-1:], result.shape[-1:])
            return match if kept else None
        match = self._find(_SELECT)
        if match and _selects_tokens(value_of(match["source"]), match["index"]):
            self.indices.insert(0, match["index"])
            return match
        return None

    def find_product(self) -> Match | None:
        while match := self._last_step():
            self.node = match["source"]
            self.steps |= match.nodes
        return self._find(_PRODUCT) if self.vocabulary_is_last else None


def linear_cross_entropy(node: Node) -> Iterator[Proposal]:
    loss = next(_LOSS(node, Match()), None)
    if loss is None or (dims := value_of(loss["logits"]).dim()) > 3:
        return
    # torch expects the vocabulary on axis 1, so 3-D logits have been transposed.
    logits = _Logits(loss["logits"], vocabulary_is_last=dims < 3)
    product = logits.find_product()
    if product is None or value_of(product.get("weight", product.get("columns"))).dim() != 2:
        return
    dtype = value_of(logits.node).dtype  # The dtype to which autocast cast the operands.
    weight = product.get("weight") or method("t", product["columns"])
    x, weight, bias = (cast(arg, dtype) for arg in (product["x"], weight, product.get("bias")))
    for index in logits.indices:
        x = Expression(operator.getitem, (x, index))
    target = loss["target"]
    tokens = (method("size", target, axis) for axis in range(value_of(target).dim()))
    x = method("reshape", x, *tokens, method("size", weight, 1))
    options = loss["reduction"], loss["ignore_index"], loss["label_smoothing"], logits.softcap
    op = torch.ops.pypto.linear_cross_entropy.default
    fused = Expression(op, (x, weight, target, bias, *options))
    steps = loss.nodes | logits.steps | product.nodes
    yield Proposal(fused, steps, {node: method("to", fused, value_of(node).dtype)})
