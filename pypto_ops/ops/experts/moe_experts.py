"""A mixture of experts: each token through its chosen gated MLPs, and their weighted sum."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.autograd import backward_of_reference
from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.experts._experts import (
    ALPHA,
    Mixture,
    backward_reference,
    checked_inner,
    gated,
    reference,
)
from pypto_ops.ops.products.quantized_linear import clear_of_ties, is_near_tie
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_factor,
    check_float,
    check_grad,
    check_not_negative,
    check_shape,
)
from pypto_ops.ops.shared.workloads import HIDDEN


def _backward(
    needs: Sequence[bool], grad: Tensor, x: Tensor, experts: Tensor, weights: Tensor, *rest: Any
) -> Args:
    mixture, wanted = Mixture(*rest), Mixture(*needs[3:])  # type: ignore[arg-type]
    if wanted.gate_up_scale or wanted.down_scale:
        return backward_of_reference(_moe_experts, needs, grad, x, experts, weights, *rest)
    frozen = mixture.down_scale is not None or not (wanted.gate_up or wanted.down)
    op = _bias_backward if wanted.gate_up_bias or wanted.down_bias else _moe_experts_backward
    grad_x, grad_weights, *others = op(
        grad, x, experts, weights, mixture.gate_up, mixture.down, frozen, *mixture[2:]
    )
    grads = dict(zip(("gate_up", "down", "gate_up_bias", "down_bias"), others, strict=False))
    if frozen:
        del grads["gate_up"], grads["down"]
    return grad_x, None, grad_weights, *map(grads.get, Mixture._fields)


def _fake(
    x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, limit: float | None,
    activation: str, gate_up_scale: Tensor | None, gate_up_zero_point: Tensor | None,
    gate_up_bias: Tensor | None, gate_up_input_scale: Tensor | None, down_scale: Tensor | None,
    down_zero_point: Tensor | None, down_bias: Tensor | None, down_input_scale: Tensor | None,
    quantize_input: bool, interleaved: bool, alpha: float, expert_parallel: bool,
) -> Tensor:  # fmt: skip
    mixture = Mixture(
        gate_up, down, limit, activation, gate_up_scale, gate_up_zero_point, gate_up_bias,
        gate_up_input_scale, down_scale, down_zero_point, down_bias, down_input_scale,
        quantize_input, interleaved, alpha, expert_parallel,
    )  # fmt: skip
    check_float(x, "x")
    check_dtype(experts, "experts", torch.int64)
    check_float(weights, "weights")
    check(x.dim() >= 1, lambda: "x must have shape [..., hidden], got []")
    check(experts.dim() >= 1, lambda: "experts must have shape [..., top_k], got []")
    check_shape(experts, "experts", (*x.shape[:-1], experts.shape[-1]))
    check_shape(weights, "weights", experts.shape)
    checked_inner(x, mixture.stacks, ("gate_up_", "down_"), ("gate_up", "down"), quantize_input)
    check(not quantize_input or down_scale is not None, lambda: "quantize_input needs scales")
    check(
        activation in ("silu", "gelu_tanh", "swiglu_oai"),
        lambda: f'activation must be "silu", "gelu_tanh" or "swiglu_oai", got "{activation}"',
    )
    if limit is not None:
        check(activation != "gelu_tanh", lambda: 'limit is not for the activation "gelu_tanh"')
        check_not_negative(limit, "limit")
    check_factor(alpha, "alpha")
    return x.new_empty(x.shape)


def _backward_fake(
    grad: Tensor, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor,
    frozen: bool, limit: float | None, activation: str, gate_up_scale: Tensor | None,
    gate_up_zero_point: Tensor | None, gate_up_bias: Tensor | None,
    gate_up_input_scale: Tensor | None, down_scale: Tensor | None, down_zero_point: Tensor | None,
    down_bias: Tensor | None, down_input_scale: Tensor | None, quantize_input: bool,
    interleaved: bool, alpha: float, expert_parallel: bool, *, biases: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    mixture = Mixture(
        gate_up, down, limit, activation, gate_up_scale, gate_up_zero_point, gate_up_bias,
        gate_up_input_scale, down_scale, down_zero_point, down_bias, down_input_scale,
        quantize_input, interleaved, alpha, expert_parallel,
    )  # fmt: skip
    check_grad(grad, "grad", _fake(x, experts, weights, *mixture))
    check(frozen or down.dtype == x.dtype, lambda: "frozen must be True for quantised experts")
    count = 0 if frozen else down.shape[0]
    shapes = [x.shape, *((count, *stack.shape[1:]) for stack in (gate_up, down))]
    shapes += [stack.shape[:2] for stack in (gate_up, down) if biases]
    grad_x, *others = (x.new_empty(shape) for shape in shapes)
    return grad_x, weights.new_empty(weights.shape), *others


def _product_flops(x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, *_: Any) -> int:
    """One of the gate, up and down products."""
    return experts.numel() * gate_up.shape[1] * x.shape[-1]


def _backward_flops(
    grad: Tensor, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor,
    frozen: bool, *_: Any,
) -> int:  # fmt: skip
    """Gate and up again, then the gradients of each product's input and of its matrix."""
    return (5 if frozen else 8) * _product_flops(x, experts, weights, gate_up)


