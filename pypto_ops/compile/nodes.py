"""Normalises the calls in a Dynamo graph.

Dynamo records `a + b`, `a.add(b)` and `torch.add(a, other=b)` as they were written. `parse` gives
them all one name and one argument order.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.fx.node import Argument, Target

SYMBOLIC = (torch.SymInt, torch.SymFloat)
Arguments = tuple[Argument, ...]


def value_of(arg: object) -> Any:
    """The fake tensor or symbolic number that a node stands for; a literal stands for itself."""
    return arg.meta.get("example_value") if isinstance(arg, Node) else arg


@overload
def hint_of(number: int | torch.SymInt) -> int: ...
@overload
def hint_of(number: object) -> object: ...
def hint_of(number: object) -> object:
    """A number's value in the call being traced. Reading it adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def is_specialised(value: object) -> bool:
    """Whether it is a symbolic number that tracing has fixed to one value."""
    return isinstance(value, SYMBOLIC) and bool(value.node.expr.is_number)


def is_plain(value: object) -> bool:
    """Whether it is a number or an ordinary strided tensor, with no data-dependent size.

    Tensor subclasses, and sparse, nested and `torch.func` tensors, are not plain.
    """
    if isinstance(value, torch.Tensor):
        if type(value) is not FakeTensor or value.layout != torch.strided or value.is_nested:
            return False
    elif not isinstance(value, SYMBOLIC):
        return isinstance(value, (int, float))
    return not has_free_unbacked_symbols(value)


