"""Groups consecutive decoder layers into runs, each of which is one call of `decoder_layers`.

The layers of a run may differ in their masks, RoPE tables and groups of cache pages, and each then
gets its own. This code runs for every token, so it avoids Python overhead where it can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.core.op import OPS
from pypto_ops.ops.decoding._layers import CACHES, Paging, layers_of
from pypto_ops.patching.rule import PLAN
from pypto_ops.patching.transformers.attention import eager, paged
from pypto_ops.patching.transformers.decoding import growing, joints, layer_indexers, layer_memos
from pypto_ops.patching.transformers.decoding.layer_memos import MEMOS, Extent, Kind, Memo
from pypto_ops.patching.transformers.decoding.layer_operands import Form
from pypto_ops.patching.transformers.decoding.layer_proofs import Half, Proofs, Turning
from pypto_ops.patching.transformers.decoding.layer_states import States

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import DecoderLayer, Part

OP = "blocks"
# With more tokens than this the GEMMs dominate, and the separate ops are as fast.
MOST_ROWS = 16
MASK, TABLES = "attention_mask", "position_embeddings"

_OP = torch.ops.pypto.decoder_layers.default
_FAKE = OPS[_OP].fake
_DEFAULTS = {each.name: each.default_value for each in _OP._schema.arguments[4:]}
_READ = {*joints.IDLE_KEYWORDS, joints.SHARED, MASK, TABLES}
_READ |= {joints.CONV_MASK, "ple_input_ids"}  # Only a part that the op never runs reads the latter.
_SHARED_TYPES = "dict", "UserDict", "KVSharingDict"
_new = tuple.__new__  # Faster than a NamedTuple's constructor, which is written in Python.


def suits(x: object, most_rows: float = MOST_ROWS) -> bool:
    """Tell whether `x` holds the hidden states of a few tokens, in plain inference."""
    if not growing.is_plain_inference() or type(x) is not Tensor or len(shape := x.shape) != 3:
        return False
    is_few = 0 < shape[0] * shape[1] <= most_rows
    return is_few and (not torch._C._is_any_autocast_enabled() or _is_lowered_already(x))


def _is_lowered_already(x: Tensor) -> bool:
    """Trainers generate under autocast. On the CPU, that changes nothing if `x` has its dtype."""
    return x.is_cpu and x.dtype == torch.get_autocast_dtype("cpu")


def is_refusal(fake: Callable[..., object], arguments: Iterable[object]) -> bool:
    """Tell whether an op refuses these arguments, which it does before it writes anything."""
    try:
        fake(*arguments)
    except RuntimeError:
        return True
    return False


class _Call(NamedTuple):
    """A layer, and those of its arguments that may differ from the other layers'."""

    layer: Part
    mask: Tensor | None
    tables: Any
    more: tuple[Tensor, ...]  # What follows the hidden states, by position.


class _Admitted(NamedTuple):
    """The mask and the tables with which a kind of layer has passed its checks."""

    mask: Tensor | None
    tables: object
    inputs: dict[str, Tensor]  # What the op takes of them.


