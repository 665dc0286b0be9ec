"""Lowers an op to a call of its kernel from Inductor's generated code."""

import json
import math
from functools import partial

from torch._inductor.lowering import (
    fallback_handler,
    make_fallback,
    register_lowering,
    tag_to_layout_constraint,
)
from torch._inductor.virtualized import V
from torch._library.utils import get_layout_constraint_tag
from torch.utils._pytree import tree_leaves

from pypto_ops.compile.scheduling import order_writes_strictly
from pypto_ops.core.op import Op
from pypto_ops.core.text_scalars import scalar_names, twin_of


def call_kernel(op: Op, *args: object, **kwargs: object) -> object:
    if op.mutated:
        order_writes_strictly(V.graph)
    target = op.inner
    if V.graph.aot_mode and any(
        isinstance(leaf, float) and not math.isfinite(leaf) for leaf in tree_leaves((args, kwargs))
    ):
        # An AOTInductor package cannot store inf or NaN as a scalar, so pass the scalars as text.
        scalars = scalar_names(op)

        def encode(name: str, arg: object) -> object:
            return json.dumps(arg) if name in scalars else arg

        target, args = twin_of(op), tuple(map(encode, op.argument_names, args))
        kwargs = {name: encode(name, arg) for name, arg in kwargs.items()}
    return fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)


def register(op: Op) -> None:
    """Operands get the layouts that Inductor gives those of any custom op."""
    layouts = tag_to_layout_constraint(get_layout_constraint_tag(op.inner))
    make_fallback(op.inner, layouts, warn=False)
    register_lowering(op.inner, type_promotion_kind=None)(partial(call_kernel, op))
