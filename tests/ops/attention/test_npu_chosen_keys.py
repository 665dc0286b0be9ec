"""What the sparse, indexer and latent kernels do with values that the CPU refuses or ranks."""

import math

import pytest
import torch

import pypto_ops
from pypto_ops.npu.launch import capture

ops = torch.ops.pypto


def on_device(npu, op, *args):
    with pypto_ops.record() as calls:
        out = op(*(each.to(npu) if torch.is_tensor(each) else each for each in args))
    assert calls
    assert not any(call.fallback for call in calls)
    return out


def sparse(npu, indices, spoil=lambda cache: cache):
    query, key, value = torch.randn(1, 4, 3, 16), *spoil(torch.randn(2, 1, 2, 9, 16))
    out = on_device(npu, ops.sparse_attention, query, key, value, indices)
    return out.cpu(), ops.sparse_attention(query, key, value, indices.clamp(max=8))


def latent(npu, indices, spoil=lambda cache: cache):
    caches = (spoil(torch.randn(1, 1, 9, size)) for size in (32, 16))
    args = torch.randn(1, 4, 3, 32), *caches, torch.randn(128, 32) / 6, None, None
    out = on_device(npu, ops.latent_attention, *args, indices)
    return out.cpu(), ops.latent_attention(*args, indices.clamp(max=8))


@pytest.mark.parametrize("attend", [sparse, latent])
@pytest.mark.parametrize(
    ("bad", "dtype"), [(9, torch.int32), (2**31 - 1, torch.int32), (2**32 + 1, torch.int64)]
)
def test_an_index_out_of_range_spoils_only_its_query(attend, bad, dtype, npu):
    lowest = torch.iinfo(dtype).min
    out, expected = attend(npu, torch.tensor([[[8, 1], [3, bad], [lowest, 2]]], dtype=dtype))
    assert out[:, :, 1].isnan().all()
    torch.testing.assert_close(out[:, :, ::2], expected[:, :, ::2])


def first_is_nan(cache):
    return cache.index_fill(-2, torch.tensor(0), math.nan)


UNUSED = torch.tensor([[[-1, -1, -1], [-1, 5, 5], [7, -1, 2]]], dtype=torch.int32)


@pytest.mark.parametrize("attend", [sparse, latent])
def test_an_unused_slot_brings_in_no_key(attend, npu):
    out, _ = attend(npu, UNUSED, first_is_nan)
    assert (out[:, :, 0] == 0).all()
    assert out.isfinite().all()


def test_a_query_with_no_key_passes_on_no_gradient(npu):
    query, key, value = torch.randn(1, 4, 3, 16), *first_is_nan(torch.randn(2, 1, 2, 9, 16))
    leaves = [each.to(npu).requires_grad_() for each in (first_is_nan(query), key, value)]
    out = on_device(npu, ops.sparse_attention, *leaves, UNUSED)
    grads = torch.autograd.grad(out, leaves, first_is_nan(torch.randn_like(query)).to(npu))
    for grad in map(torch.Tensor.cpu, grads):
        assert (grad[:, :, 0] == 0).all()
        assert grad.isfinite().all()


@pytest.mark.parametrize("sign", [1, -1])
def test_top_keys_ranks_nan_infinities_and_zeros_as_the_cpu(sign, npu):
    key = torch.tensor([0, -1, math.inf, math.nan, 2, -math.inf]).view(1, 6, 1)
    args = torch.ones(1, 1, 4, 1), key, torch.full((1, 1, 4), float(sign))
    bounds = torch.tensor([[-(2**31)]]).int(), torch.tensor([[2**31 - 1]]).int()
    for count in range(1, 8):
        found = on_device(npu, ops.top_keys, *args, *bounds, count)
        assert torch.equal(found.cpu(), ops.top_keys(*args, *bounds, count))


@pytest.mark.parametrize(("entry", "length"), [(-1, 5), (2**31 - 1, 5), (1, -1), (1, 17)])
def test_a_bad_page_spoils_only_its_sequence(entry, length, npu):
    caches = (torch.randn(2, 16, 1, size) for size in (32, 16))
    tables = torch.tensor([[0], [entry]]).int(), torch.tensor([7, length]).int()
    args = torch.randn(2, 4, 32), *caches, torch.randn(128, 32), *tables
    out = on_device(npu, ops.paged_latent_attention, *args).cpu()
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


@pytest.mark.slow
def test_the_parts_of_one_paged_cache_are_used_in_place(npu):
    def step(pages, query, weight, new, slots, *tables):
        caches = pages.split([32, 16], 3)
        ops.write_paged_cache(*caches, *(each.clone() for each in new.split([32, 16], 2)), slots)
        return ops.paged_latent_attention(query, *caches, weight, *tables)

    operands = torch.randn(4, 16, 1, 48), torch.randn(2, 4, 32), torch.randn(128, 32) / 6
    tables = torch.tensor([[3, 1], [0, 2]]).int(), torch.tensor([21, 32]).int()
    args = *operands, torch.randn(2, 1, 48), torch.tensor([20, 47]), *tables
    moved = [each.to(npu) for each in args]
    torch.testing.assert_close(on_device(npu, step, *moved).cpu(), step(*args))
    assert torch.equal(moved[0].cpu(), args[0])
    with capture() as launches:
        step(*moved)
    assert all(moved[0].data_ptr() in map(torch.Tensor.data_ptr, c.tensors) for c in launches)


@pytest.mark.parametrize(
    ("heads", "plain", "value_size"),
    [
        pytest.param(64, 192, 256, id="GLM-5"),
        pytest.param(128, 128, 128, id="DeepSeek-V3.2", marks=pytest.mark.slow),
    ],
)
def test_many_tokens_on_chosen_latents_fit_a_card(heads, plain, value_size, npu, fits_a_card):
    shapes = (1, heads, 17, plain + 64), (1, 1, 99, 512), (1, 1, 99, 64)
    shapes += ((heads * (plain + value_size), 512),)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device=npu) for shape in shapes]
    indices = torch.zeros(1, 17, 99, dtype=torch.int32, device=npu)
    with capture() as launches:
        ops.latent_attention(*tensors, None, None, indices)
    fits_a_card(*launches)
