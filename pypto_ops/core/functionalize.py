"""`torch.func.functionalize` over the ops that write.

A kernel at the Functionalize key would work too, but the compiler would then use it too, and copy
where it now writes in place. So these kernels sit at the key that only `torch.func` reaches.
"""

from functools import partial
from typing import Any

import torch
from torch._C._functorch import TransformType, is_functionaltensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._ops import OpOverload

from pypto_ops.core.autograd import (
    check_differentiable,
    differentiable_reference,
    is_differentiated,
)
from pypto_ops.core.op import Args, Function, Op, tensors_in

_KEY = "FuncTorchDynamicLayerFrontMode"


def register(library: torch.library.Library, op: Op) -> None:
    _register(library, op.inner, partial(_functionalize, op))
    if op.in_place:
        _register(library, op.overload, op.call_inner)


def _register(library: torch.library.Library, overload: OpOverload, kernel: Function) -> None:
    """Other transforms keep torch's kernel, which refuses a write to a captured tensor."""
    torchs = torch.library.get_kernel(overload, _KEY)

    def choose(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if retrieve_current_functorch_interpreter().key() == TransformType.Functionalize:
            return kernel(*args)
        return torchs.call_boxed(keys, *args)

    library.impl(overload, choose, _KEY, with_keyset=True)


def _functionalize(op: Op, *given: Any) -> Any:
    # This import brings sympy, which would slow `import pypto_ops`.
    from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

    interpreter = retrieve_current_functorch_interpreter()
    args = op.with_defaults(given)
    if not any(map(is_functionaltensor, tensors_in(args))):
        with interpreter.lower():
            return op.inner(*args)
    wrappers: Any = FunctorchFunctionalizeAPI(interpreter)  # type: ignore[arg-type]
    plain = wrappers.unwrap_tensors(args)
    with interpreter.lower():
        check_differentiable(op, plain)
        outermost = not torch._C._are_functorch_transforms_active()
        on_copies = _run_on_copies(op, plain) if outermost and not is_differentiated(plain) else ()
    if not on_copies:
        # torch's wrapper has no rule for autograd or for other transforms. The reference has.
        results = differentiable_reference(op, args)
        return None if op.in_place else results
    *results, written = wrappers.wrap_tensors(on_copies)
    for target, new in zip(op.written(args), tensors_in(written), strict=True):
        target.copy_(new)
    return results[0] if len(results) == 1 else tuple(results)


def _run_on_copies(op: Op, args: Args) -> Args:
    """The op's results (None if it has none), then one tuple of what it would have written."""
    named = dict(zip(op.argument_names, args, strict=True))
    values = torch.ops.higher_order.auto_functionalized(op.inner, **named)
    return *values[: -len(op.mutated)], values[-len(op.mutated) :]