def invoke(target: Target, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Calls a node's target: a function, or the name of a method of the first argument."""
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def same_sizes(a: Sequence[object], b: Sequence[object]) -> bool:
    """Whether two lists of sizes agree for every input that the graph accepts."""
    return len(a) == len(b) and all(
        isinstance(m, (int, torch.SymInt)) and statically_known_true(m == n)
        for m, n in zip(a, b, strict=True)
    )


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the shapes agree, and the strides of every axis that has more than one element."""
    return same_sizes(a.shape, b.shape) and all(
        statically_known_true(size == 1) or statically_known_true(m == n)
        for size, m, n in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def slices_last_axis(x: torch.Tensor, index: object, start: int, stop: int, step: int = 1) -> bool:
    """Whether `x[index]` is written as `x[..., start:stop:step]`, or with their defaults."""
    *leading, last = index if isinstance(index, tuple) else (index,)
    if not isinstance(last, slice) or leading not in ([...], [slice(None)] * (x.dim() - 1)):
        return False
    bounds = zip((last.start, last.stop, last.step), (0, x.shape[-1], 1), strict=True)
    given = [default if bound is None else value_of(bound) for bound, default in bounds]
    return same_sizes(given, (start, stop, step))


def _literal(arg: Argument) -> Argument:
    """Replaces a node by its value, if it is a symbolic number that tracing has specialised."""
    number = value_of(arg)
    return number.node.hint if is_specialised(number) else arg


def _axis(x: Argument, dim: Argument) -> Argument:
    """`dim` as a negative index. A list of one axis is unwrapped."""
    if isinstance(dim, (list, tuple)) and len(dim) == 1:
        dim = _literal(dim[0])
    tensor = value_of(x)
    if isinstance(dim, int) and dim >= 0 and isinstance(tensor, torch.Tensor):
        return dim - tensor.dim()
    return dim


def _unary(input: Argument) -> Arguments:
    return (input,)


def _binary(input: Argument, other: Argument) -> Arguments:
    return input, other


def _reduction(input: Argument, dim: Argument, keepdim: Argument = False) -> Arguments:
    return input, _axis(input, dim), keepdim


def _join(tensors: Sequence[Node], dim: Argument = 0) -> Arguments:
    return *tensors, _axis(tensors[0], dim)


def _stack(tensors: Sequence[Node], dim: int = 0) -> Arguments:
    return *tensors, dim - value_of(tensors[0]).dim() - 1 if dim >= 0 else dim


def _transpose(input: Argument, dim0: Argument = -2, dim1: Argument = -1) -> Arguments:
    first, second = _axis(input, dim0), _axis(input, dim1)
    is_reversed = isinstance(first, int) and isinstance(second, int) and first > second
    return (input, second, first) if is_reversed else (input, first, second)


def _unsqueeze(input: Node, dim: int) -> Arguments:
    return input, dim - value_of(input).dim() - 1 if dim >= 0 else dim


def _conv1d(
    input: Argument,
    weight: Argument,
    bias: Argument = None,
    stride: Argument = 1,
    padding: Argument = 0,
    dilation: Argument = 1,
    groups: Argument = 1,
) -> Arguments:
    options = (x[0] if isinstance(x, (list, tuple)) else x for x in (stride, padding, dilation))
    return input, weight, bias, *options, groups


def _cross_entropy(
    input: Argument,
    target: Argument,
    weight: Argument = None,
    size_average: Argument = None,
    ignore_index: Argument = -100,
    reduce: Argument = None,
    reduction: Argument = "mean",
    label_smoothing: Argument = 0.0,
) -> Arguments:
    if size_average is not None or reduce is not None:
        raise TypeError("size_average and reduce override reduction")
    return input, target, weight, reduction, ignore_index, label_smoothing


def _attention(
    query: Argument,
    key: Argument,
    value: Argument,
    attn_mask: Argument = None,
    dropout_p: Argument = 0.0,
    is_causal: Argument = False,
    scale: Argument = None,
    enable_gqa: Argument = False,
) -> Arguments:
    return query, key, value, attn_mask, dropout_p, is_causal, scale


# Each signature lists only the arguments that the finders understand. A call with any other
# (`alpha=`, `out=`, `rounding_mode=`) fails to bind, and so matches nothing.
_SIGNATURES: dict[str, Callable[..., Arguments]] = {
    **dict.fromkeys(("neg", "rsqrt", "sqrt", "square", "sigmoid", "tanh", "contiguous"), _unary),
    **dict.fromkeys(("add", "add_", "sub", "sub_", "mul", "div", "div_"), _binary),
    **dict.fromkeys(("gt", "lt", "getitem", "matmul", "copy_"), _binary),
    **dict.fromkeys(("sum", "mean"), _reduction),
    **dict.fromkeys(
        ("masked_fill", "masked_fill_"), lambda input, mask, value: (input, mask, value)
    ),
    # For these, the finder reads the result's dtype or shape.
    **dict.fromkeys(("cast", "reshape", "expand"), lambda input, *args, **kwargs: (input,)),
    "cat": _join,
    "chunk": lambda input, chunks, dim=0: (input, chunks, _axis(input, dim)),
    "clamp": lambda input, min=None, max=None: (input, min, max),
    "conv1d": _conv1d,
    "cross_entropy": _cross_entropy,
    "flatten": lambda input, start_dim=0, end_dim=-1: (
        input,
        _axis(input, start_dim),
        _axis(input, end_dim),
    ),
    "gelu": lambda input, approximate="none": (input, approximate),
    "linear": lambda input, weight, bias=None: (input, weight, bias),
    "pow": lambda input, exponent: (input, exponent),
    "repeat_interleave": lambda input, repeats, dim=None: (
        input,
        _axis(input, dim) if isinstance(repeats, int) else None,
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        input,
        len(normalized_shape),
        weight,
        eps,
    ),
    "scaled_dot_product_attention": _attention,
    "silu": lambda input, inplace=False: (input, inplace),
    # `dtype` is dropped, since the finder compares the result's dtype with the input's.
    "softmax": lambda input, dim, _stacklevel=3, dtype=None: (input, _axis(input, dim)),
    "split": lambda input, sizes, dim=0: (input, sizes, _axis(input, dim)),
    "stack": _stack,
    "transpose": _transpose,
    "unbind": lambda input, dim=0: (input, _axis(input, dim)),
    "unsqueeze": _unsqueeze,
}

_METHODS = (
    {name: name for name in _SIGNATURES}
    | dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16"), "cast")
    | dict.fromkeys(("view", "unflatten"), "reshape")
    | {"t": "transpose"}
)

_FUNCTIONS: dict[Target, str] = {
    getattr(module, name): name
    for module in (torch, F, operator)
    for name in _SIGNATURES
    if hasattr(module, name)
} | {
    operator.iadd: "add_",
    operator.isub: "sub_",
    operator.itruediv: "div_",
    operator.truediv: "div",
    torch.concat: "cat",
}


def _swaps_last_axes(node: Node) -> bool:
    """Whether the node is `transpose(-2, -1)` written as `.mT`, `.T` or `permute`."""
    if node.target is getattr:
        return node.args[1] == "mT" or (node.args[1] == "T" and value_of(node).dim() == 2)
    return node.target == "permute" and node.args[1:] in ((0, 2, 1), ((0, 2, 1),))


def operation_of(node: Argument) -> str | None:
    """The normalised name of the node's operation, or None if no finder uses it."""
    if not isinstance(node, Node):
        return None
    if _swaps_last_axes(node):
        return "transpose"
    if node.op == "call_method":
        return _METHODS.get(str(node.target))
    return _FUNCTIONS.get(node.target) if node.op == "call_function" else None


def parse(node: Argument, name: str) -> Arguments | None:
    """The arguments of `node`, defaults included, if it is a call of `name`."""
    if not isinstance(node, Node) or operation_of(node) != name:
        return None
    args = [_literal(arg) for arg in node.args[: 1 if _swaps_last_axes(node) else None]]
    kwargs = {key: _literal(arg) for key, arg in node.kwargs.items()}
    try:
        return _SIGNATURES[name](*args, **kwargs)
    except TypeError:
        return None
