"""Gathers decoder layers into runs, each of which is one call of `decoder_layers`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops import policy
from pypto_ops.core.op import OPS
from pypto_ops.ops._layers import layers_of
from pypto_ops.patching.quantized.stored import by_row
from pypto_ops.patching.rule import PLAN
from pypto_ops.patching.transformers import growing, joints, layer_memos, paged
from pypto_ops.patching.transformers.layer_memos import MEMOS, Extent, Kind, Memo
from pypto_ops.patching.transformers.layer_operands import Form
from pypto_ops.patching.transformers.layer_proofs import Proofs
from pypto_ops.patching.transformers.layer_states import States

OP = "blocks"
# With more rows than this the products take all the time, and the single ops do as well.
MOST_ROWS = 16
MASK = "attention_mask"

_OP = torch.ops.pypto.decoder_layers.default
_FAKE = OPS[_OP].fake
_DEFAULTS = {each.name: each.default_value for each in _OP._schema.arguments[4:]}
_PAGING = "slots", "block_table", "lengths", "query_starts"
_READ = {*joints.IDLE_KEYWORDS, "position_embeddings", MASK}
_NO_MASK = object()


def suits(x: Any) -> bool:
    """Tell whether these hidden states are few, and nothing records or transforms the call."""
    if not growing.is_plain_inference() or type(x) is not Tensor or len(shape := x.shape) != 3:
        return False
    is_few = 0 < shape[0] * shape[1] <= MOST_ROWS
    return is_few and (not torch._C._is_any_autocast_enabled() or _is_lowered_already(x))


def _is_lowered_already(x: Tensor) -> bool:
    """Trainers generate under autocast. On the CPU that leaves a model of its own dtype alone."""
    return x.is_cpu and x.dtype == torch.get_autocast_dtype("cpu")


def is_refusal(fake: Any, arguments: Any) -> bool:
    """Tell whether an op refuses these arguments, which it does before it writes anything."""
    try:
        fake(*arguments)
    except RuntimeError:
        return True
    return False


class _Run:
    """The layers that are to follow one another on `x`, all called with these keywords.

    Only their attention mask may differ. Nothing is written before `finish`.
    """

    def __init__(self, x: Tensor, keywords: dict[str, Any], forward: "Forward") -> None:
        self.x, self.keywords, self.forward = x, keywords, forward
        self.batch, self.tokens, width = x.shape
        self.like = x.dtype, x.device, width
        self.cache = keywords.get(forward.cache_name)
        self.is_paged = paged.is_paged(self.cache)
        if self.is_paged:
            self.is_possible = self.batch == 1 and paged.is_plain(keywords)
        else:
            given = [name for name in keywords.keys() - _READ if keywords[name] is not None]
            self.is_possible = given == [forward.cache_name]
        # The kinds of layer that have passed their checks for this run, each with its mask.
        self.masks: dict[Kind, Any] = {}
        self.settings: dict[str, Any] = {}
        # Each layer and its mask, by its place in the cache.
        self.layers: dict[int, tuple[Any, Any]] = {}
        self.names: list[str] = []
        self.weights: list[Tensor] = []
        # Two for each layer that is not in `growth`, by their place among the op's caches.
        self.caches: dict[int, Any] = {}
        self.growth: growing.Growth | None = None
        self.states: States | None = None
        self.pages: paged.Pages | None = None

    def _has_tables(self, form: Form) -> bool:
        tables = self.keywords.get("position_embeddings")
        if not isinstance(tables, tuple | list) or list(map(type, tables)) != [Tensor, Tensor]:
            return False
        (cos, sin), shape = tables, tables[0].shape
        if not (cos.dtype, cos.device) == (sin.dtype, sin.device) == self.like[:2]:
            return False
        is_wide = len(shape) == 3 and (form.turns_part or shape[2] == form.head_size)
        return is_wide and shape == sin.shape and shape[0] in (1, self.batch)

    def _takes_mask(self, form: Form, mask: Any) -> bool:
        if self.is_paged:
            return bool(form.head_size)
        if mask is None:
            return self.tokens == 1 or not form.head_size
        if type(mask) is not Tensor:
            return False
        if not form.head_size:  # A delta rule's mask zeroes the tokens that are padding.
            return mask.is_cpu and mask.shape == self.x.shape[:2] and bool((mask == 1).all())
        is_usual = mask.dtype is torch.bool and mask.device == self.like[1]
        return is_usual and mask.shape[:-1] in ((1, 1, self.tokens), (self.batch, 1, self.tokens))

    def admit(self, kind: Kind, mask: Any) -> bool:
        """Let layers of this kind, which have just passed their checks, join with this mask."""
        if not self.is_possible or (form := kind.form) is None or not self._takes_mask(form, mask):
            return False
        own = dict(form.settings)
        if form.head_size:
            if not self._has_tables(form):
                return False
            own["cos"], own["sin"] = self.keywords["position_embeddings"]
            own["mask"] = None if self.is_paged else mask
        for name in own.keys() & self.settings.keys():
            ours, theirs = own[name], self.settings[name]
            if ours is not theirs and (name == "mask" or ours != theirs):
                return False
        self.settings |= own
        self.masks[kind] = mask
        return True

    def add(self, layer: Any, mask: Any, memo: Memo, weights: list[Tensor]) -> bool:
        """Take a layer of a kind that was admitted, if its part of the cache allows."""
        form: Any = memo.kind.form
        if (index := memo.place) in self.layers:
            return False
        if form.head_size and not self.is_paged:
            self.growth = self.growth or growing.Growth(self.cache, self.tokens)
            if not self.growth.add(index):
                return False
        elif caches := self._pages(index) if self.is_paged else self._states(index):
            self.caches[2 * len(self.layers)] = caches
        else:
            return False
        for place in form.shared_scales:
            weights[place] = by_row(weights[place], weights[place - 1])
        self.layers[index] = layer, mask
        self.names.append(form.names)
        self.weights += weights
        return True

    def _pages(self, index: int) -> Any:
        if self.pages:
            return paged.beside(self.cache, index, self.pages, self.x)
        self.pages = paged.pages_for(self.cache, index, self.x)
        return self.pages and self.pages[:2]

    def _states(self, index: int) -> Any:
        self.states = self.states or States(self.cache, self.x)
        return self.states.of(index)

    def _wins_on_npu(self, growth: growing.Growth | None) -> bool:
        layers = layers_of(self.weights, "; ".join(self.names), [self.x] * 2 * len(self.names))
        if self.pages:
            keys = paged.longest(self.keywords)
        else:
            pasts = growth.layers if growth else ()
            keys = self.tokens + max((past.keys.shape[2] for past in pasts), default=0)
        return policy.layers_win(layers, self.batch * self.tokens, keys)

    def finish(self) -> Tensor | None:
        """Return the last layer's result, or None if the layers must be called after all."""
        # It holds the cache's tensors, which layers that are called would then have to copy.
        growth, self.growth = self.growth if self.growth and self.growth.layers else None, None
        if not (self.x.is_cpu or self.forward.is_named or self._wins_on_npu(growth)):
            return None
        caches, settings = growth.extend() if growth else [], _DEFAULTS | self.settings
        for place, both in self.caches.items():
            caches[place:place] = both
        if self.pages:
            if (paging := paged.describe(self.pages, self.keywords)) is None:
                return None
            settings.update(zip(_PAGING, paging, strict=True))
        elif not growth:
            settings["mask"] = None
        arguments = self.x, self.weights, "; ".join(self.names), caches, *settings.values()
        try:
            out: Tensor = _OP(*arguments)
        except BaseException as error:
            if growth:
                growth.undo()
            if not (isinstance(error, RuntimeError) and is_refusal(_FAKE, arguments)):
                raise
            # Stock code may take what the op does not: a cache of another dtype, say, or a weight
            # with new `data`, which no snapshot sees.
            for layer, _ in self.layers.values():
                MEMOS.pop(id(layer), None)
            return None
        if self.states:
            self.states.commit()
        return out


