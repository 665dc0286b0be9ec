"""The arguments of `moe_experts` that describe its experts, their checks and their maths."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops.ops.decoding._blocks import Projection, check_like
from pypto_ops.ops.pointwise import geglu, swiglu
from pypto_ops.ops.products._quantized import round_tokens
from pypto_ops.ops.shared.common import check, silu_slope, widen

# What gpt-oss multiplies the gate by inside its sigmoid.
ALPHA = 1.702


class Mixture(NamedTuple):
    """The op's arguments after `weights`, by their names in its schema."""

    gate_up: Tensor
    down: Tensor
    limit: float | None = None
    activation: str = "silu"
    gate_up_scale: Tensor | None = None
    gate_up_zero_point: Tensor | None = None
    gate_up_bias: Tensor | None = None
    gate_up_input_scale: Tensor | None = None
    down_scale: Tensor | None = None
    down_zero_point: Tensor | None = None
    down_bias: Tensor | None = None
    down_input_scale: Tensor | None = None
    quantize_input: bool = False
    interleaved: bool = False
    alpha: float = ALPHA
    expert_parallel: bool = False

    @classmethod
    def of(cls, gate_up: Projection, down: Projection, **options: Any) -> "Mixture":
        rest = *gate_up.parts[1:], *down.parts[1:]
        return cls(gate_up.weight, down.weight, None, "silu", *rest)._replace(**options)

    @property
    def stacks(self) -> tuple[Projection, Projection]:
        return Projection(self.gate_up, *self[4:8]), Projection(self.down, *self[8:12])

    @property
    def inner(self) -> int:
        return self.gate_up.shape[1] // 2

    @property
    def gating(self) -> tuple[float | None, str, float]:
        """The last arguments of `gated`."""
        return self.limit, self.activation, self.alpha

    def gate_and_up(self, both: Tensor) -> Sequence[Tensor]:
        if self.interleaved:
            return both.unflatten(-1, (self.inner, 2)).unbind(-1)
        return both.split([self.inner] * 2, -1)

    def joined(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack([gate, up], -1 if self.interleaved else -2).flatten(-2)


def checked_inner(
    x: Tensor,
    stacks: Sequence[Projection],
    prefixes: Sequence[str],
    names: Sequence[str],
    quantize_input: bool,
) -> int:
    """Checks the two stacks, whose weights have `names`, and returns the experts' inner size."""
    (gate_up, down), hidden = stacks, x.shape[-1]
    layouts = "2 * inner, hidden", "hidden, inner"
    for stack, name, layout in zip(stacks, names, layouts, strict=True):
        if stack.weight.dim() != 3 or stack.weight.shape[0] == 0:
            raise RuntimeError(
                f"{name} must have shape [experts, {layout}], with at least one expert, "
                f"got {list(stack.weight.shape)}"
            )
    check(
        (gate_up.scale is None) == (down.scale is None),
        lambda: f"{prefixes[0]}scale and {prefixes[1]}scale must both be given, or neither",
    )
    count, _, inner = down.weight.shape
    if down.weight.dtype == torch.int32:
        inner = gate_up.weight.shape[1] // 2
    for index, shape in ((1, [count, hidden, inner]), (0, [count, 2 * inner, hidden])):
        stack, prefix, name = stacks[index], prefixes[index], names[index]
        found = stack.checked_shape(prefix, name, x.dtype, shape[2], quantize_input)
        if found != shape:
            raise RuntimeError(f"{name} must hold values of shape {shape}, got {found}")
        if stack.bias is not None:
            check_like(stack.bias, f"{prefix}bias", x.dtype, shape[:2])
    return inner


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    gate, up = widen(gate), widen(up)
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def gated(
    gate: Tensor, up: Tensor, limit: float | None, activation: str, alpha: float = ALPHA
) -> Tensor:
    if activation == "silu":
        return swiglu.reference(gate, up, limit)
    if activation == "swiglu_oai":
        g, u = _clamped(gate, up, limit)
        return (g * (alpha * g).sigmoid() * (u + 1)).to(gate.dtype)
    return geglu.reference(gate, up, "tanh" if activation == "gelu_tanh" else "none")


def _gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None, activation: str, alpha: float
) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        return swiglu.backward_reference(grad, gate, up, limit)
    if activation == "gelu_tanh":
        return geglu.backward_reference(grad, gate, up, "tanh")
    g, u = _clamped(gate, up, limit)
    for_gate, for_up = grad * silu_slope(alpha * g) * (u + 1), grad * g * (alpha * g).sigmoid()
    if limit is not None:
        for_gate, for_up = for_gate.where(g == gate, 0), for_up.where(u == up, 0)
    return for_gate.to(gate.dtype), for_up.to(up.dtype)


