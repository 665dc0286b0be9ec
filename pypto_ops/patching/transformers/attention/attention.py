"""Replaces SDPA with `attention`, both in a model's own code and in transformers' SDPA function.

Where a layer looks up its attention function, this rule also substitutes our eager and paged
versions (`eager.py`, `paged.py`).
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import PLAIN_TENSORS, is_ordinary, takes
from pypto_ops.ops.attention.attention import LARGEST_HEAD
from pypto_ops.patching import guards
from pypto_ops.patching.formula_rules import is_attention
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers.attention import eager, paged
from pypto_ops.patching.transformers.masks import masks, unbuilt
from pypto_ops.patching.trials import on_own_thread

if TYPE_CHECKING:
    from pypto_ops.formulas.terms import Term

OP = "attention"

ops, _SDPA = torch.ops.pypto, torch._C._nn.scaled_dot_product_attention
_HOME = "transformers.integrations.sdpa_"
# Up to transformers 5.18, continuous batching has an entry of its own.
_PAGED_ENTRY = "paged|sdpa"


def _runs(is_named: bool, key: Tensor, mask: object) -> bool:
    """Tell whether to use `attention`. A lazy mask is made only if the answer is yes."""
    return policy.uses(OP, key, is_named) or masks.causal_in(mask) is not None


def are_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tell whether these have the shapes that our attention ops take."""
    if not (query.dim() == key.dim() == 4 and key.shape[:-1] == value.shape[:-1]):
        return False
    is_narrow = query.shape[3] <= LARGEST_HEAD and value.shape[3] <= LARGEST_HEAD
    return is_narrow and key.shape[0] == query.shape[0] and query.shape[1] % key.shape[1] == 0


def _suits(
    is_named: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: object,
    form: eager.Form | None = None,
) -> bool:
    """Tell whether `attention` is wanted for these heads, and takes them."""
    if not (takes(query, key, value) and type(query) in PLAIN_TENSORS):
        return False
    if not are_heads(query, key, value):
        return False
    is_wanted = _runs(is_named, key, mask)
    return is_wanted or (form is not None and policy.uses_on_step(form.work, query, key))


def _attend(
    is_named: bool, any_layout: bool, query: Tensor, key: Tensor, value: Tensor,
    attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    causal, out = masks.causal_in(attn_mask), None
    is_suited = dropout_p == 0 and _suits(is_named, query, key, value, attn_mask)
    if is_suited and (enable_gqa or key.shape[1] == query.shape[1]):
        if causal and causal.dtype == torch.bool and not is_causal and causal.fits(query, key):
            out = causal.attend(query, key, value, scale)
        elif (mask := unbuilt.plain(attn_mask)) is None or is_ordinary(mask):
            out = ops.attention(query, key, value, mask, is_causal, scale)
    if out is None:
        operands = query, key, value, unbuilt.plain(attn_mask), dropout_p, is_causal
        return _SDPA(*operands, scale=scale, enable_gqa=enable_gqa)
    # SDPA's result has the query's memory layout, and code may rely on that to call `view`.
    return out if any_layout or query.stride(1) < query.stride(2) else out.contiguous()


def _groups_heads(
    is_named: bool, stock: Callable[..., bool], mask: object, key: Tensor, *rest: object
) -> bool:
    """Replace `use_gqa_in_sdpa`. Our op never needs the keys repeated for grouped queries."""
    return (_runs(is_named, key, mask) and is_ordinary(key)) or stock(mask, key, *rest)


@on_own_thread
def _try_as_sdpa(function: Callable[..., object]) -> None:
    random = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=random, dtype=torch.float32, device="cpu")
    module = SimpleNamespace(num_key_value_groups=2, is_causal=True, layer_idx=0)
    for rows in (1, 3):
        query, key, value = draw(2, 4, rows, 8), draw(2, 2, 5, 8), draw(2, 2, 5, 8)
        mask = None if rows == 1 else draw(2, 1, rows, 5) < 1
        expected = _SDPA(query, key, value, mask, scale=0.3, enable_gqa=True).transpose(1, 2)
        try:
            found = function(module, query, key, value, mask, dropout=0.0, scaling=0.3)
            torch.testing.assert_close(found, (expected, None))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            raise source.Unreadable(f"{function.__name__} has an unknown formula") from None


