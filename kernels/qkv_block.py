"""All that comes before attention in a layer, in one launch. A loop step takes whole heads."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pypto
import torch

from pypto_ops.kernels import _blocks, _heads
from pypto_ops.kernels._blocks import Norm, Stage, load_fp32
from pypto_ops.kernels._common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    jit_options,
    no_combine_axis,
    on_chip,
    own_task,
    part_of,
)
from pypto_ops.kernels._products import Layer, Product
from pypto_ops.kernels._rows import Pieces
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._blocks import projections

# A head of a block of tokens is one tile.
MAX_HEAD = 512
# One task finishes all the heads of a step.
HEADS_PER_STEP = 4


@dataclass(frozen=True)
class _Heads:
    """What the kernel is compiled for, besides the products."""

    norm: Norm
    size: int
    channels: int  # How many of a head's channels RoPE turns.
    gated: bool
    normed: tuple[bool, bool]  # Whether the queries' heads, and the keys', have a norm.
    table_rows: int  # The rows of cos and sin for a block: one a token, or one for all.


@dataclass(frozen=True)
class _TokenBlock:
    """Tokens whose entries for one head are equally spaced in the cache: those of one sequence,
    or else, when decoding, one token of each sequence."""

    heads: _Heads
    row: pypto.SymInt
    valid: pypto.SymInt
    x: pypto.Tensor
    norm_weight: pypto.Tensor

    def heads_of(
        self, stage: Stage, layer: Layer, width: int
    ) -> Iterator[tuple[pypto.SymInt, Any]]:
        """Opens the stage's loops, and yields each head's number and its ``width`` features."""
        size, product = self.x.shape[1], layer.product
        for step in stage.steps():
            x = pypto.view(
                self.x, [stage.rows, size], [self.row, 0], valid_shape=[self.valid, size]
            )
            tokens = self.heads.norm.tokens(x, self.norm_weight)
            (sums,) = _blocks.normed_sums([layer], tokens, step, self.heads.size)
            if not product.on_vector_core:
                # Each of the task's first tiles must come from one other task. PyPTO would merge
                # those that a tile spans into this one, and with them all that lies between.
                pypto.set_vec_tile_shapes(stage.rows, product.block)
                if product.quantize_input:
                    worth, *rest = sums.factors
                    sums = sums._replace(factors=[on_chip(worth), *rest])
            with own_task(1 if product.on_vector_core else 2):
                features = on_chip(cast_to(sums.result(), FP32))
                pypto.set_vec_tile_shapes(stage.rows, aligned(self.heads.size))
                for head in range(step.length // width):
                    yield step.first // width + head, part_of(features, 1, head * width, width)

    def turned(
        self, head: pypto.Tensor, weight: pypto.Tensor | None, tables: list[pypto.Tensor]
    ) -> Pieces:
        heads = self.heads
        wide = head if weight is None else cast_to(heads.norm.of(head, weight), FP32)
        corner, shape = [self.row % tables[0].shape[0], 0], [heads.table_rows, heads.channels]
        valid = 1 if heads.table_rows == 1 else self.valid
        return _heads.turn(wide, *(load_fp32(table, corner, shape, valid) for table in tables))


def _store(pieces: Pieces, row: pypto.SymInt, column: pypto.SymInt, out: pypto.Tensor) -> None:
    for first, piece in pieces.items():
        pypto.assemble(cast_to(piece, out.dtype), [row, column + first], out)


def _copied(head: pypto.Tensor) -> Pieces:
    """A view that is stored with no operation between would ignore its valid rows."""
    return {0: on_chip(head)}


@functools.cache
def _kernel(heads: _Heads, q: Product, k: Product, v: Product) -> Kernel:
    size, dtype, rows = heads.size, q.dtype, q.rows
    width, among = size * (1 + heads.gated), q.features + k.features + v.features
    queries = q.features // width * size
    stages = [
        Stage.of(product, unit=unit, among=among, most=HEADS_PER_STEP * unit)
        for product, unit in ((q, width), (k, size), (v, size))
    ]

    def write_queries(
        block: _TokenBlock, layer: Layer, inputs: list[pypto.Tensor], outputs: list[pypto.Tensor]
    ) -> None:
        weight = inputs[0] if heads.normed[0] else None
        for head, features in block.heads_of(stages[0], layer, width):
            turned = block.turned(part_of(features, 1, 0, size), weight, inputs[1:])
            _store(turned, block.row, head * size, outputs[0])
            if heads.gated:
                _store(
                    _copied(part_of(features, 1, size, size)), block.row, head * size, outputs[1]
                )

    def write_caches(
        block: _TokenBlock,
        layers: list[Layer],
        inputs: list[pypto.Tensor],
        caches: list[pypto.Tensor],
        tokens: pypto.SymInt,
        position: pypto.SymInt,
    ) -> None:
        weight = inputs[0] if heads.normed[1] else None
        count, (height, pitch) = k.features // size, caches[0].shape
        capacity = height * pitch // (block.x.shape[0] // tokens * k.features)

        def place(head: pypto.SymInt) -> tuple[pypto.SymInt, pypto.SymInt]:
            sequence, token = block.row // tokens, block.row % tokens
            element = ((sequence * count + head) * capacity + position + token) * size
            return element // pitch, element % pitch

        for head, features in block.heads_of(stages[1], layers[0], size):
            _store(block.turned(features, weight, inputs[1:]), *place(head), caches[0])
        for head, features in block.heads_of(stages[2], layers[1], size):
            _store(_copied(features), *place(head), caches[1])

    @pypto.frontend.jit(**jit_options(_blocks.steps_in_flight(*stages)))
    def qkv_block_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, q.size], dtype),
        norm_weight: pypto.Tensor([1, q.size], dtype),
        q_words: q.operand(0),
        q_scale: q.operand(1),
        q_zeros: q.operand(2),
        q_bias: q.operand(3),
        k_words: k.operand(0),
        k_scale: k.operand(1),
        k_zeros: k.operand(2),
        k_bias: k.operand(3),
        v_words: v.operand(0),
        v_scale: v.operand(1),
        v_zeros: v.operand(2),
        v_bias: v.operand(3),
        q_norm_weight: pypto.Tensor([1, size], dtype),
        k_norm_weight: pypto.Tensor([1, size], dtype),
        cos: pypto.Tensor([pypto.DYNAMIC, heads.channels], dtype),
        sin: pypto.Tensor([pypto.DYNAMIC, heads.channels], dtype),
        # These two pass integers in their shapes, so that no launch is spent on filling them.
        # `lengths` is [tokens of a sequence, equally spaced tokens], `reached` [position + 1].
        lengths: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_INT8),
        reached: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT8),
        query: pypto.Tensor([pypto.DYNAMIC, queries], dtype),
        gate: pypto.Tensor([pypto.DYNAMIC, queries], dtype),
        key_cache: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], dtype),
        value_cache: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], dtype),
    ):
        no_combine_axis()
        layers = [
            Layer(stages[0].products[0], q_words, q_scale, q_zeros, q_bias),
            Layer(stages[1].products[0], k_words, k_scale, k_zeros, k_bias),
            Layer(stages[2].products[0], v_words, v_scale, v_zeros, v_bias),
        ]
        tokens, run, position = lengths.shape[0], lengths.shape[1], reached.shape[0] - 1
        for index in pypto.loop(x.shape[0] // run):
            for row in pypto.loop(0, run, rows):
                block = _TokenBlock(heads, index * run + row, (run - row).min(rows), x, norm_weight)
                write_queries(block, layers[0], [q_norm_weight, cos, sin], [query, gate])
                caches = [key_cache, value_cache]
                write_caches(block, layers[1:], [k_norm_weight, cos, sin], caches, tokens, position)

    return qkv_block_kernel


def qkv_block(
    x: torch.Tensor, norm_weight: torch.Tensor, *args: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    layers, (cos, sin, key_cache, value_cache, position, *rest) = projections(args, 3)
    *head_weights, gated, eps, style, quantize_input = rest
    (batch, tokens, hidden), size = x.shape, key_cache.shape[3]
    if size > MAX_HEAD:
        raise Unsupported(f"the kernel takes heads of up to {MAX_HEAD}, not {size}")
    # PyPTO writes only into contiguous tensors. Other caches get their new rows by a copy.
    caches, targets = [key_cache, value_cache], None
    if not all(cache.is_contiguous() for cache in caches):
        targets = [cache.narrow(2, position, tokens) for cache in caches]
        caches, position = [x.new_empty(target.shape) for target in targets], 0
    check_size(*caches)
    products, operands = _blocks.products_of(layers, [hidden] * 3, x, quantize_input)
    tables = as_rows(cos), as_rows(sin)
    table_rows = 1 if len(tables[0]) == 1 else products[0].rows
    normed = head_weights[0] is not None, head_weights[1] is not None
    heads = _Heads(Norm(eps, style), size, cos.shape[2], gated, normed, table_rows)

    query = x.new_empty(batch, tokens, products[0].features // (size * (1 + gated)), size)
    gate = torch.empty_like(query.flatten(2))
    # In these views of the caches, a block's tokens go to consecutive rows.
    run, cache_shape = (batch, (batch, -1)) if tokens == 1 else (tokens, (-1, size))
    launch(
        _kernel(heads, *products),
        as_rows(x),
        as_rows(norm_weight),
        *operands,
        *(x.new_empty(1, size) if weight is None else as_rows(weight) for weight in head_weights),
        *tables,
        x.new_empty(tokens, run, dtype=torch.int8),
        x.new_empty(position + 1, dtype=torch.int8),
        as_rows(query.flatten(2)),
        as_rows(gate),
        *(cache.view(cache_shape) for cache in caches),
    )
    if targets is not None:
        for target, rows in zip(targets, caches, strict=True):
            target.copy_(rows)
    return query.transpose(1, 2), gate if gated else x.new_empty(batch, tokens, 0)
