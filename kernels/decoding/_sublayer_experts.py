"""The sublayer of `decoder_layers` with a router, its experts and perhaps a shared one.

The scheduler sets up a loop step before the logits exist, so it cannot give a task an expert's
address. The task reads that from a table in the workspace. PyPTO wrongly gives the same code to
tasks that differ only in how they compute an offset from such an entry, so each *piece*, the rows
of a matrix that one task reads, needs an entry or a loop step of its own. For small plain experts
the table has the finished offset of every piece. For others it has the experts, and a step takes a
piece of each.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import NoNorm, Norm, Stage, load_fp32
from pypto_ops.kernels.decoding._sublayer_mlp import NORM, Mlp, mlp
from pypto_ops.kernels.decoding._sublayers import Bound, Host, Sublayer, Tensors, layers_in, vectors
from pypto_ops.kernels.experts._expert_layer import MoeLayer, weighted_sum
from pypto_ops.kernels.experts._expert_stacks import Matrix, Stack, step_length
from pypto_ops.kernels.experts.moe_route import Routing
from pypto_ops.kernels.products._products import (
    CUBE_COLUMNS,
    Product,
    Step,
    Tokens,
    even_step,
    steps,
)
from pypto_ops.kernels.products._tiles import CUBE_ROWS, cube_tile, tiled_matmul, view_rows
from pypto_ops.kernels.shared.common import (
    FP32,
    TaskChain,
    cast_to,
    keep_cube_tasks_apart,
    no_combine_axis,
    steps_within_workspace,
)
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._blocks import Projection
from pypto_ops.ops.decoding._layers import EXPERTS, STACKS, Layer
from pypto_ops.ops.experts._experts import Mixture


class _Piece(NamedTuple):
    number: int
    first: int  # Among the rows of one expert's matrix.
    rows: int


@dataclass(frozen=True)
class _Token:
    """Row ``row`` of x, and row ``index`` of its block's shares and table."""

    shares: pypto.Tensor
    table: pypto.Tensor
    index: pypto.SymInt
    row: pypto.SymInt

    @property
    def top_k(self) -> int:
        return int(self.shares.shape[1])

    def product(
        self, x: pypto.Tensor, matrix: pypto.Tensor, piece: _Piece, slot: int
    ) -> pypto.Tensor:
        first = self.table[self.index, piece.number * self.top_k + slot]
        # A valid shape that PyPTO derived from the entry would make one of its passes fail.
        rows = view_rows(matrix, first, piece.rows, piece.rows)
        return tiled_matmul(x, rows, FP32, b_trans=True)

    def matrix(self, stack: Stack, tensors: Tensors, slot: int) -> Matrix:
        return Matrix(stack, tensors, self.table[self.index, slot])


def _piece_rows(stack: Stack) -> int:
    """The rows of a matrix that one task reads."""
    if (product := stack.product) is None:
        return step_length(stack.features, cube_tile(stack.size, pypto.bytes_of(stack.dtype))[1])
    if product.expanded and not product.expanded.lone_task_rows:
        raise Unsupported(f"the kernel cannot expand experts' rows of {stack.size} elements")
    if product.overruns(0, stack.features):
        raise Unsupported("the kernel takes int8 products with experts whose sizes 32 divides")
    return stack.form.lone_task_rows if product.expanded else min(product.block, CUBE_COLUMNS)


