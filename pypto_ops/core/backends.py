"""The kernels below autograd that are written in Python, and the steps that they share."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops.core.op import Args, Function, Op, tensors_in


def run_fake(op: Op, *args: Any) -> Any:
    common_device(op, args)
    with torch._C._DisableAutocast():
        results = op.fake(*op.with_defaults(args))
    return None if op.in_place else results


def run_reference(op: Op, *args: Any) -> Any:
    with torch._C._DisableAutocast():
        args, expected = prepare(op, args)
        return conform(op.reference(*args), expected, args)


def run_resolved(op: Op, *args: Any) -> Any:
    """Mutates through a lazy conjugate or negation. ATen's own fallback needs `-> Tensor(a!)`."""
    plain = [a.resolve_conj().resolve_neg() if isinstance(a, Tensor) else a for a in args]
    results = op.inner(*plain)
    for i in op.mutated:
        if i < len(args) and plain[i] is not args[i]:
            args[i].copy_(plain[i])
    return results


def as_meta(arg: Any) -> Any:
    """A meta tensor of the same shape, strides and dtype. Other arguments are left as they are."""
    if not isinstance(arg, Tensor):
        return arg
    return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")


def fake_from_reference(reference: Function, *args: Any) -> Any:
    device = max((t.device for t in tensors_in(args)), key=lambda device: device.type != "cpu")
    metas = (torch.empty_like(a, device="meta") if isinstance(a, Tensor) else a for a in args)
    results = reference(*metas)
    if results is None:
        return None
    empties = tuple(torch.empty(t.shape, dtype=t.dtype, device=device) for t in tensors_in(results))
    return empties[0] if isinstance(results, Tensor) else empties


def common_device(op: Op, args: Sequence[Any]) -> torch.device | None:
    """As in ATen, a 0-dim CPU tensor that is only read may accompany those of any device.

    So may a CPU tensor that the op reads on the host.
    """
    device = None
    for i, arg in enumerate(args):
        if not isinstance(arg, Tensor):
            continue
        if arg.is_cpu and (i in op.read_on_host or (arg.dim() == 0 and i not in op.mutated)):
            continue
        if device is None:
            device, first = arg.device, op.argument_names[i]
        elif arg.device != device:
            raise RuntimeError(
                f"{op.argument_names[i]} is on {arg.device}, but {first} is on {device}: "
                "all tensors must be on the same device"
            )
    return device


def prepare(op: Op, args: Sequence[Any]) -> tuple[Args, Any]:
    """Checks the arguments. Returns them ready for a kernel, and the fake's results on meta."""
    device = common_device(op, args)
    full = op.with_defaults(args)
    expected = _expected(op, torch.get_default_dtype(), *map(_signature, full))
    written = [full[i] for i in op.mutated if full[i] is not None]

    def ready(i: int, arg: Any) -> Any:
        if not isinstance(arg, Tensor) or i in op.mutated or i in op.read_on_host:
            return arg
        if device is not None and arg.device != device:
            # A fill, unlike a copy from the host, does not wait, and a graph can capture it.
            return torch.full((), arg.item(), dtype=arg.dtype, device=device)
        return arg.clone() if any(overlaps(arg, target) for target in written) else arg

    return tuple(ready(i, arg) for i, arg in enumerate(full)), expected


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class _HostScalar(NamedTuple):
    value: Any
    dtype: torch.dtype


def _signature(arg: Any) -> Any:
    """All that a fake can see of an argument, in a form that can be hashed."""
    if not isinstance(arg, Tensor):
        return tuple(map(_signature, arg)) if isinstance(arg, list | tuple) else arg
    if arg.is_cpu and arg.dim() == 0:
        return _HostScalar(arg.item(), arg.dtype)
    return _Layout(arg.shape, arg.stride(), arg.dtype)


def _example(signature: Any) -> Any:
    match signature:
        case _Layout(shape, strides, dtype):
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        case _HostScalar(value, dtype):
            return torch.tensor(value, dtype=dtype, device="cpu")
        case tuple():
            return list(map(_example, signature))
    return signature


@lru_cache(maxsize=4096, typed=True)
def _expected(op: Op, default_dtype: torch.dtype, *signatures: Any) -> Any:
    """On real tensors the fake would allocate every result, and a model repeats its calls.

    ``default_dtype`` is only part of the cache's key: type promotion reads it.
    """
    results = op.fake(*map(_example, signatures))
    if op.in_place or results is None:
        return None
    return as_meta(results) if isinstance(results, Tensor) else tuple(map(as_meta, results))


def allocate(expected: Any, device: torch.device) -> Any:
    """Uninitialised tensors with the layouts of the fake's results."""
    if isinstance(expected, Tensor):
        shape, strides = expected.shape, expected.stride()
        return torch.empty_strided(shape, strides, dtype=expected.dtype, device=device)
    return None if expected is None else tuple(allocate(each, device) for each in expected)


def conform(results: Any, expected: Any, args: Args) -> Any:
    """Gives results the fake's strides and memory of their own, as compiled code assumes."""
    if expected is None:
        return None
    taken = list(tensors_in(args))
    for result, fake in zip(tensors_in(results), tensors_in(expected), strict=True):
        if result.shape != fake.shape or result.dtype != fake.dtype:
            raise RuntimeError(
                f"a kernel returned {result.dtype} {list(result.shape)} where the op's fake "
                f"promises {fake.dtype} {list(fake.shape)}"
            )
        shared = any(torch._C._is_alias_of(result, t) for t in taken)  # type: ignore[attr-defined]
        if shared or result.storage_offset() != 0 or not _same_order(result, fake):
            result = allocate(fake, result.device).copy_(result)
        elif result.stride() != fake.stride():
            result = result.as_strided(fake.shape, fake.stride())
        # Autograd would refuse a later write to a result that it knows as a view.
        taken.append(result.detach() if result._is_view() else result)
    return taken[-1] if isinstance(expected, Tensor) else tuple(taken[len(taken) - len(expected) :])


def _same_order(a: Tensor, b: Tensor) -> bool:
    """The stride of an axis of one element places nothing."""
    if a.stride() == b.stride():
        return True
    return all(
        i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True) if size > 1
    )


def overlaps(a: Tensor, b: Tensor) -> bool:
    """Whether the address ranges of two real tensors meet."""

    def end(t: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def may_overlap_itself(tensor: Tensor) -> bool:
    """Whether two elements of a real tensor might share an address."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False
