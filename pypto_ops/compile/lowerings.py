"""Inductor lowerings: a pointwise op becomes a loop if it can fuse, and else a kernel call."""

import functools
from collections.abc import Callable
from typing import TypeGuard

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import (
    lowerings,
    mutate_to,
    register_lowering,
    to_dtype,
)
from torch._inductor.utils import is_view
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from pypto_ops.compile import kernel_calls
from pypto_ops.compile.gains import SMALLEST_FILL
from pypto_ops.compile.scheduling import order_writes_strictly
from pypto_ops.core.op import Op

aten = torch.ops.aten

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32)

# Up to this many elements, extra passes over cached data cost less than Inductor's bool loads.
_LARGEST_IN_CACHE = 2**21

# Builds an op's result as a lazy loop body, or returns None if only the kernel would be exact.
LoopBody = Callable[..., ir.TensorBox | None]


def _is_constant_of(number: object, dtype: torch.dtype) -> TypeGuard[float]:
    """Whether `number` is a concrete value that a loop over `dtype` can use without truncation."""
    if dtype.is_floating_point:
        return isinstance(number, (int, float))
    return isinstance(number, int) and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _rounded(number: float, dtype: torch.dtype) -> float:
    """Rounds a constant to `dtype`. Inductor computes bf16 and fp16 in fp32, and would not."""
    with _disable_current_modes():
        return torch.tensor(number, dtype=dtype).item()


def _is_slow_to_load(operand: object) -> bool:
    """Inductor's C++ loads a row of bools with a branch for each one."""
    if not isinstance(operand, ir.TensorBox) or _is_pending(operand):
        return False
    if operand.get_dtype() != torch.bool or operand.get_device_or_error().type != "cpu":
        return False
    return not all(V.graph.sizevars.statically_known_equals(n, 1) for n in operand.get_size()[-1:])


def _quick_mask(mask: ir.TensorBox, data: ir.TensorBox) -> ir.TensorBox:
    """The mask, stored as floats if a large loop over `data` would load its bools many times."""
    least = sympy.Max(4 * mask.get_numel(), SMALLEST_FILL)
    if not (
        _is_slow_to_load(mask) and V.graph.sizevars.statically_known_geq(data.get_numel(), least)
    ):
        return mask
    lanes = to_dtype(mask, torch.float32)
    lanes.realize()
    return lowerings[aten.ne.Scalar](lanes, 0)


def _masked_fill(self: ir.TensorBox, mask: ir.TensorBox, value: object) -> ir.TensorBox | None:
    dtype = self.get_dtype()
    if isinstance(value, ir.TensorBox):
        # A value of another dtype may overflow, which only the kernel can report.
        if (value.get_dtype(), value.get_device()) != (dtype, self.get_device()):
            return None
    elif _is_constant_of(value, dtype):
        value = _rounded(value, dtype)
    else:
        return None
    return lowerings[aten.where.self](_quick_mask(mask, self), value, self)


def _masked_fill_gt(self: ir.TensorBox, threshold: object, value: object) -> ir.TensorBox | None:
    dtype = self.get_dtype()
    if not _is_constant_of(threshold, dtype):
        return None
    limit = _rounded(threshold, dtype)
    return _masked_fill(self, lowerings[aten.gt.Scalar](self, limit), value)


def _axpy(
    y: ir.TensorBox, x: ir.TensorBox, alpha: object = 1, mask: ir.TensorBox | None = None
) -> ir.TensorBox | None:
    dtype = y.get_dtype()
    if not _is_constant_of(alpha, dtype):
        return None
    total = lowerings[aten.add.Tensor](y, x, alpha=alpha)
    return total if mask is None else lowerings[aten.where.self](_quick_mask(mask, y), total, 0)


def _storage_of(tensor: ir.IRNode) -> ir.IRNode:
    """The buffer, or the loop that has not been written out yet, behind any views."""
    while isinstance(tensor, (ir.MutableBox, ir.BaseView)):
        tensor = tensor.data
    return tensor


