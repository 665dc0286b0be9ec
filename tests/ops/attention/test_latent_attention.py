"""The latent ops on the CPU, against attention on the expanded cache."""

import pytest
import torch
import torch.nn.functional as F

from pypto_ops.ops.attention import latent_attention
from pypto_ops.testing.compare import assert_computes

ops = torch.ops.pypto
PLAIN, ROTARY, VALUE, RANK = 32, 16, 24, 80


def case(heads, queries, keys, dtype=torch.float32):
    """The two caches are columns of one tensor."""
    query = torch.randn(2, heads, queries, PLAIN + ROTARY).to(dtype)
    cache = torch.randn(2, 1, keys + 3, RANK + ROTARY).to(dtype)[:, :, :keys]
    weight = (torch.randn(heads * (PLAIN + VALUE), RANK) / RANK**0.5).to(dtype)
    return query, *cache.split([RANK, ROTARY], 3), weight


def expanded(query, latents, rotary, weight, mask):
    heads = query.shape[1]
    both = F.linear(latents[:, 0], weight).unflatten(2, (heads, -1)).transpose(1, 2)
    key = torch.cat([both[..., :PLAIN], rotary.expand(-1, heads, -1, -1)], 3)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return [F.scaled_dot_product_attention(query, key, both[..., PLAIN:], mask)]


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(2, 1, 1300), (16, 3, 1100), (5, 60, 200)], ids=str)
def test_as_attention_on_the_expanded_cache(sizes, dtype, product_path):
    args = case(*sizes, dtype)
    assert_computes([ops.latent_attention(*args)], expanded, (*args, causal(*sizes[1:])))


@pytest.mark.parametrize("queries", [1, 20])
def test_indices_mean_their_mask(queries):
    args, indices = case(16, queries, 3000), torch.randint(3000, (2, queries, 1500))
    mask = torch.zeros(2, queries, 3000, dtype=torch.bool).scatter(2, indices, True)[:, None]
    for out in ops.latent_attention(*args, indices=indices), ops.latent_attention(*args, mask):
        assert_computes([out], expanded, (*args, mask))
    indices[1, 0, 7] = 3000
    with pytest.raises(RuntimeError, match=r"indices\[1, 0, 7\] is 3000"):
        ops.latent_attention(*args, indices=indices)


@pytest.mark.parametrize("queries", [1, 5])
def test_pages_are_read_in_place(queries, largest_allocation):
    query, latents, rotary, weight = case(4, queries, 1200)
    pages = torch.full((4000, 16, 1, RANK + ROTARY), torch.nan)
    table = torch.randperm(4000)[:150].view(2, 75)
    pages[table] = torch.cat([latents, rotary], 3).view(2, 75, 16, 1, -1)
    counts = torch.tensor([1200, 1200]).int(), (torch.arange(3) * queries).int()
    rows = query.transpose(1, 2).flatten(0, 1)
    args = rows, *pages.split([RANK, ROTARY], 3), weight, table.int(), *counts, None
    out = ops.paged_latent_attention(*args).unflatten(0, (2, -1)).transpose(1, 2)
    assert_computes([out], expanded, (query, latents, rotary, weight, causal(queries, 1200)))
    torch.testing.assert_close(
        out.transpose(1, 2).flatten(0, 1), latent_attention.paged_reference(*args)
    )
    assert largest_allocation(lambda: ops.paged_latent_attention(*args)) < latents.nbytes / 10
