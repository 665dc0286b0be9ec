"""Tells users which NPU calls ran a PyPTO kernel, why the others did not, and what they cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
)

from pypto_ops.core.op import tensors_in


class Unsupported(Exception):
    """Raised by a host wrapper, before it writes, for input that its kernel cannot take.

    The op then runs its reference on the same device, and records the message.
    """


@dataclass(frozen=True)
class Call:
    op: str
    fallback: str | None  # Why ATen ran instead of the kernel, if it did.
    # PyPTO kernels, and ATen ops that compute or copy on the device. Another op of ours that this
    # one calls has a record of its own.
    launches: int = field(default=0, compare=False)


# Not thread-local, because backward runs on a thread of its own.
_open: dict[object, list[Call]] = {}


@contextmanager
def record() -> Iterator[list[Call]]:
    """Lists the NPU calls that any thread makes inside the block."""
    key = object()
    _open[key] = []
    try:
        yield _open[key]
    finally:
        del _open[key]


def is_recording() -> bool:
    return bool(_open)


def note(op: str, fallback: str | None) -> None:
    if not _open:
        return
    call = Call(op, fallback)
    for calls in list(_open.values()):
        calls.append(call)
    if isinstance(tally := _get_current_dispatch_mode(), _Tally):
        tally.call = call


@contextmanager
def counting_launches() -> Iterator[None]:
    """Counts this thread's launches in the block, for the call that `note` records there."""
    tally = _Tally()
    _push_mode(tally)  # `with` also sets process-wide flags, which two threads would leave wrong.
    try:
        yield
    finally:
        _pop_mode()
        if tally.call is not None:
            object.__setattr__(tally.call, "launches", tally.launches)


@contextmanager
def one_launch() -> Iterator[None]:
    """Counts the block as one launch, whatever ATen ops the simulator or a check runs in it."""
    tally = _get_current_dispatch_mode()
    if not isinstance(tally, _Tally):
        yield
        return
    with _pop_mode_temporarily():
        yield
    tally.launches += 1


@contextmanager
def below_the_count(mode: TorchDispatchMode) -> Iterator[None]:
    """Runs the block under `mode`, and keeps the launch counter on top of the mode stack."""
    tallies = [_pop_mode()] if isinstance(_get_current_dispatch_mode(), _Tally) else []
    for each in (mode, *tallies):
        _push_mode(each)
    try:
        yield
    finally:
        for _ in (mode, *tallies):
            _pop_mode()
        for tally in tallies:
            _push_mode(tally)


class _Tally(TorchDispatchMode):
    launches = 0
    call: Call | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first record would import the compiler.

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        self.launches += _is_launch(func, tensors_in(args), tensors_in(results))
        return results


def _is_launch(
    func: OpOverload, operands: tuple[torch.Tensor, ...], results: tuple[torch.Tensor, ...]
) -> bool:
    if func.namespace != "aten" or "empty" in func.__name__ or torch.Tag.inplace_view in func.tags:
        return False
    # Whether `contiguous`, `reshape` or `to` copies shows only in its result.
    sources = () if func._schema.is_mutable else operands
    return any(
        result.device.type == "npu"
        and result.numel() > 0
        and not any(torch._C._is_alias_of(result, t) for t in sources)  # type: ignore[attr-defined]
        for result in results
    )
