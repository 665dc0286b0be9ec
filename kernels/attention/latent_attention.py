"""Latent attention on the NPU, on a dense cache or on the latents that indices choose."""

from dataclasses import replace
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.attention._attention import first_key, masked, operand, window
from pypto_ops.kernels.attention._chosen import Chosen, capacity_for, emptiness, index_operands
from pypto_ops.kernels.attention._latent import (
    Chunk,
    Latent,
    LatentHeads,
    Stages,
    head_sets,
    launch_stages,
    run_stages,
)
from pypto_ops.kernels.attention._token_heads import alike_rows, sizes_of
from pypto_ops.kernels.shared.common import as_rows, check_size, excess
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.npu.records import Unsupported

# The keys of a loop step.
KEYS = 2048


class _Cache(NamedTuple):
    latents: pypto.Tensor
    rotary_keys: pypto.Tensor
    sizes: pypto.Tensor  # From `sizes_of`.

    def queries(self, chunk: Chunk) -> pypto.SymbolicScalar:
        """The number of queries in one entry of the batch."""
        return chunk.tensors.query.shape[0] // self.sizes.shape[0]

    def first_key(self, chunk: Chunk, token: pypto.SymInt) -> pypto.SymInt:
        return first_key(self.latents, token // self.queries(chunk), *self.sizes.shape)


class _Sliced(LatentHeads):
    def __init__(
        self,
        chunk: Chunk,
        token: pypto.SymInt,
        head: pypto.SymInt,
        cache: _Cache,
        mask: pypto.Tensor | None,
    ) -> None:
        super().__init__(chunk, token, head)
        self.chunk, self.token, self.cache, self.mask = chunk, token, cache, mask

    def _block(
        self, rows: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool
    ) -> pypto.Tensor:
        first, size = self.cache.first_key(self.chunk, self.token), rows.shape[1]
        block = window(rows, [first + start, 0], [self.block.keys, size], [keys, size])
        return operand(block, size, in_place)

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        return [self._block(self.cache.latents, start, keys, in_place)] * 2

    def rotary_keys(self, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool) -> pypto.Tensor:
        return self._block(self.cache.rotary_keys, start, keys, not is_last)

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        scores = super().adjust(scores, start, keys, is_last)
        if self.mask is None:
            return scores
        # A mask that the batch shares has fewer rows, and so wraps around.
        corner = [self.token % self.mask.shape[0], start]
        return masked(scores, window(self.mask, corner, [1, self.block.keys], [1, keys]))


class _Gathered(LatentHeads):
    def __init__(
        self, chunk: Chunk, token: pypto.SymInt, head: pypto.SymInt, cache: _Cache, chosen: Chosen
    ) -> None:
        super().__init__(chunk, token, head)
        self.cache, self.chosen = cache, chosen
        self.places = chosen.places(cache.first_key(chunk, token))

    def read(self, start: pypto.SymInt, keys: pypto.SymInt, in_place: bool) -> list[pypto.Tensor]:
        source = self.cache.latents, self.places, self.block.rows
        return [self.chosen.gather(*source, transposed) for transposed in (True, False)]

    def rotary_keys(self, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool) -> pypto.Tensor:
        rows = self.cache.rotary_keys
        return self.chosen.gather(rows, self.places, self.block.rows, transposed=True)

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        return self.chosen.hide(super().adjust(scores, start, keys, is_last))

    def _write(self, result: pypto.Tensor) -> None:
        super()._write(self.chosen.unless_empty(result))


def _latent_attention(spec: Latent, stages: Stages, tensors: list[pypto.Tensor]) -> None:
    cache, mask = _Cache(*tensors[:3]), tensors[3] if tensors[3:] else None

    def attend(chunk: Chunk) -> None:
        queries, reach = cache.queries(chunk), cache.sizes.shape[1]
        for offset in pypto.loop(chunk.count):
            token = chunk.first + offset
            seen = excess(reach + token % queries + 1, queries) if mask is None else reach
            for head in head_sets(spec):
                _Sliced(chunk, token, head, cache, mask).attend_to(seen)

    run_stages(spec, stages, attend)


def _sparse_latent_attention(spec: Latent, stages: Stages, tensors: list[pypto.Tensor]) -> None:
    cache, (indices, table) = _Cache(*tensors[:3]), tensors[3:]

    def step(chunk: Chunk, token: pypto.SymInt, head: pypto.SymInt, may_be_empty: bool) -> None:
        chosen = Chosen(indices, table, spec.keys, token, cache.sizes.shape[1], may_be_empty)
        _Gathered(chunk, token, head, cache, chosen).attend_once()

    def attend(chunk: Chunk) -> None:
        for offset in pypto.loop(chunk.count):
            for head in head_sets(spec):
                for may_be_empty in emptiness(indices, chunk.first + offset):
                    step(chunk, chunk.first + offset, head, may_be_empty)

    run_stages(spec, stages, attend)


def latent_attention(
    query: torch.Tensor,
    latents: torch.Tensor,
    rotary_keys: torch.Tensor,
    weight: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    indices: torch.Tensor | None,
) -> torch.Tensor:
    (batch, _, queries, _), (keys, rope) = query.shape, rotary_keys.shape[2:]
    if not keys:
        raise Unsupported("PyPTO takes no empty tensors")
    check_size(query, latents, rotary_keys)
    tokens = query.transpose(1, 2).flatten(0, 1)
    spec = Latent.of(tokens, rope, weight, scale)
    rows, rotary_rows = alike_rows(latents, rotary_keys if rope else latents)
    own = {"latents": Argument(rows, 1), "rotary_keys": Argument(rotary_rows, 1)}
    own["sizes"] = Argument(sizes_of(rows, batch, keys), 2)
    body, spec = _latent_attention, replace(spec, keys=KEYS, is_short=keys <= KEYS)
    if mask is not None:
        own["mask"] = Argument(as_rows(mask), 2)
    if indices is not None:
        body, capacity = _sparse_latent_attention, capacity_for(indices.shape[2])
        spec = replace(spec, keys=capacity, is_short=True, copies=False)
        slots, table = index_operands(indices, keys)
        own |= {"indices": Argument(slots, 2), "table": Argument(table)}
    out = launch_stages(body, spec, tokens, weight, own)
    return out.unflatten(0, (batch, queries)).transpose(1, 2)