class _Run:
    """Layers that will run in sequence on `x`, all with the same keywords.

    Nothing is written before `finish`.
    """

    def __init__(self, x: Tensor, keywords: dict[str, Any], forward: Forward) -> None:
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
        self.admitted: dict[Kind, _Admitted] = {}
        # One object for all the kinds that have the same tensors.
        self.inputs: dict[tuple[int, ...], dict[str, Tensor]] = {}
        self.settings: dict[str, object] = {}
        # By the layer's index in the cache.
        self.calls: dict[int, _Call] = {}
        self.names: list[str] = []
        self.weights: list[list[Tensor]] = []
        # For each attention layer, by its index in the run: its inputs and its group of pages.
        self.attending: dict[int, tuple[dict[str, Tensor], int | None]] = {}
        # The number of cache tensors for the op, and by position, those not from `growth`.
        self.written = 0
        self.caches: dict[int, Sequence[Tensor]] = {}
        # For each key of the shared KV dict, the position of the cache tensors to store there.
        self.lent: dict[str, int] = {}
        # The layers with an indexer, each with the tensor in which the op saves its input.
        self.indexed: list[tuple[_Call, Tensor]] = []
        self.growth: growing.Growth | None = None
        self.states: States | None = None
        self.pages: dict[int, paged.Pages] = {}

    def _is_like_x(self, tensor: object) -> bool:
        return type(tensor) is Tensor and (tensor.dtype, tensor.device) == self.like[:2]

    def _are_like_x(self, pair: object) -> bool:
        return isinstance(pair, tuple | list) and list(map(self._is_like_x, pair)) == [True, True]

    def _tables(self, form: Form, tables: Any) -> dict[str, Tensor] | None:
        if not self._are_like_x(tables):
            return None
        (cos, sin), shape = tables, tables[0].shape
        if not (len(shape) == 3 and shape == sin.shape and shape[0] in (1, self.batch)):
            return None
        if form.turning is Turning.HALF:
            cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
        is_wide = form.turning is Turning.PART or cos.shape[2] == form.head_size
        return {"cos": cos, "sin": sin} if is_wide else None

    def _takes_mask(self, form: Form, mask: object) -> bool:
        if form.most_keys:
            is_plain = not self.is_paged and "include_tail" not in self.keywords
            return is_plain and layer_indexers.takes(mask, self.x, form.most_keys)
        if self.is_paged or form.implementation == eager.PAGED_ENTRY:
            return self.is_paged and bool(form.head_size)
        if mask is None:
            return self.tokens == 1 or not form.head_size
        if type(mask) is not Tensor:
            return False
        if not form.head_size:  # A delta rule's mask zeroes the tokens that are padding.
            return mask.is_cpu and mask.shape == self.x.shape[:2] and bool((mask == 1).all())
        dtype = torch.bool if form.implementation == "sdpa" else self.like[0]
        is_usual = mask.dtype is dtype and mask.device == self.like[1]
        return is_usual and mask.shape[:-1] in ((1, 1, self.tokens), (self.batch, 1, self.tokens))

    def admit(self, kind: Kind, mask: Tensor | None, tables: object) -> _Admitted | None:
        """Let layers of this kind, which has just passed its checks, join with these inputs."""
        if not self.is_possible or (form := kind.form) is None:
            return None
        has_conv_mask = kind.proofs.first.gates and not form.head_size
        if not self._takes_mask(
            form, self.keywords.get(joints.CONV_MASK) if has_conv_mask else mask
        ):
            return None
        if (inputs := self._tables(form, tables) if form.head_size else {}) is None:
            return None
        if form.head_size and not self.is_paged and mask is not None:
            inputs["mask"] = mask
        own = dict(form.settings)
        if any(own[name] != self.settings[name] for name in own.keys() & self.settings.keys()):
            return None
        self.settings |= own
        inputs = self.inputs.setdefault((*map(id, inputs.values()),), inputs)
        self.admitted[kind] = admitted = _Admitted(mask, tables, inputs)
        return admitted

    def _more(self, call: _Call, half: Half) -> dict[str, Any] | None:
        """Return the tensors that a Gemma 4 layer takes besides its weights, or None if they are
        unsuitable."""
        found, shared = {}, self.keywords.get(joints.SHARED, ())
        if half.layer.has_scalar:
            found["layer_scalar"] = call.layer.__dict__["_buffers"].get("layer_scalar")
        if half.layer.has_input:
            found["layer_input"] = call.more[0] if call.more else None
        if half.shared_as and (self.is_paged or type(shared).__name__ not in _SHARED_TYPES):
            return None
        if half.attention.borrows:
            # Keys that an earlier layer of this run will share do not exist yet.
            if self.lent or not self._are_like_x(pair := shared.get(half.shared_as)):
                return None
            found |= zip(CACHES, pair, strict=True)
        return found if all(map(self._is_like_x, found.values())) else None

    def add(self, call: _Call, memo: Memo, weights: list[Tensor], admitted: _Admitted) -> bool:
        """Take a layer of a kind that was admitted, if its part of the cache allows."""
        form = memo.kind.form
        assert form is not None  # `admit` has checked it.
        names, group, writes = form.names, None, True
        if (index := memo.place) in self.calls or len(call.more) > self.forward.positional:
            return False
        if form.takes_more:
            if (more := self._more(call, half := memo.kind.proofs.first)) is None:
                return False
            names, weights = " ".join((names, *more)), [*weights, *more.values()]
            writes = not half.attention.borrows
        if self.is_paged:
            found = paged.among(self.pages, self.cache, index, self.x)
            if found is None:
                return False
            group, self.caches[self.written] = found
        elif not form.head_size:
            self.states = self.states or States(self.cache, self.x)
            if not (states := self.states.of(index)):
                return False
            self.caches[self.written] = states
        elif writes:
            self.growth = self.growth or growing.Growth(self.cache, self.tokens)
            if not self.growth.add(index):
                return False
            if form.takes_more and half.attention.lends:
                self.lent[half.shared_as] = self.written
        if form.head_size:
            self.attending[len(self.names)] = admitted.inputs, group
        self.written += 2 * writes
        if form.most_keys:
            mixed = self.x.new_empty(self.batch, self.tokens, self.like[2] // form.streams)
            self.indexed.append((call, mixed))
            self.caches[self.written] = (mixed,)
            self.written += 1
        self.calls[index] = call
        self.names.append(names)
        self.weights.append(weights)
        return True

    def join(self, call: _Call, memo: Memo, weights: list[Tensor]) -> bool:
        """Admit a layer that has just passed its checks, and add it."""
        admitted = self.admit(memo.kind, call.mask, call.tables)
        return admitted is not None and self.add(call, memo, weights, admitted)

    def _wins_on_npu(self, growth: growing.Growth | None) -> bool:
        weights = [*chain.from_iterable(self.weights)]
        layers = layers_of(weights, "; ".join(self.names), [self.x] * self.written)
        if self.pages:
            keys = paged.longest(self.keywords)
        else:
            pasts = growth.layers if growth else ()
            keys = self.tokens + max((past.keys.shape[2] for past in pasts), default=0)
        return policy.layers_win(layers, self.batch * self.tokens, keys)

    def _place_inputs(self) -> dict[str, Tensor] | None:
        """Return attention's inputs if all layers share them. Otherwise add each layer's inputs to
        its weights, and return {}.

        None means that the op cannot serve a group of pages.
        """
        inputs: dict[int | None, dict[str, Tensor]] = {None: {}}
        group: int | None
        for group, pages in self.pages.items():
            if (paging := paged.describe(pages, self.keywords)) is None:
                return None
            described = zip(Paging._fields, paging, strict=True)
            inputs[group] = {name: each for name, each in described if each is not None}
        if len({(id(own), group) for own, group in self.attending.values()}) == 1:
            own, group = next(iter(self.attending.values()))
            return own | inputs[group]
        for place, (own, group) in self.attending.items():
            self.names[place] = " ".join((self.names[place], *own, *inputs[group]))
            self.weights[place] += *own.values(), *inputs[group].values()
        return {}

    def finish(self) -> Tensor | None:
        """Return the last layer's result, or None if the layers must be called after all."""
        # Drop our reference to the cache's tensors, or a fallback would have to copy them.
        growth, self.growth = self.growth if self.growth and self.growth.layers else None, None
        if not (self.x.is_cpu or self.forward.is_named or self._wins_on_npu(growth)):
            return None
        for kind, admitted in self.admitted.items():
            form, mask = kind.form, admitted.mask
            if form and form.most_keys and mask is not None and admitted.inputs["mask"] is mask:
                admitted.inputs["mask"] = layer_indexers.visible(mask, self.tokens)
        if (inputs := self._place_inputs()) is None:
            return None
        settings = _DEFAULTS | self.settings | inputs
        caches = growth.extend() if growth else []
        for place, own in self.caches.items():
            caches[place:place] = own
        weights = [*chain.from_iterable(self.weights)]
        arguments = self.x, weights, "; ".join(self.names), caches, *settings.values()
        try:
            out: Tensor = _OP(*arguments)
        except BaseException as error:
            if growth:
                growth.undo()
            if not (isinstance(error, RuntimeError) and is_refusal(_FAKE, arguments)):
                raise
            # Stock code may accept what the op refuses, such as a cache of another dtype, or a
            # weight with new `data`, which a snapshot misses.
            for call in self.calls.values():
                MEMOS.pop(id(call.layer), None)
            return None
        if self.states:
            self.states.commit()
        for call, mixed in self.indexed:
            layer_indexers.catch_up(call.layer, mixed, call.tables, call.mask, self.cache)
        for name, place in self.lent.items():
            self.keywords[joints.SHARED][name] = caches[place], caches[place + 1]
        return out


def _add_mlp(layer: DecoderLayer, x: Tensor, form: joints.LayerForm) -> Tensor:
    out = layer.mlp(getattr(layer, form.mlp_norm)(x))
    if form.has_post_norms:
        return x + layer.post_feedforward_layernorm(out)
    return x + (out[0] if form.has_pair_from_mlp or isinstance(out, tuple) else out)


class Forward(NamedTuple):
    """Replaces the forward of a layer that is called on its own, as when it has a hook."""

    proofs: Proofs
    cache_name: str
    is_named: bool
    positional: int  # 1 if the layer's own input follows the hidden states, and otherwise 0.

    def __call__(
        self, layer: DecoderLayer, x: Any = None, /, *more: Tensor, **keywords: Any
    ) -> object:
        if not suits(x) or not (run := _Run(x, keywords, self)).is_possible:
            return NotImplemented
        memo = MEMOS.get(id(layer))
        weights = memo.weights(layer) if memo else None
        first, second, _ = self.proofs
        if (memo and weights == []) or first.check.fails(layer):
            return NotImplemented
        extent = Extent.FORWARD if second and not second.check.fails(layer) else Extent.FIRST_HALF
        if not (memo and weights and layer_memos.serves(memo.kind, extent, run.like)):
            memo, weights = layer_memos.look_at(layer, self.proofs, extent, x, run.like)
        form, call = memo.kind.form, _Call(layer, keywords.get(MASK), keywords.get(TABLES), more)
        if not (form and run.join(call, memo, weights)):
            return NotImplemented
        if (x := run.finish()) is None or form.is_whole:
            return NotImplemented if x is None else x
        return _add_mlp(layer, x, first.layer)


def _forward_of(layer: nn.Module) -> Forward | None:
    try:
        whole = layer.__dict__[PLAN].methods["forward"].whole
    except (AttributeError, KeyError):
        return None
    return whole if type(whole) is Forward else None


class Stack:
    """Takes the hidden states through the layers of one forward pass, deferring each layer that can
    join a run."""

    def __init__(self, x: Tensor, /, **keywords: object) -> None:
        self.x, self.keywords = x, keywords
        self.run: _Run | None = None
        # The config's `layer_types`, if they have been read since a layer was last called.
        self.types: list[str] | None = None

    def keep(self, types: Sequence[str]) -> Sequence[str]:
        self.types = types if type(types) is list else None
        return types

    def add(self, layer: Part, mask: Tensor | None, tables: object, *more: Tensor) -> None:
        """Replace the layer's call on `x`, with this mask and these RoPE tables as its keywords."""
        memo, run, call = MEMOS.get(id(layer)), self.run, _new(_Call, (layer, mask, tables, more))
        weights = memo.weights(layer) if memo else None
        if run and memo and weights and (known := run.admitted.get(memo.kind)):
            is_like = known.mask is mask and known.tables is tables
            if is_like and run.add(call, memo, weights, known):
                return
        if not self._join(call, None if weights is None else memo, weights or []):
            self.finish()
            self._call(call)

    def _call(self, call: _Call) -> None:
        own = {MASK: call.mask, TABLES: call.tables}
        self.x = call.layer(self.x, *call.more, **own, **self.keywords)

    def _join(self, call: _Call, memo: Memo | None, weights: list[Tensor]) -> bool:
        """Check the layer in full, and put it in the open run or else in a new one."""
        layer = call.layer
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
        if is_alike and run.join(call, memo, weights):
            self.run = run
            return True
        if self.run is None:
            return False
        self.finish()
        return self._join(call, memo, weights)

    def finish(self) -> Tensor:
        """Run the deferred layers, and return the hidden states."""
        run, self.run, self.types = self.run, None, None
        if run and (out := run.finish()) is not None:
            self.x = out
        elif run:
            for call in run.calls.values():
                self._call(call)
        return self.x
