"""Which real tensors share memory."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

from torch import Tensor


@lru_cache(maxsize=256)
def _reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, bool]:
    """How many elements of storage a layout spans, and whether two elements might overlap."""
    if 0 in shape:
        return 0, False
    last, folded = 0, False
    for stride, size in sorted(zip(strides, shape, strict=True)):
        folded |= size > 1 and stride <= last
        last += stride * (size - 1)
    return last + 1, folded


def may_overlap_itself(tensor: Tensor) -> bool:
    """Whether two elements of a tensor might share an address."""
    return _reach(tensor.shape, tensor.stride())[1]


def _addresses(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    return start, start + _reach(tensor.shape, tensor.stride())[0] * tensor.itemsize


class Footprint:
    """The address ranges of some tensors, merged and in order."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(map(_addresses, tensors)):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)

    def meets(self, tensor: Tensor) -> bool:
        start, end = _addresses(tensor)
        after = bisect_right(self._ends, start)
        return start < end and after < len(self._starts) and self._starts[after] < end


def check_apart(written: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses named tensors that start at one address, or that are contiguous and overlap.

    Views that interleave pass. Mirrors `check_apart` in csrc/ops/shared.
    """
    spans = sorted(
        (t.data_ptr(), name, t.nbytes * t.is_contiguous()) for name, t in written if t.numel()
    )
    for (start, name, size), (later, other, other_size) in pairwise(spans):
        if later == start or (other_size and later < start + size):
            raise RuntimeError(f"{other} shares memory with {name}, but both are written")
