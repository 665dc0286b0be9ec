"""Puts `sparse_attention` in the place of SDPA under a mask that was built from chosen keys.

The layer's code gets a `Chosen` where it would build that mask. If the op then declines the call,
the mask is built after all.
"""

import ast
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import PLAIN_TENSORS
from pypto_ops.formulas.terms import Term
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.formula_rules import is_attention
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import Reader
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.reader.source import names_in
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention import attention_calls
from pypto_ops.patching.transformers.attention.attention import are_heads
from pypto_ops.patching.transformers.attention.attention_calls import ForwardRule, Site
from pypto_ops.patching.transformers.indexers import selection

OP = "sparse_attention"
# The argument in which a layer gets an earlier one's indices.
PREVIOUS = "prev_topk_indices"

BUILDER, _SCATTER = "build_attention_mask_from_topk", "build_selection_mask"
_KEYWORDS = ["topk_indices", "query_states", "kv_length"]


class Chosen:
    """A call of transformers' builder of the mask, which has been put off."""

    def __init__(
        self, build: Any, config: Any, topk_indices: Any, query_states: Any, kv_length: Any
    ) -> None:
        self.build, self.config = build, config
        self.indices, self.query, self.keys = topk_indices, query_states, kv_length

    def mask(self) -> Any:
        return self.build(self.config, self.indices, self.query, self.keys)

    def fits(self, query: Tensor, keys: int) -> bool:
        """Tell whether all heads of `query` share these indices into so many keys."""
        indices = self.indices
        if type(indices) not in PLAIN_TENSORS or indices.dtype not in (torch.int32, torch.int64):
            return False
        is_shaped = indices.dim() == 3 and indices.shape[:2] == (query.shape[0], query.shape[2])
        return is_shaped and self.keys == keys and indices.device == query.device

    def in_range(self) -> Tensor:
        """The mask ignores an index past the keys, which the ops would refuse."""
        if selection.are_below(self.indices, self.keys):
            return self.indices
        return self.indices.masked_fill(self.indices >= self.keys, -1)


def _size(query: Tensor, key: Tensor) -> int:
    return policy.expansion(query.shape[1] // key.shape[1], query.shape[2], key.shape[2])


def _attend(
    is_named: bool, function: Any, module: Any, query: Any, key: Any, value: Any, mask: Any, /,
    **kwargs: Any,
) -> Any:  # fmt: skip
    if isinstance(mask, Chosen):
        is_taken = attention_calls.is_plain(kwargs) and attention_calls.are_alike(query, key, value)
        is_taken = is_taken and are_heads(query, key, value) and mask.fits(query, key.shape[2])
        if is_taken and policy.uses(OP, query, is_named, _size(query, key)):
            rest = mask.in_range(), kwargs.get("scaling")
            return attention_calls.result(
                torch.ops.pypto.sparse_attention(query, key, value, *rest)
            )
        mask = mask.mask()
    return function(module, query, key, value, mask, **kwargs)


def _with_later(lines: list[Any], after: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each statement, those in an `if` too, with the ones that run after it."""
    for index, line in enumerate(lines):
        later = [*lines[index + 1 :], *after]
        yield from _with_later(line.body, later) if isinstance(line, ast.If) else [(line, later)]


def builder(function: Any, lines: list[Any], site: Site) -> tuple[ast.Call, list[Fact]]:
    """Return the call that builds a mask for `site` alone, and the facts of what it builds."""
    for line, later in _with_later(lines[: site.line], lines[site.line :]):
        match line:
            case ast.Assign([ast.Name(site.mask)], ast.Call(callee, [config], named) as call):
                is_usual = (ast.unparse(callee), ast.unparse(config)) == (BUILDER, "self.config")
                is_private = names_in(later).count(site.mask) == 1
                if is_usual and is_private and [each.arg for each in named] == _KEYWORDS:
                    found = Reader(function, {}).read(callee)
                    facts = upstream.relied_on(BUILDER, found.value)
                    facts += upstream.called_by(found.value, _SCATTER)
                    return call, [*found.needs, *facts]
    raise upstream.UnknownCode("it does not build its mask in a way that we know")


def reuses(module: nn.Module) -> bool:
    """Tell whether a module takes part in handing indices from layer to layer."""
    return PREVIOUS in source.parameters(declared_class(type(module)).forward)


def is_sparse(module: nn.Module) -> bool:
    """A layer that reuses an earlier one's choice has None for its indexer."""
    has_indices = "indexer" in module._modules or ("indexer" in vars(module) and reuses(module))
    # Before transformers 5.26, each model had code of its own for its masks.
    is_recent = has_indices and hasattr(sys.modules.get("transformers.masking_utils"), BUILDER)
    return is_recent and is_attention(module)


class Sparse(ForwardRule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return is_sparse(module)

    def edit_forward(self, copy: Copy, owner: Term) -> None:
        site = attention_calls.find(copy.inner, copy.tree.body, owner)
        call, facts = builder(copy.inner, copy.tree.body, site)
        put_off = partial(Chosen, copy.read(call.func).value)
        call.func = copy.instead(call.func, put_off, [OP], [*site.facts, *facts])
        site.hand_to(copy, _attend)
