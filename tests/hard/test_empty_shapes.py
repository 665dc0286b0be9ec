"""A tensor with no elements may still have a huge axis, which must cost no time and no memory."""

import pytest
import torch
from torch import empty

from pypto_ops.core.op import tensors_in

ops = torch.ops.pypto
HUGE = 2**40
NO_TOKENS = torch.tensor([0, 0])


def attention():
    x = empty(HUGE, 1, 0, 2, requires_grad=True)
    return ops.attention(x, x, x, offsets=NO_TOKENS)


def causal_conv1d():
    return ops.causal_conv1d(empty(HUGE, 3, 0, requires_grad=True), torch.ones(3, 4))


def rms_norm():
    return ops.rms_norm(empty(0, HUGE, requires_grad=True), None)


def lora_linear():
    x = empty(HUGE, 0, requires_grad=True)
    return ops.lora_linear(x, empty(0, 0), empty(8, 0), empty(0, 8))


def moe_experts():
    x, experts = empty(9, 0, requires_grad=True), torch.zeros(9, 2, dtype=torch.int64)
    return ops.moe_experts(x, experts, torch.ones(9, 2), empty(HUGE, 8, 0), empty(HUGE, 0, 4))


@pytest.mark.parametrize("call", [attention, causal_conv1d, rms_norm, lora_linear, moe_experts])
def test_forward_and_backward_return_at_once(call):
    out = call()
    assert out.numel() == 0
    out.backward(empty(out.shape))


def test_writing_heads_of_no_size():
    keys, values, rows = empty(3, 4, HUGE, 0), empty(3, 4, HUGE, 0), empty(9, HUGE, 0)
    ops.write_paged_cache(keys, values, rows, rows, torch.arange(9))
    assert keys._version == values._version == 1


def test_ranking_keys_by_heads_of_no_size():
    chosen = ops.top_keys(empty(1, 1, HUGE, 0), empty(1, 5, 0), None, None, None, 2)
    assert chosen.tolist() == [[[0, 1]]]


def test_the_gradients_of_a_vocabulary_with_no_features():
    head = empty(3, 0), empty(HUGE, 0), torch.zeros(3, dtype=torch.int64), None, -100, 0.0, None
    grads = (
        ops._linear_cross_entropy_backward(torch.ones(3), torch.ones(3, 2), *head, False),
        ops._linear_log_probs_backward(torch.ones(3, 2), torch.ones(3, 5), *head, 1.0),
    )
    assert [each.shape for grad in grads for each in tensors_in(grad)] == [(HUGE, 0), (0,), (3, 0)]
