"""Finds a delta rule's convolution state and recurrent state in transformers' cache, so that
`decoder_layers` can update them."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.transformers import upstream

if TYPE_CHECKING:
    from transformers import Cache

# The methods of the cache and of its layers that a delta rule's step calls. The updates are
# recognised by their digests, and the others need only be transformers' own.
_UPDATES = "update_recurrent_state", "increase_count"
_OTHERS: tuple[str, ...] = (
    "has_previous_state",
    "get_conv_state",
    "get_recurrent_state",
    "is_recording_past",
)
_OTHERS += "update_conv_state", "get_recurrent_states_to_keep"
# `has_previous_state` is left out, because a cache layer has a flag of that name.
_METHODS = frozenset((*_UPDATES, *_OTHERS[1:]))


def _facts(cls: type, *names: str) -> list[Fact]:
    """`names` are the updates' entries in `upstream.KNOWN`."""
    facts = upstream.relied_on(names[0], getattr(cls, _UPDATES[0], None))
    if hasattr(cls, _UPDATES[1]):
        facts += upstream.relied_on(names[1], getattr(cls, _UPDATES[1]))
    others = [each for each in _OTHERS if hasattr(cls, each)]
    facts += (fact for each in others for fact in followed(getattr(cls, each)))
    methods = *others, *(each for each in _UPDATES if hasattr(cls, each))
    return [*facts, *(guards.member(cls, each) for each in methods)]


def _cache_facts(cls: type) -> list[Fact]:
    return _facts(cls, "Cache.update_recurrent_state", "Cache.increase_count")


def _layer_facts(cls: type) -> list[Fact]:
    names = (
        "LinearAttentionLayer.update_recurrent_state",
        "LinearAttentionCacheLayerMixin.increase_count",
    )
    return _facts(cls, *names)


T = TypeVar("T")


def _first(value: T | dict[int, T]) -> T:
    """From transformers 5.14 on, a layer of the cache may have several states."""
    return value[0] if isinstance(value, dict) else value


class States:
    """The states for one call of the op on the hidden states `x`.

    For one token, the op updates the states in place. For several, or if the cache records its
    past, it updates copies, which `commit` passes to the cache's own methods.
    """

    def __init__(self, cache: Cache, x: Tensor) -> None:
        self.cache, self.tokens = cache, x.shape[1]
        self.dtypes = x.dtype, x.dtype if x.dtype is torch.float64 else torch.float32
        is_known = not guards.proven(_cache_facts, type(cache)).fails(None)
        self.layers = cache.layers if is_known and _METHODS.isdisjoint(vars(cache)) else ()
        # Before transformers 5.25 the cache has no token count, and releases differ in how they
        # treat several tokens.
        self.is_recent = hasattr(cache, _UPDATES[1])
        self.known_class: type | None = None
        self.counts: list[Tensor] = []
        self.copies: list[tuple[int, int, Tensor, Tensor | list[Tensor]]] = []

    def of(self, index: int) -> list[Tensor] | None:
        """Return what the op is to write for this layer of the cache, or None if it cannot."""
        if not 0 <= index < len(self.layers):
            return None
        if (cls := type(past := self.layers[index])) is not self.known_class:
            if guards.proven(_layer_facts, cls).fails(None):
                return None
            self.known_class = cls
        conv_state, state = _first(past.conv_states), _first(past.recurrent_states)
        if not (_first(past.has_previous_state) and type(conv_state) is type(state) is Tensor):
            return None
        own = past.__dict__
        if (conv_state.dtype, state.dtype) != self.dtypes or not _METHODS.isdisjoint(own):
            return None
        if self.tokens == 1 and not own.get("record_past"):
            if self.is_recent:
                self.counts.append(past.cumulative_length_linear)
            return [conv_state, state]
        return self._copied(index, conv_state, state) if self.is_recent else None

    def _copied(self, index: int, conv_state: Tensor, state: Tensor) -> list[Tensor]:
        taps = _first(self.cache.layers[index].conv_kernel_size)
        conv_state = torch.nn.functional.pad(conv_state[..., -taps:], (max(self.tokens, taps), 0))
        kept = min(self.cache.get_recurrent_states_to_keep(index), self.tokens)
        last: Tensor | list[Tensor]
        if kept and self.tokens > 1:
            states = state.new_empty(self.tokens + 1, *state.shape)
            states[0] = state
            last = list(states[max(self.tokens - kept, 1) :])
        else:
            states = last = state.clone()
        self.copies.append((index, taps, conv_state[..., -self.tokens :], last))
        return [conv_state, states]

    def commit(self) -> None:
        if self.counts:
            torch._foreach_add_(self.counts, 1)
        for index, taps, inputs, last in self.copies:
            self.cache.update_conv_state(inputs, index, state_idx=0, conv_kernel_size=taps)
            self.cache.update_recurrent_state(last, index)