def _is_pending(tensor: object) -> bool:
    """Whether the tensor is still an unrealised loop, which a kernel call would materialise."""
    return isinstance(tensor, ir.TensorBox) and isinstance(_storage_of(tensor), ir.Pointwise)


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _is_view_op(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and is_view(node.target) and not _writes(node)


def _readers(node: Node) -> list[Node]:
    """The nodes that use the op's result."""
    if not _writes(node):
        return list(node.users)
    base = node.all_input_nodes[0]
    while _is_view_op(base):
        base = base.all_input_nodes[0]
    # A graph input that was written in place is copied to itself at the end, which costs nothing.
    return [user for user in base.users if user > node and user.args != (base, base)]


def _is_pointwise(node: Node) -> bool:
    if _is_view_op(node):
        return all(map(_is_pointwise, node.users))
    if not isinstance(node.target, OpOverload) or _writes(node):
        return False
    ours = torch.ops.pypto.masked_fill, torch.ops.pypto.axpy
    return torch.Tag.pointwise in node.target.tags or node.target.overloadpacket in ours


def _fusing_wins(first: ir.TensorBox, *rest: object) -> bool:
    """Whether a loop saves a pass over memory. Where it saves none, our kernel is faster."""
    operands, count, sizes = [first, *rest], first.get_numel(), V.graph.sizevars
    if (
        any(map(_is_slow_to_load, operands))
        and sizes.statically_known_geq(count, SMALLEST_FILL)
        and sizes.statically_known_leq(count, _LARGEST_IN_CACHE)
    ):
        return False
    readers = _readers(V.graph.current_node)
    return any(map(_is_pending, operands)) or (bool(readers) and all(map(_is_pointwise, readers)))


def _can_lower(first: ir.TensorBox) -> bool:
    return first.get_dtype() in _DTYPES and first.get_device_or_error().type != "npu"


def _lower(op: Op, body: LoopBody, first: ir.TensorBox, *rest: object) -> object:
    if _can_lower(first) and _fusing_wins(first, *rest):
        result = body(first, *rest)
        if result is not None:
            return result
    return kernel_calls.call_kernel(op, first, *rest)


def _write(target: ir.TensorBox, result: ir.TensorBox) -> None:
    # Go through a buffer, since an operand may overlap the target. The scheduler removes the buffer
    # where each element is independent of the others.
    result.realize()
    if isinstance(target.data, ir.StorageBox) and _is_pending(target):
        mutate_to(target, result)
    else:
        ir.MutationLayoutSHOULDREMOVE.realize_into(result, target.data)


def _lower_in_place(op: Op, body: LoopBody, target: ir.TensorBox, *rest: object) -> None:
    order_writes_strictly(V.graph)
    example = V.graph.current_node.all_input_nodes[0].meta["val"]
    dense = torch._debug_has_internal_overlap(example) == 0
    if dense and _can_lower(target) and _fusing_wins(target, *rest):
        result = body(target, *rest)
        if result is not None:
            _write(target, result)
            return
    # A view that cannot be expressed with strides is copied to a buffer and back.
    staged = ir.TensorBox(ir.ExternKernel.realize_input(target))
    kernel_calls.call_kernel(op, staged, *rest)
    if _storage_of(staged) is not _storage_of(target):
        _write(target, staged)


_LOOP_BODIES: dict[str, LoopBody] = {
    "pypto::masked_fill": _masked_fill,
    "pypto::masked_fill_": _masked_fill,
    "pypto::masked_fill_gt_": _masked_fill_gt,
    "pypto::axpy": _axpy,
    "pypto::axpy_": _axpy,
}


def register(op: Op) -> None:
    if op.is_composite:  # Inductor sees only the ops that it calls.
        return
    body = _LOOP_BODIES.get(op.overload._schema.name)
    if body is None:
        kernel_calls.register(op)
    else:
        lower = functools.partial(_lower_in_place if op.in_place else _lower, op, body)
        register_lowering(op.inner, type_promotion_kind=None)(lower)
