"""A linear layer, plain or quantised, with a LoRA adapter beside it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.products import linear, quantized_linear
from pypto_ops.ops.products.linear import flatten_tokens
from pypto_ops.ops.products.quantized_linear import clear_of_ties, make_weight
from pypto_ops.ops.shared.common import check, check_dtype, check_grad, check_shape, widen
from pypto_ops.ops.shared.workloads import HIDDEN, ROWS


class Layer(NamedTuple):
    """The op's arguments."""

    x: Tensor
    weight: Tensor
    lora_a: Tensor
    lora_b: Tensor
    bias: Tensor | None
    scaling: float
    keep: Tensor | None
    scale: Tensor | None
    zero_point: Tensor | None
    bits: int
    quantize_input: bool

    def quantized(self) -> tuple[Any, ...]:
        """The arguments of `quantized_linear`."""
        return self.x, self.weight, self.scale, self.zero_point, self.bias, *self[-2:]

    def kept(self, rows: Tensor) -> Tensor:
        return rows if self.keep is None else rows.where(self.keep, 0)


def reference(
    x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None, scaling: float,
    keep: Tensor | None, scale: Tensor | None, zero_point: Tensor | None, bits: int,
    quantize_input: bool,
) -> Tensor:  # fmt: skip
    layer = Layer(
        x, weight, lora_a, lora_b, bias, scaling, keep, scale, zero_point, bits, quantize_input
    )
    if scale is None:
        base = F.linear(x, weight, bias)
    else:
        base = quantized_linear.reference(*layer.quantized())
    low = F.linear(layer.kept(x).to(lora_a.dtype), lora_a)
    return (base + F.linear(low, lora_b) * scaling).to(base.dtype)


def _backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None,
    scaling: float, keep: Tensor | None, scale: Tensor | None, zero_point: Tensor | None, bits: int,
    quantize_input: bool, with_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    layer = Layer(
        x, weight, lora_a, lora_b, bias, scaling, keep, scale, zero_point, bits, quantize_input
    )
    a, b = widen(lora_a), widen(lora_b)
    rows, grad_low = flatten_tokens(widen(layer.kept(x))), widen(grad) @ b * scaling
    grad_a = flatten_tokens(grad_low).T @ rows
    grad_b = flatten_tokens(widen(grad)).T @ (rows @ a.T) * scaling
    grad_x = x[..., :0].clone()
    if with_input:
        if scale is None:
            grad_x = grad @ weight
        else:
            stored = weight, scale, zero_point, bits
            grad_x = quantized_linear.backward_reference(grad, *stored)
        grad_x = (grad_x + layer.kept(grad_low @ a)).to(x.dtype)
    return grad_x, grad_a.to(lora_a.dtype), grad_b.to(lora_a.dtype)


def _fake(
    x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None, scaling: float,
    keep: Tensor | None, scale: Tensor | None, zero_point: Tensor | None, bits: int,
    quantize_input: bool,
) -> Tensor:  # fmt: skip
    layer = Layer(
        x, weight, lora_a, lora_b, bias, scaling, keep, scale, zero_point, bits, quantize_input
    )
    a = lora_a
    if scale is None:
        check(zero_point is None, lambda: "zero_point needs scale")
        check(not quantize_input, lambda: "quantize_input needs scale")
        out = linear.fake(x, weight, bias)
    else:
        out = quantized_linear.fake(*layer.quantized())
    if a.dtype != x.dtype:
        check_dtype(a, "lora_a", torch.promote_types(x.dtype, torch.float32))
    check(
        a.dim() == 2 and a.shape[0] > 0,
        lambda: (
            f"lora_a must have shape [rank, size], with a rank of 1 or more, got {list(a.shape)}"
        ),
    )
    check_shape(a, "lora_a", [a.shape[0], x.shape[-1]])
    check_dtype(lora_b, "lora_b", a.dtype)
    check_shape(lora_b, "lora_b", [out.shape[-1], a.shape[0]])
    limit = torch.finfo(torch.float32).max
    check(-limit <= scaling <= limit, lambda: f"scaling must be finite, got {scaling}")
    if keep is not None:
        check_dtype(keep, "keep", torch.bool)
        check_shape(keep, "keep", x.shape)
    return out


def _backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None,
    scaling: float, keep: Tensor | None, scale: Tensor | None, zero_point: Tensor | None, bits: int,
    quantize_input: bool, with_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    layer = Layer(
        x, weight, lora_a, lora_b, bias, scaling, keep, scale, zero_point, bits, quantize_input
    )
    check_grad(grad, "grad", _fake(*layer))
    shape = *x.shape[:-1], x.shape[-1] if with_input else 0
    return x.new_empty(shape), lora_a.new_empty(lora_a.shape), lora_b.new_empty(lora_b.shape)


