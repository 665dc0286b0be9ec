"""The keys that one query has chosen, which the cube cores gather row by row.

A vector core first sorts the query's indices. That makes duplicates adjacent, and each index is
clamped before it is used. Indices are held in fp32, which those cores sort.
"""

import math
from collections.abc import Iterator

import pypto
import torch
import torch.nn.functional as F

from pypto_ops.kernels.attention._attention import tile_product, window
from pypto_ops.kernels.attention._token_heads import tile_rows
from pypto_ops.kernels.shared.common import FP32, aligned, as_rows, own_task
from pypto_ops.npu.graphs import once_per_device
from pypto_ops.npu.records import Unsupported

# A query's slots are sorted in one tile.
MOST_SLOTS = 4096
# fp32 represents this many indices exactly, and one more that is out of range.
MOST_KEYS = 2**24 - 2
_FEWEST_SLOTS, _COMMON_SLOTS = 128, 2048
# PyPTO's gather looks each row up in a table of blocks. Ours has one block, which is the cache.
_BLOCK_SIZE = 2**31 - 1


def capacity_for(slots: int) -> int:
    """The slots that are compiled in. A short context may have one more with each token."""
    if not 0 < slots <= MOST_SLOTS:
        raise Unsupported(f"the kernel takes 1 to {MOST_SLOTS} slots a query, not {slots}")
    if slots > _COMMON_SLOTS:
        return -(-slots // _FEWEST_SLOTS) * _FEWEST_SLOTS
    return max(1 << (slots - 1).bit_length(), _FEWEST_SLOTS)


@once_per_device
def _block_table(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, 1, dtype=torch.int32, device=device)


def index_operands(indices: torch.Tensor, keys: int) -> list[torch.Tensor]:
    """The two tensors that `Chosen` takes."""
    if keys > MOST_KEYS:
        raise Unsupported(f"the kernel chooses among at most {MOST_KEYS} keys, not {keys}")
    narrow = indices if indices.dtype == torch.int32 else indices.clamp(-1, keys).int()
    return [as_rows(narrow), _block_table(indices.device)]


def padded(heads: torch.Tensor) -> torch.Tensor:
    """With zeros after each head up to a tile's width, since the gather moves whole tiles' rows."""
    spare = aligned(heads.shape[-1]) - heads.shape[-1]
    return F.pad(heads, (0, spare)) if spare else heads


def filled(width: int, number: pypto.SymInt) -> pypto.Tensor:
    """A row of an integer that is known only at run time."""
    return pypto.full([1, width], number, pypto.DT_INT32)


def emptiness(indices: pypto.Tensor, token: pypto.SymInt) -> Iterator[bool]:
    """Opens two loops, of which one takes a step, and yields whether the query may have no key.

    Most queries use their first slot, and can skip the task of `Chosen.unless_empty`.
    """
    is_used = 1 + indices[token, 0].min(0).max(-1)
    for may_be_empty, turns in (False, is_used), (True, 1 - is_used):
        for _ in pypto.loop(turns):
            yield may_be_empty


class Chosen:
    """A slot that is unused reads the query's last key again, and so counts as a repeat.

    A query with no key reads the first one, and `unless_empty` zeroes its result.
    """

    def __init__(
        self,
        indices: pypto.Tensor,
        table: pypto.Tensor,
        capacity: int,
        token: pypto.SymbolicScalar,
        keys: pypto.SymbolicScalar,
        may_be_empty: bool = True,
    ) -> None:
        self._may_be_empty = may_be_empty
        self.table, self.capacity, shape = table, capacity, [1, capacity]
        pypto.set_vec_tile_shapes(*shape)
        # Keys are numbered from 1 here, and 0 is an unused slot.
        self._ranked, self._zero = pypto.tensor([1, 2 * capacity], FP32), token.min(0)
        with own_task():
            given = pypto.cast(window(indices, [token, 0], shape, [1, indices.shape[1]]), FP32)
            numbers, _ = pypto.topk(pypto.fillpad(pypto.maximum(given + 1.0, 0.0)), capacity, -1)
            pypto.assemble(numbers, [0, 0], self._ranked)
            pypto.assemble(numbers * 0.0, [0, capacity], self._ranked)
            last = pypto.maximum(pypto.amax(numbers, -1, keepdim=True), 1.0)
            spare = (pypto.minimum(numbers, 1.0) * -1.0 + 1.0) * last
            inside = pypto.minimum(numbers + spare, pypto.cast(filled(capacity, keys), FP32))
            self._places = pypto.cast(inside - 1.0, pypto.DT_INT32)
        with own_task(2):
            here, after = self._sorted(0, capacity), self._sorted(1, capacity)
            marks = pypto.where(pypto.gt(here - after, 0.0), 0.0, -math.inf)
            beyond = here - pypto.cast(filled(capacity, keys), FP32)
            self._marks = pypto.where(pypto.gt(beyond, 0.0), math.nan, marks)

    def _sorted(self, first: int, count: int) -> pypto.Tensor:
        """An offset that PyPTO cannot know keeps it from shifting the row on chip, unaligned."""
        return pypto.view(self._ranked, [1, count], [self._zero, first])

    def hide(self, scores: pypto.Tensor) -> pypto.Tensor:
        """Gives a repeat -inf, and an index that is out of range NaN."""
        return pypto.where(pypto.eq(self._marks, 0.0), scores, self._marks)

    def _has_key(self, width: int) -> pypto.Tensor:
        return pypto.gt(pypto.expand_clone(self._sorted(0, 1), [1, width]), 0.0)

    def unless_empty(self, rows: pypto.Tensor) -> pypto.Tensor:
        """Zeros for a query with no key."""
        tile_rows(rows.shape[1])
        if not self._may_be_empty:
            return rows
        return pypto.where(self._has_key(rows.shape[1]), rows, pypto.Element(rows.dtype, 0.0))

    def places(self, first: pypto.SymInt) -> pypto.Tensor:
        """The slots' rows in a matrix in which the first key is row ``first``."""
        pypto.set_vec_tile_shapes(1, self.capacity)
        with own_task():
            return self._places + filled(self.capacity, first)

    def targets(self, places: pypto.Tensor) -> pypto.Tensor:
        """``places`` plus 1, as a vector. A query with no key gets row 0, which is discarded."""
        pypto.set_vec_tile_shapes(1, self.capacity)
        kept = pypto.cast(pypto.where(self._has_key(self.capacity), 1.0, 0.0), pypto.DT_INT32)
        return pypto.reshape(places * kept + kept, [self.capacity])

    def gather(
        self, cache: pypto.Tensor, places: pypto.Tensor, rows: int, transposed: bool = False
    ) -> pypto.Tensor:
        """The right operand of one `product` with ``rows`` rows. It never leaves the chip."""
        size = cache.shape[1]
        depth, columns = (size, self.capacity) if transposed else (self.capacity, size)
        # A gather reads garbage if its indices are only a part of a computed tile.
        pypto.set_vec_tile_shapes(1, tile_product(rows, depth, columns, cache.dtype)[transposed])
        with own_task():
            places = places + 0
        gather = pypto.experimental.gather_in_l1
        return gather(cache, places, self.table, _BLOCK_SIZE, size, True, transposed)
