"""Kernels whose parameters are known only when they are called.

PyPTO reads an entry's source, and takes no `*args`. So the source is written here: a line for each
parameter, and one call.
"""

import keyword
import linecache
from collections.abc import Callable, Mapping
from typing import Any

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel


def list_kernel(body: Callable[..., None], annotations: Mapping[str, Any]) -> Kernel:
    """Return a kernel for `launch` that passes its tensors to ``body``, some of them in lists.

    ``annotations`` has an entry for each of ``body``'s parameters, in order: a
    ``pypto.Tensor[...]``, or a list of them. The kernel takes the tensors one by one in that order.
    """
    pypto = require("pypto")
    flat: dict[str, Any] = {}
    spans: list[tuple[int, int | None]] = []
    for name, given in annotations.items():
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"annotations: {name!r} cannot name a parameter")
        is_list = isinstance(given, list | tuple)
        named = {f"{name}_{i}": each for i, each in enumerate(given)} if is_list else {name: given}
        if clash := named.keys() & flat.keys():
            raise ValueError(f"annotations: two tensors would be named {min(clash)}")
        spans.append((len(flat), len(flat) + len(named) if is_list else None))
        flat |= named

    def regroup(tensors: list[Any]) -> None:
        body(*(tensors[start] if end is None else tensors[start:end] for start, end in spans))

    regroup.__module__ = body.__module__
    name = body.__name__ if body.__name__.isidentifier() else "kernel"
    return written_entry(name, flat, regroup, {"runtime_options": {"run_mode": pypto.RunMode.NPU}})


def written_entry(
    name: str,
    annotations: Mapping[str, Any],
    body: Callable[[list[Any]], None],
    options: Mapping[str, Any],
) -> Kernel:
    """A kernel that passes its tensors to ``body``. ``options`` are for `pypto.frontend.jit`."""
    lines = [
        f"def {name}(\n",
        *(f"    {each}: _types[{index}],\n" for index, each in enumerate(annotations)),
        "):\n",
        f"    _body([{', '.join(annotations)}])\n",
    ]
    source = "".join(lines)
    file = f"<{name} {hash(source):x}>"
    linecache.cache[file] = len(source), None, lines, file
    scope = {"__name__": body.__module__, "_types": list(annotations.values()), "_body": body}
    exec(compile(source, file, "exec"), scope)
    return require("pypto").frontend.jit(**options)(scope[name])
