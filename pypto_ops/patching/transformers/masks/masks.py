"""A lazy causal mask: `attention` needs only its description, and not its T x T values.

The model still passes a tensor to its layers, with a `Causal` attached, and our attention reads
only that. Any other code, such as a hook or an unpatched layer, gets the real values. Under
torch.compile, a graph break before the layers makes the mask a graph output, so it is then built
although attention does not read it.
"""

import copy

import torch
from torch import Tensor

from pypto_ops.ops.attention.attention import fake
from pypto_ops.patching.quantized.dense_weight import FACTS
from pypto_ops.patching.transformers.attention import blind_rows
from pypto_ops.patching.transformers.masks.unbuilt import Recipe, recipe_of
from pypto_ops.patching.transformers.packing.documents import Documents

ops = torch.ops.pypto
# A window so large that it hides no past key.
_ENDLESS = 2**31 - 1


def attend_after(
    past: int, query: Tensor, key: Tensor, value: Tensor, kept: Tensor | None, window: int | None,
    scale: float | None, sinks: Tensor | None = None, softcap: float | None = None,
    offsets: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return causal attention for queries that come after `past` of the keys."""
    if (end := past + query.shape[2]) != key.shape[2]:
        key, value, kept = (
            key[:, :, :end],
            value[:, :, :end],
            None if kept is None else kept[:, :end],
        )
    mask, is_first = None if kept is None else kept[:, None, None], bool(past == 0)
    rest = offsets, _ENDLESS if window is None and not is_first else window, sinks, softcap
    out: Tensor = ops.attention(query, key, value, mask, is_first, scale, *rest)
    return out


@torch.library.custom_op("pypto_patching::attend_after", mutates_args=())
def _attend_after_count(
    past: Tensor, query: Tensor, key: Tensor, value: Tensor, kept: Tensor | None,
    window: int | None, scale: float | None, sinks: Tensor | None, softcap: float | None,
) -> Tensor:  # fmt: skip
    """A static cache keeps its length in a tensor, which compiled code can read only in an op."""
    return attend_after(int(past), query, key, value, kept, window, scale, sinks, softcap)


@_attend_after_count.register_fake
def _(past: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: object) -> Tensor:
    return fake(query, key, value)


class Causal(Recipe):
    """Describes a mask in which each query sees the keys up to its own position that are `kept`
    (not padding), within the `window`, and in its own document.

    The queries follow the first `past` of the `keys`. They are the last ones, unless a static cache
    has unused slots. `like` gives the queries' shape and device. With a floating-point `dtype`,
    this is eager attention's additive mask.
    """

    # A `device_map` calls `to` on a layer's inputs, mostly to no effect, and `generate` calls
    # `contiguous` on a static cache's masks.
    facts, moves = FACTS, ("to", "contiguous")

    def __init__(
        self, like: Tensor, dtype: torch.dtype, kept: Tensor | None, window: int | None,
        documents: Documents | None = None, past: int | Tensor = 0, keys: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dtype, self.window, self.documents = dtype, window, documents
        self.past = past.cpu() if isinstance(past, Tensor) else past
        self.keys = like.shape[1] if keys is None else keys
        # [batch, queries]: each query's position among the keys.
        places = torch.arange(like.shape[1], device=like.device) + past
        self.places = places.expand(like.shape[0], -1)
        is_traced = torch.compiler.is_compiling()
        self.kept = kept if kept is not None and (is_traced or not kept.all()) else None
        # Whether other code had already read the mask when attention first used it.
        self.was_read_first: bool | None = None
        # The mask of which this one is the last rows, if any.
        self.larger: Causal | None = None
        # For an additive mask, the queries that see no key (see `blind_rows.py`), or None.
        self.blind = None
        if self.kept is not None and dtype != torch.bool:
            blind = ~self.sees_before(self.places + 1)
            self.blind = blind if is_traced or blind.any() else None

    def shape(self) -> tuple[int, int, int, int]:
        batch, queries = self.places.shape
        return batch, 1, queries, self.keys

    def mask(self) -> Tensor:
        return self.tensor(self.places, self.shape(), self.dtype)

    def part(self, index: object) -> Tensor | None:
        """Slice off the rows of the last queries lazily, as Gemma 4's last layers do."""
        if type(index) is not tuple or not all(type(each) is slice for each in index):
            return None
        if not (len(index) == 4 and type(start := index[2].start) is int):
            return None
        whole = slice(None)
        if index != (whole, whole, slice(start, None), whole) or start > 0 or self.larger:
            return None
        if (start and self.documents) or self.built is not None:
            return None
        rows = copy.copy(self)
        rows.larger, rows.places = self, self.places[:, start:]
        rows.past = self.past + (self.places.shape[1] - rows.places.shape[1])
        rows.blind = None if self.blind is None else self.blind[:, start:]
        return rows.mask()

    def values(self) -> Tensor | None:
        """Return the tensor that holds this mask, if some code has read it."""
        return (self.larger or self).built

    def _firsts(self) -> Tensor:
        """Return the first key that each query may see."""
        firsts = torch.zeros_like(self.places)
        if self.documents is not None:
            firsts = self.places - self.documents.positions()
        return firsts if self.window is None else firsts.maximum(self.places - (self.window - 1))

    def sees_before(self, ends: Tensor) -> Tensor:
        """Tell for each query whether it sees a key before its entry in `ends`."""
        if self.kept is None:
            return self._firsts() < ends
        counts = torch.nn.functional.pad(self.kept.cumsum(1), (1, 0))
        return counts.gather(1, self._firsts()) < counts.gather(1, ends)

    def is_early(self, keys: Tensor) -> Tensor:
        """Tell for each query and each of these keys whether causality allows the pair."""
        return keys <= self.places[:, None, :, None]

    def build(self) -> Tensor:
        if self.larger:
            return self.larger.whole()[:, :, -self.places.shape[1] :]
        keys = torch.arange(self.keys, device=self.places.device)
        sees = (self._firsts()[:, None, :, None] <= keys) & self.is_early(keys)
        if self.kept is not None:
            sees = sees & self.kept[:, None, None]
        if self.dtype == torch.bool:
            return sees
        return torch.where(sees, sees.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)

    def fits(self, query: Tensor, key: Tensor) -> bool:
        """Tell whether the mask is unmodified, and has the shape and device for these tensors."""
        if (built := self.values()) is not None and built._version:
            return False
        batch, _, queries, keys = self.shape()
        is_near = query.device == self.places.device
        return is_near and (query.shape[0], query.shape[2], key.shape[2]) == (batch, queries, keys)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None,
        sinks: Tensor | None = None, softcap: float | None = None,
    ) -> Tensor:  # fmt: skip
        rest = self.kept, self.window, scale, sinks, softcap
        if isinstance(self.past, Tensor):
            heads = [query, key, value]
            if torch.is_autocast_enabled(device := query.device.type) and query.itemsize < 8:
                heads = [x.to(torch.get_autocast_dtype(device)) for x in heads]
            out = _attend_after_count(self.past, *heads, *rest)
        else:
            offsets = None if self.documents is None else self.documents.offsets
            out = attend_after(self.past, query, key, value, *rest, offsets)
        if self.blind is None or sinks is not None:
            return out
        return blind_rows.filled(out, self.blind, query, key, value, scale, softcap)


def unread(mask: object) -> Causal | None:
    """Return the description of `mask`, if it has one and no code has asked for its values."""
    causal = recipe_of(mask)
    return causal if isinstance(causal, Causal) and causal.values() is None else None


def causal_in(mask: object) -> Causal | None:
    """Return the description that attention should use instead of `mask`, or None.

    Checkpointing with offloading copies the mask before the layer runs, and recomputes the layer
    with that plain copy. Both runs must call the same ops, so neither then uses the description.
    """
    causal = recipe_of(mask)
    if not isinstance(causal, Causal) or torch.compiler.is_compiling():
        return unread(mask)
    if causal.was_read_first is None:
        causal.was_read_first = causal.values() is not None
    return None if causal.was_read_first else causal
