"""Detects an output that a kernel never wrote.

A kernel does not declare which tensors are outputs, and may legitimately skip one or write only
part of it. So outputs are inferred from the caller: a tensor that a host wrapper allocates and then
returns or reads, or one that the caller of `run` names. Memory that an ATen op has written to, even
in part, is not checked.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_ops.core.op import tensors_in
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.records import below_the_count
from pypto_ops.sim import _rules
from pypto_ops.sim._call import Use, memory_of

Range = tuple[int, int]

aten = torch.ops.aten
_ALLOCATIONS = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
}
# ATen ops that read all of their operands, unless they return an alias.
_READERS = {
    *(aten._to_copy, aten.to, aten.clone, aten.contiguous, aten.reshape, aten.cat, aten.stack),
    *(aten.sum, aten.mean, aten.add, aten.sub, aten.mul, aten.div, aten._local_scalar_dense),
}
# The first bytes of newly allocated memory on the simulated device.
_POISON = b"\xff" * 64


def _fault(kernel: str, parameter: str, what: str) -> RuntimeError:
    return RuntimeError(f"kernel '{kernel}': unwritten output '{parameter}': {what}")


def _gaps(tensor: Tensor, start: int, written: Iterable[Range]) -> str | None:
    """Describes the tensor's unwritten elements, if any. The tensor begins at byte `start`."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size, reach = tensor.itemsize, start
    ranges = sorted(written)
    for first, end in ranges:
        reach = max(reach, end) if first <= reach else reach
    if not tensor.numel() or reach >= start + (last + 1) * size:
        return None
    missing = torch.ones((last + 1) * size, dtype=torch.bool, device="cpu")
    for first, end in ranges:
        missing[max(first - start, 0) : max(end - start, 0)] = False
    missing = missing.view(-1, size).any(1).as_strided(tensor.shape, tensor.stride())
    if not (count := int(missing.sum())):
        return None
    at = torch.unravel_index(missing.flatten().byte().argmax(), tensor.shape)
    return (
        f"{count} of the {tensor.numel()} elements of {list(tensor.shape)} were never written, "
        f"the first at {[int(index) for index in at]}"
    )


def places_of(call: KernelCall, outputs: Sequence[str]) -> list[int]:
    if isinstance(outputs, str) or not set(call.names).issuperset(outputs):
        raise ValueError(f"outputs must be a list of names among {call.names}, got {outputs!r}")
    return [call.names.index(name) for name in outputs]


def _forgotten(call: KernelCall, uses: list[Use]) -> list[int]:
    """The positions of likely outputs that the launch neither read nor wrote.

    A likely output follows a write-only tensor, or comes last if nothing was written. Index tensors
    are exempt, because the engine does not see the control flow read them. They can also leave a
    launch with no work, which is not an error.
    """
    untouched = [use == Use(False, []) for use in uses]
    steers = [tensor.dtype in (torch.int32, torch.int64) for tensor in call.tensors]
    if _rules.is_ours(call) or (all(untouched) and any(steers)):
        return []
    if not any(use.written for use in uses):
        return [len(uses) - 1] if untouched[-1] else []
    outputs = (index for index, use in enumerate(uses) if use.written and not use.is_read)
    later = range(next(outputs, len(uses)), len(uses))
    return [index for index in later if untouched[index] and not steers[index]]


def check_run(call: KernelCall, uses: list[Use], outputs: list[int] | None) -> None:
    """`outputs` are the positions of the tensors that must be written in full, if known."""
    kernel = call.kernel.__name__
    for index in _forgotten(call, uses) if outputs is None else ():
        what = "it was neither read nor written. If that is intended, list the outputs in `outputs`"
        raise _fault(kernel, call.names[index], what)
    for index in outputs or ():
        written = uses[index].written
        if written is not None and (gaps := _gaps(call.tensors[index], 0, written)):
            raise _fault(kernel, call.names[index], gaps)


@dataclass
class _Allocation:
    """Memory that a host wrapper has allocated, and to which only its launches have written."""

    # The kernel and the parameter that it was last passed to.
    given_to: tuple[str, str] | None = None
    written: list[Range] = field(default_factory=list)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _storage(tensor: Tensor) -> StorageWeakRef | None:
    is_plain = tensor.device.type == "npu" and tensor.layout == torch.strided
    return StorageWeakRef(tensor.untyped_storage()) if is_plain else None


class _Watch(TorchDispatchMode):
    """Tracks the tensors that one call of a host wrapper allocates."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations: dict[StorageWeakRef | None, _Allocation] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op would import Dynamo.

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs, op = kwargs or {}, func.overloadpacket
        results = func(*args, **kwargs)
        if op in _ALLOCATIONS and (storage := _storage(results)):
            self.allocations[storage] = _Allocation()
        elif op in _READERS and not func._schema.is_mutable:
            returned = set(map(_storage, tensors_in(results)))
            self._check_read(t for t in tensors_in(args) if _storage(t) not in returned)
        elif func._schema.is_mutable:
            self._check_read(args[1:2] if op is aten.copy_ else ())
            for tensor in tensors_in([*args[: 1 if op is aten.copy_ else None], *kwargs.values()]):
                self.allocations.pop(_storage(tensor), None)
        return results

    def _check_read(self, tensors: Iterable[object]) -> None:
        """Raises only if nothing was written, since a wrapper may read and then discard padding."""
        for tensor in tensors_in(list(tensors)):
            found = self.allocations.get(_storage(tensor))
            if found and found.given_to and not found.written and tensor.numel():
                raise _fault(*found.given_to, "the host wrapper reads it, but nothing wrote to it")

    def note(self, call: KernelCall, uses: list[Use]) -> None:
        for name, tensor, use in zip(call.names, call.tensors, uses, strict=True):
            if use.written is None:
                self.allocations.pop(_storage(tensor), None)
            elif found := self.allocations.get(_storage(tensor)):
                if use.written or not found.written:
                    found.given_to = call.kernel.__name__, name
                start = _start(tensor)
                found.written += [(start + first, start + end) for first, end in use.written]

    def check_result(self, tensor: Tensor) -> None:
        found = self.allocations.get(_storage(tensor))
        if found and found.given_to and (gaps := _gaps(tensor, _start(tensor), found.written)):
            raise _fault(*found.given_to, gaps)


class _Watches(threading.local):
    def __init__(self) -> None:
        self.running: list[_Watch] = []


_watches = _Watches()


def call_watched(wrapper: Callable[..., object], args: tuple[object, ...]) -> object:
    """Calls a host wrapper, and raises if its launches have left part of a result unwritten."""
    watch = _Watch()
    _watches.running.append(watch)
    try:
        with below_the_count(watch):
            results = wrapper(*args)
    finally:
        _watches.running.pop()
    with torch._C._DisableTorchDispatch():  # Hide these ops from modes that count a model's ops.
        for result in tensors_in(results):
            watch.check_result(result)
    return results


def note_launch(call: KernelCall, uses: list[Use]) -> None:
    """Records a launch's writes. Outside an op, only uninitialised memory counts as an output."""
    if _watches.running:
        _watches.running[-1].note(call, uses)
        return
    for index in _forgotten(call, uses):
        if _POISON.startswith(memory_of(call.tensors[index])[: len(_POISON)]):
            raise _fault(call.kernel.__name__, call.names[index], "it was neither read nor written")
