"""Lists a model's launches, phase by phase, without running any."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pypto_ops.charges import AtenOp
from pypto_ops.core.op import OPS, Function, Op
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import intercept
from pypto_ops.npu.records import Call, record
from pypto_ops.preflight.aten_ops import aten_ops
from pypto_ops.sim._call import is_needed, memory_of

# No workload has a larger index tensor, so a larger integer tensor is a packed weight.
_MOST_INDICES = 1 << 18


@dataclass(eq=False)
class Launch:
    """Stands for all launches of an op's kernel that have the same shapes and indices."""

    op: str
    call: KernelCall

    @property
    def tensors(self) -> str:
        return ", ".join(
            f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
            for name, tensor in zip(self.call.names, self.call.tensors, strict=True)
        )


@dataclass
class Trace:
    """What one phase did."""

    calls: list[Call] = field(default_factory=list)
    launches: Counter[Launch] = field(default_factory=Counter)
    # Only the ops that ran inside `Tracer.counting_aten`.
    aten: Counter[AtenOp] = field(default_factory=Counter)


class Tracer:
    def __init__(self) -> None:
        self.phases: dict[str, Trace] = {}
        self._distinct: dict[Hashable, Launch] = {}
        self._running: list[str] = []  # The ops whose host wrappers have yet to return.
        self._calls: list[Call] = []
        self._launches: list[Launch] = []
        self._aten: Counter[AtenOp] = Counter()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Records every thread's launches instead of running them. Use it inside `hollow()`."""
        wrappers = {op: op.npu for op in OPS.values() if op.npu}
        try:
            for op, wrapper in wrappers.items():
                object.__setattr__(op, "npu", partial(self._run, op, wrapper))
            with intercept(self._take), record() as self._calls:
                yield
        finally:
            for op, wrapper in wrappers.items():
                object.__setattr__(op, "npu", wrapper)

    @contextlib.contextmanager
    def counting_aten(self) -> Iterator[None]:
        """Also records this thread's ATen ops."""
        try:
            with aten_ops() as self._aten:
                yield
        finally:
            self._aten = Counter()

    @property
    def is_in_phase(self) -> bool:
        """Whether one of our ops has been called since a phase last ended."""
        return bool(self._calls)

    def end_phase(self, name: str) -> None:
        """Adds all that has happened since the last call to the phase of this name."""
        trace = self.phases.setdefault(name, Trace())
        trace.calls += self._calls
        trace.launches.update(self._launches)
        trace.aten += self._aten
        self._aten.clear()
        self._calls.clear()
        self._launches.clear()

    def _run(self, op: Op, wrapper: Function, *args: object) -> object:
        named = dict(zip(op.argument_names, args, strict=True))
        match op.overload.namespace, named:
            case "pypto", {"experts": torch.Tensor() as experts, "down": torch.Tensor() as down}:
                with _disable_current_modes():  # These ops are not the model's, so do not count.
                    named["experts"] = _spread(experts, len(down))
        self._running.append(op.called_as)
        try:
            return wrapper(*named.values())
        finally:
            self._running.pop()

    def _take(self, call: KernelCall) -> None:
        op = self._running[-1]
        indices = [zlib.crc32(memory_of(t)) for t in call.tensors if _has_indices(call, t)]
        overlaps = sorted(tuple(region.members) for region in call.regions())
        key = op, call.variant, *(_extent(op, t) for t in call.tensors), *indices, *overlaps
        if key not in self._distinct:
            self._distinct[key] = Launch(op, _copy(call))
        launch = self._distinct[key]
        # Layers may use views of one KV cache. Keep the view nearest the storage's end, since a
        # read past it is the likeliest to go out of bounds.
        if _room(call) < _room(launch.call):
            launch.call = _copy(call)
        self._launches.append(launch)


def _spread(experts: torch.Tensor, count: int) -> torch.Tensor:
    """Seeded random routing. With zero weights, every token would choose the same experts."""
    scores = torch.rand(*experts.shape[:-1], count, generator=torch.Generator().manual_seed(0))
    return torch.empty_like(experts).copy_(scores.topk(experts.shape[-1]).indices)


def _has_indices(call: KernelCall, tensor: torch.Tensor) -> bool:
    return is_needed(call, tensor, values=False) and tensor.numel() <= _MOST_INDICES


def _extent(op: str, tensor: torch.Tensor) -> Hashable:
    """The shape by which launches are grouped. All layers' views of a paged cache are equal."""
    return (tensor.untyped_storage().nbytes(), *tensor.shape[1:]) if "paged" in op else tensor.shape


def _room(call: KernelCall) -> int:
    """The bytes from the tensors' starts to the ends of their storages."""
    return sum(
        t.untyped_storage().nbytes() - int(t.storage_offset()) * t.itemsize for t in call.tensors
    )


def _copy(call: KernelCall) -> KernelCall:
    """The call on new storages of the same sizes, with a snapshot of its index tensors.

    Holding the original tensors would change the model's behaviour: the KV cache grows in place
    only while nothing else refers to its storage.
    """
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in call.tensors}
    storages = {at: torch.UntypedStorage(size, device=call.device) for at, size in sizes.items()}
    tensors = []
    for tensor in call.tensors:
        storage = storages[tensor.untyped_storage().data_ptr()]
        copy = torch.empty(0, dtype=tensor.dtype, device=call.device)
        tensors.append(copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))
        if _has_indices(call, tensor):
            memory_of(copy)[:] = memory_of(tensor)
    return KernelCall(call.kernel, tensors, call.constants)
