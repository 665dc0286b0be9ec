"""The operands of a linear layer, whichever library has quantised it."""

from typing import Any

from torch import nn

from pypto_ops.patching import guards
from pypto_ops.patching.quantized import held, torchao
from pypto_ops.patching.quantized.stored import Stored


def quantised(module: Any) -> Stored | str | None:
    """Return a linear layer's quantised operands, None if it is plain, or why to call it."""
    if (why := guards.why_called(module, nn.Linear)) is not None:
        return (module is not None and held.operands(module)) or why
    if type(weight := module.__dict__["_parameters"].get("weight")) is nn.Parameter:
        return None
    return torchao.operands(weight, module.bias) or "has a quantised or special weight"
