"""Replaces an indexer's scores and their top-k with `top_keys`.

The op sorts a query's keys by index, while stock code sorts them by score. So an indexer uses the
op only when it is given `KEYWORD`, which `index_flow.py` passes if nothing depends on that order.
"""

from __future__ import annotations

import ast
import contextlib
import copy as copying

from torch import nn

from pypto_ops.formulas.terms import Term
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.formula_rules import is_named
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.reader.source import names_in
from pypto_ops.patching.rule import Options
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention.attention_calls import ForwardRule
from pypto_ops.patching.transformers.decoding.growing import is_plain_inference
from pypto_ops.patching.transformers.indexers import indexer_steps, selection

KEYWORD = "pypto_any_order"
# With this keyword too, the caller needs no indices, only the update of the cache.
UNREAD = "pypto_unread"
# Labels the edited code. The report lists the op under the module that passes the keyword.
MARK = "an indexer on top_keys"
_STEP = "the short cuts of an indexer"

_FAMILIES = "DeepseekV32", "GlmMoeDsa", "MistralLarge4Text", "Glm5NextText", "Qwen4TextQSA"
_FORMS = [f"{family}Indexer.forward" for family in _FAMILIES]
_STAND_INS = {
    "select_indexer_tokens": selection.select_tokens,
    "select_compression_indices": selection.select_groups,
}


def _scoring(lines: list[ast.stmt]) -> int:
    """Return the index of the line `scores = torch.matmul(q.float(), k...)` in a known forward."""
    return next(index for index, line in enumerate(lines) if "torch.matmul(" in ast.unparse(line))


def form_of(forward: object) -> str:
    tree = source.definition(source.layers(forward)[-1])
    if tree.args.kwarg and (name := upstream.name_among(_FORMS, forward)):
        return name
    digest = upstream.digest_of(forward)
    raise upstream.UnknownCode(f"its indexer's code is not a known form (digest {digest})")


def is_known(module: nn.Module) -> bool:
    """Tell whether `module` is an indexer that chooses among the keys that its mask allows."""
    try:
        return is_named(module, "Indexer") and bool(form_of(declared_class(type(module)).forward))
    except source.Unreadable:
        return False


def facts_of(forward: object) -> list[Fact]:
    """Return the facts under which the op can replace the end of an indexer's forward."""
    function, form = source.layers(forward)[-1], form_of(forward)
    lines = source.body(function)
    # What comes before the scores still runs.
    apart = {*names_in(lines)} - {*names_in(lines[_scoring(lines) :])}
    facts = upstream.relied_on(form, function, but=apart)
    select = ast.unparse(source.call_of(lines[-1]).func)
    facts += upstream.called_by(function, select)
    return facts + upstream.called_by(function.__globals__[select], "select_topk_indices")


def _keywords(copy: Copy) -> str:
    assert copy.tree.args.kwarg is not None  # `form_of` has checked it.
    return copy.tree.args.kwarg.arg


def _add_short_cuts(copy: Copy, owner: Term, scoring: list[Fact]) -> None:
    """Add the fast path for one decoded token, and project just one query head while all keys fit
    the budget, since the scores then decide nothing."""
    step, facts = indexer_steps.read(copy, owner)
    _, x, tables, mask, cache = source.parameters(copy.inner)
    named, ours, fails = _keywords(copy), copy.refer(step), copy.use([_STEP], [*scoring, *facts])

    def narrowed(node: ast.AST) -> ast.AST:
        other = {"self.index_n_heads": "1", f"self.index_qk_proj({x})": "_pypto_heads"}
        if not isinstance(node, ast.Attribute | ast.Call) or ast.unparse(node) not in other:
            return node
        text = ast.unparse(node)
        return source.expression(f"{text} if _pypto_heads is None else {other[text]}", node)

    lines = copy.tree.body = [source.edited(line, narrowed) for line in copy.tree.body]
    may_cut = f"{named}.get({KEYWORD!r}) and {copy.refer(is_plain_inference)}() and not {fails}"
    token = f"{ours}.token(self, {x}, {tables}, {mask}, {cache}, {named})"
    first = (
        f"_pypto_may_cut = {may_cut}",
        f"if _pypto_may_cut and (_pypto_indices := {token}) is not None: return _pypto_indices",
        f"_pypto_heads = {ours}.last_heads(self, {x}, {mask}) if _pypto_may_cut else None",
    )
    lines[:0] = (source.statement(each, lines[0]) for each in first)


class Indexer(ForwardRule):
    """Edits the indexer itself. `index_flow.TopKeys` reports the op, so this rule has no name."""

    def is_chosen(self, options: Options) -> bool:
        return selection.OP in options.ops

    def concerns(self, module: nn.Module) -> bool:
        return is_named(module, "Indexer")

    def edit_forward(self, copy: Copy, owner: Term) -> None:
        facts = facts_of(copy.inner)
        lines = copy.tree.body
        first, *scoring, last = copying.deepcopy(lines[(place := _scoring(lines)) :])
        query, key = (names_in([operand])[0] for operand in source.call_of(first).args)
        # Between the ReLU and the sum come the lines that compute the heads' weights, if any.
        weighing, call = scoring[1:-1], source.call_of(last)
        if weighing:
            facts.append(Fact("not self.softmax_scale > 0", (), "its scale is not positive"))
        weights = source.targets(weighing[-1])[0] if weighing else "None"
        operands = f"{copy.choice.options.any_device}, {query}, {key}, {ast.unparse(call.args[1])}"
        test = f"{_keywords(copy)}.get({KEYWORD!r})"
        test += f" and not {copy.use([MARK], facts)} and {copy.refer(selection.takes)}({operands})"
        call.func = source.expression(copy.refer(_STAND_INS[ast.unparse(call.func)]), call)
        call.args[:1] = (source.expression(name, call) for name in (query, key, weights))
        lines.insert(place, source.branch(test, [*weighing, last], [], first))
        if form_of(copy.inner) == indexer_steps.FORM:
            unread = f"if {_keywords(copy)}.get({UNREAD!r}): return None"
            lines.insert(place, source.statement(unread, first))
            with contextlib.suppress(source.Unreadable):
                _add_short_cuts(copy, owner, facts)
