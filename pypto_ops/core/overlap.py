"""Which real tensors share memory."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache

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
    """Refuses named tensors that start at one address, as when one tensor is passed twice.

    Other overlaps pass: transformers' paged caches are overlapping views of one pool, and the block
    table keeps their writes apart.
    """
    names: dict[int, str] = {}
    for name, tensor in written:
        if tensor.numel() and (first := names.setdefault(tensor.data_ptr(), name)) != name:
            raise RuntimeError(f"{name} shares memory with {first}, but both are written")
