import math
import platform
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import pypto_ops
from pypto_ops import sim
from pypto_ops.npu.launch import capture
from pypto_ops.testing.compare import assert_computes

attention = torch.ops.pypto.attention


def inputs(
    queries, keys, heads=4, key_heads=2, size=16, value_size=None, batch=1, dtype=torch.float32
):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def sdpa(query, key, value, mask=None, is_causal=False, scale=None):
    if is_causal and mask is not None:
        past = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        mask = mask & past if mask.dtype == torch.bool else mask.where(past, -math.inf)
        is_causal = False
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )


def result_and_gradients(function, args, grad):
    leaves = [arg.detach().requires_grad_() for arg in args[:3]]
    out = function(*leaves, *args[3:])
    return out, *torch.autograd.grad(out, leaves, grad.to(out))


def assert_as_sdpa(*args, device="cpu", trains=True):
    """In inference, and in training's result and three gradients."""
    grad = torch.randn(*args[0].shape[:3], args[2].shape[3]).to(args[0].dtype)
    moved = [arg.to(device) if torch.is_tensor(arg) else arg for arg in args]
    with pypto_ops.record() as calls:
        ours = attention(*moved), *(result_and_gradients(attention, moved, grad) if trains else ())
    assert not any(call.fallback for call in calls)
    assert all(each.transpose(1, 2).is_contiguous() for each in ours)

    def formula(*each):
        results = result_and_gradients(sdpa, each, grad) if trains else [sdpa(*each)]
        return (results[0], *results)[: len(ours)]

    assert_computes(ours, formula, args, ["inference", "out", "dq", "dk", "dv"])


def window(queries, keys, width):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (distance >= 0) & (distance < width)


def test_a_fully_masked_row_is_zero_with_finite_gradients(device):
    visible = torch.tensor([[False, False], [True, True]], device=device)
    # The options and sizes are those of the op's samples, whose kernels are compiled already.
    for sizes, *options in ((16, 16), visible, True), ((5, 7), visible.float().log(), False, 0.3):
        ones = [each.fill_(1).to(device) for each in inputs(2, 2, 4, 2, *sizes)]
        out, *grads = result_and_gradients(
            attention, [*ones, *options], torch.ones(1, 4, 2, sizes[1])
        )
        for each in out, attention(*ones, *options):
            assert each[0, :, :, 0].tolist() == [[0, 1]] * 4
        assert [grad.unique().tolist() for grad in (g.cpu() for g in grads)] == [[0], [0], [1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "key_heads"),
    [
        (1, 129, 7, 1),
        (2, 1100, 4, 2),
        (5, 1600, 3, 1),
        (97, 257, 2, 1),
        (200, 130, 2, 2),
        (131, 131, 6, 2),
    ],
)
def test_lengths_across_blocks_tiles_and_splits(
    product_path, dtype, is_causal, queries, keys, heads, key_heads
):
    assert_as_sdpa(*inputs(queries, keys, heads, key_heads, dtype=dtype), None, is_causal)


@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (17, 80), (96, 3), (256, 256), (576, 512)]
)
@pytest.mark.parametrize("queries", [1, 9])
def test_head_sizes(product_path, queries, size, value_size):
    for dtype in torch.float16, torch.bfloat16:
        assert_as_sdpa(*inputs(queries, 21, size=size, value_size=value_size, dtype=dtype))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    "shape", [(), (140,), (20, 1), (2, 1, 1, 140), (4, 20, 140), (2, 4, 20, 140)]
)
def test_masks_broadcast(matrix_units, shape, additive, is_causal):
    mask = torch.rand(shape) < 0.7
    mask = torch.randn(shape).where(mask, -math.inf) if additive else mask
    assert_as_sdpa(*inputs(20, 140, batch=2, dtype=torch.bfloat16), mask, is_causal, 0.2)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1300), (3, 1300), (150, 400)])
def test_a_sliding_window_hides_whole_blocks(isa, queries, keys):
    mask = window(queries, keys, 70).repeat(2, 1, 1, 1)
    mask[1] = False
    assert_as_sdpa(*inputs(queries, keys, batch=2), mask)


def test_left_padding_as_transformers_eager_mask_has_it(device, matrix_units):
    """A row of nothing but the lowest number attends evenly, in its gradient too."""
    hidden = ~window(18, 18, 18)
    hidden[:, :3] = True
    dtype, sizes = (torch.bfloat16, (16, 16)) if device == "cpu" else (torch.float32, (5, 7))
    mask = hidden.to(dtype) * torch.finfo(dtype).min
    assert_as_sdpa(*inputs(18, 18, 4, 2, *sizes, dtype=dtype), mask, False, 0.3, device=device)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (20, 300)])
