"""The causal mask of a packed batch, which `attention` needs no copy of.

A model hands its layers a tensor as ever, with a `Packed` attached. Our attention reads only that.
Any other code, such as a hook or a layer that is not patched, finds the real mask's values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pypto_ops.patching.quantized.dense_weight import FACTS, name_of
from pypto_ops.patching.transformers.documents import Documents

ops = torch.ops.pypto
# A sliding window is applied to this many queries at a time.
BAND = 256


def _is_static(size: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow: it brings sympy.

    return has_static_value(size)


class Packed:
    """Causal attention inside each document, to the keys that are `kept` and in the `window`."""

    def __init__(self, documents: Documents, kept: Tensor | None, window: int | None) -> None:
        self.documents, self.kept, self.window = documents, kept, window
        self.built: Tensor | None = None
        # Whether other code had read the mask when the first attention came to it.
        self.was_read_first: bool | None = None
        tokens = documents.index.shape[1]
        # The ops have no window. Each band is a range of keys, and the mask of some queries on it.
        self.bands = []
        for start in range(0, tokens, BAND) if window and _is_static(tokens) else ():
            keys = slice(max(start - window + 1, 0), start + BAND)  # type: ignore[operator]
            self.bands.append((keys, self.part(slice(start, start + BAND), keys)))

    def part(self, queries: slice, keys: slice) -> Tensor:
        index = self.documents.index
        places = torch.arange(index.shape[1], device=index.device)
        sees = (index[:, queries, None] == index[:, None, keys]) & (
            places[queries, None] >= places[keys]
        )
        if self.window:
            sees = sees & (places[queries, None] - self.window < places[keys])
        return (sees if self.kept is None else sees & self.kept[:, None, keys])[:, None]

    def whole(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.part(slice(None), slice(None))
        if self.built is None:
            with torch.inference_mode(False):  # Only then has it a version.
                self.built = self.part(slice(None), slice(None)).clone()
        return self.built

    def fits(self, query: Tensor, key: Tensor) -> bool:
        """Tell whether this is still the mask, and one for these heads."""
        if not torch.compiler.is_compiling() and self.built is not None and self.built._version:
            return False
        batch, tokens = self.documents.index.shape
        return query.shape[0] == batch and query.shape[2] == key.shape[2] == tokens

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        offsets = self.documents.offsets
        if not self.window:
            mask = None if self.kept is None else self.kept[:, None, None]
            return ops.attention(query, key, value, mask, True, scale, offsets)
        if not _is_static(query.shape[2]):  # A graph has no loop for any number of bands.
            return ops.attention(query, key, value, self.whole(), True, scale, offsets)
        parts = [
            ops.attention(rows, key[:, :, keys], value[:, :, keys], mask, False, scale)
            for rows, (keys, mask) in zip(query.split(BAND, 2), self.bands, strict=True)
        ]
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)


class _Unbuilt(Tensor):
    """A mask that is built when its values are first asked for. Its own memory is one element."""

    pypto_packed: Packed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                # A compiler itself looks at the layout of its inputs, and never at their values.
                if name_of(func) in FACTS or torch.compiler.is_compiling():
                    return func(*args, **kwargs)
                # A `device_map` sends each layer's inputs to where they mostly are already.
                if name_of(func) == "to" and isinstance(args[0], cls):
                    empty = args[0][:0]
                    if empty.to(*args[1:], **kwargs) is empty:
                        return args[0]
        args, kwargs = tree_map_only(cls, lambda mask: mask.pypto_packed.whole(), (args, kwargs))
        return func(*args, **kwargs)


def mask_of(packed: Packed) -> Tensor:
    mask: Any
    if torch.compiler.is_compiling():
        mask = packed.whole()  # The compiler drops it, if nothing reads it.
    else:
        index = packed.documents.index
        mask = index.new_zeros((), dtype=torch.bool).expand(len(index), 1, *2 * index.shape[1:])
        mask = mask.as_subclass(_Unbuilt)
    mask.pypto_packed = packed
    return mask


def packed_in(mask: Any) -> Packed | None:
    """Return what attention should use in the place of `mask`, if anything.

    Checkpointing that offloads a layer's inputs copies the mask before the layer runs, and repeats
    the layer with that plain copy. Both runs must call the same ops, so neither uses the `Packed`.
    """
    packed = getattr(mask, "pypto_packed", None)
    if packed is None or torch.compiler.is_compiling():
        return packed
    if packed.was_read_first is None:
        packed.was_read_first = packed.built is not None
    return None if packed.was_read_first else packed


def plain(mask: Any) -> Any:
    """Return `mask` as an ordinary tensor."""
    return mask.pypto_packed.whole() if isinstance(mask, _Unbuilt) else mask
