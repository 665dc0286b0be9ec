"""How the chunked kernels of the gated delta rule lay out their arguments and share out the work.

A loop step takes one chunk of one document, for several heads at once. Each head's state goes from
step to step in a tensor of its own, so no head waits for another.
"""

import itertools
from dataclasses import dataclass, replace

import pypto
import torch
import torch.nn.functional as F

from pypto_ops.kernels.linear_attention._delta_heads import DeltaHeads, padded
from pypto_ops.kernels.shared.common import FP32, largest_divisor, steps_within_workspace
from pypto_ops.npu.graphs import once_per_device
from pypto_ops.ops.shared.offsets import read_offsets, send_table

# Tokens in a chunk; a power of two.
CHUNK = 128
# A step has fewer heads than this if the workspace would not hold enough steps in flight.
MOST_HEADS = 16
LEAST_STEPS = 4
# A vector tile has a chunk's rows, and this many columns.
TILE_COLUMNS = 128
# PyPTO reuses less of the workspace where a head is wider than a tile, and its tasks spill.
_WIDE_HEAD_FACTOR = 3

# A chunk's system is inverted in diagonal blocks of this size, which are then joined in pairs.
LEAF = 16
JOINS = (CHUNK // LEAF).bit_length() - 1

# The masks, in the order in which they are stacked.
UP_TO, BEFORE, SAME_PLACE, SAME_LEAF, FIRST_JOIN = range(5)
MASKS_SHAPE = [(FIRST_JOIN + JOINS) * CHUNK, CHUNK]


@dataclass(frozen=True)
class ChunkPlan:
    """What a chunked kernel is compiled for."""

    heads: DeltaHeads
    together: int  # Value heads in a step: whole groups.
    steps: int  # In flight.

    @classmethod
    def of(cls, heads: DeltaHeads, head_bytes: int) -> "ChunkPlan":
        """For a kernel whose tasks pass on ``head_bytes`` for each head of a step.

        A group that a step cannot hold is split, and then its key head must be repeated.
        """
        if max(heads.key_size, heads.value_size) > TILE_COLUMNS:
            head_bytes *= _WIDE_HEAD_FACTOR
        most = min(steps_within_workspace(LEAST_STEPS * head_bytes), MOST_HEADS)
        group = largest_divisor(heads.group, most)
        keys = heads.values // group
        together = group * largest_divisor(keys, most // group)
        return cls(
            replace(heads, keys=keys), together, steps_within_workspace(together * head_bytes)
        )

    def key_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Queries or keys, as `token_rows`."""
        repeats = self.heads.keys // x.shape[2]
        return token_rows(x[:, :, :, None].expand(-1, -1, -1, repeats, -1), self.heads.key_size)

    def load_states(self, states: pypto.Tensor, first: pypto.SymInt) -> list[pypto.Tensor]:
        """Tensors for a loop to carry, from the state ``first`` on."""
        shape = [self.heads.key_size, self.heads.value_size]
        carried = [pypto.tensor(shape, FP32) for _ in range(self.together)]
        for member, state in enumerate(carried):
            state[:] = pypto.view(states, shape, [(first + member) * shape[0], 0])
        return carried

    def store_states(
        self, carried: list[pypto.Tensor], first: pypto.SymInt, states: pypto.Tensor
    ) -> None:
        for member, state in enumerate(carried):
            pypto.assemble(state, [(first + member) * self.heads.key_size, 0], states)


def token_rows(x: torch.Tensor, size: int) -> torch.Tensor:
    """A row for each token of the batch, with heads of this size."""
    return padded(x, size).flatten(2).flatten(0, 1)


def head_rows(gate: torch.Tensor) -> torch.Tensor:
    """A row for each head, so that a chunk's gates are one transfer."""
    return padded(gate.permute(2, 0, 1), dtype=torch.float32).flatten(1)


def document_starts(offsets: torch.Tensor | None, v: torch.Tensor) -> torch.Tensor:
    """Where each document starts among all the batch's tokens, and where the last one ends."""
    batch, tokens = v.shape[:2]
    if offsets is None:
        return torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=v.device)
    lengths = read_offsets(offsets, batch, tokens).diff().flatten()
    return send_table(F.pad(lengths.cumsum(0), (1, 0)), v.device)


@once_per_device
def stacked_masks(device: torch.device) -> torch.Tensor:
    """Entry ``[i, j]`` of each compares the positions of tokens j and i."""
    j = torch.arange(CHUNK, dtype=torch.int32, device=device)
    i = j[:, None]
    blocks = [i // (LEAF << level) == j // (LEAF << level) for level in range(JOINS + 1)]
    corners = [(j < i) & whole & ~half for half, whole in itertools.pairwise(blocks)]
    return torch.cat([j <= i, j < i, j % LEAF == i % LEAF, blocks[0], *corners]).float()