class Forward(NamedTuple):
    """Stands in for the forward of a layer that is called, as for a hook of its own."""

    proofs: Proofs
    cache_name: str
    is_named: bool

    def __call__(self, layer: Any, x: Any = None, /, *more: Any, **keywords: Any) -> Any:
        if more or not suits(x) or not (run := _Run(x, keywords, self)).is_possible:
            return NotImplemented
        memo = MEMOS.get(id(layer))
        weights = memo.weights(layer) if memo else None
        first, second, _ = self.proofs
        if (memo and weights == []) or first.check.fails(layer):
            return NotImplemented
        extent = Extent.FORWARD if second and not second.check.fails(layer) else Extent.FIRST_HALF
        if not (memo and weights and layer_memos.serves(memo.kind, extent, run.like)):
            memo, weights = layer_memos.look_at(layer, self.proofs, extent, x, run.like)
        form, mask = memo.kind.form, keywords.get(MASK)
        if not (form and run.admit(memo.kind, mask) and run.add(layer, mask, memo, weights)):
            return NotImplemented
        if (x := run.finish()) is None or form.is_whole:
            return NotImplemented if x is None else x
        out = layer.mlp(layer.post_attention_layernorm(x))
        return x + (out[0] if isinstance(out, tuple) else out)


def _forward_of(layer: Any) -> Forward | None:
    try:
        whole = layer.__dict__[PLAN].methods["forward"].whole
    except (AttributeError, KeyError):
        return None
    return whole if type(whole) is Forward else None


