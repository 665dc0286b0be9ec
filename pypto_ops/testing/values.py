"""Checks of single calls: results, layout, mutation and refusals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.maker import FallsBack, Maker
from pypto_ops.core.op import Args, Function, Op, is_tensor_list, map_tensors, tensors_in
from pypto_ops.npu.records import record
from pypto_ops.testing.compare import assert_computes, expect, same_bits
from pypto_ops.testing.maker import (
    LAYOUTS,
    copy_to,
    samples_for,
    whole_storage,
)

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def describe(args: Args) -> str:
    def one(arg: Any) -> str:
        if is_tensor_list(arg):
            return f"[{describe(arg)}]"
        if not isinstance(arg, Tensor):
            return repr(arg)
        strides = "" if arg.is_contiguous() else f" strides {list(arg.stride())}"
        return f"{str(arg.dtype).removeprefix('torch.')}{list(arg.shape)}{strides}"

    return ", ".join(map(one, args))


@contextmanager
def about(op: Op, args: Args) -> Iterator[None]:
    """Says which call a failure belongs to."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{op.name}({describe(args)}): {error}") from error


def effects(op: Op, function: Function, args: Args) -> tuple[Tensor, ...]:
    """Calls `function` instead of the op. Returns its results, then the tensors it wrote to."""
    results = function(*args)
    return (tensors_in(results) if op.inner._schema.returns else ()) + op.written(args)


def _is_exact(actual: Tensor, eager: Tensor) -> bool:
    """On an NPU 16-bit values pass through casts and arithmetic, which change the bits of a NaN."""
    if actual.is_cpu or actual.dtype not in (torch.bfloat16, torch.float16):
        return same_bits(actual, eager)
    return same_bits(*(t.masked_fill(t.isnan(), torch.nan) for t in (actual.cpu(), eager)))


def assert_matches_reference(op: Op, args: Args, actual: tuple[Tensor, ...]) -> None:
    """`actual` holds the `effects` of a call on a copy of the CPU arguments `args`."""
    if not op.exact:
        assert_computes(actual, lambda *copies: effects(op, op.reference, copies), args)
        return
    eager = effects(op, op.reference, copy_to(args, "cpu"))
    expect(len(actual) == len(eager), f"there are {len(actual)} results, not {len(eager)}")
    expect(all(map(_is_exact, actual, eager)), "the result differs from the reference")


def check_call(op: Op, args: Args, device: torch.device | str) -> None:
    """Runs the op on copies of these CPU arguments, and checks everything that it does."""
    with about(op, args):
        moved = copy_to(args, device)
        versions = [tensor._version for tensor in tensors_in(moved)]

        def call(*arguments: Any) -> Any:
            results = op(*arguments)
            expect(not op.in_place or results is arguments[0], "it must return its first argument")
            views = not (op.in_place or op.is_composite) and any(
                t._is_view() for t in tensors_in(results)
            )
            expect(not views, "a result is a view, which autograd forbids the caller to change")
            return results

        actual = effects(op, call, moved)
        assert_matches_reference(op, args, actual)
        originals = tensors_in(copy_to(args, "cpu"))
        states = zip(op.named_tensors(moved), originals, versions, strict=True)
        for (i, name, after), before, version in states:
            if i in op.mutated:
                expect(after._version > version, f"the version of {name} did not move")
                before.copy_(after)
            untouched = same_bits(whole_storage(after), whole_storage(before))
            expect(untouched, f"it wrote to memory of {name} that it does not own")
        fakes = effects(op, op, copy_to(args, "meta"))
        for real, fake in zip(actual, fakes, strict=True):
            expect(_layout(real) == _layout(fake), f"{_layout(real)} has the fake {_layout(fake)}")


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """The stride of an axis of one element means nothing, nor do those of an empty tensor."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [step if size > 1 and tensor.numel() else None for size, step in axes]
    return tensor.dtype, list(tensor.shape), strides


def check_values(op: Op, device: torch.device | str, dtype: torch.dtype) -> None:
    on_cpu = torch.device(device).type == "cpu"
    for index, args in enumerate(samples_for(op, dtype, device)):
        # A host wrapper treats layouts alike whatever the shape, and simulated launches are slow.
        layouts = LAYOUTS if on_cpu or index == 0 else ()
        for variant in (args, *(map_tensors(layout, args) for layout in layouts)):
            with record() as calls:
                check_call(op, variant, device)
            if op.npu and dtype in KERNEL_DTYPES and not isinstance(args, FallsBack):
                with about(op, variant):
                    reasons = [call.fallback for call in calls if call.fallback]
                    expect(not reasons, f"the PyPTO kernel did not run: {reasons}")


def check_errors(op: Op, device: torch.device | str) -> None:
    """Each bad sample is refused by name before anything is written, and by the fake too."""
    for name, args in op.bad_samples(Maker(op.dtypes[0])) if op.bad_samples else ():
        for where in (device, "meta"):
            moved = copy_to(args, where)
            with about(op, args):
                try:
                    op(*moved)
                except (RuntimeError, ValueError, TypeError, IndexError) as error:
                    named = re.search(rf"\b{name}\b", str(error).partition("\n")[0])
                    expect(named, f"on {where} the error does not name {name}: {error}")
                else:
                    raise AssertionError(f"bad {name} was accepted on {where}")
                if where != "meta":
                    kept = map(same_bits, tensors_in(moved), tensors_in(args))
                    expect(all(kept), "a refused call wrote to an argument")
