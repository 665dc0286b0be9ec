"""Temperature, top-k and top-p. The k best scores of a row decide which of its tokens stay.

Differences are compared with zero: PyPTO writes code that does not compile for a comparison of two
tiles that it has padded differently.
"""

import functools
import math

import pypto
import torch

from pypto_ops.kernels.shared.common import (
    FP32,
    as_rows,
    cast_to,
    jit_options,
    no_combine_axis,
    on_chip,
    pto_dtype,
    scalar_tensor,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported

TILE = 8192
# Sorting a tile takes seven times its size on chip.
SORTED_TILE = 2048
MAX_TOP_K = 512
# The largest task and the workspace both grow with a row, and at this width near a card's limits.
MAX_WIDTH = 40 * TILE
# A running count folds the row into lines of this length.
LINE = 64


def _count(condition: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(pypto.where(condition, 1.0, 0.0), -1, True)


def _least(condition: pypto.Tensor, best: pypto.Tensor) -> pypto.Tensor:
    return pypto.amin(pypto.where(condition, best, math.inf), -1, True)


def _cumsum(values: pypto.Tensor, axis: int) -> pypto.Tensor:
    """PyPTO 0.2.1's ``cumsum`` overwrites its operand, so it gets a copy."""
    return pypto.cumsum(on_chip(values), axis)


def _set_row_tiles(width: int) -> None:
    pypto.set_vec_tile_shapes(1, min(TILE, width))


def _later_count(condition: pypto.Tensor) -> pypto.Tensor:
    """How many true entries of a row come after each entry, down the columns of its lines.

    A ``cumsum`` along the row would take an instruction for each element. Nothing but the reshape
    reads the marks: PyPTO can give their buffer away once the lines have been read.
    """
    marks = pypto.where(condition, 1.0, 0.0)
    lines = pypto.reshape(marks, [marks.shape[1] // LINE, LINE])
    pypto.set_vec_tile_shapes(TILE // LINE, LINE)
    totals = pypto.sum(lines, 0, True)
    from_column = totals - _cumsum(totals, -1) + pypto.sum(totals, -1, True)
    counts = _cumsum(lines, 0) * -1.0 + from_column
    _set_row_tiles(marks.shape[1])
    return pypto.reshape(counts, marks.shape)


def _without_tail(
    scores: pypto.Tensor, best: pypto.Tensor, kth: pypto.Tensor, tail: pypto.Tensor, min_keep: int
) -> pypto.Tensor:
    """Removes the least likely scores while their share is at most ``tail``.

    A comparison with NaN removes nothing, as in torch.
    """
    top = pypto.amax(best, -1, True)
    weights = pypto.exp(best - top)

    def weight_above(level: pypto.Tensor) -> pypto.Tensor:
        return pypto.sum(pypto.where(pypto.gt(best - level, 0.0), weights, 0.0), -1, True)

    # `best` may hold only some of the ties with the k-th score.
    total = weight_above(kth) + _count(pypto.eq(scores - kth, 0.0)) * pypto.exp(kth - top)
    limit = total * tail

    def goes(remaining: pypto.Tensor, rank: pypto.Tensor) -> pypto.Tensor:
        """Whether a token is removed. ``rank`` tokens are above it, and ``remaining`` is its
        weight plus that of all below it."""
        return pypto.le(pypto.where(pypto.lt(rank, float(min_keep)), 1.0, remaining - limit), 0.0)

    ranks = pypto.reshape(pypto.arange(0.0, float(best.shape[1]), 1.0), best.shape)
    gone = goes(weights - _cumsum(weights, -1) + total, ranks)
    edge = pypto.amin(pypto.where(gone, math.inf, best), -1, True)

    is_tied = pypto.eq(scores - edge, 0.0)
    later_ties = _later_count(is_tied)
    remaining = later_ties * (pypto.exp(edge - top) * -1.0) + (total - weight_above(edge))
    gone = goes(remaining, later_ties + _count(pypto.gt(best - edge, 0.0)))
    scores = pypto.where(is_tied, pypto.where(gone, -math.inf, scores), scores)
    return pypto.where(pypto.lt(scores - edge, 0.0), -math.inf, scores)


def _filtered(
    logits: pypto.Tensor,
    temperature: pypto.Tensor,
    tail: pypto.Tensor | None,
    k: int,
    min_keep: int,
) -> pypto.Tensor:
    _set_row_tiles(logits.shape[1])
    scores = cast_to(logits, FP32) / temperature
    pypto.set_vec_tile_shapes(1, min(SORTED_TILE, logits.shape[1]))
    best, _ = pypto.topk(scores, k, -1)
    _set_row_tiles(logits.shape[1])
    kth = _least(pypto.eq(best, best), best)
    scores = pypto.where(pypto.lt(scores - kth, 0.0), -math.inf, scores)
    if tail is not None:
        scores = _without_tail(scores, best, kth, tail, min_keep)
    return cast_to(scores, logits.dtype)


@functools.cache
def _kernel(dtype: pypto.DataType, width: int, k: int, min_keep: int, cuts_tail: bool) -> Kernel:
    @pypto.frontend.jit(**jit_options())
    def filter_logits_kernel(
        logits: pypto.Tensor([pypto.DYNAMIC, width], dtype),
        temperature: pypto.Tensor([1, 1], FP32),
        tail: pypto.Tensor([1, 1], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, width], dtype),
    ):
        no_combine_axis()
        for row in pypto.loop(logits.shape[0]):
            line = pypto.view(logits, [1, width], [row, 0], valid_shape=[1, width])
            result = _filtered(line, temperature, tail if cuts_tail else None, k, min_keep)
            pypto.assemble(result, [row, 0], out)

    return filter_logits_kernel


def filter_logits(
    logits: torch.Tensor, temperature: float, top_k: int, top_p: float, min_keep: int
) -> torch.Tensor:
    width = logits.shape[-1]
    k = min(max(top_k, min_keep), width) if top_k else width
    if k > MAX_TOP_K:
        raise Unsupported(f"the kernel needs a top_k of 1 to {MAX_TOP_K}, got {top_k}")
    if width > MAX_WIDTH:
        raise Unsupported(f"the kernel takes at most {MAX_WIDTH} logits a row, got {width}")
    dtype, rows = pto_dtype(logits.dtype), as_rows(logits)
    if spare := -width % LINE:
        rows = torch.nn.functional.pad(rows, (0, spare), value=-math.inf)
    kernel = _kernel(dtype, width + spare, k, min_keep if top_p < 1 else 1, top_p < 1)
    out = torch.empty_like(rows)
    divisor = scalar_tensor(temperature, rows)
    launch(kernel, rows, divisor, scalar_tensor(1 - top_p, rows) if top_p < 1 else divisor, out)
    return out[:, :width].reshape(logits.shape)
