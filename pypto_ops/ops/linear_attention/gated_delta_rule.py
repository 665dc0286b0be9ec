"""The gated delta rule: the linear attention of Qwen3.5 and Qwen3-Next."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.linear_attention._delta_chunks import chunked_gradients, packed_gradients
from pypto_ops.ops.shared.common import (
    check,
    check_dtype,
    check_float,
    check_grad,
    check_shape,
    widen,
)
from pypto_ops.ops.shared.offsets import (
    bad_offsets,
    check_offsets,
    offset_rows,
    read_offsets,
    sample_offsets,
    token_documents,
)
from pypto_ops.ops.shared.workloads import HEAD, HEADS

LARGEST_HEAD = 1024
L2NORM_EPS = 1e-6


def _inverse_norm(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + L2NORM_EPS).rsqrt()


def _state_shape(k: Tensor, v: Tensor, offsets: Tensor | None = None) -> tuple[int, ...]:
    return v.shape[0] * check_offsets(offsets, v.shape[0]), v.shape[2], k.shape[3], v.shape[3]


def _operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    l2norm: bool,
    offsets: Tensor | None,
) -> tuple[Tensor, ...]:
    """What the recurrence works on: widened, normalised, scaled, and a key head per value head."""
    q, k, v = widen(q), widen(k), widen(v)
    if l2norm:
        q, k = q * _inverse_norm(q), k * _inverse_norm(k)
    group = v.shape[2] // k.shape[2]
    q, k = (x.repeat_interleave(group, 2) for x in (q * q.shape[3] ** -0.5, k))
    state = v.new_zeros(_state_shape(k, v, offsets)) if initial_state is None else initial_state
    return q, k, v, g.to(v.dtype), beta.to(v.dtype), state.to(v.dtype, copy=True)


def _step(token: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = token
    state = state * g.exp()[..., None, None]
    update = beta[..., None] * (v - (k[..., None] * state).sum(-2))
    state = state + k[..., None] * update[..., None, :]
    return (q[..., None] * state).sum(-2), state


def _owners(offsets: Tensor, v: Tensor) -> Tensor:
    """`[batch, tokens]`: the index of each token's state."""
    batch, tokens = v.shape[:2]
    documents = token_documents(offset_rows(offsets, tokens, v.device), tokens)
    return documents + torch.arange(batch, device=v.device)[:, None] * (offsets.shape[-1] - 1)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    l2norm: bool,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    *sequences, states = _operands(q, k, v, g, beta, initial_state, l2norm, offsets)
    owners = None if offsets is None else _owners(offsets, v)
    outs = [sequences[2][:, :0]]
    for t, token in enumerate(zip(*(x.unbind(1) for x in sequences), strict=True)):
        out, state = _step(token, states if owners is None else states[owners[:, t]])
        states = state if owners is None else states.index_put((owners[:, t],), state)
        outs.append(out[:, None])
    return torch.cat(outs, 1).to(v.dtype), states


