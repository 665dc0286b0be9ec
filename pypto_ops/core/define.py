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
    training_op: Op | None = None,
    decomposition: Function | None = None,
    read_on_host: Sequence[str] = (),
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
        training_op: an op with the same arguments that returns this op's one result and then
            more tensors. Autograd runs it in this op's place, so that inference does not compute
            the others. `save_results` then counts among its results. `backward` gets None for each
            under `create_graph=True`, or if the caller has modified the saved result in place.
        decomposition: the op in terms of other ops. It runs above autograd on every device, so
            those ops give the kernels, the derivatives, the fake and the batching rules.
        read_on_host: names of the tensors that may stay on the CPU when the others are on a
            device, because the host wrapper reads their values.
    """
    parsed = _parse(schema)
    if (save or save_results) and not backward:
        raise ValueError(f"{'save' if save else 'save_results'} is of no use without backward")
    if not (backward or materialize_grads):
        raise ValueError("materialize_grads=False is of no use without backward")
    if backward and not differentiable:
        raise ValueError("backward is of no use with differentiable=False")
    if flops and parsed.overload_name:
        raise ValueError("flops belongs on the unnamed overload, and counts for all of them")
    if decomposition and (npu or fake or backward or parsed.is_mutable or not differentiable):
        raise ValueError(
            "decomposition is for an op that writes to no argument, and it replaces npu, fake, "
            "backward and differentiable"
        )
    _check_saved_results(parsed, save_results, training_op)
    signature = None if axes is None else parse_axes(axes, parsed)
    lowered = _read_only_positions("autocast", autocast, parsed)
    on_host = _read_only_positions("read_on_host", read_on_host, parsed)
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
    fake = fake or partial(backends.fake_from_reference, parsed.name, reference, allocates)
    op = Op(
        overload=overload,
        inner=inner,
        reference=reference,
        fake=decomposition or fake,
        npu=decomposition or npu,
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
        training_op=training_op,
        read_on_host=on_host,
        is_composite=decomposition is not None,
    )
    if decomposition:
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            library.impl(inner, lambda *args: decomposition(*op.with_defaults(args)), key)
    else:
        _register_kernels(library, op)
    if lowered:
        native.add_autocast(inner.name(), lowered)
    add_op(op)
    return op


def _register_kernels(library: torch.library.Library, op: Op) -> None:
    """The NPU's kernel, and the rules for vmap, DTensor and the compiler, use `for_each_op`."""
    torch.library.register_fake(op.inner, partial(backends.run_fake, op), lib=library)
    library.impl(op.inner, partial(backends.run_reference, op), "CompositeExplicitAutograd")
    library.impl(op.inner, autograd.kernel_for(op), "Autograd")
    native.add_autograd_gate(op.inner.name())
    if op.mutated:
        native.add_version_bump(op.inner.name())
        functionalize.register(library, op)
        for key in ("Conjugate", "Negative"):
            library.impl(op.inner, partial(backends.run_resolved, op), key)
    text_scalars.define_twin(op)


@cache
def library_for(namespace: str) -> torch.library.Library:
    # A fragment, because other libraries define ops under `pypto` too.
    return torch.library.Library(namespace, "FRAGMENT")


def _define(library: torch.library.Library, schema: str) -> OpOverload:
    name = library.define(schema.partition("::")[2], tags=(torch.Tag.pt2_compliant_tag,))
    overload = torch._C.parse_schema(schema).overload_name
    return getattr(getattr(getattr(torch.ops, library.ns), name), overload or "default")


def _check_saved_results(schema: Any, positions: Sequence[int], training_op: Op | None) -> None:
    count = len(schema.returns)
    if training_op is not None:
        if count != 1 or schema.is_mutable or not positions:
            raise ValueError(
                "training_op is for an op that has save_results, returns one result and writes to "
                "no argument"
            )
        names = tuple(formal.name for formal in schema.arguments)
        if not isinstance(training_op, Op) or training_op.argument_names != names:
            raise ValueError(
                f"training_op must be an op from define_op with the arguments {list(names)}, "
                f"got {training_op!r}"
            )
        if (count := len(training_op.overload._schema.returns)) < 2:
            raise ValueError(f"training_op must return several results, got {training_op!r}")
    if any(i not in range(count) for i in positions):
        raise ValueError(f"save_results must be positions among {count} results, got {positions}")


def _read_only_positions(field: str, names: Sequence[str], schema: Any) -> tuple[int, ...]:
    """The op may get a cast or moved copy of these tensors, so it must not write to them."""
    allowed = {
        formal.name: i
        for i, formal in enumerate(schema.arguments)
        if "Tensor" in str(formal.type) and not formal.alias_info
    }
    if not isinstance(names, list | tuple) or not allowed.keys() >= set(names):
        raise ValueError(
            f"{field} must list tensors that the op only reads, among {list(allowed)}, "
            f"got {names!r}"
        )
    return tuple(allowed[name] for name in names)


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
