"""The gradients of the losses that the forward's `slope` does not give, on the NPU.

For the weight, each block of the vocabulary accumulates its gradient over all tokens in fp32, and
rounds it once. If one step takes them all, the cube writes it. The input's gradient through the
entropy and the mean logit is the same loop, with the two operands changing places.
"""

import functools

import pypto
import torch

from pypto_ops.kernels.loss._logits import Block, Counted, Sweep, checked, distances, finite
from pypto_ops.kernels.shared.common import FP32, check_size, jit_options
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.loss._softmax import ENTROPY, LOG_TOTAL, TOP, Head

TILE_OPERATIONS = 26


def _grad_logits(sweep: Sweep, logits: pypto.Tensor, tokens: Block, vocab: Block) -> pypto.Tensor:
    logs = logits - tokens["top"] - tokens["log_total"]
    if sweep.has_bias:  # If all tokens are ignored, the dummy row has statistics of 0.
        logs = pypto.minimum(logs, 1.0)
    shares, parts = pypto.exp(logs), []
    if sweep.holds_vocab:
        is_target = pypto.eq(distances(tokens["target"], vocab["number"], logits), 0.0)
        excess = pypto.where(is_target, shares - (tokens["sure"] if sweep.smooths else 1.0), shares)
        parts.append((excess - tokens["even"] if sweep.smooths else excess) * tokens["grad"])
    if sweep.has_details:
        by_entropy = shares * (finite(logs) + tokens["entropy"]) * tokens["by_entropy"]
        parts.append(by_entropy + tokens["by_mean"])
    return functools.reduce(pypto.add, parts)


def _take(
    sweep: Sweep, held: Block, passing: Block, dtype: pypto.DataType, grad_bias: pypto.Tensor
) -> pypto.Tensor | None:
    """One step's part of the held rows' gradient, if that is wanted."""
    vocab, tokens = (held, passing) if sweep.holds_vocab else (passing, held)
    rows = sweep.rows(passing)
    logits, derivative = sweep.logits(sweep.rows(held), rows, vocab)
    grads = _grad_logits(sweep, logits, tokens, vocab)
    if derivative is not None:
        grads = grads * derivative
    if sweep.has_bias and sweep.holds_vocab:
        corner = [tokens.number * vocab.operand.count + vocab.start, 0]
        pypto.assemble(pypto.sum(grads, -1, keepdim=True), corner, grad_bias)
    return sweep.added_up(grads, rows, dtype) if sweep.adds_up else None


@functools.cache
def _kernel(sweep: Sweep, names: tuple[str, ...], carries: bool) -> Kernel:
    dtype, hidden, dynamic = sweep.dtype, sweep.hidden, pypto.DYNAMIC
    out_dtype = dtype if sweep.holds_vocab else FP32

    @pypto.frontend.jit(**jit_options(sweep.steps_in_flight(carries, 2 + sweep.has_bias)))
    def linear_cross_entropy_backward_kernel(
        x: pypto.Tensor([dynamic, hidden], dtype),
        by_token: pypto.Tensor(sweep.table_shape(names, False), FP32),
        count: pypto.Tensor([1], pypto.DT_INT32),
        weight: pypto.Tensor([dynamic, hidden], dtype),
        by_vocab: pypto.Tensor(sweep.table_shape(sweep.vocab_names, True), FP32),
        out: pypto.Tensor([dynamic, hidden], out_dtype),
        # For each block of tokens and each vocabulary entry.
        grad_bias: pypto.Tensor([dynamic, 1], FP32),
    ):
        sweep.begin(TILE_OPERATIONS)
        held, passing = sweep.held_and_passing(names, x, by_token, count, weight, by_vocab)
        for own in sweep.blocks(held, True):
            if carries:
                sums = sweep.carry(sweep.width)
            for other in sweep.blocks(passing, False):
                more = _take(sweep, own, other, FP32 if carries else out_dtype, grad_bias)
                if carries:
                    sums[:] = more + sweep.carried(sums, own.valid)
                elif sweep.adds_up:
                    pypto.assemble(more, [own.start, 0], out)
            if carries:
                sweep.write(sums, own, out)

    return linear_cross_entropy_backward_kernel


