"""Replaces SDPA with `sparse_attention`, where the mask is built from an indexer's chosen keys.

The layer's code gets a `Chosen` instead of that mask. If the op then declines the call, the mask is
built after all.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

OP = "sparse_attention"
# The argument in which a layer gets an earlier one's indices.
PREVIOUS = "prev_topk_indices"

BUILDER, _SCATTER = "build_attention_mask_from_topk", "build_selection_mask"
_KEYWORDS = ["topk_indices", "query_states", "kv_length"]


class Chosen:
    """A deferred call of transformers' mask builder."""

    def __init__(
        self,
        build: Callable[..., Tensor],
        config: PreTrainedConfig,
        topk_indices: Tensor,
        query_states: Tensor,
        kv_length: int,
    ) -> None:
        self.build, self.config = build, config
        self.indices, self.query, self.keys = topk_indices, query_states, kv_length

    def mask(self) -> Tensor:
        return self.build(self.config, self.indices, self.query, self.keys)

    def fits(self, query: Tensor, keys: int) -> bool:
        """Tell whether all heads of `query` share these indices into so many keys."""
        indices = self.indices
        if type(indices) not in PLAIN_TENSORS or indices.dtype not in (torch.int32, torch.int64):
            return False
        is_shaped = indices.dim() == 3 and indices.shape[:2] == (query.shape[0], query.shape[2])
        return is_shaped and self.keys == keys and indices.device == query.device

    def in_range(self) -> Tensor:
        """Return the indices with -1 for any beyond the keys. The mask ignores those, but the ops
        refuse them."""
        if selection.are_below(self.indices, self.keys):
            return self.indices
        return self.indices.masked_fill(self.indices >= self.keys, -1)


def _size(query: Tensor, key: Tensor) -> int:
    return policy.expansion(query.shape[1] // key.shape[1], query.shape[2], key.shape[2])


def _attend(
    is_named: bool, function: Callable[..., object], module: nn.Module, query: Tensor, key: Tensor,
    value: Tensor, mask: Tensor | Chosen | None, /, **kwargs: Any,
) -> object:  # fmt: skip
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


def _with_later(
    lines: list[ast.stmt], after: list[ast.stmt]
) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Yield each statement, those in an `if` too, with the ones that run after it."""
    for index, line in enumerate(lines):
        later = [*lines[index + 1 :], *after]
        yield from _with_later(line.body, later) if isinstance(line, ast.If) else [(line, later)]


def builder(
    function: FunctionType, lines: list[ast.stmt], site: Site
) -> tuple[ast.Call, list[Fact]]:
    """Return the call that builds the mask, which only `site` may use, and the builder's facts."""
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
    raise upstream.UnknownCode("it does not build its mask in a recognised way")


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
