"""Remembers what `decoder_layers` takes of each layer, for as long as the layer stays the same.

A snapshot vouches for what is a layer's own: its parts, their attributes and their hooks. What it
shares with like layers, such as the code of its classes, is for the caller to check on one of them.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from pypto_ops.patching.snapshot import Snapshot
from pypto_ops.patching.transformers.decoding.layer_operands import Form, collect
from pypto_ops.patching.transformers.decoding.layer_proofs import Proofs


class Extent(IntEnum):
    """How much of a layer has passed its checks."""

    FIRST_HALF = 1
    FORWARD = 2
    CALL = 3


@dataclass(frozen=True, eq=False)
class Kind:
    """One object stands for all the layers that differ only in their tensors."""

    form: Form | None
    extent: Extent
    like: tuple[Any, ...]  # The dtype, device and width of the hidden states.
    proofs: Proofs


class Memo(NamedTuple):
    kind: Kind
    place: int  # Of its layer in the cache.
    # Returns the layer's weights, or None once the layer has changed.
    weights: Callable[[Any], list[Tensor] | None]
    kept: Any


# By the layer's id. A memo goes when its layer does.
MEMOS: dict[int, Memo] = {}
_KINDS: weakref.WeakValueDictionary[tuple[Any, ...], Kind] = weakref.WeakValueDictionary()


def _fails(layer: Any, proofs: Proofs, extent: Extent) -> bool:
    if extent == Extent.CALL:
        return bool(proofs.call.fails(layer))
    halves = proofs[: int(extent)]
    return any(half.check.fails(layer) for half in halves)  # type: ignore[union-attr]


def serves(kind: Kind, extent: Extent, like: tuple[Any, ...]) -> bool:
    is_enough = kind.extent == extent or (kind.extent, extent) == (Extent.CALL, Extent.FORWARD)
    return is_enough and kind.like == like


def look_at(
    layer: Any, proofs: Proofs, extent: Extent, x: Tensor, like: tuple[Any, ...]
) -> tuple[Memo, list[Tensor]]:
    """Collect the operands of a layer that has passed these checks. Remember them if they last."""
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
