"""The `offsets` of packed sequences, for every op that takes them. Mirrors the C++ offsets.h.

Each op gives the argument the axes `~b _`, and lists it in `read_on_host`.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch._C import _functorch

from pypto_ops.core.maker import Maker
from pypto_ops.ops.shared.common import check, check_broadcasts_to, check_index_dtype


def check_offsets(offsets: Tensor | None, batch: int) -> int:
    """A fake's checks. Returns the number of documents in a row, empty ones included."""
    if offsets is None:
        return 1
    check_index_dtype(offsets, "offsets")

    def message() -> str:
        return (
            "offsets must have shape [documents + 1] or [batch, documents + 1], with at least "
            f"one document, got {list(offsets.shape)}"
        )

    check(offsets.dim() in (1, 2), message)
    check(offsets.shape[-1] >= 2, message)
    check_broadcasts_to(offsets, "offsets", (batch, offsets.shape[-1]))
    return offsets.shape[-1] - 1


def _check_row(row: list[int], tokens: int) -> None:
    if row[0] != 0:
        raise RuntimeError(f"offsets must start at 0, got {row[0]}")
    for begin, end in pairwise(row):
        if end < begin:
            raise RuntimeError(f"offsets must not decrease, got {end} after {begin}")
    if row[-1] != tokens:
        raise RuntimeError(f"offsets must end at the number of tokens, {tokens}, got {row[-1]}")


def offset_values(offsets: Tensor) -> list[list[int]] | None:
    """Every row of the offsets, in every sample of a vmap. None for a traced or a meta tensor."""
    with torch._C._DisableFuncTorch():
        axis = offsets.dim() - 1
        while _functorch.is_functorch_wrapped_tensor(offsets):
            if _functorch.is_batchedtensor(offsets):
                axis += _functorch.maybe_get_bdim(offsets) <= axis
            offsets = _functorch.get_unwrapped(offsets)
        if type(offsets) is not Tensor or offsets.is_meta:
            return None
        return offsets.movedim(axis, -1).reshape(-1, offsets.shape[axis]).tolist()


def _distinct_rows(offsets: Tensor) -> Tensor:
    """`[batch or 1, documents + 1]`. An expanded batch, which may be huge, has one row."""
    rows = offsets[None] if offsets.dim() == 1 else offsets
    return rows[:1] if type(rows) is Tensor and rows.stride(0) == 0 else rows


def check_offset_values(offsets: Tensor, tokens: int) -> None:
    for row in offset_values(_distinct_rows(offsets)) or ():
        _check_row(row, tokens)


def offset_rows(offsets: Tensor, tokens: int, device: torch.device) -> Tensor:
    """For references: checked int64 `[batch or 1, documents + 1]` on `device`."""
    check_offset_values(offsets, tokens)
    return _distinct_rows(offsets).to(device, torch.int64)


def token_documents(rows: Tensor, tokens: int) -> Tensor:
    """`[batch or 1, tokens]`: each token's document within its row, given `offset_rows`.

    `rows.gather(1, token_documents(rows, tokens))` is where each token's document starts.
    """
    # Counts the documents that end at or before each token, in memory linear in both.
    ends = rows[:, 1:]
    ending = ends.new_zeros(ends.shape[0], tokens + 1).scatter_add(1, ends, torch.ones_like(ends))
    return ending[:, :tokens].cumsum(1)


def read_offsets(offsets: Tensor, batch: int, tokens: int) -> Tensor:
    """For host wrappers: checked int64 `[batch, documents + 1]` on the CPU, perhaps expanded."""
    return offset_rows(_distinct_rows(offsets).cpu(), tokens, torch.device("cpu")).expand(batch, -1)


def send_table(table: Tensor, device: torch.device) -> Tensor:
    """Integers from the host as a kernel takes them: contiguous int32, copied without a wait."""
    if torch.get_device_module("npu").is_current_stream_capturing():
        raise RuntimeError("offsets are read on the host, so a graph cannot capture this call")
    pinned = torch.empty(table.shape, dtype=torch.int32, device="cpu", pin_memory=True)
    return pinned.copy_(table).to(device, non_blocking=True)


def sample_offsets(make: Maker, tokens: int, batch: int | None = None) -> Tensor:
    """Five documents a row, with one of no tokens and one of a single token.

    They are int32 and shared, or with `batch` int64 and different in each row.
    """

    def row() -> list[int]:
        single = make.size(0, max(tokens - 1, 0))
        cuts = [0, make.size(0, tokens), single, min(single + 1, tokens), tokens]
        return sorted([*cuts, cuts[make.size(0, 4)]])

    if batch is None:
        return torch.tensor(row(), dtype=torch.int32)
    return torch.tensor([row() for _ in range(batch)], dtype=torch.int64).view(batch, 6)


def bad_offsets(batch: int, tokens: int) -> Iterator[Tensor]:
    """For `bad_samples`, which a fake must refuse too. test_offsets.py has bad values."""
    good = torch.tensor([0, tokens])
    yield from (good.float(), good.short(), good[0], good[:1], good[None, None])
    yield good.expand(batch + 1, 2)
