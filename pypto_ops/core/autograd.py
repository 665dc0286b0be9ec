"""The Autograd kernel of every op. `torch.library.register_autograd` refuses ops that mutate, and
gives `torch.func.jvp` a silent zero."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops.core.op import TRAINED_AS, Args, Function, Op, tensors_in


def _has_tangent(args: Args) -> bool:
    return any(forward_ad.unpack_dual(t).tangent is not None for t in tensors_in(args))


def _needs_backward(args: Args) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def is_differentiated(args: Args) -> bool:
    return _has_tangent(args) or _needs_backward(args)


def kernel_for(op: Op) -> Function:
    function = _function_for(op)

    def kernel(*given: Any) -> Any:
        args = op.with_defaults(given)
        has_tangent = _has_tangent(args)
        if not has_tangent and not _needs_backward(args):
            return _below_autograd(op, args)
        for i in op.mutated:
            _check_may_mutate(op.argument_names[i], args[i])
        updates_state = op.mutated and not op.in_place
        if has_tangent or updates_state or torch._C._are_functorch_transforms_active():
            results = differentiable_reference(op, args)
        else:
            saved = op.save(*args) if op.save else _with_copies(args, op.mutated)
            results = function.apply(*args, _Saved(saved))
        return None if op.in_place else results

    return kernel


class _Saved:
    """Carries values past `Function.apply`, which would take their tensors for inputs."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


class _WriteWatch:
    """Tells whether a tensor has been changed in place since this was made."""

    def __init__(self, result: Tensor) -> None:
        self._writes = result._version
        # The witness shares the counter of writes, but not the memory, which checkpointing frees.
        with torch._C._DisableTorchDispatch():
            self._witness = result.detach()
            self._witness.data = result.new_empty(0)

    def is_changed(self) -> bool:
        return self._witness._version != self._writes


def _function_for(op: Op) -> Any:
    gradients = op.backward or partial(_backward_of_reference, op)

    def forward(ctx: Any, *inputs: Any) -> Any:
        args, saved = inputs[:-1], inputs[-1].values
        kept: Sequence[Tensor] = ()
        ctx.watch = None
        if op.in_place:
            # The compiler takes a write made with grad mode off for one that autograd must not see.
            with torch.enable_grad():
                _below_autograd(op, args)
            ctx.mark_dirty(args[0])
            results = args[0]
        elif op in TRAINED_AS:
            results, *more = _below_autograd(TRAINED_AS[op], args)
            # The caller may write to the result, so autograd must not guard it as a saved tensor.
            if type(results) is Tensor:
                ctx.watch, kept = _WriteWatch(results), (results.data, *more)
            else:
                kept = results.clone(), *more  # If traced, the compiler drops a needless copy.
            ctx.kept = len(kept)
        else:
            results = _below_autograd(op, args)
        saved = (*saved, *(tensors_in(results)[i] for i in op.save_results), *kept)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
        ctx.constants = [None if isinstance(value, Tensor) else value for value in saved]
        # As in ATen, no gradient gives no gradient: an optimiser would decay a weight for zeros.
        ctx.set_materialize_grads(False)
        if not isinstance(results, Tensor):
            ctx.outlines = [(result.shape, result.dtype, result.device) for result in results]
        return results

    def backward(ctx: Any, *grads: Any) -> Args:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        if any(grad is None for grad in grads):
            grads = tuple(
                torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
                for grad, (shape, dtype, device) in zip(grads, ctx.outlines, strict=True)
            )
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        saved = [constant if tensor is None else tensor for tensor, constant in pairs]
        if ctx.watch and ctx.watch.is_changed():
            saved[-ctx.kept :] = [None] * ctx.kept
        needs = ctx.needs_input_grad[:-1]
        with torch._C._DisableAutocast():
            results = gradients(needs, *grads, *saved)
        padded = (*((results,) if isinstance(results, Tensor) else results), *[None] * len(needs))
        return (*(grad if need else None for grad, need in zip(padded, needs, strict=False)), None)

    name = "".join(word.title() for word in op.name.replace(".", "_").split("_"))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def _below_autograd(op: Op, args: Args) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.inner(*args)


def _with_copies(args: Args, positions: Sequence[int]) -> Args:
    return tuple(
        arg.clone() if i in positions and isinstance(arg, Tensor) else arg
        for i, arg in enumerate(args)
    )


def differentiable_reference(op: Op, args: Args) -> Any:
    with torch._C._DisableAutocast():
        with torch.no_grad():
            op.fake(*args)
        if not op.mutated:
            return op.reference(*args)
        # Transformed and traced tensors have no addresses to compare, so every input is copied.
        return op.reference(
            *_with_copies(args, [i for i in range(len(args)) if i not in op.mutated])
        )


def _backward_of_reference(op: Op, needs: Sequence[bool], *values: Any) -> Args:
    grads, args = values[: -len(needs)], values[-len(needs) :]
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of its own keeps each argument's gradient apart when two of them are related.
        args = tuple(a.view_as(a) if need else a for a, need in zip(args, needs, strict=True))
        copies = _with_copies(args, op.mutated)
        results = op.reference(*copies)
    outputs = (copies[0],) if op.in_place else tensors_in(results)
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return ()
    found = iter(
        torch.autograd.grad(
            [outputs[i] for i in live],
            [arg for arg, need in zip(args, needs, strict=True) if need],
            [grads[i] for i in live],
            create_graph=higher_order,
            materialize_grads=True,
        )
    )
    return tuple(next(found) if need else None for need in needs)


def _check_may_mutate(name: str, tensor: Tensor | None) -> None:
    """Autograd's own checks, which a `Function` would meet only after it had written."""
    if tensor is None or not torch.is_grad_enabled():
        return
    if tensor._base is not None:
        creation = torch._C._autograd._get_creation_meta(tensor)
        if creation != torch._C._autograd.CreationMeta.DEFAULT:
            raise RuntimeError(
                f"{name} is a view that autograd cannot follow through an in-place operation "
                f"({creation.name}); clone it first"
            )
        if tensor.requires_grad and tensor._base.is_leaf:
            raise RuntimeError(
                f"{name}: a view of a leaf Variable that requires grad is being used in an "
                "in-place operation"
            )
    if tensor.requires_grad and tensor.is_leaf:
        raise RuntimeError(
            f"{name}: a leaf Variable that requires grad is being used in an in-place operation"
        )