def backward_reference(
    grad_out: Tensor,
    grad_state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    l2norm: bool,
    offsets: Tensor | None = None,
) -> tuple[Tensor, ...]:
    def to_key_heads(grad: Tensor, x: Tensor) -> Tensor:
        grad = grad.unflatten(2, (x.shape[2], v.shape[2] // x.shape[2])).sum(3)
        if l2norm:
            inverse_norm = _inverse_norm(widen(x))
            unit = x * inverse_norm
            grad = inverse_norm * (grad - unit * (grad * unit).sum(-1, keepdim=True))
        return grad.to(x.dtype)

    inputs = _operands(q, k, v, g, beta, initial_state, l2norm, offsets)
    operands = widen(grad_out), grad_state, *inputs
    if offsets is None or v.shape[0] == 0:
        grads = chunked_gradients(*operands)
    else:
        grads = packed_gradients(read_offsets(offsets, *v.shape[:2]).diff(), *operands)
    dq, dk, dv, dg, dbeta, dstate = grads
    dq, dk = to_key_heads(dq * q.shape[3] ** -0.5, q), to_key_heads(dk, k)
    return dq, dk, dv.to(v.dtype), dg.to(g.dtype), dbeta.to(beta.dtype), dstate


def _check_heads(x: Tensor, name: str) -> None:
    check(
        x.dim() == 4,
        lambda: f"{name} must have shape [batch, tokens, heads, size], got {list(x.shape)}",
    )
    check(x.shape[2] >= 1, lambda: f"{name} must have at least one head")
    for fits in (x.shape[3] >= 1, x.shape[3] <= LARGEST_HEAD):
        check(fits, lambda: f"{name} must have heads of size 1 to {LARGEST_HEAD}, got {x.shape[3]}")


def _fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    l2norm: bool,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check_float(q, "q")
    _check_heads(q, "q")
    check_dtype(k, "k", q.dtype)
    check_shape(k, "k", q.shape)
    check_dtype(v, "v", q.dtype)
    _check_heads(v, "v")
    check_shape(v, "v", (*q.shape[:2], *v.shape[2:]))
    check(
        v.shape[2] % k.shape[2] == 0,
        lambda: f"v has {v.shape[2]} heads, which is not a multiple of the {k.shape[2]} of k",
    )
    for name, gate in (("g", g), ("beta", beta)):
        check_float(gate, name)
        check_shape(gate, name, v.shape[:3])
    state_shape = _state_shape(k, v, offsets)
    if initial_state is not None:
        check_float(initial_state, "initial_state")
        check_shape(initial_state, "initial_state", state_shape)
    state_dtype = torch.promote_types(v.dtype, torch.float32)
    return v.new_empty(v.shape), v.new_empty(state_shape, dtype=state_dtype)


def _backward_fake(
    grad_out: Tensor, grad_state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    initial_state: Tensor | None, l2norm: bool, offsets: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    out, state = _fake(q, k, v, g, beta, initial_state, l2norm, offsets)
    for name, grad, result in (("grad_out", grad_out, out), ("grad_state", grad_state, state)):
        check_grad(grad, name, result)
    return (*(x.new_empty(x.shape) for x in (q, k, v, g, beta)), state)


def _sample(
    make: Maker,
    batch: int,
    tokens: int,
    heads: tuple[int, int],
    sizes: tuple[int, int],
    offsets: Tensor | None = None,
) -> list[Tensor]:
    """Keys are short enough, and g and beta in range, for the state to stay bounded."""
    q, k = (make(batch, tokens, heads[0], sizes[0]) for _ in range(2))
    v = make(batch, tokens, heads[1], sizes[1])
    gate_dtype = torch.promote_types(make.dtype, torch.float32)
    g = -0.1 * make(*v.shape[:3], dtype=gate_dtype).abs()
    state = make(*_state_shape(k, v, offsets), dtype=gate_dtype)
    return [q, k * 0.5 * sizes[0] ** -0.5, v, g, make(*v.shape[:3]).sigmoid(), state]


def _samples(make: Maker) -> Iterator[Args]:
    tokens, sizes = make.size(2, 6), (make.size(2, 16), make.size(1, 16))
    yield *_sample(make, 2, tokens, (2, 4), sizes), True
    yield (*_sample(make, 1, make.size(33, 70), (2, 2), (make.size(17, 32), 40))[:5],)
    yield *_sample(make, 2, 1, (2, 4), (16, make.size(1, 48))), True
    yield (*_sample(make, 1, 0, (1, 1), (4, 4)),)
    yield (*_sample(make, 0, 3, (1, 1), (4, 4)),)
    for length, rows in ((make.size(2, 9), 2), (make.size(1, 5), None)):
        offsets = sample_offsets(make, length, rows)
        *sequences, state = _sample(make, 2, length, (2, 4), sizes, offsets)
        yield *sequences, state if rows else None, True, offsets
    if make.long:
        yield *_sample(make, 3, 260, (2, 4), sizes), True
        yield (*_sample(make, 3, 1, (1, 1), (520, 40)),)  # A state of three tasks.


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    names = ("q", "k", "v", "g", "beta", "initial_state")
    good = dict(zip(names, _sample(make, 2, 3, (2, 2), (4, 5)), strict=True))
    wrong = [
        *((name, x.int()) for name, x in good.items()),
        *((name, x[0]) for name, x in good.items()),
        *((name, good[name][:, :1]) for name in names[1:]),
        ("q", make(2, 3, 0, 4)),
        ("q", make(2, 3, 2, 0)),
        ("v", make(2, 3, 3, 5)),
        ("v", make(1).expand(2, 3, 2, LARGEST_HEAD + 1)),
    ]
    for name, x in wrong:
        yield name, tuple({**good, name: x}.values())
    for offsets in bad_offsets(2, 3):
        yield "offsets", (*good.values(), False, offsets)
    yield "initial_state", (*good.values(), False, torch.tensor([0, 1, 3]))


def _workload(make: Maker) -> Args:
    """One token: for a prompt the reference is a loop over tokens, which nobody would run."""
    q, k, v = make(3, 1, 1, HEADS, HEAD)
    g, beta = -make(1, 1, HEADS, dtype=torch.float32).abs(), make(1, 1, HEADS).sigmoid()
    return q, k, v, g, beta, make(1, HEADS, HEAD, HEAD, dtype=torch.float32), True


def _flops(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> int:
    """The recurrence's three products with the state: recall, write and read."""
    return 6 * v.numel() * k.shape[3]


_INPUTS = "b _ h _, b _ h _, b _ h _, b _ h, b _ h, b h _ _"


_gated_delta_rule_backward = define_op(
    "pypto::_gated_delta_rule_backward(Tensor grad_out, Tensor grad_state, Tensor q, Tensor k, "
    "Tensor v, Tensor g, Tensor beta, Tensor? initial_state, bool l2norm, "
    "Tensor? offsets=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("linear_attention.gated_delta_rule_backward", "gated_delta_rule_backward"),
    fake=_backward_fake,
    axes=f"b _ h _, b h _ _, {_INPUTS}, ~b _ -> {_INPUTS}",
    read_on_host=("offsets",),
    flops=lambda grad_out, grad_state, *args: 2 * _flops(*args),
)

define_op(
    "pypto::gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
    "Tensor? initial_state=None, bool l2norm=False, Tensor? offsets=None) -> (Tensor, Tensor)",
    reference=reference,
    npu=host_wrapper("linear_attention.gated_delta_rule", "gated_delta_rule"),
    fake=_fake,
    backward=lambda needs, *values: _gated_delta_rule_backward(*values),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"{_INPUTS}, ~b _ -> b _ h _, b h _ _",
    read_on_host=("offsets",),
    flops=_flops,
    workload=_workload,
)
