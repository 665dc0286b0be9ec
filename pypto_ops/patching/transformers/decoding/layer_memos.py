"""Caches each layer's operands for `decoder_layers`, for as long as the layer is unchanged.

A snapshot (`patching/snapshot.py`) covers the layer's own state: its parts, their attributes and
their hooks. The caller checks what similar layers share, such as their classes' code, on just one
of them. Memos are not stored on the model, so copies and pickles do not see them.

A snapshot does not cover buffers, so Gemma 4's `layer_scalar` is fetched for each token. It also
misses a change to a tensor's dtype or shape. The op refuses those before it writes anything, and
the layers are then called as usual.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from pypto_ops.patching.snapshot import Snapshot
from pypto_ops.patching.transformers.decoding.layer_operands import Form, collect
from pypto_ops.patching.transformers.decoding.layer_proofs import Proofs

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import Part


class Extent(IntEnum):
    """How much of a layer has passed its checks."""

    FIRST_HALF = 1
    FORWARD = 2
    CALL = 3


@dataclass(frozen=True, eq=False)
class Kind:
    """Shared by all the layers that differ only in their tensors."""

    form: Form | None
    extent: Extent
    like: tuple[object, ...]  # The dtype, device and width of the hidden states.
    proofs: Proofs


class Memo(NamedTuple):
    kind: Kind
    place: int  # The layer's index in the cache.
    # Returns the layer's weights, or None once the layer has changed.
    weights: Callable[[nn.Module], list[Tensor] | None]
    kept: object  # Keeps the snapshot and the layer's weak reference alive.


# By the layer's id. An entry is removed when its layer is freed.
MEMOS: dict[int, Memo] = {}
_KINDS: weakref.WeakValueDictionary[tuple[object, ...], Kind] = weakref.WeakValueDictionary()


def _fails(layer: nn.Module, proofs: Proofs, extent: Extent) -> bool:
    if extent == Extent.CALL:
        return bool(proofs.call.fails(layer))
    halves = (proofs.first, proofs.second)[: int(extent)]
    return any(half is None or half.check.fails(layer) for half in halves)


def serves(kind: Kind, extent: Extent, like: tuple[object, ...]) -> bool:
    is_enough = kind.extent == extent or (kind.extent, extent) == (Extent.CALL, Extent.FORWARD)
    return is_enough and kind.like == like


def look_at(
    layer: Part, proofs: Proofs, extent: Extent, x: Tensor, like: tuple[object, ...]
) -> tuple[Memo, list[Tensor]]:
    """Collect the operands of a layer that has passed its checks, and cache them if possible."""
    halves = proofs.first, proofs.second if extent > Extent.FIRST_HALF else None
    operands, weights = collect(layer, *halves, x)
    parts = operands.form, extent, like
    kind = _KINDS.setdefault((*parts, id(proofs)), Kind(*parts, proofs))
    memo, key, memos = Memo(kind, operands.place, lambda _: None, None), id(layer), MEMOS
    if operands.is_lasting:
        snapshot = Snapshot(layer, weights)
        # Another thread may have changed the layer before the snapshot was taken.
        if not _fails(layer, proofs, extent) and collect(layer, *halves, x)[0] == operands:
            life = weakref.ref(layer, lambda _: memos.pop(key, None))
            memos[key] = memo = memo._replace(weights=snapshot.get, kept=(snapshot, life))
    return memo, weights
