"""`torch.compile(model, backend="pypto")`."""

from collections.abc import Callable, Mapping, Sequence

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


def finders_for(choice: object) -> dict[str, Finder] | None:
    """Returns the finders that `options["rewrites"]` names, in the order in which they run.

    A user's op comes first, since its reference may contain one of our formulas.
    """
    if choice is None:
        return None
    argument, found, names = 'options["rewrites"]', {}, set[str]()
    for each in choice if isinstance(choice, (list, tuple, set)) else [choice]:
        op = custom.op_of(each)
        if op and op.overload.namespace == "pypto" and op.name in FINDERS:
            names.add(op.name)
        elif op:
            found[op.name] = finder_of(custom.checked_name(op, argument), custom.formulas_of(op))
        elif each == "all":
            names.update(FINDERS)
        elif each is not choice and isinstance(each, str) and each in FINDERS:
            names.add(each)
        else:
            raise ValueError(
                f'{argument} must be "all", or a list of ops from define_op and names from '
                f"{list(FINDERS)}, got {choice!r}"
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
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., object]:
    """Rewrites plain PyTorch formulas into our ops, then compiles the graph with Inductor.

    On a device for which Inductor has no code generator, such as the simulated NPU, the rewritten
    graph runs op by op. `pypto_ops.explain` shows what is rewritten. These arguments come from
    `torch.compile`:

    Args:
        mode: Passed to Inductor.
        options: `options["rewrites"]` lists exactly the rewrites to apply, whatever their speed:
            names of our ops, `"all"` for all of those, and ops from `define_op`. By default a
            rewrite is applied where it is expected to be faster. Other options are passed to
            Inductor.
    """
    inductor_options = dict(options or {})
    rewrite(module, finders_for(inductor_options.pop("rewrites", None)))
    # Not compile_fx itself: torch_npu hooks this wrapper to set up its own code generator.
    inductor = torch._TorchCompileInductorWrapper(mode, inductor_options, None)
    if not _inductor_serves(module):
        return module.forward
    compiled: Callable[..., object] = inductor(module, example_inputs)
    return compiled
