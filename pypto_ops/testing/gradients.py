"""Checks of derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args, Function, Op, map_tensors, tensors_in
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
    return map_tensors(lambda t: t.requires_grad_(t.is_floating_point() or t.is_complex()), args)


def pure(op: Op, function: Function, *args: Any) -> tuple[Tensor, ...]:
    """The `effects` of a call that writes only to copies."""
    copies = (a.clone() if i in op.mutated and a is not None else a for i, a in enumerate(args))
    return effects(op, function, tuple(copies))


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


def check_backward(op: Op, args: Args, device: torch.device | str) -> None:
    """Gradients are as accurate as results must be."""
    with about(op, args):
        like = pure(op, op.reference, *args)
        actual = gradients(op, op, copy_to(args, device))
        named = zip(op.argument_names, with_grad(copy_to(args, "meta")), strict=True)
        names = [name for name, arg in named if isinstance(arg, Tensor) and arg.requires_grad]
        labels = [f"the gradient of {name}" for name in names]
        assert_computes(actual, lambda *at: gradients(op, op.reference, at, like), args, labels)


def check_gradients(op: Op, device: torch.device | str, dtype: torch.dtype) -> None:
    every = samples_for(op, dtype, device)
    # Simulated launches are slow, and what differs between samples shows in one dtype.
    for args in every if torch.device(device).type == "cpu" or dtype == op.dtypes[0] else every[:1]:
        check_backward(op, args, device)


def _finite(op: Op, function: Function, *args: Any) -> tuple[Tensor, ...]:
    """As `pure`, with zeros for the infinities that mask an element, which have no slope."""
    return tuple(t.masked_fill(t.isinf(), 0) for t in pure(op, function, *args))


def check_derivatives(op: Op) -> None:
    """In fp64 on the CPU: first and second order, forward mode, and `torch.func`."""
    function = partial(_finite, op, op)
    for index, sample in enumerate(samples(op, torch.float64)):
        args = with_grad(to_fp64(sample))
        if not all(t.numel() for t in tensors_in(args)):
            continue
        with about(op, args):
            torch.autograd.gradcheck(function, args, fast_mode=True, check_forward_ad=index == 0)
            if index == 0:
                torch.autograd.gradgradcheck(function, args, fast_mode=True)
                _check_transforms(op, to_fp64(sample))


def _check_transforms(op: Op, args: Args) -> None:
    at = [i for i, a in enumerate(args) if isinstance(a, Tensor) and a.is_floating_point()]
    primals = tuple(args[i] for i in at)

    def loss(function: Function, *values: Tensor) -> Tensor:
        given = dict(zip(at, values, strict=True))
        outputs = _finite(op, function, *(given.get(i, arg) for i, arg in enumerate(args)))
        return torch.stack([output.sin().sum() for output in outputs]).sum()

    def derivatives(function: Function) -> Any:
        scalar = partial(loss, function)
        grads = torch.func.grad(scalar, tuple(range(len(at))))(*primals)
        return grads, torch.func.jvp(scalar, primals, primals)

    torch.testing.assert_close(derivatives(op), derivatives(op.reference))
