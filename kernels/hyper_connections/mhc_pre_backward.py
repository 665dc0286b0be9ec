"""mhc_pre's backward on the NPU, in three stages that pass a few numbers for each token.

The first reduces each piece of a stream: its product with the weight, its squares, and its product
with the gradient. The second adds up the pieces and takes the gradient back through the gates, with
the tokens on the last axis. The third turns that into the gradients of the streams and the weight.
"""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.hyper_connections import _mhc, sinkhorn
from pypto_ops.kernels.shared.common import (
    FP32,
    TaskChain,
    aligned,
    as_rows,
    cast_to,
    check_matmul_row,
    check_size,
    empty_with_slack,
    from_columns,
    jit_options,
    load_rows,
    on_chip,
    own_task,
    part_of,
    power_of_two_within,
    pto_dtype,
    shared,
    steps_within_workspace,
    to_columns,
    widened,
)
from pypto_ops.kernels.shared.copies import copy_rows, room_for
from pypto_ops.npu.launch import Kernel, launch

# A piece is one loop step. Those of the first stage are wide, which leaves few sums to add up.
WIDE_CHANNELS = 4096
WIDE_TILE_CHANNELS = 1024
# In those of the last stage, a cube task and a vector task take the same whole rows.
NARROW_CHANNELS = 512
NARROW_TILE_CHANNELS = 128
PIECE_TOKENS = 512
PIECE_ELEMENTS = 2**19
TILE_ELEMENTS = 8192
MAX_TILE_TOKENS = 64

# The tokens of one product in a cube core, and the channels that it loads for them at once.
_CUBE_TOKENS = 128
_CUBE_LOAD = 256
_CUBE_RESULT_ELEMENTS = 2**15


