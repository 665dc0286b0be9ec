import itertools
import math

import pytest
import torch
from torch.testing import assert_close
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

import pypto_ops
from benchmarks.modelled.harness.sweep import overridden
from pypto_ops.core.op import OPS
from pypto_ops.kernels.linear_attention import causal_conv1d as kernels
from pypto_ops.kernels.linear_attention._conv import MAX_TAPS
from pypto_ops.npu.launch import capture
from pypto_ops.sim._code import demands
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

conv, update = torch.ops.pypto.causal_conv1d, torch.ops.pypto.causal_conv1d_update
CONV, UPDATE = OPS[conv.default], OPS[update.default]
BACKWARD = OPS[torch.ops.pypto._causal_conv1d_backward.default]


def inputs(batch, channels, tokens, taps=4, **options):
    """x is laid out as in a model."""
    x = torch.randn(batch, tokens, channels, **options).mT
    return x, torch.randn(channels, taps, **options), torch.randn(channels, **options)


@pytest.mark.slow_when(device="npu")
def test_the_last_tap_multiplies_the_newest_token(device):
    x = torch.tensor([[[1.0, 2, 3, 4]]], device=device)
    weight = torch.tensor([[100.0, 10, 1]], device=device)
    assert conv(x, weight, None, False).tolist() == [[[1, 12, 123, 234]]]
    state = x.clone()
    assert update(x[..., :1] + 4, state, weight, None, False).tolist() == [[[345]]]
    assert state.tolist() == [[[2, 3, 4, 5]]]


@pytest.mark.parametrize("activation", [None, "silu"])
def test_equals_transformers(activation):
    x, weight, bias = inputs(2, 20, 9)
    silu = activation is not None
    assert_close(conv(x, weight, bias, silu), stock.causal_conv1d_fn(x, weight, bias, activation))
    ours = torch.randn(2, 20, 4)
    theirs = ours.clone()
    for piece in x.split([1, 2, 6], 2):
        expected = stock.causal_conv1d_update(piece, theirs, weight, bias, activation)
        assert_close(update(piece, ours, weight, bias, silu), expected)
        assert torch.equal(ours, theirs)


@pytest.mark.slow_when(device="npu")
def test_updates_from_zeros_equal_one_call(device):
    x, weight, bias = inputs(2, 20, 9, device=device)
    state = x.new_zeros(2, 20, 3)
    outs = [update(piece, state, weight, bias) for piece in x.split([2, 1, 0, 5, 1], 2)]
    assert_close(torch.cat(outs, 2), conv(x, weight, bias))
    assert torch.equal(state, x[..., -3:])


def test_nan_reaches_only_as_far_as_the_taps(device):
    x, weight, bias = inputs(2, 3, 9)
    x[0, 1, 2] = x[0, 2, 8] = math.nan
    expected = torch.zeros(2, 3, 9, dtype=torch.bool)
    expected[0, 1, 2:6] = expected[0, 2, 8] = True
    assert torch.equal(conv(*(t.to(device) for t in (x, weight, bias))).isnan().cpu(), expected)


def result_and_gradients(grad, x, weight, bias, offsets=None):
    leaves = [t.detach().requires_grad_() for t in (x, weight, bias)]
    out = conv(*leaves, True, offsets)
    return [t.cpu() for t in (out, *torch.autograd.grad(out, leaves, grad))]


# Empty documents, those shorter than the taps, and boundaries on and beside the edges of tiles.
OFFSETS = [[0, 0, 1, 3, 3, 6, 54, 103, 167, 255, 257, 300], [0, 2, 67, 256, 299, *[300] * 7]]


def test_each_document_is_convolved_as_if_alone(device):
    (x, weight, bias), grad = inputs(2, 20, 300), torch.randn(2, 20, 300)
    moved = (t.to(device) for t in (grad, x, weight, bias))
    out, grad_x, *sums = result_and_gradients(*moved, torch.tensor(OFFSETS))
    totals = [0, 0]
    for row, offsets in enumerate(OFFSETS):
        for begin, end in itertools.pairwise(offsets):
            part = slice(row, row + 1), slice(None), slice(begin, end)
            alone = result_and_gradients(*(t.double() for t in (grad[part], x[part], weight, bias)))
            assert_close(
                (out[part], grad_x[part]), alone[:2], check_dtype=False, rtol=1e-5, atol=1e-5
            )
            totals = [total + share for total, share in zip(totals, alone[2:], strict=True)]
    # 600 terms of order one.
    assert_close(sums, totals, check_dtype=False, rtol=1e-5, atol=1e-5 * math.sqrt(600))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_document_leaves_the_others_alone(value, device):
    (x, weight, bias), grad = inputs(2, 20, 300), torch.randn(2, 20, 300)
    spoiled = torch.zeros(2, 20, 300, dtype=torch.bool)
    spoiled[0, :, 1:3] = spoiled[0, :, 54:103] = spoiled[0, :, 257:] = spoiled[1, :, 256:299] = True
    runs = [
        result_and_gradients(*(t.to(device) for t in (*pair, weight, bias)), torch.tensor(OFFSETS))
        for pair in ((grad, x), (grad.masked_fill(spoiled, value), x.masked_fill(spoiled, value)))
    ]
    for clean, actual in zip(runs[0][:2], runs[1][:2], strict=True):
        assert torch.equal(actual[~spoiled], clean[~spoiled])
        assert not actual[spoiled].isfinite().any()


