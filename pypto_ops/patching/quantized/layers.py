"""Gets the operands of a linear layer, whichever library has quantised it."""

from torch import nn

from pypto_ops.patching import guards
from pypto_ops.patching.quantized import held, torchao
from pypto_ops.patching.quantized.stored import Stored


def quantised(module: nn.Module | None) -> Stored | str | None:
    """Return a linear layer's quantised operands, None if it is dense, or a string that says why no
    op can replace its call."""
    if (why := guards.why_called(module, nn.Linear)) or not isinstance(module, nn.Linear):
        return (isinstance(module, nn.Linear) and held.operands(module)) or why
    if type(weight := module.__dict__["_parameters"].get("weight")) is nn.Parameter:
        return None
    return torchao.operands(weight, module.bias) or "has a quantised or special weight"
