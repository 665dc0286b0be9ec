"""Batching rules: the mapped axis joins the op's own batch axes, and the kernel runs once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch

from pypto_ops.core.axes import Signature
from pypto_ops.core.backends import common_device, run_fake
from pypto_ops.core.define import library_for
from pypto_ops.core.op import Args, Op, tensors_in

_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


def register(op: Op, signature: Signature) -> None:
    library = library_for(op.overload.namespace)
    # `torch.library.register_vmap` hides the batched tensors, which `_run_reference` needs.
    library.impl(op.inner, partial(_rule, op, signature), "FuncTorchBatched")
    if op.in_place:
        library.impl(op.overload, op.call_inner, "FuncTorchBatched")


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
    differing = (*(signature.arguments[i] for i in stacks), *signature.results)
    if not all(axes.has_batch for axes in differing):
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
        # Broadcasting aligns axes from the right, so all operands get the same rank.
        missing = depth + len(signature.arguments[i].named) - stack.dim()
        joined[i] = stack[(slice(None), *[None] * missing)]
    fixed = [i for i in stacks if not signature.arguments[i].leading]
    batch = next((joined[i].shape[1] for i in fixed if not signature.arguments[i].broadcasts), 1)
    for i in fixed:
        rows = batch if signature.arguments[i].broadcasts else -1  # A row may have several states.
        joined[i] = joined[i].expand(-1, rows, *joined[i].shape[2:]).flatten(0, 1)
    results = op.inner(*joined)
    for i in op.mutated:
        if i in fixed:  # Merging two axes may have made a copy.
            stacks[i].copy_(joined[i].reshape(stacks[i].shape))
    return results


def _run_reference(op: Op, args: Args) -> Any:
    """Each sample has weights or sums of its own, which no kernel gives. ATen batches the maths."""
    with torch._C._DisableAutocast():
        results = op.reference(*args)
    return None if op.in_place else results
