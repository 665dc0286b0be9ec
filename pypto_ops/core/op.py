"""An op's declaration, and the list of all that have been made."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from pypto_ops.core.axes import Signature
from pypto_ops.core.maker import Maker

Args = tuple[Any, ...]
Function = Callable[..., Any]

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """See `define_op` for the fields."""

    overload: OpOverload
    inner: OpOverload  # The op that has the kernels: `overload`, unless that is in place.
    reference: Function
    fake: Function
    npu: Function | None
    save: Function | None
    backward: Function | None
    samples: Callable[[Maker], Iterable[Args]] | None
    bad_samples: Callable[[Maker], Iterable[tuple[str, Args]]] | None
    dtypes: Sequence[torch.dtype]
    exact: bool
    save_results: Sequence[int]
    axes: Signature | None
    autocast: Sequence[str]
    flops: Function | None
    workload: Callable[[Maker], Args] | None
    differentiable: bool
    materialize_grads: bool
    training_op: "Op | None"
    read_on_host: tuple[int, ...]  # Positions of the arguments.
    is_composite: bool  # Whether it was declared with a `decomposition`.

    def __repr__(self) -> str:
        return f"<op {self.overload._schema}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overload(*args, **kwargs)

    def call_inner(self, *args: Any) -> Any:
        """What the public form of an in-place op does."""
        self.inner(*args)
        return args[0]

    @cached_property
    def name(self) -> str:
        """Such as `axpy_` or `masked_fill.Tensor`."""
        return self.overload.name().partition("::")[2]

    @cached_property
    def called_as(self) -> str:
        """Its name, or that of the op whose `training_op` it is, which is what the user called."""
        return next((op.name for op in OPS.values() if op.training_op is self), self.name)

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        return tuple(argument.name for argument in self.overload._schema.arguments)

    @cached_property
    def mutated(self) -> tuple[int, ...]:
        """Positions of the arguments that the op writes to."""
        arguments = self.overload._schema.arguments
        return tuple(i for i, argument in enumerate(arguments) if argument.alias_info)

    @property
    def in_place(self) -> bool:
        """Whether the op writes to its first argument and returns it."""
        return self.inner is not self.overload

    @cached_property
    def _defaults(self) -> Args:
        return tuple(argument.default_value for argument in self.overload._schema.arguments)

    def with_defaults(self, args: Sequence[Any]) -> Args:
        """The dispatcher leaves out trailing arguments that have their default value."""
        return (*args, *self._defaults[len(args) :])

    def written(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        """The tensors that a call writes to."""
        return tensors_in([args[i] for i in self.mutated if i < len(args)])

    def named_tensors(self, args: Sequence[Any]) -> Iterator[tuple[int, str, Tensor]]:
        """Yields each tensor's argument position, a name such as `xs[2]`, and the tensor."""
        for i, (name, arg) in enumerate(zip(self.argument_names, args, strict=False)):
            for index, tensor in enumerate(tensors_in(arg)):
                yield i, name if tensor is arg else f"{name}[{index}]", tensor


def has_real_values(tensor: Tensor) -> bool:
    """Whether it is floating and may have a gradient. FP8 holds a quantised weight's codes."""
    return tensor.dtype in FLOATS


def is_tensor_list(value: Any) -> bool:
    return isinstance(value, tuple | list) and any(isinstance(each, Tensor) for each in value)


def tensors_in(values: Any) -> tuple[Tensor, ...]:
    """The tensors of one argument, or of all an op's arguments or results, in order."""
    found: list[Tensor] = []
    for value in values if isinstance(values, tuple | list) else (values,):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
    return tuple(found)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """One argument, or all of them, with `function` applied to each of `tensors_in(value)`."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, tuple | list):
        return value
    return type(value)([map_tensors(function, each) for each in value])


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """`value` with these in the places of its own tensors."""
    rest = iter(tensors)
    return map_tensors(lambda _: next(rest), value)


def with_copies(args: Args, positions: Container[int]) -> Args:
    """The arguments, with clones of the tensors at these positions."""
    return tuple(map_tensors(torch.clone, a) if i in positions else a for i, a in enumerate(args))


# Every declared op by its public overload, users' included.
OPS: dict[OpOverload, Op] = {}
_listeners: list[Callable[[Op], object]] = []


def add_op(op: Op) -> None:
    OPS[op.overload] = op
    for listener in list(_listeners):
        listener(op)


def for_each_op(listener: Callable[[Op], object]) -> None:
    """Calls `listener` with every op that has been declared, and later with each new one."""
    for op in list(OPS.values()):
        listener(op)
    _listeners.append(listener)  # Last, so that one that has failed does not break `define_op`.
