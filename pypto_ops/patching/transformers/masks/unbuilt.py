"""Lazy tensors, which are computed only if some code reads their values.

A lazy tensor has the full shape but one element of storage, and carries a `Recipe`. Any torch
function that needs its values runs the recipe. In compiled code the real tensor is used instead,
and the compiler drops it if nothing reads it.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pypto_ops.patching.quantized.dense_weight import name_of


class Recipe:
    """Says how to compute a tensor, and keeps it once that is done."""

    # `facts` are attributes and methods that need no values. `moves` are methods, such as `to`,
    # that need none if they would return the tensor unchanged.
    facts: Collection[str] = ()
    moves: Collection[str] = ()

    def __init__(self) -> None:
        self.built: Tensor | None = None

    def build(self) -> Tensor:
        raise NotImplementedError

    def part(self, index: object) -> Tensor | None:
        """Return a lazy `tensor[index]`, or None if indexing needs the values."""
        return None

    def whole(self) -> Tensor:
        if self.built is not None:
            return self.built
        if torch.compiler.is_compiling():
            return self.build()
        with torch.inference_mode(False):  # Inference tensors have no version counter.
            self.built = self.build()
        return self.built

    def tensor(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the lazy tensor for this recipe, on the device of `like`."""
        result: Any
        if torch.compiler.is_compiling():
            result = self.whole()  # The compiler drops it, if nothing reads it.
        else:
            filler = math.nan if dtype.is_floating_point else 0
            one = torch.full((), filler, dtype=dtype, device=like.device)
            result = one.expand(shape).as_subclass(_Dispatched)
            # Dynamo refuses a class with this method, but the dispatcher finds it on the instance.
            result.__class__, result.__torch_dispatch__ = _Unbuilt, _Dispatched.__torch_dispatch__
        result.pypto_recipe = self
        return result


class _Unbuilt(Tensor):
    """A lazy tensor."""

    pypto_recipe: Recipe

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                # The compiler only inspects the layout of its inputs, and never their values.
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
    """Catches functions that bypass `__torch_function__`, such as `torch.tensor`."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return _on_values(func, args, kwargs or {})


def _on_values(
    func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    args, kwargs = tree_map_only(_Unbuilt, plain, (args, kwargs))
    return func(*args, **kwargs)


def recipe_of(x: object) -> Recipe | None:
    return getattr(x, "pypto_recipe", None)


T = TypeVar("T")


def plain(x: T) -> T | Tensor:
    """Return `x` as an ordinary tensor."""
    return x.pypto_recipe.whole() if isinstance(x, _Unbuilt) else x


def indexed(x: Tensor, index: tuple[slice, ...]) -> Tensor:
    """Return `x[index]`, and keep its recipe, which plain indexing in compiled code would lose."""
    recipe = recipe_of(x) if torch.compiler.is_compiling() else None
    part = None if recipe is None else recipe.part(index)
    return x[index] if part is None else part
