"""The kernels below autograd that are written in Python, and the steps that they share."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from pypto_ops.core.op import Args, Function, Op, is_tensor_list, map_tensors, tensors_in
from pypto_ops.core.overlap import Footprint

# What `item`, `tolist` and a mask as an index raise on the meta device.
_READS_VALUES = re.compile("called on meta tensors|copy out of meta tensor|data-independent")


def run_fake(op: Op, *args: Any) -> Any:
    common_device(op, args)
    with torch._C._DisableAutocast():
        results = op.fake(*op.with_defaults(args))
    return None if op.in_place else results


def run_reference(op: Op, *args: Any) -> Any:
    with torch._C._DisableAutocast():
        args, expected = prepare(op, args)
        return conform(op, op.reference(*args), expected, args)


def run_resolved(op: Op, *args: Any) -> Any:
    """Mutates through a lazy conjugate or negation. ATen's own fallback needs `-> Tensor(a!)`."""
    plain = map_tensors(lambda t: t.resolve_conj().resolve_neg(), args)
    results = op.inner(*plain)
    for target, resolved in zip(op.written(args), op.written(plain), strict=True):
        if resolved is not target:
            target.copy_(resolved)
    return results


def as_meta(arg: Any) -> Any:
    """The argument with meta tensors of the same shapes, strides and dtypes."""
    return map_tensors(
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), arg
    )


def fake_from_reference(name: str, reference: Function, allocates: bool, *args: Any) -> Any:
    """An op that `allocates` no result needs a fake only for its checks."""
    if not allocates and any(isinstance(t, FakeTensor) for t in tensors_in(args)):
        return None  # Values are symbolic here, so the checks wait for the real call.
    device = next((t.device for t in tensors_in(args) if not t.is_cpu), "cpu")
    try:
        results = reference(*map_tensors(lambda t: torch.empty_like(t, device="meta"), args))
    except RuntimeError as error:
        if not _READS_VALUES.search(str(error)):
            raise
        if not allocates:
            return None
        raise RuntimeError(
            f"the reference of {name} reads its tensors' values, so the shapes of its results "
            "cannot be found from it; give define_op a fake"
        ) from error
    if results is None or not allocates:
        return None
    empties = tuple(torch.empty(t.shape, dtype=t.dtype, device=device) for t in tensors_in(results))
    return empties[0] if isinstance(results, Tensor) else empties


def common_device(op: Op, args: Sequence[Any]) -> torch.device | None:
    """As in ATen, a 0-dim CPU tensor that is only read may accompany those of any device.

    So may a CPU tensor that the op reads on the host.
    """
    devices = {t.device for t in tensors_in(args)}
    if len(devices) < 2:
        return next(iter(devices), None)
    device = None
    for i, name, tensor in op.named_tensors(args):
        if tensor.is_cpu and (i in op.read_on_host or (tensor.dim() == 0 and i not in op.mutated)):
            continue
        if device is None:
            device, first = tensor.device, name
        elif tensor.device != device:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but {first} is on {device}: "
                "all tensors must be on the same device"
            )
    return device


def prepare(op: Op, args: Sequence[Any]) -> tuple[Args, Any]:
    """Checks the arguments. Returns them ready for a kernel, and the fake's results on meta."""
    device = common_device(op, args)
    full = op.with_defaults(args)
    expected = _expected(op, torch.get_default_dtype(), *map(_signature, full))
    written = Footprint(op.written(full)) if op.mutated else None
    off_host = device is not None and device.type != "cpu"

    def ready(tensor: Tensor) -> Tensor:
        if off_host and tensor.is_cpu:
            # A fill, unlike a copy from the host, does not wait, and a graph can capture it.
            return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
        return tensor.clone() if written and written.meets(tensor) else tensor

    kept = op.mutated + op.read_on_host
    return tuple(a if i in kept else map_tensors(ready, a) for i, a in enumerate(full)), expected


class _Tensors(NamedTuple):
    """The signature of a tensor or a list. A list may be long, but it has few distinct layouts."""

    kinds: tuple[Any, ...]
    order: tuple[int, ...] | None  # The kind of each one in the list. None for a lone tensor.


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.is_cpu and tensor.dim() == 0:
        return tensor.dtype, tensor.item()
    return tensor.dtype, tensor.shape, tensor.stride()


def _signature(arg: Any) -> Any:
    """All that a fake can see of an argument, in a form that can be hashed."""
    if isinstance(arg, Tensor):
        return _Tensors((_kind(arg),), None)
    if not isinstance(arg, list | tuple):
        return arg
    if not is_tensor_list(arg):
        return tuple(map(_signature, arg))
    kinds: dict[Any, int] = {}
    order = tuple([kinds.setdefault(_kind(tensor), len(kinds)) for tensor in arg])
    return _Tensors(tuple(kinds), order)


def _example_of_kind(dtype: torch.dtype, *rest: Any) -> Tensor:
    if len(rest) == 1:
        return torch.tensor(*rest, dtype=dtype, device="cpu")
    return torch.empty_strided(*rest, dtype=dtype, device="meta")


def _example(signature: Any) -> Any:
    """Tensors of a list that have one layout become one object, so that a fake can skip repeats."""
    if isinstance(signature, _Tensors):
        made = [_example_of_kind(*kind) for kind in signature.kinds]
        return made[0] if signature.order is None else [made[i] for i in signature.order]
    return list(map(_example, signature)) if isinstance(signature, tuple) else signature


@lru_cache(maxsize=4096, typed=True)
def _expected(op: Op, default_dtype: torch.dtype, *signatures: Any) -> Any:
    """On real tensors the fake would allocate every result, and a model repeats its calls.

    ``default_dtype`` is only part of the cache's key: type promotion reads it.
    """
    results = op.fake(*map(_example, signatures))
    if op.in_place or results is None:
        return None
    return as_meta(results if isinstance(results, Tensor) else tuple(results))


def allocate(expected: Any, device: torch.device) -> Any:
    """Uninitialised tensors with the layouts of the fake's results."""
    if isinstance(expected, Tensor):
        shape, strides = expected.shape, expected.stride()
        return torch.empty_strided(shape, strides, dtype=expected.dtype, device=device)
    return None if expected is None else tuple(allocate(each, device) for each in expected)


def conform(op: Op, results: Any, expected: Any, args: Args) -> Any:
    """Gives results the fake's strides and memory of their own, as compiled code assumes."""
    if expected is None:
        return None
    taken = list(tensors_in(args))
    actual, promised = tensors_in(results), tensors_in(expected)
    if len(actual) != len(promised):
        raise RuntimeError(f"a kernel of {op!r} returned {len(actual)} tensors")
    for result, fake in zip(actual, promised, strict=True):
        if result.shape != fake.shape or result.dtype != fake.dtype:
            raise RuntimeError(
                f"{op.name}: a kernel returned {result.dtype} {list(result.shape)} where the op's "
                f"fake promises {fake.dtype} {list(fake.shape)}"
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
    """Compares strides, but ignores those of axes of size 1."""
    if a.stride() == b.stride():
        return True
    return all(
        i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True) if size > 1
    )
