"""Shapes that PyPTO's passes once got wrong, and what each kernel asks of a card."""

import pytest
import torch

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.kernels.hyper_connections import sinkhorn
from pypto_ops.kernels.linear_attention import _conv
from pypto_ops.npu.launch import capture
from pypto_ops.sim._code import demands
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.maker import copy_to, workload
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
BF16, FP32 = torch.bfloat16, torch.float32
TAPS = _conv.MAX_TAPS


def delta(make, batch, tokens, heads, key_size, value_size):
    q, k = make(2, batch, tokens, heads, key_size)
    v, gates = make(batch, tokens, heads, value_size), make(2, batch, tokens, heads).sigmoid()
    state = make(batch, heads, key_size, value_size, dtype=FP32)
    return ops.gated_delta_rule, q, k, v, -0.1 * gates[0], gates[1], state, True


def update(make, channels, size):
    x, state = make(2, channels, 1), make(2, channels, size)
    return ops.causal_conv1d_update, x, state, make(channels, size)


def normed(make, tokens, heads, width, channels):
    q, k = make(2, tokens, heads, width)
    return ops.qk_norm_rope, q, k, *make(2, width), *make(2, tokens, 1, channels)


def neighbours(make, tokens, heads, width, channels, dtype=BF16):
    tables = make(2, tokens, 1, channels, dtype=dtype)
    return ops.rope, make(tokens, heads, width, dtype=dtype), *tables, True


def pre(make, n, hidden, rounds):
    rows = n * (n + 2)
    return ops.mhc_pre, make(3, n, hidden), make(rows, n * hidden), make(rows), make(3), rounds


def bound(build):
    overloads, *args = build(Maker(BF16))
    op = OPS[overloads.default]
    return op, op.with_defaults(tuple(args))


FAULTS = {
    "a cast column in the delta step": lambda m: delta(m, 2, 1, 2, 128, 128),
    "one row of 64 in the delta step": lambda m: delta(m, 1, 1, 1, 64, 64),
    "a ragged chunk before the next sequence": lambda m: delta(m, 2, 130, 1, 16, 16),
    "partial rotary on ragged tokens": lambda m: (ops.rope, m(7, 2, 64), *m(2, 7, 1, 16)),
    "pairs in a single lane": lambda m: neighbours(m, 2, 1, 6400, 16),
    "pairs with one lane left over": lambda m: neighbours(m, 2, 33, 256, 256),
    "pairs of tiles that could spill": lambda m: neighbours(m, 49, 128, 64, 64),
    "pairs that are reshaped and used again": lambda m: neighbours(m, 2, 128, 128, 128, FP32),
    "a ragged tile of the convolution": lambda m: (ops.causal_conv1d, m(2, 70, 16).mT, m(16, 4)),
    "ragged channels in its update": lambda m: update(m, 1000, 4),
    "a concat that could spill": lambda m: update(m, 1600, TAPS),
    "a result as large as its broadcast": lambda m: normed(m, 5, 4, 16, 16),
    "a norm of one channel": lambda m: (ops.rms_norm, m(300, 1), m(1)),
    "matrices of one entry": lambda m: (ops.sinkhorn, m(11, 1, 1), 2),
    "a single stream": lambda m: pre(m, 1, 8, 1),
}
BACKWARD_FAULTS = {
    "pieces as large as their broadcast": lambda m: normed(m, 17, 2, 256, 64),
    "pieces of one channel": lambda m: normed(m, 5, 2, 3, 2),
    "pairs with one lane left over": lambda m: neighbours(m, 2, 33, 256, 256),
    "pairs of tiles that could spill": lambda m: neighbours(m, 49, 128, 64, 64),
}
# Beside these, the ops' own tests compile their widest variants.
LIMITS = {
    "the most taps": lambda m: (ops.causal_conv1d, m(1, 2, 128).mT, m(128, TAPS), m(128)),
    "the longest keys": lambda m: delta(m, 1, 1, 1, 1024, 16),
    "the most rounds": lambda m: (ops.sinkhorn, m(1, 4, 4), sinkhorn.MAX_ITERS),
    "the most rounds backward": lambda m: (
        *(ops._sinkhorn_backward, *m(2, 1, sinkhorn.MAX_SIZE, sinkhorn.MAX_SIZE)),
        *(sinkhorn.MAX_BACKWARD_ITERS, 1e-6),
    ),
    "the longest rows": lambda m: (ops.linear, m(1, 65520), m(1, 65520)),
    "the widest norm": lambda m: (ops._gated_rms_norm_backward, *m(3, 1, 65536), m(65536), 1e-6),
    "the widest pairs": lambda m: (ops.rope, m(1, 1, 8192), *m(2, 8192), True),
}


@pytest.mark.parametrize("name", FAULTS)
def test_values_and_bounds(name, npu):
    check_call(*bound(FAULTS[name]), npu)


@pytest.mark.slow_unless(
    name=["pieces as large as their broadcast", "pairs with one lane left over"]
)
@pytest.mark.parametrize("name", BACKWARD_FAULTS)
def test_gradients(name, npu):
    check_backward(*bound(BACKWARD_FAULTS[name]), npu)


def launched(op, args, npu):
    with capture() as calls:
        op(*copy_to(args, npu))
    return calls


@pytest.mark.slow_unless(name=["the most rounds", "the longest keys"])
@pytest.mark.parametrize("name", LIMITS)
def test_a_wrappers_limit_fits_a_card(name, npu, fits_a_card):
    fits_a_card(*launched(*bound(LIMITS[name]), npu))


# The ops' own tests hold these kernels to a card's rules at a model's size.
ELSEWHERE = "linear_cross_entropy", "linear_log_probs", "lora_linear", "decoder_layers"


@pytest.mark.slow_when(op=[op for op in library_ops() if op.name in ELSEWHERE])
@pytest.mark.parametrize("op", [op for op in library_ops() if op.npu], ids=lambda op: op.name)
def test_a_models_size_fits_a_card(op, npu, fits_a_card):
    fits_a_card(*launched(op, workload(op)[0], npu))


def test_a_vocabulary_takes_long_steps(npu):
    x, weight = (torch.empty(rows, 16, device=npu) for rows in (1, 151_936))
    with capture() as calls:
        ops.linear(x, weight)
    assert demands(*calls).steps < 160


def test_sinkhorns_backward_falls_back_beyond_its_rounds(npu):
    x = torch.randn(2, 4, 4)
    args = x, x, sinkhorn.MAX_BACKWARD_ITERS + 1, 1e-6
    assert not launched(ops._sinkhorn_backward, args, npu)
