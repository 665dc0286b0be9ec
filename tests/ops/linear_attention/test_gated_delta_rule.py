import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

import pypto_ops
from pypto_ops.core.op import OPS
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.maker import copy_to
from pypto_ops.testing.values import check_call

delta_rule = torch.ops.pypto.gated_delta_rule
OP = OPS[delta_rule.default]


def inputs(tokens, batch=1, heads=(1, 1), sizes=(16, 16), dtype=torch.float32):
    q, k = torch.randn(2, batch, tokens, heads[0], sizes[0], dtype=dtype)
    v = torch.randn(batch, tokens, heads[1], sizes[1], dtype=dtype)
    g, beta = -0.05 * torch.rand(v.shape[:3]), torch.rand(v.shape[:3], dtype=dtype)
    return q, k, v, g, beta, torch.randn(batch, heads[1], *sizes), True


def check_both(args, device):
    with pypto_ops.record() as calls:
        check_call(OP, args, device)
        check_backward(OP, OP.with_defaults(args), device)
    assert not any(call.fallback for call in calls)


def of_size_one(values, g, device):
    v = torch.tensor(values, dtype=torch.float32, device=device).view(1, -1, 1, 1)
    ones = torch.ones_like(v)
    out, state = delta_rule(ones, ones, v, g * ones[..., 0], 0.5 * ones[..., 0])
    assert_close(state.cpu().flatten(), out.cpu().flatten()[-1:])
    return out.cpu().flatten()


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("g", [-30, -1e30, -math.inf])
@pytest.mark.parametrize("tokens", [1, 4, 65])
def test_strong_decay_forgets_everything(tokens, g, device):
    assert_close(of_size_one(range(1, tokens + 1), g, device), torch.arange(1, tokens + 1) / 2)


def test_no_decay_approaches_the_value(device):
    assert_close(of_size_one([1] * 4, 0, device), torch.tensor([0.5, 0.75, 0.875, 0.9375]))


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("reset", [-1e6, -math.inf])
def test_weak_decay_after_a_reset_keeps_its_precision(reset, device):
    args = inputs(60)
    args[3][:, [3, 40]] = reset
    check_both(args, device)


def test_one_repeated_key_without_decay(device):
    """The worst case for inverting a chunk by a power series."""
    q, k, v, g, beta, state, _ = inputs(140)
    args = q, k[:, :1].expand_as(k), v, torch.zeros_like(g), torch.ones_like(beta), state, True
    expected = OP.reference(*args)
    assert_close([t.cpu() for t in delta_rule(*copy_to(args, device))], list(expected))


@pytest.mark.slow_when(device="npu", beta=1.9)
@pytest.mark.parametrize(
    ("beta", "dtype"), [(0.99, torch.float32), (1.9, torch.float32), (1.9, torch.bfloat16)]
)
def test_nearly_equal_keys_with_weak_decay(beta, dtype, device):
    """Each update nearly undoes the last, so rounding errors hardly fade.

    The queries are the keys, and so read the sums that cancel most.
    """
    _, k, v, g, _, state, _ = inputs(260, heads=(2, 4), dtype=dtype)
    k = k[:, :1] + 0.01 * k
    check_both((k.clone(), k, v, g / 50, torch.full_like(g, beta), state, True), device)


def test_a_beta_at_or_near_zero_has_its_gradient(device):
    args = inputs(24)
    args[4][0, ::3, 0] = torch.tensor([0, 1e-42, 1e-30, 1e-6, 9e-4, 1e-3, -0.5, 0])
    check_both(args, device)


def test_the_gradient_of_strong_decay_is_tiny_and_precise(device):
    q, k, v, g, *rest = inputs(24)
    check_both((q, k, v, g - 30, *rest), device)


@pytest.mark.parametrize("tokens", [1, 5])
def test_zero_queries_and_keys_stay_finite(tokens, device):
    args = inputs(tokens)
    args[0][:, 0] = args[1][:, 0] = 0
    check_both(args, device)


def test_no_tokens_give_a_copy_of_the_state(device):
    args = copy_to(inputs(0), device)
    out, state = delta_rule(*args)
    assert out.shape == (1, 0, 1, 16)
    assert torch.equal(state, args[5])
    assert state.data_ptr() != args[5].data_ptr()


def test_state_is_carried_across_chunks_heads_and_rows(device):
    check_call(OP, inputs(260, batch=2, heads=(2, 4), sizes=(16, 12)), device)


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("tokens", [1, 3])
def test_heads_wider_than_a_tile(tokens, device):
    check_both(inputs(tokens, sizes=(144, 160)), device)


def test_nan_stays_in_its_head_and_row(device):
    args = inputs(5, batch=2, heads=(2, 4))
    args[1][0, 2, 1, 0] = math.nan
    out, state = (t.cpu().isnan() for t in delta_rule(*copy_to(args, device)))
    assert out.any((1, 3)).tolist() == state.any((2, 3)).tolist() == [[0, 0, 1, 1], [0] * 4]


def test_prefill_then_decoding_equals_one_call(device):
    *sequences, state, _ = copy_to(inputs(7, heads=(2, 4)), device)
    whole, outs = delta_rule(*sequences, state, True), []
    for piece in zip(*(x.split([5, 1, 1], 1) for x in sequences), strict=True):
        out, state = delta_rule(*piece, state, True)
        outs.append(out)
    assert_close((torch.cat(outs, 1), state), whole)


@pytest.mark.parametrize(
    ("tokens", "function"),
    [(70, stock.torch_chunk_gated_delta_rule), (1, stock.torch_recurrent_gated_delta_rule)],
)
@pytest.mark.parametrize("l2norm", [False, True])
def test_equals_transformers(tokens, function, l2norm):
    q, k, v, g, beta, state, _ = inputs(tokens, batch=2, heads=(2, 4), sizes=(16, 24))
    sequences = q, F.normalize(k, dim=-1) / 2, v, g, beta
    expected = function(
        *sequences, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=l2norm
    )
    assert_close(delta_rule(*sequences, state, l2norm), expected)


@pytest.mark.parametrize("tokens", [1, 31, 32, 33, 64, 65, 131])
def test_lengths_around_the_blocks(tokens, isa):
    args = inputs(tokens, heads=(1, 2), sizes=(33, 70))
    check_both(args, "cpu")


@pytest.mark.parametrize("tokens", [1, 40])
def test_threads_that_share_a_head_give_the_same_bits(tokens):
    args, threads = inputs(tokens, heads=(3, 3), sizes=(256, 200)), torch.get_num_threads()
    try:
        results = []
        for count in (1, 4):
            torch.set_num_threads(count)
            results.append(delta_rule(*args))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_subnormals_work_again_after_a_call():
    delta_rule(*inputs(3))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_backward_saves_only_the_inputs(device):
    args, saved = copy_to(inputs(5), device), []
    args[2].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        delta_rule(*args)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in args[:6]]
