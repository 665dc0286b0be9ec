"""All that comes before attention in a layer, in one launch. A loop step takes whole heads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.core.overlap import check_apart
from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Norm, Stage, load_fp32
from pypto_ops.kernels.norms import _heads
from pypto_ops.kernels.norms._rows import Pieces
from pypto_ops.kernels.products._products import Layer, Product, Step
from pypto_ops.kernels.shared.common import (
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
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._blocks import Projection

# A head of a block of tokens is one tile.
MAX_HEAD = 512
# One task finishes all the heads of a step.
HEADS_PER_STEP = 4


@dataclass(frozen=True)
class Heads:
    """What the kernel is compiled for, besides the products."""

    norm: Norm
    size: int
    channels: int  # How many of a head's channels RoPE rotates.
    gated: bool
    normed: tuple[bool, bool]  # Whether the queries' heads, and the keys', have a norm.
    table_rows: int  # The rows of cos and sin for a block: one a token, or one for all.
    value_norm: bool = False
    input_norm: Norm | None = None  # If it is not `norm`.

    @classmethod
    def of(
        cls,
        norm: Norm,
        size: int,
        table: torch.Tensor,
        gated: bool,
        weights: Sequence[torch.Tensor | None],
        rows: int,
    ) -> "Heads":
        if size > MAX_HEAD:
            raise Unsupported(f"the kernel takes heads of up to {MAX_HEAD}, not {size}")
        normed = weights[0] is not None, weights[1] is not None
        return cls(norm, size, table.shape[1], gated, normed, 1 if len(table) == 1 else rows)

    @property
    def query_width(self) -> int:
        return self.size * (1 + self.gated)

    def stages(self, *products: Product, few_steps: bool = False) -> list[Stage]:
        """For the queries' product, and for the keys' and the values' if there are any."""
        among = sum(each.features for each in products)
        return [
            Stage.of(each, unit=unit, among=among, most=HEADS_PER_STEP * unit, few_steps=few_steps)
            for each, unit in zip(products, (self.query_width, self.size, self.size), strict=False)
        ]


