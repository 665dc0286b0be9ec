"""Batching rules: the mapped axis joins the op's own batch axes, and the kernel runs once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch

from pypto_ops.core.autograd import check_differentiable
from pypto_ops.core.axes import Axes, Signature
from pypto_ops.core.backends import common_device, run_fake
from pypto_ops.core.define import library_for
from pypto_ops.core.op import Args, Op, map_tensors, tensors_in, with_tensors

_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


def register(op: Op, signature: Signature) -> None:
    library = library_for(op.overload.namespace)
    # `torch.library.register_vmap` hides the batched tensors, which `_run_reference` needs.
    library.impl(op.inner, partial(_rule, op, signature), "FuncTorchBatched")
    if op.in_place:
        library.impl(op.overload, op.call_inner, "FuncTorchBatched")


def _rule(op: Op, signature: Signature, *given: Any) -> Any:
    args, level = op.with_defaults(given), _functorch.current_level()
    tensors = tensors_in(args)  # The dictionaries below are keyed by position in this.
    stacks: dict[int, tuple[Tensor, Any]] = {
        n: _functorch._unwrap_batched(tensor, level)
        for n, tensor in enumerate(tensors)
        if _functorch.maybe_get_level(tensor) == level
    }
    if not stacks:  # They are mapped by an outer vmap only.
        with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
            return op.inner(*args)
    axes = []
    for n, (i, name, _) in enumerate(op.named_tensors(args)):
        axes.append(signature.arguments[i])
        if i in op.mutated and n not in stacks:
            raise RuntimeError(
                f"vmap: {op.name} writes to {name}, "
                f"so {name} must be mapped when another argument is"
            )
    # The checks are made on one sample: with the mapped axis, a bad shape might pass them.
    device = common_device(op, args)
    expected = tensors_in(run_fake(op, *map_tensors(_as_meta, args)))
    if not all(each.has_batch for each in (*(axes[n] for n in stacks), *signature.results)):
        return _run_reference(op, args)
    with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
        mapped = {n: stack.movedim(dim, 0) for n, (stack, dim) in stacks.items()}
        size = next(iter(mapped.values())).shape[0]
        operands = {
            n: mapped.get(n, tensor).to(device).expand(size, *tensor.shape)
            for n, tensor in enumerate(tensors)
            if axes[n].has_batch
        }
        pairs = zip(tensors_in(_run_kernel(op, axes, args, operands)), expected, strict=True)
        shaped = [result.reshape(size, *like.shape) for result, like in pairs]
    results = tuple(_functorch._add_batch_dim(result, 0, level) for result in shaped)
    return results[0] if len(results) == 1 else results or None


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _run_kernel(op: Op, axes: list[Axes], args: Args, stacks: dict[int, Tensor]) -> Any:
    """Each of `stacks` has the mapped axis in front of one sample's, and replaces a tensor."""
    depth = max(stack.dim() - len(axes[n].named) for n, stack in stacks.items())
    joined = list(tensors_in(args))
    for n, stack in stacks.items():
        # Broadcasting aligns axes from the right, so all operands get the same rank.
        missing = depth + len(axes[n].named) - stack.dim()
        joined[n] = stack[(slice(None), *[None] * missing)]
    fixed = [n for n in stacks if not axes[n].leading]
    batch = next((joined[n].shape[1] for n in fixed if not axes[n].broadcasts), 1)
    for n in fixed:
        rows = batch if axes[n].broadcasts else -1  # A row may have several states.
        joined[n] = joined[n].expand(-1, rows, *joined[n].shape[2:]).flatten(0, 1)
    results = op.inner(*with_tensors(args, joined))
    for n, (i, _, _) in enumerate(op.named_tensors(args)):
        if i in op.mutated and n in fixed:  # Merging two axes may have made a copy.
            stacks[n].copy_(joined[n].reshape(stacks[n].shape))
    return results


def _unbatched(tensor: Tensor) -> Tensor:
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _run_reference(op: Op, args: Args) -> Any:
    """For mapped weights, or results that are summed over the batch, which no kernel can map."""
    if not op.differentiable:
        check_differentiable(op, map_tensors(_unbatched, args))
    with torch._C._DisableAutocast():
        results = op.reference(*args)
    return None if op.in_place else results
