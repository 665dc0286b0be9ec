import math

import pytest
import torch
from torch.testing import assert_close
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

import pypto_ops
from benchmarks.modelled.harness.sweep import overridden
from pypto_ops.core.op import OPS, tensors_in
from pypto_ops.npu.launch import capture
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

mhc_pre, mhc_post = torch.ops.pypto.mhc_pre, torch.ops.pypto.mhc_post
PRE, POST = OPS[mhc_pre.default], OPS[mhc_post.default]
PRE_BACKWARD = OPS[torch.ops.pypto._mhc_pre_backward.default]
POST_BACKWARD = OPS[torch.ops.pypto._mhc_post_backward.default]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def pre_args(tokens, n, hidden, dtype=FP32, weight_dtype=FP32, num_iters=3):
    rows, width = n * (n + 2), n * hidden
    weight = (torch.randn(rows, width) / math.sqrt(width)).to(weight_dtype)
    streams = torch.randn(tokens, n, hidden, dtype=dtype)
    return streams, weight, torch.randn(rows), torch.tensor([0.5, 1, 1.5]), num_iters, 1e-6, 1e-6


def post_args(tokens, n, hidden, dtype=FP32):
    x, streams = torch.randn(tokens, hidden), torch.randn(tokens, n, hidden)
    return x.to(dtype), streams.to(dtype), torch.rand(tokens, n), torch.rand(tokens, n, n)


def with_grads(op, args):
    """The arguments of the op's backward."""
    return *map(torch.randn_like, tensors_in(op.fake(*args))), *args


def on(device, args):
    return [arg.to(device) if torch.is_tensor(arg) else arg for arg in args]


def fallback_of(op, args, device):
    with pypto_ops.record() as calls:
        check_call(op, args, device)
    return calls[0].fallback


@pytest.mark.slow_when(device="npu")
def test_pre_is_deepseek_v4s(device):
    stock = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=24, hc_mult=4))
    streams, *parameters = pre_args(6, 4, 24)[:4]
    stock.load_state_dict(dict(zip(["fn", "base", "scale"], parameters, strict=True)))
    streams = streams.view(2, 3, 4, 24)
    assert_close(on("cpu", mhc_pre(*on(device, [streams, *parameters]))), stock(streams))


@pytest.mark.slow_when(device="npu")
def test_post_sends_row_i_of_comb_from_stream_i(device):
    x, streams = torch.tensor([100.0, 200]), torch.tensor([[1.0, 2], [10, 20]])
    post, comb = torch.tensor([1.0, 2]), torch.tensor([[1.0, 3], [0, 1]])
    assert mhc_post(*on(device, [x, streams, post, comb])).tolist() == [[101, 202], [213, 426]]


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize(
    ("comb_bias", "expected"),
    [([100, 0, 0, 100], [[1, 0], [0, 1]]), ([0, -200, 0, -200], [[0.5, 0.5], [0.5, 0.5]])],
)
def test_saturated_gates_and_a_token_of_zeros(comb_bias, expected, device):
    streams = torch.tensor([[[1.0, 2], [3, 4]], [[0, 0], [0, 0]]])
    bias = torch.tensor([200.0, -200, -200, 200, *comb_bias])
    results = mhc_pre(*on(device, [streams, torch.zeros(8, 4), bias, torch.ones(3)]))
    for result, value in zip(
        results, [[[0, 2]] * 2, [expected] * 2, [[1, 2], [0, 0]]], strict=True
    ):
        assert_close(result.cpu(), torch.tensor(value, dtype=FP32), rtol=0, atol=1e-5)


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_token_leaves_its_neighbours_alone(value, device):
    args = pre_args(5, 4, 40, BF16)
    args[0][2, 1, 7] = value
    post, comb, collapsed = mhc_pre(*on(device, args))
    for result in post, comb, collapsed, mhc_post(collapsed, args[0].to(device), post, comb):
        nan = result.cpu().isnan().flatten(1)
        assert nan.all(1).tolist() == nan.any(1).tolist() == [False, False, True, False, False]


@pytest.mark.slow_when(device="npu")
def test_fp16_streams_whose_squares_overflow_fp16(device):
    streams, *rest = pre_args(3, 4, 40, FP16, FP16)
    check_call(PRE, (streams * 2000, *rest), device)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800001])
def test_a_nan_gate_stays_nan_whatever_its_bits(bits, isa):
    x, streams, post, comb = post_args(1, 4, 128, BF16)
    comb.view(torch.int32)[0, 1, 2] = bits
    nan = mhc_post(x, streams, post, comb).isnan()[0]
    assert nan.all(1).tolist() == nan.any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("n", [1, 4])