class _Groups:
    """Groups the rows of a `[..., top_k, size]` tensor by their experts. Those of other ranks'
    experts form a last group, whose results are zeros.

    `torch.func` takes no shape that depends on values. There, every expert gets all the rows, with
    zeros for those of the others.
    """

    def __init__(self, experts: Tensor, mixture: Mixture) -> None:
        self.shape, flat = experts.shape, experts.flatten()
        self.count = mixture.down.shape[0]
        self.is_own = experts != self.count if mixture.expert_parallel else None
        groups, self.masks = self.count + mixture.expert_parallel, None
        if torch._C._are_functorch_transforms_active():
            self.masks = torch.eye(groups, dtype=torch.bool, device=flat.device)
            self.masks = self.masks.index_select(1, flat)[: self.count, :, None]
            return
        outside = flat[(flat < 0) | (flat >= groups)]
        check(
            not len(outside),
            lambda: f"experts must be from 0 to {groups - 1}, got {int(outside[0])}",
        )
        self.order = flat.argsort(stable=True)
        self.sizes = flat.bincount(minlength=self.count + 1).tolist()

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        rows = rows.expand(*self.shape, -1).flatten(0, -2)
        if self.masks is None:
            return rows[self.order].split(self.sizes)[: self.count]
        return [rows.where(mask, 0) for mask in self.masks]

    def own(self, values: Tensor) -> Tensor:
        """A value for each slot, with zeros for other ranks' experts."""
        return values if self.is_own is None else values.where(self.is_own, 0)

    def apply(
        self, function: Callable[[Projection, Tensor], Tensor], stack: Projection, rows: Tensor
    ) -> Tensor:
        """The function of each row and its expert's part of the stack."""
        parts = list(map(function, stack.by_expert(), self.split(rows)))
        size = parts[0].shape[1]
        if self.masks is None:
            others = parts[0].new_zeros(self.sizes[-1], size)
            results = torch.cat([*parts, others])[self.order.argsort()]
        else:
            results = torch.stack(parts).where(self.masks, 0).sum(0)
        return results.reshape(*self.shape, size)

    def pull(self, stack: Projection, grads: Tensor, size: int) -> Tensor:
        """The gradients of the inputs of a stack's products, which have `size` elements."""
        return self.apply(lambda one, part: part @ one.dense(size, part.dtype), stack, grads)

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, the sum of its rows' outer products."""
        pairs = zip(self.split(left), self.split(right), strict=True)
        return torch.stack([a.T @ b for a, b in pairs])

    def sums(self, rows: Tensor) -> Tensor:
        return torch.stack([part.sum(0) for part in self.split(rows)])


def mix_experts(x: Tensor, experts: Tensor, weights: Tensor, mixture: Mixture) -> Tensor:
    groups, (gate_up, down) = _Groups(experts, mixture), mixture.stacks
    product = partial(Projection.reference, quantize_input=mixture.quantize_input)
    gate, up = mixture.gate_and_up(groups.apply(product, gate_up, x[..., None, :]))
    results = widen(groups.apply(product, down, gated(gate, up, *mixture.gating)))
    return (results * groups.own(weights).to(results.dtype)[..., None]).sum(-2).to(x.dtype)


def reference(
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
    return mix_experts(x, experts, weights, mixture)


def _dot_with_bias(layer: Any, rows: Tensor) -> Tensor:
    return (rows * layer.bias).sum(1, keepdim=True)


def backward_reference(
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
    grad, rows = grad[..., None, :], x[..., None, :]
    groups, (widening, narrowing) = _Groups(experts, mixture), mixture.stacks
    product = partial(Projection.reference, quantize_input=mixture.quantize_input)
    gate, up = mixture.gate_and_up(groups.apply(product, widening, rows))
    hidden = widen(gated(gate, up, *mixture.gating))
    pulled = widen(groups.pull(narrowing, grad, mixture.inner))
    shares = groups.own(weights).to(hidden.dtype)[..., None]
    grad_both = mixture.joined(*_gate_gradients(pulled * shares, gate, up, *mixture.gating))
    if mixture.quantize_input:
        hidden = groups.apply(
            lambda one, part: round_tokens(part, one.input_scale), narrowing, hidden
        )
    grad_weights = (pulled * hidden).sum(-1)
    if narrowing.bias is not None:
        dots = groups.apply(_dot_with_bias, narrowing, widen(grad))
        grad_weights = grad_weights + dots[..., 0]
    if frozen:
        matrices = [x.new_empty(0, *stack.shape[1:]) for stack in (gate_up, down)]
    else:
        weighted = (hidden * shares).to(x.dtype)
        matrices = [groups.outer_sums(grad_both, rows), groups.outer_sums(grad, weighted)]
    grad_x = widen(groups.pull(widening, grad_both, x.shape[-1])).sum(-2).to(x.dtype)
    of_biases = (groups.sums(grad_both), groups.sums(grad * shares).to(x.dtype)) if biases else ()
    return grad_x, groups.own(grad_weights).to(weights.dtype), *matrices, *of_biases