@dataclass(frozen=True)
class _Layout:
    """How a stage cuts the streams into pieces, and those into tiles."""

    n: int
    hidden: int
    tokens: int
    channels: int
    tile: tuple[int, int]

    @classmethod
    def of(cls, n: int, hidden: int, most_channels: int, most_in_a_tile: int) -> "_Layout":
        channels = _mhc.equal_part(hidden, most_channels)
        columns = _mhc.equal_part(channels, most_in_a_tile)
        tokens = min(PIECE_TOKENS, power_of_two_within(PIECE_ELEMENTS // channels))
        rows = min(MAX_TILE_TOKENS, power_of_two_within(TILE_ELEMENTS // columns))
        return cls(n, hidden, tokens, channels, (rows, columns))

    @property
    def rows(self) -> int:
        """The rows of the weight."""
        return self.n * (self.n + 2)

    @property
    def pieces(self) -> int:
        """The pieces of a token's streams."""
        return self.n * math.ceil(self.hidden / self.channels)


@dataclass(frozen=True)
class _Tensors:
    grad_post: pypto.Tensor
    grad_comb: pypto.Tensor
    grad_collapsed: pypto.Tensor
    flat: pypto.Tensor
    weight: pypto.Tensor
    bias: pypto.Tensor
    scale: pypto.Tensor
    # From the first stage, for each piece. `sums` has a row for its squares, and further on one for
    # its product with grad_collapsed. They are written as one column.
    products: pypto.Tensor
    sums: pypto.Tensor
    sums_column: pypto.Tensor
    # From the second. A stream's gradient has its own row of `factors` times grad_collapsed, less
    # the last row times the stream itself. They are read as one column.
    grad_products: pypto.Tensor
    factors: pypto.Tensor
    factors_column: pypto.Tensor
    # Results. The host adds up the shares: each block's of the weight's gradient, and each token's
    # of the bias's and then the scale's.
    grad_flat: pypto.Tensor
    weight_shares: pypto.Tensor
    gate_shares: pypto.Tensor


@dataclass(frozen=True)
class _Piece:
    """Some channels of one stream, for a block of tokens."""

    layout: _Layout
    all_tokens: pypto.SymbolicScalar
    start: pypto.SymbolicScalar
    index: pypto.SymbolicScalar

    @property
    def stream(self) -> pypto.SymbolicScalar:
        return self.index % self.layout.n

    @property
    def channel(self) -> pypto.SymbolicScalar:
        return self.index // self.layout.n * self.layout.channels

    @property
    def column(self) -> pypto.SymbolicScalar:
        return self.stream * self.layout.hidden + self.channel

    @property
    def width(self) -> pypto.SymbolicScalar:
        return (self.layout.hidden - self.channel).min(self.layout.channels)

    def view(
        self, tensor: pypto.Tensor, corner: list[pypto.SymInt], columns: int, width: pypto.SymInt
    ) -> pypto.Tensor:
        valid = [(self.all_tokens - self.start).min(self.layout.tokens), width]
        return pypto.view(tensor, [self.layout.tokens, columns], corner, valid_shape=valid)

    def load(self, tensor: pypto.Tensor, column: pypto.SymbolicScalar) -> pypto.Tensor:
        pypto.set_vec_tile_shapes(*self.layout.tile)
        return widened(self.view(tensor, [self.start, column], self.layout.channels, self.width))

    def in_column(self, row: pypto.SymInt) -> list[pypto.SymInt]:
        """Where its tokens start in a row of a tensor that is seen as one column."""
        return [row * self.all_tokens + self.start, 0]

    def of_weight(self, weight: pypto.Tensor) -> pypto.Tensor:
        shape = [aligned(self.layout.rows), self.layout.channels]
        valid = [self.layout.rows, self.width]
        return pypto.view(weight, shape, [0, self.column], valid_shape=valid)


def _pieces(layout: _Layout, tokens: pypto.SymbolicScalar) -> Iterator[_Piece]:
    for start in pypto.loop(0, tokens, layout.tokens, submit_before_loop=True):
        for index in pypto.loop(layout.pieces):
            yield _Piece(layout, tokens, start, index)


def _reduce(io: _Tensors, piece: _Piece) -> None:
    with own_task():
        wide = piece.load(io.flat, piece.column)
        grad = piece.load(io.grad_collapsed, piece.channel)
        for first, other in (0, wide), (piece.layout.pieces, grad):
            total = pypto.sum(wide * other, -1, keepdim=True)
            pypto.assemble(total, piece.in_column(first + piece.index), io.sums_column)
    side = aligned(piece.layout.rows)
    pypto.set_cube_tile_shapes([_CUBE_TOKENS] * 2, [64, _CUBE_LOAD], [side, side])
    product = pypto.matmul(wide, piece.of_weight(io.weight), FP32, b_trans=True)
    pypto.assemble(product, [piece.start, piece.index * side], io.products)


def _add_pieces(
    io: _Tensors, layout: _Layout, start: pypto.SymbolicScalar, count: int, norm_eps: float
) -> tuple[pypto.Tensor, pypto.Tensor, pypto.Tensor]:
    """Each token's RMS, its projection, and the gradient of pre, with the tokens last."""
    n, rows, side = layout.n, layout.rows, aligned(layout.rows)
    valid = [(io.flat.shape[0] - start).min(count), rows]
    pypto.set_vec_tile_shapes(count, side)
    parts = (
        pypto.view(io.products, [count, rows], [start, piece * side], valid_shape=valid)
        for piece in range(layout.pieces)
    )
    products = to_columns(functools.reduce(operator.add, parts))
    shape, extent = [layout.pieces, count], [layout.pieces, valid[0]]
    squares, dots = (
        pypto.view(io.sums, shape, [row, start], valid_shape=extent) for row in (0, layout.pieces)
    )
    pypto.set_vec_tile_shapes(max(side, layout.pieces), count)
    rms = pypto.sqrt(pypto.sum(squares, 0, keepdim=True) / float(n * layout.hidden) + norm_eps)
    chunks = (part_of(dots, 0, first, n) for first in range(0, layout.pieces, n))
    return rms, products / rms, functools.reduce(operator.add, chunks)


def _through_sigmoid(grad: pypto.Tensor, share: pypto.Tensor) -> pypto.Tensor:
    return grad * share * (share * -1.0 + 1.0)


def _through_gates(
    io: _Tensors,
    layout: _Layout,
    start: pypto.SymbolicScalar,
    count: int,
    constants: _mhc.Constants,
) -> None:
    n, rows, valid = layout.n, layout.rows, (io.flat.shape[0] - start).min(count)
    with own_task(1):
        rms, projected, grad_pre = _add_pieces(io, layout, start, count, constants.norm_eps)
        grad_post = to_columns(load_rows(io.grad_post, start, count))
        pypto.set_vec_tile_shapes(aligned(rows), count)
        scale, bias = (_mhc.each_token(column, rms) for column in (io.scale, io.bias))
        pre, post, comb = _mhc.logits(projected, scale, bias, n)
        pre, post = _mhc.times_sigmoid(1.0, pre), _mhc.times_sigmoid(1.0, post)
        grads = [_through_sigmoid(grad_pre, pre), _through_sigmoid(grad_post * 2.0, post)]
        pypto.assemble(pre + constants.eps, [0, start], io.factors)
    tasks = TaskChain(3)
    grad_comb = sinkhorn.to_tokens_last(load_rows(io.grad_comb, start, count), n)
    comb = pypto.reshape(comb, [n, n, count], valid_shape=[n, n, valid])
    grad_comb = sinkhorn.normalise_backward(
        grad_comb, comb, constants.num_iters, constants.eps, tasks
    )
    grads.append(pypto.reshape(grad_comb, [n * n, count], valid_shape=[n * n, valid]))
    with own_task(2):
        along = []
        for part, grad in enumerate(grads):
            pypto.set_vec_tile_shapes(aligned(rows), count)
            first, factor = part * n, part_of(scale, 0, part, 1)
            terms = grad * part_of(projected, 0, first, grad.shape[0])
            total = pypto.sum(terms, 0, keepdim=True)
            along.append(total * factor)
            # An operation must stand between a reshape and a store.
            pypto.assemble(on_chip(grad), [first, start], io.gate_shares)
            pypto.assemble(total, [rows + part, start], io.gate_shares)
            pulled = from_columns(grad * (factor / rms), FP32)
            pypto.assemble(pulled, [start, first], io.grad_products)
        pypto.set_vec_tile_shapes(aligned(rows), count)
        radial = functools.reduce(operator.add, along) / float(n * layout.hidden) / rms / rms
        pypto.assemble(radial, [n, start], io.factors)


def _spread(io: _Tensors, piece: _Piece) -> None:
    layout, side = piece.layout, aligned(piece.layout.rows)
    pulled = piece.view(io.grad_products, [piece.start, 0], side, layout.rows)
    pypto.set_cube_tile_shapes([layout.tile[0]] * 2, [16, side], [layout.channels] * 2)
    through_weight = pypto.matmul(pulled, piece.of_weight(io.weight), FP32)
    with own_task():
        wide = piece.load(io.flat, piece.column)
        grad = piece.load(io.grad_collapsed, piece.channel)
        pre, radial = (
            shared(piece.view(io.factors_column, piece.in_column(row), 1, 1))
            for row in (piece.stream, layout.n)
        )
        total = grad * pre - wide * radial + through_weight
        pypto.assemble(cast_to(total, io.flat.dtype), [piece.start, piece.column], io.grad_flat)
    columns = min(layout.channels, power_of_two_within(_CUBE_RESULT_ELEMENTS // side))
    pypto.set_cube_tile_shapes([side, side], [16, _CUBE_TOKENS], [columns, columns])
    share = pypto.matmul(pulled, wide, FP32, a_trans=True)
    pypto.assemble(share, [piece.start // layout.tokens * side, piece.column], io.weight_shares)


@functools.cache
def _kernel(
    dtype: pypto.DataType, wide: _Layout, narrow: _Layout, constants: _mhc.Constants
) -> Kernel:
    n, hidden, rows, pieces = wide.n, wide.hidden, wide.rows, wide.pieces
    count, dynamic = sinkhorn.block_tokens(n, sinkhorn.BACKWARD_BLOCK_ELEMENTS), pypto.DYNAMIC
    # A step passes its piece, and the piece's product with the weight, between cores in fp32.
    steps = steps_within_workspace(8 * wide.tokens * wide.channels)

    @pypto.frontend.jit(**jit_options(steps))
    def mhc_pre_backward_kernel(
        grad_post: pypto.Tensor([dynamic, n], FP32),
        grad_comb: pypto.Tensor([dynamic, n * n], FP32),
        grad_collapsed: pypto.Tensor([dynamic, hidden], dtype),
        flat: pypto.Tensor([dynamic, n * hidden], dtype),
        weight: pypto.Tensor([rows, n * hidden], FP32),
        weight_copy: pypto.Tensor([rows, n * hidden], FP32),
        bias: pypto.Tensor([rows, 1], FP32),
        scale: pypto.Tensor([3, 1], FP32),
        products: pypto.Tensor([dynamic, pieces * aligned(rows)], FP32),
        sums: pypto.Tensor([2 * pieces, dynamic], FP32),
        sums_column: pypto.Tensor([dynamic, 1], FP32),
        grad_products: pypto.Tensor([dynamic, rows], FP32),
        factors: pypto.Tensor([n + 1, dynamic], FP32),
        factors_column: pypto.Tensor([dynamic, 1], FP32),
        grad_flat: pypto.Tensor([dynamic, n * hidden], dtype),
        weight_shares: pypto.Tensor([dynamic, n * hidden], FP32),
        gate_shares: pypto.Tensor([rows + 3, dynamic], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=_mhc.COMBINE_AXIS and n > 1)
        io = _Tensors(
            grad_post,
            grad_comb,
            grad_collapsed,
            flat,
            weight_copy,
            bias,
            scale,
            products,
            sums,
            sums_column,
            grad_products,
            factors,
            factors_column,
            grad_flat,
            weight_shares,
            gate_shares,
        )
        copy_rows(weight, weight_copy, rows)
        # Each stage waits for the last: PyPTO does not tell writers apart along a dynamic axis.
        for piece in _pieces(wide, flat.shape[0]):
            _reduce(io, piece)
        for start in pypto.loop(0, flat.shape[0], count, submit_before_loop=True):
            _through_gates(io, wide, start, count, constants)
        for piece in _pieces(narrow, flat.shape[0]):
            _spread(io, piece)

    return mhc_pre_backward_kernel


def mhc_pre_backward(
    grad_post: torch.Tensor,
    grad_comb: torch.Tensor,
    grad_collapsed: torch.Tensor,
    streams: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    scale: torch.Tensor,
    num_iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[torch.Tensor, ...]:
    dtype = pto_dtype(streams.dtype)
    sinkhorn.check_unrolled(num_iters, sinkhorn.MAX_BACKWARD_ITERS)
    check_matmul_row(weight.shape[1])
    flat, (n, hidden) = _mhc.as_tokens(streams).flatten(1), streams.shape[-2:]
    wide = _Layout.of(n, hidden, WIDE_CHANNELS, WIDE_TILE_CHANNELS)
    narrow = _Layout.of(n, hidden, NARROW_CHANNELS, NARROW_TILE_CHANNELS)
    count, rows, side = len(flat), wide.rows, aligned(wide.rows)

    def empty(*shape: int) -> torch.Tensor:
        check_size(torch.empty(shape, device="meta"))
        return flat.new_empty(shape, dtype=torch.float32)

    products, sums = empty(count, wide.pieces * side), empty(2 * wide.pieces, count)
    # The cube cores load a whole piece's tokens of it, each with its padding.
    grad_products = empty_with_slack(products, (count, rows), narrow.tokens * side)
    factors = empty(n + 1, count)
    weight_shares = empty(math.ceil(count / narrow.tokens), side, n * hidden)
    gate_shares = empty(rows + 3, count)
    grad_flat = torch.empty_like(flat)
    if count:
        wide_weight = as_rows(weight.float())
        launch(
            _kernel(dtype, wide, narrow, _mhc.Constants(num_iters, eps, norm_eps)),
            *map(as_rows, (grad_post, grad_comb.flatten(-2), grad_collapsed, flat)),
            *(wide_weight, room_for(wide_weight, aligned(1))),
            *(as_rows(column.float()[:, None]) for column in (bias, scale)),
            *(products, sums, sums.view(-1, 1), grad_products, factors, factors.view(-1, 1)),
            grad_flat,
            as_rows(weight_shares),
            gate_shares,
        )
    return (
        grad_flat.view(streams.shape),
        weight_shares[:, :rows].sum(0).to(weight.dtype),
        gate_shares[:rows].sum(1).to(bias.dtype),
        gate_shares[rows:].sum(1).to(scale.dtype),
    )