def _run(
    sweep: Sweep,
    head: Head,
    scale: float,
    counted: Counted,
    given: tuple[torch.Tensor | None, ...],
    *outputs: torch.Tensor,
) -> None:
    """``given`` is the losses' gradient, the statistics, and the gradient of their details."""
    grad, statistics, details = (None if each is None else counted.flat(each) for each in given)
    assert statistics is not None
    vocab, smoothing = len(head.weight), head.label_smoothing
    table = {"top": statistics[:, TOP], "log_total": statistics[:, LOG_TOTAL]}
    if grad is not None:
        table |= {"target": counted.target.float(), "grad": grad if scale == 1 else grad * scale}
        if smoothing:  # What it leaves to the target, and gives to every entry.
            shares = {"sure": 1 - smoothing, "even": smoothing / vocab}
            table |= {name: torch.full_like(grad, share) for name, share in shares.items()}
    if details is not None:
        table["entropy"] = statistics[:, ENTROPY]
        table |= {"by_entropy": details[:, 0] * -scale, "by_mean": details[:, 1] * (scale / vocab)}
    passing = len(counted.target) if sweep.holds_vocab else vocab
    kernel = _kernel(sweep, tuple(table), sweep.adds_up and passing > sweep.passing)
    launch(kernel, *sweep.operands(head, scale, counted, table), *outputs)


def _from_kept_logits(
    grad: torch.Tensor, head: Head, frozen: bool, logit_slope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Uses only ATen's matmul. An ignored token's input and gradient may hold anything."""
    x, weight = head.input, head.weight
    ignored = (head.target == head.ignore_index)[..., None]
    by_logits = logit_slope.reshape(-1, len(weight)).T

    def product(rows: torch.Tensor) -> torch.Tensor:
        scaled = torch.mul(rows, grad[..., None], out=x.new_empty(rows.shape))
        return by_logits @ scaled.masked_fill_(ignored, 0).view(-1, rows.shape[-1])

    return (
        weight.new_empty(0, x.shape[-1]) if frozen else product(x),
        weight.new_empty(0) if head.bias is None else product(x.new_ones(ignored.shape))[:, 0],
    )


def linear_cross_entropy_backward(
    grad: torch.Tensor, statistics: torch.Tensor, input: torch.Tensor, weight: torch.Tensor,
    target: torch.Tensor, bias: torch.Tensor | None, ignore_index: int, label_smoothing: float,
    softcap: float | None, frozen: bool, scale: float, grad_details: torch.Tensor | None,
    logit_slope: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    head = checked(head)
    weight, tokens = head.weight, target.numel()
    vocab, hidden = weight.shape
    if not tokens:
        grad_weight = weight.new_zeros(0 if frozen else vocab, hidden)
        return grad_weight, weight.new_zeros(0 if bias is None else vocab)
    if logit_slope is not None:
        return _from_kept_logits(grad, head, frozen, logit_slope)
    has_details = grad_details is not None
    sweep = Sweep.of(head, scale, holds_vocab=True, adds_up=not frozen, has_details=has_details)
    # PyPTO takes no empty tensor, so a gradient that is not wanted has one row.
    grad_weight, parts = weight.new_empty(1 if frozen else vocab, hidden), grad.new_empty(1, 1)
    if bias is not None:  # The kernel skips the blocks that ignored tokens would fill.
        parts = grad.new_zeros(-(-tokens // sweep.passing) * vocab, 1)
    check_size(parts)
    _run(sweep, head, scale, Counted(head), (grad, statistics, grad_details), grad_weight, parts)
    return (
        weight.new_empty(0, hidden) if frozen else grad_weight,
        weight.new_empty(0) if bias is None else parts.view(-1, vocab).sum(0).to(bias.dtype),
    )


def linear_log_probs_backward(
    grad_details: torch.Tensor, statistics: torch.Tensor, input: torch.Tensor, weight: torch.Tensor,
    target: torch.Tensor, bias: torch.Tensor | None, ignore_index: int, label_smoothing: float,
    softcap: float | None, scale: float,
) -> torch.Tensor:  # fmt: skip
    head = Head(input, weight, target, bias, ignore_index, label_smoothing, softcap)
    head = checked(head._replace(label_smoothing=0.0))
    sweep = Sweep.of(head, scale, holds_vocab=False, adds_up=True, has_details=True)
    counted = Counted(head)
    sums, unused = statistics.new_empty(counted.room, sweep.hidden), statistics.new_empty(1, 1)
    _run(sweep, head, scale, counted, (None, statistics, grad_details), sums, unused)
    return counted.result(sums.index_select(0, counted.places))