def make_layer(
    make: Maker, *tokens: int, count: int = 5, hidden: int = 48, inner: int = 32, top_k: int = 2
) -> Args:
    return (
        make(*tokens, hidden),
        make(*tokens, count, dtype=torch.float32).topk(top_k).indices,
        make(*tokens, top_k),
        make(count, 2 * inner, hidden) / math.sqrt(hidden),
        make(count, hidden, inner) / math.sqrt(inner),
    )


def make_stack(
    make: Maker, form: Callable[[Maker, int, int], blocks.Projection], count: int, *shape: int
) -> blocks.Projection:
    columns = zip(*(form(make, *shape).parts for _ in range(count)), strict=True)
    stacked: Any = (None if parts[0] is None else torch.stack(parts) for parts in columns)
    return blocks.Projection(*stacked)


def make_mixture(
    make: Maker, form: Callable[[Maker, int, int], blocks.Projection], *tokens: int,
    count: int = 5, hidden: int = 64, inner: int = 32, top_k: int = 2, **options: Any,
) -> Args:  # fmt: skip
    """As `make_layer`, for experts of any form. `options` are further arguments of the op."""
    shapes = (2 * inner, hidden), (hidden, inner)
    stacks = (make_stack(make, form, count, *shape) for shape in shapes)
    inputs = make_layer(make, *tokens, count=count, hidden=hidden, inner=1, top_k=top_k)[:3]
    return *inputs, *Mixture.of(*stacks, **options)


def make_gpt_oss(make: Maker, *tokens: int, **sizes: Any) -> Args:
    form = partial(blocks.make_plain, bias=True)
    options: dict[str, Any] = {"limit": 1.5, "activation": "swiglu_oai", "interleaved": True}
    x, experts, weights, *rest = make_mixture(make, form, *tokens, **sizes, **options)
    return x, experts, weights, *(stack.mT.contiguous().mT for stack in rest[:2]), *rest[2:]


def _with_int8_inputs(make: Maker, form: Any, tokens: int) -> Args:
    """Only the tokens whose activations get the same levels however they are rounded in fp32."""
    x, experts, weights, *rest = make_mixture(make, form, tokens, quantize_input=True)
    x, mixture = clear_of_ties(x), Mixture(*rest)
    is_clear = torch.ones(tokens, dtype=torch.bool)
    pairs = zip(*(stack.by_expert() for stack in mixture.stacks), strict=True)
    for expert, (gate_up, down) in enumerate(pairs):
        gate, up = gate_up.reference(x.double(), True).chunk(2, -1)
        hidden = gated(gate, up, None, "silu")
        has_tie = is_near_tie(hidden, down.input_scale, ulps=256).any(-1)
        is_clear &= ~(has_tie & (experts == expert).any(-1))
    return x[is_clear], experts[is_clear], weights[is_clear], *rest


