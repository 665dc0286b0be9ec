"""Windows, sinks and soft caps on the CPU, against a formula of their own."""

import math
from functools import partial

import pytest
import torch

from pypto_ops.testing.compare import assert_computes

ops = torch.ops.pypto
NAMES = ["inference", "out", "dq", "dk", "dv", "dsinks"]


def formula(query, key, value, mask, is_causal, scale, offsets, window, sinks, softcap):
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    key, value = (
        t.to(wide).repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value)
    )
    scores = query.to(wide) @ key.mT * (scale or query.shape[3] ** -0.5)
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    queries, keys = scores.shape[2:]
    shift = 0 if is_causal else keys - queries
    seen = torch.ones(queries, keys, dtype=torch.bool)
    seen = seen.tril(shift) if window or is_causal else seen
    seen = seen.triu(shift + 1 - window) if window else seen
    if offsets is not None:
        documents = torch.bucketize(torch.arange(keys), offsets, right=True)
        seen = seen & (documents[:, None] == documents)
    scores = scores.masked_fill(~(seen if mask is None else seen & mask), -math.inf)
    extra = sinks.to(wide)[:, None, None].expand(*scores.shape[:3], 1)
    return (torch.cat([scores, extra], 3).softmax(3)[..., :-1] @ value).to(dtype)


def step(function, grad, *args):
    args = [a.detach().requires_grad_() if i in (0, 1, 2, 8) else a for i, a in enumerate(args)]
    with torch.no_grad():
        inference = function(*args)
    out = function(*args)
    return inference, out, *torch.autograd.grad(out, [*args[:3], args[8]], grad.to(out))


def case(queries, keys, window, dtype=torch.float32, heads=(4, 2), softcap=None, **named):
    grad, query = torch.randn(2, 1, heads[0], queries, 32).to(dtype)
    key, value = torch.randn(2, 1, heads[1], keys, 32).to(dtype)
    options = named.get("mask"), named.get("is_causal", False), None, named.get("offsets")
    return grad, query, key, value, *options, window, torch.randn(heads[0]) + 2, softcap


def assert_right(args):
    assert_computes(step(ops.attention, *args), partial(step, formula), args, NAMES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sizes",
    [(500, 500, 1), (500, 500, 129), (70, 700, 200), (1, 2000, 1500), (3, 600, 40), (400, 90, 50)],
    ids=str,
)
def test_a_window_across_blocks(sizes, dtype, product_path):
    assert_right(case(*sizes, dtype, softcap=2.0))


@pytest.mark.parametrize("window", [None, 30, 301, 2**62])
def test_is_causal_makes_the_queries_the_first_keys(window, matrix_units):
    assert_right(case(300, 600, window, torch.bfloat16, is_causal=True))


@pytest.mark.parametrize("queries", [1, 2, 200])
def test_a_wide_window_is_causal_attention_after_a_cache(queries, matrix_units):
    _, *args = case(queries, 400, 2**62, torch.bfloat16)
    args[8] = torch.full((4,), -math.inf)
    assert_computes([ops.attention(*args[:8])], lambda *each: [formula(*each)], args)


def test_a_window_with_documents_and_padding():
    offsets, mask = torch.tensor([0, 5, 5, 400, 600]), torch.rand(1, 1, 1, 600) < 0.8
    assert_right(case(600, 600, 140, softcap=1.0, offsets=offsets, mask=mask))


@pytest.mark.parametrize("sizes", [(900, 900, 200), (300, 900, 100), (900, 300, 100)], ids=str)
def test_no_bit_depends_on_the_threads(sizes, with_threads):
    args = case(*sizes, torch.bfloat16, heads=(2, 1), softcap=3.0)
    alone = with_threads(1, lambda: step(ops.attention, *args))
    for threads in 2, 7:
        assert all(
            map(torch.equal, alone, with_threads(threads, lambda: step(ops.attention, *args)))
        )


def test_a_huge_sink_takes_everything_and_a_nan_spoils_only_its_head():
    _, query, key, value, *_ = case(5, 9, None)
    sinks = torch.tensor([1e30, math.nan, -math.inf, 0])
    out = ops.attention(query, key, value, sinks=sinks)
    assert not out[:, 0].any()
    assert out[:, 1].isnan().all()
    assert out[:, 3].isfinite().all()
    assert torch.equal(out[:, 2], ops.attention(query, key, value)[:, 2])


def test_a_window_trains_a_million_tokens():
    """Any work or memory in the square of the length would take hours."""
    x = torch.ones(1, 1, 2**20, 4, requires_grad=True)
    ops.attention(x.detach(), x.detach(), x, window=2).sum().backward()
    assert x.grad[0, 0, [0, 1, -2, -1], 0].tolist() == [1.5, 1, 1, 0.5]


@pytest.mark.parametrize("block_size", [16, 200])
@pytest.mark.parametrize("queries", [1, 60])
def test_a_paged_window_needs_no_earlier_blocks(block_size, queries):
    length, window = 1600, 1100
    _, query, key, value, *options = case(queries, length, window, softcap=2.0)
    caches = [t[0].transpose(0, 1).unflatten(0, (-1, block_size)).flip(0) for t in (key, value)]
    table = torch.arange(length // block_size).flip(0)[None].int()
    table[0, : (length - queries + 1 - window) // block_size] = -7
    counts = (
        torch.tensor([length], dtype=torch.int32),
        torch.tensor([0, queries], dtype=torch.int32),
    )
    out = ops.paged_attention(
        query[0].transpose(0, 1), *caches, table, *counts, None, *options[-3:]
    )
    args = query, key, value, *options
    assert_computes([out.transpose(0, 1)[None]], lambda *each: [formula(*each)], args)
