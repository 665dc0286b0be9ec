import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import pypto_ops
from pypto_ops.npu.launch import capture
from pypto_ops.ops.attention.paged_attention import reference
from pypto_ops.testing.compare import assert_computes

ops = torch.ops.pypto


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def scattered(lengths, block_size=16, size=16, dtype=torch.float32):
    """Each sequence's keys and values, and a cache of NaN with those in shuffled blocks."""
    width = max(lengths) // block_size + 1
    table = torch.randperm(len(lengths) * width).view(-1, width).int()
    caches = torch.full((2, table.numel(), block_size, 2, size), math.nan, dtype=dtype)
    dense = [torch.randn(2, length, 2, size).to(dtype) for length in lengths]
    for row, each in zip(table, dense, strict=True):
        at = torch.arange(each.shape[1])
        caches[:, row[at // block_size], at % block_size] = each
        row[math.ceil(len(at) / block_size) :] = 2**31 - 1
    return dense, (*caches, table, ints(lengths))


def by_sdpa(query, counts, *dense):
    results = []
    for rows, (key, value) in zip(query.split(counts), dense, strict=True):
        mask = torch.ones(len(rows), len(key), dtype=torch.bool).tril(len(key) - len(rows))
        heads = (x.transpose(0, 1)[None] for x in (rows, key, value))
        results.append(F.scaled_dot_product_attention(*heads, mask, enable_gqa=True)[0])
    return [torch.cat(results, 1).transpose(0, 1)]


def assert_as_sdpa(lengths, counts=None, device="cpu", dtype=torch.float32, heads=4, **layout):
    dense, paged = scattered(lengths, dtype=dtype, **layout)
    starts = [ints([0, *itertools.accumulate(counts)])] if counts else []
    counts = counts or [1] * len(lengths)
    query = torch.randn(sum(counts), heads, paged[0].shape[3]).to(dtype)
    with pypto_ops.record() as calls:
        out = ops.paged_attention(*(x.to(device) for x in (query, *paged, *starts)))
    assert_computes([out], by_sdpa, (query, counts, *dense))
    assert not any(call.fallback for call in calls)
    return calls


@pytest.mark.parametrize("block_size", [1, 16, 100, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_of_any_size(isa, block_size, dtype):
    assert_as_sdpa([1, 256, 0, 1700], block_size=block_size, dtype=dtype)
    assert_as_sdpa([1100, 130, 9, 300, 2], [1, 130, 0, 7, 5], block_size=block_size, dtype=dtype)


@pytest.mark.parametrize(
    "layout",
    [{}, {"block_size": 128, "size": 128, "dtype": torch.bfloat16, "heads": 18}],
    ids=["16", "128"],
)
def test_npu_decodes_short_and_long_sequences_in_one_launch(npu, layout):
    calls = assert_as_sdpa([1, 128, 0, 129, 513, 1100], device=npu, **layout)
    assert [call.launches for call in calls] == [1]


def test_npu_prefill_crosses_its_blocks(npu):
    assert_as_sdpa([200, 140, 9, 300, 2], [1, 140, 0, 7, 5], device=npu)


def test_a_sequence_does_not_depend_on_its_batch_or_the_threads(with_threads):
    _, (keys, values, table, lengths) = scattered([1500, 40, 300])
    query = torch.randn(3, 4, 16)
    together = with_threads(3, lambda: ops.paged_attention(query, keys, values, table, lengths))
    first = query[:1], keys, values, table[:1], lengths[:1]
    assert torch.equal(together[:1], with_threads(1, lambda: ops.paged_attention(*first)))


def test_nothing_is_gathered(largest_allocation):
    _, paged = scattered([2000, 2000], size=64)
    query = torch.randn(2, 4, 64)
    assert largest_allocation(lambda: ops.paged_attention(query, *paged)) < paged[0].nbytes / 100


BAD_NUMBERS = [
    *(("block_table", (0, 1), entry) for entry in (-1, 4, 77, 2**31 - 1, -(2**31))),
    *(("lengths", 1, length) for length in (-1, 33, 2**31 - 1, -(2**31))),
    ("query_starts", 0, 1),
    *(("query_starts", 2, start) for start in (0, 3, 2**31 - 1, -(2**31))),
]


def spoiled(name, index, number):
    _, (keys, values, table, lengths) = scattered([20, 5])
    numbers = {"block_table": table, "lengths": lengths, "query_starts": ints([0, 1, 2])}
    numbers[name][index] = number
    return torch.randn(2, 4, 16), keys, values, *numbers.values()


@pytest.mark.parametrize(("name", "index", "number"), BAD_NUMBERS)
def test_a_bad_number_is_an_error_on_the_cpu(name, index, number):
    with pytest.raises(RuntimeError, match=f"^{name}.* is {number}"):
        ops.paged_attention(*spoiled(name, index, number))


@pytest.mark.parametrize(("name", "index", "number"), BAD_NUMBERS)
def test_a_bad_number_stays_in_bounds_on_the_npu(npu, name, index, number):
    """The simulator raises at any stray access. The other sequence must be unharmed."""
    args, good = spoiled(name, index, number), int(name == "block_table" or index == 0)
    torch.manual_seed(0)
    expected = ops.paged_attention(*spoiled("query_starts", 0, 0))[good]
    for given in (args, args[:-1]):
        out = ops.paged_attention(*(x.to(npu) for x in given))
        torch.testing.assert_close(out[good].cpu(), expected)
        assert name == "query_starts" or out[1 - good].isnan().all()


@pytest.mark.parametrize("attend", [ops.paged_attention, reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("counts", [None, [140, 2, 3, 1, 2]], ids=["decoding", "prefill"])
def test_every_token_of_a_bad_sequence_is_nan_on_the_npu(npu, attend, counts):
    """The first tokens of a prompt too, which see no bad entry."""
    _, (keys, values, table, lengths) = scattered([140, 40, 300, 20, 50])
    starts = counts and ints([0, *itertools.accumulate(counts)])
    args = torch.randn(sum(counts or [5]), 4, 16), keys, values, table, lengths, starts, None
    expected = ops.paged_attention(*args)
    table[0, 8], table[2, [0, 1, 5, 18]], lengths[3] = -1, len(keys), -20
    is_bad = torch.tensor([True, False, True, True, False])
    expected[is_bad.repeat_interleave(ints(counts or [1] * 5))] = math.nan
    out = attend(*(x.to(npu) if torch.is_tensor(x) else x for x in args))
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)


def test_npu_folds_the_spans_of_a_long_sequence(npu):
    """With blocks of 16, the first length fills all slots and the second needs one more."""
    calls = assert_as_sdpa([16384, 16385, 3, 33000], device=npu)
    assert [call.launches for call in calls] == [1]


def test_npu_decodes_from_a_table_of_a_million_tokens(npu):
    _, (keys, values, table, lengths) = scattered([300, 5])
    args = torch.randn(2, 4, 16), keys, values, F.pad(table, (0, 2**16 - 19), value=-1), lengths
    with pypto_ops.record() as calls:
        out = ops.paged_attention(*(x.to(npu) for x in args))
    assert [(call.fallback, call.launches) for call in calls] == [(None, 1)]
    torch.testing.assert_close(out.cpu(), ops.paged_attention(*args))


@pytest.mark.slow
@pytest.mark.parametrize(("block_size", "size"), [(16, 512), (7, 5)])
def test_npu_fits_a_card_with_wide_and_odd_heads(npu, fits_a_card, block_size, size):
    _, paged = scattered([200, 3], block_size, size, torch.bfloat16)
    args = [x.to(npu) for x in (torch.randn(2, 4, size).bfloat16(), *paged, ints([0, 1, 2]))]
    with capture() as calls:
        ops.paged_attention(*args)
        ops.paged_attention(*args[:-1])
    fits_a_card(*calls)


def test_npu_compiles_once_for_all_lengths_and_batches(npu):
    with capture() as calls:
        for lengths in [3], [700, 5, 2000]:
            args = torch.randn(len(lengths), 4, 16), *scattered(lengths)[1]
            ops.paged_attention(*(x.to(npu) for x in args))
    assert calls[0].variant == calls[1].variant


def written(slots, device="cpu", dtype=torch.int64):
    """Keys and values in one tensor, as vLLM keeps them, after a write of ones, twos and so on."""
    caches = torch.zeros(2, 3, 4, 2, 16, device=device)
    new = torch.arange(1.0, len(slots) + 1)[:, None, None].expand(-1, 2, 16).contiguous().to(device)
    ops.write_paged_cache(*caches, new, -new, torch.tensor(slots).to(device, dtype))
    assert torch.equal(caches[0], -caches[1])
    return caches[0, ..., 0, 0].flatten().tolist()


def test_a_slot_counts_through_the_blocks_and_minus_one_is_skipped(device):
    assert written([11, -1, 0, 5], device) == [3, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 1]
    assert not any(written([-1, -1], device))


BAD_SLOTS = [12, -2, 2**31, 2**32 + 1, -(2**32), -(2**63)]


@pytest.mark.parametrize("slot", BAD_SLOTS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_bad_slot_is_refused_before_any_write_on_the_cpu(slot, requires_grad):
    caches = torch.zeros(3, 4, 2, 16), torch.zeros(3, 4, 2, 16)
    new = torch.ones(2, 2, 16, requires_grad=requires_grad)
    with pytest.raises((RuntimeError, IndexError), match=r"slots\[1\]|out of bounds"):
        ops.write_paged_cache(*caches, new, new, torch.tensor([0, slot]))
    assert not any(cache.any() for cache in caches)


def test_a_bad_slot_is_skipped_on_the_npu(npu):
    assert written([2, *BAD_SLOTS], npu) == [0, 0, 1, *[0] * 9]
    assert written([2, 12, -2, 2**31 - 1, -(2**31)], npu, torch.int32) == [0, 0, 1, *[0] * 9]


def test_vmap_over_queries_and_over_caches():
    queries, (_, paged) = torch.randn(3, 2, 4, 16), scattered([20, 5])
    out = torch.vmap(lambda query: ops.paged_attention(query, *paged))(queries)
    torch.testing.assert_close(out, torch.stack([ops.paged_attention(q, *paged) for q in queries]))

    def write(keys, values, new):
        ops.write_paged_cache(keys, values, new, new, torch.tensor([5, -1]))
        return keys

    caches, new = torch.zeros(2, 3, 2, 4, 2, 16), torch.randn(3, 2, 2, 16)
    torch.vmap(write)(*caches, new)
    assert torch.equal(caches[1, :, 1, 1], new[:, 0])
    assert caches.count_nonzero() == new.numel()
