"""`F.linear`, at the speed of memory for the few rows of decoding."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.shared.common import check, check_dtype, check_float, check_shape
from pypto_ops.ops.shared.workloads import HIDDEN


def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_float(x, "x")
    check_dtype(weight, "weight", x.dtype)
    check(
        weight.dim() == 2,
        lambda: f"weight must have shape [out_features, in_features], got {list(weight.shape)}",
    )
    check(
        x.dim() >= 1 and x.shape[-1] == weight.shape[1],
        lambda: f"x must have shape [..., {weight.shape[1]}] to match weight, got {list(x.shape)}",
    )
    if bias is not None:
        check_dtype(bias, "bias", x.dtype)
        check_shape(bias, "bias", weight.shape[:1])
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _save(x: Tensor, weight: Tensor, bias: Tensor | None) -> Args:
    """Like ATen, keeps no activation for a frozen weight."""
    return x if weight.requires_grad else None, weight if x.requires_grad else None


def flatten_tokens(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def gradients(needs: Sequence[bool], grad: Tensor, x: Tensor, weight: Tensor) -> Args:
    # On the CPU the op has the faster product; its NPU kernel would have to copy a transpose.
    product = torch.ops.pypto.linear if grad.is_cpu else F.linear
    rows = flatten_tokens(grad)
    return (
        product(grad, weight.t()) if needs[0] else None,
        product(rows.t(), flatten_tokens(x).t()) if needs[1] else None,
        rows.sum(0) if needs[2] else None,
    )


def _samples(make: Maker) -> Iterator[Args]:
    size, features = make.size(1, 100), make.size(1, 70)
    yield make(1, 1, size), make(features, size)
    yield make(2, make.size(1, 8), 48), make(21, 48), make(21)
    yield make(5), make(3, 5), make(3)
    yield make(make.size(65, 80), 9), make(5, 9), make(5)
    yield make(0, 4), make(3, 4)
    yield make.falls_back(make(2, 0), make(3, 0), make(3))
    if make.long:
        yield make(70, 9), make(300, 9), make(300)
        yield make(33, 9), make(16700, 9), make(16700)  # A vocabulary's long steps.
        yield make(2, 16400), make(5, 16400) / 128  # Rows that are summed from parts.


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    yield "x", (make(2, 4, dtype=torch.int32), make(3, 4, dtype=torch.int32))
    yield "x", (make(2, 5), make(3, 4))
    yield "x", (make(), make(3, 1))
    yield "weight", (make(2, 4), make(4))
    yield "weight", (make(2, 4), make(3, 4, dtype=torch.int32))
    yield "bias", (make(2, 4), make(3, 4), make(4))
    yield "bias", (make(2, 4), make(3, 4), make(3, dtype=torch.int32))


define_op(
    "pypto::linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
    reference=reference,
    npu=host_wrapper("products.linear", "linear"),
    fake=fake,
    save=_save,
    backward=gradients,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... i, o i, +o -> ... o",
    autocast=("x", "weight", "bias"),
    flops=lambda x, weight, bias: 2 * x.numel() * weight.shape[0],
    workload=lambda make: (make(1, HIDDEN), make(3 * HIDDEN, HIDDEN)),
)
