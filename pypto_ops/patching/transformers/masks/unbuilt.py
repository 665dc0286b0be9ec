"""Tensors that a model hands on as ever, and that are computed only if some code reads them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pypto_ops.patching.quantized.dense_weight import name_of


class Recipe:
    """Says how to compute a tensor, and keeps it once that is done."""

    # The attributes and methods that can answer without the tensor, and the methods that need not
    # compute it where they would change nothing.
    facts: Collection[str] = ()
    moves: Collection[str] = ()

    def __init__(self) -> None:
        self.built: Tensor | None = None

    def build(self) -> Tensor:
        raise NotImplementedError

    def part(self, index: Any) -> Tensor | None:
        """Return what stands for `tensor[index]`, if that need not be computed either."""
        return None

    def whole(self) -> Tensor:
        if self.built is not None:
            return self.built
        if torch.compiler.is_compiling():
            return self.build()
        with torch.inference_mode(False):  # Only then has it a version.
            self.built = self.build()
        return self.built

    def tensor(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor that stands for this one, on the device of `like`."""
        result: Any
        if torch.compiler.is_compiling():
            result = self.whole()  # The compiler drops it, if nothing reads it.
        else:
            filler = math.nan if dtype.is_floating_point else 0
            one = torch.full((), filler, dtype=dtype, device=like.device)
            result = one.expand(shape).as_subclass(_Dispatched)
            # The compiler refuses a class with this method, and the dispatcher asks the instance.
            result.__class__, result.__torch_dispatch__ = _Unbuilt, _Dispatched.__torch_dispatch__
        result.pypto_recipe = self
        return result


class _Unbuilt(Tensor):
    """Its own memory is one element."""

    pypto_recipe: Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                # A compiler itself looks at the layout of its inputs, and never at their values.
                if torch.compiler.is_compiling():
                    return func(*args, **kwargs)
                if args and isinstance(args[0], cls):
                    name, recipe = name_of(func), args[0].pypto_recipe
                    if name in recipe.facts:
                        return func(*args, **kwargs)
                    if name == "__getitem__" and (part := recipe.part(args[1])) is not None:
                        return part
                    if name in recipe.moves:
                        x = args[0]
                        empty = torch.empty([0] * x.dim(), dtype=x.dtype, device=x.device)
                        if func(empty, *args[1:], **kwargs) is empty:
                            return x
        return _on_values(func, args, kwargs)


class _Dispatched(Tensor):
    """Some functions, such as `torch.tensor`, pass over `__torch_function__`."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs or {})


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(_Unbuilt, plain, (args, kwargs))
    return func(*args, **kwargs)


def recipe_of(x: Any) -> Recipe | None:
    return getattr(x, "pypto_recipe", None)


def plain(x: Any) -> Any:
    """Return `x` as an ordinary tensor."""
    return x.pypto_recipe.whole() if isinstance(x, _Unbuilt) else x


def indexed(x: Tensor, index: Any) -> Tensor:
    """Return `x[index]`. In a compiled graph, where `x` is ordinary, that would lose its recipe."""
    recipe = recipe_of(x) if torch.compiler.is_compiling() else None
    part = None if recipe is None else recipe.part(index)
    return x[index] if part is None else part
