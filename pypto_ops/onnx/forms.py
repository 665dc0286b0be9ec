"""What is exported where a reference loops in Python over a size or a value of its inputs.

Such a loop becomes ONNX's `Scan`, or a mask, so that one graph serves every length and routing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pypto_ops.core.op import Args, Function, tensors_in, with_tensors
from pypto_ops.ops.attention import _attention_reference as dense
from pypto_ops.ops.decoding import decoder_layers
from pypto_ops.ops.experts._experts import Mixture, gated
from pypto_ops.ops.linear_attention import gated_delta_rule
from pypto_ops.ops.products.linear import flatten_tokens
from pypto_ops.ops.shared.common import widen


def _scan(step: Function, carried: Tensor, stepped: Args, whole: Args = ()) -> Any:
    """The exporter would differentiate a scan over parameters, and fail on its dynamic sizes."""
    return scan_op(step, *([x.detach() for x in group] for group in ([carried], stepped, whole)))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, offsets: Tensor | None, window: int | None, sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:  # fmt: skip
    how = dense.Scoring(is_causal, scale, window, sinks, softcap)
    if offsets is not None:
        return dense.attend_in_one_pass(query, key, value, mask, offsets, how)
    return dense.reference(query, key, value, mask, is_causal, scale, None, window, sinks, softcap)


def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    l2norm: bool, offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    args = g, beta, initial_state, l2norm, offsets
    if statically_known_true(v.shape[1] == 0):  # A scan needs a step.
        return gated_delta_rule.reference(q, k, v, *args)
    *sequences, states = gated_delta_rule._operands(q, k, v, *args)
    if offsets is not None:
        sequences.append(gated_delta_rule._owners(offsets, v))

    def step(states: Tensor, *token: Tensor) -> list[Tensor]:
        owners = token[5:]
        out, state = gated_delta_rule._step(token[:5], states[owners] if owners else states)
        return [states.index_put(owners, state) if owners else state, out]

    states, outs = _scan(step, states, tuple(x.transpose(0, 1) for x in sequences))
    return outs.transpose(0, 1).to(v.dtype), states


def _mix_experts(x: Tensor, experts: Tensor, weights: Tensor, mixture: Mixture) -> Tensor:
    """Each expert multiplies only its own tokens."""
    stacked = tensors_in(mixture)

    def step(total: Tensor, expert: Tensor, *inputs: Tensor) -> Any:
        *own, rows, experts, weights = inputs
        gate_up, down = Mixture(*with_tensors(tuple(mixture), own)).stacks
        is_chosen = experts == expert
        tokens = is_chosen.any(-1).nonzero()[:, 0]
        gate, up = mixture.gate_and_up(gate_up.reference(rows[tokens], mixture.quantize_input))
        results = widen(down.reference(gated(gate, up, *mixture.gating), mixture.quantize_input))
        shares = weights.where(is_chosen, 0).sum(-1, keepdim=True)[tokens]
        return [total.index_put((tokens,), total[tokens] + results * shares)]

    rows = flatten_tokens(x)
    total = torch.zeros_like(widen(rows))
    routing = flatten_tokens(experts), flatten_tokens(weights.to(total.dtype))
    numbers = torch.arange(mixture.down.shape[0], device=x.device)
    (total,) = _scan(step, total, (numbers, *stacked), (rows, *routing))
    return total.reshape(x.shape).to(x.dtype)


def _moe_experts(x: Tensor, experts: Tensor, weights: Tensor, *mixture: Any) -> Tensor:
    return _mix_experts(x, experts, weights, Mixture(*mixture))


FORMS: dict[Any, Function] = {
    torch.ops.pypto.attention.default: _attention,
    torch.ops.pypto.decoder_layers.default: partial(decoder_layers.reference, experts=_mix_experts),
    torch.ops.pypto.gated_delta_rule.default: _gated_delta_rule,
    torch.ops.pypto.moe_experts.default: _moe_experts,
}
