"""Rotary position embedding: half-split or interleaved, on all channels or a range of them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms._rows import check_rows, empty_rows
from pypto_ops.ops.shared.common import check, check_broadcasts_to, check_float, check_shape
from pypto_ops.ops.shared.long_shapes import GROUPED_ROWS, NARROW_ROWS, WIDE_ROW
from pypto_ops.ops.shared.workloads import HEADS, make_heads, make_tables


def _rotate_pairs(x: Tensor, interleaved: bool) -> Tensor:
    """Rotates each pair of channels (a, b) to (-b, a)."""
    half = x.shape[-1] // 2
    axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = x.unflatten(-1, pairs).unbind(axis)
    # torch 2.10's DTensor misplaces the shards of a stack along a negative axis.
    return torch.stack((-b, a), axis % (a.dim() + 1)).flatten(-2)


def result_dtype(dtype: torch.dtype, cos: Tensor, sin: Tensor) -> torch.dtype:
    return torch.promote_types(dtype, torch.promote_types(cos.dtype, sin.dtype))


def _rotated_part(x: Tensor, cos: Tensor, sin: Tensor, offset: int) -> Tensor:
    wide = torch.promote_types(result_dtype(x.dtype, cos, sin), torch.float32)
    return x.narrow(-1, offset, cos.shape[-1]).to(wide)


def _with_part(x: Tensor, part: Tensor, offset: int, dtype: torch.dtype) -> Tensor:
    pieces = x[..., :offset], part, x[..., offset + part.shape[-1] :]
    return torch.cat([piece.to(dtype) for piece in pieces], -1)


def reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int) -> Tensor:
    part = _rotated_part(x, cos, sin, offset)
    part = part * cos + _rotate_pairs(part, interleaved) * sin
    return _with_part(x, part, offset, result_dtype(x.dtype, cos, sin))


def backward_reference(
    grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int
) -> Tensor:
    part = _rotated_part(grad, cos, sin, offset)
    part = part * cos - _rotate_pairs(part * sin, interleaved)
    return _with_part(grad, part, offset, result_dtype(grad.dtype, cos, sin))


def table_gradients(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int
) -> tuple[Tensor, Tensor]:
    """The gradients of cos and sin. Tables are seldom learned, so no kernel computes these."""
    grad, x = _rotated_part(grad, cos, sin, offset), _rotated_part(x, cos, sin, offset)
    rotated = _rotate_pairs(x, interleaved)
    return (grad * x).sum_to_size(cos.shape), (grad * rotated).sum_to_size(sin.shape)


def check_tables(x: Tensor, name: str, cos: Tensor, sin: Tensor, offset: int) -> None:
    check_rows(cos, "cos")
    check_float(sin, "sin")
    check_shape(sin, "sin", cos.shape)
    width, rotated = x.shape[-1], cos.shape[-1]
    check(rotated % 2 == 0, lambda: f"cos must have an even number of channels, got {rotated}")
    check(
        rotated <= width,
        lambda: f"cos has {rotated} channels, but {name} has only {width}",
    )
    for fits in (offset >= 0, offset <= width - rotated):
        check(fits, lambda: f"offset must be between 0 and {width - rotated}, got {offset}")
    check_broadcasts_to(cos, "cos", (*x.shape[:-1], rotated))


def fake(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int, *, name: str = "x"
) -> Tensor:
    check_rows(x, name)
    check_tables(x, name, cos, sin, offset)
    return empty_rows(x, result_dtype(x.dtype, cos, sin))


def _backward_fake(
    grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int
) -> Tensor:
    return fake(grad, cos, sin, interleaved, offset, name="grad")


def _save(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int) -> Args:
    return x if cos.requires_grad or sin.requires_grad else None, cos, sin, interleaved, offset


def _backward(
    needs: Sequence[bool], grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor,
    interleaved: bool, offset: int,
) -> Args:  # fmt: skip
    rotation = cos, sin, interleaved, offset
    grad_x = _rope_backward(grad, *rotation) if needs[0] else None
    return (grad_x,) if x is None else (grad_x, *table_gradients(grad, x, *rotation))


def _samples(make: Maker) -> Iterator[Args]:
    tokens = make.size(2, 20)
    tables = make(2, 1, tokens, 16), make(2, 1, tokens, 16)
    yield make(2, tokens, 3, 16).transpose(1, 2), *tables
    yield make(2, 3, tokens, 40), make(tokens, 36), make(tokens, 36), True, 4
    yield make(tokens, 2, 11), make(tokens, 1, 6), make(tokens, 1, 6), False, 2
    yield make(4), make(2), make(2), True
    yield make.falls_back(make(3, 4), make(0), make(0))
    yield make(0, 16), make(16), make(16)
    if make.long:
        for rows in GROUPED_ROWS:
            yield make(rows, 5, WIDE_ROW // 5), make(rows, 1, 32), make(rows, 1, 32)
        yield make(NARROW_ROWS, 3, 16), make(NARROW_ROWS, 1, 16), make(NARROW_ROWS, 1, 16)
        yield make(200, 3, 40), make(200, 1, 36), make(200, 1, 36), True, 4


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "x", (make(), make(2), make(2))
    yield "x", (make(3, 8, dtype=torch.int32), make(8), make(8))
    yield "cos", (make(3, 8), make(), make())
    yield "cos", (make(3, 8), make(3), make(3))
    yield "cos", (make(3, 8), make(10), make(10))
    yield "cos", (make(3, 8), make(2, 8), make(2, 8))
    yield "cos", (make(3, 8), make(1, 3, 8), make(1, 3, 8))
    yield "sin", (make(3, 8), make(8), make(4))
    yield "sin", (make(3, 8), make(8), make(8, dtype=torch.int32))
    yield "offset", (make(3, 8), make(4), make(4), False, 5)
    yield "offset", (make(3, 8), make(4), make(4), False, -1)
    yield "offset", (make(3, 8), make(4), make(4), False, 2**63 - 1)


_rope_backward = define_op(
    "pypto::_rope_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved, int offset)"
    " -> Tensor",
    reference=backward_reference,
    npu=host_wrapper("norms.rope", "rope_backward"),
    fake=_backward_fake,
    axes="... _, ~... _, ~... _ -> ... _",
)

define_op(
    "pypto::rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, int offset=0) -> Tensor",
    reference=reference,
    npu=host_wrapper("norms.rope", "rope"),
    fake=fake,
    save=_save,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, ~... _, ~... _ -> ... _",
    workload=lambda make: (make_heads(make, HEADS), *make_tables(make)),
)
