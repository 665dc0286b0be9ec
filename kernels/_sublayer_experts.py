"""The sublayer of `decoder_layers` with a router, its experts and perhaps a shared one.

The scheduler sets up a loop step before the logits exist, so it cannot tell a task where an expert
lies. The task reads that from a table in the workspace. PyPTO takes tasks that differ only in how
they compute an offset from such an entry for the same code, so the table has the finished offset
for each *piece*: the rows of a matrix that one task multiplies.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pypto
import torch

from pypto_ops.kernels import _blocks
from pypto_ops.kernels._blocks import NoNorm, Norm, Stage, load_fp32
from pypto_ops.kernels._common import (
    FP32,
    TaskChain,
    cast_to,
    keep_cube_tasks_apart,
)
from pypto_ops.kernels._experts import (
    CUBE_ROWS,
    MoeLayer,
    cube_tile,
    tiled_matmul,
    view_rows,
    weighted_sum,
)
from pypto_ops.kernels._products import Product, even_step
from pypto_ops.kernels._sublayer_mlp import NORM, Mlp, mlp
from pypto_ops.kernels._sublayers import Bound, Host, Sublayer, Tensors, layers_in, vectors
from pypto_ops.kernels.moe_route import Routing
from pypto_ops.ops._layers import EXPERTS, Layer


class _Piece(NamedTuple):
    number: int
    first: int  # Among the rows of one expert's matrix.
    rows: int


@dataclass(frozen=True)
class _Token:
    """Row ``row`` of x, and row ``index`` of its block's shares and table.

    The table has each piece's first row, for each chosen expert.
    """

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


@dataclass(frozen=True)
class _Experts(Sublayer):
    norm: Norm
    routing: Routing
    layer: MoeLayer
    products: tuple[Product, ...]  # The router, and the shared expert's gate if there is one.
    shared: Mlp | None
    passes_values = True

    def stages(self) -> list[Stage]:
        return [Stage.of(product, few_steps=True) for product in self.products]

    def steps_in_flight(self) -> int:
        stages = self.stages() + (self.shared.stages() if self.shared else [])
        return min(_blocks.steps_in_flight(*stages), self.layer.tokens_in_flight)

    def _pieces(self) -> list[list[_Piece]]:
        """Those of gate, up and down."""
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

    def _add_token(
        self, tensors: Tensors, token: _Token, x: pypto.Tensor, out: pypto.Tensor
    ) -> None:
        """A loop step that takes one token through its experts."""
        keep_cube_tasks_apart()
        (gate_up, down), slots = (tensors[name] for name in EXPERTS), range(token.top_k)
        normed = self.norm.tokens(view_rows(x, token.row, 1, CUBE_ROWS), tensors[NORM]).values
        inner = [self._activations(token, normed, gate_up, slot) for slot in slots]
        for piece in self._pieces()[2]:
            results = [token.product(inner[slot], down, piece, slot) for slot in slots]
            total = weighted_sum(results, view_rows(token.shares, token.index, 1, 1))
            corner = [token.row, piece.first]
            if not isinstance(self.norm, NoNorm):  # A mix of streams is no residual.
                total = load_fp32(x, corner, total.shape, 1) + total
            pypto.assemble(cast_to(total, out.dtype), corner, out)

    def _add_experts(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        rows, top_k, pieces = self.routing.rows, self.routing.top_k, sum(map(len, self._pieces()))
        for start in pypto.loop(0, x.shape[0], rows, submit_before_loop=True):
            shares = pypto.tensor([rows, top_k], FP32)
            table = pypto.tensor([rows, pieces * top_k], pypto.DT_INT32)
            for _ in pypto.loop(1):
                self._route(tensors["logits"], start, shares, table)
            for index in pypto.loop((x.shape[0] - start).min(rows)):
                self._add_token(tensors, _Token(shares, table, index, start + index), x, out)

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
    at, (gate_up, down) = host.settings, map(layer.weights.__getitem__, EXPERTS)
    pairs = torch.empty(host.rows, at.top_k, device="meta")
    spec = MoeLayer.of(pairs, gate_up, down, None, "silu")
    shared, arguments = mlp(host, layer) if layer.has_mlp else (None, vectors(layer, NORM))
    arguments |= vectors(layer, *EXPERTS) | host.scratch("logits", len(down))
    routing = Routing.of(arguments["logits"].tensor, at.top_k, "softmax", at.renormalize)
    sizes = dict.fromkeys(("router_", "shared_") if shared else ("router_",), host.hidden)
    products = host.products(layer, sizes, arguments)
    if shared:
        arguments |= host.scratch("share", 1)
        arguments |= host.scratch("routed", host.hidden, dtype=torch.float32)
    return _Experts(host.input_norm, routing, spec, products, shared), arguments