@dataclass(frozen=True)
class _TokenBlock:
    """Tokens whose entries for one head are equally spaced in the cache: those of one sequence,
    or else, when decoding, one token of each sequence."""

    heads: Heads
    row: pypto.SymInt
    valid: pypto.SymInt
    x: pypto.Tensor
    norm_weight: pypto.Tensor

    def each_head(
        self,
        stage: Stage,
        layer: Layer,
        width: int,
        write: Callable[["_TokenBlock", pypto.SymInt, pypto.Tensor], None],
    ) -> None:
        """Opens the stage's loops. ``write`` gets each head's number and its ``width`` features."""
        size, product = self.x.shape[1], layer.product

        def write_step(step: Step) -> None:
            x = pypto.view(
                self.x, [stage.rows, size], [self.row, 0], valid_shape=[self.valid, size]
            )
            tokens = (self.heads.input_norm or self.heads.norm).tokens(x, self.norm_weight)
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
                    values = part_of(features, 1, head * width, width)
                    write(self, step.first // width + head, values)

        stage.each_step(write_step)

    def rotated(
        self, head: pypto.Tensor, weight: pypto.Tensor | None, tables: Sequence[pypto.Tensor]
    ) -> Pieces:
        heads = self.heads
        wide = head if weight is None else cast_to(heads.norm.of(head, weight), FP32)
        corner, shape = [self.row % tables[0].shape[0], 0], [heads.table_rows, heads.channels]
        valid = 1 if heads.table_rows == 1 else self.valid
        return _heads.rotate(wide, *(load_fp32(table, corner, shape, valid) for table in tables))


def _store(pieces: Pieces, row: pypto.SymInt, column: pypto.SymInt, out: pypto.Tensor) -> None:
    for first, piece in pieces.items():
        pypto.assemble(cast_to(piece, out.dtype), [row, column + first], out)


def _copied(head: pypto.Tensor) -> Pieces:
    """A view that is stored with no operation between would ignore its valid rows."""
    return {0: on_chip(head)}


def write_heads(
    heads: Heads,
    stages: Sequence[Stage],
    layers: Sequence[Layer],
    inputs: Sequence[pypto.Tensor],
    outputs: Sequence[pypto.Tensor],
    lengths: pypto.Tensor,
    position: pypto.SymInt,
) -> None:
    """``inputs`` are x, its norm's weight, those of the queries' and the keys', cos and sin.
    ``outputs`` are the queries, the gate and the two caches. The last two, and ``lengths``, have
    the shapes that `cache_layout` gives. With one stage only, there are no caches."""
    (x, norm_weight, *weights, cos, sin), (query, gate, key_cache, value_cache) = inputs, outputs
    q_weight, k_weight = (
        w if used else None for w, used in zip(weights, heads.normed, strict=True)
    )
    size, rows, (tokens, run) = heads.size, stages[0].rows, lengths.shape

    def place(row: pypto.SymInt, head: pypto.SymInt) -> tuple[pypto.SymInt, pypto.SymInt]:
        features, (height, pitch) = layers[1].product.features, key_cache.shape
        capacity = height * pitch // (x.shape[0] // tokens * features)
        sequence, token = row // tokens, row % tokens
        element = ((sequence * (features // size) + head) * capacity + position + token) * size
        return element // pitch, element % pitch

    def write_query(block: _TokenBlock, head: pypto.SymInt, values: pypto.Tensor) -> None:
        rotated = block.rotated(part_of(values, 1, 0, size), q_weight, [cos, sin])
        _store(rotated, block.row, head * size, query)
        if heads.gated:
            _store(_copied(part_of(values, 1, size, size)), block.row, head * size, gate)

    def write_key(block: _TokenBlock, head: pypto.SymInt, values: pypto.Tensor) -> None:
        _store(block.rotated(values, k_weight, [cos, sin]), *place(block.row, head), key_cache)

    def write_value(block: _TokenBlock, head: pypto.SymInt, values: pypto.Tensor) -> None:
        pieces = {0: heads.norm.unit(values)} if heads.value_norm else _copied(values)
        _store(pieces, *place(block.row, head), value_cache)

    for index in pypto.loop(x.shape[0] // run):
        for start in pypto.loop(0, run, rows):
            block = _TokenBlock(heads, index * run + start, (run - start).min(rows), x, norm_weight)
            block.each_head(stages[0], layers[0], heads.query_width, write_query)
            for stage, layer, write in zip(
                stages[1:], layers[1:], (write_key, write_value), strict=False
            ):
                block.each_head(stage, layer, size, write)


def cache_layout(batch: int, tokens: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns (tokens in a sequence, tokens that are equally spaced in a cache), and the shape of a
    view of the cache in which the latter are consecutive rows."""
    return ((1, batch), (batch, -1)) if tokens == 1 else ((tokens, tokens), (-1, size))


@functools.cache
def _kernel(heads: Heads, q: Product, k: Product, v: Product) -> Kernel:
    size, dtype, stages = heads.size, q.dtype, heads.stages(q, k, v)
    queries = q.features // heads.query_width * size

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
        # `lengths` has that of `cache_layout`, and `reached` is [position + 1].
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
        inputs = [x, norm_weight, q_norm_weight, k_norm_weight, cos, sin]
        outputs = [query, gate, key_cache, value_cache]
        write_heads(heads, stages, layers, inputs, outputs, lengths, reached.shape[0] - 1)

    return qkv_block_kernel


def qkv_block(
    x: torch.Tensor, norm_weight: torch.Tensor, q_weight: torch.Tensor,
    q_scale: torch.Tensor | None, q_zero_point: torch.Tensor | None, q_bias: torch.Tensor | None,
    k_weight: torch.Tensor, k_scale: torch.Tensor | None, k_zero_point: torch.Tensor | None,
    k_bias: torch.Tensor | None, v_weight: torch.Tensor, v_scale: torch.Tensor | None,
    v_zero_point: torch.Tensor | None, v_bias: torch.Tensor | None, cos: torch.Tensor,
    sin: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor, position: int,
    q_norm_weight: torch.Tensor | None, k_norm_weight: torch.Tensor | None, gated: bool, eps: float,
    style: str, quantize_input: bool,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    check_apart([("key_cache", key_cache), ("value_cache", value_cache)])
    layers = [
        Projection(q_weight, q_scale, q_zero_point, q_bias),
        Projection(k_weight, k_scale, k_zero_point, k_bias),
        Projection(v_weight, v_scale, v_zero_point, v_bias),
    ]
    head_weights = q_norm_weight, k_norm_weight
    (batch, tokens, hidden), size = x.shape, key_cache.shape[3]
    tables = as_rows(cos), as_rows(sin)
    heads = Heads.of(Norm(eps, style), size, tables[0], gated, head_weights, _blocks.block_rows(x))
    # PyPTO writes only into contiguous tensors. Other caches get their new rows by a copy.
    caches, targets = [key_cache, value_cache], None
    if not all(cache.is_contiguous() for cache in caches):
        targets = [cache.narrow(2, position, tokens) for cache in caches]
        caches, position = [x.new_empty(target.shape) for target in targets], 0
    check_size(*caches)
    products, operands = _blocks.products_of(layers, [hidden] * 3, x, quantize_input)

    query = x.new_empty(batch, tokens, products[0].features // (size * (1 + gated)), size)
    gate = torch.empty_like(query.flatten(2))
    lengths, cache_shape = cache_layout(batch, tokens, size)
    launch(
        _kernel(heads, *products),
        as_rows(x),
        as_rows(norm_weight),
        *operands,
        *(x.new_empty(1, size) if weight is None else as_rows(weight) for weight in head_weights),
        *tables,
        x.new_empty(lengths, dtype=torch.int8),
        x.new_empty(position + 1, dtype=torch.int8),
        as_rows(query.flatten(2)),
        as_rows(gate),
        *(cache.view(cache_shape) for cache in caches),
    )
    if targets is not None:
        for target, rows in zip(targets, caches, strict=True):
            target.copy_(rows)
    return query.transpose(1, 2), gate if gated else x.new_empty(batch, tokens, 0)
