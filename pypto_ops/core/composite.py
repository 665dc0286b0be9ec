"""`define_composite`: a public op that is written in terms of a private one and of ATen's."""

from collections.abc import Callable, Iterable, Sequence

from pypto_ops.core.axes import parse_axes
from pypto_ops.core.define import _autocast_positions, _define, _parse, library_for
from pypto_ops.core.maker import Maker
from pypto_ops.core.native import native
from pypto_ops.core.op import FLOATS, Args, Function, Op, add_op


def define_composite(
    schema: str,
    *,
    body: Function,
    reference: Function,
    samples: Callable[[Maker], Iterable[Args]],
    bad_samples: Callable[[Maker], Iterable[tuple[str, Args]]],
    axes: str,
    autocast: Sequence[str],
    flops: Function,
    workload: Callable[[Maker], Args],
) -> Op:
    """For an op whose kernel returns more than its schema does, such as values for the backward.

    `body` runs above autograd, on every device and under every transform, so the ops that it calls
    give the derivatives, the fake and the batching rules. `axes` only tells the tests what to
    split. The other arguments are those of `define_op`.
    """
    parsed = _parse(schema)
    library = library_for(parsed.name.partition("::")[0])
    overload = _define(library, schema)
    op = Op(
        overload=overload,
        inner=overload,
        reference=reference,
        fake=body,
        npu=body,
        save=None,
        backward=None,
        samples=samples,
        bad_samples=bad_samples,
        dtypes=FLOATS,
        exact=False,
        save_results=(),
        axes=parse_axes(axes, parsed),
        autocast=autocast,
        flops=flops,
        workload=workload,
        is_composite=True,
    )
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        library.impl(overload, lambda *args: body(*op.with_defaults(args)), key)
    native.add_autocast(overload.name(), _autocast_positions(autocast, parsed))
    add_op(op)
    return op
