"""What a layer that is kept compressed shows as its `weight`.

Adapters, losses and some models read that attribute and expect the numbers of a dense layer. The
stored integers would often pass without an error, so a read expands them and a write raises.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "the weight of a layer that pypto_ops.patch keeps compressed can only be read. To change it, "
    "load the model with dequantize=True in its quantization_config; to offload it, do so before "
    "patching"
)
# These need none of the weight's values.
FACTS = {"device", "dtype", "shape", "ndim", "layout", "requires_grad", "grad", "grad_fn"}
FACTS |= {"is_cpu", "is_meta", "is_nested", "is_floating_point", "size", "dim", "numel"}


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in ("__set__", "__setitem__"):
        return tree_leaves(args[0] if args else kwargs)
    return tree_leaves(kwargs.get("out"))


def _held(tensor: Tensor, values: bool) -> Tensor:
    return tensor


class DenseWeight(Tensor):
    """Stands for `read(source, True)`. With False, that need give only the shape, dtype and device.

    It has no memory of its own, so it follows its layer to another device or dtype.
    """

    source: Any
    read: Callable[[Any, bool], Tensor]
    _is_param = True  # `Module.get_parameter` takes nothing else.
    _is_hf_initialized = True  # Or else transformers would fill it with random numbers.

    @staticmethod
    def of(source: Any, read: Callable[[Any, bool], Tensor]) -> "DenseWeight":
        weight = torch.empty(0, device="meta").as_subclass(DenseWeight)
        weight.source, weight.read = source, read
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> "DenseWeight":
        return DenseWeight.of(copy.deepcopy(self.source, memo), self.read)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "quantization_scheme" in vars(self.source):
            raise TypeError(
                "a layer that compressed-tensors has quantised cannot be pickled, with or without "
                "pypto_ops; use save_pretrained or state_dict"
            )
        return DenseWeight.of, (self.source, self.read)

    def data_ptr(self) -> int:
        """As for any tensor without memory. An expansion's address would dangle."""
        return 0

    @classmethod
    @torch._disable_dynamo  # `torch.compiler.disable` would import the compiler now.
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if any(isinstance(target, cls) for target in _written(name, args, kwargs)):
            # Freezing changes nothing. `nn.Parameter` does it to a view, which it must not store.
            freezes = [value is False for value in (*args[1:], *kwargs.values())] == [True]
            if freezes and name in ("__set__", "requires_grad_") and args[0].read is not _held:
                return args[0]
            raise RuntimeError(READ_ONLY)
        expanded = []

        def expand(weight: DenseWeight) -> Tensor:
            expanded.append(weight.read(weight.source, name not in FACTS))
            return expanded[-1]

        def protect(result: Tensor) -> Tensor:
            """A write to a view would be lost, and accelerate would store a moved weight."""
            is_view = any(torch._C._is_alias_of(result, dense) for dense in expanded)  # type: ignore[attr-defined]
            is_moved = name == "to" and result.dtype == expanded[0].dtype and is_subject
            return cls.of(result, _held) if is_view or is_moved else result

        is_subject = bool(args) and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, expand, (args, kwargs))
        result = func(*args, **kwargs)
        return result if name in FACTS else tree_map_only(Tensor, protect, result)
