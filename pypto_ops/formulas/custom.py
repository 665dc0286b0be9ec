"""Derives a formula from the reference of a user's op, so that `patch` and the compile backend can
substitute an op from `define_op` as they do our own."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.op import OPS, Op, tensors_in
from pypto_ops.formulas.formula import Formula
from pypto_ops.formulas.operands import PLAIN_TENSORS, is_ordinary
from pypto_ops.formulas.terms import Named, Term

_SCALARS = {"float": (float, int), "int": (int,), "bool": (bool,), "str": (str,)}
_RANDOM = re.compile("dropout|^rand|bernoulli|normal$|multinomial|poisson|rrelu|gumbel")
# Operations whose dtype autocast does not change on any device.
_UNCAST = {"operand", "known", "attribute", "tuple", "to", "add", "sub", "mul", "div", "neg", "abs"}
_UNCAST |= {"sigmoid", "tanh", "silu", "clamp", "relu", "F.relu", "sqrt"}
_SCALARS["number"] = _SCALARS["float"]


def op_of(thing: object) -> Op | None:
    """Return the `Op` for a result of `define_op`, an entry of `torch.ops`, or a qualified name."""
    if isinstance(thing, str):
        return next((op for op in OPS.values() if op.overload.name() == thing), None)
    if isinstance(thing, torch._ops.OpOverloadPacket):
        thing = getattr(thing, "default", None)
    if isinstance(thing, torch._ops.OpOverload):
        return OPS.get(thing)
    return thing if isinstance(thing, Op) else None


def _fits(op: Op, kind: str, value: object) -> bool:
    if kind.startswith("Optional["):
        return value is None or _fits(op, kind[9:-1], value)
    if kind == "Tensor":
        if not (is_ordinary(value) and type(value) in PLAIN_TENSORS):
            return False
        return value.dtype in op.dtypes or not value.is_floating_point()
    if kind.startswith("List["):
        return isinstance(value, (tuple, list)) and all([_fits(op, kind[5:-1], v) for v in value])
    return isinstance(value, _SCALARS.get(kind, torch.dtype))


def _layout(results: object) -> list[tuple[object, ...]]:
    return [(x.dtype, x.shape, x.squeeze().stride()) for x in tensors_in(results)]


@functools.lru_cache(maxsize=1024)
def _accepts(op: Op, *outline: Any) -> bool:
    """Tell whether the op's own checks pass, and its results are laid out as the reference's."""
    args = [
        torch.empty_strided(*each[:2], dtype=each[2], device="meta") if is_tensor else each
        for is_tensor, each in outline
    ]
    try:
        return _layout(op.fake(*args)) == _layout(op.reference(*args))
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False


def _takes(op: Op, kinds: list[str], is_pointwise: bool, args: tuple[object, ...]) -> bool:
    if not all([_fits(op, kind, value) for kind, value in zip(kinds, args, strict=True)]):
        return False
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not any([x.dtype in op.dtypes for x in tensors]):
        return False
    if any([x.device != tensors[0].device for x in tensors]):
        return False
    # Autocast could change the dtype of a step of the reference, but not inside the op.
    if torch.is_autocast_enabled(tensors[0].device.type) and not is_pointwise:
        return False
    if torch.compiler.is_compiling() or any(type(x) not in PLAIN_TENSORS[:2] for x in tensors):
        # Sizes may be symbols here, and tracing runs the op's checks itself.
        return all([x.is_contiguous() for x in tensors])
    outline = (
        (True, (x.shape, x.stride(), x.dtype))
        if isinstance(x, Tensor)
        else (False, tuple(x) if isinstance(x, list) else x)
        for x in args
    )
    return _accepts(op, *outline)


def _parts(term: Term, found: set[Term]) -> set[Term]:
    found.add(term)
    for arg in (arg for arg in term.args if arg not in found):
        _parts(arg, found)
    return found


def _free_normalised_shapes(root: Term, tensors: list[Term]) -> None:
    """Accept any expression for a norm's `normalized_shape`, since its weight implies the shape."""
    for part in _parts(root, set()):
        if part.op in ("F.layer_norm", "rms_norm") and len(part.args) > 2:
            x, shape, weight, *rest = part.args
            if weight in tensors and shape.op != "operand":
                part.args = (x, Named("operand"), weight, *rest)


def _formula(op: Op, fixed: dict[str, object]) -> Formula:
    """Return the formula with the arguments in `fixed` at those values, or raise ValueError."""
    arguments, overload = op.overload._schema.arguments, op.overload
    everything, kinds = op.argument_names, [str(each.type) for each in arguments]
    names = tuple(name for name in everything if name not in fixed)

    def whole(operands: tuple[object, ...]) -> tuple[object, ...]:
        given = dict(zip(names, operands, strict=True)) | fixed
        return tuple(given[name] for name in everything)

    def use(*operands: object) -> Tensor | tuple[Tensor, ...]:
        result = overload(*whole(operands))
        return result if count == 1 else tuple(result[index] for index in range(count))

    count = len(overload._schema.returns)
    formula = Formula(
        overload.name(),
        lambda *operands: op.reference(*whole(operands)),
        use,
        lambda *operands: _takes(op, kinds, is_pointwise, whole(operands)),
        names=names,
    )
    try:
        root, operands, _ = formula.pattern
    except Exception as error:  # The reference is the user's code, and may fail on symbols.
        raise ValueError(f"its reference is not one formula for all inputs ({error})") from error
    if root.op in ("operand", "known"):
        raise ValueError("its reference computes nothing")
    tensors = [name for name, kind in zip(everything, kinds, strict=True) if kind == "Tensor"]
    _free_normalised_shapes(root, [operands[name] for name in tensors])
    parts = _parts(root, set())
    if any(_RANDOM.search(part.op) for part in parts):
        raise ValueError("its reference is random")
    is_pointwise = all(part.op in _UNCAST for part in parts)
    for name, operand in operands.items():
        if operand not in parts:
            raise ValueError(f"its reference does not use {name}")
    return formula


@functools.cache
def formulas_of(op: Op) -> list[Formula]:
    """Return the op's formulas: one with every argument free, and one with the defaults filled in.

    Raises ValueError, with the reason, if neither can be used as a pattern.
    """
    if op.mutated:
        raise ValueError("it writes to an argument")
    arguments = op.overload._schema.arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    found, errors = [], []
    for fixed in ({}, defaults) if defaults else ({},):
        try:
            found.append(_formula(op, fixed))
        except ValueError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def checked_name(op: Op, argument: str) -> str:
    """Return the name that selects `op`, or raise a ValueError that names `argument`."""
    try:
        return formulas_of(op)[0].op
    except ValueError as error:
        raise ValueError(f"{argument} cannot take {op.name}, because {error}") from error
