"""The Autograd kernel of every op. `torch.library.register_autograd` refuses ops that mutate, and
gives `torch.func.jvp` a silent zero."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops.core.op import Args, Function, Op, is_tensor_list, tensors_in, with_copies


def _has_tangent(args: Args) -> bool:
    return any(forward_ad.unpack_dual(t).tangent is not None for t in tensors_in(args))


def _needs_backward(args: Args) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors_in(args))


def is_differentiated(args: Args) -> bool:
    return _has_tangent(args) or _needs_backward(args)


def check_differentiable(op: Op, args: Args) -> None:
    """Refuses to record an op that was declared with `differentiable=False`."""
    for _, name, tensor in () if op.differentiable else op.named_tensors(args):
        if _has_tangent((tensor,)):
            raise RuntimeError(f"{op.name} is not differentiable, but {name} has a tangent")
        if _needs_backward((tensor,)):
            raise RuntimeError(
                f"{op.name} is not differentiable, but {name} requires grad; "
                "detach it, or call the op under torch.no_grad()"
            )


def kernel_for(op: Op) -> Function:
    function, allocates = _function_for(op), bool(op.inner._schema.returns)

    def kernel(*given: Any) -> Any:
        args = op.with_defaults(given)
        has_tangent = _has_tangent(args)
        if not has_tangent and not _needs_backward(args):
            return _below_autograd(op, args)
        check_differentiable(op, args)
        for i, name, tensor in op.named_tensors(args) if op.mutated else ():
            if i in op.mutated:
                _check_may_mutate(name, tensor)
        updates_state = op.mutated and not op.in_place
        if has_tangent or updates_state or torch._C._are_functorch_transforms_active():
            results = differentiable_reference(op, args)
        else:
            saved = op.save(*args) if op.save else with_copies(args, op.mutated)
            lists = _Lists(args)
            results = function.apply(*lists.spread(args), _Saved(saved, lists))
        return results if allocates else None

    return kernel


class _Lists:
    """Records which values are lists of tensors. `autograd.Function` needs those flattened."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._lengths = [
            len(value) if is_tensor_list(value) or (type(value) is list and not value) else None
            for value in values
        ]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """Each list's elements in its place. None, or no value, stands for a list of None."""
        flat = []
        for value, length in zip(chain(values, repeat(None)), self._lengths, strict=False):
            if length is None:
                flat.append(value)
            elif value is None:
                flat += [None] * length
            elif isinstance(value, Tensor) or len(value) != length:
                raise RuntimeError(
                    f"backward must return a list of {length} for a list of {length}"
                )
            else:
                flat += value
        return flat

    def gather(self, flat: Sequence[Any]) -> Args:
        rest = iter(flat)
        return tuple(next(rest) if n is None else list(islice(rest, n)) for n in self._lengths)


class _Saved:
    """Passes values through `Function.apply`, which would treat bare tensors as inputs."""

    def __init__(self, values: Sequence[Any], argument_lists: _Lists) -> None:
        self.values, self.argument_lists = values, argument_lists


class _WriteWatch:
    """Tells whether a tensor has been changed in place since this was made."""

    def __init__(self, result: Tensor) -> None:
        self._writes = result._version
        # This shares the version counter, but not the memory, which checkpointing must be able to
        # free.
        with torch._C._DisableTorchDispatch():
            self._witness = result.detach()
            self._witness.data = result.new_empty(0)

    def is_changed(self) -> bool:
        return self._witness._version != self._writes


def _unguarded(result: Tensor) -> tuple[Tensor, _WriteWatch | None]:
    """What to save of a result so that autograd lets the caller modify the result in place."""
    if type(result) is Tensor:
        return result.data, _WriteWatch(result)
    return result.clone(), None  # In a traced graph, the compiler drops the copy if it is needless.


def _function_for(op: Op) -> Any:
    gradients = op.backward or partial(backward_of_reference, op)

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.argument_lists, saved = inputs[-1].argument_lists, inputs[-1].values
        args = ctx.argument_lists.gather(inputs[:-1])
        if op.in_place:
            # With grad mode off, the compiler would hide this write from autograd.
            with torch.enable_grad():
                _below_autograd(op, args)
            ctx.mark_dirty(args[0])
            results = args[0]
        else:
            results = _below_autograd(op.training_op or op, args)
        computed, ctx.watch = list(tensors_in(results)), None
        if op.training_op:
            results = computed[0]
            if 0 in op.save_results:
                computed[0], ctx.watch = _unguarded(results)
        saved = (*saved, *(computed[i] for i in op.save_results))
        ctx.saved_lists = _Lists(saved)
        saved = ctx.saved_lists.spread(saved)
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
        if op.materialize_grads and any(grad is None for grad in grads):
            grads = tuple(
                torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
                for grad, (shape, dtype, device) in zip(grads, ctx.outlines, strict=True)
            )
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        saved = [constant if tensor is None else tensor for tensor, constant in pairs]
        # A training op's results are detached, so a higher-order gradient cannot use them.
        if op.training_op and (torch.is_grad_enabled() or (ctx.watch and ctx.watch.is_changed())):
            saved[-len(op.save_results) :] = [None] * len(op.save_results)
        needs = ctx.needs_input_grad[:-1]
        with torch._C._DisableAutocast():
            values = *grads, *ctx.saved_lists.gather(saved)
            results = gradients(ctx.argument_lists.gather(needs), *values)
        flat = ctx.argument_lists.spread((results,) if isinstance(results, Tensor) else results)
        return (*(grad if need else None for grad, need in zip(flat, needs, strict=True)), None)

    name = "".join(word.title() for word in op.name.replace(".", "_").split("_"))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def _below_autograd(op: Op, args: Args) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.inner(*args)


def differentiable_reference(op: Op, args: Args) -> Any:
    with torch._C._DisableAutocast():
        with torch.no_grad():
            op.fake(*args)
        if not op.mutated:
            return op.reference(*args)
        # Transformed and traced tensors have no addresses to compare, so every input is copied.
        return op.reference(*with_copies(args, set(range(len(args))) - set(op.mutated)))


def backward_of_reference(op: Op, needs: Sequence[Any], *values: Any) -> Args:
    grads, args = values[: -len(needs)], values[-len(needs) :]
    lists = _Lists(args)
    needs = lists.spread(needs)
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # A separate view of each argument keeps the gradients apart if one depends on another.
        pairs = zip(lists.spread(args), needs, strict=True)
        flat = [arg.view_as(arg) if need else arg for arg, need in pairs]
        copies = with_copies(lists.gather(flat), op.mutated)
        results = op.reference(*copies)
    outputs = (copies[0],) if op.in_place else tensors_in(results)
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return ()
    found = iter(
        torch.autograd.grad(
            [outputs[i] for i in live],
            [arg for arg, need in zip(flat, needs, strict=True) if need],
            [grads[i] for i in live],
            create_graph=higher_order,
            materialize_grads=True,
        )
    )
    return lists.gather([next(found) if need else None for need in needs])


def _check_may_mutate(name: str, tensor: Tensor) -> None:
    """Autograd's own checks, which a `Function` would run only after it had written."""
    if not torch.is_grad_enabled():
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
