"""Windows, sinks and soft caps across the kernels' blocks, mostly on the samples' variants."""

import itertools
import math

import pytest
import torch

import pypto_ops
from pypto_ops.npu.launch import capture
from pypto_ops.ops.attention import paged_attention
from pypto_ops.ops.attention._attention_reference import reference
from pypto_ops.sim._code import demands
from pypto_ops.testing.compare import assert_computes

ops = torch.ops.pypto
CAP = 1.5


def inputs(batch, queries, keys, dtype=torch.float32):
    """Query, key, value, sinks and the result's gradient."""
    query, grad = torch.randn(2, batch, 4, queries, 16).to(dtype)
    return query, *torch.randn(2, batch, 2, keys, 16).to(dtype), 2 * torch.randn(4), grad


def trained(attend, is_causal, offsets, window, softcap=CAP):
    def step(*tensors):
        *leaves, sinks = (each.detach().requires_grad_() for each in tensors[:4])
        out = attend(*leaves, None, is_causal, None, offsets, window, sinks, softcap)
        return out, *torch.autograd.grad(out, [*leaves, sinks], tensors[4])

    return step


def on(npu, function, *args):
    with pypto_ops.record() as calls:
        results = function(*(each.to(npu) if torch.is_tensor(each) else each for each in args))
    assert {call.fallback for call in calls} == {None}
    return results


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal", "window"),
    [
        (600, 600, True, 1),
        (800, 800, False, 258),  # A block of queries has one key more than a step takes.
        (260, 1400, False, 1100),  # Its middle step has no diagonal.
        (800, 520, False, 30),  # The first queries come before every key.
        (800, 20, True, 30),  # The last queries' windows have passed every key.
        (20, 1100, False, 5),  # No query sees the first blocks of keys.
        (1030, 1030, True, 2**40),
    ],
)
def test_a_window_across_blocks(npu, queries, keys, is_causal, window):
    args, options = inputs(1, queries, keys), (is_causal, None, window)
    ours = on(npu, trained(ops.attention, *options), *args)
    assert_computes(ours, trained(reference, *options), args)


@pytest.mark.slow
def test_sinks_alone_for_near_and_far_queries(npu):
    args, options = inputs(2, 1030, 1030), (True, None, None, None)
    ours = on(npu, trained(ops.attention, *options), *args)
    assert_computes(ours, trained(reference, *options), args)


@pytest.mark.slow
def test_documents_have_windows_of_their_own(npu):
    args = inputs(2, 600, 600, torch.bfloat16)
    options = True, torch.tensor([[0, 0, 1, 560, 600], [0, 257, 258, 600, 600]]), 300
    ours = on(npu, trained(ops.attention, *options), *args)
    assert_computes(ours, trained(reference, *options), args)


@pytest.mark.parametrize(("queries", "window"), [(1, 40), (1, 1100), (9, 40), (9, 1100)])
def test_sinks_far_from_the_scores(npu, queries, window):
    *heads, _, _ = inputs(1, queries, 1200)
    args = *heads, None, False, None, None, window, torch.tensor([-math.inf, -200, 3, 200]), CAP
    assert_computes([on(npu, ops.attention, *args)], lambda *args: [reference(*args)], args)


def test_steps_grow_with_the_length_and_no_window_compiles(npu):
    launches = []
    for tokens, window in (2048, 100), (8192, 100), (8192, 700):
        tensors = (each.to(npu) for each in inputs(1, tokens, tokens))
        with capture() as calls:
            trained(ops.attention, True, None, window)(*tensors)
        launches.append(calls)
    for short, long, wider in zip(*launches, strict=True):
        assert short.variant == long.variant == wider.variant
        assert demands(long).steps < 4.2 * demands(short).steps


def paged_arguments(lengths, counts, window):
    """Blocks that no query sees hold NaN, and their entries are out of range."""
    width = max(lengths) // 16 + 1
    table = torch.randperm(len(lengths) * width).view(-1, width).int()
    caches, firsts = torch.randn(2, table.numel(), 16, 2, 16), 16 * torch.arange(width)
    for row, length, count in zip(table, lengths, counts or itertools.repeat(1), strict=False):
        is_unused = (firsts >= length) | (firsts + 15 <= length - count - window)
        caches[:, row[is_unused]], row[is_unused] = math.nan, -1
    starts = counts and torch.tensor([0, *itertools.accumulate(counts)]).int()
    query = torch.randn(sum(counts or [len(lengths)]), 4, 16)
    return query, *caches, table, torch.tensor(lengths).int(), starts, None, window


@pytest.mark.parametrize("window", [3, 18, 128, 300])
@pytest.mark.parametrize("counts", [None, [1, 140, 0, 7, 70]], ids=["decoding", "prefill"])
def test_a_paged_window_skips_the_blocks_before_it(npu, counts, window):
    args = *paged_arguments([500, 140, 0, 335, 60], counts, window), torch.randn(4), CAP
    out = on(npu, ops.paged_attention, *args)
    assert_computes([out], lambda *args: [paged_attention.reference(*args)], args)


@pytest.mark.parametrize("counts", [None, [20, 20]], ids=["decoding", "prefill"])
def test_a_bad_entry_inside_a_paged_window_gives_nan(npu, counts):
    args = *paged_arguments([100, 100], counts, 12), torch.randn(4), CAP
    table = args[3]
    table[0, (table[0] >= 0).int().argmax()] = -1
    bad, good = on(npu, ops.paged_attention, *args).cpu().chunk(2)
    assert bad.isnan().all()
    assert good.isfinite().all()
