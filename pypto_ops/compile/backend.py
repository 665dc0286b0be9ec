"""`torch.compile(model, backend="pypto")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.codegen.common import get_scheduling_for_device, init_backend_registration
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from pypto_ops.compile.finders import FINDERS
from pypto_ops.compile.nodes import value_of
from pypto_ops.compile.rewrite import rewrite


def _forced_rewrites(choice: Any) -> list[str] | None:
    if choice is None:
        return None
    if choice == "all":
        return list(FINDERS)
    if isinstance(choice, (list, tuple, set)) and all(name in FINDERS for name in choice):
        return list(choice)
    raise ValueError(
        f'options["rewrites"] must be "all" or a list drawn from {list(FINDERS)}, got {choice!r}'
    )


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
    rewrite(module, _forced_rewrites(inductor_options.pop("rewrites", None)))
    # Not compile_fx itself: torch_npu hooks this wrapper to set up its own code generator.
    inductor = torch._TorchCompileInductorWrapper(mode, inductor_options, None)
    if not _inductor_serves(module):
        return module.forward
    compiled: Callable[..., Any] = inductor(module, example_inputs)
    return compiled
