"""Finds a delta rule's two states in transformers' cache, for `decoder_layers` to advance."""

from typing import Any

import torch
from torch import Tensor

from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.transformers import upstream

# What a delta rule's step asks of the cache and of its layer, apart from its updates.
_QUERIES = "has_previous_state", "get_conv_state", "get_recurrent_state", "is_recording_past"
_UPDATES = "update_recurrent_state", "increase_count"


def _facts(cls: Any, *names: str) -> list[Fact]:
    """`names` are those under which the updates are known."""
    facts = upstream.relied_on(names[0], getattr(cls, _UPDATES[0], None))
    if hasattr(cls, _UPDATES[1]):
        facts += upstream.relied_on(names[1], getattr(cls, _UPDATES[1]))
    facts += (
        fact for each in _QUERIES if hasattr(cls, each) for fact in followed(getattr(cls, each))
    )
    methods = (each for each in (*_QUERIES, *_UPDATES) if hasattr(cls, each))
    return [*facts, *(guards.member(cls, each) for each in methods)]


def _cache_facts(cls: Any) -> list[Fact]:
    return _facts(cls, "Cache.update_recurrent_state", "Cache.increase_count")


def _layer_facts(cls: Any) -> list[Fact]:
    names = (
        "LinearAttentionLayer.update_recurrent_state",
        "LinearAttentionCacheLayerMixin.increase_count",
    )
    return _facts(cls, *names)


def _first(value: Any) -> Any:
    """From transformers 5.14 on, a layer of the cache may have several states."""
    return value[0] if isinstance(value, dict) else value


class States:
    """Serves one call of the op on the hidden states `x`.

    One token advances the states in place. Several, or one whose past is recorded, advance copies,
    which then go through the cache's own updates.
    """

    def __init__(self, cache: Any, x: Tensor) -> None:
        self.cache, self.tokens = cache, x.shape[1]
        self.dtypes = x.dtype, torch.promote_types(x.dtype, torch.float32)
        self.is_known = not guards.proven(_cache_facts, type(cache)).fails(None)
        self.is_known &= vars(cache).keys().isdisjoint(_UPDATES)
        self.known_class: type | None = None
        self.counts: list[Tensor] = []
        self.copies: list[tuple[int, int, Tensor, Any]] = []

    def of(self, index: int) -> list[Tensor] | None:
        """Return what the op is to write for this layer of the cache, or None if it cannot."""
        if not self.is_known or index >= len(self.cache.layers):
            return None
        past = self.cache.layers[index]
        if type(past) is not self.known_class and guards.proven(_layer_facts, type(past)).fails(
            None
        ):
            return None
        self.known_class, own = type(past), past.__dict__
        conv_state, state = _first(past.conv_states), _first(past.recurrent_states)
        if not (_first(past.has_previous_state) and type(conv_state) is type(state) is Tensor):
            return None
        if (conv_state.dtype, state.dtype) != self.dtypes or not own.keys().isdisjoint(_UPDATES):
            return None
        if self.tokens == 1 and not own.get("record_past"):
            if hasattr(self.cache, _UPDATES[1]):
                self.counts.append(past.cumulative_length_linear)
            return [conv_state, state]
        # Before transformers 5.25, each release treats several tokens in its own way.
        return self._copied(index, conv_state, state) if hasattr(self.cache, _UPDATES[1]) else None

    def _copied(self, index: int, conv_state: Tensor, state: Tensor) -> list[Tensor]:
        taps = _first(self.cache.layers[index].conv_kernel_size)
        conv_state = torch.nn.functional.pad(conv_state, (max(self.tokens, taps), 0))
        kept = min(self.cache.get_recurrent_states_to_keep(index), self.tokens)
        last: Any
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