class Stack:
    """Takes hidden states through the layers of one pass, and puts each layer off if it can."""

    def __init__(self, x: Tensor, /, **keywords: Any) -> None:
        self.x, self.keywords = x, keywords
        self.run: _Run | None = None
        # The config's `layer_types`, if they have been read since a layer was last called.
        self.types: Any = None

    def keep(self, types: Any) -> Any:
        self.types = types if type(types) is list else None
        return types

    def add(self, layer: Any, mask: Any) -> None:
        """Stand in for `x = layer(x, attention_mask=mask, **keywords)`."""
        memo, run = MEMOS.get(id(layer)), self.run
        weights = memo.weights(layer) if memo else None
        is_like = run and memo and weights and run.masks.get(memo.kind, _NO_MASK) is mask
        if is_like and run.add(layer, mask, memo, weights):  # type: ignore[union-attr, arg-type]
            return
        if not self._join(layer, mask, None if weights is None else memo, weights or []):
            self.x = layer(self.finish(), attention_mask=mask, **self.keywords)

    def _join(self, layer: Any, mask: Any, memo: Memo | None, weights: list[Tensor]) -> bool:
        """Check the layer in full, and put it in the open run or else in a new one."""
        if (forward := _forward_of(layer)) is None or (memo and not weights):
            return False
        if not (self.run or suits(self.x)) or forward.proofs.call.fails(layer):
            return False
        run = self.run or _Run(self.x, self.keywords, forward)
        if not run.is_possible:
            return False
        if not (memo and layer_memos.serves(memo.kind, Extent.CALL, run.like)):
            memo, weights = layer_memos.look_at(
                layer, forward.proofs, Extent.CALL, self.x, run.like
            )
        if not (memo.kind.form and memo.kind.form.is_whole):
            return False
        is_alike = forward[1:] == run.forward[1:]
        if is_alike and run.admit(memo.kind, mask) and run.add(layer, mask, memo, weights):
            self.run = run
            return True
        if self.run is None:
            return False
        self.finish()
        return self._join(layer, mask, memo, weights)

    def finish(self) -> Tensor:
        """Run the layers that were put off, and return the hidden states."""
        run, self.run, self.types = self.run, None, None
        if run and (out := run.finish()) is not None:
            self.x = out
        elif run:
            for layer, mask in run.layers.values():
                self.x = layer(self.x, attention_mask=mask, **self.keywords)
        return self.x
