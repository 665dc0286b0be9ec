"""Latent attention on the NPU, on a paged cache, as in `paged_attention`."""

from dataclasses import replace

import pypto
import torch

from pypto_ops.kernels.attention._attention import exceeds
from pypto_ops.kernels.attention._decoding import HeadSpec
from pypto_ops.kernels.attention._latent import (
    Chunk,
    Latent,
    LatentHeads,
    Stages,
    head_sets,
    launch_stages,
    run_stages,
)
from pypto_ops.kernels.attention.paged_attention import (
    MOST_PIECES,
    PIECE_KEYS,
    Cache,
    Layout,
    tokens_of,
)
from pypto_ops.kernels.attention.write_paged_cache import joint_rows
from pypto_ops.kernels.shared.common import as_rows, check_size, excess, largest_divisor, part_of
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.npu.records import Unsupported

# A piece of a block passes through a vector core whole.
PIECE_BYTES = 144 << 10


class _Layout(Layout):
    """A latent is as large as four keys, so the usual piece would hold too few of them."""

    @property
    def piece(self) -> int:
        most = min(PIECE_BYTES // self.heads.key_bytes, PIECE_KEYS)
        return largest_divisor(self.block_size, most)


class _Paged(LatentHeads):
    def __init__(
        self,
        chunk: Chunk,
        token: pypto.SymInt,
        head: pypto.SymInt,
        cache: Cache,
        sequence: pypto.SymInt,
    ) -> None:
        super().__init__(chunk, token, head)
        self.cache, self.sequence = cache, sequence

    def _joined(self, rows: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt) -> pypto.Tensor:
        return self.cache.joined(rows, self.sequence, 0, start, keys, self.block.keys)

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        self.rows_read = self._joined(self.cache.key, start, keys)
        return [part_of(self.rows_read, 1, 0, self.spec.rank)] * 2

    def rotary_keys(self, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool) -> pypto.Tensor:
        if self.cache.key.shape[1] > self.spec.rank:  # They lie after the latents.
            return part_of(self.rows_read, 1, self.spec.rank, self.spec.rope)
        return self._joined(self.cache.value, start, keys)


def _paged_latent_attention(
    spec: Latent, stages: Stages, tensors: list[pypto.Tensor], layout: Layout
) -> None:
    cache, starts = Cache(layout, *tensors[:4]), tensors[4] if tensors[4:] else None
    tokens, sequences = stages.query.shape[0], cache.lengths.shape[0]

    def tokens_in(sequence: pypto.SymInt) -> tuple[pypto.SymInt, pypto.SymInt]:
        return (sequence, 1) if starts is None else tokens_of(starts, sequence, tokens)

    def attend_token(
        chunk: Chunk, token: pypto.SymInt, sequence: pypto.SymInt, reach: pypto.SymbolicScalar
    ) -> None:
        for head in head_sets(spec):
            _Paged(chunk, token, head, cache, sequence).attend_to(reach)

    def attend(chunk: Chunk) -> None:
        if starts is None:
            for offset in pypto.loop(chunk.count):
                token = chunk.first + offset
                attend_token(chunk, token, token, cache.length(token))
            return
        # The tokens before the first sequence and after the last are two more, without keys.
        for index in pypto.loop(sequences + 2):
            is_first, is_last = 1 - index.min(1), exceeds(index, sequences)
            sequence = excess(index, 1) - is_last
            first, count = tokens_in(sequence)
            begin = (1 - is_first) * (first + is_last * count)
            end = is_last * tokens + (1 - is_last) * (first + (1 - is_first) * count)
            length = (1 - is_first - is_last) * cache.length(sequence)
            begin = chunk.first + excess(begin, chunk.first)
            stop = end - excess(end, chunk.first + chunk.count)
            for offset in pypto.loop(excess(stop, begin)):
                token = begin + offset
                attend_token(chunk, token, sequence, excess(length + token + 1, end))

    run_stages(spec, stages, attend)
    for sequence in pypto.loop(sequences):
        cache.mark_if_bad(sequence, stages.out, *tokens_in(sequence))


def paged_latent_attention(
    query: torch.Tensor,
    latent_cache: torch.Tensor,
    rotary_cache: torch.Tensor,
    weight: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    query_starts: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    if not block_table.numel():
        raise Unsupported("PyPTO takes no empty tensors")
    check_size(latent_cache, rotary_cache, block_table)
    spec = Latent.of(query, rotary_cache.shape[3], weight, scale)
    joint = joint_rows(latent_cache, rotary_cache)
    latents = as_rows(latent_cache) if joint is None else joint
    rotary = as_rows(rotary_cache) if spec.rope and joint is None else latents
    sizes = latents.shape[1], rotary.shape[1]
    heads = HeadSpec(spec.dtype, spec.heads, *sizes, spec.scale, fill_a_tile=True)
    layout = _Layout(heads, 1, latent_cache.shape[1])
    own = {
        "latent_cache": Argument(latents, 1),
        "rotary_cache": Argument(rotary, 1),
        "table": Argument(block_table.contiguous(), 2),
        "lengths": Argument(lengths.contiguous(), 1),
    }
    if query_starts is not None:
        own["starts"] = Argument(query_starts.contiguous(), 1)
    keys = layout.piece * MOST_PIECES
    spec = replace(spec, keys=keys, is_short=block_table.shape[1] * layout.block_size <= keys)
    return launch_stages(_paged_latent_attention, spec, query, weight, own, layout)
