"""`torch.compile(model, backend="pypto")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.codegen.common import get_scheduling_for_device, init_backend_registration
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from pypto_ops.compile.finders import FINDERS
from pypto_ops.compile.finders.formulas import finder_of
from pypto_ops.compile.nodes import value_of
from pypto_ops.compile.proposals import Finder
from pypto_ops.compile.rewrite import rewrite
from pypto_ops.formulas import custom


def finders_for(choice: Any) -> dict[str, Finder] | None:
    """Return the finders that `options["rewrites"]` names, in the order in which they run.

    A user's op comes first, since its reference may hold one of our formulas.
    """
    if choice is None:
        return None
    argument, found, names = 'options["rewrites"]', {}, set[str]()
    for each in choice if isinstance(choice, (list, tuple, set)) else [choice]:
        op = custom.op_of(each)
        if op and not (op.overload.namespace == "pypto" and op.name in FINDERS):
            found[op.name] = finder_of(custom.checked_name(op, argument), custom.formulas_of(op))
        elif (
            op
            or each == "all"
            or (each is not choice and isinstance(each, str) and each in FINDERS)
        ):
            names |= set(FINDERS) if each == "all" else {op.name if op else each}
        else:
            raise ValueError(
                f'{argument} must be "all" or a list drawn from {list(FINDERS)} and from ops of '
                f"define_op, got {choice!r}"
            )
    return found | {name: finder for name, finder in FINDERS.items() if name in names}


def _inductor_serves(module: GraphModule) -> bool:
    init_backend_registration()
    devices = {
        leaf.device.type
        for node in module.graph.nodes
        for leaf in tree_leaves(value_of(node))
        if isinstance(leaf, torch.Tensor)
    }
    return all(get_scheduling_for_device(device) is not None for device in devices - {"meta"})


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Rewrites plain PyTorch into our ops, then compiles with Inductor where it has the device.

    `options["rewrites"]` names the rewrites to apply whatever their speed. `mode` and the other
    options are Inductor's.
    """
    inductor_options = dict(options or {})
    rewrite(module, finders_for(inductor_options.pop("rewrites", None)))
    # Not compile_fx itself: torch_npu hooks this wrapper to set up its own code generator.
    inductor = torch._TorchCompileInductorWrapper(mode, inductor_options, None)
    if not _inductor_serves(module):
        return module.forward
    compiled: Callable[..., Any] = inductor(module, example_inputs)
    return compiled
