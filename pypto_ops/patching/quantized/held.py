"""The forward of a linear layer whose quantised weight is stored as plain tensors.

compressed-tensors and FP8 layers share it. It is set on the instance, so the op runs whether or not
the layer's parent is patched.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pypto_ops.formulas.operands import is_ordinary
from pypto_ops.ops.products._quantized import FP8, dequantize
from pypto_ops.patching import guards, leaves
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.quantized import casts
from pypto_ops.patching.quantized.dense_weight import READ_ONLY, DenseWeight
from pypto_ops.patching.quantized.scheme import Scheme
from pypto_ops.patching.quantized.stored import HELD, OP, Stored, by_row

L = TypeVar("L", bound=nn.Linear)


@dataclass
class Held:
    """What our forward needs to know about one layer."""

    scheme: Scheme | None  # None if the op does not take the layer.
    # The fallback: the layer's forward without the op.
    slow: Callable[[Any, Tensor], Tensor]
    on_load: RemovableHandle
    # The op skips the fallback's call of `F.linear`, so that must not have been replaced.
    check: Check = field(default_factory=lambda: guards.proven(_facts, nn.Linear))

    def __reduce__(self) -> tuple[object, ...]:
        """A check is generated code, so a copy or a pickle makes its own."""
        return Held, (self.scheme, self.slow, self.on_load)


def _stored(layer: nn.Linear, scheme: Scheme) -> Stored:
    tensors = layer.__dict__["_parameters"]
    rounds = scheme.quantize_input and layer.__dict__.get("quantization_enabled", True)
    return Stored(
        tensors[scheme.weight],
        tensors[scheme.scale],
        tensors.get(scheme.zero_point),
        layer.bias,
        scheme.bits,
        rounds,
        tensors.get(scheme.input_scale) if rounds else None,
    )


def _is_intact(layer: nn.Linear, scheme: Scheme) -> bool:
    """Tell whether no dense weight was assigned. A packed layer would then have a `weight`."""
    weight = layer._parameters.get("weight", layer._parameters.get(scheme.weight))
    return weight is not None and weight.dtype == scheme.dtype


def check_intact(layer: nn.Linear) -> None:
    if (scheme := layer.__dict__[HELD].scheme) and not _is_intact(layer, scheme):
        raise RuntimeError(f"a dense weight was assigned to a quantised layer, but {READ_ONLY}")


def dense_weight(layer: nn.Linear, values: bool) -> Tensor:
    weight, scale, zero_point, _, bits, *_ = _stored(layer, layer.__dict__[HELD].scheme)
    dtype, scale = layer.__dict__.get(casts.DTYPE, scale.dtype), scale.detach()
    if not values:
        return scale.new_empty((), dtype=dtype).expand(layer.out_features, layer.in_features)
    return dequantize(weight, by_row(scale, weight), zero_point, bits, dtype)


def _is_ours(layer: nn.Linear, held: Held) -> bool:
    is_marked = OP in layer.__dict__.get(leaves.MARK, ((),))[0]
    return held.scheme is not None and is_marked and _is_intact(layer, held.scheme)


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    held = self.__dict__[HELD]
    if _is_ours(self, held) and is_ordinary(input) and not held.check.fails(None):
        return _stored(self, held.scheme).product(input)
    return held.slow(self, input)


def show_dense(layer: L, read: Callable[[L, bool], Tensor] = dense_weight) -> None:
    """Shadow the `weight` parameter with a `DenseWeight` attribute. Assigning to it undoes this."""
    # Not for an offloaded parameter, which accelerate would fetch in the attribute's dtype.
    if (weight := layer._parameters.get("weight")) is None or not weight.is_meta:
        vars(layer)["weight"] = DenseWeight.of(layer, read)


def _facts(kind: type) -> list[Fact]:
    return [guards.NO_FUNCTION_MODE, *leaves.stock_facts(kind)]


def hold(
    layer: L, scheme: Scheme | None, slow: Callable[[L, Tensor], Tensor],
    show: Callable[..., None],
) -> None:  # fmt: skip
    """Set up a layer for our forward. `show(layer, *_)` sets its `weight` attribute, now and after
    each `load_state_dict`."""
    show(layer)
    on_load = layer.register_load_state_dict_post_hook(show)
    vars(layer)[HELD] = Held(scheme, slow, on_load)
    if scheme and scheme.dtype == FP8:
        has_own_dtype = casts.DTYPE in vars(layer)
        casts.pin(layer, scheme.weight, *[scheme.scale, scheme.input_scale] * has_own_dtype)


def release(layer: nn.Module) -> None:
    vars(layer).pop(HELD).on_load.remove()
    vars(layer).pop("weight", None)
    casts.unpin(layer)


def operands(layer: nn.Linear) -> Stored | None:
    """Return the layer's operands for `quantized_linear`, or None if a call would do more than
    that."""
    if (held := layer.__dict__.get(HELD)) is None or not _is_ours(layer, held):
        return None
    is_bare = guards.why_called(layer, nn.Linear, forward=forward) is None
    return _stored(layer, held.scheme) if is_bare else None
