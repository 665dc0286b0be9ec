"""Formulas that span several steps of a layer, and the near misses that must stay."""

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.sdpa_attention import repeat_kv

from .programs import rms_norm, rope, swiglu
from .tracing import Rewriting, assert_trains_like_eager, cases, check

ops = torch.ops.pypto


def mlp(x, w, *, residual=None, other=None):
    normed = rms_norm(x, w[0])
    gated = swiglu(F.linear(normed, w), F.linear(normed if other is None else other, w.t(), w[1]))
    return (x if residual is None else residual) + F.linear(gated, w * 2)


def mlp_of_our_ops(x, w):
    normed = ops.rms_norm(x, w[0])
    assert normed.is_cpu
    return x + ops.linear(ops.swiglu(ops.linear(normed, w), ops.linear(normed, w.t())), w)


def qkv(x, w, *, head_norms=(1e-6, 1e-6), tables=lambda t: t.unsqueeze(1)):
    normed = rms_norm(x, w[0])
    q, k, v = (F.linear(normed, part).view(*x.shape[:2], -1, 4) for part in (w, w[:4], w[4:]))
    if head_norms:
        q, k = rms_norm(q, w[1, :4], head_norms[0]), rms_norm(k, w[2, :4], head_norms[1])
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    cos, sin = tables(x[..., :4].cos()), tables(x[..., :4].sin())
    return rope(q, cos, sin), rope(k, cos, sin), v


BLOCKS = ["mlp_block", "qkv_block", "output_block", "qk_norm_rope"]


@cases(
    {
        "mlp": (mlp, ["mlp_block"]),
        "mlp of our ops": (mlp_of_our_ops, ["mlp_block"]),
        "another residual": (lambda x, w: mlp(x, w, residual=-x), ["output_block"]),
        "another input": (lambda x, w: mlp(x, w, other=x), ["output_block"]),
        "residual broadcasts": (lambda x, w: F.linear(x, w) + w[0], []),
        "our op under autocast": (torch.autocast("cpu")(lambda x, w: x + ops.linear(x, w)), []),
        "qkv": (qkv, ["qkv_block"]),
        "qkv without head norms": (lambda x, w: qkv(x, w, head_norms=None), ["qkv_block"]),
        "the heads' own eps": (lambda x, w: qkv(x, w, head_norms=(0.5, 0.5)), ["qk_norm_rope"]),
        "two eps": (lambda x, w: qkv(x, w, head_norms=(0.5, 0.1)), []),
        "tables without a batch": (lambda x, w: qkv(x, w, tables=lambda t: t[0]), ["qk_norm_rope"]),
    }
)
def test_blocks(fn, expected):
    assert check(fn, torch.randn(2, 3, 8), torch.randn(8, 8), rewrites=BLOCKS).applied == expected


def gated_norm(x, gate, w):
    return (rms_norm(x, w) * F.silu(gate.float())).to(x.dtype)


@cases(
    {
        "qwen3.5": (gated_norm, ["gated_rms_norm"]),
        "stays wide": (
            lambda x, gate, w: rms_norm(x, w) * F.silu(gate.float()),
            ["rms_norm", "swiglu"],
        ),
        "gate is narrowed": (
            lambda x, gate, w: rms_norm(x.float(), w) * F.silu(gate.half()),
            ["rms_norm"],
        ),
    }
)
def test_gated_norm(fn, expected):
    x, gate = torch.randn(2, 8, 8, dtype=torch.bfloat16)
    assert check(fn, x, gate, torch.randn(8).bfloat16()).applied == expected


def convolve(x, w, *, padding=2, kept=slice(None, 5), **options):
    return F.silu(F.conv1d(x, w, w[:, 0, 0], padding=padding, groups=4, **options)[:, :, kept])


def from_state(x, w, state, *, stored=slice(-3, None), between=lambda state: None):
    history = torch.cat([state, x], dim=-1).to(w.dtype)
    state.copy_(history[:, :, stored])
    seen = between(state)
    return F.silu(F.conv1d(history, w, None, padding=0, groups=4)[:, :, -5:]), seen


@cases(
    {
        "prompt": (lambda x, w, state: convolve(x, w), ["causal_conv1d"]),
        "centred": (lambda x, w, state: convolve(x, w, padding=1), []),
        "looks ahead": (lambda x, w, state: convolve(x, w, kept=slice(-5, None)), []),
        "dilated": (lambda x, w, state: convolve(x, w, dilation=2), []),
        "two filters each": (lambda x, w, state: convolve(x, w.repeat(2, 1, 1)), []),
        "state": (from_state, ["causal_conv1d_update"]),
        "stores other tokens": (lambda *args: from_state(*args, stored=slice(1, 4)), []),
        "state is read": (lambda *args: from_state(*args, between=torch.sin), []),
        "the weight is in the state": (lambda x, w, s: from_state(x, s[0, :, None], s), []),
        "no new tokens": (lambda x, w, state: from_state(x.new_empty(0), w, state), []),
        "strided": (lambda x, w, state: convolve(x, w, stride=2), []),
        "two channels a group": (
            lambda x, w, state: convolve(x.repeat(1, 2, 1), w.repeat(1, 2, 1)),
            [],
        ),
    }
)
def test_convolution(fn, expected):
    shapes = (2, 4, 5), (4, 1, 3), (2, 4, 3)
    assert check(fn, *map(torch.randn, shapes)).applied == expected


def mhc_post(x, streams, post, comb):
    return post.unsqueeze(-1) * x.unsqueeze(-2) + comb.transpose(-1, -2) @ streams


@cases(
    {
        "transposed": (mhc_post, ["mhc_post"]),
        "as it is": (lambda x, s, p, c: p.unsqueeze(-1) * x.unsqueeze(-2) + c @ s, []),
        "one matrix for all": (lambda x, s, p, c: mhc_post(x, s, p, c[0]), []),
    }
)
def test_mhc_post(fn, expected):
    shapes = (3, 8), (3, 4, 8), (3, 4), (3, 4, 4)
    assert check(fn, *map(torch.randn, shapes)).applied == expected


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda kv: repeat_kv(kv, 2), 2),
        (lambda kv: kv.repeat_interleave(2, dim=1), 2),
        (lambda kv: kv.repeat(1, 2, 1, 1), 4),
        (lambda kv: kv[:, None].expand(1, 2, 2, 5, 8).reshape(1, 4, 5, 8), 4),
    ],
)
def test_attention_reads_heads_before_they_are_repeated(repeat, heads):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask)

    backend = check(fn, torch.randn(1, 4, 1, 8), *torch.randn(2, 1, 2, 5, 8), torch.randn(1, 5))
    (node,) = backend.modules[0].graph.find_nodes(op="call_function", target=ops.attention.default)
    assert node.args[1].meta["example_value"].shape[1] == heads


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 5), (5, 3)])
def test_causal_attention_trains(queries, keys):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2), is_causal=True)

    backend, q = Rewriting(autograd=True), torch.randn(2, 4, queries, 8)
    assert_trains_like_eager(backend.compile(fn), fn, q, *torch.randn(2, 2, 2, keys, 8))
    assert backend.applied == ["attention"]


def test_convolution_trains_at_any_length():
    def fn(x, w):
        return convolve(x, w, padding=w.shape[2] - 1, kept=slice(x.shape[2]))

    backend = Rewriting(autograd=True)
    compiled = backend.compile(fn, dynamic=True)
    for tokens in (5, 2):
        assert_trains_like_eager(compiled, fn, torch.randn(6, 4, tokens), torch.randn(4, 1, 3))
    assert backend.applied == ["causal_conv1d"]