def _samples(make: Maker) -> Iterator[Args]:
    yield make_layer(make, make.size(3, 12))
    yield make_layer(make, 1, 2)
    x, experts, *rest = make_layer(make, make.size(65, 80))
    yield x, torch.full_like(experts, 3), *rest
    odd = make_layer(
        make, make.size(1, 9), hidden=make.size(1, 15), inner=make.size(1, 40), top_k=3
    )
    yield make.falls_back(*odd, 0.75)
    yield make.falls_back(*odd, None, "gelu_tanh")
    yield make_layer(make, 0)
    yield make_gpt_oss(make, make.size(3, 12), hidden=48)
    x, experts, weights, *rest = make_layer(make, make.size(3, 12), count=6)
    shared = Mixture(rest[0][:5], rest[1][:5], expert_parallel=True)
    yield x, experts, weights, *shared
    yield make_mixture(make, blocks.make_int4, 1)
    yield make_mixture(make, blocks.make_fp8, make.size(3, 12))
    # The rounding is a staircase, whose differences in fp64 are not the straight-through gradient.
    if make.dtype != torch.float64:
        yield _with_int8_inputs(make, blocks.make_int8, 40)
        yield _with_int8_inputs(make, blocks.make_static_int8, 10)
    if make.long:
        x, experts, *rest = make_layer(make, 390)
        yield x, experts.clamp(2, 3).where(experts != 3, 2), *rest


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x, experts, weights, gate_up, down = make_layer(make, 3)
    yield "x", (x.int(), experts, weights, gate_up.int(), down.int())
    yield "x", (make(), experts, weights, gate_up, down)
    yield "experts", (x, experts.float(), weights, gate_up, down)
    yield "experts", (x, experts[:2], weights[:2], gate_up, down)
    yield "weights", (x, experts, weights[:, :1], gate_up, down)
    yield "weights", (x, experts, experts, gate_up, down)
    yield "gate_up", (x, experts, weights, gate_up[:4], down)
    yield "gate_up", (x, experts, weights, gate_up[:, :32], down)
    yield "gate_up", (x, experts, weights, gate_up.int(), down)
    yield "down", (x, experts, weights, gate_up, down.mT)
    yield "down", (x, experts, weights, gate_up, down[:0])
    yield "limit", (x, experts, weights, gate_up, down, -1.0)
    yield "limit", (x, experts, weights, gate_up, down, 1.0, "gelu_tanh")
    yield "activation", (x, experts, weights, gate_up, down, None, "relu")
    names = "x", "experts", "weights", *Mixture._fields
    good = dict(zip(names, make_mixture(make, blocks.make_int4, 3), strict=True))
    yield from blocks.spoilt(
        good | {"gate_up_bias": make(5, 64), "down_bias": make(5, 64)},
        {"down_scale": None},
        {"down": good["down"][..., :2], "down_zero_point": None},
        {"gate_up_scale": good["gate_up_scale"][:4]},
        {"gate_up_zero_point": good["gate_up_zero_point"][:4]},
        {"down_bias": make(5, 32)},
        {"quantize_input": True},
        {"down_input_scale": make(5)},
        {"alpha": 0.0},
    )
    int8 = make_mixture(make, blocks.make_int8, 3, quantize_input=True, down_input_scale=make(4))
    yield "down_input_scale", int8
    yield "quantize_input", (x, experts, weights, *Mixture(gate_up, down, quantize_input=True))


_INPUTS = "... _, ... _, ... _, _ _ _, _ _ _" + ", _ _ _, _ _ _, _ _, _" * 2
_OPTIONS = ", ".join(
    f"Tensor? {stack}_{part}=None" for stack in ("gate_up", "down") for part in blocks.PARTS[1:]
) + (
    f", bool quantize_input=False, bool interleaved=False, float alpha={ALPHA},"
    " bool expert_parallel=False"
)


def _define_backward(name: str, biases: bool) -> Any:
    return define_op(
        f"pypto::_{name}(Tensor grad, Tensor x, Tensor experts, Tensor weights, Tensor gate_up,"
        f" Tensor down, bool frozen, float? limit, str activation, {_OPTIONS})"
        f" -> (Tensor, Tensor, Tensor, Tensor{', Tensor, Tensor' * biases})",
        reference=partial(backward_reference, biases=biases),
        npu=host_wrapper("experts.moe_experts_backward", name),
        fake=partial(_backward_fake, biases=biases),
        axes=f"... _, {_INPUTS} -> ... _, ... _, _ _ _, _ _ _{', _ _, _ _' * biases}",
        flops=_backward_flops,
    )


_moe_experts_backward = _define_backward("moe_experts_backward", biases=False)
_bias_backward = _define_backward("moe_experts_bias_backward", biases=True)

_moe_experts = define_op(
    "pypto::moe_experts(Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down,"
    f' float? limit=None, str activation="silu", {_OPTIONS}) -> Tensor',
    reference=reference,
    npu=host_wrapper("experts.moe_experts", "moe_experts"),
    fake=_fake,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_INPUTS} -> ... _",
    autocast=("x", "gate_up", "down", "gate_up_bias", "down_bias"),
    flops=lambda *args: 3 * _product_flops(*args),
    workload=lambda make: make_layer(make, 1, count=8, hidden=HIDDEN, inner=HIDDEN // 2, top_k=4),
)