@pytest.mark.parametrize("direction", [1, -1])
def test_scores_far_outside_the_range_of_exp(queries, keys, direction):
    query, key, value = inputs(queries, keys)
    key = (torch.arange(keys) * direction)[:, None].expand_as(key).float()
    out = attention(torch.ones_like(query), key, value, scale=100.0)
    best = value[:, :, -1 if direction == 1 else 0, None].repeat_interleave(2, 1)
    assert torch.equal(out, best.expand_as(out))


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_special_value_reaches_only_its_own_channel(isa, queries, special):
    query, key, value = inputs(queries, 140)
    value[0, 1, 133, 5] = special
    torch.testing.assert_close(
        attention(query, key, value), sdpa(query, key, value), equal_nan=True
    )


@pytest.mark.parametrize("keys", [3, 15, 16, 17])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_nan_query_gives_a_nan_row(matrix_units, keys, is_causal):
    query, key, value = inputs(20, keys, dtype=torch.bfloat16)
    query[0, 1, 7, 0] = math.nan
    out = attention(query, key, value, None, is_causal)
    assert torch.equal(out.isnan(), query[..., :1].isnan().expand_as(out))


@pytest.mark.parametrize("scale", [0.0, 1e-60, -0.2])
def test_any_scale_keeps_the_future_hidden(matrix_units, scale):
    assert_as_sdpa(*inputs(20, 20, dtype=torch.bfloat16), None, True, scale)


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("queries", [1, 9])
def test_a_slice_of_a_cache_ignores_the_rest(device, queries):
    query, key, value = inputs(queries, 30, batch=2)
    key[:, :, 21:], value[:, :, 21:] = math.nan, math.nan
    for used in slice(0, 21), slice(4, 21):
        out = attention(query.to(device), key.to(device)[:, :, used], value.to(device)[:, :, used])
        torch.testing.assert_close(out.cpu(), sdpa(query, key[:, :, used], value[:, :, used]))


def test_nothing_of_the_size_of_the_cache_or_the_scores_is_allocated(largest_allocation):
    query, key, value = inputs(1, 2000, size=64)
    key, value = key.transpose(1, 2).contiguous().transpose(1, 2)[:, :, :1500], value[:, :, :1500]
    assert largest_allocation(lambda: attention(query, key, value)) < key.nbytes / 50
    args = [*inputs(512, 512), window(512, 512, 512)]
    assert (
        largest_allocation(lambda: result_and_gradients(attention, args, args[0])) <= args[0].nbytes
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("queries", "keys", "mask", "is_causal"),
    [(1, 3000, None, False), (301, 301, None, True), (99, 400, window(99, 400, 70), False)],
)
def test_no_bit_depends_on_the_threads(
    product_path, with_threads, dtype, queries, keys, mask, is_causal
):
    """Three threads take turns on the gradients of two key heads, and nine have smaller tiles."""
    args = *inputs(queries, keys, dtype=dtype), mask, is_causal
    run = partial(result_and_gradients, attention, args, torch.randn_like(args[0]))
    alone = with_threads(1, run)
    for threads in 3, 9:
        assert all(map(torch.equal, alone, with_threads(threads, run))), threads