@dataclass(frozen=True)
class _Experts(Sublayer):
    norm: Norm
    routing: Routing
    layer: MoeLayer
    products: tuple[Product, ...]  # The router, and the shared expert's gate if there is one.
    shared: Mlp | None
    # The rows of a piece of each matrix, if every piece is a loop step.
    steps: tuple[int, ...]
    passes_values = True

    def stages(self) -> list[Stage]:
        return [Stage.of(product, few_steps=True) for product in self.products]

    def steps_in_flight(self) -> int:
        stages = self.stages() + (self.shared.stages() if self.shared else [])
        stacks = zip((self.layer.gate_up, self.layer.down), self.steps, strict=False)
        expanded = (stack.expanded_bytes(rows) for stack, rows in stacks if stack.is_weight_only)
        pieces = self.layer.top_k * max(expanded, default=0)
        # Expanded pieces get room of their own, beside what the layer's other loops reserve.
        own = steps_within_workspace(max(self.layer.token_bytes, 2 * pieces))
        return min(_blocks.steps_in_flight(*stages), own)

    def _pieces(self) -> list[list[_Piece]]:
        """The pieces of gate, up and down."""
        (hidden, inner), numbers = (self.layer.hidden, self.layer.inner), itertools.count()

        def cut(start: int, features: int, size: int) -> Iterator[_Piece]:
            _, most = cube_tile(size, pypto.bytes_of(self.layer.dtype))
            step = even_step(features, most, CUBE_ROWS)
            for first in range(0, features, step):
                yield _Piece(next(numbers), start + first, min(step, features - first))

        return [[*cut(0, inner, hidden)], [*cut(inner, inner, hidden)], [*cut(0, hidden, inner)]]

    def _route(
        self, logits: pypto.Tensor, row: pypto.SymInt, shares: pypto.Tensor, table: pypto.Tensor
    ) -> None:
        """Writes the shares and the table for a block of tokens."""
        routing, (gates, ups, downs), chain = self.routing, self._pieces(), TaskChain()
        weights, best = routing.choose(routing.load(logits, row), None)
        pypto.assemble(weights, [0, 0], shares)
        if self.steps:
            pypto.assemble(best + 0, [0, 0], table)
            return
        for pieces, height in ((gates + ups, 2 * self.layer.inner), (downs, self.layer.hidden)):
            starts = best * height
            for piece in pieces:
                chain.add(2)
                pypto.assemble(starts + piece.first, [0, piece.number * routing.top_k], table)

    def _activations(
        self, token: _Token, normed: pypto.Tensor, gate_up: pypto.Tensor, slot: int
    ) -> pypto.Tensor:
        (gates, ups, _), layer = self._pieces(), self.layer
        inner = pypto.tensor([CUBE_ROWS, layer.inner], layer.dtype)
        for pair in zip(gates, ups, strict=True):
            gate, up = (token.product(normed, gate_up, piece, slot) for piece in pair)
            pypto.set_vec_tile_shapes(CUBE_ROWS // 2, pair[0].rows)
            pypto.assemble(cast_to(layer.gated(gate, up), layer.dtype), [0, pair[0].first], inner)
        return view_rows(inner, 0, 1, CUBE_ROWS)

    def _normed(self, tensors: Tensors, token: _Token, x: pypto.Tensor) -> Tokens:
        return self.norm.tokens(view_rows(x, token.row, 1, self.layer.rows), tensors[NORM])

    def _add_results(
        self, results: list[pypto.Tensor], token: _Token, first: pypto.SymInt, x: pypto.Tensor,
        out: pypto.Tensor,
    ) -> None:  # fmt: skip
        """Writes a token's columns from ``first``, given each of its experts' results for them."""
        total = weighted_sum(results, view_rows(token.shares, token.index, 1, 1))
        corner = [token.row, first]
        if not isinstance(self.norm, NoNorm):  # A mix of streams is no residual.
            total = load_fp32(x, corner, total.shape, 1) + total
        pypto.assemble(cast_to(total, out.dtype), corner, out)

    def _add_token_in_steps(
        self, tensors: Tensors, token: _Token, x: pypto.Tensor, out: pypto.Tensor
    ) -> None:
        layer, slots, rows = self.layer, range(token.top_k), self.layer.rows
        both = pypto.tensor([token.top_k * rows, 2 * layer.inner], layer.dtype)

        def widen(step: Step) -> None:
            normed = self._normed(tensors, token, x)
            combine = layer.hidden > _blocks.NARROW
            for slot in slots:
                matrix = token.matrix(layer.gate_up, tensors, slot)
                sums = matrix.times(normed, step, layer.dtype, combine)
                pypto.assemble(sums, [slot * rows, step.first], both)

        def narrow(step: Step) -> None:
            inner = (layer.activations(view_rows(both, slot * rows, 1, rows)) for slot in slots)
            results = [
                token.matrix(layer.down, tensors, slot).times(tokens, step, FP32, combine=False)
                for slot, tokens in enumerate(inner)
            ]
            self._add_results(results, token, step.first, x, out)

        stages = zip((widen, narrow), (layer.gate_up, layer.down), self.steps, strict=True)
        for write, stack, length in stages:
            for step in steps(stack.features, length):
                no_combine_axis()
                keep_cube_tasks_apart()
                write(step)

    def _add_token(
        self, tensors: Tensors, token: _Token, x: pypto.Tensor, out: pypto.Tensor
    ) -> None:
        """A loop step that takes one token through its experts."""
        keep_cube_tasks_apart()
        (gate_up, down), slots = (tensors[name] for name in EXPERTS), range(token.top_k)
        normed = self._normed(tensors, token, x).values
        inner = [self._activations(token, normed, gate_up, slot) for slot in slots]
        for piece in self._pieces()[2]:
            results = [token.product(inner[slot], down, piece, slot) for slot in slots]
            self._add_results(results, token, piece.first, x, out)

    def _add_experts(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        rows, top_k = self.routing.rows, self.routing.top_k
        pieces = 1 if self.steps else sum(map(len, self._pieces()))
        add_token = self._add_token_in_steps if self.steps else self._add_token
        for start in pypto.loop(0, x.shape[0], rows, submit_before_loop=True):
            shares = pypto.tensor([rows, top_k], FP32)
            table = pypto.tensor([rows, pieces * top_k], pypto.DT_INT32)
            for _ in pypto.loop(1):
                self._route(tensors["logits"], start, shares, table)
            for index in pypto.loop((x.shape[0] - start).min(rows)):
                add_token(tensors, _Token(shares, table, index, start + index), x, out)

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        stages = self.stages()
        layers = layers_in(tensors, ("router_", "shared_")[: len(stages)], *stages)
        for stage, layer, name in zip(stages, layers, ("logits", "share"), strict=False):
            _blocks.write_product(stage, layer, self.norm, x, tensors[NORM], tensors[name])
        if self.shared:
            self.shared.widen(tensors, x)
        self._add_experts(tensors, x, tensors.get("routed", out))
        if self.shared:
            self.shared.narrow(tensors, tensors["routed"], out)


def experts(host: Host, layer: Layer) -> Bound[Sublayer]:
    at, (gate_up, down) = host.settings, map(layer.projection, STACKS)
    if down.scale is None:  # A piece is a range of rows in memory.
        gate_up, down = (Projection(each.weight.contiguous()) for each in (gate_up, down))
    mixture = Mixture.of(gate_up, down, quantize_input=at.quantize_input and down.scale is not None)
    spec = MoeLayer.of(host.x[..., : host.hidden], at.top_k, mixture, is_sorted=False)
    if spec.shelf < spec.count:
        raise Unsupported("the kernel takes stacks of experts with fewer than 2^31 elements")
    stacks = spec.gate_up, spec.down
    lengths = () if spec.is_small and down.scale is None else tuple(map(_piece_rows, stacks))
    shared, arguments = mlp(host, layer) if layer.has_mlp else (None, vectors(layer, NORM))
    for stack, given in zip(stacks, (gate_up, down), strict=True):
        operands = stack.operands(given).items()
        arguments |= {name: Argument(each.flatten(0, 1)) for name, each in operands}
    arguments |= host.scratch("logits", spec.count)
    routing = Routing.of(arguments["logits"].tensor, at.top_k, "softmax", at.renormalize)
    sizes = dict.fromkeys(("router_", "shared_") if shared else ("router_",), host.hidden)
    products = host.products(layer, sizes, arguments)
    if shared:
        arguments |= host.scratch("share", 1)
        arguments |= host.scratch("routed", host.hidden, dtype=torch.float32)
    return _Experts(host.input_norm, routing, spec, products, shared, lengths), arguments