def test_a_documents_last_token_reaches_only_the_last_taps_gradient(device):
    (x, weight, bias), grad = inputs(1, 20, 9), torch.randn(1, 20, 9)
    x[..., 4] = math.inf
    args = (t.to(device) for t in (grad, x, weight, bias))
    sums = BACKWARD(*args, False, torch.tensor([0, 5, 9]))[1]
    assert sums.isfinite().tolist() == [[True, True, True, False]] * 20


def test_the_state_keeps_subnormal_numbers(isa):
    (x, weight, _), state = inputs(1, 20, 4), torch.zeros(1, 20, 4)
    x[:, ::3] *= 1e-39
    update(x, state, weight)
    assert torch.equal(state, x)


def test_silu_of_large_values(device):
    x = torch.tensor([[[-1e30, -200, 0, 200, 1e30]]])
    assert_close(conv(x.to(device), torch.ones(1, 1, device=device)).cpu(), x.relu())


def test_x_may_be_a_view_of_the_state(device):
    state, weight, _ = inputs(1, 20, 4, device=device)
    expected_state = state.clone()
    expected = update(state[..., :1].clone(), expected_state, weight)
    assert_close((update(state[..., :1], state, weight), state), (expected, expected_state))


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.float16])
def test_state_of_another_dtype(tokens, state_dtype, device):
    x, weight, bias = inputs(1, 20, tokens, dtype=torch.bfloat16)
    check_call(UPDATE, (x, torch.randn(1, 20, 4, dtype=state_dtype), weight, bias, True), device)


@pytest.mark.parametrize(("channels", "tokens", "taps"), [(1100, 5, 4), (9, 600, 4), (9, 40, 128)])
def test_cpu_tiles_cover_the_tensor(channels, tokens, taps, isa):
    x, weight, bias = inputs(2, channels, tokens, taps)
    check_call(CONV, (x, weight, bias, True, None), "cpu")
    check_backward(CONV, (x, weight, bias, True, None), "cpu")
    offsets = torch.tensor([0, 1, tokens // 3, tokens - 2, tokens])
    check_call(CONV, (x, weight, bias, True, offsets), "cpu")
    check_backward(CONV, (x, weight, bias, True, offsets), "cpu")
    for piece in (x[..., :1], x):
        check_call(UPDATE, (piece, torch.randn(2, channels, taps), weight, bias, True), "cpu")


def test_npu_tiles_cover_the_tensor(npu):
    x, weight, bias = inputs(2, 40, 20)
    small = {
        "TILE_TOKENS": 4,
        "TILE_CHANNELS": 32,
        "TILES_PER_STEP": 3,
        "PACKED_CHANNELS": 2,
        "STEP_ELEMENTS": 160,
    }
    with overridden(kernels, small):
        check_call(CONV, (x, weight, bias, True, None), npu)
        check_call(UPDATE, (x[..., :1], torch.randn(2, 40, 4), weight, bias, True), npu)


@pytest.mark.slow_when(taps=MAX_TAPS)
@pytest.mark.parametrize("taps", [4, MAX_TAPS])
def test_a_model_needs_one_compile_for_prefill_and_one_for_decoding(taps, npu, fits_a_card):
    with pypto_ops.record() as records, capture() as calls:
        for batch, tokens in [(1, 2), (3, 70)]:
            x, weight, _ = inputs(batch, 6144, tokens, taps, dtype=torch.bfloat16, device=npu)
            conv(x, weight)
            update(x, x.new_zeros(batch, 6144, taps), weight)
            update(x[..., :1], x.new_zeros(batch, 6144, taps), weight)
    assert [record.fallback for record in records] == [None] * 6
    prefill, decoding = {call.variant: call for call in calls}.values()
    fits_a_card(prefill)
    fits_a_card(decoding)


@pytest.mark.slow_unless(channels=6144)
@pytest.mark.parametrize(("channels", "taps"), [(6144, 4), (200, MAX_TAPS), (3, 1)])
def test_packed_training_fits_a_card_and_needs_two_compiles(channels, taps, npu, fits_a_card):
    x, weight, _ = inputs(1, channels, 70, taps, dtype=torch.bfloat16)
    check_backward(CONV, (x, weight, None, True, torch.tensor([0, 2, 70])), npu)
    with capture() as calls:
        for batch, offsets in [(1, [0, 2, 70]), (2, [0, 1, 1, 5, 9])]:
            x, weight, _ = inputs(batch, channels, offsets[-1], taps, dtype=x.dtype, device=npu)
            conv(x, weight, None, True, torch.tensor(offsets))
            BACKWARD(x, x, weight, None, True, torch.tensor(offsets))
    variants = {call.variant: call for call in calls}.values()
    assert len(variants) == 2
    fits_a_card(*variants)
    # PyPTO reloads a spilled window from the wrong place.
    assert [demands(call).workspace for call in variants] == [0, 0]


def test_npu_falls_back_beyond_its_taps(npu):
    with pypto_ops.record() as calls:
        check_call(CONV, (*inputs(1, 3, 20, MAX_TAPS + 1), True, None), npu)
        check_backward(CONV, (*inputs(1, 3, 20, MAX_TAPS + 1), True, torch.tensor([0, 3, 20])), npu)
    assert ["taps" in call.fallback for call in calls] == [True] * 3