def _gradients(needs: Sequence[bool], grad: Tensor, *args: Any) -> Args:
    layer, wanted = Layer(*args), Layer(*needs)  # type: ignore[arg-type]
    grad_x, grad_a, grad_b = _backward(grad, *layer, wanted.x)
    grad_weight = grad_bias = grad_scale = None
    if wanted.weight or wanted.bias:
        of_base = False, needs[1], needs[4]
        _, grad_weight, grad_bias = linear.gradients(of_base, grad, layer.x, layer.weight)
    if wanted.scale:
        stored = layer.weight, layer.scale, layer.zero_point, layer.bits, layer.quantize_input
        grad_scale = quantized_linear.scale_gradient(grad, layer.x, *stored)
    return grad_x, grad_weight, grad_a, grad_b, grad_bias, None, None, grad_scale


def _flops(layer: Layer, bases: int, of_input: int, of_output: int) -> int:
    """The counts are of the GEMMs with the weight, with `lora_a` and with `lora_b`."""
    (features, rank), tokens = layer.lora_b.shape, layer.x.shape[:-1].numel()
    size = layer.x.shape[-1]
    return 2 * tokens * (bases * size * features + rank * (of_input * size + of_output * features))


def make_adapter(
    make: Maker, size: int, features: int, rank: int, is_wide: bool = True
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(make.dtype, torch.float32) if is_wide else make.dtype
    return (make(rank, size) / 4).to(dtype), (make(features, rank) / 2).to(dtype)


def _samples(make: Maker) -> Iterator[Args]:
    size, features = make.size(1, 100), make.size(1, 70)
    x, adapter = make(2, make.size(1, 8), size), make_adapter(make, size, features, 8)
    yield x, make(features, size), *adapter, make(features), 2.0, make(*x.shape, dtype=torch.bool)
    yield make(make.size(65, 80), 9), make(5, 9), *make_adapter(make, 9, 5, 3, False)
    weight, *rest = make_weight(make, 21, 3, 32, bits=4, packed=True)
    yield make(96), weight, *make_adapter(make, 96, 21, 8), None, 0.5, None, *rest, 4
    if make.dtype != torch.float64:  # See the samples of `quantized_linear`.
        (weight, scale, _), x = make_weight(make, 21, 1, 75), clear_of_ties(make(5, 75))
        yield x, weight, *make_adapter(make, 75, 21, 8), None, 0.5, None, scale, None, 8, True
    yield make(0, 4), make(3, 4), *make_adapter(make, 4, 3, 2)
    yield make.falls_back(make(2, 0), make(3, 0), *make_adapter(make, 0, 3, 2), make(3))


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, weight, (a, b) = make(2, 8), make(3, 8), make_adapter(make, 8, 3, 2)
    integers, scale, zero_point = make_weight(make, 3, 1, 8)
    plain = x, weight, a, b, None, 1.0
    yield "x", (x.int(), weight.int(), a, b)
    yield "x", (make(2, 7), weight, a, b)
    yield "weight", (x, weight[0], a, b)
    yield "weight", (x, integers, a, b)
    yield "weight", (*plain, None, scale)
    yield "lora_a", (x, weight, a[0], b)
    yield "lora_a", (x, weight, a[:0], b[:, :0])
    yield "lora_a", (x, weight, a[:, 1:], b)
    yield "lora_a", (x, weight, a.int(), b.int())
    yield "lora_b", (x, weight, a, b.T)
    yield "lora_b", (x, weight, a, b.int())
    yield "bias", (x, weight, a, b, make(4))
    yield "scaling", (x, weight, a, b, None, torch.nan)
    yield "keep", (*plain, make(2, 8))
    yield "keep", (*plain, make(8, dtype=torch.bool))
    yield "scale", (x, integers, a, b, None, 1.0, None, scale[:2])
    yield "zero_point", (*plain, None, None, zero_point)
    yield "quantize_input", (*plain, None, None, None, 8, True)


_backward = define_op(
    "pypto::_lora_linear_backward(Tensor grad, Tensor x, Tensor weight, Tensor lora_a,"
    " Tensor lora_b, Tensor? bias, float scaling, Tensor? keep, Tensor? scale, Tensor? zero_point,"
    " int bits, bool quantize_input, bool with_input) -> (Tensor, Tensor, Tensor)",
    reference=_backward_reference,
    npu=host_wrapper("products.lora_linear", "lora_linear_backward"),
    fake=_backward_fake,
    axes="... _, ... _, _ _, _ _, _ _, _, ... _, _ _, _ _ -> ... _, _ _, _ _",
    flops=lambda grad, *args: _flops(Layer(*args[:-1]), args[-1], 2 + args[-1], 2),
)

define_op(
    "pypto::lora_linear(Tensor x, Tensor weight, Tensor lora_a, Tensor lora_b, Tensor? bias=None,"
    " float scaling=1., Tensor? keep=None, Tensor? scale=None, Tensor? zero_point=None,"
    " int bits=8, bool quantize_input=False) -> Tensor",
    reference=reference,
    npu=host_wrapper("products.lora_linear", "lora_linear"),
    fake=_fake,
    backward=_gradients,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, _ _, _ _, _ _, _, ... _, _ _, _ _ -> ... _",
    autocast=("x", "weight", "bias"),
    flops=lambda *args: _flops(Layer(*args), 1, 1, 1),
    workload=lambda make: (
        make(*ROWS),
        make(HIDDEN, HIDDEN),
        *make_adapter(make, HIDDEN, HIDDEN, 16),
    ),
)
