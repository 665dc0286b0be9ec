"""Tells users which NPU calls ran a PyPTO kernel, and why the others did not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Unsupported(Exception):
    """Raised by a host wrapper, before it writes, for input that its kernel cannot take.

    The op then runs its reference on the same device, and records the message.
    """


@dataclass(frozen=True)
class Call:
    op: str
    fallback: str | None  # Why ATen ran instead of the kernel, if it did.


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


def note(op: str, fallback: str | None) -> None:
    for calls in list(_open.values()):
        calls.append(Call(op, fallback))
