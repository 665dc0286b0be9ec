"""`define_op`: registers a declaration with the dispatcher."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload

from pypto_ops.core import autograd, backends, functionalize, text_scalars
from pypto_ops.core.axes import parse_axes
from pypto_ops.core.maker import Maker
from pypto_ops.core.native import native
from pypto_ops.core.op import FLOATS, Args, Function, Op, add_op
from pypto_ops.npu import dispatch


def define_op(
    schema: str,
    *,
    reference: Function,
    npu: Function | None = None,
    fake: Function | None = None,
    save: Function | None = None,
    backward: Function | None = None,
    samples: Callable[[Maker], Iterable[Args]] | None = None,
    bad_samples: Callable[[Maker], Iterable[tuple[str, Args]]] | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
    exact: bool = False,
    save_results: Sequence[int] = (),
    axes: str | None = None,
    autocast: Sequence[str] = (),
    flops: Function | None = None,
    workload: Callable[[Maker], Args] | None = None,
    differentiable: bool = True,
    materialize_grads: bool = True,
) -> Op:
    """Defines `torch.ops.<namespace>.<name>`, and returns a callable that stands for it.

    Each function gets all of the op's arguments, by position.

    Args:
        schema: such as `mylib::scale_(Tensor(a!) x, float by=2) -> Tensor(a!)`.
        reference: the op in plain PyTorch. It runs wherever there is no kernel, and gives
            forward-mode and `torch.func` derivatives.
        npu: the host wrapper of a PyPTO kernel. It may raise `Unsupported` before it writes.
        fake: checks the arguments and returns uninitialised results, whose strides every device
            then follows. By default the reference runs on meta tensors, and results are contiguous.
        save: runs before the op, and returns the values that `backward` needs. By default, all
            the arguments as they were.
        backward: `backward(needs, *result_grads, *saved)` returns the gradients of the leading
            arguments, where `needs[i]` tells whether argument i wants one. For a list of tensors
            both are lists. By default the reference is run again and differentiated.
        samples: `samples(make)` yields tuples of arguments for `pypto_ops.testing.check_op`.
        bad_samples: yields `(name, arguments)`, each refused with an error that has that name.
        dtypes: the dtypes that `make` is tried with.
        exact: whether results must equal the reference's bit for bit.
        save_results: positions of the results that `backward` gets too, after the saved values.
        axes: the axes along which the work is independent, such as `"... _, _ -> ... _"`. vmap
            and DTensor get their rules from it.
        autocast: names of the arguments that autocast lowers, as it does those of `F.linear`.
        flops: returns the operations in the op's matrix products, for `FlopCounterMode`.
        workload: `workload(make)` returns arguments of a model's size, to check and time.
        differentiable: if False, a call that autograd would have to record is refused.
        materialize_grads: if False, `backward` gets None, and not zeros, for an unused result.
    """
    parsed = _parse(schema)
    if (save or save_results) and not backward:
        raise ValueError(f"{'save' if save else 'save_results'} is of no use without backward")
    if not (backward or materialize_grads):
        raise ValueError("materialize_grads=False is of no use without backward")
    if backward and not differentiable:
        raise ValueError("backward is of no use with differentiable=False")
    if any(i not in range(len(parsed.returns)) for i in save_results):
        raise ValueError(
            f"save_results must be positions among {len(parsed.returns)} results, "
            f"got {save_results}"
        )
    if flops and parsed.overload_name:
        raise ValueError("flops belongs on the unnamed overload, and counts for all of them")
    signature = None if axes is None else parse_axes(axes, parsed)
    lowered = _autocast_positions(autocast, parsed)
    namespace = parsed.name.partition("::")[0]
    library = library_for(namespace)
    overload = inner = _define(library, schema)
    if any(result.alias_info for result in parsed.returns):
        # Functionalisation cannot take a custom op that returns its argument, so the public op
        # is a composite over one that returns nothing.
        arguments = schema[schema.index("(") : schema.rindex("->")]
        name = f"_{parsed.name.partition('::')[2].rstrip('_')}_inplace"
        suffix = f".{parsed.overload_name}" if parsed.overload_name else ""
        inner = _define(library, f"{namespace}::{name}{suffix}{arguments}-> ()")
        native.add_inplace_wrapper(overload.name(), inner.name())

    allocates = bool(inner._schema.returns)
    op = Op(
        overload=overload,
        inner=inner,
        reference=reference,
        fake=fake or partial(backends.fake_from_reference, parsed.name, reference, allocates),
        npu=npu,
        save=save,
        backward=backward,
        samples=samples,
        bad_samples=bad_samples,
        dtypes=dtypes,
        exact=exact,
        save_results=save_results,
        axes=signature,
        autocast=autocast,
        flops=flops,
        workload=workload,
        differentiable=differentiable,
        materialize_grads=materialize_grads,
    )
    torch.library.register_fake(inner, partial(backends.run_fake, op), lib=library)
    library.impl(inner, partial(backends.run_reference, op), "CompositeExplicitAutograd")
    library.impl(inner, partial(dispatch.run_on_npu, op), "PrivateUse1")
    library.impl(inner, autograd.kernel_for(op), "Autograd")
    native.add_autograd_gate(inner.name())
    if op.mutated:
        native.add_version_bump(inner.name())
        functionalize.register(library, op)
        for key in ("Conjugate", "Negative"):
            library.impl(inner, partial(backends.run_resolved, op), key)
    if lowered:
        native.add_autocast(inner.name(), lowered)
    text_scalars.define_twin(op)
    add_op(op)
    return op


@cache
def library_for(namespace: str) -> torch.library.Library:
    # A fragment, because other libraries define ops under `pypto` too.
    return torch.library.Library(namespace, "FRAGMENT")


def _define(library: torch.library.Library, schema: str) -> OpOverload:
    name = library.define(schema.partition("::")[2], tags=(torch.Tag.pt2_compliant_tag,))
    overload = torch._C.parse_schema(schema).overload_name
    return getattr(getattr(getattr(torch.ops, library.ns), name), overload or "default")


def _autocast_positions(names: Sequence[str], schema: Any) -> list[int]:
    """A cast copy would take the write that was meant for the caller's tensor."""
    allowed = {
        formal.name: i
        for i, formal in enumerate(schema.arguments)
        if "Tensor" in str(formal.type) and not formal.alias_info
    }
    if not isinstance(names, list | tuple) or not allowed.keys() >= set(names):
        raise ValueError(
            f"autocast must list tensors that the op only reads, among {list(allowed)}, "
            f"got {names!r}"
        )
    return [allowed[name] for name in names]


def _parse(schema: str) -> Any:
    parsed = torch._C.parse_schema(schema)
    if "::" not in parsed.name:
        raise ValueError(f"schema needs a namespace, as in mylib::{parsed.name}")
    for argument in parsed.arguments:
        if argument.kwarg_only or str(argument.type) == "List[Optional[Tensor]]":
            raise ValueError(f"schema: {argument.name} may be neither keyword-only nor a Tensor?[]")
        if argument.alias_info and not argument.alias_info.is_write:
            raise ValueError(f"schema: an op cannot return a view of {argument.name}")
    if any(str(result.type) != "Tensor" for result in parsed.returns):
        raise ValueError("schema: every result must be a Tensor")
    if any(result.alias_info for result in parsed.returns):
        written = [i for i, argument in enumerate(parsed.arguments) if argument.alias_info]
        if written != [0] or len(parsed.returns) != 1 or "List" in str(parsed.arguments[0].type):
            raise ValueError(
                "schema: an in-place op writes to and returns its first argument alone"
            )
    return parsed