def _plain_sdpa(function: Callable[..., object]) -> list[Fact]:
    """Return the facts under which an entry of the attention table computes plain SDPA.

    The entry's name fixes its meaning across releases, and a trial confirms it.
    """
    facts = followed(function)
    _try_as_sdpa(function)
    return facts


def plain_sdpa(function: Callable[..., object]) -> Check:
    return guards.proven(_plain_sdpa, function)


def is_table(value: object) -> bool:
    return type(value).__name__ == "AttentionInterface"


class Attention(Rule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        return is_attention(module)

    def obstacle(self, module: nn.Module) -> str | None:
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", None)
        function = eager.function_of(module) if chosen in ("eager", eager.PAGED_ENTRY) else None
        if eager.is_for_sinks_or_a_cap(function):
            return eager.proof(function)[1].why(module) or eager.why_seen(module)
        is_other = chosen not in ("sdpa", _PAGED_ENTRY, None)
        return f"the model uses {chosen!r} attention, not 'sdpa'" if is_other else None

    def edit(self, copy: Copy) -> None:
        paged.redirect_cache_update(copy)

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        match node:
            case ast.Call(ast.Attribute(table, "get_interface")) | ast.Subscript(
                table, _, ast.Load()
            ):
                found = copy.read(table)
                return _swap_lookup(copy, node, found) if is_table(found.value) else None
            case ast.Call(callee):
                return _swap_call(copy, node, copy.read(callee))
        return None


def _swap_call(copy: Copy, call: ast.Call, callee: Term) -> ast.expr | None:
    is_named = copy.choice.options.any_device
    is_transformers = source.home(copy.inner).startswith(_HOME)
    if callee.value is _SDPA:
        # transformers' own function does not depend on the strides of the result.
        ours = functools.partial(_attend, is_named, is_transformers)
        call.func = copy.instead(call.func, ours, [OP], callee.needs)
        return call
    if is_transformers and getattr(callee.value, "__name__", "") == "use_gqa_in_sdpa":
        groups = functools.partial(_groups_heads, is_named, callee.value)
        call.func = copy.instead(call.func, groups, [], guards.proven(followed, copy.inner).facts)
        return call
    return None


def _swap_lookup(copy: Copy, node: ast.expr, table: Term) -> ast.expr | None:
    stock = table.value.get("sdpa")
    if (helper := copy.helper(stock)) is None:
        return None
    is_named = copy.choice.options.any_device
    entry = functools.partial(paged.entry, is_named=is_named)
    # Each stock function, our replacement, and the check that guards it.
    entries = [(stock, entry(helper.function, plain_sdpa(stock)), Check(helper.facts).fails)]
    if old := table.value.get(_PAGED_ENTRY):
        entries.append((old, entry(old, guards.proven(followed, old)), bool))
    form, check = eager.proof(own := copy.inner.__globals__.get(eager.NAME))
    if own and form is not None:
        ours = eager.entry(own, form, functools.partial(_suits, is_named, form=form))
        entries.append((own, ours, check.fails))
        if batched := table.value.get(eager.PAGED_ENTRY):
            ours = entry(batched, eager.paged_proof(table.value), is_eager=True)
            entries.append((batched, ours, bool))

    def choose(found: object) -> object:
        for known, ours, fails in entries:
            if found is known and not fails(None):
                return ours
        return found

    copy.use(helper.uses, [*table.needs, *guards.entry(table.value, "sdpa"), *helper.facts])
    if own and form is not None and hasattr(copy.module, "config"):
        # For the report: eager attention runs on the op whatever has happened to the sdpa entry.
        is_eager = Fact("self.config._attn_implementation != 'eager'", (), "it is not eager")
        copy.use([OP], [*table.needs, is_eager, *check.facts])
    return ast.Call(source.expression(copy.refer(choose), node), [node], [])
