"""The gradients of `linear_cross_entropy`'s weight and bias on the NPU.

A block of words carries its gradient in fp32 past all the tokens, and rounds it once. If one step
takes them all, the cube writes it.
"""

import functools

import pypto
import torch

from pypto_ops import Unsupported
from pypto_ops.kernels._common import FP32, check_size, jit_options
from pypto_ops.kernels._copies import copy_rows
from pypto_ops.kernels._logits import SHORT_STEP, Kept, Sweep, checked_weight, column, matches, row
from pypto_ops.npu.launch import Kernel, launch

TILE_OPERATIONS = 26


def _grad_logits(
    sweep: Sweep,
    logits: pypto.Tensor,
    numbers: pypto.Tensor,
    table: pypto.Tensor,
    first: pypto.SymInt,
    count: pypto.SymInt,
) -> pypto.Tensor:
    target, top, log_total, grad, sure, even = (
        row(table, index, first, count, sweep.passing) for index in range(6)
    )
    shares = pypto.exp(logits - top - log_total)
    excess = pypto.where(matches(target, numbers, logits), shares - sure, shares)
    return (excess - even if sweep.smooths else excess) * grad


@functools.cache
def _kernel(sweep: Sweep, carries: bool) -> Kernel:
    dtype, hidden, dynamic = sweep.dtype, sweep.hidden, pypto.DYNAMIC
    written = 1 + sweep.adds_up + sweep.has_bias  # The tokens' copy and the gradients.

    @pypto.frontend.jit(**jit_options(sweep.steps_in_flight(carries, written)))
    def linear_cross_entropy_backward_kernel(
        x: pypto.Tensor([dynamic, hidden], dtype),
        x_copy: pypto.Tensor([dynamic, hidden], dtype),
        weight: pypto.Tensor([dynamic, hidden], dtype),
        numbers: pypto.Tensor([dynamic, 1], FP32),
        bias: pypto.Tensor([dynamic, 1], FP32),
        # For each token: its target, its statistics, its gradient, and what smoothing leaves to
        # the target and gives to every word.
        table: pypto.Tensor([6, dynamic], FP32),
        grad_weight: pypto.Tensor([dynamic, hidden], dtype),
        # For each block of tokens and each word.
        grad_bias: pypto.Tensor([dynamic, 1], FP32),
    ):
        sweep.begin(TILE_OPERATIONS)
        copy_rows(x, x_copy, SHORT_STEP)
        for _, start, valid in sweep.blocks(weight.shape[0], sweep.held, wait=True):
            if carries:
                sums = sweep.carry(sweep.width)
            for step, first, count in sweep.blocks(x.shape[0], sweep.passing):
                tokens = sweep.tokens(x_copy, first, count)
                shift = column(bias, start, valid, sweep.held) if sweep.has_bias else None
                words = sweep.words(weight, start, valid)
                logits, derivative = sweep.logits(words, tokens, shift)
                own = column(numbers, start, valid, sweep.held)
                grads = _grad_logits(sweep, logits, own, table, first, count)
                if derivative is not None:
                    grads = grads * derivative
                if sweep.has_bias:
                    corner = [step * weight.shape[0] + start, 0]
                    pypto.assemble(pypto.sum(grads, -1, keepdim=True), corner, grad_bias)
                if carries:
                    sums[:] = sweep.added_up(grads, tokens) + sweep.carried(sums, valid)
                elif sweep.adds_up:
                    pypto.assemble(sweep.added_up(grads, tokens, dtype), [start, 0], grad_weight)
            if carries:
                sweep.write(sums, start, valid, grad_weight)

    return linear_cross_entropy_backward_kernel


def linear_cross_entropy_backward(
    grad: torch.Tensor,
    statistics: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    frozen: bool,
    scale: float,
    grad_details: torch.Tensor | None,
    logit_slope: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if scale != 1 or statistics.shape[-1] != 2:
        raise Unsupported("the kernel takes no scale, and no details")
    weight, kept = checked_weight(x, weight), Kept(target, len(weight), ignore_index)
    words, hidden = weight.shape
    if not kept.count:
        grad_weight = weight.new_zeros(0 if frozen else words, hidden)
        return grad_weight, weight.new_zeros(0 if bias is None else words)
    rows, grads = kept.select(x), kept.select(grad)
    options = bias is not None, smoothing > 0, softcap, not frozen
    sweep = Sweep.of(rows, weight, *options, holds_words=True)
    shares = (torch.full_like(grads, share) for share in (1 - smoothing, smoothing / words))
    table = torch.stack([kept.target.float(), *kept.select(statistics).unbind(1), grads, *shares])
    numbers = torch.arange(words, dtype=torch.float32, device=x.device)[:, None]
    # PyPTO takes no empty tensor, so a gradient that is not wanted has one row.
    grad_weight = weight.new_empty(1 if frozen else words, hidden)
    parts = grads.new_empty(1 if bias is None else -(-kept.count // sweep.passing) * words, 1)
    check_size(parts)
    shift = numbers if bias is None else bias.float().contiguous()[:, None]
    carries = not frozen and kept.count > sweep.passing
    operands = rows, sweep.room_for_tokens(rows), weight, numbers, shift, table
    launch(_kernel(sweep, carries), *operands, grad_weight, parts)
    return (
        weight.new_empty(0, hidden) if frozen else grad_weight,
        weight.new_empty(0) if bias is None else parts.view(-1, words).sum(0).to(bias.dtype),
    )
