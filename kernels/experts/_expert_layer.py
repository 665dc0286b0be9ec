"""The compile-time parameters of a mixture of experts, and the maths of one expert."""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.experts._expert_stacks import Matrix, Stack
from pypto_ops.kernels.pointwise import _gating
from pypto_ops.kernels.products._products import Source, Step, Tokens
from pypto_ops.kernels.products._tiles import CUBE_ROWS, TILE_ELEMENTS, row_tile_for, tile_for
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    cast_to,
    largest_divisor,
    ones_like,
    part_of,
)
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._layers import STACKS
from pypto_ops.ops.experts._experts import Mixture

# The tokens in a block of one expert. A tile costs the same however little of it is valid, so
# tokens that are to be rounded to int8 take short blocks while an expert has few.
ROWS = 128
SHORT_ROWS = (16, 32)
MAX_TOP_K = 32
# Compile time follows the size of the experts in one loop step, counted in the tokens' dtype.
WHOLE_BYTES = 320 << 20
# The most elements of a stack in one launch.
SHELF_ELEMENTS = MAX_ELEMENTS


@dataclass(frozen=True)
class MoeLayer:
    count: int
    top_k: int
    gate_up: Stack
    down: Stack
    # Whether the tokens are sorted by expert. Otherwise a block has a single token.
    is_sorted: bool
    rows: int  # The static height of a block.
    limit: float | None
    activation: str
    alpha: float
    interleaved: bool
    expert_parallel: bool

    @classmethod
    def of(cls, x: torch.Tensor, top_k: int, mixture: Mixture, is_sorted: bool) -> "MoeLayer":
        count, hidden, inner = len(mixture.down), x.shape[-1], mixture.inner
        if not hidden * inner or (hidden, inner) != (aligned(hidden), aligned(inner)):
            raise Unsupported(f"the kernel takes sizes that 16 divides, not {hidden} and {inner}")
        if top_k > MAX_TOP_K:
            raise Unsupported(f"the kernel takes at most {MAX_TOP_K} experts a token, not {top_k}")
        tokens = x.numel() // hidden
        if not 0 < tokens * top_k * max(hidden, 2 * inner) <= MAX_ELEMENTS:
            raise Unsupported(f"the chosen experts must give 1 to {MAX_ELEMENTS} values")
        if 2 * inner * hidden > MAX_ELEMENTS:
            raise Unsupported(f"one expert's matrix must have at most {MAX_ELEMENTS} elements")
        rows = CUBE_ROWS if mixture.down_scale is None else 1
        if is_sorted:
            likely_most = min(tokens, 2 * tokens * top_k / count)
            short = (each for each in SHORT_ROWS if each >= likely_most and mixture.quantize_input)
            rows = next(short, ROWS)
        shelf = largest_divisor(count, SHELF_ELEMENTS // (2 * inner * hidden))
        gate_up, down = (
            Stack.of(prefix, given, shelf, size, x.dtype, mixture.quantize_input, rows, top_k)
            for prefix, given, size in zip(STACKS, mixture.stacks, (hidden, inner), strict=True)
        )
        options = *mixture.gating, mixture.interleaved, mixture.expert_parallel
        return cls(count, top_k, gate_up, down, is_sorted, rows, *options)

    @property
    def dtype(self) -> pypto.DataType:
        return self.down.dtype

    @property
    def hidden(self) -> int:
        return self.down.features

    @property
    def inner(self) -> int:
        return self.down.size

    @property
    def shelf(self) -> int:
        """The experts in one launch."""
        return self.down.count

    @property
    def is_small(self) -> bool:
        """Whether one loop step can take a block through its expert, or a token through all."""
        size = 3 * self.hidden * self.inner * int(pypto.bytes_of(self.dtype))
        if self.is_sorted:  # The tiles of the block itself take longer than the expert's.
            return 8 * size <= WHOLE_BYTES
        skips = self.expert_parallel or self.shelf < self.count
        return self.top_k * size <= WHOLE_BYTES and not (skips or self.down.is_weight_only)

    @property
    def token_bytes(self) -> int:
        """The workspace of a loop step that takes one token through its experts."""
        return 4 * CUBE_ROWS * (self.hidden + self.top_k * (self.hidden + 3 * self.inner))

    @property
    def takes_rows(self) -> bool:
        """Whether tokens are rounded or reordered before a product: see `row_tile_for`."""
        return self.down.quantize_input or self.down.planes > 1

    def halves(self, both: pypto.Tensor, arrays: int = 1) -> list[pypto.Tensor]:
        """Gate and up in fp32. It leaves a tile set for them; ``arrays`` is as in `tile_for`."""
        shape, arrays = [both.shape[0], self.inner], 2 if self.interleaved else arrays
        if self.takes_rows:
            row_tile_for(shape, TILE_ELEMENTS // arrays)
        else:
            tile_for(shape, arrays)
        if not self.interleaved:
            return [cast_to(part_of(both, 1, at, self.inner), FP32) for at in (0, self.inner)]
        rows, columns = pypto.get_vec_tile_shapes()
        pypto.set_vec_tile_shapes(rows, 2 * columns)
        wide = cast_to(both, FP32)
        halves = [pypto.gathermask(wide, pattern) for pattern in (1, 2)]
        pypto.set_vec_tile_shapes(rows, columns)
        return halves

    def _clamped(self, gate: pypto.Tensor, up: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
        return (gate, up) if self.limit is None else _gating.clamped(gate, up, self.limit)

    def gated(self, gate: pypto.Tensor, up: pypto.Tensor) -> pypto.Tensor:
        if self.activation == "swiglu_oai":
            return _gating.oai_gated(*self._clamped(gate, up), self.alpha)
        return _gating.gated(*self._clamped(gate, up), self.activation)

    def gate_gradients(
        self, grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor
    ) -> tuple[pypto.Tensor, pypto.Tensor]:
        if self.activation == "gelu_tanh":
            return _gating.gelu_gradients(grad, gate, up, True, ones_like(gate))
        if self.activation == "swiglu_oai":
            grads = _gating.oai_gradients(grad, *self._clamped(gate, up), self.alpha)
        else:
            grads = _gating.silu_gradients(grad, *self._clamped(gate, up))
        return grads if self.limit is None else _gating.within_limit(grads, gate, up, self.limit)

    def activations(self, both: pypto.Tensor) -> Tokens:
        """What `down` multiplies, given the results of `gate_up`."""
        values = cast_to(self.gated(*self.halves(both)), self.dtype)
        is_one_tile = both.shape[0] * self.inner <= TILE_ELEMENTS
        return Tokens(values, Source.FROM_SUMS if is_one_tile else Source.COMPUTED)

    def mlp(
        self, tokens: Tokens, gate_up: Matrix, down: Matrix, zero: pypto.SymInt,
        dtype: pypto.DataType,
    ) -> pypto.Tensor:  # fmt: skip
        """A whole expert. `Layer.sums` needs a ``zero`` that is known only at run time."""
        both = gate_up.times(tokens, Step(zero, 2 * self.inner, 0), FP32)
        return down.times(self.activations(both), Step(zero, self.hidden, 0), dtype)


def weighted_sum(results: list[pypto.Tensor], shares: pypto.Tensor) -> pypto.Tensor:
    """The first row of each of a token's results, times its entry in a row of ``shares``."""
    rows = [part_of(result, 0, 0, 1) for result in results]
    if rows[0] is results[0]:
        row_tile_for(rows[0].shape, TILE_ELEMENTS)
    else:
        tile_for(rows[0].shape)
    terms = (row * part_of(shares, 1, slot, 1) for slot, row in enumerate(rows))
    return functools.reduce(pypto.add, terms)
