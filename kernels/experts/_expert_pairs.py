"""The loops over the pairs of `moe_experts`, and the stages that forward and backward share.

A *pair* is a token and one of its chosen experts. A *block* is some pairs of one expert, which make
the rows of its products. Values pass between stages in scratch tensors with a row for each pair.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.attention._attention import exceeds
from pypto_ops.kernels.experts._expert_layer import MoeLayer
from pypto_ops.kernels.experts._expert_stacks import Matrix, Stack
from pypto_ops.kernels.products._products import Source, Step, Tokens
from pypto_ops.kernels.products._quantized import TOKEN_TILE
from pypto_ops.kernels.products._tiles import gather_rows, row_tile_for, tile_for, view_rows
from pypto_ops.kernels.shared.common import (
    FP32,
    barrier,
    cast_to,
    keep_cube_tasks_apart,
    no_combine_axis,
    own_task,
    staged,
)

Tensors = Mapping[str, pypto.Tensor]

# The tokens in a step that adds up pairs.
SUM_ROWS = 32


class Sorted(NamedTuple):
    """The pairs in their experts' order. Those of other ranks' experts come last."""

    order: torch.Tensor  # [pairs]: each one's place among a token-major list.
    tokens: torch.Tensor  # [pairs]: each one's token.
    starts: torch.Tensor  # [experts + 1]: where each expert's pairs begin.
    places: torch.Tensor  # [top_k * tokens]: where each pair went, slot-major.
    weights: torch.Tensor  # [pairs], token-major, in fp32. NaN for an expert that does not exist.


def sort_pairs(layer: MoeLayer, experts: torch.Tensor, weights: torch.Tensor) -> Sorted:
    """Sorts on the device, without waiting for it. Keys are fp32, which vector cores can sort."""
    flat, count = experts.flatten(), layer.count
    inside = flat.clamp(0, count - 1 + layer.expert_parallel)
    keys, order = inside.float().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(count + 1.0, device=keys.device), out_int32=True)
    numbers = torch.arange(len(flat), dtype=torch.int32, device=keys.device)
    places = torch.empty_like(numbers).scatter_(0, order, numbers)
    shares = weights.flatten().float().where(inside == flat, math.nan)
    return Sorted(
        order=order,
        tokens=(order // layer.top_k).int(),
        starts=starts,
        places=places.view(-1, layer.top_k).t().flatten().contiguous(),
        weights=shares.where(flat != count, 0.0) if layer.expert_parallel else shares,
    )


class Block(NamedTuple):
    expert: pypto.SymInt  # Its index among the experts of this launch.
    start: pypto.SymInt
    valid: pypto.SymInt
    rows: int
    seat: pypto.SymInt | None = None

    def matrix(self, stack: Stack, tensors: Tensors) -> Matrix:
        return Matrix(stack, tensors, self.expert, self.seat)

    def of(self, scratch: pypto.Tensor) -> pypto.Tensor:
        return view_rows(scratch, self.start, self.valid, self.rows)

    def gathered(self, tensors: Tensors, name: str, by_rows: bool = False) -> pypto.Tensor:
        """Its tokens' rows of a tensor, if the pairs are sorted.

        ``by_rows`` makes this a part of the tasks that round or reorder them.
        """
        shape = [self.rows, tensors[name].shape[1]]
        if by_rows:
            row_tile_for(shape, TOKEN_TILE)
        else:
            tile_for(shape)
        with own_task() if by_rows else nullcontext():
            return gather_rows(tensors[name], tensors["tokens"], self.start, self.valid, self.rows)


def chosen(layer: MoeLayer, tensors: Tensors, pair: pypto.SymInt) -> pypto.SymbolicScalar:
    """An unsorted pair's expert, clamped to those that exist. A core's unsigned `max` leaves a
    negative index huge, and the `min` then catches it."""
    return tensors["words"][pair, 0].max(0).min(layer.count - 1 + layer.expert_parallel)


def one_token(layer: MoeLayer, x: pypto.Tensor, token: pypto.SymInt) -> Tokens:
    row = view_rows(x, token, 1, layer.rows)
    return Tokens(row, Source.ARGUMENT) if layer.gate_up.product else Tokens(staged(row))


def tokens_of(layer: MoeLayer, tensors: Tensors, block: Block) -> Tokens:
    if layer.is_sorted:
        return Tokens(block.gathered(tensors, "x", layer.takes_rows))
    return one_token(layer, tensors["x"], block.start // layer.top_k)


def _single_blocks(layer: MoeLayer, tensors: Tensors) -> Iterator[Block]:
    first = tensors["shelf"].shape[0] - 1 if "shelf" in tensors else 0
    for pair in pypto.loop(tensors["words"].shape[0]):
        expert = chosen(layer, tensors, pair)
        is_here = exceeds(expert + 1, first) - exceeds(expert + 1, first + layer.shelf)
        for _ in pypto.loop(is_here):
            yield Block(expert - first, pair, 1, layer.rows)


def _blocks_of(
    starts: pypto.Tensor, expert: pypto.SymInt, rows: int, seat: pypto.SymInt | None = None
) -> Iterator[Block]:
    first, last = starts[expert], starts[expert + 1]
    for step in pypto.loop((last - first + rows - 1) // rows):
        start = first + step * rows
        yield Block(expert, start, (last - start).min(rows), rows, seat)


def sorted_blocks(layer: MoeLayer, tensors: Tensors, rows: int) -> Iterator[Block]:
    for expert in pypto.loop(layer.shelf):
        yield from _blocks_of(tensors["starts"], expert, rows)


def _seated_blocks(layer: MoeLayer, tensors: Tensors, stacks: Sequence[Stack]) -> Iterator[Block]:
    """Fills the seats with the next experts that have a token, and then yields their blocks."""
    starts = tensors["starts"]
    seats = tensors[layer.down.prefix + "seats"].shape[0] // layer.hidden
    for first in pypto.loop(0, layer.shelf, seats):
        count = (layer.shelf - first).min(seats)
        for _ in barrier():
            for seat in pypto.loop(count):
                expert = first + seat
                for _ in pypto.loop((starts[expert + 1] - starts[expert]).min(1)):
                    for stack in stacks:
                        for step in stack.steps(expanding=True):
                            Matrix(stack, tensors, expert, seat).expand(step)
        for _ in barrier():
            for seat in pypto.loop(count):
                yield from _blocks_of(starts, first + seat, layer.rows, seat)


def blocks(
    layer: MoeLayer, tensors: Tensors, *stacks: Stack, back: bool = False
) -> Iterator[Block]:
    """Opens the loops over the blocks, for products with ``stacks``, or for `Matrix.pulled`."""
    if not layer.is_sorted:
        return _single_blocks(layer, tensors)
    if layer.down.is_weight_only or (back and layer.down.product):
        return _seated_blocks(layer, tensors, stacks)
    return sorted_blocks(layer, tensors, layer.rows)


def write_products(
    layer: MoeLayer,
    tensors: Tensors,
    stack: Stack,
    name: str,
    product: Callable[[Block, Matrix, Step], pypto.Tensor],
    back: bool = False,
) -> None:
    """Fills the scratch tensor of that name, a loop step for some columns of a block."""
    for block in blocks(layer, tensors, stack, back=back):
        for step in stack.steps(back=back, expanding=stack.is_weight_only and block.seat is None):
            no_combine_axis()
            keep_cube_tasks_apart()
            corner, matrix = [block.start, step.first], block.matrix(stack, tensors)
            pypto.assemble(product(block, matrix, step), corner, tensors[name])


def widen(layer: MoeLayer, tensors: Tensors) -> None:
    """Writes gate and up to `both`."""

    def product(block: Block, matrix: Matrix, step: Step) -> pypto.Tensor:
        return matrix.times(tokens_of(layer, tensors, block), step, layer.dtype)

    write_products(layer, tensors, layer.gate_up, "both", product)


def add_up_pairs(layer: MoeLayer, tensors: Tensors) -> None:
    """Writes each token's sum of its sorted `pairs`, times their `weights` if there are any."""
    pairs, places, out = tensors["pairs"], tensors["places"], tensors["out"]
    rows = min(layer.rows, SUM_ROWS)
    weights, tokens = tensors.get("weights"), out.shape[0]
    # A broadcast must not share a task with a gather that it could run beside: both use flag 0.
    stage = 1 if weights is None or layer.top_k == 1 else 2

    def write(token: pypto.SymInt) -> None:
        valid, slots = (tokens - token).min(rows), range(layer.top_k)
        row_tile_for([rows, layer.hidden], TOKEN_TILE)
        with own_task():
            terms = [gather_rows(pairs, places, i * tokens + token, valid, rows) for i in slots]
        with own_task(stage):
            total = None
            for slot in slots:
                term = cast_to(terms[slot], FP32)
                if weights is not None:
                    term = term * view_rows(weights, token, valid, rows, slice(slot, slot + 1))
                total = term if total is None else total + term
            pypto.assemble(cast_to(total, layer.dtype), [token, 0], out)

    for token in pypto.loop(0, tokens, rows):
        no_combine_axis()
        write(token)
