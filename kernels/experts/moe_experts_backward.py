"""The gradients of `moe_experts` on the NPU.

Stages compute gate and up again, and take the gradient back through `down`, the gate and `gate_up`.
Others add up each token's gradient, and each expert's. Where the columns that one stage writes are
in another order than the next reads, ATen reorders them between two launches.
"""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.experts._expert_launches import Launches, Stage
from pypto_ops.kernels.experts._expert_layer import MoeLayer
from pypto_ops.kernels.experts._expert_pairs import (
    Block,
    Sorted,
    Tensors,
    add_up_pairs,
    sorted_blocks,
    widen,
    write_products,
)
from pypto_ops.kernels.experts._expert_stacks import Matrix
from pypto_ops.kernels.products._products import Step
from pypto_ops.kernels.products._quantized import from_int8, quantize_tokens
from pypto_ops.kernels.products._tiles import CUBE_ROWS, tile_for, tiled_matmul
from pypto_ops.kernels.shared.common import (
    FP32,
    as_rows,
    cast_to,
    largest_divisor,
    no_combine_axis,
    power_of_two_within,
    pto_dtype,
)
from pypto_ops.ops.experts._experts import Mixture

# The pairs that a step adds to a matrix's gradient, about how many elements of it a step takes, and
# the most rows or columns.
DEPTH = 256
BLOCK_ELEMENTS = 1 << 19
BLOCK_SIDE = 3072
# About how many activations a step takes back through the gate.
GATE_ELEMENTS = 1 << 17


def _pull_through_down(layer: MoeLayer, tensors: Tensors) -> None:
    def product(block: Block, matrix: Matrix, step: Step) -> pypto.Tensor:
        return matrix.pulled(block.gathered(tensors, "grad"), step)

    write_products(layer, tensors, layer.down, "pulled", product, back=True)


