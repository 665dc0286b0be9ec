"""`sparse_attention` and `top_keys` on the CPU, against transformers' mask and torch's top-k."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.masking_utils import build_selection_mask

from pypto_ops.ops.attention import top_keys
from pypto_ops.testing.compare import assert_computes

ops = torch.ops.pypto


def stock(query, key, value, indices):
    mask = build_selection_mask(indices, key.shape[2])[:, None]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def step(function, grad, query, key, value, indices):
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    out = function(*leaves, indices)
    grads = torch.autograd.grad(out, leaves, grad.to(out))
    return function(query, key, value, indices), out, *grads


def case(queries, keys, slots, heads=(16, 2), dtype=torch.float32):
    """Early queries see all the keys before them, and later ones a random few, some twice."""
    grad, query = torch.randn(2, 2, heads[0], queries, 32).to(dtype)
    key, value = torch.randn(2, 2, heads[1], keys, 32).to(dtype)
    ends = torch.arange(keys - queries + 1, keys + 1)[:, None]
    some = (torch.rand(2, queries, slots) * ends).long()
    every = torch.arange(slots).where(torch.arange(slots) < ends, -3)
    return grad, query, key, value, every.where(ends <= slots, some)


@pytest.mark.slow_when(sizes=[(20, 2500, 301, (15, 1)), (2, 9000, 2000, (4, 2))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sizes",
    [
        (300, 300, 40),
        (20, 2500, 301, (15, 1)),
        (250, 250, 150, (2, 2)),
        (9, 3000, 300, (6, 1)),
        (2, 9000, 2000, (4, 2)),
    ],
    ids=str,
)
def test_as_the_dense_mask(sizes, dtype, product_path):
    args = case(*sizes, dtype=dtype)
    assert_computes(step(ops.sparse_attention, *args), partial(step, stock), args)


def test_few_slots_among_many_keys():
    grad, query, key, value, indices = case(30, 3000, 4)
    indices[..., 3], indices[0, 7] = indices[..., 0], -1
    args = grad, query, key, value, indices
    assert_computes(step(ops.sparse_attention, *args), partial(step, stock), args)


def test_no_bit_depends_on_the_threads(with_threads):
    run = partial(step, ops.sparse_attention, *case(700, 700, 60, (8, 1), torch.bfloat16))
    alone = with_threads(1, run)
    assert all(all(map(torch.equal, alone, with_threads(count, run))) for count in (2, 7))


@pytest.mark.parametrize("spoilt", range(4), ids=["grad", "query", "key", "value"])
def test_a_nan_stays_in_its_document(spoilt):
    *tensors, _ = case(12, 12, 12, (2, 1))
    places = torch.arange(12)
    indices = places.where((places <= places[:, None]) & (places // 6 == places[:, None] // 6), -1)
    clean = step(ops.sparse_attention, *tensors, indices.expand(2, -1, -1))
    tensors[spoilt][:, :, 2] = math.nan
    found = step(ops.sparse_attention, *tensors, indices.expand(2, -1, -1))
    assert found[2].isnan().any()
    torch.testing.assert_close([t[:, :, 6:] for t in found], [t[:, :, 6:] for t in clean])


def test_the_work_is_linear_in_the_queries():
    tokens = 2**16
    x = torch.ones(1, 1, tokens, 4, requires_grad=True)
    indices = torch.arange(tokens).flip(0).view(1, -1, 1)
    ops.sparse_attention(x.detach(), x.detach(), x, indices).sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.parametrize("keys", [0, 5, 5000])
def test_an_index_out_of_range_is_refused(keys):
    query, key = torch.randn(1, 2, 3, 8), torch.randn(1, 1, keys, 8)
    indices = torch.full((1, 3, 2), -1)
    indices[0, 2, 1] = keys
    with pytest.raises(RuntimeError, match=rf"indices.* {keys}, but there are {keys} keys"):
        ops.sparse_attention(query, key, key, indices)


@pytest.mark.slow_when(dtype=torch.float64)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "sizes", [(90, 5, 2500, 300), (1, 200, 1100, 1), (700, 2, 2100, 64)], ids=str
)
def test_top_keys_over_many_blocks(sizes, dtype, product_path):
    """Whole numbers give exact scores, with many ties."""
    queries, heads, keys, count = sizes
    shapes = (2, queries, heads, 9), (2, keys, 9), (2, queries, heads)
    tensors = [torch.randn(shape).round().to(dtype) for shape in shapes]
    args = *tensors, *torch.randint(keys, (2, 2, queries)).sort(0).values, count
    assert torch.equal(ops.top_keys(*args), top_keys.reference(*args))


def test_top_keys_are_those_of_topk():
    query, key, weights = torch.randn(1, 8, 4, 16), torch.randn(1, 900, 16), torch.randn(1, 8, 4)
    scores = (weights[:, :, None].double() @ (query.double() @ key.double().mT).relu())[:, :, 0]
    expected = scores.topk(50).indices.sort().values.int()
    assert torch.equal(ops.top_keys(query.requires_grad_(), key, weights, None, None, 50), expected)


def test_top_keys_ranks_nan_first_and_both_zeros_alike():
    key = torch.tensor([0, -1, math.inf, math.nan, 2]).view(1, 5, 1)
    one = torch.ones(1, 1, 1, 1)
    assert ops.top_keys(one, key, None, None, None, 2).tolist() == [[[2, 3]]]
    assert ops.top_keys(one, key, -one[0], None, None, 2).tolist() == [[[0, 3]]]
    assert ops.top_keys(one, key, -one[0], None, None, 4).tolist() == [[[0, 1, 3, 4]]]


def test_top_keys_keeps_no_square_of_scores(largest_allocation):
    query, key = torch.randn(1, 4096, 2, 8), torch.randn(1, 4096, 8)
    assert largest_allocation(lambda: ops.top_keys(query, key, None, None, None, 4)) < 4096**2 / 2
