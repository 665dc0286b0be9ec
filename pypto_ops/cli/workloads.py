"""A call to each op at a small model's size, and what a user would call without this library."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from pypto_ops.core.op import Args, Function, Op, tensors_in
from pypto_ops.testing.maker import Maker, samples

TOKENS, HIDDEN, HEADS, HEAD = 512, 1024, 16, 128
ROWS = (TOKENS, HIDDEN)
FP32 = torch.float32


def _tables(make: Maker) -> Args:
    angles = make(TOKENS, HEAD)
    return angles.cos(), angles.sin()


def _heads(make: Maker, count: int, tokens: int = TOKENS) -> Tensor:
    return make(1, tokens, count, HEAD).transpose(1, 2)


def _delta_step(make: Maker) -> Args:
    """One token: for a prompt the reference is a loop over tokens, which nobody would run."""
    q, k, v = make(3, 1, 1, HEADS, HEAD)
    g, beta = -make(1, 1, HEADS, dtype=FP32).abs(), make(1, 1, HEADS).sigmoid()
    return q, k, v, g, beta, make(1, HEADS, HEAD, HEAD, dtype=FP32), True


_WORKLOADS: dict[str, Callable[[Maker], Args]] = {
    "masked_fill": lambda make: (make(*ROWS), make.mask(*ROWS), -1),
    "masked_fill.Tensor": lambda make: (make(*ROWS), make.mask(*ROWS), make()),
    "masked_fill_gt_": lambda make: (make(*ROWS), 0, 1),
    "axpy": lambda make: (make(*ROWS), make(*ROWS), 0.5),
    "sinkhorn": lambda make: (make(8192, 4, 4, dtype=FP32),),
    "rms_norm": lambda make: (make(*ROWS), make(HIDDEN)),
    "add_rms_norm": lambda make: (make(*ROWS), make(*ROWS), make(HIDDEN)),
    "gated_rms_norm": lambda make: (*make(2, TOKENS * HEADS, HEAD), make(HEAD)),
    "rope": lambda make: (_heads(make, HEADS), *_tables(make)),
    "qk_norm_rope": lambda make: (
        *(_heads(make, HEADS), _heads(make, HEADS // 2)),
        *(make(HEAD), make(HEAD), *_tables(make)),
    ),
    "swiglu": lambda make: tuple(make(2, TOKENS, 3 * HIDDEN)),
    "attention": lambda make: (_heads(make, HEADS, 1), *make(2, 1, HEADS // 2, TOKENS, HEAD)),
    "linear": lambda make: (make(1, HIDDEN), make(3 * HIDDEN, HIDDEN)),
    "gated_delta_rule": _delta_step,
    "causal_conv1d": lambda make: (make(1, *ROWS).mT, make(HIDDEN, 4)),
    "causal_conv1d_update": lambda make: (make(1, HIDDEN, 1), make(1, HIDDEN, 4), make(HIDDEN, 4)),
    "mhc_pre": lambda make: (
        make(TOKENS, 4, HIDDEN),
        *(make(24, 4 * HIDDEN, dtype=FP32) / 64, make(24, dtype=FP32), make(3, dtype=FP32)),
    ),
    "mhc_post": lambda make: (
        *(make(*ROWS), make(TOKENS, 4, HIDDEN)),
        *(make(TOKENS, 4, dtype=FP32), make(TOKENS, 4, 4, dtype=FP32)),
    ),
}
_WORKLOADS |= {
    "masked_fill_": _WORKLOADS["masked_fill"],
    "masked_fill_.Tensor": _WORKLOADS["masked_fill.Tensor"],
    "axpy_": _WORKLOADS["axpy"],
}

# Where torch has a fused op of its own, the reference would be too easy a rival.
_STOCK: dict[str, Function] = {
    "axpy": lambda y, x, alpha, _: y.add(x, alpha=alpha),
    "axpy_": lambda y, x, alpha, _: y.add_(x, alpha=alpha),
    "rms_norm": lambda x, weight, eps, _: F.rms_norm(x, weight.shape, weight, eps),
    "swiglu": lambda gate, up, _: F.silu(gate) * up,
    "attention": lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "causal_conv1d": lambda x, weight, *_: F.silu(
        F.conv1d(x, weight[:, None], padding=3, groups=HIDDEN)[..., :TOKENS]
    ),
}


def workload(op: Op) -> Args:
    """An op that is not listed here gets the largest of its samples."""
    if op.name not in _WORKLOADS:
        every = samples(op, op.dtypes[0])
        return max(every, key=lambda args: sum(tensor.numel() for tensor in tensors_in(args)))
    return op.with_defaults(_WORKLOADS[op.name](Maker(torch.bfloat16)))


def stock_form(op: Op) -> Function:
    """For the arguments of `workload`."""
    return _STOCK.get(op.name, op.reference)
