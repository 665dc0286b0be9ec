"""Batching rules: the mapped axis joins the op's own batch axes, and the kernel runs once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch

from pypto_ops.batching.axes import Signature, signature_of
from pypto_ops.core.backends import common_device, run_fake
from pypto_ops.core.define import library_for
from pypto_ops.core.op import Args, Op, tensors_in

_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


def register(op: Op) -> None:
    library = library_for(op.overload.namespace)
    # `torch.library.register_vmap` hides the batched tensors, which `_run_reference` needs.
    library.impl(op.inner, partial(_rule, op, signature_of(op)), "FuncTorchBatched")
    if op.in_place:
        library.impl(op.overload, partial(_call_inner, op), "FuncTorchBatched")


def _call_inner(op: Op, *args: Any) -> Any:
    op.inner(*args)
    return args[0]


def _rule(op: Op, signature: Signature, *given: Any) -> Any:
    args, level = op.with_defaults(given), _functorch.current_level()
    stacks: dict[int, tuple[Tensor, Any]] = {
        i: _functorch._unwrap_batched(args[i], level)
        for i in signature.arguments
        if args[i] is not None and _functorch.maybe_get_level(args[i]) == level
    }
    if not stacks:  # They are mapped by an outer vmap only.
        with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
            return op.inner(*args)
    for name in (op.argument_names[i] for i in op.mutated if i not in stacks):
        raise RuntimeError(
            f"vmap: {op.name} writes to {name}, so {name} must be mapped when another argument is"
        )
    # The checks are made on one sample: with the mapped axis, a bad shape might pass them.
    device = common_device(op, args)
    sample = tuple(map(_as_meta, args))
    expected = tensors_in(run_fake(op, *sample))
    if not all(signature.arguments[i].has_batch for i in stacks):
        return _run_reference(op, args)
    with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
        mapped = {i: stack.movedim(dim, 0) for i, (stack, dim) in stacks.items()}
        size = next(iter(mapped.values())).shape[0]
        operands = {
            i: (mapped[i] if i in mapped else args[i]).to(device).expand(size, *sample[i].shape)
            for i, axes in signature.arguments.items()
            if axes.has_batch and args[i] is not None
        }
        pairs = zip(tensors_in(_run_kernel(op, signature, args, operands)), expected, strict=True)
        shaped = [result.reshape(size, *like.shape) for result, like in pairs]
    results = tuple(_functorch._add_batch_dim(result, 0, level) for result in shaped)
    return results[0] if len(results) == 1 else results or None


def _as_meta(arg: Any) -> Any:
    return (
        torch.empty(arg.shape, dtype=arg.dtype, device="meta") if isinstance(arg, Tensor) else arg
    )


def _run_kernel(op: Op, signature: Signature, args: Args, stacks: dict[int, Tensor]) -> Any:
    """Each of `stacks` has the mapped axis in front of one sample's, and replaces an argument."""
    depth = max(stack.dim() - len(signature.arguments[i].named) for i, stack in stacks.items())
    joined = list(args)
    for i, stack in stacks.items():
        axes = signature.arguments[i]
        # Broadcasting aligns axes from the right, so all operands get the same rank.
        joined[i] = stack[(slice(None), *[None] * (depth + len(axes.named) - stack.dim()))]
        if not axes.leading:
            joined[i] = joined[i].expand(*stacks[0].shape[:2], *joined[i].shape[2:]).flatten(0, 1)
    results = op.inner(*joined)
    for i in op.mutated:
        if not signature.arguments[i].leading:  # Merging two axes may have made a copy.
            stacks[i].copy_(joined[i].reshape(stacks[i].shape))
    return results


def _run_reference(op: Op, args: Args) -> Any:
    """Each sample has weights of its own, which no kernel takes. ATen's rules batch the maths."""
    if op.name.startswith("masked_fill") and args[2].dtype == args[0].dtype:
        # ATen would loop over the values, which only those that may overflow need.
        self, mask, value = args
        results = torch.where(mask, value, self)
        if op.in_place:
            self.copy_(results)
    else:
        with torch._C._DisableAutocast():
            results = op.reference(*args)
    return None if op.in_place else results
