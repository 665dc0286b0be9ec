"""`define_op`: registers a declaration with the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload

from pypto_ops.core import autograd, backends
from pypto_ops.core.native import native
from pypto_ops.core.op import FLOATS, OPS, Args, Function, Op
from pypto_ops.npu import dispatch

if TYPE_CHECKING:
    from pypto_ops.testing.maker import Maker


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
            arguments, where `needs[i]` tells whether argument i wants one. By default the
            reference is run again and differentiated.
        samples: `samples(make)` yields tuples of arguments for `pypto_ops.testing.check_op`.
        bad_samples: yields `(name, arguments)`, each refused with an error that has that name.
        dtypes: the dtypes that `make` is tried with.
        exact: whether results must equal the reference's bit for bit.
    """
    parsed = _parse(schema)
    if save and not backward:
        raise ValueError("save is of no use without backward")
    namespace = parsed.name.partition("::")[0]
    library = library_for(namespace)
    overload = inner = _define(library, schema)
    if any(result.alias_info for result in parsed.returns):
        # Functionalisation cannot take a custom op that returns its argument, so the public op
        # is a composite over one that returns nothing.
        signature = schema[schema.index("(") : schema.rindex("->")]
        name = f"_{parsed.name.partition('::')[2].rstrip('_')}_inplace"
        suffix = f".{parsed.overload_name}" if parsed.overload_name else ""
        inner = _define(library, f"{namespace}::{name}{suffix}{signature}-> ()")
        native.add_inplace_wrapper(overload.name(), inner.name())

    fake = fake or partial(backends.fake_from_reference, reference)
    op = Op(
        overload, inner, reference, fake, npu, save, backward, samples, bad_samples, dtypes, exact
    )
    torch.library.register_fake(inner, partial(backends.run_fake, op), lib=library)
    library.impl(inner, partial(backends.run_reference, op), "CompositeExplicitAutograd")
    library.impl(inner, partial(dispatch.run_on_npu, op), "PrivateUse1")
    library.impl(inner, autograd.kernel_for(op), "Autograd")
    native.add_autograd_gate(inner.name())
    if op.mutated:
        native.add_version_bump(inner.name())
        for key in ("Conjugate", "Negative"):
            library.impl(inner, partial(backends.run_resolved, op), key)
    OPS[overload] = op
    return op


@cache
def library_for(namespace: str) -> torch.library.Library:
    # A fragment, because other libraries define ops under `pypto` too.
    return torch.library.Library(namespace, "FRAGMENT")


def _define(library: torch.library.Library, schema: str) -> OpOverload:
    name = library.define(schema.partition("::")[2], tags=(torch.Tag.pt2_compliant_tag,))
    overload = torch._C.parse_schema(schema).overload_name
    return getattr(getattr(getattr(torch.ops, library.ns), name), overload or "default")


def _parse(schema: str) -> Any:
    parsed = torch._C.parse_schema(schema)
    if "::" not in parsed.name:
        raise ValueError(f"schema needs a namespace, as in mylib::{parsed.name}")
    for argument in parsed.arguments:
        if argument.kwarg_only or str(argument.type) in ("List[Tensor]", "List[Optional[Tensor]]"):
            raise ValueError(
                f"schema: {argument.name} may be neither keyword-only nor a tensor list"
            )
        if argument.alias_info and not argument.alias_info.is_write:
            raise ValueError(f"schema: an op cannot return a view of {argument.name}")
    if any(str(result.type) != "Tensor" for result in parsed.returns):
        raise ValueError("schema: every result must be a Tensor")
    if any(result.alias_info for result in parsed.returns):
        written = [i for i, argument in enumerate(parsed.arguments) if argument.alias_info]
        if written != [0] or len(parsed.returns) != 1:
            raise ValueError(
                "schema: an in-place op writes to and returns its first argument alone"
            )
    return parsed