def test_post_rounds_every_bf16_to_nearest_even(n, isa):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16)
    streams = torch.zeros(3, n, 2**16, dtype=BF16)
    post = torch.tensor([1.5, 1 + 2**-8, 1 + 2**-8 + 2**-16]).view(3, 1).expand(3, n)
    result = mhc_post(every.expand(3, -1), streams, post, torch.zeros(3, n, n))
    assert_close(result, (post[..., None] * every).to(BF16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype"),
    [
        ((1, 4, 4096), BF16, FP32),
        ((101, 4, 1100), BF16, BF16),
        ((53, 4, 300), FP32, FP32),
        ((7, 2, 531), FP16, BF16),
        ((35, 7, 83), BF16, FP32),
        ((2, 32, 33), FP32, FP32),
    ],
)
def test_cpu_blocks_cover_the_tensors(shape, dtype, weight_dtype, isa):
    for op, args in (PRE, pre_args(*shape, dtype, weight_dtype)), (POST, post_args(*shape, dtype)):
        check_call(op, args, "cpu")
        check_backward(op, args, "cpu")


def test_a_tokens_gates_do_not_depend_on_its_batch(isa):
    streams, *rest = pre_args(50, 4, 300, BF16)
    post, _, collapsed = mhc_pre(streams, *rest)
    for token in 0, 49:
        alone = mhc_pre(streams[token], *rest)
        assert torch.equal(alone[0], post[token])
        assert torch.equal(alone[2], collapsed[token])


@pytest.mark.slow_when(device="npu")
def test_backward_saves_only_the_inputs(device):
    for op, args in (mhc_pre, pre_args(3, 4, 40)), (mhc_post, post_args(3, 4, 40)):
        tensors, saved = [arg.to(device).requires_grad_() for arg in args[:4]], []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            op(*tensors, *args[4:])
        assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in tensors]


@pytest.mark.slow_unless(dtype=BF16)
@pytest.mark.parametrize(("shape", "dtype"), [((147, 4, 40), BF16), ((67, 3, 150), FP32)])
def test_npu_tiles_cover_the_tensors(shape, dtype, npu):
    from pypto_ops.kernels.hyper_connections import _mhc, mhc_pre

    with (
        overridden(_mhc, {"MAX_TILE_CHANNELS": 128}),
        overridden(mhc_pre, {"CUBE_TASK_WIDTH": 128}),
    ):
        assert fallback_of(PRE, pre_args(*shape, dtype, num_iters=2), npu) is None
        assert fallback_of(POST, post_args(*shape, dtype), npu) is None


@pytest.mark.slow
def test_npu_takes_a_decoding_step_of_deepseek_v4(npu):
    assert fallback_of(PRE, pre_args(1, 4, 4096, BF16, num_iters=20), npu) is None
    assert fallback_of(POST, post_args(1, 4, 4096, BF16), npu) is None


@pytest.mark.slow
@pytest.mark.parametrize(("n", "hidden", "dtype"), [(4, 7168, BF16), (8, 1000, FP32)])
def test_wide_and_many_streams_fit_on_chip(n, hidden, dtype, npu, fits_a_card):
    with capture() as calls:
        mhc_pre(*on(npu, pre_args(1, n, hidden, dtype, num_iters=1)))
        mhc_post(*on(npu, post_args(1, n, hidden, dtype)))
    assert len(calls) == 2
    for call in calls:
        fits_a_card(call)


@pytest.mark.parametrize(
    ("n", "hidden", "dtype", "rounds"),
    [(4, 4096, BF16, 20), pytest.param(8, 530, FP16, 1, marks=pytest.mark.slow)],
)
def test_npu_backward_of_wide_and_many_streams(n, hidden, dtype, rounds, npu, fits_a_card):
    pre = with_grads(PRE, pre_args(5, n, hidden, dtype, num_iters=rounds))
    for op, args in (
        (PRE_BACKWARD, pre),
        (POST_BACKWARD, with_grads(POST, post_args(5, n, hidden, dtype))),
    ):
        assert fallback_of(op, args, npu) is None
        with capture() as calls:
            op(*on(npu, args))
        fits_a_card(*calls)


def test_a_bad_token_spoils_only_its_own_streams_gradient(device):
    args = with_grads(PRE, pre_args(5, 4, 8))
    args[3][2, 1, 7] = math.nan
    nan = PRE_BACKWARD(*on(device, args))[0].cpu().isnan().flatten(1)
    assert nan.all(1).tolist() == nan.any(1).tolist() == [False, False, True, False, False]


def test_new_lengths_need_no_new_compile(npu):
    with capture() as calls:
        for tokens in 1, 7, 900:
            mhc_pre(*on(npu, pre_args(tokens, 4, 40)))
            mhc_post(*on(npu, post_args(tokens, 4, 40)))
    assert len(calls) == 6
    assert len({call.variant for call in calls}) == 2


def test_npu_falls_back_beyond_its_limits(npu):
    assert "8 streams" in fallback_of(POST, post_args(2, 9, 8), npu)
    assert "8 streams" in fallback_of(PRE, pre_args(2, 9, 8), npu)
    assert "64 rounds" in fallback_of(PRE, pre_args(2, 2, 8, num_iters=65), npu)
    assert "8 streams" in fallback_of(POST_BACKWARD, with_grads(POST, post_args(2, 9, 8)), npu)
    many_rounds = with_grads(PRE, pre_args(2, 2, 8, num_iters=33))
    assert "32 rounds" in fallback_of(PRE_BACKWARD, many_rounds, npu)
    assert "65520 elements" in fallback_of(PRE, pre_args(1, 1, 65536), npu)
