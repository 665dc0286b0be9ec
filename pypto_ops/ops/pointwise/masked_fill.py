"""ATen's `masked_fill`, and a form that compares and fills in one pass."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import FLOATS, Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import (
    broadcast_with,
    check,
    check_broadcasts_to,
    check_dtype,
    check_fits,
)
from pypto_ops.ops.shared.long_shapes import FLAT_ELEMENTS, GROUPED_TILES, SINGLE_TILES
from pypto_ops.ops.shared.workloads import ROWS

_ORDERED = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _is_transformed(value: Any, dtype: torch.dtype) -> bool:
    """Whether `value` is a tensor of this dtype under `torch.func`, so that `where` should fill.

    Under vmap, ATen's fill would loop over the batch of values. Only a value of another dtype needs
    ATen's fill, for its check against overflow.
    """
    is_tensor = isinstance(value, Tensor) and value.dtype == dtype
    return is_tensor and torch._C._functorch.is_functorch_wrapped_tensor(value)


def _reference(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    if _is_transformed(value, self.dtype):
        return torch.where(mask, value, self)
    return self.masked_fill(mask, value)


def _reference_in_place(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    if _is_transformed(value, self.dtype):
        return self.copy_(torch.where(mask, value, self))
    return self.masked_fill_(mask, value)


def _reference_gt(self: Tensor, threshold: Any, value: Any) -> Tensor:
    return self.masked_fill_(self > threshold, value)


def _check(self: Tensor, mask: Tensor, value: Any) -> None:
    check_dtype(mask, "mask", torch.bool)
    if isinstance(value, Tensor):
        shape = list(value.shape)
        check(not shape, lambda: f"value must be a 0-dimensional tensor, got shape {shape}")
        # Reading a device's tensor waits for the device, so only one that may not fit is read.
        if torch.promote_types(value.dtype, self.dtype) != self.dtype and _has_data(value):
            value = value.item()
    check_fits(value, "value", self.dtype)


def _has_data(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _fake(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    _check(self, mask, value)
    return self.new_empty(broadcast_with(mask, "mask", self.shape))


def _fake_in_place(self: Tensor, mask: Tensor, value: Any) -> None:
    _check(self, mask, value)
    check_broadcasts_to(mask, "mask", self.shape)


def _fake_gt(self: Tensor, threshold: Any, value: Any) -> None:
    check(
        self.dtype in _ORDERED,
        lambda: f"self must have a dtype that torch can order, got {self.dtype}",
    )
    check(not isinstance(threshold, complex), lambda: "threshold must be real")
    check_fits(value, "value", self.dtype)


def _save(self: Tensor, mask: Tensor, value: Any) -> Args:
    return mask, isinstance(value, Tensor) and value.is_complex()


def _backward(needs: Sequence[bool], grad: Tensor, mask: Tensor, complex_value: bool) -> Args:
    grad_self = masked_fill(grad, mask, 0) if needs[0] else None
    if not needs[2]:
        return (grad_self,)
    grad_value = torch.where(mask, grad, 0).sum()
    return grad_self, None, grad_value + 0j if complex_value else grad_value.real


def _samples(make: Maker, *, in_place: bool, tensor_value: bool) -> Iterator[Args]:
    rows, columns = make.size(2, 9), make.size(1, 150)
    shapes: list[tuple[Sequence[int], Sequence[int]]] = [
        ((rows, columns), (rows, columns)),
        ((2, rows, columns), (columns,)),
        ((2, 3, rows, columns), (2, 1, rows, 1)),
        ((64, 3), (3,)),
        ((), ()),
        ((0, 3), (3,)),
    ]
    if not in_place:
        shapes.append(((rows, 1), (2, 1, columns)))
    if make.long:
        shapes += [(GROUPED_TILES, (GROUPED_TILES[0], 1, GROUPED_TILES[2]))]
        shapes += [(SINGLE_TILES, (SINGLE_TILES[1], 1))]
    for shape, mask_shape in shapes:
        yield make(*shape), make.mask(*mask_shape), make() if tensor_value else 7


def _bad_samples(make: Maker, *, in_place: bool, tensor_value: bool) -> Iterator[tuple[str, Args]]:
    value = make() if tensor_value else 1
    yield "mask", (make(2, 3), make(2, 3), value)
    yield "mask", (make(2, 3), make.mask(2, 3).to(torch.uint8), value)
    yield "mask", (make(2, 3), make.mask(2), value)
    if in_place:
        yield "mask", (make(2, 2), make.mask(1, 2, 2), value)
    if tensor_value:
        yield "value", (make(2, 3), make.mask(3), make(1))
    else:
        yield "value", (make(2, 3, dtype=torch.float16), make.mask(3), -1e9)
        yield "value", (make(2, 3, dtype=torch.int8), make.mask(3), 128)
        yield "value", (make(2, 3, dtype=torch.int32), make.mask(3), float("nan"))
        yield "value", (make(2, 3), make.mask(3), 1j)


def _define(schema: str) -> Any:
    in_place, tensor_value = "(a!)" in schema, "Tensor value" in schema
    name = "masked_fill_" if in_place else "masked_fill"
    value = ", ()" if tensor_value else ""
    wrapper = host_wrapper("pointwise.masked_fill", name)

    def check_value_first(self: Tensor, mask: Tensor, value: Tensor) -> Any:
        _check(self, mask, value)  # The fake ran on meta tensors, so it could not read the value.
        return wrapper(self, mask, value)

    return define_op(
        f"pypto::{schema}",
        reference=_reference_in_place if in_place else _reference,
        npu=check_value_first if tensor_value else wrapper,
        fake=_fake_in_place if in_place else _fake,
        save=_save,
        backward=_backward,
        samples=partial(_samples, in_place=in_place, tensor_value=tensor_value),
        bad_samples=partial(_bad_samples, in_place=in_place, tensor_value=tensor_value),
        dtypes=(*_ORDERED, torch.complex64, torch.complex128),
        exact=True,
        axes=f"..., ~...{value} ->" if in_place else f"~..., ~...{value} -> ...",
        workload=lambda make: (make(*ROWS), make.mask(*ROWS), make() if tensor_value else -1),
    )


masked_fill = _define("masked_fill(Tensor self, Tensor mask, Scalar value) -> Tensor")
_define("masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor")
_define("masked_fill_(Tensor(a!) self, Tensor mask, Scalar value) -> Tensor(a!)")
_define("masked_fill_.Tensor(Tensor(a!) self, Tensor mask, Tensor value) -> Tensor(a!)")


def _gt_samples(make: Maker) -> Iterator[Args]:
    yield make(make.size(2, 9), make.size(1, 150)), 0, 7
    yield make(2, 3, make.size(1, 40)), 0.3, 0
    yield make(), -200.5, 1
    yield make(0, 3), 0, 1
    if make.long:
        yield make(FLAT_ELEMENTS), 0, 7


def _gt_bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "self", (make(3, dtype=torch.complex64), 0, 1)
    yield "threshold", (make(3), 1j, 1)
    yield "value", (make(3, dtype=torch.float16), 0, -1e9)


define_op(
    "pypto::masked_fill_gt_(Tensor(a!) self, Scalar threshold, Scalar value) -> Tensor(a!)",
    reference=_reference_gt,
    npu=host_wrapper("pointwise.masked_fill", "masked_fill_gt_"),
    fake=_fake_gt,
    save=lambda self, threshold, value: (self > threshold,),
    backward=lambda needs, grad, filled: masked_fill(grad, filled, 0),
    samples=_gt_samples,
    bad_samples=_gt_bad_samples,
    dtypes=_ORDERED,
    exact=True,
    axes="... ->",
    workload=lambda make: (make(*ROWS), 0, 1),
)
