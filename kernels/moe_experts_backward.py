"""The gradients of `moe_experts` on the NPU.

The first stage runs each expert's pairs through its products again, and then backwards. The second
adds up each token's gradient, and the third the gradients of each expert's matrices.
"""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels import _experts, _gating
from pypto_ops.kernels._common import (
    FP32,
    as_rows,
    cast_to,
    empty_with_slack,
    jit_options,
    keep_cube_tasks_apart,
    largest_divisor,
    no_combine_axis,
    ones_like,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.kernels._experts import (
    MoeLayer,
    add_up_pairs,
    gather_rows,
    tile_for,
    tiled_matmul,
    view_rows,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

# The pairs that a step adds to a matrix's gradient, and about how many elements of it a step takes.
DEPTH = 256
BLOCK_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class _Pairs:
    """What the first stage leaves, a row for each pair."""

    grad_x: pypto.Tensor
    grad_weight: pypto.Tensor
    # The operands of the matrices' gradients.
    x: pypto.Tensor
    grad_gate_up: pypto.Tensor
    grad: pypto.Tensor
    hidden: pypto.Tensor


def _gate_gradients(
    layer: MoeLayer, grad: pypto.Tensor, gate: pypto.Tensor, up: pypto.Tensor
) -> list[pypto.Tensor]:
    if layer.activation == "gelu_tanh":
        results = _gating.gelu_gradients(grad, gate, up, True, ones_like(gate))
    elif layer.limit is None:
        results = _gating.silu_gradients(grad, gate, up)
    else:
        results = _gating.clamped_silu_gradients(grad, gate, up, layer.limit)
    return [cast_to(result, layer.dtype) for result in results]


def _pull_back(
    layer: MoeLayer,
    frozen: bool,
    inputs: list[pypto.Tensor],
    expert: pypto.SymInt,
    start: pypto.SymInt,
    valid: pypto.SymInt,
    pairs: _Pairs,
) -> None:
    all_grads, all_x, tokens, weights, gate_up, down = inputs
    rows, corner = _experts.ROWS, [start, 0]
    grad, x = (gather_rows(source, tokens, start, valid, rows) for source in (all_grads, all_x))
    gate, up = layer.gate_and_up(x, gate_up, expert)
    pulled = tiled_matmul(grad, layer.down(down, expert), FP32)
    tile_for(gate.shape, arrays=2)
    shares = view_rows(weights, start, valid, rows)
    hidden = layer.gated(gate, up)
    pypto.assemble(pypto.sum(pulled * hidden, -1, keepdim=True), corner, pairs.grad_weight)
    halves = _gate_gradients(layer, pulled * shares, gate, up)
    if not frozen:
        pypto.assemble(cast_to(hidden * shares, layer.dtype), corner, pairs.hidden)
        for which, half in enumerate(halves):
            pypto.assemble(half, [start, which * layer.inner], pairs.grad_gate_up)
    parts = [
        tiled_matmul(half, layer.half(gate_up, expert, i), FP32) for i, half in enumerate(halves)
    ]
    tile_for(x.shape)
    pypto.assemble(cast_to(parts[0] + parts[1], layer.dtype), corner, pairs.grad_x)
    if not frozen:
        pypto.assemble(x, corner, pairs.x)
        pypto.assemble(grad, corner, pairs.grad)


@dataclass(frozen=True)
class _OuterSums:
    """Each expert's ``left.T @ right``, over the rows that are its own."""

    left: pypto.Tensor
    right: pypto.Tensor
    out: pypto.Tensor

    @property
    def block(self) -> list[int]:
        height, width = self.left.shape[1], self.right.shape[1]
        return [16 * largest_divisor(height // 16, BLOCK_ELEMENTS // (16 * width)), width]

    def _term(
        self, row: pypto.SymInt, start: pypto.SymInt, last: pypto.SymInt, dtype: pypto.DataType
    ) -> pypto.Tensor:
        rows, valid = self.block[0], (last - start).min(DEPTH)
        left = pypto.view(self.left, [DEPTH, rows], [start, row], valid_shape=[valid, rows])
        return tiled_matmul(left, view_rows(self.right, start, valid, DEPTH), dtype, a_trans=True)

    def _write(self, block: pypto.Tensor, expert: pypto.SymInt, row: pypto.SymInt) -> None:
        corner = [expert * self.left.shape[1] + row, 0]
        pypto.assemble(cast_to(block, self.out.dtype), corner, self.out)

    def write_all(self, starts: pypto.Tensor) -> None:
        dtype = self.out.dtype
        for expert in pypto.loop(starts.shape[0] - 1):
            first, last = starts[expert], starts[expert + 1]
            for row in pypto.loop(0, self.left.shape[1], self.block[0]):
                total = pypto.tensor(self.block, FP32)
                # An expert with no pair takes one step too, which writes its zeros.
                for step in pypto.loop(((last - first + DEPTH - 1) // DEPTH).max(1)):
                    where = row, first + step * DEPTH, last
                    tile_for(self.block)
                    if pypto.cond(first == last):
                        self._write(pypto.full(self.block, 0.0, dtype), expert, row)
                    elif pypto.cond(last - first <= DEPTH):
                        self._write(self._term(*where, dtype), expert, row)
                    elif pypto.cond(pypto.is_loop_begin(step)):
                        total[:] = self._term(*where, FP32)
                    elif pypto.cond(pypto.is_loop_end(step)):
                        self._write(total + self._term(*where, FP32), expert, row)
                    else:
                        total[:] = total + self._term(*where, FP32)


@functools.cache
def _kernel(layer: MoeLayer, frozen: bool) -> Kernel:
    dtype, hidden, inner, dynamic = layer.dtype, layer.hidden, layer.inner, pypto.DYNAMIC
    rows, sum_rows = _experts.ROWS, _experts.SUM_ROWS
    inside = max(rows * (4 * hidden + 7 * inner), sum_rows * layer.top_k * hidden)
    # For each tensor that the kernel writes, a step also reserves as much as the carried sums.
    carried = 0 if frozen else 12 * max(BLOCK_ELEMENTS, 16 * hidden, 16 * inner)
    step_bytes = 4 * (inside + carried)

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def moe_backward_kernel(
        grad: pypto.Tensor([dynamic, hidden], dtype),
        x: pypto.Tensor([dynamic, hidden], dtype),
        tokens: pypto.Tensor([dynamic], pypto.DT_INT32),
        starts: pypto.Tensor([layer.count + 1], pypto.DT_INT32),
        places: pypto.Tensor([dynamic], pypto.DT_INT32),
        weights: pypto.Tensor([dynamic, 1], FP32),
        gate_up: pypto.Tensor([layer.count * 2 * inner, hidden], dtype),
        down: pypto.Tensor([layer.count * hidden, inner], dtype),
        pair_grad_x: pypto.Tensor([dynamic, hidden], dtype),
        pair_grad_weight: pypto.Tensor([dynamic, 1], FP32),
        pair_x: pypto.Tensor([dynamic, hidden], dtype),
        pair_grad_gate_up: pypto.Tensor([dynamic, 2 * inner], dtype),
        pair_grad: pypto.Tensor([dynamic, hidden], dtype),
        pair_hidden: pypto.Tensor([dynamic, inner], dtype),
        grad_x: pypto.Tensor([dynamic, hidden], dtype),
        grad_gate_up: pypto.Tensor([dynamic, hidden], dtype),
        grad_down: pypto.Tensor([dynamic, inner], dtype),
    ):
        no_combine_axis()
        keep_cube_tasks_apart()
        inputs = [grad, x, tokens, weights, gate_up, down]
        pairs = _Pairs(
            pair_grad_x, pair_grad_weight, pair_x, pair_grad_gate_up, pair_grad, pair_hidden
        )
        for expert in pypto.loop(layer.count):
            first, last = starts[expert], starts[expert + 1]
            for step in pypto.loop((last - first + rows - 1) // rows):
                start = first + step * rows
                _pull_back(layer, frozen, inputs, expert, start, (last - start).min(rows), pairs)
        for token in pypto.loop(0, x.shape[0], sum_rows, submit_before_loop=True):
            add_up_pairs(layer, pair_grad_x, places, None, token, grad_x)
        if not frozen:
            _OuterSums(pair_grad_gate_up, pair_x, grad_gate_up).write_all(starts)
            _OuterSums(pair_grad, pair_hidden, grad_down).write_all(starts)

    return moe_backward_kernel


def moe_experts_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    frozen: bool,
    limit: float | None,
    activation: str,
    *more: object,
) -> tuple[torch.Tensor, ...]:
    layer = MoeLayer.of(experts, gate_up, down, limit, activation, *more)
    pto_dtype(weights.dtype)  # Refuses fp64.
    pairs, count = _experts.sort_pairs(experts, weights, layer.count), experts.numel()
    grad_x, grad_weights = x.new_empty(x.shape), x.new_empty(count, 1, dtype=torch.float32)
    # PyPTO takes no empty tensor, so what frozen experts do not need has one row.
    operands = [
        x.new_empty(1, width) if frozen else empty_with_slack(x, (count, width), DEPTH * width)
        for width in (layer.hidden, 2 * layer.inner, layer.hidden, layer.inner)
    ]
    matrices = [t.new_empty((1, 1, t.shape[2]) if frozen else t.shape) for t in (gate_up, down)]
    launch(
        _kernel(layer, frozen),
        *(as_rows(grad), as_rows(x), pairs.tokens, pairs.starts, pairs.places),
        *(pairs.weights[pairs.order, None], as_rows(gate_up), as_rows(down)),
        *(x.new_empty(count, layer.hidden), grad_weights, *operands),
        *map(as_rows, (grad_x, *matrices)),
    )
    if frozen:
        matrices = [gate_up[:0], down[:0]]
    by_token = grad_weights.view(-1)[pairs.places.view(layer.top_k, -1).t()]
    return grad_x, by_token.reshape(weights.shape).to(weights.dtype), *matrices


def moe_experts_bias_backward(*args: object) -> tuple[torch.Tensor, ...]:
    raise Unsupported("the kernel takes no biases")