@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (20, 40)])
@pytest.mark.parametrize("size", [1, 1e30])
def test_subnormal_weights_are_dropped_on_x86_unless_values_are_huge(isa, queries, keys, size):
    """They would stall the processor. The threads' own arithmetic must be left as it was."""
    query, key, value = (torch.randn_like(tensor) / 8 for tensor in inputs(queries, keys))
    bias = torch.zeros(keys)
    bias[keys // 2 :], value[:, :, :, 0] = -95, 0
    value[:, :, keys // 2 :, 0] = size
    out, _, _, value_grad = result_and_gradients(attention, [query, key, value, bias], query)
    dropped = not out[..., 0].any() and not value_grad[:, :, keys // 2 :].any()
    assert dropped == (platform.machine() == "x86_64" and size == 1)
    assert (torch.full((1 << 17,), 1e-30) * 1e-10).all()


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_is_that_of_sdpa(device, low):
    query, key, value = (tensor.to(device) for tensor in inputs(3, 5, key_heads=4))
    args = query, key, value.to(low), torch.randn(3, 5).to(device)
    with torch.autocast(device, low):
        out = attention(*args)
        assert out.dtype == F.scaled_dot_product_attention(*args).dtype == low
    assert torch.equal(out, attention(*(arg.to(low) for arg in args)))


def test_agrees_with_transformers():
    from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

    args = *inputs(7, 12, batch=2), window(7, 12, 5).float().log()[None, None]
    layer = SimpleNamespace(num_key_value_groups=2, training=False)
    expected, _ = eager_attention_forward(layer, *args, scaling=0.3)
    torch.testing.assert_close(attention(*args, scale=0.3).transpose(1, 2), expected)


@pytest.mark.slow_when(mask_shape=[(4, 1, 9)])
@pytest.mark.parametrize(
    ("queries", "keys", "mask_shape", "is_causal"),
    [
        (1, 2100, (2, 1, 1, 2100), False),
        (1, 9, (4, 1, 9), False),
        (1, 9, (2, 1, 1, 9), True),
        (260, 1100, (2, 1, 260, 1100), False),
        (5, 9, (4, 1, 9), False),
        (530, 520, None, True),
        (780, 20, None, True),
    ],
)
def test_npu_crosses_its_blocks(npu, queries, keys, mask_shape, is_causal):
    mask = mask_shape and torch.rand(mask_shape) < 0.7
    if keys > 1000:
        mask[0, ..., : keys // 2] = False
    heads = (4, 2) if queries < 100 else (2, 1)
    assert_as_sdpa(
        *inputs(queries, keys, *heads, batch=2), mask, is_causal, device=npu, trains=False
    )


@pytest.mark.parametrize("keys", [512, 513, 1025, 3072, 3073, 6200])
def test_npu_decodes_a_window_of_a_cache_in_one_launch(npu, keys):
    query, *used = inputs(1, keys, batch=2)
    mask = torch.arange(keys) >= torch.tensor([0, keys - 3]).view(2, 1, 1, 1)
    buffers = [F.pad(each, (0, 0, 5, 9), value=math.nan).to(npu) for each in used]
    args = query.to(npu), *(each[:, :, 5 : 5 + keys] for each in buffers), mask.to(npu)
    with pypto_ops.record() as calls:
        out = attention(*args)
    assert [(call.fallback, call.launches) for call in calls] == [(None, 1)]
    torch.testing.assert_close(out.cpu(), sdpa(query, *used, mask))


@pytest.mark.slow_unless(heads=14)
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (14, 2), (32, 1)])
def test_npu_decodes_groups_of_any_size(npu, heads, key_heads):
    args = *inputs(1, 3100, heads, key_heads), torch.randn(heads, 1, 3100)
    torch.testing.assert_close(attention(*(arg.to(npu) for arg in args)).cpu(), sdpa(*args))


@pytest.mark.slow_when(sizes=(5, 7))
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "sizes"),
    [
        *((18, 1, keys, (16, 16)) for keys in (1, 511, 513, 1025, 3073)),
        *((4, 1, keys, (5, 7)) for keys in (512, 1025)),
        *((4, queries, keys, (16, 16)) for queries, keys in [(256, 512), (255, 511), (600, 600)]),
    ],
)
def test_npu_reads_nothing_past_the_end_and_keeps_heads_apart(npu, heads, queries, keys, sizes):
    """Each tensor ends its storage, and the tiles of the last key head touch NaN on either side."""
    query, key, value = inputs(queries, keys, heads, 2, *sizes, batch=2)
    for each in query, key, value:
        each[:, : each.shape[1] // 2] = math.nan
    args = query, key, value, None, queries > 1
    out = attention(*(each.to(npu) for each in args[:3]), *args[3:]).cpu()
    torch.testing.assert_close(out[:, heads // 2 :], sdpa(*args)[:, heads // 2 :])


@pytest.mark.slow
def test_npu_decodes_in_place_from_a_cache_with_room(npu):
    """Only a span that passes the end of the storage takes the task that stages it."""
    query, *caches = (each.to(npu) for each in inputs(1, 512, 18))
    used = [each[:, :, :9] for each in caches]
    with capture() as calls:
        attention(query, *caches)
        attention(query, *used)
        attention(query, *(each.contiguous() for each in used))
    full, roomy, tight = (sim.profile(call.kernel, *call.tensors).cycles for call in calls)
    assert full == roomy < tight


@pytest.mark.parametrize("decoding", [False, True])
def test_npu_compiles_once_for_all_lengths_and_batches(npu, decoding):
    """Prefill takes any scale too."""
    with capture() as calls:
        for batch, queries, keys, scale in (
            (1, 2, 3, None),
            (3, 200, 700, None if decoding else 0.5),
        ):
            args = inputs(1 if decoding else queries, keys, batch=batch)
            mask = torch.ones(batch, 1, args[0].shape[2], keys, dtype=torch.bool)
            attention(*(arg.to(npu) for arg in (*args, mask)), True, scale)
    assert len(calls) == 2
    assert calls[0].variant == calls[1].variant


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "queries", "size", "value_size"),
    [
        pytest.param(torch.float32, 2, 1024, 1024, marks=pytest.mark.slow),
        (torch.float32, 1, 1024, 1024),
        (torch.bfloat16, 2, 192, 80),
    ],
)
def test_npu_tiles_fit_large_and_odd_heads(npu, dtype, queries, size, value_size, fits_a_card):
    args = inputs(queries, 3, size=size, value_size=value_size, dtype=dtype)
    with capture() as calls:
        attention(*(arg.to(npu) for arg in (*args, torch.zeros(queries, 3))), True)
    fits_a_card(*calls)


@pytest.mark.parametrize(("heads", "size", "reason"), [(2, 1025, "1024"), (64, 1024, "65520")])
def test_npu_leaves_huge_heads_to_aten(npu, heads, size, reason):
    args = inputs(2, 2, heads, size=size, value_size=4)
    with pypto_ops.record() as calls:
        out = attention(*(arg.to(npu) for arg in args))
    assert reason in calls[0].fallback
    torch.testing.assert_close(out.cpu(), sdpa(*args), rtol=1e-4, atol=1e-4)
