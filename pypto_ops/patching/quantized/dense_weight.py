"""The read-only `weight` attribute of a layer that stays quantised.

Adapters, losses and some models read that attribute and expect dense values. The stored integers
would often give wrong results without an error. So a read dequantises them, and a write raises.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "the weight of a layer that pypto_ops.patch keeps compressed can only be read. To change it, "
    "load the model with dequantize=True in its quantization_config; to offload it, do so before "
    "patching"
)
# Attributes and methods that do not need the weight's values.
FACTS = {"device", "dtype", "shape", "ndim", "layout", "requires_grad", "grad", "grad_fn"}
FACTS |= {"is_cpu", "is_meta", "is_nested", "is_floating_point", "size", "dim", "numel"}


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def _written(name: str, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in ("__set__", "__setitem__"):
        return tree_leaves(args[0] if args else kwargs)
    return tree_leaves(kwargs.get("out"))


def _held(tensor: Tensor, values: bool) -> Tensor:
    return tensor


S = TypeVar("S", bound=nn.Module | Tensor)


class DenseWeight(Tensor):
    """A tensor without storage, whose values are `read(source, True)`.

    `read(source, False)` need only give the right shape, dtype and device. Both are called on every
    use, so the weight follows its layer to another device or dtype.
    """

    source: nn.Module | Tensor
    read: Callable[[Any, bool], Tensor]
    _is_param = True  # `Module.get_parameter` requires this.
    _is_hf_initialized = True  # Otherwise transformers would initialise it randomly.

    @staticmethod
    def of(source: S, read: Callable[[S, bool], Tensor]) -> DenseWeight:
        weight = torch.empty(0, device="meta").as_subclass(DenseWeight)
        weight.source, weight.read = source, read
        return weight

    def __deepcopy__(self, memo: dict[int, object]) -> DenseWeight:
        return DenseWeight.of(copy.deepcopy(self.source, memo), self.read)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        if "quantization_scheme" in vars(self.source):
            raise TypeError(
                "a layer that compressed-tensors has quantised cannot be pickled, with or without "
                "pypto_ops; use save_pretrained or state_dict"
            )
        return DenseWeight.of, (self.source, self.read)

    def data_ptr(self) -> int:
        """Return 0, as for any tensor without storage. A dense copy's address would dangle."""
        return 0

    @classmethod
    @torch._disable_dynamo  # `torch.compiler.disable` would import the compiler now.
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name, kwargs = name_of(func), kwargs or {}
        if any(isinstance(target, cls) for target in _written(name, args, kwargs)):
            # Allow freezing, which changes nothing. But `nn.Parameter(view)` also freezes its
            # argument, and a view must not become a parameter.
            freezes = [value is False for value in (*args[1:], *kwargs.values())] == [True]
            if freezes and name in ("__set__", "requires_grad_") and args[0].read is not _held:
                return args[0]
            raise RuntimeError(READ_ONLY)
        expanded = []

        def expand(weight: DenseWeight) -> Tensor:
            expanded.append(weight.read(weight.source, name not in FACTS))
            return expanded[-1]

        def protect(result: Tensor) -> Tensor:
            """Make views and moved copies read-only too. A write to a view would be lost, and
            accelerate would store a moved weight as the parameter."""
            is_view = any(torch._C._is_alias_of(result, dense) for dense in expanded)  # type: ignore[attr-defined]
            is_moved = name == "to" and result.dtype == expanded[0].dtype and is_subject
            return cls.of(result, _held) if is_view or is_moved else result

        is_subject = bool(args) and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, expand, (args, kwargs))
        result = func(*args, **kwargs)
        return result if name in FACTS else tree_map_only(Tensor, protect, result)
