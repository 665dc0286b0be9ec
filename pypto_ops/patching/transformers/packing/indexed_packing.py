"""Keeps the documents of a packed row apart in a model whose attention has an indexer.

Such a model's mask is a running count of tokens. Given `cu_seq_lens_q`, transformers makes the
count jump between documents, and the indexer then chooses keys only from the query's document. This
works only for a single row without a cache.
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pypto_ops.patching import guards
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.packing import boundaries
from pypto_ops.patching.transformers.packing.documents import Documents

if TYPE_CHECKING:
    from transformers import PreTrainedModel

LAYER_TYPE = "indexed_attention"
# Labels a forward whose keywords reach the function that builds that mask.
COUNTS = "a mask of counts"

_MAKER = "create_compression_mask"


def _maker_facts(maker: object) -> list[guards.Fact]:
    known = upstream.relied_on(_MAKER, maker)
    return [*known, *upstream.called_by(maker, "_create_varlen_compression_mask")]


def note(copy: Copy) -> None:
    """Label the model's forward, if it passes its `**kwargs` unchanged to the mask function."""
    nodes, named = list(ast.walk(copy.tree)), getattr(copy.tree.args.kwarg, "arg", None)
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == _MAKER]
    if not (calls and named and copy.tree.name == "forward"):
        return
    spreads = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg is None]
    is_unchanged = all(n in spreads for n in nodes if isinstance(n, ast.Name) and n.id == named)
    if is_unchanged and all(f"**{named}" in map(ast.unparse, call.keywords) for call in calls):
        maker = copy.read(calls[0].func)
        copy.use([COUNTS], [*maker.needs, *guards.proven(_maker_facts, maker.value).facts])


def keywords(
    model: PreTrainedModel, named: dict[str, Any], found: Documents
) -> dict[str, Tensor] | None:
    """Return the keywords that declare the documents, or None if this call cannot use them."""
    has_more = named.get("attention_mask") is not None or boundaries.makes_cache(model, named)
    if has_more or found.index.shape[0] != 1:
        return None
    return {"cu_seq_lens_q": found.offsets[0].int().to(found.index.device)}
