"""Measures how far rounding can move a formula's results, by running it with random roundings.

In the standard model of floating point, an operation on n terms is exact for operands that are
each off by n unit roundoffs, in whatever order it adds them up. Roundings are independent, so in
practice they are off by the square root of n. Putting errors of that size into every operation
carries them through the formula's own cancellations and recurrences, at the scale of its values.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_ops.core.op import has_real_values, tensors_in

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
# ATen ops that only move or choose values. Views, and ops that give indices or masks, do too.
_EXACT = {
    *("_to_copy", "_unsafe_view", "clone", "copy", "fill", "cat", "stack", "constant_pad_nd"),
    *("flip", "repeat", "roll", "tril", "triu", "select_backward", "slice_backward"),
    *("gather", "index", "index_put", "index_select", "scatter", "masked_fill", "where"),
    *("abs", "neg", "amax", "amin", "clamp", "maximum", "minimum", "round", "floor", "ceil"),
}


class RandomRounding(TorchDispatchMode):
    """Disturbs the operands and results of fp32 and fp64 arithmetic on the CPU.

    16-bit tensors are left alone: they are rounded where the formula says, alike on any processor.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        results = func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        outputs = tensors_in(results)
        computes = any(map(_is_real, args)) and outputs and all(map(_is_real, outputs))
        if not computes or func.is_view or name in _EXACT:
            return results
        terms = _terms(name, tensors_in(args), outputs)
        if not func._schema.is_mutable:
            operands = (self._disturb(a.clone(), terms) if _is_real(a) else a for a in args)
            results = func(*operands, **kwargs)
        for output in tensors_in(results):
            self._disturb(output, terms)
        return results

    def _disturb(self, tensor: Tensor, terms: float) -> Tensor:
        if tensor.dtype not in (torch.float32, torch.float64):
            return tensor
        deviation = math.sqrt(terms) * torch.finfo(tensor.dtype).eps / 2
        factors = torch.empty(tensor.shape, dtype=tensor.dtype)
        return tensor.mul_(factors.normal_(1, deviation, generator=self._generator))


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and has_real_values(value)


def _terms(name: str, operands: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> float:
    """How many terms are added up for one element of a result."""
    if name in _PRODUCTS:
        return operands[-2].shape[-1]
    fewest = min((output.numel() for output in outputs if output.numel()), default=1)
    return max([1, *(operand.numel() / fewest for operand in operands)])