def _row_sums(tile: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(tile, -1, keepdim=True)


def _weight_gradients(
    layer: MoeLayer, tensors: Tensors, block: Block, pulled: pypto.Tensor, hidden: pypto.Tensor
) -> pypto.Tensor:
    """Each pair's product of its token's gradient and its expert's result."""
    down = block.matrix(layer.down, tensors)
    if layer.down.quantize_input:
        levels, worth = quantize_tokens(cast_to(hidden, layer.dtype), down.part("input_scale"))
        sums = _row_sums(pulled * from_int8(levels)) * worth
    else:
        sums = _row_sums(pulled * hidden)
    if (bias := down.part("bias")) is None:
        return sums
    grad = block.gathered(tensors, "grad")
    return sums + _row_sums(cast_to(grad, FP32) * cast_to(bias, FP32))


def _pull_through_gate(layer: MoeLayer, tensors: Tensors) -> None:
    """The gate's gradients are stored before up's, even if the two are interleaved."""

    def write(block: Block) -> None:
        no_combine_axis()
        gate, up = layer.halves(block.of(tensors["both"]), arrays=2)
        pulled, shares = cast_to(block.of(tensors["pulled"]), FP32), block.of(tensors["shares"])
        hidden, corner = layer.gated(gate, up), [block.start, 0]
        for which, half in enumerate(layer.gate_gradients(pulled * shares, gate, up)):
            place = [block.start, which * layer.inner]
            pypto.assemble(cast_to(half, layer.dtype), place, tensors["grad_both"])
        if "hidden" in tensors:
            pypto.assemble(cast_to(hidden * shares, layer.dtype), corner, tensors["hidden"])
        grads = _weight_gradients(layer, tensors, block, pulled, hidden)
        pypto.assemble(grads, corner, tensors["grad_weights"])

    rows = min(max(power_of_two_within(GATE_ELEMENTS // layer.inner), 8), layer.rows)
    for block in sorted_blocks(layer, tensors, rows):
        write(block)


def _pull_through_gate_up(layer: MoeLayer, tensors: Tensors) -> None:
    def product(block: Block, matrix: Matrix, step: Step) -> pypto.Tensor:
        return matrix.pulled(block.of(tensors["grad_both"]), step)

    write_products(layer, tensors, layer.gate_up, "pairs", product, back=True)


@dataclass(frozen=True)
class _OuterSums:
    """A stage that writes each expert's ``left.T @ right``, over the rows that are its own."""

    left: str
    right: str
    out: str

    def __call__(self, layer: MoeLayer, tensors: Tensors) -> None:
        left, right, out = (tensors[name] for name in (self.left, self.right, self.out))
        starts, height, width = tensors["starts"], left.shape[1], right.shape[1]
        columns = 16 * largest_divisor(width // 16, BLOCK_SIDE // 16)
        rows = 16 * largest_divisor(height // 16, min(BLOCK_ELEMENTS // columns, BLOCK_SIDE) // 16)
        for expert in pypto.loop(layer.shelf):
            for row in pypto.loop(0, height, rows):
                for column in pypto.loop(0, width, columns):
                    part = _Part(left, right, out, [rows, columns], expert, row, column)
                    part.write(starts[expert], starts[expert + 1])


@dataclass(frozen=True)
class _Part:
    """A rectangle of one expert's outer sum."""

    left: pypto.Tensor
    right: pypto.Tensor
    out: pypto.Tensor
    shape: list[int]
    expert: pypto.SymInt
    row: pypto.SymInt
    column: pypto.SymInt

    def _term(self, start: pypto.SymInt, last: pypto.SymInt, dtype: pypto.DataType) -> pypto.Tensor:
        valid = (last - start).min(DEPTH)
        left, right = (
            pypto.view(tensor, [DEPTH, size], [start, first], valid_shape=[valid, size])
            for tensor, size, first in zip(
                (self.left, self.right), self.shape, (self.row, self.column), strict=True
            )
        )
        return tiled_matmul(left, right, dtype, a_trans=True)

    def _store(self, values: pypto.Tensor) -> None:
        corner = [self.expert * self.left.shape[1] + self.row, self.column]
        pypto.assemble(cast_to(values, self.out.dtype), corner, self.out)

    def write(self, first: pypto.SymInt, last: pypto.SymInt) -> None:
        dtype, total = self.out.dtype, pypto.tensor(self.shape, FP32)
        # An expert with no pair takes one step too, which writes its zeros.
        for step in pypto.loop(((last - first + DEPTH - 1) // DEPTH).max(1)):
            where = first + step * DEPTH, last
            tile_for(self.shape)
            if pypto.cond(first == last):
                self._store(pypto.full(self.shape, 0.0, dtype))
            elif pypto.cond(last - first <= DEPTH):
                self._store(self._term(*where, dtype))
            elif pypto.cond(pypto.is_loop_begin(step)):
                total[:] = self._term(*where, FP32)
            elif pypto.cond(pypto.is_loop_end(step)):
                self._store(total + self._term(*where, FP32))
            else:
                total[:] = total + self._term(*where, FP32)


def _interleave(runs: torch.Tensor, count: int, out: torch.Tensor) -> torch.Tensor:
    """Each row has ``count`` runs side by side, whose entries are interleaved in ``out``."""
    out.view(len(runs), -1, count).copy_(runs.view(len(runs), count, -1).mT)
    return out


def _expert_sums(
    call: Launches, layer: MoeLayer, pairs: Sorted, frozen: bool, biases: bool
) -> list[_OuterSums]:
    """Lays out the stages for the gradients of the matrices and of the biases, in that order."""
    sums: list[_OuterSums] = []
    x = call.tensors["x"].tensor
    for name in ["x"] * (not frozen) + ["grad"] * (biases or not frozen):
        rows = call.scratch(f"pair_{name}", layer.hidden, slack_rows=DEPTH)
        torch.index_select(call.tensors[name].tensor, 0, pairs.tokens, out=rows)
    if not frozen:
        call.scratch("hidden", layer.inner, slack_rows=DEPTH)
        sums += (_OuterSums("grad_both", "pair_x", "grad_gate_up"),)
        sums += (_OuterSums("pair_grad", "hidden", "grad_down"),)
    if biases:  # A bias is a column of the matrix whose input is 1.
        call.scratch("ones", CUBE_ROWS, slack_rows=DEPTH).fill_(1)
        call.scratch("wide_shares", CUBE_ROWS, slack_rows=DEPTH).copy_(
            call.tensors["shares"].tensor
        )
        sums += (_OuterSums("grad_both", "ones", "grad_gate_up_bias"),)
        sums += (_OuterSums("pair_grad", "wide_shares", "grad_down_bias"),)
    for each in sums:
        sizes = (call.tensors[name].tensor.shape[1] for name in (each.left, each.right))
        call.stacks[each.out] = x.new_empty(layer.count, *sizes)
    if sums:  # For each tensor that the kernel writes, a step reserves as much as the carried sums.
        call.step_bytes += 4 * (8 + 2 * len(sums)) * BLOCK_ELEMENTS
    return sums


def moe_experts_backward(
    grad: torch.Tensor, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor,
    gate_up: torch.Tensor, down: torch.Tensor, frozen: bool, limit: float | None, activation: str,
    gate_up_scale: torch.Tensor | None, gate_up_zero_point: torch.Tensor | None,
    gate_up_bias: torch.Tensor | None, gate_up_input_scale: torch.Tensor | None,
    down_scale: torch.Tensor | None, down_zero_point: torch.Tensor | None,
    down_bias: torch.Tensor | None, down_input_scale: torch.Tensor | None, quantize_input: bool,
    interleaved: bool, alpha: float, expert_parallel: bool, *, biases: bool = False,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    mixture = Mixture(
        gate_up, down, limit, activation, gate_up_scale, gate_up_zero_point, gate_up_bias,
        gate_up_input_scale, down_scale, down_zero_point, down_bias, down_input_scale,
        quantize_input, interleaved, alpha, expert_parallel,
    )  # fmt: skip
    layer = MoeLayer.of(x, experts.shape[-1], mixture, is_sorted=True)
    pto_dtype(weights.dtype)  # Refuses fp64.
    call, rows = Launches("moe_backward_kernel", layer, mixture, x), as_rows(x)
    pairs, grad_x = call.sort(experts, weights), torch.empty_like(rows)
    call.add(grad=as_rows(grad), x=rows, shares=pairs.weights[pairs.order, None], out=grad_x)
    call.scratch("both", 2 * layer.inner)
    call.scratch("pairs", layer.hidden)
    pulled = call.scratch("pulled", layer.inner)
    grad_both = call.scratch("grad_both", 2 * layer.inner, slack_rows=DEPTH)
    grad_weights = call.scratch("grad_weights", 1, torch.float32)
    if layer.down.product:
        call.add_seats()
    sums = _expert_sums(call, layer, pairs, frozen, biases)

    stages: list[Stage] = [widen, _pull_through_down]
    if layer.down.planes > 1:
        call.run(*stages)
        _interleave(pulled, layer.down.planes, call.scratch("pulled", layer.inner))
        stages = []
    stages.append(_pull_through_gate)
    if layer.interleaved:
        call.run(*stages)
        _interleave(grad_both, 2, call.scratch("grad_both", 2 * layer.inner, slack_rows=DEPTH))
        stages = []
    call.run(*stages, _pull_through_gate_up, *sums, last=add_up_pairs)

    if layer.gate_up.planes > 1:
        grad_x = _interleave(grad_x, layer.gate_up.planes, torch.empty_like(grad_x))
    by_token = grad_weights.view(-1)[pairs.places.view(layer.top_k, -1).t()]
    results = [call.stacks[each.out] for each in sums]
    if frozen:
        results[:0] = (x.new_empty(0, *stack.shape[1:]) for stack in (gate_up, down))
    results[2:] = (wide[..., 0].contiguous() for wide in results[2:])
    return grad_x.view(x.shape), by_token.reshape(weights.shape).to(weights.dtype), *results


moe_experts_bias_backward = functools.partial(moe_experts_backward, biases=True)
