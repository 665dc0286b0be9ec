"""A second form of each op, its *twin*, which takes the floating scalars as strings.

An AOTInductor package stores a custom op's scalars as JSON numbers, and so cannot load with an inf
or a NaN among them. It calls the twin instead, which must therefore exist wherever the op does.
"""

import json
import re
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from pypto_ops.core.op import Op

_LIBRARY = torch.library.Library("_pypto_ops", "FRAGMENT")
_SCALAR = re.compile(r"\b(?:float|Scalar)(?:\[\d*\])?\?? (\w+)(=\[[^]]*\]|=[^,)]*)?")


def scalar_names(op: Op) -> list[str]:
    """The arguments that can hold an inf or a NaN."""
    return [name for name, _ in _SCALAR.findall(str(op.inner._schema))]


def _twin_name(op: Op) -> str:
    return re.sub(r"\W+", "_", op.inner.name()) + "_from_text"


def twin_of(op: Op) -> OpOverload:
    return getattr(torch.ops._pypto_ops, _twin_name(op)).default


def define_twin(op: Op) -> None:
    if not (names := scalar_names(op)):
        return
    schema = str(op.inner._schema)
    # An empty text stands for the op's own default.
    as_text = _SCALAR.sub(lambda found: f"str {found[1]}" + ('=""' if found[2] else ""), schema)
    _LIBRARY.define(_twin_name(op) + as_text[as_text.index("(") :])
    _LIBRARY.impl(_twin_name(op), partial(_call, op, names), "CompositeImplicitAutograd")


def _call(op: Op, names: list[str], *args: Any) -> Any:
    given = dict(zip(op.argument_names, args, strict=False))
    texts = {name: given.pop(name, "") for name in names}
    return op.inner(**given, **{name: json.loads(text) for name, text in texts.items() if text})
