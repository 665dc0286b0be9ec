"""Checks of derivatives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import (
    Args,
    Function,
    Op,
    has_real_values,
    map_tensors,
    tensors_in,
    with_copies,
    with_tensors,
)
from pypto_ops.testing.compare import assert_computes, expect, same_bits
from pypto_ops.testing.maker import (
    copy_to,
    reversed_axes,
    samples,
    samples_for,
    to_fp64,
)
from pypto_ops.testing.values import about, effects


def with_grad(args: Args) -> Args:
    return map_tensors(lambda t: t.requires_grad_(has_real_values(t) or t.is_complex()), args)


def pure(op: Op, function: Function, *args: Any) -> tuple[Tensor, ...]:
    """The `effects` of a call that writes only to copies."""
    return effects(op, function, with_copies(args, op.mutated))


def gradients(op: Op, function: Function, args: Args, like: Args = ()) -> tuple[Tensor, ...]:
    """The gradient of each floating argument, for seeded gradients of the results.

    Given `like`, the results of a run in lower precision, the seeded gradients are rounded to their
    dtypes, so that an fp64 run starts from the same values.
    """
    leaves = [t for t in tensors_in(with_grad(args)) if t.requires_grad]
    outputs = pure(op, function, *args)
    make = Maker(torch.float64)
    seeds = [make(*t.shape, dtype=t.dtype) for t in like or outputs]
    live = [(t, seed) for t, seed in zip(outputs, seeds, strict=True) if t.requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, leaves))
    grads = [reversed_axes(seed).to(t, copy=True) for t, seed in live]
    watched = [*grads, *tensors_in(args)]
    before = [t.detach().clone() for t in watched]
    found = torch.autograd.grad([t for t, _ in live], leaves, grads, materialize_grads=True)
    expect(all(map(same_bits, watched, before)), "backward wrote to one of its inputs")
    return found


@contextmanager
def differentiating(op: Op) -> Iterator[None]:
    """Explains the errors of a reference that was not written for autograd, as an optimiser's."""
    try:
        yield
    except RuntimeError as error:
        lost = isinstance(error, GradcheckError) or "modified by an inplace" in str(error)
        if op.backward or not lost:
            raise
        raise AssertionError(
            "autograd cannot follow the reference. It must leave gradients enabled and overwrite "
            "no value that a gradient needs, or the op must be declared with differentiable=False"
        ) from error


def check_backward(op: Op, args: Args, device: torch.device | str) -> None:
    """Gradients are as accurate as results must be."""
    with about(op, args), differentiating(op):
        like = pure(op, op.reference, *args)
        actual = gradients(op, op, copy_to(args, device))
        named = op.named_tensors(with_grad(copy_to(args, "meta")))
        labels = [f"the gradient of {name}" for _, name, tensor in named if tensor.requires_grad]
        assert_computes(actual, lambda *at: gradients(op, op.reference, at, like), args, labels)


def check_gradients(op: Op, device: torch.device | str, dtype: torch.dtype) -> None:
    every = samples_for(op, dtype, device)
    # Simulated launches are slow, and what differs between samples shows in one dtype.
    for args in every if torch.device(device).type == "cpu" or dtype == op.dtypes[0] else every[:1]:
        check_backward(op, args, device)


def _finite(op: Op, function: Function, args: Args, *tensors: Tensor) -> tuple[Tensor, ...]:
    """As `pure` on these tensors, with zeros for infinities, which are masked entries and have no
    derivative."""
    outputs = pure(op, function, *with_tensors(args, tensors))
    return tuple(t.masked_fill(t.isinf(), 0) for t in outputs if t.dtype != torch.bool)


def check_derivatives(op: Op) -> None:
    """In fp64 on the CPU: first and second order, forward mode, and `torch.func`."""
    for index, sample in enumerate(samples(op, torch.float64)):
        args = with_grad(to_fp64(sample))
        function, tensors = partial(_finite, op, op, args), tensors_in(args)
        if not all(t.numel() for t in tensors):
            continue
        with about(op, args), differentiating(op):
            if not any(t.is_floating_point() or t.is_complex() for t in function(*tensors)):
                return  # Indices have no derivatives.
            torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=index == 0)
            if index == 0:
                torch.autograd.gradgradcheck(function, tensors, fast_mode=True)
                _check_transforms(op, to_fp64(sample))


def _check_transforms(op: Op, args: Args) -> None:
    tensors = tensors_in(args)
    at = [i for i, tensor in enumerate(tensors) if has_real_values(tensor)]
    primals = tuple(tensors[i] for i in at)

    def loss(function: Function, *values: Tensor) -> Tensor:
        given = dict(zip(at, values, strict=True))
        outputs = _finite(op, function, args, *(given.get(i, t) for i, t in enumerate(tensors)))
        return torch.stack([output.sin().sum() for output in outputs]).sum()

    def derivatives(function: Function) -> Any:
        scalar = partial(loss, function)
        grads = torch.func.grad(scalar, tuple(range(len(at))))(*primals)
        return grads, torch.func.jvp(scalar, primals, primals)

    torch.testing.assert_close(derivatives(op), derivatives(op.reference))
