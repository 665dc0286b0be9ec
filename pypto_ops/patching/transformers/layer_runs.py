"""Gathers decoder layers into runs, each of which is one call of `decoder_layers`."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pypto_ops import policy
from pypto_ops.patching.guards import Check
from pypto_ops.patching.snapshot import Snapshot
from pypto_ops.patching.transformers import growing, joints, paged
from pypto_ops.patching.transformers.layer_operands import Declined, Operands, collect
from pypto_ops.patching.transformers.layer_proofs import Half
from pypto_ops.patching.transformers.layer_states import States

OP = "blocks"
# With more rows than this the products take all the time, and the single ops do as well.
MOST_ROWS = 16


class Proofs(NamedTuple):
    """What is known of all the layers that share a plan."""

    first: Half
    second: Half | None
    # Passes while a call of the layer would do no more than its forward.
    call: Check
    cache_name: str
    is_named: bool


class _Memo(NamedTuple):
    """What was found for a layer, for hidden states of one dtype, device and width."""

    snapshot: Snapshot
    like: tuple[Any, ...]
    operands: Operands
    is_only_forward: bool


_MEMOS: WeakKeyDictionary[Any, _Memo] = WeakKeyDictionary()


def suits(x: Any) -> bool:
    """Tell whether these hidden states are few, and nothing records or transforms the call."""
    if not growing.is_plain_inference() or type(x) is not Tensor or x.dim() != 3:
        return False
    return 0 < x.shape[0] * x.shape[1] <= MOST_ROWS and not torch._C._is_any_autocast_enabled()


def _is_table(table: Any, x: Tensor) -> bool:
    if type(table) is not Tensor or (table.dtype, table.device) != (x.dtype, x.device):
        return False
    return table.dim() == 3 and table.shape[:2] in ((1, x.shape[1]), x.shape[:2])


class Run:
    """The layers that are to follow one another on `x`, all called with these keywords.

    Only their attention mask may differ. Nothing is written before `finish`.
    """

    def __init__(self, x: Tensor, keywords: dict[str, Any], cache_name: str) -> None:
        self.x, self.like = x, (x.dtype, x.device, x.shape[2])
        self.keywords, self.cache = keywords, keywords.get(cache_name)
        self.is_paged = paged.is_paged(self.cache)
        others = keywords.keys() - joints.IDLE_KEYWORDS - {"position_embeddings", "attention_mask"}
        if self.is_paged:
            self.is_open = len(x) == 1 and paged.is_plain(keywords)
        else:
            is_idle = all([keywords[name] is None for name in others - {cache_name}])
            self.is_open = is_idle and self.cache is not None
        self.layers: list[tuple[Any, Proofs, Operands]] = []
        self.weights: list[Tensor] = []
        # Two for each layer. None stands for keys or values that have yet to be lengthened.
        self.caches: list[Any] = []
        self.settings: dict[str, Any] = {}
        self.indexes: set[int] = set()
        self.checked: set[int] = set()
        self.growth: growing.Growth | None = None
        self.growing: list[Any] = []
        self.states: States | None = None
        self.pages: paged.Pages | None = None
        self.attention: tuple[Any, ...] | None = None

    def _operands(self, layer: Any, proofs: Proofs) -> tuple[_Memo, list[Tensor]]:
        """A snapshot vouches for what is the layer's own. What it shares with like layers, such as
        the code of its classes, is checked on the first of them."""
        first, second, call = proofs[:3]
        memo = _MEMOS.get(layer)
        weights = memo.snapshot.get(layer) if memo and memo.like == self.like else None
        if memo and weights and memo.is_only_forward and id(proofs) in self.checked:
            return memo, weights
        if first.check.fails(layer):
            raise Declined
        has_second = second is None or not second.check.fails(layer)
        is_only_forward = not call.fails(layer)
        if memo and weights and has_second and memo.is_only_forward == is_only_forward:
            self.checked.update([id(proofs)] * is_only_forward)
            return memo, weights
        operands, weights = collect(layer, first, second if has_second else None, self.x)
        # A layer whose MLP has a hook or an adapter is looked at anew for each token.
        is_settled = operands.is_whole or second is None
        memo = _Memo(is_settled and Snapshot(layer, weights), self.like, operands, is_only_forward)
        if is_settled:
            _MEMOS[layer] = memo
        return memo, weights

    def _suits_attention(self, operands: Operands, mask: Any) -> bool:
        x, tables = self.x, self.keywords.get("position_embeddings")
        if tables is None or not all([_is_table(table, x) for table in tables]):
            return False
        (cos, sin), tokens = tables, x.shape[1]
        if cos.shape != sin.shape or not (
            operands.turns_part or cos.shape[2] == operands.head_size
        ):
            return False
        if mask is None or self.is_paged:
            return tokens == 1 or self.is_paged
        is_usual = type(mask) is Tensor and mask.dtype is torch.bool and mask.device == x.device
        return is_usual and mask.shape[:-1] in ((1, 1, tokens), (len(x), 1, tokens))

    def _keys_and_values(self, operands: Operands, mask: Any) -> list[Any] | None:
        form = operands.head_size, operands.turns_part
        if self.attention is None:
            if not self._suits_attention(operands, mask):
                return None
        elif mask is not self.attention[0] or form != self.attention[1]:
            return None
        if self.is_paged:
            pages = paged.pages_for(self.cache, operands.index, self.x)
            if pages is None or pages.group != (self.pages or pages).group:
                return None
            self.pages, caches = pages, list(pages[:2])
        else:
            self.growth = self.growth or growing.Growth(self.cache, self.x)
            if (past := self.growth.layer(operands.index)) is None:
                return None
            (batch, _, _, size), tokens = (shape := past.keys.shape), self.x.shape[1]
            if shape != past.values.shape or (batch, size) != (len(self.x), operands.head_size):
                return None
            if mask is not None and mask.shape[3] != growing.seen_rows(past) + tokens:
                return None
            self.growing.append(past)
            caches = [None, None]
        self.attention = mask, form
        return caches

    def add(self, layer: Any, proofs: Proofs, mask: Any, skips_call: bool) -> bool:
        """Take the layer if it can join, with or without its MLP. Tell whether it could."""
        if not self.is_open:
            return False
        try:
            memo, weights = self._operands(layer, proofs)
        except Declined:
            return False
        operands, settings = memo.operands, self.settings
        if (skips_call and not memo.is_only_forward) or operands.index in self.indexes:
            return False
        if not operands.settings.items() <= settings.items():
            settings = operands.settings | settings
            if not operands.settings.items() <= settings.items():
                return False
        if operands.head_size:
            caches = self._keys_and_values(operands, mask)
        elif mask is None and not self.is_paged:
            self.states = self.states or States(self.cache, self.x)
            caches = self.states.of(operands.index)
        else:
            return False
        if caches is None:
            return False
        self.layers.append((layer, proofs, operands))
        self.weights += weights
        self.caches += caches
        self.indexes.add(operands.index)
        self.settings, self.is_open = settings, operands.is_whole
        return True

    def _call(self) -> Tensor:
        arguments, tokens = dict(self.settings), self.x.shape[1]
        if self.attention:
            arguments["cos"], arguments["sin"] = self.keywords["position_embeddings"]
        if self.pages:
            names = "slots", "block_table", "lengths", "query_starts"
            arguments |= zip(names, paged.describe(self.pages, self.keywords), strict=True)
        elif self.attention:
            arguments["mask"] = self.attention[0]
        longer = growing.extended(self.growing, tokens)
        seen = iter(growing.seen(self.growing, longer, tokens))
        caches = [next(seen) if cache is None else cache for cache in self.caches]
        names = "; ".join([operands.names for _, _, operands in self.layers])
        out: Tensor = torch.ops.pypto.decoder_layers.default(
            self.x, self.weights, names, caches, **arguments
        )
        growing.commit(self.growing, longer, tokens)
        if self.states:
            self.states.commit()
        return out

    def _was_stale(self) -> bool:
        """A snapshot does not see a weight's `data` replaced, but the op then refuses it."""
        for layer, proofs, operands in self.layers:
            _MEMOS.pop(layer, None)
            try:
                second = proofs.second if operands.is_whole else None
                if collect(layer, proofs.first, second, self.x)[0] != operands:
                    return True
            except Declined:
                return True
        return False

    def finish(self) -> Tensor | None:
        """Return the last layer's result, or None if the layers must be called after all."""
        layer, proofs, operands = self.layers[-1]
        work = {"rows": self.x.shape[0] * self.x.shape[1], "layers": len(self.layers)}
        if not policy.uses(OP, self.x, proofs.is_named, **work):
            return None
        try:
            x = self._call()
        except RuntimeError:
            if self._was_stale():
                return None
            raise
        if operands.is_whole:
            return x
        out = layer.mlp(layer.post_attention_layernorm(x))
        return x + (out[0] if isinstance(out, tuple) else out)
