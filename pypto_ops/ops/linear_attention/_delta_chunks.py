"""The gated delta rule's gradients in plain PyTorch, which keep one state per chunk of tokens.

Within a chunk that starts from the state S, with D[i, j] the decay from token j to token i and
d[i] the decay from the start to token i, the recurrence is

    r = v - d * (k @ S) - strictly_lower(D * (k @ k.T)) @ u,  where u = beta * r
    out = d * (q @ S) + (D * (q @ k.T)) @ u
    S = d[-1] * S + k.T @ (D[-1] * u)

csrc/cpu/linear_attention/gated_delta_rule_backward.cpp differentiates the same lines.
"""

import torch
from torch import Tensor

_CHUNK = 64


class _Chunk:
    """Runs a chunk forward. Sequences are [batch, heads, tokens, size], and gates have size 1."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
    ) -> None:
        self.q, self.k, self.beta, self.state = q, k, beta, state
        # Sums over each span: differences of one running sum would cancel under strong decay.
        self.decay = g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(2).exp().tril()
        self.from_start = g.cumsum(2).exp()
        self.to_end = self.decay[:, :, -1:].mT
        self.across = self.from_start[:, :, -1:]
        self.overlap = (self.decay * (k @ k.mT)).tril(-1)
        self.residual = torch.linalg.solve_triangular(
            self.overlap * beta.mT,
            v - self.from_start * (k @ state),
            upper=False,
            unitriangular=True,
        )
        self.update = beta * self.residual

    def next_state(self) -> Tensor:
        return self.across * self.state + self.k.mT @ (self.to_end * self.update)

    def backward(self, d_out: Tensor, d_next: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the constructor's arguments."""
        q, k, update = self.q, self.k, self.update
        scores = self.decay * (q @ k.mT)
        via_next = self.to_end * (k @ d_next)
        d_update = torch.linalg.solve_triangular(
            self.overlap.mT * self.beta.mT,
            via_next + scores.mT @ d_out,
            upper=True,
            unitriangular=True,
        )
        dv = self.beta * d_update
        d_scores, d_overlap = d_out @ update.mT, -(dv @ update.mT).tril(-1)
        d_qk, d_kk = self.decay * d_scores, self.decay * d_overlap
        d_q_read, d_k_read = self.from_start * d_out, -self.from_start * dv
        dq, dk = d_q_read @ self.state.mT, d_k_read @ self.state.mT

        # g[t] is in every decay whose span holds token t.
        spans = d_scores * scores + d_overlap * self.overlap
        from_start = _dot(q, dq) + _dot(k, dk)
        crossing = _sum_onwards(spans) + _dot(update, via_next).mT
        dg = crossing.tril(-1).sum(-1, keepdim=True) + _sum_onwards(from_start)
        dg = dg + self.across * (d_next * self.state).sum((2, 3), keepdim=True)

        dq = dq + d_qk @ k
        dk = dk + d_qk.mT @ q + (d_kk + d_kk.mT) @ k + (self.to_end * update) @ d_next.mT
        d_state = self.across * d_next + q.mT @ d_q_read + k.mT @ d_k_read
        return dq, dk, dv, dg, _dot(d_update, self.residual), d_state


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _sum_onwards(x: Tensor) -> Tensor:
    return x.flip(2).cumsum(2).flip(2)


def chunked_gradients(
    d_out: Tensor,
    d_state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
) -> tuple[Tensor, ...]:
    """The gradients of q to state. All have one dtype and as many heads, and q is scaled."""
    if v.shape[1] == 0:
        return (*map(torch.zeros_like, (q, k, v, g, beta)), d_state.clone())
    sequences = (d_out, q, k, v, g[..., None], beta[..., None])
    pieces = zip(*(x.transpose(1, 2).split(_CHUNK, 2) for x in sequences), strict=True)
    tape = []
    for d_piece, q_piece, k_piece, v_piece, g_piece, beta_piece in pieces:
        chunk = _Chunk(q_piece, k_piece, v_piece, g_piece, beta_piece, state)
        tape.append((chunk, d_piece))
        state = chunk.next_state()
    found = []
    while tape:
        chunk, d_piece = tape.pop()
        *grads, d_state = chunk.backward(d_piece, d_state)
        found.append([grad.transpose(1, 2) for grad in grads])
    dq, dk, dv, dg, dbeta = (torch.cat(parts[::-1], 1) for parts in zip(*found, strict=True))
    return dq, dk, dv, dg[..., 0], dbeta[..., 0], d_state


def packed_gradients(
    lengths: Tensor, d_out: Tensor, d_states: Tensor, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """`chunked_gradients` for each document, given their `[batch, documents]` lengths."""
    *sequences, states = inputs
    sizes = lengths.flatten().tolist()
    d_outs, *pieces = (x.flatten(0, 1)[None].split(sizes, 1) for x in (d_out, *sequences))
    documents = zip(d_outs, d_states.split(1), *pieces, states.split(1), strict=True)
    *grads, d_initial = zip(*(chunked_gradients(*each) for each in documents), strict=True)
    joined = (torch.cat(parts, 1).view_as(x) for parts, x in zip(grads, sequences, strict=True))
    return *joined, torch.cat(d_initial)
